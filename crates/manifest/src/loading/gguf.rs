//! A GGUF file of version 2 or 3: metadata, a table of tensors, and their data.

use std::io::{self, BufReader, Read, Seek};

use super::{Needs, malformed};

const STRING: u64 = 8;
const ARRAY: u64 = 9;
/// The format's own limit.
const MAX_KEY_BYTES: u64 = 65_535;
/// The largest vocabularies take some 15 MiB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_NESTING: u32 = 4;

struct Header<'a, F> {
    file: &'a mut BufReader<F>,
    position: u64,
}

pub fn needs(file: &mut BufReader<impl Read + Seek>) -> io::Result<Needs> {
    let mut magic = Vec::new();
    file.by_ref().take(4).read_to_end(&mut magic)?;
    if magic != b"GGUF" {
        // It is of some other format, or encrypted.
        return Ok(Needs::default());
    }
    let mut header = Header { file, position: 4 };
    if !(2..=3).contains(&header.number(4)?) {
        return Err(malformed(
            "it is not a little-endian GGUF of version 2 or 3",
        ));
    }
    let tensors = header.number(8)?;
    let mut shards = 0;
    for _ in 0..header.number(8)? {
        let key = header.key()?;
        let kind = header.number(4)?;
        match scalar_bytes(kind) {
            Some(width) if key == b"split.count" => shards = header.number(width)?,
            _ => header.skip_value(kind, 0)?,
        }
    }
    let mut data_bytes = 0;
    for _ in 0..tensors {
        data_bytes = data_bytes.max(header.least_end_of_tensor()?);
    }
    Ok(Needs {
        own_bytes: header.position.saturating_add(data_bytes),
        shards,
        ..Needs::default()
    })
}

fn scalar_bytes(kind: u64) -> Option<u64> {
    match kind {
        0 | 1 | 7 => Some(1),
        2 | 3 => Some(2),
        4..=6 => Some(4),
        10..=12 => Some(8),
        _ => None,
    }
}

impl<F: Read + Seek> Header<'_, F> {
    fn advance(&mut self, bytes: u64) -> io::Result<()> {
        self.position = self.position.saturating_add(bytes);
        if self.position > MAX_HEADER_BYTES {
            Err(malformed("its header is larger than 256 MiB"))
        } else {
            Ok(())
        }
    }

    fn number(&mut self, width: u64) -> io::Result<u64> {
        self.advance(width)?;
        let mut bytes = [0; 8];
        self.file.read_exact(&mut bytes[..width as usize])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn skip(&mut self, bytes: u64) -> io::Result<()> {
        self.advance(bytes)?;
        self.file.seek_relative(bytes as i64)
    }

    fn key(&mut self) -> io::Result<Vec<u8>> {
        let length = self.number(8)?;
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
                let length = self.number(8)?;
                self.skip(length)
            }
            ARRAY if depth < MAX_NESTING => {
                let kind = self.number(4)?;
                let count = self.number(8)?;
                match scalar_bytes(kind) {
                    Some(width) => self.skip(count.saturating_mul(width)),
                    None => (0..count).try_for_each(|_| self.skip_value(kind, depth + 1)),
                }
            }
            _ => self.skip(
                scalar_bytes(kind)
                    .ok_or_else(|| malformed("its header has a value of an unknown type"))?,
            ),
        }
    }

    /// Exact for floats. Quantised types keep being added, and none takes less than one bit for a weight.
    fn least_end_of_tensor(&mut self) -> io::Result<u64> {
        self.key()?;
        let mut weights = 1_u64;
        for _ in 0..self.number(4)? {
            weights = weights.saturating_mul(self.number(8)?);
        }
        let bits = match self.number(4)? {
            0 => 32,
            1 | 30 => 16,
            _ => 1,
        };
        Ok(self
            .number(8)?
            .saturating_add(weights.saturating_mul(bits) / 8))
    }
}
