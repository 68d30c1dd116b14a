//! Compares a revision's layers with the OCI manifest whose digest cosign has signed.
//!
//! An import only claims to be of that manifest. So its files must also have the names, the order
//! and the folders that the manifest gives them.

use std::collections::{HashMap, HashSet};

use sigstore_types::Statement;

use super::{File, Files, malformed};
use crate::{
    Archive, Digest, Error, Reason, RelPath, Result,
    oci::{Descriptor, MODELCAR_ROOT, Manifest},
};

pub fn compare(statement: &Statement, files: &Files) -> Result<()> {
    let manifest = signed_manifest(statement, &files.pin.evidence().manifests)?;
    let mut by_digest = HashMap::<_, Vec<_>>::new();
    for layer in manifest.layers().iter().chain(&manifest.config) {
        by_digest.entry(layer.digest).or_default().push(layer);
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
        let has_its_name = layers.iter().any(|layer| may_be_named(layer, path));
        if files.pin.is_uploaded() && !archive_paths.contains(path) && !has_its_name {
            let message = format!("{path} was signed under another name; export the model again");
            return Err(Error::new(Reason::SignedFileRenamed, message));
        }
    }
    if files.pin.is_uploaded() && !is_unpacked_as(&manifest, archives, files) {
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

/// Licences of equal names are numbered.
fn may_be_named(layer: &Descriptor, path: &RelPath) -> bool {
    layer.is_license() || layer.file_path().is_none_or(|own| own == path.as_str())
}

/// A later layer may replace the files of an earlier one. Only a named layer may be left out, as a
/// filter does.
fn is_unpacked_as(manifest: &Manifest, archives: &[Archive], files: &Files) -> bool {
    let digests: HashMap<_, _> = files
        .fetched
        .iter()
        .map(|it| (it.path, it.sha256))
        .collect();
    let mut rest = archives.iter().peekable();
    let mut is_accounted_for = |layer: &Descriptor| {
        let is_it = |archive: &&Archive| digests.get(&archive.path) == Some(&Some(layer.digest));
        match rest.next_if(is_it) {
            Some(archive) => may_place(manifest, layer, archive),
            None => !layer.is_tar() || layer.declared_path().is_some(),
        }
    };
    manifest.layers().iter().all(&mut is_accounted_for) && rest.next().is_none()
}

/// Whether a resolve could have put the layer's entries where `archive` does.
fn may_place(manifest: &Manifest, layer: &Descriptor, archive: &Archive) -> bool {
    let is_image = manifest.has_image_config();
    let path = layer.declared_path();
    let file_path = layer.file_path().filter(|_| layer.is_compressed_file());
    let is_named = path.is_some() || file_path.is_some();
    let has_its_root = match &archive.root {
        Some(root) => is_image && root.as_str() == MODELCAR_ROOT,
        None => !is_image || layer.has_olot_annotations() || is_named,
    };
    // A kit has its folders in its config.
    let parent = path
        .as_deref()
        .and_then(|path| Some(path.rsplit_once('/')?.0));
    let has_its_folder = archive.folder.as_ref().is_none_or(|folder| {
        Some(folder.as_str()) == parent || manifest.config_type().contains(".kitops.")
    });
    let has_its_name = archive.file.as_ref().map(RelPath::as_str) == file_path.as_deref();
    has_its_root && has_its_folder && has_its_name
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{Check, Origin, Pin, PinnedFile};

    fn descriptor(content: &str, media_type: &str) -> Value {
        json!({ "digest": Digest::of(content), "size": content.len(), "mediaType": media_type })
    }

    #[test]
    fn a_name_in_a_layers_file_metadata_binds_an_import() {
        let named_layer = |media_type| -> Descriptor {
            let mut layer = descriptor("weights", media_type);
            let metadata = json!({ "name": "w.bin" }).to_string();
            layer["annotations"] = json!({ "org.cncf.model.file.metadata+json": metadata });
            serde_json::from_value(layer).unwrap()
        };
        let plain = named_layer("application/vnd.cncf.model.weight.v1.raw");
        assert!(may_be_named(&plain, &"w.bin".parse().unwrap()));
        assert!(!may_be_named(&plain, &"other.bin".parse().unwrap()));

        let compressed = named_layer("application/vnd.cncf.model.weight.v1.raw+gzip");
        let manifest: Manifest = serde_json::from_value(json!({})).unwrap();
        let unpacked_to = |name: &str| Archive {
            file: name.parse().ok(),
            ..Archive::new("layer".parse().unwrap())
        };
        assert!(may_place(&manifest, &compressed, &unpacked_to("w.bin")));
        assert!(!may_place(
            &manifest,
            &compressed,
            &unpacked_to("other.bin")
        ));
    }

    #[test]
    fn an_import_has_an_images_layers_in_their_order_and_only_their_models() {
        let layer = |name| descriptor(name, "application/vnd.oci.image.layer.v1.tar+gzip");
        let config = descriptor("", "application/vnd.oci.image.config.v1+json");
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
            is_unpacked_as(&manifest, &archives, &Files::of(&pin, None))
        };
        assert!(fits(&["a", "b"], "models", ""));
        assert!(!fits(&["b", "a"], "models", ""));
        assert!(!fits(&["a"], "models", ""));
        assert!(!fits(&["a", "b"], "", ""));
        assert!(!fits(&["a", "b"], "etc", ""));
        assert!(!fits(&["a", "b"], "models", "aside"));
    }
}
