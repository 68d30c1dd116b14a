//! Writes an export. The same models always give the same bytes.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    io::{self, Write},
};

use modelcache_manifest::{Digest, Error, Reason, Result, loading};
use serde::Serialize;
use serde_json::json;

use super::{
    BLOBS, Descriptor, INDEX, Index, LAYOUT, Layer, MANIFEST, MODEL, Manifest, Model, REVISION,
};
use crate::local::file::changed;

const CONFIG: &str = "application/vnd.cncf.model.config.v1+json";
const WEIGHTS: &str = "application/vnd.cncf.model.weight.v1.raw";
const WEIGHTS_CONFIG: &str = "application/vnd.cncf.model.weight.config.v1.raw";
const EMPTY: &str = "application/vnd.oci.empty.v1+json";
const BLOCK_BYTES: u64 = 512;
/// Progress is reported after each step.
const STEP_BYTES: u64 = 32 << 20;

/// `on_written` is called with the length of each part of a file, and may end the export.
pub fn write(
    models: &[Model],
    output: &mut File,
    on_written: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<()> {
    let mut writer = Writer {
        output,
        on_written,
        written: HashSet::new(),
    };
    writer.document(LAYOUT, br#"{"imageLayoutVersion":"1.0.0"}"#)?;

    let mut manifests = Vec::new();
    for model in models {
        let mut model_pack = writer.model_pack(model)?;
        let revision = writer.revision(model, model_pack.clone())?;
        let tag = model.exported.name.to_string();
        model_pack
            .annotations
            .insert("org.opencontainers.image.ref.name".into(), tag);
        manifests.extend([model_pack, revision]);
    }

    writer.document(
        INDEX,
        &to_json(&Index {
            schema_version: 2,
            manifests,
        }),
    )?;
    writer.bytes(&[0; 2 * BLOCK_BYTES as usize])
}

struct Writer<'a> {
    output: &'a mut File,
    on_written: &'a mut dyn FnMut(u64) -> Result<()>,
    written: HashSet<Digest>,
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("a manifest is plain data")
}

fn descriptor(media_type: &str, sha256: Digest, size: u64) -> Descriptor {
    Descriptor {
        media_type: media_type.into(),
        digest: format!("sha256:{sha256}"),
        size,
        artifact_type: None,
        annotations: BTreeMap::new(),
    }
}

fn cannot_write(error: io::Error) -> Error {
    let reason = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::FileTooLarge => Reason::NoSpace,
        _ => Reason::CacheUnusable,
    };
    Error::new(
        reason,
        format!("cannot write the export: {error}; check its disk, or give another --to"),
    )
}

impl Writer<'_> {
    fn model_pack(&mut self, model: &Model) -> Result<Descriptor> {
        let layers = self.layers(&model.files)?;
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.digest).collect();
        let config = json!({
            "descriptor": { "name": model.exported.name },
            "modelfs": { "type": "layers", "diffIds": diff_ids },
            "config": {},
        });
        let config = self.json_blob(CONFIG, &config)?;
        self.manifest(MODEL, config, layers, None)
    }

    fn revision(&mut self, model: &Model, subject: Descriptor) -> Result<Descriptor> {
        let config = self.json_blob(REVISION, &model.exported)?;
        let mut layers = self.layers(&model.archives)?;
        // Some registries refuse a manifest with no layer.
        if layers.is_empty() {
            layers.push(self.json_blob(EMPTY, &json!({}))?);
        }
        self.manifest(REVISION, config, layers, Some(subject))
    }

    fn manifest(
        &mut self,
        kind: &str,
        config: Descriptor,
        layers: Vec<Descriptor>,
        subject: Option<Descriptor>,
    ) -> Result<Descriptor> {
        let manifest = Manifest {
            schema_version: 2,
            media_type: MANIFEST.into(),
            artifact_type: kind.into(),
            config,
            layers,
            subject,
        };
        Ok(Descriptor {
            artifact_type: Some(kind.into()),
            ..self.json_blob(MANIFEST, &manifest)?
        })
    }

    fn layers(&mut self, layers: &[Layer]) -> Result<Vec<Descriptor>> {
        layers.iter().map(|layer| self.layer(layer)).collect()
    }

    fn layer(&mut self, layer: &Layer) -> Result<Descriptor> {
        let size = layer.content.size();
        if self.written.insert(layer.sha256) {
            self.copy(layer)?;
        } else {
            (self.on_written)(size)?;
        }

        let path = layer.path.as_str();
        let media_type = if loading::is_weights(path) {
            WEIGHTS
        } else {
            WEIGHTS_CONFIG
        };
        let names = ["org.cncf.model.filepath", "org.opencontainers.image.title"];
        Ok(Descriptor {
            annotations: names.map(|name| (name.into(), path.into())).into(),
            ..descriptor(media_type, layer.sha256, size)
        })
    }

    fn copy(&mut self, layer: &Layer) -> Result<()> {
        let size = layer.content.size();
        self.header(&format!("{BLOBS}{}", layer.sha256), size)?;

        let mut reader = layer.content.reader(0..size)?;
        let mut left = size;
        while left > 0 {
            let copied = reader
                .copy_to(self.output, STEP_BYTES)
                .map_err(cannot_write)?;
            if copied == 0 {
                return Err(changed(layer.path.as_ref()));
            }
            left -= copied;
            (self.on_written)(copied)?;
        }

        self.padding(size)
    }

    fn json_blob(&mut self, media_type: &str, value: &impl Serialize) -> Result<Descriptor> {
        let content = to_json(value);
        let sha256 = Digest::of(&content);
        if self.written.insert(sha256) {
            self.document(&format!("{BLOBS}{sha256}"), &content)?;
        }

        Ok(descriptor(media_type, sha256, content.len() as u64))
    }

    fn document(&mut self, name: &str, content: &[u8]) -> Result<()> {
        self.header(name, content.len() as u64)?;
        self.bytes(content)?;
        self.padding(content.len() as u64)
    }

    /// A GNU header has room for a size beyond 8 GiB.
    fn header(&mut self, name: &str, size: u64) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_path(name).map_err(cannot_write)?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.bytes(header.as_bytes())
    }

    fn padding(&mut self, size: u64) -> Result<()> {
        self.bytes(&vec![
            0;
            (size.next_multiple_of(BLOCK_BYTES) - size) as usize
        ])
    }

    fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.output.write_all(bytes).map_err(cannot_write)
    }
}
