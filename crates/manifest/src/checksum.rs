//! What an origin states about a file's content, beside the version that the pin goes by.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// In the order of preference: SHA-256 costs nothing more, and a CRC next to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Algorithm {
    Sha256,
    Crc64Nvme,
    Crc32c,
    Crc32,
    Sha512,
    Sha1,
    Md5,
}

/// It finds damage. It never lets one fetch stand for another, and it is no part of a revision's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checksum {
    pub algorithm: Algorithm,
    /// In hex.
    pub value: String,
    /// Set for S3's checksum of a multipart upload, which is taken over the checksums of parts of this size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_bytes: Option<std::num::NonZeroU64>,
}

impl Algorithm {
    /// Reads the spellings of S3, GCS, Artifactory, and RFCs 3230 and 9530.
    pub fn named(name: &str) -> Option<Self> {
        Some(
            match name.trim().to_ascii_lowercase().replace('-', "").as_str() {
                "sha256" => Self::Sha256,
                "crc64nvme" => Self::Crc64Nvme,
                "crc32c" => Self::Crc32c,
                "crc32" => Self::Crc32,
                "sha512" => Self::Sha512,
                "sha1" | "sha" => Self::Sha1,
                "md5" => Self::Md5,
                _ => return None,
            },
        )
    }

    pub fn output_bytes(self) -> usize {
        match self {
            Self::Crc32c | Self::Crc32 => 4,
            Self::Crc64Nvme => 8,
            Self::Md5 => 16,
            Self::Sha1 => 20,
            Self::Sha256 => 32,
            Self::Sha512 => 64,
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sha256 => "SHA-256",
            Self::Crc64Nvme => "CRC64NVME",
            Self::Crc32c => "CRC32C",
            Self::Crc32 => "CRC32",
            Self::Sha512 => "SHA-512",
            Self::Sha1 => "SHA-1",
            Self::Md5 => "MD5",
        })
    }
}

impl Checksum {
    /// `None` if the value has another length than the algorithm gives.
    pub fn new(algorithm: Algorithm, value: &[u8]) -> Option<Self> {
        let checksum = Self {
            algorithm,
            value: hex::encode(value),
            part_bytes: None,
        };
        (value.len() == algorithm.output_bytes()).then_some(checksum)
    }

    /// The file's own SHA-256, if that is what it states.
    pub fn sha256(&self) -> Option<Digest> {
        let is_of_file = self.algorithm == Algorithm::Sha256 && self.part_bytes.is_none();
        self.value.parse().ok().filter(|_| is_of_file)
    }

    /// As status shows it.
    pub fn kind(&self) -> String {
        format!(
            "{}{}",
            self.algorithm,
            if self.part_bytes.is_some() {
                " of parts"
            } else {
                ""
            }
        )
    }
}
