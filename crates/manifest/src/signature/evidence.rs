//! What a policy needs to know of a revision, apart from its list of files.
//!
//! These types are stored, so fields may only be added.

use serde::{Deserialize, Serialize};

use crate::{Error, Reason, SealedFile};

/// The name that `model-signing` gives to a folder's signature.
pub const SIGNATURE_FILE: &str = "model.sig";
/// The limit for all signatures of a revision. A signature of 60,000 files has about this size.
pub const MAX_SIGNATURE_BYTES: usize = 16 << 20;
pub const MAX_SIGNATURES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Evidence {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub signatures: Vec<Signature>,
    /// Why a signature that exists is not among them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unusable: Option<Unusable>,
    /// The OCI manifest that has the revision's layers, after the indexes that lead to it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<String>,
    /// The files that a node has unpacked, or that a writer has written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contents: Option<Vec<SealedFile>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Signature {
    pub bundle: String,
    /// When the control plane first had it, in seconds since 1970. A certificate that was valid
    /// then stays good for this revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unusable {
    TooLarge,
    /// It has the format of cosign 2, which is no bundle.
    OlderCosign,
}

/// What a node has found in a revision's archives, or in a writer's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub files: Vec<SealedFile>,
    /// It has the signature that is among those files.
    pub evidence: Evidence,
}

impl Unusable {
    pub(super) fn error(self) -> Error {
        match self {
            Self::TooLarge => Error::new(
                Reason::SignatureMalformed,
                "its signatures are beyond the limit of 32, with 16 MiB in all; check that \
                 model.sig is one, and remove those that are not needed",
            ),
            Self::OlderCosign => super::unsupported("in the format of cosign 2"),
        }
    }
}

impl Evidence {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds a signature file. A reader may cut it off after [`MAX_SIGNATURE_BYTES`] and one byte.
    pub fn add_file(&mut self, content: &[u8]) {
        if content.len() > MAX_SIGNATURE_BYTES {
            self.unusable = Some(Unusable::TooLarge);
            return;
        }
        let (bundle, _, _) = encoding_rs::UTF_8.decode(content);
        self.add(Signature {
            bundle: bundle.into(),
            seen_at: None,
        });
    }

    fn add(&mut self, signature: Signature) {
        let mut known = self.signatures.iter_mut();
        if let Some(known) = known.find(|known| known.bundle == signature.bundle) {
            known.seen_at = signature.seen_at.or(known.seen_at);
            return;
        }
        let all = self.signatures.iter().chain([&signature]);
        let bytes: usize = all.map(|signature| signature.bundle.len()).sum();
        if bytes > MAX_SIGNATURE_BYTES || self.signatures.len() == MAX_SIGNATURES {
            self.unusable = Some(Unusable::TooLarge);
        } else {
            self.signatures.push(signature);
        }
    }

    /// Keeps what a caller may state of a revision: only what can be checked.
    pub fn untrusted(&self) -> Self {
        let mut kept = Self {
            unusable: self.unusable,
            manifests: self.manifests.clone(),
            ..Self::default()
        };
        for signature in self.signatures.iter().take(MAX_SIGNATURES + 1) {
            kept.add_file(signature.bundle.as_bytes());
        }
        kept
    }

    /// Adds what was found earlier for the same revision. The newer signatures come first, so that
    /// the limits never keep a new one out.
    pub fn after(mut self, earlier: &Self) -> Self {
        let unusable = match self.signatures[..] {
            [] => self.unusable.or(earlier.unusable),
            _ => self.unusable,
        };
        for signature in &earlier.signatures {
            self.add(signature.clone());
        }
        if self.manifests.is_empty() {
            self.manifests.clone_from(&earlier.manifests);
        }
        Self {
            unusable,
            contents: earlier.contents.clone().or(self.contents),
            ..self
        }
    }

    /// Whether this has anything that `known` lacks.
    pub fn adds_to(&self, known: &Self) -> bool {
        let is_known = |it: &Signature| {
            known
                .signatures
                .iter()
                .any(|known| known.bundle == it.bundle)
        };
        !self.signatures.iter().all(is_known)
            || (self.unusable.is_some() && self.unusable != known.unusable)
            || (self.contents.is_some() && known.contents.is_none())
            || (!self.manifests.is_empty() && self.manifests != known.manifests)
    }

    /// Dates the signatures that have no date yet.
    pub fn seen_at(mut self, now: u64) -> Self {
        for signature in &mut self.signatures {
            signature.seen_at.get_or_insert(now);
        }
        self
    }
}

impl From<Contents> for Evidence {
    fn from(contents: Contents) -> Self {
        Self {
            contents: Some(contents.files),
            ..contents.evidence.untrusted()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of<T: ToString>(bundles: impl IntoIterator<Item = T>) -> Evidence {
        let mut evidence = Evidence::default();
        for bundle in bundles {
            evidence.add_file(bundle.to_string().as_bytes());
        }
        evidence
    }

    #[test]
    fn a_signature_keeps_its_first_date_and_a_caller_can_give_none() {
        let earlier = of(["old", "both"]).seen_at(1);
        let merged = of(["new", "both"]).after(&earlier).seen_at(2);
        let dates = merged.signatures.iter();
        let dates = Vec::from_iter(dates.map(|it| (it.bundle.as_str(), it.seen_at.unwrap())));
        assert_eq!(dates, [("new", 2), ("both", 1), ("old", 1)]);

        let claimed = Evidence {
            contents: Some(Vec::new()),
            ..earlier
        };
        assert_eq!(claimed.untrusted(), of(["old", "both"]));
    }

    #[test]
    fn old_signatures_never_keep_a_new_one_out() {
        let merged = of(["new"]).after(&of(0..MAX_SIGNATURES));
        assert_eq!(merged.signatures[0].bundle, "new");
        assert_eq!(merged.signatures.len(), MAX_SIGNATURES);
        assert_eq!(merged.unusable, None);
        assert_eq!(of(0..=MAX_SIGNATURES).unusable, Some(Unusable::TooLarge));
    }
}
