//! Finds the external files that hold the tensors of an ONNX file. The field numbers are those of
//! `onnx.proto`.
//!
//! The protobuf is parsed by hand so that the weights can be skipped. A protobuf library would load
//! them, and they take up to 2 GiB.

use std::io::{self, BufRead, BufReader, Read, Seek};

use super::needs::{Needs, malformed};

/// The limit that protobuf itself sets.
const MAX_NESTING: u32 = 100;
const MAX_ENTRY_BYTES: u64 = 4096;

// The wire types of protobuf.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// The number of a tensor's field `external_data`, which is a list of key-value entries.
const EXTERNAL_DATA: u64 = 13;
/// The number of an entry's field `key`.
const ENTRY_KEY: u64 = 1;

/// The types of message that can contain a tensor, and the tensor itself.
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
    /// Returns the type of the message in a field, if that field can lead to a tensor.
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

/// Where a tensor's data lies in an external file.
#[derive(Default)]
struct ExternalData {
    location: Option<String>,
    offset: u64,
    length: u64,
}

/// A length-delimited field whose content is next in the file.
struct Field {
    number: u64,
    /// The position in the file at which the content ends.
    end: u64,
}

struct Reader<'a, F> {
    file: &'a mut BufReader<F>,
    position: u64,
    size: u64,
    needs: Needs,
}

/// Returns the external files that the tensors refer to, each with its minimum size.
pub fn needs(file: &mut BufReader<impl Read + Seek>, size: u64) -> io::Result<Needs> {
    // A parse error counts only if the file looks like ONNX. The format has no magic number, but
    // every exporter starts with the version of the IR.
    let is_onnx = matches!(file.fill_buf()?, [0x08, 1..=32, ..]);
    let mut reader = Reader {
        file,
        position: 0,
        size,
        needs: Needs::default(),
    };
    match reader.read_message(Message::Model, size, 0) {
        Ok(()) => Ok(reader.needs),
        Err(error) if is_onnx => Err(error),
        Err(_) => Ok(Needs::default()),
    }
}

impl<F: Read + Seek> Reader<'_, F> {
    fn read_varint(&mut self) -> io::Result<u64> {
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

    /// Skips scalar fields, and returns the next length-delimited field of the message that ends at
    /// `end`.
    fn next_field(&mut self, end: u64) -> io::Result<Option<Field>> {
        while self.position < end {
            let tag = self.read_varint()?;
            let number = tag >> 3;
            let wire_type = tag & 7;
            if number == 0 {
                return Err(malformed("it is no protobuf"));
            }

            let remaining_bytes = match wire_type {
                VARINT => {
                    self.read_varint()?;
                    0
                }
                FIXED_64 => 8,
                LENGTH_DELIMITED => self.read_varint()?,
                FIXED_32 => 4,
                _ => return Err(malformed("it is no protobuf")),
            };
            let field_end = self.position.saturating_add(remaining_bytes);
            if field_end > self.size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if field_end > end {
                return Err(malformed("a field is longer than its message"));
            }

            if wire_type == LENGTH_DELIMITED {
                return Ok(Some(Field {
                    number,
                    end: field_end,
                }));
            }
            self.skip_to(field_end)?;
        }
        Ok(None)
    }

    /// Reads the message that ends at `end`, and adds the external files in it to `self.needs`.
    fn read_message(&mut self, kind: Message, end: u64, depth: u32) -> io::Result<()> {
        if depth > MAX_NESTING {
            return Err(malformed("it is nested too deeply"));
        }

        let mut external = ExternalData::default();
        while let Some(field) = self.next_field(end)? {
            if let Some(child) = kind.child(field.number) {
                self.read_message(child, field.end, depth + 1)?;
            } else if kind == Message::Tensor && field.number == EXTERNAL_DATA {
                self.read_entry(field.end, &mut external)?;
            } else {
                self.skip_to(field.end)?;
            }
        }

        if let Some(location) = external.location {
            let data_end = external.offset.saturating_add(external.length);
            self.needs.files.add(location, data_end)?;
        }
        Ok(())
    }

    /// Reads one key-value entry of `external_data` into `external`.
    fn read_entry(&mut self, end: u64, external: &mut ExternalData) -> io::Result<()> {
        if end - self.position > MAX_ENTRY_BYTES {
            return Err(malformed("the place of a tensor is too long"));
        }

        let mut key = String::new();
        let mut value = String::new();
        while let Some(field) = self.next_field(end)? {
            let text = if field.number == ENTRY_KEY {
                &mut key
            } else {
                &mut value
            };
            self.file
                .by_ref()
                .take(field.end - self.position)
                .read_to_string(text)?;
            self.position = field.end;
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
