//! Compares a revision's layers with the OCI manifest whose digest cosign has signed.
//!
//! An import only claims to be of that manifest. So its files must also have the names, the order
//! and the folders that the manifest gives them.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use sigstore_types::Statement;

use super::{File, Files, malformed};
use crate::{Archive, Digest, Error, Reason, RelPath, Result};

const MODELCAR_ROOT: &str = "models";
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

    for File { path, sha256, .. } in &files.fetched {
        let Some(layers) = sha256.and_then(|digest| by_digest.get(&digest)) else {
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
    if files.pin.is_uploaded() && !manifest.is_unpacked_as(archives, files) {
        let message = "it is not unpacked as the signed manifest says; export the model again";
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

impl Manifest {
    /// A later layer may replace the files of an earlier one. Only a named layer may be left out,
    /// as a filter does.
    fn is_unpacked_as(&self, archives: &[Archive], files: &Files) -> bool {
        let digests: HashMap<_, _> = files
            .fetched
            .iter()
            .map(|it| (it.path, it.sha256))
            .collect();
        let mut rest = archives.iter().peekable();
        let mut is_accounted_for = |layer: &Descriptor| {
            let is_it =
                |archive: &&Archive| digests.get(&archive.path) == Some(&Some(layer.digest));
            match rest.next_if(is_it) {
                Some(archive) => self.may_place(layer, archive),
                None => !layer.is_unnamed_tar(),
            }
        };
        self.layers.iter().flatten().all(&mut is_accounted_for) && rest.next().is_none()
    }

    /// Whether a resolve could have put the layer's entries where `archive` does.
    fn may_place(&self, layer: &Descriptor, archive: &Archive) -> bool {
        let config_type = self.config.as_ref().map_or("", |it| &it.media_type);
        let is_image = config_type.contains(".image.");
        let is_from_olot = layer.annotations.keys().any(|key| key.starts_with("olot."));
        let has_its_root = match &archive.root {
            Some(root) => is_image && root.as_str() == MODELCAR_ROOT,
            None => !is_image || is_from_olot || layer.name().is_some(),
        };
        // A kit has its folders in its config.
        let parent = layer.name().and_then(|name| Some(name.rsplit_once('/')?.0));
        let has_its_folder = archive.folder.as_ref().is_none_or(|folder| {
            Some(folder.as_str()) == parent || config_type.contains(".kitops.")
        });
        let has_its_name = archive.file.as_ref().map(RelPath::as_str)
            == layer.name().filter(|_| layer.media_type.contains(".raw+"));
        has_its_root && has_its_folder && has_its_name
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Check, Origin, Pin, PinnedFile};

    #[test]
    fn an_import_has_an_images_layers_in_their_order_and_only_their_models() {
        let layer = |name| json!({ "digest": Digest::of(name), "mediaType": "layer.v1.tar+gzip" });
        let config = json!({ "digest": Digest::of(""), "mediaType": "vnd.oci.image.config" });
        let manifest = json!({ "config": config, "layers": [layer("a"), layer("b")] });
        let manifest: Manifest = serde_json::from_value(manifest).unwrap();
        let file = |name: &str| {
            PinnedFile::new(name.parse().unwrap(), None, Check::Sha256(Digest::of(name)))
        };
        let url = "https://h/f".parse().unwrap();
        let pin = Pin::new(Origin::Http { url }, vec![file("a"), file("b")]).unwrap();
        let fits = |names: &[&str], root: &str, folder: &str| {
            let archive = |name: &&str| Archive {
                root: root.parse().ok(),
                folder: folder.parse().ok(),
                ..Archive::new(name.parse().unwrap())
            };
            let archives = Vec::from_iter(names.iter().map(archive));
            manifest.is_unpacked_as(&archives, &Files::of(&pin, None))
        };
        assert!(fits(&["a", "b"], "models", ""));
        assert!(!fits(&["b", "a"], "models", ""));
        assert!(!fits(&["a"], "models", ""));
        assert!(!fits(&["a", "b"], "", ""));
        assert!(!fits(&["a", "b"], "etc", ""));
        assert!(!fits(&["a", "b"], "models", "aside"));
    }
}
