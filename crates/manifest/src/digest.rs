//! SHA-256 digests, and the ids that are computed as digests.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Error, Result, error::quoted};

/// A SHA-256 digest, such as that of a file's content.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(pub [u8; 32]);

crate::text_type!(Digest);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Hashes a list of fields. Each field is prefixed with its length, so that two lists cannot
    /// collide by shifting a boundary.
    pub fn of_fields<F: AsRef<[u8]>>(fields: impl IntoIterator<Item = F>) -> Self {
        let mut hasher = Sha256::new();
        for field in fields {
            hasher.update((field.as_ref().len() as u64).to_be_bytes());
            hasher.update(field);
        }
        Self(hasher.finalize().into())
    }

    /// Returns the first `digits` hex digits. An odd number is rounded down.
    pub fn prefix(&self, digits: usize) -> String {
        hex::encode(&self.0[..digits / 2])
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let digits = text.strip_prefix("sha256:").unwrap_or(text);
        let mut bytes = [0; 32];
        if hex::decode_to_slice(digits, &mut bytes).is_err() {
            return Err(Error::invalid(format!(
                "{} is not a SHA-256 digest; give the 64 hex digits from sha256sum",
                quoted(text)
            )));
        }
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Defines an id that is computed as a digest. Each id has its own type, so that it cannot be
/// mistaken for the digest of a file's content.
macro_rules! digest_name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub Digest);

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                text.parse().map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

digest_name! {
    /// Names a pin, and with it a revision. See [`crate::Pin::id`].
    PinId
}

digest_name! {
    /// Names a seal. See [`crate::Seal::id`].
    SealId
}

digest_name! {
    /// Names a file before it is downloaded, by its origin and by what that origin says about it.
    /// See [`crate::Pin::fetch_key`].
    FetchKey
}

impl PinId {
    /// Returns the short name of the revision, which users see.
    pub fn revision(&self) -> String {
        self.0.prefix(12)
    }
}
