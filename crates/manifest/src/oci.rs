//! Parses the JSON of an OCI manifest, or of an index of manifests. A resolve and the check of a
//! signature both take the layers' names from here, so that they agree.

use std::collections::HashMap;

use serde::Deserialize;

use crate::{Digest, Error, Result};

/// The annotation that gives a layer's file name.
pub const TITLE: &str = "org.opencontainers.image.title";
/// The folder in which KServe's modelcar images keep the model.
pub const MODELCAR_ROOT: &str = "models";
const IMAGE_CONFIG_TYPES: [&str; 2] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
];
const DIGESTS_SHOWN: usize = 4;

/// A manifest, which has `layers`, or an index, which has `manifests`.
#[derive(Deserialize)]
pub struct Manifest {
    pub config: Option<Descriptor>,
    /// The artifact manifests of ORAS 0.16 to 1.0 call this field `blobs`.
    #[serde(alias = "blobs")]
    layers: Option<Vec<Descriptor>>,
    #[serde(default)]
    pub manifests: Vec<Descriptor>,
    #[serde(rename = "artifactType")]
    pub artifact_type: Option<String>,
    #[serde(default)]
    pub annotations: HashMap<String, String>,
}

/// A reference to a layer, a config or a manifest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub artifact_type: Option<String>,
    #[serde(default)]
    pub annotations: HashMap<String, String>,
    /// The name of the layer's content. Only Ollama sets this field.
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

impl Platform {
    /// A sort key that puts `linux/amd64` first, and the OS `unknown` last.
    fn rank(&self) -> (bool, bool, bool) {
        (
            self.os == "unknown",
            self.os != "linux",
            self.architecture != "amd64",
        )
    }
}

impl Descriptor {
    /// Returns the media type without its parameters.
    pub fn media_type(&self) -> &str {
        self.media_type.split(';').next().unwrap_or_default().trim()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.get(name).map(String::as_str)
    }

    /// Returns a ModelPack annotation. Two prefixes are tried, since the format has used both.
    pub fn model_annotation(&self, name: &str) -> Option<&str> {
        ["cncf", "cnai"]
            .iter()
            .find_map(|owner| self.annotation(&format!("org.{owner}.model.{name}")))
    }

    /// Returns the metadata that a ModelPack records of the packed file, such as its `name` and its
    /// `typeflag`. It is null if the annotation is missing or malformed.
    pub fn file_metadata(&self) -> serde_json::Value {
        let json = self
            .model_annotation("file.metadata+json")
            .or(self.model_annotation("file.metadata"));
        serde_json::from_str(json.unwrap_or_default()).unwrap_or_default()
    }

    /// Returns the path in the layer's ModelPack annotation, or else its title.
    pub fn declared_path(&self) -> Option<String> {
        let path = self.model_annotation("filepath").or(self.annotation(TITLE));
        path.map(normalize_path)
    }

    /// Returns the path of a layer that is one file. Such a layer may have its name only in its
    /// file metadata.
    pub fn file_path(&self) -> Option<String> {
        self.declared_path()
            .or_else(|| self.file_metadata()["name"].as_str().map(normalize_path))
    }

    /// Whether the layer was written by olot, a tool that adds a model's layers to an image.
    pub fn has_olot_annotations(&self) -> bool {
        self.annotations
            .keys()
            .any(|name| name.starts_with("olot."))
    }

    pub fn is_license(&self) -> bool {
        self.media_type().ends_with(".license")
    }

    /// Whether the layer is one file that is compressed with gzip or zstd.
    pub fn is_compressed_file(&self) -> bool {
        self.media_type().ends_with(".raw+gzip") || self.media_type().ends_with(".raw+zstd")
    }

    pub fn is_tar(&self) -> bool {
        [".tar", ".tar+gzip", ".tar+zstd", ".tar.gzip"]
            .iter()
            .any(|suffix| self.media_type().ends_with(suffix))
    }
}

impl Manifest {
    pub fn layers(&self) -> &[Descriptor] {
        self.layers.as_deref().unwrap_or_default()
    }

    pub fn config_type(&self) -> &str {
        self.config.as_ref().map_or("", Descriptor::media_type)
    }

    /// Whether the config has the media type of a container image's config. That does not prove
    /// that this is an image, since Ollama and early ORAS use these types too.
    pub fn has_image_config(&self) -> bool {
        IMAGE_CONFIG_TYPES.contains(&self.config_type())
    }

    /// Chooses one manifest of an index, or returns `None` if this is not an index.
    ///
    /// The choice ignores this node's platform, because weights are the same on every platform and
    /// every node must make the same choice.
    pub fn choose_from_index(&self) -> Result<Option<Digest>> {
        let Some(chosen) = self
            .manifests
            .iter()
            .min_by_key(|entry| entry.platform.rank())
        else {
            return Ok(None);
        };
        if !chosen.platform.os.is_empty() {
            return Ok(Some(chosen.digest));
        }

        // Entries without a platform are separate artifacts, so the user must choose among them.
        let artifacts: Vec<_> = self
            .manifests
            .iter()
            .filter(|entry| entry.platform.os.is_empty())
            .collect();
        if artifacts.iter().all(|entry| entry.digest == chosen.digest) {
            return Ok(Some(chosen.digest));
        }

        let examples: Vec<_> = artifacts
            .iter()
            .take(DIGESTS_SHOWN)
            .map(|entry| format!("@sha256:{}", entry.digest))
            .collect();
        let message = format!(
            "it is an index of {} artifacts; name one, as with {}",
            artifacts.len(),
            examples.join(" or ")
        );
        Err(Error::invalid(message))
    }
}

/// Removes leading `./` and `../`, and trailing slashes. modctl puts `../` before a file that is
/// outside its working folder, and Docker removes that prefix too.
pub fn normalize_path(path: &str) -> String {
    path.trim_start_matches("./")
        .trim_start_matches("../")
        .trim_end_matches('/')
        .into()
}
