//! What a KitOps kit says about its layers, and about content that it keeps elsewhere. No I/O.

use modelcache_manifest::{Error, ImageSource, Reason, Result, Source, quoted};
use serde::Deserialize;

use super::manifest::Descriptor;

pub const CONFIG_TYPE: &str = "application/vnd.kitops.modelkit.config.v1+json";
/// Where a kit in ModelPack form has it.
pub const ANNOTATION: &str = "ml.kitops.modelkit.kitfile";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Kitfile {
    model: Option<Item>,
    code: Option<Vec<Item>>,
    datasets: Option<Vec<Item>>,
    docs: Option<Vec<Item>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Item {
    path: String,
    /// Of its layer, since KitOps 0.5.
    digest: String,
    remote_path: String,
    parts: Option<Vec<Item>>,
}

/// `model`, `modelpart`, `code`, `dataset` or `docs`.
pub fn kind(layer: &Descriptor) -> Option<&str> {
    layer
        .media_type()
        .strip_prefix("application/vnd.kitops.modelkit.")?
        .split('.')
        .next()
}

/// A kit takes these layers from its parent, and no others.
pub fn is_inherited(layer: &Descriptor) -> bool {
    matches!(kind(layer), Some("model" | "modelpart"))
        || layer.media_type().contains(".model.weight.")
}

impl Kitfile {
    pub fn parse(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|error| {
            let message = format!(
                "its Kitfile is malformed ({}); pack the kit again",
                quoted(&error.to_string())
            );
            Error::new(Reason::UnsafeArchive, message)
        })
    }

    fn items(&self, kind: &str) -> &[Item] {
        match kind {
            "model" => Some(self.model.as_slice()),
            "modelpart" => self.model.as_ref().and_then(|model| model.parts.as_deref()),
            "code" => self.code.as_deref(),
            "dataset" => self.datasets.as_deref(),
            "docs" => self.docs.as_deref(),
            _ => None,
        }
        .unwrap_or_default()
    }

    /// Before KitOps 0.5, the names in a layer start from the folder above its path. `number` counts within its kind.
    pub fn folder_of(&self, layer: &Descriptor, number: usize) -> Option<String> {
        let item = self
            .items(kind(layer)?)
            .iter()
            .filter(|item| item.remote_path.is_empty())
            .nth(number)?;
        let parts: Vec<_> = item
            .path
            .split('/')
            .filter(|part| !["", "."].contains(part))
            .collect();
        let above = parts.split_last()?.1;
        (item.digest.is_empty() && !above.is_empty()).then(|| above.join("/"))
    }

    /// The paths of datasets that have no layer.
    pub fn remote_paths(&self) -> impl Iterator<Item = &str> {
        self.items("dataset")
            .iter()
            .filter(|item| !item.remote_path.is_empty())
            .map(|item| item.path.as_str())
    }

    /// The kit that has this one's model.
    pub fn parent(&self, layers: &[Descriptor]) -> Result<Option<ImageSource>> {
        let is_model = |it: &Descriptor| {
            kind(it) == Some("model") || it.media_type().contains(".model.weight.v1.")
        };
        let reference = self.model.as_ref().map_or("", |model| model.path.as_str());
        if !reference.contains([':', '@']) || layers.iter().any(is_model) {
            return Ok(None);
        }
        // KitOps has no default registry. A name without one is in the packer's own store.
        let has_registry = reference
            .split_once('/')
            .is_some_and(|(host, _)| host.contains(['.', ':']));
        match format!("oci://{reference}").parse() {
            Ok(Source::Image(parent)) if has_registry => Ok(Some(parent)),
            _ => {
                let remedy = "push that kit, and pack this one with its full name";
                let message = format!(
                    "its model is in the kit {}, which names no registry; {remedy}",
                    quoted(reference)
                );
                Err(Error::new(Reason::SourceNotFound, message))
            }
        }
    }
}
