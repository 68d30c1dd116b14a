//! Sizes and rates, as people write and read them.

use std::{fmt, str::FromStr};

use bytesize::ByteSize;

use crate::{Error, Result, error::quoted};

/// An amount of disk space: a size, or a percentage of the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Bytes(u64),
    Percent(u8),
}

impl Amount {
    /// Returns the amount in bytes, on a disk of `disk_bytes`.
    pub fn of(self, disk_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => disk_bytes / 100 * u64::from(percent),
        }
    }
}

impl FromStr for Amount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        parse_amount(text).ok_or_else(|| {
            Error::invalid(format!(
                "{} is not a size; write it like 500Gi, 2TB or 80%",
                quoted(text)
            ))
        })
    }
}

fn parse_amount(text: &str) -> Option<Amount> {
    if let Some(percent) = text.strip_suffix('%') {
        let percent: u8 = percent.trim().parse().ok()?;
        if percent > 100 {
            return None;
        }
        return Some(Amount::Percent(percent));
    }

    if !text.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let size: ByteSize = text.parse().ok()?;
    Some(Amount::Bytes(size.0))
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => write!(f, "{bytes}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// A rate in bytes per second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate(pub u64);

impl FromStr for Rate {
    type Err = Error;

    /// Refuses a rate below 1 MB/s, because a slower peer that serves several others would look
    /// dead to each of them.
    fn from_str(text: &str) -> Result<Self> {
        match text.trim().trim_end_matches("/s").parse() {
            Ok(Amount::Bytes(bytes @ 1_000_000..)) => Ok(Self(bytes)),
            _ => Err(Error::invalid(format!(
                "{} is not a rate; give bytes a second, from 1M up, like 200M",
                quoted(text)
            ))),
        }
    }
}

/// Formats a size for people, such as `1.5 GiB`.
pub fn human(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_kubernetes_and_people_write_them() {
        for (text, bytes) in [
            ("3Ti", 3 << 40),
            ("1.5 GiB", 3 << 29),
            ("2G", 2_000_000_000),
            ("7", 7),
            ("15%", 150),
        ] {
            assert_eq!(text.parse::<Amount>().unwrap().of(1000), bytes, "{text}");
        }
        for text in ["", "lots", "-1", "101%", "1,5Gi", "5 parsecs"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }
}
