//! Parses the Kitfile of a KitOps kit, which describes the kit's layers and any content that the
//! kit keeps elsewhere. This module does no I/O.

use modelcache_manifest::{Error, ImageSource, Reason, Result, Source, oci::Descriptor, quoted};
use serde::Deserialize;

/// The media type of a config that is a Kitfile.
pub const CONFIG_TYPE: &str = "application/vnd.kitops.modelkit.config.v1+json";
/// The manifest's annotation that holds the Kitfile, if the kit is in ModelPack form.
pub const ANNOTATION: &str = "ml.kitops.modelkit.kitfile";
/// Parsed, a Kitfile can take thirty times its size.
const MAX_BYTES: usize = 2 << 20;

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
    /// The digest of the item's layer. It is empty before KitOps 0.5.
    digest: String,
    /// Where the item is kept instead of in a layer. It is empty if the item has a layer.
    remote_path: String,
    parts: Option<Vec<Item>>,
}

/// Returns the kind of a kit's layer: `model`, `modelpart`, `code`, `dataset` or `docs`. It is
/// `None` if the layer's media type is not one of KitOps.
pub fn kind(layer: &Descriptor) -> Option<&str> {
    layer
        .media_type()
        .strip_prefix("application/vnd.kitops.modelkit.")?
        .split('.')
        .next()
}

/// Whether a kit takes this layer from its parent. Only the model and its parts are inherited.
pub fn is_inheritable(layer: &Descriptor) -> bool {
    matches!(kind(layer), Some("model" | "modelpart"))
        || layer.media_type().contains(".model.weight.")
}

fn is_model(layer: &Descriptor) -> bool {
    kind(layer) == Some("model") || layer.media_type().contains(".model.weight.v1.")
}

impl Kitfile {
    pub fn parse(json: &[u8]) -> Result<Self> {
        if json.len() > MAX_BYTES {
            let message = "its Kitfile has more than 2 MiB, which is the limit; pack fewer items";
            return Err(Error::new(Reason::UnsafeArchive, message));
        }
        let kitfile: Self = serde_json::from_slice(json).map_err(|error| {
            let message = format!(
                "its Kitfile is malformed ({}); pack the kit again",
                quoted(&error.to_string())
            );
            Error::new(Reason::UnsafeArchive, message)
        })?;

        let kinds = ["modelpart", "code", "dataset", "docs"];
        super::check_layer_count(kinds.iter().map(|kind| kitfile.items(kind).len()).sum())?;
        Ok(kitfile)
    }

    fn items(&self, kind: &str) -> &[Item] {
        let items = match kind {
            "model" => Some(self.model.as_slice()),
            "modelpart" => self.model.as_ref().and_then(|model| model.parts.as_deref()),
            "code" => self.code.as_deref(),
            "dataset" => self.datasets.as_deref(),
            "docs" => self.docs.as_deref(),
            _ => None,
        };
        items.unwrap_or_default()
    }

    /// Returns the folder to unpack a layer into, or `None` for the top level. `number` is the
    /// layer's position among the layers of its kind, and starts at 0.
    ///
    /// Before KitOps 0.5, the names in a layer are relative to the parent of its item's path.
    pub fn folder_of(&self, layer: &Descriptor, number: usize) -> Option<String> {
        let item = self
            .items(kind(layer)?)
            .iter()
            .filter(|item| item.remote_path.is_empty())
            .nth(number)?;
        let is_before_0_5 = item.digest.is_empty();
        if !is_before_0_5 {
            return None;
        }

        let parts: Vec<_> = item
            .path
            .split('/')
            .filter(|part| !["", "."].contains(part))
            .collect();
        let (_, folders) = parts.split_last()?;
        if folders.is_empty() {
            return None;
        }
        Some(folders.join("/"))
    }

    /// Returns the paths of the datasets that have no layer.
    pub fn remote_paths(&self) -> impl Iterator<Item = &str> {
        self.items("dataset")
            .iter()
            .filter(|item| !item.remote_path.is_empty())
            .map(|item| item.path.as_str())
    }

    /// Returns the kit from which this kit takes its model, if there is one.
    pub fn parent(&self, layers: &[Descriptor]) -> Result<Option<ImageSource>> {
        let reference = self.model.as_ref().map_or("", |model| model.path.as_str());
        let has_tag_or_digest = reference.contains([':', '@']);
        if !has_tag_or_digest || layers.iter().any(is_model) {
            return Ok(None);
        }

        // KitOps has no default registry. A name without a registry refers to the local storage of
        // whoever packed the kit.
        let has_registry = reference
            .split_once('/')
            .is_some_and(|(host, _)| host.contains(['.', ':']));
        if has_registry
            && let Ok(Source::Image(parent)) = format!("oci://{reference}").parse::<Source>()
        {
            return Ok(Some(parent));
        }

        let remedy = "push that kit, and pack this one with its full name";
        let message = format!(
            "its model is in the kit {}, which names no registry; {remedy}",
            quoted(reference)
        );
        Err(Error::new(Reason::SourceNotFound, message))
    }
}
