//! An admin's rules for which models may be published, and how a revision is judged by them.
//!
//! A revision is judged more than once, since more is known of it each time: from its listing, from
//! its seal, and from what its archives or its writer give.

mod sources;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    Digest, Error, Evidence, Filter, Pin, Reason, RelPath, Result, Seal, SealedFile, Selection,
    quoted, quoted_list,
    signature::{self, Files, SignedFiles, Signer},
};

/// A policy as the admin wrote it. A malformed rule lets nothing pass.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    /// It is empty for the signers of a command line.
    pub name: String,
    /// Whether a violation is only reported.
    pub only_warns: bool,
    /// `None` allows every source, and an empty list allows none.
    pub allowed_sources: Option<Vec<String>>,
    pub denied_files: Vec<String>,
    /// `None` asks for no signature, and an empty list accepts none.
    pub signers: Option<Vec<Signer>>,
}

/// A revision to judge.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub source: &'a str,
    /// Where the files really come from, if the model's owner could make that any other place than
    /// the source names.
    pub address: Option<&'a str>,
    pub pin: &'a Pin,
    pub seal: Option<&'a Seal>,
    /// In seconds since 1970.
    pub now: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Approval {
    pub signers: Vec<String>,
    /// The digests that files must turn out to have.
    pub digests: BTreeMap<RelPath, Digest>,
    /// Whether the revision must be judged again once its contents are known.
    pub is_provisional: bool,
}

impl Policy {
    /// Fails with the first rule that is malformed.
    pub fn check(&self) -> Result<()> {
        for pattern in self.allowed_sources.iter().flatten() {
            sources::check(pattern).map_err(|error| error.about("allowedSources"))?;
        }
        self.denied()?;
        for signer in self.signers.iter().flatten() {
            let about_it = |error: Error| error.about(format!("the signer {}", signer.name));
            signer.check().map_err(about_it)?;
        }
        Ok(())
    }

    /// Whether it has a rule that needs the contents of an archive, or a writer's output.
    pub fn concerns_files(&self) -> bool {
        self.signers.is_some() || !self.denied_files.is_empty()
    }

    /// Judges what is known before any origin is asked.
    pub fn judge_source(&self, source: &str) -> Result<()> {
        self.check_source(source).map_err(|error| self.named(error))
    }

    pub fn judge(&self, candidate: &Candidate) -> Result<Approval> {
        self.apply(candidate).map_err(|error| self.named(error))
    }

    /// Judges the name of a file that is served alone.
    pub fn judge_name(&self, path: &RelPath) -> Result<()> {
        self.check_names([path]).map_err(|error| self.named(error))
    }

    /// Verifies a folder's signature once, for [`Self::judge_file`].
    pub fn signed_files(&self, evidence: &Evidence, now: u64) -> Result<SignedFiles> {
        let signers = self.signers.as_deref().unwrap_or_default();
        signature::signed_files(signers, evidence, now).map_err(|error| self.named(error))
    }

    pub fn judge_file(&self, signed: &SignedFiles, file: &SealedFile) -> Result<()> {
        signed.check(file.into()).map_err(|error| self.named(error))
    }

    fn apply(&self, candidate: &Candidate) -> Result<Approval> {
        self.check_source(candidate.source)?;
        // A signature proves the bytes, wherever they come from.
        if self.signers.is_none() {
            let addresses = candidate.address.map(String::from).into_iter();
            for address in addresses.chain(other_repositories(candidate.pin)) {
                self.check_address(&address)?;
            }
        }
        let files = Files::of(candidate.pin, candidate.seal);
        // The files of an archive that is unpacked count, and the archive itself does not.
        self.check_names(files.published.iter().flatten().map(|file| file.path))?;

        let mut approval = Approval {
            is_provisional: files.published.is_none() && !self.denied_files.is_empty(),
            ..Approval::default()
        };
        if let Some(signers) = &self.signers {
            match signature::verify(signers, &files, candidate.now)? {
                Some(signed) => {
                    approval.signers.push(signed.signer);
                    approval.digests = signed.digests;
                }
                None => approval.is_provisional = true,
            }
        }
        Ok(approval)
    }

    fn named(&self, error: Error) -> Error {
        match self.name.as_str() {
            "" => error,
            name => error.about(format!("against the policy {name}")),
        }
    }

    fn allows(&self, source: &str) -> bool {
        let matches = |pattern: &String| sources::matches(pattern, source);
        let patterns = self.allowed_sources.as_ref();
        patterns.is_none_or(|patterns| patterns.iter().any(matches))
    }

    fn check_source(&self, source: &str) -> Result<()> {
        if self.allows(source) {
            return Ok(());
        }
        let remedy = match self.allowed_sources.as_deref() {
            None | Some([]) => "an admin can allow it".into(),
            Some(patterns) => format!("use one like {}", quoted_list(patterns)),
        };
        let message = format!("{} is no allowed source; {remedy}", quoted(source));
        Err(Error::new(Reason::SourceNotAllowed, message))
    }

    fn check_address(&self, address: &str) -> Result<()> {
        if self.allows(address) {
            return Ok(());
        }
        let message = format!(
            "its files come from {}, which its source does not name; an admin can add that to \
             allowedSources",
            quoted(address)
        );
        Err(Error::new(Reason::SourceNotAllowed, message))
    }

    /// The patterns in lower case, since a loader may ignore the case of an extension.
    fn denied(&self) -> Result<Selection> {
        let patterns = self.denied_files.iter();
        let patterns = Vec::from_iter(patterns.map(|pattern| pattern.to_lowercase()));
        Selection::new(&[], &patterns).map_err(|error| error.about("deniedFiles"))
    }

