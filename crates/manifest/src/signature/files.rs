//! Compares a revision's files with those that `model-signing` has listed.
//!
//! Each file must be signed. A signed file may be absent, since filters leave files out.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
};

use serde::Deserialize;
use sigstore_types::Statement;

use super::{File, MAX_SIGNATURE_BYTES, SIGNATURE_FILE, malformed, unsupported};
use crate::{Archive, Digest, Error, Reason, RelPath, Result, quoted};

/// The limit on all files that pass because the signer has ignored their paths. Every signature
/// ignores `.github`, so without a limit a whole other model could pass there.
const MAX_IGNORED_BYTES: u64 = 1 << 20;

pub struct SignedFiles {
    digests: HashMap<String, Digest>,
    /// Whether one file was signed alone, and so without its folder.
    is_of_one_file: bool,
    /// The files and folders that the signer has chosen not to sign.
    ignored: Vec<String>,
}

#[derive(Deserialize)]
struct Predicate {
    serialization: Serialization,
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Serialization {
    method: String,
    hash_type: String,
    #[serde(default)]
    ignore_paths: Vec<String>,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    algorithm: String,
    digest: String,
}

fn check_algorithm(name: &str) -> Result<()> {
    if name == "sha256" {
        return Ok(());
    }
    Err(unsupported(&format!("of {} digests", quoted(name))))
}

impl SignedFiles {
    pub(super) fn parse(statement: Statement) -> Result<Self> {
        let Predicate {
            serialization,
            resources,
        } = serde_json::from_value(statement.predicate).map_err(malformed)?;
        if serialization.method != "files" {
            return Err(unsupported(&format!(
                "of {}",
                quoted(&serialization.method)
            )));
        }
        check_algorithm(&serialization.hash_type)?;

        let is_of_one_file = matches!(&resources[..], [only] if only.name == ".");
        let mut digests = HashMap::new();
        for resource in resources {
            check_algorithm(&resource.algorithm)?;
            // The signature of a single file has that file's name only in its subject.
            let name = match &statement.subject[..] {
                [subject] if is_of_one_file => subject.name.clone(),
                _ => resource.name,
            };
            let digest = resource.digest.parse().map_err(malformed)?;
            if digests.insert(name, digest).is_some() {
                return Err(malformed("it lists a file twice"));
            }
        }
        Ok(Self {
            digests,
            is_of_one_file,
            ignored: serialization.ignore_paths,
        })
    }

    /// Returns the signed digests of those files whose digests are unknown. `archives` are never
    /// ignored, since one could unpack to any name.
    pub(super) fn compare(
        &self,
        files: &[File],
        archives: &[Archive],
    ) -> Result<BTreeMap<RelPath, Digest>> {
        let archives: HashSet<_> = archives.iter().map(|archive| &archive.path).collect();
        let mut unknown = BTreeMap::new();
        let mut has_signed_file = false;
        let mut allowance = MAX_IGNORED_BYTES;
        for file in files {
            match (self.digest_of(file.path), file.sha256) {
                (Some(signed), Some(actual)) if signed != actual => {
                    return Err(Error::changed_since_signing(signed, actual).about(file.path));
                }
                (Some(signed), actual) => {
                    has_signed_file = true;
                    unknown.extend(actual.is_none().then(|| (file.path.clone(), signed)));
                }
                (None, _)
                    if !archives.contains(file.path) && self.ignores(file, &mut allowance) => {}
                (None, _) => return Err(self.unsigned(file, files)),
            }
        }
        if !has_signed_file {
            let message = "the signature covers none of its files; check the filters";
            return Err(Error::new(Reason::UnsignedFile, message));
        }
        Ok(unknown)
    }

    /// Checks one file, without knowing the others.
    pub(crate) fn check(&self, file: File) -> Result<()> {
        if self.digest_of(file.path).is_none() && self.ignores(&file, &mut { MAX_IGNORED_BYTES }) {
            return Ok(());
        }
        self.compare(&[file], &[]).map(drop)
    }

