//! Compares a revision's layers with the OCI manifest whose digest cosign has signed.
//!
//! An import only claims to be of that manifest. So its files must also have the names and the
//! order that the manifest gives them.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use sigstore_types::Statement;

use super::{Files, malformed};
use crate::{Archive, Digest, Error, Reason, RelPath, Result};

const NAME_ANNOTATIONS: [&str; 3] = [
    "org.cncf.model.filepath",
    "org.cnai.model.filepath",
    "org.opencontainers.image.title",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    config: Option<Descriptor>,
    #[serde(alias = "blobs")]
    layers: Option<Vec<Descriptor>>,
    manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    digest: Digest,
    #[serde(default)]
    media_type: String,
    #[serde(default)]
    annotations: HashMap<String, String>,
}

impl Descriptor {
    fn name(&self) -> Option<&str> {
        let name = NAME_ANNOTATIONS
            .iter()
            .find_map(|key| self.annotations.get(*key))?;
        let name = name.trim_start_matches("./").trim_start_matches("../");
        Some(name.trim_end_matches('/'))
    }

    /// Licences of equal names are numbered.
    fn may_be_named(&self, path: &RelPath) -> bool {
        self.media_type.ends_with(".license") || self.name().is_none_or(|it| it == path.as_str())
    }

    fn is_unnamed_tar(&self) -> bool {
        self.name().is_none() && self.media_type.contains(".tar")
    }
}

pub fn compare(statement: &Statement, files: &Files) -> Result<()> {
    let manifest = signed_manifest(statement, &files.pin.evidence().manifests)?;
    let layers = manifest.layers.iter().flatten();
    let layers = Vec::from_iter(layers.chain(&manifest.config));
    let mut by_digest = HashMap::<_, Vec<_>>::new();
    for layer in &layers {
        by_digest.entry(layer.digest).or_default().push(*layer);
    }
    let archives = files.archives();
    let archive_paths: HashSet<_> = archives.iter().map(|archive| &archive.path).collect();

    for (path, digest) in &files.fetched {
        let Some(layers) = digest.and_then(|digest| by_digest.get(&digest)) else {
            let message = format!(
                "{path} is no layer of the signed manifest; pack all files into one artifact, and \
                 sign that"
            );
            return Err(Error::new(Reason::UnsignedFile, message));
        };
        let has_its_name = layers.iter().any(|layer| layer.may_be_named(path));
        if files.pin.is_uploaded() && !archive_paths.contains(path) && !has_its_name {
            let message = format!("{path} was signed under another name; export the model again");
            return Err(Error::new(Reason::SignedFileRenamed, message));
        }
    }
    if files.pin.is_uploaded() && !are_in_order(archives, files, &layers) {
        let message = "its layers are not those of the signed manifest, in their order; export the \
                       model again";
        return Err(Error::new(Reason::SignedFileChanged, message));
    }
    Ok(())
}

/// Follows the indexes from the signed digest. Each is parsed only once its digest is proven.
fn signed_manifest(statement: &Statement, chain: &[String]) -> Result<Manifest> {
    let subjects = statement.subject.iter();
    let signed = subjects.filter_map(|subject| subject.digest.sha256.as_ref());
    let mut expected = Vec::from_iter(signed.map(|digest| Digest(*digest.as_bytes())));
    let mut manifest = None;
    for json in chain {
        if !expected.contains(&Digest::of(json)) {
            manifest = None;
            break;
        }
        let parsed: Manifest = serde_json::from_str(json).map_err(malformed)?;
        expected = parsed.manifests.iter().map(|entry| entry.digest).collect();
        manifest = Some(parsed);
    }
    manifest.ok_or_else(|| {
        let message = "its signature is of another manifest; sign this one";
        Error::new(Reason::SignedFileChanged, message)
    })
}

/// A later layer may replace the files of an earlier one. Only a named layer may be left out, as a
/// filter does.
fn are_in_order(archives: &[Archive], files: &Files, layers: &[&Descriptor]) -> bool {
    let digests: HashMap<_, _> = files.fetched.iter().copied().collect();
    let digest_of = |archive: &Archive| *digests.get(&archive.path)?;
    let mut rest = archives.iter().map(digest_of).peekable();
    let mut is_accounted_for = |layer: &&Descriptor| {
        rest.next_if_eq(&Some(layer.digest)).is_some() || !layer.is_unnamed_tar()
    };
    layers.iter().all(&mut is_accounted_for) && rest.next().is_none()
}
