//! The seal: every file's SHA-256. It is committed once, and no node publishes other bytes for that revision.

use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Pin, Reason, RelPath, Result, SealId};

/// The files are in the pin's order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub files: Vec<SealedFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedFile {
    pub path: RelPath,
    pub size: u64,
    pub sha256: Digest,
}

impl Seal {
    /// Part of the stored format: the same seal must hash alike in every release.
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

    /// Refuses a seal that contradicts what the origin said.
    pub fn check_against(&self, pin: &Pin) -> Result<()> {
        let written = pin
            .is_of_writer()
            .then(|| pin.clone().with_files_of(self))
            .transpose()?;
        let pin = written.as_ref().unwrap_or(pin);
        let agrees = self.files.len() == pin.files().len()
            && self.files.iter().zip(pin.files()).all(|(sealed, pinned)| {
                sealed.path == pinned.path
                    && pinned.size.is_none_or(|size| size == sealed.size)
                    && pinned.sha256().is_none_or(|digest| digest == sealed.sha256)
            });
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Check, Origin, PinnedFile};

    #[test]
    fn a_seal_cannot_change_a_name_a_size_or_a_digest() {
        let file = PinnedFile::new(
            "f".parse().unwrap(),
            Some(1),
            Check::Sha256(Digest::of("x")),
        );
        let pin = Pin::new(
            Origin::Http {
                url: "https://h/f".parse().unwrap(),
            },
            vec![file],
        )
        .unwrap();
        let fits = |path: &str, size, content| {
            let file = SealedFile {
                path: path.parse().unwrap(),
                size,
                sha256: Digest::of(content),
            };
            Seal { files: vec![file] }.check_against(&pin).is_ok()
        };
        assert!(fits("f", 1, "x"));
        assert!(!fits("g", 1, "x") && !fits("f", 2, "x") && !fits("f", 1, "y"));
        assert!(Seal { files: vec![] }.check_against(&pin).is_err());
    }
}
