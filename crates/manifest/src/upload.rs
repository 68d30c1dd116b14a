//! Revisions whose files a caller sends, since they have no origin that a node could read.
//!
//! The caller states each file's digest in an [`Offer`]. The statement is trusted only within one
//! [`Scope`], so a caller must send the bytes of any file that its own namespace lacks.

use serde::{Deserialize, Serialize};

use crate::{
    Archives, Check, Digest, Error, Evidence, Identity, Match, Origin, Pin, PinnedFile, Reason,
    Request, Result, Revision, Seal, Source, quoted,
};

/// The namespace that an upload belongs to. It is part of each file's fetch key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Scope(pub Digest);

impl Scope {
    /// `tenant` tells the namespace from an earlier one of the same name.
    pub fn new(namespace: &str, tenant: &str) -> Self {
        Self(Digest::of_fields(["upload", namespace, tenant]))
    }
}

/// The files that a caller offers to send.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub seal: Seal,
    /// It is `None` for the files of a folder.
    pub original: Option<Original>,
    /// The signatures, which the seal need not have among its files.
    #[serde(default, skip_serializing_if = "Evidence::is_empty")]
    pub evidence: Evidence,
}

/// What an imported revision was where it was exported.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Original {
    pub identity: Identity,
    pub commit: Option<String>,
    pub archives: Option<Archives>,
}

impl Original {
    pub fn new(revision: &Revision, archives: Option<Archives>) -> Self {
        Self {
            identity: revision.identity.clone(),
            commit: revision.commit.clone(),
            archives,
        }
    }

    /// Whether this revision is one that the request could resolve to.
    pub fn answers(&self, request: &Request) -> bool {
        request.matches(&self.identity, self.commit.as_deref()) == Match::Exact
    }

    /// The commit becomes a folder's name, and the layers are looked up in the pin.
    fn check(&self, seal: &Seal) -> Result<()> {
        let damaged = |what: String| {
            Error::new(
                Reason::UnsafeArchive,
                format!("{what}; export the model again"),
            )
        };
        if let Some(commit) = self
            .commit
            .as_ref()
            .filter(|commit| !crate::is_commit(commit))
        {
            return Err(damaged(format!("{} is no commit", quoted(commit))));
        }

        for layer in self.archives.iter().flat_map(|archives| &archives.layers) {
            if seal
                .files
                .binary_search_by(|file| file.path.cmp(&layer.path))
                .is_err()
            {
                return Err(damaged(format!("the seal lacks the layer {}", layer.path)));
            }
        }

        Ok(())
    }
}

impl Offer {
    /// Refuses an offer that is not for a model with this request.
    pub fn check_against(&self, request: &Request) -> Result<()> {
        let identity = request.identity();
        match &self.original {
            Some(original) if original.answers(request) => self.check_sha256(request),
            Some(original) => Err(Error::invalid(format!(
                "its source is {identity}, and the import is of {}; give another --name",
                original.identity
            ))),
            None if request.source.is_sent_by_a_caller() => self.check_sha256(request),
            None => Err(Error::invalid(format!(
                "its source is {identity}; push under another --name, or change the source to \
                 push://NAME"
            ))),
        }
    }

    fn check_sha256(&self, request: &Request) -> Result<()> {
        match (request.sha256, &self.seal.files[..]) {
            (None, _) => Ok(()),
            (Some(expected), [file]) if file.sha256 == expected => Ok(()),
            (Some(expected), [file]) => {
                let message = format!(
                    "{} has SHA-256 {}, and not {expected}; fix the file or the model's sha256",
                    file.path, file.sha256
                );
                Err(Error::new(Reason::DigestMismatch, message))
            }
            (Some(_), files) => Err(Error::invalid(format!(
                "sha256 is for one file, but {} are selected; include one",
                files.len()
            ))),
        }
    }

    /// Builds the pin of the revision, for a model that asks for `identity`.
    pub fn pin(&self, scope: Scope, identity: &Identity) -> Result<Pin> {
        if self.seal.files.is_empty() {
            let message = "there is no file to send; check the folder and the filters";
            return Err(Error::new(Reason::NoFilesSelected, message));
        }

        let original = self.original.as_ref();
        let origin = Origin::Upload {
            scope,
            commit: original.and_then(|original| original.commit.clone()),
            archives: original.and_then(|original| original.archives.clone()),
        };
        let files = self.seal.files.iter().map(|file| {
            PinnedFile::new(
                file.path.clone(),
                Some(file.size),
                Check::Sha256(file.sha256),
            )
        });
        let pin = Pin::new(origin, files.collect())?.with_evidence(self.evidence.untrusted());
        pin.check_limits()?;
        self.seal.check_against(&pin)?;

        match original {
            Some(original) => original.check(&self.seal).map(|()| pin),
            None if identity.unpack => pin.unpacking(&identity.selection),
            None => Ok(pin),
        }
    }
}

