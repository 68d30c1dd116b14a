//! Resolves sources in OCI registries: modelcar images, and the artifacts of ORAS, ModelPack,
//! KitOps, Docker and Ollama.
//!
//! Each packing tool stores a model's files in layers in its own way. Resolving takes these steps:
//!
//! 1. `repository` fetches the manifest and its config, and `login` authenticates the requests.
//! 2. `layers` works out what each layer holds, with the help of `kitfile` and `default_names`.
//! 3. Where the manifest is ambiguous, this module reads the start of the layer. The layers of one
//!    manifest are read concurrently.
//! 4. `select` applies the request's filters, and returns the layers to pin.
//!
//! Archives are only described here. The store unpacks them after the download. The module's only
//! state is each repository's token, which is kept in memory.

mod default_names;
mod kitfile;
mod layers;
mod login;
mod refusal;
mod repository;
mod select;
pub mod signatures;

use std::{io::Read, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use modelcache_manifest::{
    Check, Digest, Error, Filter, ImageSource, Origin, Pin, Reason, Request, Result, Warning,
    WarningReason, oci::Manifest,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use tar::EntryType;

pub use self::repository::Repositories;
use self::{
    kitfile::Kitfile,
    layers::{Config, Content, Layer},
    refusal::refusal,
    repository::Repository,
    select::SelectedLayers,
};
use crate::{Credentials, Resolved, http::Http, listing::check_shards};

/// The limit for one manifest, and for all that a kit inherits. Ollama has a layer for each tensor.
const MAX_LAYERS: usize = 20_000;
const PEEKS_AT_ONCE: usize = 16;
/// The longest chain of parent kits that is followed. KitOps has the same limit.
const MAX_PARENTS: usize = 10;
/// How much of a layer is read to find its first tar header. It covers a whole zstd block, since
/// zstd produces no output before its first block ends.
const PEEK_BYTES: u64 = 132 << 10;

/// One manifest, interpreted by the rules of the tool that packed it.
struct Artifact {
    digest: Digest,
    layers: Vec<Layer>,
    /// The paths of a kit's datasets that are kept outside the registry.
    remote_paths: Vec<String>,
    /// The kit from which this kit takes its model.
    parent: Option<ImageSource>,
    /// Whether Ollama has stored each tensor as a layer.
    has_tensor_layers: bool,
}

/// The parts of a config that are read. Each is parsed alone, since any tool may put anything under
/// these names.
#[derive(Default, Deserialize)]
struct ConfigJson {
    rootfs: Option<Box<RawValue>>,
    config: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct ModelConfig {
    format: String,
}

/// The header of an entry in a tar.
struct TarHeader {
    name: String,
    entry_type: EntryType,
}

impl TarHeader {
    fn is(&self, entry_type: EntryType, name: &str) -> bool {
        self.entry_type == entry_type && self.name == name
    }
}

/// Reads the source's manifest, and pins the layers that the request selects.
pub async fn resolve(
    http: Arc<Http>,
    source: &ImageSource,
    request: &Request,
    credentials: &Credentials,
) -> Result<Resolved> {
    let filter = &Filter::new(&request.selection);
    let repositories = Repositories::new(http.clone(), credentials);
    let repository = repositories.of(source)?;

    let mut artifact = read_artifact(&repository, source, filter).await?;
    let inherited = inherited_layers(&repositories, artifact.parent.take(), filter).await?;
    artifact.layers.extend(inherited);

    let selected =
        select::select_layers(&artifact.layers, &artifact.remote_paths, request, &http).await?;

    // Only a safetensors index that is a layer of its own can be read here. An index inside an
    // archive is checked when the archive is unpacked.
    let call_for = |path: &str| {
        let layer = artifact.layers.iter().find(|layer| layer.is_file(path))?;
        let url = layer.repository.as_ref().unwrap_or(&repository.url);
        Some(repositories.at(url).blob_call(layer.digest))
    };
    check_shards(&selected.listing.listed, &http, call_for, refusal).await?;
    if let Some(expected) = request.sha256 {
        check_sha256(&selected, expected)?;
    }

    let mut warnings = selected.warnings;
    if artifact.has_tensor_layers {
        let message = "each tensor is a file of its own, which only Ollama loads; \
                       for another server, use another form of the model";
        warnings.push(Warning::new(WarningReason::NotChecked, message));
    }

    let origin = Origin::Image {
        url: repository.url,
        digest: artifact.digest.to_string(),
        archives: selected.archives,
    };
    Ok(Resolved {
        request: request.clone(),
        pin: Pin::new(origin, selected.listing.selected)?,
        warnings,
    })
}

/// Fails unless the one selected layer is a plain file with the SHA-256 that the request gives.
fn check_sha256(selected: &SelectedLayers, expected: Digest) -> Result<()> {
    let is_plain_file = selected.archives.is_none();
    if is_plain_file && selected.listing.selected[0].check == Check::Sha256(expected) {
        return Ok(());
    }

    let message = format!(
        "no layer is a plain file with SHA-256 {expected}; \
         to pin an image, write @sha256:… after its name"
    );
    Err(Error::new(Reason::DigestMismatch, message))
}

/// Fetches one manifest and works out what its layers hold. It does not follow a parent kit.
async fn read_artifact(
    repository: &Repository,
    source: &ImageSource,
    filter: &Filter<'_>,
) -> Result<Artifact> {
    let (digest, manifest) = repository.manifest(&source.reference).await?;
    check_layer_count(manifest.layers().len())?;
    let config = read_config(repository, &manifest).await?;

    let mut layers = layers::classify(&manifest, &config);
    if config.kitfile.is_none() {
        let peeks: Vec<_> = layers
            .iter_mut()
            .map(|layer| peek(repository, layer, filter))
            .collect();
        stream::iter(peeks)
            .buffer_unordered(PEEKS_AT_ONCE)
            .try_collect::<()>()
            .await?;
    }

    let kitfile = config.kitfile.unwrap_or_default();
    Ok(Artifact {
        digest,
        layers,
        remote_paths: kitfile.remote_paths().map(String::from).collect(),
        parent: kitfile.parent(manifest.layers())?,
        has_tensor_layers: manifest.layers().iter().any(default_names::is_tensor),
    })
}

fn check_layer_count(layers: usize) -> Result<()> {
    if layers <= MAX_LAYERS {
        return Ok(());
    }
    let message = "it has more than 20,000 layers, which is the limit; pack its files into fewer";
    Err(Error::new(Reason::TooManyFiles, message))
}

/// Reads the manifest's config. Its blob is fetched only if the layers are ambiguous without it.
async fn read_config(repository: &Repository, manifest: &Manifest) -> Result<Config> {
    let content = match &manifest.config {
        Some(config) if layers::needs_config(manifest) => {
            repository.config_blob(config.digest).await?
        }
        _ => Vec::new(),
    };

    let kitfile = if manifest.config_type() == kitfile::CONFIG_TYPE {
        Some(Kitfile::parse(&content)?)
    } else if let Some(json) = manifest.annotations.get(kitfile::ANNOTATION) {
        Some(Kitfile::parse(json.as_bytes())?)
    } else {
        None
    };

    let json: ConfigJson = serde_json::from_slice(&content).unwrap_or_default();
    let diff_ids = json
        .rootfs
        .and_then(|rootfs| serde_json::from_str::<RootFs>(rootfs.get()).ok());
    let lists_layers =
        diff_ids.is_some_and(|rootfs| rootfs.diff_ids.len() == manifest.layers().len());
    let model = json
        .config
        .and_then(|config| serde_json::from_str::<ModelConfig>(config.get()).ok());
    Ok(Config {
        is_image: manifest.has_image_config() && (lists_layers || layers::is_from_olot(manifest)),
        kitfile,
        weights_format: model.map(|model| model.format).unwrap_or_default(),
    })
}

/// Returns the layers that a kit takes from its parent, from that parent's parent, and so on.
async fn inherited_layers(
    repositories: &Repositories,
    mut parent: Option<ImageSource>,
    filter: &Filter<'_>,
) -> Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for _ in 0..=MAX_PARENTS {
        let Some(source) = parent else {
            return Ok(layers);
        };
        let repository = repositories.of(&source)?;
        let artifact = read_artifact(&repository, &source, filter)
            .await
            .map_err(|error| error.about(format!("its model is in {source}")))?;

        for mut layer in artifact.layers {
            if layer.is_inheritable {
                layer.repository = Some(repository.url.clone());
                layers.push(layer);
            }
        }
        check_layer_count(layers.len())?;
        parent = artifact.parent;
    }

    let message = format!(
        "its model leads in a circle, or through more than {MAX_PARENTS} kits; pack it anew"
    );
    Err(Error::new(Reason::UnsafeArchive, message))
}

/// Corrects a tar layer's description from its first entry, where the manifest is ambiguous.
async fn peek(repository: &Repository, layer: &mut Layer, filter: &Filter<'_>) -> Result<()> {
    let Content::Tar(tar) = &mut layer.content else {
        return Ok(());
    };

    if let Some(title) = tar.title_if_file.take() {
        let first = fetch_first_header(repository, layer.digest, layer.size).await?;
        let is_folder = first.is_some_and(|header| header.is(EntryType::Directory, &title));
        if !is_folder {
            layer.content = Content::File(title);
        }
        return Ok(());
    }

    // The first releases of modctl put a file into its tar under its base name. Such a tar must be
    // unpacked into the folder of its annotated path.
    let Some(path) = &tar.path else {
        return Ok(());
    };
    if tar.is_one_file && !filter.selects(path)? {
        return Ok(());
    }
    let Some((folder, base_name)) = path.rsplit_once('/') else {
        return Ok(());
    };

    let first = fetch_first_header(repository, layer.digest, layer.size).await?;
    if first.is_some_and(|header| header.is(EntryType::Regular, base_name)) {
        tar.folder = Some(folder.into());
    }
    Ok(())
}

/// Fetches the start of a layer, and returns its first header if the layer is a tar.
async fn fetch_first_header(
    repository: &Repository,
    digest: Digest,
    size: u64,
) -> Result<Option<TarHeader>> {
    if size == 0 {
        return Ok(None);
    }
    let start = repository
        .start_of_blob(digest, PEEK_BYTES.min(size))
        .await?;
    Ok(parse_first_header(&start))
}

/// Parses the first header of a tar that is plain, or compressed with gzip or zstd.
fn parse_first_header(start: &[u8]) -> Option<TarHeader> {
    let decompressed: Box<dyn Read> = match start {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(start)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(start).ok()?),
        _ => Box::new(start),
    };
    let mut archive = tar::Archive::new(decompressed.take(PEEK_BYTES));
    let entry = archive.entries().ok()?.next()?.ok()?;

    let name = str::from_utf8(&entry.path_bytes())
        .ok()?
        .trim_start_matches("./")
        .trim_end_matches('/')
        .to_owned();
    Some(TarHeader {
        name,
        entry_type: entry.header().entry_type(),
    })
}
