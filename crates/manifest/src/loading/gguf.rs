//! Reads the header of a GGUF file of version 2 or 3.
//!
//! The file has metadata, then a table of tensors, then the tensors' data.

use std::io::{self, BufReader, Read, Seek};

use super::needs::{Needs, malformed};

// The types of metadata values that have no fixed size.
const STRING: u64 = 8;
const ARRAY: u64 = 9;

// The types of tensors whose size is computed exactly.
const F32: u64 = 0;
const F16: u64 = 1;
const BF16: u64 = 30;

/// The limit that the format itself sets.
const MAX_KEY_BYTES: u64 = 65_535;
/// The limit is far above real headers, in which the largest vocabularies take about 15 MiB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_NESTING: u32 = 4;

struct HeaderReader<'a, F> {
    file: &'a mut BufReader<F>,
    position: u64,
}

/// Returns the minimum size of the file, and the number of shards in its set.
pub fn needs(file: &mut BufReader<impl Read + Seek>) -> io::Result<Needs> {
    let mut magic = Vec::new();
    file.by_ref().take(4).read_to_end(&mut magic)?;
    if magic != b"GGUF" {
        // The file is of another format, or encrypted.
        return Ok(Needs::default());
    }

    let mut header = HeaderReader { file, position: 4 };
    let version = header.read_number(4)?;
    if !(2..=3).contains(&version) {
        return Err(malformed(
            "it is not a little-endian GGUF of version 2 or 3",
        ));
    }
    let tensor_count = header.read_number(8)?;
    let metadata_count = header.read_number(8)?;

    let mut shards = 0;
    for _ in 0..metadata_count {
        let key = header.read_key()?;
        let kind = header.read_number(4)?;
        match scalar_bytes(kind) {
            Some(width) if key == b"split.count" => shards = header.read_number(width)?,
            _ => header.skip_value(kind, 0)?,
        }
    }

    let mut data_bytes = 0;
    for _ in 0..tensor_count {
        data_bytes = data_bytes.max(header.read_tensor_end()?);
    }

    Ok(Needs {
        own_bytes: header.position.saturating_add(data_bytes),
        shards,
        ..Needs::default()
    })
}

/// Returns the size of a metadata value of this type, if it is a number or a boolean.
fn scalar_bytes(kind: u64) -> Option<u64> {
    match kind {
        0 | 1 | 7 => Some(1),
        2 | 3 => Some(2),
        4..=6 => Some(4),
        10..=12 => Some(8),
        _ => None,
    }
}

impl<F: Read + Seek> HeaderReader<'_, F> {
    /// Counts bytes that are about to be read or skipped, and refuses a header that is too large.
    fn advance(&mut self, bytes: u64) -> io::Result<()> {
        self.position = self.position.saturating_add(bytes);
        if self.position > MAX_HEADER_BYTES {
            return Err(malformed("its header is larger than 256 MiB"));
        }
        Ok(())
    }

    /// Reads a little-endian number of `width` bytes.
    fn read_number(&mut self, width: u64) -> io::Result<u64> {
        self.advance(width)?;
        let mut bytes = [0; 8];
        self.file.read_exact(&mut bytes[..width as usize])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn skip(&mut self, bytes: u64) -> io::Result<()> {
        self.advance(bytes)?;
        self.file.seek_relative(bytes as i64)
    }

    /// Reads the key of a metadata entry, or the name of a tensor.
    fn read_key(&mut self) -> io::Result<Vec<u8>> {
        let length = self.read_number(8)?;
        if length > MAX_KEY_BYTES {
            return Err(malformed("a name in its header is too long"));
        }

        self.advance(length)?;
        let mut key = vec![0; length as usize];
        self.file.read_exact(&mut key)?;
        Ok(key)
    }

    fn skip_value(&mut self, kind: u64, depth: u32) -> io::Result<()> {
        match kind {
            STRING => {
                let length = self.read_number(8)?;
                self.skip(length)
            }
            ARRAY if depth < MAX_NESTING => self.skip_array(depth),
            _ => {
                let width = scalar_bytes(kind)
                    .ok_or_else(|| malformed("its header has a value of an unknown type"))?;
                self.skip(width)
            }
        }
    }

    fn skip_array(&mut self, depth: u32) -> io::Result<()> {
        let element_kind = self.read_number(4)?;
        let count = self.read_number(8)?;
        if let Some(width) = scalar_bytes(element_kind) {
            return self.skip(count.saturating_mul(width));
        }

        for _ in 0..count {
            self.skip_value(element_kind, depth + 1)?;
        }
        Ok(())
    }

    /// Reads one entry of the table of tensors, and returns a lower bound on the offset at which
    /// its data ends.
    ///
    /// The bound is exact for floats. Any other type counts as one bit per weight, because
    /// quantised types keep being added and none takes less.
    fn read_tensor_end(&mut self) -> io::Result<u64> {
        let _name = self.read_key()?;

        let dimensions = self.read_number(4)?;
        let mut weights = 1_u64;
        for _ in 0..dimensions {
            weights = weights.saturating_mul(self.read_number(8)?);
        }

        let bits_per_weight = match self.read_number(4)? {
            F32 => 32,
            F16 | BF16 => 16,
            _ => 1,
        };
        let offset = self.read_number(8)?;
        Ok(offset.saturating_add(weights.saturating_mul(bits_per_weight) / 8))
    }
}
