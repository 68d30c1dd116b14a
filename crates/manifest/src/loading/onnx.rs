//! An ONNX file, whose tensors may lie in other files. The field numbers are those of `onnx.proto`.
//!
//! A protobuf library would load the weights, which take up to 2 GiB. This skips them.

use std::io::{self, BufRead, BufReader, Read, Seek};

use super::{Needs, malformed};

/// Protobuf's own limit.
const MAX_NESTING: u32 = 100;
const MAX_ENTRY_BYTES: u64 = 4096;
const MAX_EXTERNAL_FILES: usize = crate::MAX_FILES;

#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
}

impl Message {
    /// The message in this field, if it can lead to a tensor.
    fn child(self, field: u64) -> Option<Self> {
        Some(match (self, field) {
            (Self::Model, 7) | (Self::Attribute, 6 | 11) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22 | 23) => Self::SparseTensor,
            (Self::Graph, 5) | (Self::Attribute, 5 | 10) | (Self::SparseTensor, 1 | 2) => {
                Self::Tensor
            }
            _ => return None,
        })
    }
}

const EXTERNAL_DATA: u64 = 13;

#[derive(Default)]
struct ExternalData {
    location: Option<String>,
    offset: u64,
    length: u64,
}

struct Reader<'a, F> {
    file: &'a mut BufReader<F>,
    position: u64,
    size: u64,
    needs: Needs,
}

pub fn needs(file: &mut BufReader<impl Read + Seek>, size: u64) -> io::Result<Needs> {
    // The format has no magic number, but every writer starts with the version of the IR.
    let is_onnx = matches!(file.fill_buf()?, [0x08, 1..=32, ..]);
    let mut reader = Reader {
        file,
        position: 0,
        size,
        needs: Needs::default(),
    };
    match reader.message(Message::Model, size, 0) {
        Ok(()) => Ok(reader.needs),
        Err(error) if is_onnx => Err(error),
        Err(_) => Ok(Needs::default()),
    }
}

impl<F: Read + Seek> Reader<'_, F> {
    fn varint(&mut self) -> io::Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.file.read_exact(&mut byte)?;
            self.position += 1;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(malformed("a number in it is too long"))
    }

    fn skip_to(&mut self, position: u64) -> io::Result<()> {
        let before = std::mem::replace(&mut self.position, position);
        self.file.seek_relative(position as i64 - before as i64)
    }

    /// Skips scalars. Gives the number of the next field that has a length, and where that field ends.
    fn next_field(&mut self, end: u64) -> io::Result<Option<(u64, u64)>> {
        while self.position < end {
            let tag = self.varint()?;
            let length = match tag & 7 {
                _ if tag < 8 => return Err(malformed("it is no protobuf")),
                0 => self.varint().map(|_| 0)?,
                1 => 8,
                2 => self.varint()?,
                5 => 4,
                _ => return Err(malformed("it is no protobuf")),
            };
            match self.position.saturating_add(length) {
                field_end if field_end > self.size => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                field_end if field_end > end => {
                    return Err(malformed("a field is longer than its message"));
                }
                field_end if tag & 7 == 2 => return Ok(Some((tag >> 3, field_end))),
                field_end => self.skip_to(field_end)?,
            }
        }
        Ok(None)
    }

    fn message(&mut self, kind: Message, end: u64, depth: u32) -> io::Result<()> {
        if depth > MAX_NESTING || self.needs.files.len() > MAX_EXTERNAL_FILES {
            return Err(malformed(
                "it is nested too deeply, or refers to too many files",
            ));
        }
        let mut external = ExternalData::default();
        while let Some((field, field_end)) = self.next_field(end)? {
            match kind.child(field) {
                Some(child) => self.message(child, field_end, depth + 1)?,
                None if kind == Message::Tensor && field == EXTERNAL_DATA => {
                    self.entry(field_end, &mut external)?
                }
                None => self.skip_to(field_end)?,
            }
        }
        if let Some(location) = external.location {
            let least = self.needs.files.entry(location).or_default();
            *least = external.offset.saturating_add(external.length).max(*least);
        }
        Ok(())
    }

    /// Reads a pair of a key and a value.
    fn entry(&mut self, end: u64, external: &mut ExternalData) -> io::Result<()> {
        if end - self.position > MAX_ENTRY_BYTES {
            return Err(malformed("the place of a tensor is too long"));
        }
        let mut key = String::new();
        let mut value = String::new();
        while let Some((field, field_end)) = self.next_field(end)? {
            let text = if field == 1 { &mut key } else { &mut value };
            self.file
                .by_ref()
                .take(field_end - self.position)
                .read_to_string(text)?;
            self.position = field_end;
        }
        match key.as_str() {
            "location" => external.location = Some(value),
            "offset" => external.offset = value.parse().unwrap_or(0),
            "length" => external.length = value.parse().unwrap_or(0),
            _ => {}
        }
        Ok(())
    }
}
