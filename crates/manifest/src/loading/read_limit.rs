//! Bounds what the checks read of all of a model's files together. A model may have one large
//! header under 100,000 names.

use std::{
    cell::Cell,
    io::{self, Read, Seek, SeekFrom},
};

const MAX_BYTES: u64 = 1 << 30;
/// What each file adds to the limit. Reading any file at all fills a buffer twice.
const BYTES_PER_FILE: u64 = 32 << 10;

pub struct ReadLimit {
    bytes_left: Cell<u64>,
}

pub struct LimitedFile<'a, F> {
    file: F,
    limit: &'a ReadLimit,
}

impl ReadLimit {
    pub fn new() -> Self {
        Self {
            bytes_left: Cell::new(MAX_BYTES),
        }
    }

    pub fn apply_to<F>(&self, file: F) -> LimitedFile<'_, F> {
        self.bytes_left.update(|left| left + BYTES_PER_FILE);
        LimitedFile { file, limit: self }
    }
}

impl<F: Read> Read for LimitedFile<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes_left = &self.limit.bytes_left;
        if bytes_left.get() == 0 {
            return Err(io::Error::other("the model has more than 1 GiB of headers"));
        }
        let bytes = self.file.read(buffer)?;
        bytes_left.update(|left| left.saturating_sub(bytes as u64));
        Ok(bytes)
    }
}

impl<F: Seek> Seek for LimitedFile<'_, F> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}
