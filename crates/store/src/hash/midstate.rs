//! SHA-256's intermediate state, of which a piece table is made.

use modelcache_manifest::Digest;
use modelcache_sha256::Stream;

/// The size of a piece. It is part of the stored format, since piece tables are kept.
pub const PIECE_BYTES: usize = 2 << 20;
pub(super) const BLOCK_BYTES: usize = 64;

/// SHA-256's state after a whole number of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Midstate([u32; 8]);

impl Midstate {
    pub const BYTES: usize = 32;
    /// FIPS 180-4, section 5.3.3.
    pub const START: Self = Self([
        0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab,
        0x5be0cd19,
    ]);

    /// Ignores any bytes past the last whole block.
    pub(super) fn after(mut self, bytes: &[u8]) -> Self {
        modelcache_sha256::compress(&mut self.0, bytes.as_chunks().0);
        self
    }

    pub(super) fn finish(self, tail: &[u8], total_bytes: u64) -> Digest {
        let mut padded = [tail, &[0x80]].concat();
        padded.resize((padded.len() + 8).next_multiple_of(BLOCK_BYTES) - 8, 0);
        padded.extend((total_bytes * 8).to_be_bytes());
        Digest(self.after(&padded).to_bytes())
    }

    /// The state after the piece at `offset`. Only the last piece can be short, and the state after
    /// it is the file's digest.
    pub fn after_piece(self, piece: &[u8], offset: u64) -> Self {
        let after = self.after(piece);
        if piece.len() == PIECE_BYTES {
            return after;
        }
        let (_, tail) = piece.as_chunks::<BLOCK_BYTES>();
        Self::of_digest(after.finish(tail, offset + piece.len() as u64))
    }

    /// Advances each state by its own bytes, which are whole blocks. It is fastest for
    /// [`best_lane_count`](super::best_lane_count) inputs of equal length.
    pub fn after_each<'a>(inputs: impl IntoIterator<Item = (Self, &'a [u8])>) -> Vec<Self> {
        let stream = |(before, bytes): (Self, &'a [u8])| Stream {
            state: before.0,
            blocks: bytes.as_chunks().0,
        };
        let mut streams: Vec<_> = inputs.into_iter().map(stream).collect();
        modelcache_sha256::compress_many(&mut streams);
        streams.iter().map(|stream| Self(stream.state)).collect()
    }

    /// The state that follows a file's last, short piece.
    pub fn of_digest(digest: Digest) -> Self {
        Self::from_bytes(digest.0)
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(std::array::from_fn(|word| {
            u32::from_be_bytes(bytes.as_chunks().0[word])
        }))
    }

    pub fn from_hex(text: &[u8]) -> Option<Self> {
        hex::decode(text)
            .ok()?
            .try_into()
            .ok()
            .map(Self::from_bytes)
    }

    pub fn to_hex(self) -> String {
        hex::encode(self.to_bytes())
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        std::array::from_fn(|index| self.0[index / 4].to_be_bytes()[index % 4])
    }
}
