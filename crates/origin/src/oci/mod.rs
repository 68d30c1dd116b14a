//! OCI registries: modelcar images, and the artifacts of ORAS, ModelPack, KitOps, Docker and Ollama.

mod choice;
mod default_names;
mod kitfile;
mod layers;
mod login;
mod manifest;
mod repository;

use std::{io::Read, sync::Arc};

use futures::future::try_join_all;
use modelcache_manifest::{
    Check, Digest, Error, ImageSource, Origin, Pin, Reason, Request, Result, Selection, Warning,
    WarningReason,
};
use tar::EntryType;

pub use self::repository::Repositories;
use self::{
    choice::Choice,
    kitfile::Kitfile,
    layers::{Config, Content, Layer},
    manifest::Manifest,
    repository::{Repository, refusal},
};
use crate::{Credentials, Resolved, http::Http, listing::check_shards};

/// KitOps's own limit.
const MAX_PARENTS: usize = 10;
/// Enough for the first header of a tar, also in zstd, which gives nothing before its first block ends.
const PEEK_BYTES: u64 = 132 << 10;

/// One manifest, as its packer meant it.
struct Artifact {
    digest: Digest,
    layers: Vec<Layer>,
    remote_paths: Vec<String>,
    parent: Option<ImageSource>,
    has_tensor_layers: bool,
}

pub async fn resolve(
    http: Arc<Http>,
    source: &ImageSource,
    request: &Request,
    credentials: &Credentials,
) -> Result<Resolved> {
    let repositories = Repositories::new(http.clone(), credentials);
    let repository = repositories.of(source)?;
    let mut artifact = read(&repository, source, &request.selection).await?;
    artifact
        .layers
        .extend(inherited(&repositories, artifact.parent.take(), &request.selection).await?);
    let Choice {
        listing,
        archives,
        mut warnings,
    } = choice::choose(&artifact.layers, &artifact.remote_paths, request)?;

    // An index inside an archive is checked when that is unpacked.
    let plain = |path: &str| {
        artifact
            .layers
            .iter()
            .find(|it| matches!(&it.content, Content::File(own) if own == path))
    };
    let call_for = |path: &str| {
        plain(path).map(|it| {
            repositories
                .at(it.repository.as_ref().unwrap_or(&repository.url))
                .blob_call(it.digest)
        })
    };
    check_shards(&listing.listed, &http, call_for, refusal).await?;
    if let Some(asked) = request
        .sha256
        .filter(|asked| archives.is_some() || listing.chosen[0].check != Check::Sha256(*asked))
    {
        let message = format!(
            "no layer is a plain file with SHA-256 {asked}; to pin an image, write @sha256:… after its name"
        );
        return Err(Error::new(Reason::DigestMismatch, message));
    }
    if artifact.has_tensor_layers {
        let message = "each tensor is a file of its own, which only Ollama loads; for another server, use another form of the model";
        warnings.push(Warning::new(WarningReason::NotChecked, message));
    }
    let origin = Origin::Image {
        url: repository.url,
        digest: artifact.digest.to_string(),
        archives,
    };
    Ok(Resolved {
        request: request.clone(),
        pin: Pin::new(origin, listing.chosen)?,
        warnings,
    })
}

async fn read(
    repository: &Repository,
    source: &ImageSource,
    selection: &Selection,
) -> Result<Artifact> {
    let (digest, manifest) = repository.manifest(&source.reference).await?;
    let config = config(repository, &manifest).await?;
    let mut layers = layers::read(&manifest, &config);
    if config.kitfile.is_none() {
        try_join_all(
            layers
                .iter_mut()
                .map(|layer| peek(repository, layer, selection)),
        )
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

async fn config(repository: &Repository, manifest: &Manifest) -> Result<Config> {
    let content = match manifest
        .config
        .as_ref()
        .filter(|_| layers::needs_config(manifest))
    {
        Some(config) => repository.blob(config.digest).await?,
        None => Vec::new(),
    };
    let kitfile = match manifest.annotations.get(kitfile::ANNOTATION) {
        _ if manifest.config_type() == kitfile::CONFIG_TYPE => Some(Kitfile::parse(&content)?),
        annotation => annotation
            .map(|json| Kitfile::parse(json.as_bytes()))
            .transpose()?,
    };
    let json: serde_json::Value = serde_json::from_slice(&content).unwrap_or_default();
    let lists_layers = json["rootfs"]["diff_ids"]
        .as_array()
        .is_some_and(|ids| ids.len() == manifest.layers().len());
    Ok(Config {
        is_image: manifest.has_image_config() && (lists_layers || layers::is_of_olot(manifest)),
        kitfile,
        format: json["config"]["format"].as_str().unwrap_or_default().into(),
    })
}

/// The layers that a kit takes from its parent, and from that one's.
async fn inherited(
    repositories: &Repositories,
    mut parent: Option<ImageSource>,
    selection: &Selection,
) -> Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for _ in 0..=MAX_PARENTS {
        let Some(source) = parent else {
            return Ok(layers);
        };
        let repository = repositories.of(&source)?;
        let artifact = read(&repository, &source, selection).await;
        let artifact =
            artifact.map_err(|error| error.about(format!("its model is in {source}")))?;
        let inherited = artifact
            .layers
            .into_iter()
            .filter(|layer| layer.is_inherited);
        layers.extend(inherited.map(|layer| Layer {
            repository: Some(repository.url.clone()),
            ..layer
        }));
        parent = artifact.parent;
    }
    let message = format!(
        "its model leads in a circle, or through more than {MAX_PARENTS} kits; pack it anew"
    );
    Err(Error::new(Reason::UnsafeArchive, message))
}

/// Settles what only the start of a tar shows.
async fn peek(repository: &Repository, layer: &mut Layer, selection: &Selection) -> Result<()> {
    let Content::Tar(tar) = &mut layer.content else {
        return Ok(());
    };
    let first_entry = async || match layer.size {
        0 => Ok::<_, Error>(None),
        size => Ok(first_entry(
            &repository
                .start_of_blob(layer.digest, PEEK_BYTES.min(size))
                .await?,
        )),
    };
    if let Some(title) = tar.title_if_file.take() {
        if first_entry().await? != Some((title.clone(), EntryType::Directory)) {
            layer.content = Content::File(title);
        }
        return Ok(());
    }
    // The first releases of modctl put a file into its tar under its base name.
    let path = tar
        .path
        .as_ref()
        .filter(|path| !tar.is_one_file || selection.selects(path));
    if let Some((folder, base)) = path.and_then(|path| path.rsplit_once('/'))
        && first_entry().await? == Some((base.into(), EntryType::Regular))
    {
        tar.folder = Some(folder.into());
    }
    Ok(())
}

fn first_entry(start: &[u8]) -> Option<(String, EntryType)> {
    let plain: Box<dyn Read> = match start {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(start)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(start).ok()?),
        _ => Box::new(start),
    };
    let mut archive = tar::Archive::new(plain.take(PEEK_BYTES));
    let entry = archive.entries().ok()?.next()?.ok()?;
    let name = str::from_utf8(&entry.path_bytes())
        .ok()?
        .trim_start_matches("./")
        .trim_end_matches('/')
        .into();
    Some((name, entry.header().entry_type()))
}