    fn digest_of(&self, path: &RelPath) -> Option<Digest> {
        let mut name = path.as_str();
        if self.is_of_one_file {
            name = name.rsplit('/').next().unwrap_or(name);
        }
        self.digests.get(name).copied()
    }

    /// Whether the file may pass unsigned. If so, its size is taken from `allowance`.
    fn ignores(&self, file: &File, allowance: &mut u64) -> bool {
        let path = file.path.as_str();
        let size = file.size.unwrap_or(u64::MAX);
        if path == SIGNATURE_FILE {
            return size <= MAX_SIGNATURE_BYTES as u64;
        }
        let is_below =
            |ignored: &String| !ignored.is_empty() && Path::new(path).starts_with(ignored);
        let is_ignored = self.ignored.iter().any(is_below) && size <= *allowance;
        if is_ignored {
            *allowance -= size;
        }
        is_ignored
    }

    fn unsigned(&self, file: &File, files: &[File]) -> Error {
        let path = file.path;
        let is_absent = |name: &str| files.iter().all(|file| file.path.as_str() != name);
        let twins = self
            .digests
            .iter()
            .filter(|(_, signed)| Some(**signed) == file.sha256);
        let former_name = twins.map(|(name, _)| name).min().filter(|it| is_absent(it));
        match former_name {
            Some(name) => Error::new(
                Reason::SignedFileRenamed,
                format!(
                    "{path} was signed as {}; restore that name, or sign the model again",
                    quoted(name)
                ),
            ),
            None => Error::new(
                Reason::UnsignedFile,
                format!("{path} is not in the signature; exclude it, or sign the model again"),
            ),
        }
    }
}

impl Error {
    /// The error does not name the file, so the caller must add that.
    pub fn changed_since_signing(signed: Digest, actual: Digest) -> Self {
        let message = format!(
            "it was signed with SHA-256 {signed}, and has {actual}; restore the file, or sign the \
             model again"
        );
        Self::new(Reason::SignedFileChanged, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Compares `name=content` and `name`, each of 1 MiB, with a list of the files `a` and `sub/b`.
    fn compare(files: &[&str]) -> Result<usize, Reason> {
        let list = SignedFiles {
            digests: HashMap::from(["a", "sub/b"].map(|name| (name.into(), Digest::of(name)))),
            is_of_one_file: false,
            ignored: vec![".git".into(), String::new()],
        };
        let parse = |file: &&str| match file.split_once('=') {
            Some((name, content)) => (name.parse().unwrap(), Some(Digest::of(content))),
            None => (file.parse().unwrap(), None),
        };
        let files: Vec<(RelPath, _)> = files.iter().map(parse).collect();
        let files = Vec::from_iter(files.iter().map(|(path, sha256)| File {
            path,
            size: Some(MAX_IGNORED_BYTES),
            sha256: *sha256,
        }));
        let outcome = list.compare(&files, &[Archive::new(".git/a.tar".parse().unwrap())]);
        outcome.map(|unknown| unknown.len()).map_err(|it| it.reason)
    }

    #[test]
    fn each_file_is_signed_or_ignored_and_any_may_be_absent() {
        assert_eq!(compare(&["a=a", "sub/b", ".git/x", "model.sig"]), Ok(1));
        assert_eq!(compare(&["a=a"]), Ok(0));
        assert_eq!(compare(&["a=sub/b"]), Err(Reason::SignedFileChanged));
        assert_eq!(compare(&["a", ".gitx"]), Err(Reason::UnsignedFile));
        assert_eq!(
            compare(&["a", ".git/x", ".git/y"]),
            Err(Reason::UnsignedFile)
        );
        assert_eq!(compare(&["a", "sub/model.sig"]), Err(Reason::UnsignedFile));
        assert_eq!(compare(&["a", "copy=a"]), Err(Reason::UnsignedFile));
        assert_eq!(compare(&["a", "b=sub/b"]), Err(Reason::SignedFileRenamed));
        assert_eq!(compare(&[".git/x"]), Err(Reason::UnsignedFile));
        assert_eq!(compare(&["a", ".git/a.tar"]), Err(Reason::UnsignedFile));
    }
}
