//! The JSON of an OCI manifest, or of an index of them. No I/O.

use std::collections::HashMap;

use modelcache_manifest::{Digest, Error, Result};
use serde::Deserialize;

pub const TITLE: &str = "org.opencontainers.image.title";
const IMAGE_CONFIGS: [&str; 2] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
];
const DIGESTS_SHOWN: usize = 4;

#[derive(Deserialize)]
pub struct Manifest {
    pub config: Option<Descriptor>,
    /// The artifact manifests of ORAS 0.16 to 1.0 have the other name.
    #[serde(alias = "blobs")]
    layers: Option<Vec<Descriptor>>,
    #[serde(default)]
    manifests: Vec<Descriptor>,
    #[serde(default)]
    pub annotations: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default)]
    pub annotations: HashMap<String, String>,
    /// Ollama's own field.
    pub name: Option<String>,
    #[serde(default)]
    platform: Platform,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

impl Descriptor {
    /// Without parameters.
    pub fn media_type(&self) -> &str {
        self.media_type.split(';').next().unwrap_or_default().trim()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.get(name).map(String::as_str)
    }

    /// ModelPack's annotations have had two prefixes.
    pub fn model_annotation(&self, name: &str) -> Option<&str> {
        ["cncf", "cnai"]
            .iter()
            .find_map(|owner| self.annotation(&format!("org.{owner}.model.{name}")))
    }

    /// What the packer saw of the file: its `name`, its `typeflag`, and more.
    pub fn file_metadata(&self) -> serde_json::Value {
        let json = self
            .model_annotation("file.metadata+json")
            .or(self.model_annotation("file.metadata"));
        serde_json::from_str(json.unwrap_or_default()).unwrap_or_default()
    }

    pub fn is_tar(&self) -> bool {
        [".tar", ".tar+gzip", ".tar+zstd", ".tar.gzip"]
            .iter()
            .any(|end| self.media_type().ends_with(end))
    }
}

impl Manifest {
    pub fn layers(&self) -> &[Descriptor] {
        self.layers.as_deref().unwrap_or_default()
    }

    pub fn config_type(&self) -> &str {
        self.config.as_ref().map_or("", Descriptor::media_type)
    }

    /// Ollama and early ORAS use these types too.
    pub fn has_image_config(&self) -> bool {
        IMAGE_CONFIGS.contains(&self.config_type())
    }

    /// Weights are the same on every platform, and every node must choose alike. `None` if this is no index.
    pub fn chosen_from_index(&self) -> Result<Option<Digest>> {
        let rank = |it: &&Descriptor| {
            (
                it.platform.os == "unknown",
                it.platform.os != "linux",
                it.platform.architecture != "amd64",
            )
        };
        let Some(chosen) = self.manifests.iter().min_by_key(rank) else {
            return Ok(None);
        };
        let peers: Vec<_> = self
            .manifests
            .iter()
            .filter(|it| it.platform.os.is_empty())
            .collect();
        if chosen.platform.os.is_empty() && peers.iter().any(|other| other.digest != chosen.digest)
        {
            let digests: Vec<_> = peers
                .iter()
                .take(DIGESTS_SHOWN)
                .map(|it| format!("@sha256:{}", it.digest))
                .collect();
            let message = format!(
                "it is an index of {} artifacts; name one, as with {}",
                peers.len(),
                digests.join(" or ")
            );
            return Err(Error::invalid(message));
        }
        Ok(Some(chosen.digest))
    }
}
