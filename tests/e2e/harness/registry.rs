//! Builds layers and manifests, and pushes them to a real OCI registry with ORAS.

use std::io::Write;

use tar::EntryType::{self, Regular};

use super::{Backend, Content, Sandbox, Value, json};

pub const IMAGE: &str = "application/vnd.oci.image.config.v1+json";
pub const MODELPACK: &str = "application/vnd.cncf.model.config.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Builds a tar archive. Each entry has its type, its name, and its content or, for a link, its
/// target. Names are written unchecked.
pub fn tar(entries: &[(EntryType, &str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, name, content) in entries {
        let mut header = tar::Header::new_gnu();
        let body = if *kind == Regular { *content } else { &[] };

        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if *kind != Regular {
            header.set_link_name_literal(content).unwrap();
        }
        header.set_entry_type(*kind);
        header.set_size(body.len() as u64);
        header.set_cksum();
        archive.append(&header, body).unwrap();
    }
    archive.into_inner().unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A running registry, and the sandbox in which ORAS runs.
pub struct Registry<'a>(pub &'a Sandbox, pub Backend<'a>);

impl Registry<'_> {
    pub fn oras(&self, args: &[&str]) {
        self.0
            .spawn_program("oras", &[args, &["--plain-http"]].concat())
            .finish()
            .succeeds();
    }

    /// A reference as ORAS takes it: with the host, and without a scheme.
    pub fn name(&self, reference: &str) -> String {
        self.1.uri(reference).replace("oci://", "")
    }

    /// Pushes a `blob` or a `manifest`, as `kind` says, and returns its descriptor.
    pub fn put(&self, kind: &str, reference: &str, media_type: &str, bytes: &[u8]) -> Value {
        let file = self.0.write("pushed", bytes);
        self.oras(&[kind, "push", &self.name(reference), &file]);

        let digest = format!("sha256:{}", Content::new(bytes).sha256());
        json!({ "mediaType": media_type, "size": bytes.len(), "digest": digest })
    }

    /// Pushes an artifact as `team/m:<tag>`, and returns its descriptor. Each layer has its media
    /// type, its ModelPack path (empty for none), and its bytes.
    pub fn push(&self, tag: &str, config: &str, layers: &[(&str, &str, Vec<u8>)]) -> Value {
        let mut descriptors = Vec::new();
        for (media_type, path, bytes) in layers {
            let annotations = if path.is_empty() {
                json!({})
            } else {
                json!({ "org.cncf.model.filepath": path })
            };
            descriptors.push(self.layer(media_type, bytes, annotations));
        }
        self.push_manifest(tag, config, json!({}), json!({ "layers": descriptors }))
    }

    /// Pushes a layer to the repository `team/m`, and returns its descriptor.
    pub fn layer(&self, media_type: &str, bytes: impl AsRef<[u8]>, annotations: Value) -> Value {
        let mut layer = self.put("blob", "team/m", media_type, bytes.as_ref());
        layer["annotations"] = annotations;
        layer
    }

    /// Pushes `config`, completes `manifest` with it and a media type, and pushes that as
    /// `team/m:<tag>`.
    pub fn push_manifest(
        &self,
        tag: &str,
        config_type: &str,
        config: Value,
        mut manifest: Value,
    ) -> Value {
        manifest["schemaVersion"] = json!(2);
        manifest["mediaType"] = json!(MANIFEST);
        manifest["config"] = self.put("blob", "team/m", config_type, config.to_string().as_bytes());
        self.put(
            "manifest",
            &format!("team/m:{tag}"),
            MANIFEST,
            manifest.to_string().as_bytes(),
        )
    }

    /// Pushes a container image with these tar archives as its layers.
    pub fn push_image(&self, tag: &str, layers: &[Vec<u8>]) -> Value {
        let media_type = "application/vnd.oci.image.layer.v1.tar+gzip";
        let layers: Vec<_> = layers
            .iter()
            .map(|layer| (media_type, "", gzip(layer)))
            .collect();
        self.push(tag, IMAGE, &layers)
    }
}

/// Starts a registry that needs no login.
pub fn open_registry(sandbox: &Sandbox) -> Registry<'_> {
    Registry(sandbox, sandbox.site().registry(json!({})))
}
