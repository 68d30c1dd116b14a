//! Cuts the bytes of a response into pieces, and gives those to the pipeline.

use bytes::Bytes;
use modelcache_manifest::Result;
use modelcache_store::hash::PIECE_BYTES;
use tokio::sync::OwnedSemaphorePermit;

use super::{Arrived, Input};
use crate::buffers::Buffer;

/// A piece that does not stay in memory is written in parts. Smaller chunks than this are gathered
/// first, and others are written as they are.
const PART_BYTES: usize = 128 << 10;

pub struct PieceWriter {
    input: Input,
    /// The offset of the current piece.
    start: u64,
    /// How many of its bytes have come.
    received: usize,
    /// The offset after the last byte that will come, if that is known.
    end: Option<u64>,
    /// The current piece, if it stays in memory.
    whole: Option<Buffer>,
    /// Otherwise, its bytes that are not written yet.
    part: Vec<u8>,
    /// It has one permit for each piece that is still to come.
    read_ahead: Option<OwnedSemaphorePermit>,
}

impl PieceWriter {
    /// `start` is the start of a piece. `end` is the end of one, or of the file.
    pub fn new(
        input: Input,
        start: u64,
        end: Option<u64>,
        read_ahead: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self {
            input,
            start,
            received: 0,
            end,
            whole: None,
            part: Vec::new(),
            read_ahead,
        }
    }

    /// The offset of the next byte.
    pub fn position(&self) -> u64 {
        self.start + self.received as u64
    }

    /// It waits for the disk, and never for memory. The bytes must not go past the end.
    pub async fn write(&mut self, mut bytes: Bytes) -> Result<()> {
        while !bytes.is_empty() {
            let length = self.piece_length();
            assert!(length > 0, "a body is longer than was checked");
            if self.received == 0 {
                self.whole = self.buffer_for_whole_piece(length);
            }

            let in_piece = bytes.split_to(bytes.len().min(length - self.received));
            match &mut self.whole {
                Some(whole) => self.received += whole.fill(&in_piece),
                None => self.write_in_parts(in_piece).await?,
            }
            if self.received == length {
                self.end_piece().await?;
            }
        }
        Ok(())
    }

    async fn write_in_parts(&mut self, bytes: Bytes) -> Result<()> {
        if self.part.len() + bytes.len() > PART_BYTES {
            self.write_gathered().await?;
        }
        let offset = self.position();
        self.received += bytes.len();
        if bytes.len() >= PART_BYTES {
            return self.input.write_part(offset, bytes).await;
        }
        self.part.reserve_exact(PART_BYTES - self.part.len());
        self.part.extend_from_slice(&bytes);
        Ok(())
    }

    /// Ends a file whose last piece may be short.
    pub async fn finish(mut self) -> Result<()> {
        if self.received > 0 {
            self.end_piece().await?;
        }
        Ok(())
    }

    fn piece_length(&self) -> usize {
        let left = self.end.map_or(u64::MAX, |end| end - self.start);
        left.min(PIECE_BYTES as u64) as usize
    }

    /// Only a piece that will be hashed soon is worth its memory.
    fn buffer_for_whole_piece(&self, length: usize) -> Option<Buffer> {
        let resources = &self.input.resources;
        let distance = self.start.saturating_sub(self.input.position().hashed);
        if distance >= resources.limits.origin_piece_bytes() as u64 {
            return None;
        }
        resources.origin_pieces.try_buffer(length)
    }

    async fn write_gathered(&mut self) -> Result<()> {
        if self.part.is_empty() {
            return Ok(());
        }
        let offset = self.position() - self.part.len() as u64;
        let part = std::mem::take(&mut self.part);
        self.input.write_part(offset, part.into()).await
    }

    async fn end_piece(&mut self) -> Result<()> {
        self.write_gathered().await?;
        let piece = Arrived {
            offset: self.start,
            length: self.received,
            bytes: self.whole.take(),
            after: None,
            _read_ahead: self
                .read_ahead
                .as_mut()
                .and_then(|permits| permits.split(1)),
        };
        self.start = self.position();
        self.received = 0;
        self.input.push(piece)
    }
}
