use std::{fmt, str::FromStr};

use bytesize::ByteSize;

use crate::{Error, Result, error::quoted};

/// A share of a disk: a size, or a percentage of the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Bytes(u64),
    Percent(u8),
}

impl Amount {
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
        match text.strip_suffix('%') {
            Some(percent) => percent
                .trim()
                .parse()
                .ok()
                .filter(|percent| *percent <= 100)
                .map(Self::Percent),
            None if text.starts_with(|c: char| c.is_ascii_digit()) => {
                text.parse().ok().map(|size: ByteSize| Self::Bytes(size.0))
            }
            None => None,
        }
        .ok_or_else(|| {
            Error::invalid(format!(
                "{} is not a size; write it like 500Gi, 2TB or 80%",
                quoted(text)
            ))
        })
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => write!(f, "{bytes}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// Bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate(pub u64);

impl FromStr for Rate {
    type Err = Error;

    /// Below 1 MB/s, a peer that serves several others would look dead to each.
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

/// A size for people, such as `1.5 GiB`.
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
