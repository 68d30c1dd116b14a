//! Reads the header of a safetensors file.
//!
//! The file has the length of a JSON header, then that header, then the tensors at the offsets that
//! the header gives.

use std::io::{self, Read};

use serde::Deserialize;

use super::{
    needs::{Needs, malformed},
    object_values::{Collector, ObjectValues},
};

/// The size of the little-endian number that starts the file and gives the header's length.
const LENGTH_BYTES: u64 = 8;
/// The limit that the format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An entry of the header: a tensor, or the metadata, which has no offsets.
#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    data_offsets: [u64; 2],
}

/// Where the last tensor ends, counted from the end of the header.
#[derive(Default)]
struct DataBytes(u64);

impl Collector for DataBytes {
    type Value = Option<Entry>;

    fn collect(&mut self, entry: Option<Entry>) -> io::Result<()> {
        self.0 = self.0.max(entry.map_or(0, |entry| entry.data_offsets[1]));
        Ok(())
    }
}

/// Returns the size that the file must have to hold all of its tensors.
pub fn needs(file: &mut impl Read) -> io::Result<Needs> {
    let mut start = Vec::new();
    file.by_ref()
        .take(LENGTH_BYTES + 1)
        .read_to_end(&mut start)?;
    let Some(header_bytes) = header_length(&start) else {
        // The file is of another format, or encrypted.
        return Ok(Needs::default());
    };

    // The opening brace is put back, because it was read along with the length.
    let header = b"{".chain(file.take(header_bytes - 1));
    let data_bytes = match serde_json::from_reader(header) {
        Ok(ObjectValues(DataBytes(bytes))) => bytes,
        Err(error) if error.is_eof() => return Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) => return Err(malformed(&error.to_string())),
    };

    Ok(Needs {
        own_bytes: data_bytes.saturating_add(LENGTH_BYTES + header_bytes),
        ..Needs::default()
    })
}

/// Returns the header's length, if `start` is a valid length followed by the header's opening
/// brace.
fn header_length(start: &[u8]) -> Option<u64> {
    let (length, rest) = start.split_first_chunk::<8>()?;
    let length = u64::from_le_bytes(*length);
    let is_valid = rest == b"{" && (1..=MAX_HEADER_BYTES).contains(&length);
    is_valid.then_some(length)
}
