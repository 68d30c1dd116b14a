//! A safetensors file: the length of a JSON header, that header, and the tensors at the offsets that it gives.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use serde::Deserialize;

use super::{Needs, malformed};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A tensor, or the metadata, which has no offsets.
#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    data_offsets: [u64; 2],
}

pub fn needs(file: &mut impl Read) -> io::Result<Needs> {
    let mut start = Vec::new();
    file.by_ref().take(9).read_to_end(&mut start)?;
    let header_bytes = match start.split_first_chunk() {
        Some((length, b"{")) if (1..=MAX_HEADER_BYTES).contains(&u64::from_le_bytes(*length)) => {
            u64::from_le_bytes(*length)
        }
        // It is of some other format, or encrypted.
        _ => return Ok(Needs::default()),
    };
    let header = b"{".chain(file.take(header_bytes - 1));
    let entries: BTreeMap<String, Option<Entry>> = match serde_json::from_reader(header) {
        Err(error) if error.is_eof() => return Err(io::ErrorKind::UnexpectedEof.into()),
        entries => entries.map_err(|error| malformed(&error.to_string()))?,
    };
    let data_bytes = entries
        .values()
        .flatten()
        .map(|entry| entry.data_offsets[1])
        .max()
        .unwrap_or(0);
    Ok(Needs {
        own_bytes: data_bytes.saturating_add(8 + header_bytes),
        ..Needs::default()
    })
}
