//! Checksums that an origin states for a file, in addition to the version that the pin records.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// A checksum algorithm. The variants are in order of preference: SHA-256 is computed in any case,
/// and a CRC costs almost nothing.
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

/// A checksum that serves only to detect corruption. It is no part of a fetch key or of a
/// revision's name, so it never lets one fetch replace another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checksum {
    pub algorithm: Algorithm,
    /// The checksum in hex.
    pub value: String,
    /// The part size of an S3 multipart upload. If it is set, `value` is computed over the
    /// checksums of the parts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_bytes: Option<std::num::NonZeroU64>,
}

impl Algorithm {
    /// Parses an algorithm's name as S3, GCS, Artifactory, and RFCs 3230 and 9530 spell it.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim().to_ascii_lowercase().replace('-', "");
        match name.as_str() {
            "sha256" => Some(Self::Sha256),
            "crc64nvme" => Some(Self::Crc64Nvme),
            "crc32c" => Some(Self::Crc32c),
            "crc32" => Some(Self::Crc32),
            "sha512" => Some(Self::Sha512),
            "sha1" | "sha" => Some(Self::Sha1),
            "md5" => Some(Self::Md5),
            _ => None,
        }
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
    /// Returns `None` if `value` has the wrong length for the algorithm.
    pub fn new(algorithm: Algorithm, value: &[u8]) -> Option<Self> {
        if value.len() != algorithm.output_bytes() {
            return None;
        }
        Some(Self {
            algorithm,
            value: hex::encode(value),
            part_bytes: None,
        })
    }

    /// Returns the SHA-256 of the entire file, if this checksum is that.
    pub fn sha256(&self) -> Option<Digest> {
        if self.algorithm != Algorithm::Sha256 || self.part_bytes.is_some() {
            return None;
        }
        self.value.parse().ok()
    }

    /// Names the kind of checksum, as a model's status shows it.
    pub fn kind(&self) -> String {
        let suffix = if self.part_bytes.is_some() {
            " of parts"
        } else {
            ""
        };
        format!("{}{suffix}", self.algorithm)
    }
}
