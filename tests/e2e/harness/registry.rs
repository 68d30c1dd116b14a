//! Fills a real registry, through ORAS.

use std::io::Write;

use tar::EntryType::{self, Regular};

use super::{Backend, Content, Sandbox, Value, json};

pub const IMAGE: &str = "application/vnd.oci.image.config.v1+json";
pub const MODELPACK: &str = "application/vnd.cncf.model.config.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Each entry has its content, or for a link its target. Names are written unchecked.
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

pub struct Registry<'a>(pub &'a Sandbox, pub Backend<'a>);

impl Registry<'_> {
    pub fn oras(&self, args: &[&str]) {
        self.0
            .spawn_program("oras", &[args, &["--plain-http"]].concat())
            .finish()
            .succeeds();
    }

    pub fn name(&self, reference: &str) -> String {
        self.1.uri(reference).replace("oci://", "")
    }

    pub fn put(&self, what: &str, reference: &str, media_type: &str, bytes: &[u8]) -> Value {
        self.oras(&[
            what,
            "push",
            &self.name(reference),
            &self.0.write("pushed", bytes),
        ]);
        json!({ "mediaType": media_type, "size": bytes.len(), "digest": format!("sha256:{}", Content::new(bytes).sha256()) })
    }

    /// Each layer has its media type and its ModelPack path, if any.
    pub fn push(&self, tag: &str, config: &str, layers: &[(&str, &str, Vec<u8>)]) -> Value {
        let layer = |(media_type, path, bytes): &(&str, &str, Vec<u8>)| {
            self.layer(
                media_type,
                bytes,
                if path.is_empty() {
                    json!({})
                } else {
                    json!({ "org.cncf.model.filepath": path })
                },
            )
        };
        self.push_manifest(
            tag,
            config,
            json!({}),
            json!({ "layers": layers.iter().map(layer).collect::<Vec<_>>() }),
        )
    }

    /// A layer of the repository `team/m`.
    pub fn layer(&self, media_type: &str, bytes: impl AsRef<[u8]>, annotations: Value) -> Value {
        let mut layer = self.put("blob", "team/m", media_type, bytes.as_ref());
        layer["annotations"] = annotations;
        layer
    }

    /// `manifest` gets its config and its media type here.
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

    pub fn push_image(&self, tag: &str, layers: &[Vec<u8>]) -> Value {
        self.push(
            tag,
            IMAGE,
            &layers
                .iter()
                .map(|it| ("application/vnd.oci.image.layer.v1.tar+gzip", "", gzip(it)))
                .collect::<Vec<_>>(),
        )
    }
}

pub fn open_registry(sandbox: &Sandbox) -> Registry<'_> {
    Registry(sandbox, sandbox.site().registry(json!({})))
}