impl Source {
    /// Whether the files of this source reach a node only by an upload.
    pub fn is_sent_by_a_caller(&self) -> bool {
        matches!(self, Self::Push(_) | Self::Volume(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SealedFile;

    const COMMIT: &str = "0123456789012345678901234567890123456789";

    fn request(source: &str) -> Request {
        Request::parse(source, &[], &[], "").unwrap()
    }

    fn folder(paths: &[&str]) -> Offer {
        let file = |path: &&str| SealedFile {
            path: path.parse().unwrap(),
            size: 1,
            sha256: Digest::of(path),
        };
        Offer {
            seal: Seal {
                files: paths.iter().map(file).collect(),
            },
            original: None,
            evidence: Evidence::default(),
        }
    }

    fn import(commit: &str) -> Offer {
        let original = Original {
            identity: request("hf://acme/model").identity(),
            commit: Some(commit.into()),
            archives: None,
        };
        Offer {
            original: Some(original),
            ..folder(&["a"])
        }
    }

    fn pin_in(offer: &Offer, namespace: &str, tenant: &str) -> Result<Pin> {
        offer.pin(
            Scope::new(namespace, tenant),
            &request("push://m").identity(),
        )
    }

    #[test]
    fn only_the_same_tenant_shares_a_fetch_key_or_a_name() {
        let key = |pin: &Pin| pin.fetch_key(&pin.files()[0]);
        let own = pin_in(&folder(&["a"]), "team", "1").unwrap();
        let next = pin_in(&folder(&["a", "b"]), "team", "1").unwrap();
        assert_eq!(key(&own), key(&next));
        assert_ne!(own.id(), next.id());

        for (namespace, tenant) in [("other", "1"), ("team", "2")] {
            let other = pin_in(&folder(&["a"]), namespace, tenant).unwrap();
            assert_ne!(key(&own), key(&other));
            assert_ne!(own.id(), other.id());
        }
    }

    #[test]
    fn an_import_keeps_its_commit_but_shares_no_name_or_fetch_key() {
        let [first, second] = ["a", "b"].map(|team| pin_in(&import(COMMIT), team, "").unwrap());
        assert_ne!(first.id(), second.id());
        assert_eq!(first.commit(), Some(COMMIT));
        assert_ne!(
            first.fetch_key(&first.files()[0]),
            second.fetch_key(&second.files()[0])
        );
    }

    #[test]
    fn an_offer_fits_only_the_source_that_it_is_of() {
        let fits = |offer: &Offer, source: &str| offer.check_against(&request(source)).is_ok();
        assert!(fits(&folder(&["a"]), "push://m"));
        assert!(fits(&folder(&["a"]), "pvc://claim/m"));
        assert!(!fits(&folder(&["a"]), "hf://acme/model"));
        assert!(fits(&import(COMMIT), "hf://acme/model"));
        assert!(fits(&import(COMMIT), &format!("hf://acme/model@{COMMIT}")));
        assert!(!fits(&import(COMMIT), "hf://acme/model@v2"));
        assert!(!fits(&import(COMMIT), "push://m"));
    }

    #[test]
    fn a_malformed_offer_is_refused() {
        for offer in [
            folder(&[]),
            folder(&["b", "a"]),
            folder(&["a", "a/b"]),
            import("../x"),
        ] {
            assert!(pin_in(&offer, "team", "").is_err(), "{offer:?}");
        }
    }

    #[test]
    fn an_import_must_have_the_digest_that_it_claims() {
        let pinned = Request::parse("https://h/a", &[], &[], &Digest::of("a").to_string()).unwrap();
        let original = Original {
            identity: pinned.identity(),
            commit: None,
            archives: None,
        };
        let check = |path| {
            let offer = Offer {
                original: Some(original.clone()),
                ..folder(&[path])
            };
            offer.check_against(&pinned).map_err(|error| error.reason)
        };
        assert_eq!(check("a"), Ok(()));
        assert_eq!(check("b"), Err(Reason::DigestMismatch));
    }
}
