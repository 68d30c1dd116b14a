//! Computes the checksum that an origin has stated.

use std::{
    io::{self, Read},
    num::NonZeroU64,
};

use crc_fast::CrcAlgorithm;
use modelcache_manifest::{Algorithm, Checksum};
use sha2::Digest as _;

#[derive(Clone)]
pub struct Checksummer {
    algorithm: Algorithm,
    /// The checksum so far: of the file, or of its present part.
    state: State,
    parts: Option<Parts>,
}

/// S3's checksum of a multipart upload is taken over the checksums of its parts.
#[derive(Clone)]
struct Parts {
    bytes_each: NonZeroU64,
    filled: u64,
    of_checksums: State,
}

#[derive(Clone)]
enum State {
    Crc(Box<crc_fast::Digest>),
    Md5(md5::Md5),
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
    Sha512(sha2::Sha512),
}

impl State {
    fn new(algorithm: Algorithm) -> Self {
        let crc = |kind| Self::Crc(Box::new(crc_fast::Digest::new(kind)));
        match algorithm {
            Algorithm::Crc32 => crc(CrcAlgorithm::Crc32IsoHdlc),
            Algorithm::Crc32c => crc(CrcAlgorithm::Crc32Iscsi),
            Algorithm::Crc64Nvme => crc(CrcAlgorithm::Crc64Nvme),
            Algorithm::Md5 => Self::Md5(md5::Md5::new()),
            Algorithm::Sha1 => Self::Sha1(sha1::Sha1::new()),
            Algorithm::Sha256 => Self::Sha256(sha2::Sha256::new()),
            Algorithm::Sha512 => Self::Sha512(sha2::Sha512::new()),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(state) => crc_fast::Digest::update(state, bytes),
            Self::Md5(state) => state.update(bytes),
            Self::Sha1(state) => state.update(bytes),
            Self::Sha256(state) => state.update(bytes),
            Self::Sha512(state) => state.update(bytes),
        }
    }

    fn finish(self, algorithm: Algorithm) -> Vec<u8> {
        match self {
            Self::Crc(state) => crc_fast::Digest::finalize(&state).to_be_bytes()
                [8 - algorithm.output_bytes()..]
                .into(),
            Self::Md5(state) => state.finalize().to_vec(),
            Self::Sha1(state) => state.finalize().to_vec(),
            Self::Sha256(state) => state.finalize().to_vec(),
            Self::Sha512(state) => state.finalize().to_vec(),
        }
    }
}

impl Checksummer {
    /// Starts a checksum of the same kind as `stated`.
    pub fn like(stated: &Checksum) -> Self {
        let state = State::new(stated.algorithm);
        let parts = stated.part_bytes.map(|bytes_each| Parts {
            bytes_each,
            filled: 0,
            of_checksums: state.clone(),
        });
        Self {
            algorithm: stated.algorithm,
            state,
            parts,
        }
    }

    /// A CRC is many times faster than SHA-256. The other kinds are about as fast as it, or slower.
    pub fn is_slow(&self) -> bool {
        !matches!(self.state, State::Crc(_))
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        let Some(parts) = &mut self.parts else {
            return self.state.update(bytes);
        };
        while !bytes.is_empty() {
            if parts.filled == parts.bytes_each.get() {
                let full = std::mem::replace(&mut self.state, State::new(self.algorithm));
                parts.of_checksums.update(&full.finish(self.algorithm));
                parts.filled = 0;
            }
            let room = parts.bytes_each.get() - parts.filled;
            let (inside, rest) = bytes.split_at(room.min(bytes.len() as u64) as usize);
            self.state.update(inside);
            parts.filled += inside.len() as u64;
            bytes = rest;
        }
    }

    pub fn finish(self) -> Checksum {
        let mut value = self.state.finish(self.algorithm);
        let part_bytes = self.parts.as_ref().map(|parts| parts.bytes_each);
        if let Some(mut parts) = self.parts {
            parts.of_checksums.update(&value);
            value = parts.of_checksums.finish(self.algorithm);
        }
        Checksum {
            algorithm: self.algorithm,
            value: hex::encode(value),
            part_bytes,
        }
    }

    pub fn read_all(mut self, mut content: impl Read) -> io::Result<Checksum> {
        let mut buffer = vec![0; 256 << 10];
        while let count @ 1.. = content.read(&mut buffer)? {
            self.update(&buffer[..count]);
        }
        Ok(self.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checksum(algorithm: Algorithm, part_bytes: u64, pieces: &[&[u8]]) -> String {
        let mut checksummer = Checksummer::like(&Checksum {
            algorithm,
            value: String::new(),
            part_bytes: NonZeroU64::new(part_bytes),
        });
        pieces.iter().for_each(|piece| checksummer.update(piece));
        checksummer.finish().value
    }

    #[test]
    fn each_algorithm_gives_its_published_check_value() {
        for (algorithm, start) in [
            (Algorithm::Crc32, "cbf43926"),
            (Algorithm::Crc32c, "e3069283"),
            (Algorithm::Crc64Nvme, "ae8b14860a799888"),
            (Algorithm::Md5, "25f9e794323b4538"),
            (Algorithm::Sha1, "f7c3bc1d808e0473"),
            (Algorithm::Sha256, "15e2b0d3c33891eb"),
            (Algorithm::Sha512, "d9e6762dd1c8eaf6"),
        ] {
            assert!(
                checksum(algorithm, 0, &[b"1234", b"56789"]).starts_with(start),
                "{algorithm}"
            );
        }
    }

    #[test]
    fn parts_end_where_they_must_however_the_bytes_arrive() {
        let crc = |bytes: &[u8]| checksum(Algorithm::Crc32, 0, &[bytes]);
        for content in [&b"12345678"[..], b"123456789"] {
            let expected =
                crc(&hex::decode(content.chunks(4).map(crc).collect::<String>()).unwrap());
            for length in 1..=content.len() {
                assert_eq!(
                    checksum(
                        Algorithm::Crc32,
                        4,
                        &content.chunks(length).collect::<Vec<_>>()
                    ),
                    expected
                );
            }
        }
    }
}
