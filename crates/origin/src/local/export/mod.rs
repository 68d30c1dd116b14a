//! The form in which models are carried to a site with no origin: a tar of an OCI image layout.
//!
//! Each model is two manifests. The first is a ModelPack with a raw layer for each file, which any
//! OCI tool can copy. The second refers to it as its subject, and its config is an [`Exported`].
//! Its layers are the archives that the files were unpacked from, if there are any.
//!
//! This is a stored format, so fields may only be added.

mod read;
mod write;

use std::collections::BTreeMap;

use modelcache_manifest::{Collection, Digest, HubName, Name, Offer, Pin, RelPath};
use serde::{Deserialize, Serialize};

pub use self::{read::read, write::write};
use super::LocalFile;

const LAYOUT: &str = "oci-layout";
const INDEX: &str = "index.json";
const BLOBS: &str = "blobs/sha256/";

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const MODEL: &str = "application/vnd.cncf.model.manifest.v1+json";
const REVISION: &str = "application/vnd.modelcache.revision.v1+json";

/// What an export says of one revision.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exported {
    /// The model's name, which is also its tag in the layout.
    pub name: Name,
    #[serde(flatten)]
    pub offer: Offer,
    /// It is absent if the cache had no copy of it.
    pub pin: Option<Pin>,
    pub hub_name: Option<HubName>,
    pub collection: Option<Collection>,
}

/// A revision in an export, with its files in the order of its seal.
pub struct Packed {
    pub exported: Exported,
    pub files: Vec<LocalFile>,
}

/// A file to export.
pub struct Layer {
    pub path: RelPath,
    pub sha256: Digest,
    pub content: LocalFile,
}

/// A revision to export.
pub struct Model {
    pub exported: Exported,
    /// The files that pods see.
    pub files: Vec<Layer>,
    /// Those of the seal that pods do not see.
    pub archives: Vec<Layer>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
    size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    artifact_type: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    annotations: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    schema_version: u32,
    #[serde(default)]
    media_type: String,
    #[serde(default)]
    artifact_type: String,
    config: Descriptor,
    layers: Vec<Descriptor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    subject: Option<Descriptor>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    schema_version: u32,
    manifests: Vec<Descriptor>,
}