    fn check_names<'a>(&self, paths: impl IntoIterator<Item = &'a RelPath>) -> Result<()> {
        let selection = self.denied()?;
        let filter = Filter::new(&selection);
        let mut denied = Vec::new();
        for path in paths {
            let path = path.as_str();
            let in_lower_case = path.to_lowercase();
            let below_each_folder = in_lower_case.match_indices('/').map(|(slash, _)| slash + 1);
            for start in below_each_folder.chain([0]) {
                if filter.excludes(&in_lower_case[start..])? {
                    denied.push(path.to_owned());
                    break;
                }
            }
        }
        if denied.is_empty() {
            return Ok(());
        }
        let message = format!(
            "it has the denied file {}; exclude what matches {}",
            quoted_list(&denied),
            quoted_list(&self.denied_files)
        );
        Err(Error::new(Reason::FileDenied, message))
    }
}

/// The repositories from which a kit takes the layers of its parents, as sources.
fn other_repositories(pin: &Pin) -> BTreeSet<String> {
    let urls = pin
        .files()
        .iter()
        .filter_map(|file| file.repository.as_ref());
    let as_source = |url: &Url| {
        let host = url.authority().replace("registry-1.docker.io", "docker.io");
        format!("oci://{host}/{}", url.path().trim_start_matches("/v2/"))
    };
    urls.map(as_source).collect()
}

impl Candidate<'_> {
    /// Fails unless each of the policies holds.
    pub fn judge<'p>(&self, policies: impl IntoIterator<Item = &'p Policy>) -> Result<Approval> {
        let mut all = Approval::default();
        for policy in policies {
            let approval = policy.judge(self)?;
            for (path, digest) in approval.digests {
                let earlier = *all.digests.entry(path.clone()).or_insert(digest);
                if earlier != digest {
                    return Err(Error::changed_since_signing(digest, earlier).about(path));
                }
            }
            all.signers.extend(approval.signers);
            all.is_provisional |= approval.is_provisional;
        }
        all.signers.sort();
        all.signers.dedup();
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Check, Origin, PinnedFile};

    fn pin(path: &str) -> Pin {
        let file = PinnedFile::new(path.parse().unwrap(), Some(1), Check::Etag("e".into()));
        let url = "https://h/f".parse().unwrap();
        Pin::new(Origin::Http { url }, vec![file]).unwrap()
    }

    fn judge(policy: &Policy, pin: &Pin, address: Option<&str>) -> Result<bool, Reason> {
        let candidate = Candidate {
            source: "hf://acme/model",
            address,
            pin,
            seal: None,
            now: 0,
        };
        let outcome = policy.judge(&candidate);
        outcome.map(|it| it.is_provisional).map_err(|it| it.reason)
    }

    fn denying(pattern: &str) -> Policy {
        Policy {
            denied_files: vec![pattern.into()],
            ..Policy::default()
        }
    }

    #[test]
    fn a_file_is_denied_in_any_case_and_in_any_folder() {
        let is_denied = |pattern, path| judge(&denying(pattern), &pin(path), None).is_err();
        assert!(is_denied("*.bin", "sub/Model.BIN"));
        assert!(is_denied("Setup.py", "sub/setup.py"));
        assert!(is_denied("code/", "sub/code/a"));
        assert!(!is_denied("*.bin", "a.bin.json"));
    }

    #[test]
    fn an_archive_is_judged_by_what_it_holds() {
        let archive = pin("a.tar").unpacking(&Selection::default()).unwrap();
        let holding = |path: &str| {
            let file = SealedFile {
                path: path.parse().unwrap(),
                size: 1,
                sha256: Digest::of(""),
            };
            archive.clone().with_evidence(Evidence {
                contents: Some(vec![file]),
                ..Evidence::default()
            })
        };
        assert_eq!(judge(&denying("*.tar"), &archive, None), Ok(true));
        assert_eq!(judge(&denying("*.tar"), &holding("a"), None), Ok(false));
        let outcome = judge(&denying("*.py"), &holding("a.py"), None);
        assert_eq!(outcome, Err(Reason::FileDenied));
    }

    #[test]
    fn a_source_that_is_only_claimed_needs_its_address_allowed_too() {
        let allowing = |patterns: &[&str]| Policy {
            allowed_sources: Some(patterns.iter().map(ToString::to_string).collect()),
            ..Policy::default()
        };
        let is_allowed = |patterns, address| judge(&allowing(patterns), &pin("a"), address).is_ok();
        assert!(is_allowed(&["hf://acme/*"], None));
        assert!(!is_allowed(&["hf://acme/*"], Some("import://m")));
        assert!(!is_allowed(&["import://*"], Some("import://m")));
        assert!(is_allowed(
            &["hf://acme/*", "import://*"],
            Some("import://m")
        ));
        assert!(!is_allowed(&[], None));
    }

    #[test]
    fn a_kits_parent_must_be_allowed_too() {
        let file = PinnedFile {
            repository: "https://other:5000/v2/base/m".parse().ok(),
            ..pin("a").files()[0].clone()
        };
        let kit = Pin::new(pin("a").origin().clone(), vec![file]).unwrap();
        let allowing = |parent: &str| Policy {
            allowed_sources: Some(vec!["hf://acme/*".into(), parent.into()]),
            ..Policy::default()
        };
        assert!(judge(&allowing("oci://other:5000/base/*"), &kit, None).is_ok());
        assert!(judge(&allowing("oci://other:5000/own/*"), &kit, None).is_err());
    }

    #[test]
    fn removing_the_last_signer_does_not_lift_the_rule() {
        let policy = Policy {
            signers: Some(Vec::new()),
            ..Policy::default()
        };
        let outcome = judge(&policy, &pin("a"), None);
        assert_eq!(outcome, Err(Reason::SignatureMissing));
    }
}
