//! The seal: the SHA-256 of every file of a revision.
//!
//! A seal is committed once, and after that no node publishes other bytes for the revision.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::{Check, Digest, Error, Pin, PinnedFile, Reason, RelPath, Result, SealId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    /// The files, in the same order as in the pin.
    pub files: Vec<SealedFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedFile {
    pub path: RelPath,
    pub size: u64,
    pub sha256: Digest,
}

impl Seal {
    /// Returns the seal's id. It is part of the stored format, so the same seal must give the same
    /// id in every release.
    pub fn id(&self) -> SealId {
        let lines = self
            .files
            .iter()
            .map(|file| format!("{} {} {}", file.sha256, file.size, file.path));
        SealId(Digest::of_fields(lines))
    }

    pub fn bytes(&self) -> u64 {
        self.files
            .iter()
            .fold(0, |sum, file| sum.saturating_add(file.size))
    }

    /// Fills a writer's pin with the seal's files, which leaves the pin's id the same. Any other
    /// pin has its files already, and is returned unchanged.
    pub fn fill_pin(&self, pin: Pin) -> Result<Pin> {
        if !pin.is_from_writer() {
            return Ok(pin);
        }

        let files = self
            .files
            .iter()
            .map(|file| {
                PinnedFile::new(
                    file.path.clone(),
                    Some(file.size),
                    Check::Sha256(file.sha256),
                )
            })
            .collect();
        Ok(Pin::new(pin.origin().clone(), files)?.with_evidence(pin.evidence().clone()))
    }

    /// Refuses a seal that contradicts the origin's listing in `pin`.
    pub fn check_against(&self, pin: &Pin) -> Result<()> {
        // A writer's pin lists no files, so it takes those of the seal, which also validates them.
        let pin = if pin.is_from_writer() {
            Cow::Owned(self.fill_pin(pin.clone())?)
        } else {
            Cow::Borrowed(pin)
        };

        let mut pairs = self.files.iter().zip(pin.files());
        let agrees = self.files.len() == pin.files().len()
            && pairs.all(|(sealed, pinned)| sealed.agrees_with(pinned));
        if agrees {
            return Ok(());
        }

        let message = format!(
            "the seal of revision {} contradicts the origin's listing",
            pin.id().revision()
        );
        Err(Error::new(Reason::DigestMismatch, message))
    }
}

impl SealedFile {
    fn agrees_with(&self, pinned: &PinnedFile) -> bool {
        self.path == pinned.path
            && pinned.size.is_none_or(|size| size == self.size)
            && pinned.sha256().is_none_or(|digest| digest == self.sha256)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Check, Origin};

    #[test]
    fn a_seal_cannot_change_a_name_a_size_or_a_digest() {
        let file = PinnedFile::new(
            "f".parse().unwrap(),
            Some(1),
            Check::Sha256(Digest::of("x")),
        );
        let origin = Origin::Http {
            url: "https://h/f".parse().unwrap(),
        };
        let pin = Pin::new(origin, vec![file]).unwrap();
        let fits = |path: &str, size, content| {
            let file = SealedFile {
                path: path.parse().unwrap(),
                size,
                sha256: Digest::of(content),
            };
            Seal { files: vec![file] }.check_against(&pin).is_ok()
        };

        assert!(fits("f", 1, "x"));
        assert!(!fits("g", 1, "x"));
        assert!(!fits("f", 2, "x"));
        assert!(!fits("f", 1, "y"));
        assert!(Seal { files: vec![] }.check_against(&pin).is_err());
    }
}
