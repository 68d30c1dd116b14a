//! Which layers of a manifest are files, and which are archives of files. No I/O.

use std::collections::HashMap;

use modelcache_manifest::{Archive, Archives, Check, Digest, PinnedFile, Problem, Reason, RelPath, Request, Result};
use serde::Deserialize;

use crate::listing::Listing;

const TITLE: &str = "org.opencontainers.image.title";
const PATHS: [&str; 3] = ["org.cncf.model.filepath", "org.cnai.model.filepath", TITLE];
const IMAGE_CONFIGS: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
/// Where KServe's modelcar images keep the model.
const MODELCAR_ROOT: &str = "models";

/// An image manifest, or an index of them.
#[derive(Deserialize)]
pub struct Manifest {
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
    #[serde(default)]
    manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: Digest,
    size: u64,
    #[serde(default)]
    annotations: HashMap<String, String>,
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
    /// `olot` adds layers to a modelcar, and gives each a title as ORAS would.
    fn is_of_olot(&self) -> bool {
        self.annotations.keys().any(|name| name.starts_with("olot.layer."))
    }

    fn path(&self) -> Option<&str> {
        PATHS
            .iter()
            .filter(|_| !self.is_of_olot())
            .find_map(|name| self.annotations.get(*name))
            .map(|path| path.trim_start_matches("./").trim_end_matches('/'))
    }

    /// ORAS calls every plain file a tar layer, and marks the real ones.
    fn is_archive(&self) -> bool {
        let is_tar = [".tar", ".tar+gzip", ".tar+zstd", ".tar.gzip"].iter().any(|end| self.media_type.ends_with(end));
        let is_of_oras =
            self.annotations.contains_key(TITLE) && !self.media_type.contains(".model.") && !self.is_of_olot();
        is_tar && (!is_of_oras || self.annotations.get("io.deis.oras.content.unpack").is_some_and(|it| it == "true"))
    }

    fn pinned(&self, path: RelPath) -> PinnedFile {
        PinnedFile { path, size: Some(self.size), check: Check::Sha256(self.digest) }
    }
}

impl Manifest {
    /// Weights are the same on every platform, and every node must choose alike.
    pub fn chosen_from_index(&self) -> Option<Digest> {
        let rank = |it: &&Descriptor| {
            (it.platform.os == "unknown", it.platform.os != "linux", it.platform.architecture != "amd64")
        };
        self.manifests.iter().min_by_key(rank).map(|manifest| manifest.digest)
    }

    pub fn digest_of(&self, path: &str) -> Option<Digest> {
        self.layers.iter().find(|layer| layer.path() == Some(path)).map(|layer| layer.digest)
    }

    pub fn files<'a>(&self, request: &'a Request) -> Result<(Listing<'a, PinnedFile>, Option<Archives>)> {
        let is_image = self.config.as_ref().is_some_and(|config| IMAGE_CONFIGS.contains(&config.media_type.as_str()));
        let (mut listing, mut layers) = (Listing::new(request), Vec::new());
        for (index, layer) in self.layers.iter().enumerate() {
            match layer.path() {
                Some(path) if !layer.is_archive() => listing.add(path, true, || Ok(layer.pinned(path.parse()?)))?,
                // An archive that is named like one file is taken to hold just that, and so can be left unread.
                Some(path) if names_one_file(path) && !request.selection.selects(path) => {
                    listing.listed.insert(path.into(), false);
                }
                named if layer.is_archive() => {
                    listing.listed.extend(named.filter(|path| names_one_file(path)).map(|path| (path.into(), true)));
                    let path: RelPath = format!(".layers/{index:04}").parse()?;
                    let root = (is_image && named.is_none()).then(|| MODELCAR_ROOT.parse()).transpose()?;
                    listing.chosen.push(layer.pinned(path.clone()));
                    layers.push(Archive { path, root });
                }
                _ if layer.media_type.contains(".weight.") => {
                    let message =
                        format!("the weights in layer {index} have no name; give it the annotation {}", PATHS[0]);
                    return Err(Problem::new(Reason::UnsafeArchive, message));
                }
                _ => {}
            }
        }
        if listing.chosen.is_empty() && listing.listed.is_empty() {
            let message = "no selected layer is a named file or a tar archive; check the filters, and that it is a ModelPack, ORAS or modelcar artifact";
            return Err(Problem::new(Reason::NoFilesSelected, message));
        }
        listing.check_choice(None)?;
        Ok((listing, (!layers.is_empty()).then(|| Archives { layers, selection: request.selection.clone() })))
    }
}

fn names_one_file(path: &str) -> bool {
    let extension = path.rsplit_once('.').map_or("", |(_, extension)| extension);
    ["safetensors", "gguf", "bin", "pt", "pth", "onnx", "h5", "msgpack", "json", "md", "txt"].contains(&extension)
}
