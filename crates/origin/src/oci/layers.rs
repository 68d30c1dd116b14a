//! What each layer of a manifest holds, as its packer meant it. No I/O.

use std::collections::HashMap;

use modelcache_manifest::Digest;
use url::Url;

use super::{
    default_names,
    kitfile::{self, Kitfile},
    manifest::{Descriptor, Manifest, TITLE},
};

const EMPTY: &str = "application/vnd.oci.empty.v1+json";
const GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
/// Tar's flag for a folder, which ModelPack's metadata gives as a number.
const FOLDER_FLAG: u8 = b'5';

/// What only the manifest's config tells.
#[derive(Default)]
pub struct Config {
    /// Every tar layer is part of one filesystem, even if it has a title.
    pub is_image: bool,
    pub kitfile: Option<Kitfile>,
    /// Of a ModelPack's weights.
    pub format: String,
}

pub struct Layer {
    pub digest: Digest,
    pub size: u64,
    pub content: Content,
    /// Set if it is in another repository than the source's.
    pub repository: Option<Url>,
    pub is_inherited: bool,
}

pub enum Content {
    File(String),
    /// A file that nothing names, with its media type.
    Unnamed(String),
    /// One file, in gzip or zstd.
    Compressed(String),
    Tar(Tar),
    /// With what is wrong.
    Unsupported(String),
    Empty,
}

#[derive(Default)]
pub struct Tar {
    /// It is a container image's, so only `/models` counts.
    pub is_of_image: bool,
    /// The folder that its names start from.
    pub folder: Option<String>,
    /// The path that a ModelPack annotates it with.
    pub path: Option<String>,
    /// It is taken to hold just the file at `path`, so a filter can leave it unread.
    pub is_one_file: bool,
    /// ORAS for Python marks a folder by its type alone. Unless the tar starts with this folder, it is a file of this name.
    pub title_if_file: Option<String>,
    /// Release 0.1.0 looked for its files in another folder.
    pub was_misread: bool,
}

/// Whether the layers can be read only with the config.
pub fn needs_config(manifest: &Manifest) -> bool {
    let is_titled_tar = |it: &Descriptor| {
        it.is_tar() && it.annotation(TITLE).is_some() && !has_olot_annotations(it)
    };
    let is_bare_weights = |it: &Descriptor| {
        it.media_type().ends_with(".model.weight.v1.raw") && given_path(it).is_none()
    };
    manifest.config_type() == kitfile::CONFIG_TYPE
        || (manifest.has_image_config()
            && !is_of_olot(manifest)
            && manifest.layers().iter().any(is_titled_tar))
        || manifest.layers().iter().any(is_bare_weights)
}

pub fn is_of_olot(manifest: &Manifest) -> bool {
    manifest
        .annotations
        .get("io.opendatahub.author")
        .is_some_and(|author| author == "olot")
}

fn has_olot_annotations(layer: &Descriptor) -> bool {
    layer
        .annotations
        .keys()
        .any(|name| name.starts_with("olot."))
}

/// modctl names a file outside its work folder with `../`, which Docker drops too.
fn tidy(path: &str) -> String {
    path.trim_start_matches("./")
        .trim_start_matches("../")
        .trim_end_matches('/')
        .into()
}

fn given_path(layer: &Descriptor) -> Option<String> {
    let annotated = layer
        .model_annotation("filepath")
        .or(layer.annotation(TITLE))
        .map(tidy);
    annotated.or_else(|| layer.file_metadata()["name"].as_str().map(tidy))
}

fn names_one_file(path: &str) -> bool {
    let extension = path.rsplit_once('.').map_or("", |(_, extension)| extension);
    [
        "safetensors",
        "gguf",
        "bin",
        "pt",
        "pth",
        "onnx",
        "h5",
        "msgpack",
        "json",
        "md",
        "txt",
    ]
    .contains(&extension)
}

/// `None` for a plain file that ORAS has called a tar layer, as it calls all.
fn as_tar(layer: &Descriptor, manifest: &Manifest, config: &Config) -> Option<Tar> {
    let media_type = layer.media_type();
    let of_image = Tar {
        is_of_image: manifest.has_image_config(),
        ..Tar::default()
    };
    if has_olot_annotations(layer) {
        // Its simple artifacts have an image's config, and no `/models`.
        let is_simple = layer.annotation(TITLE).is_none()
            && layer.annotation("olot.layer.content.inlayerpath").is_none();
        return Some(if is_simple {
            Tar {
                was_misread: true,
                ..Tar::default()
            }
        } else {
            of_image
        });
    }
    let is_of_oras = layer.annotation(TITLE).is_some()
        && !media_type.contains(".model.")
        && kitfile::kind(layer).is_none();
    if let Some(path) = layer
        .model_annotation("filepath")
        .filter(|_| !is_of_oras)
        .map(tidy)
    {
        let is_one_file = names_one_file(&path) && layer.file_metadata()["typeflag"] != FOLDER_FLAG;
        return Some(Tar {
            path: Some(path),
            is_one_file,
            ..Tar::default()
        });
    }
    let Some(title) = layer.annotation(TITLE) else {
        return Some(of_image);
    };
    if !is_of_oras || layer.annotation("io.deis.oras.content.unpack") == Some("true") {
        return Some(Tar::default());
    }
    if config.is_image {
        return Some(of_image);
    }
    (media_type == GZIP_LAYER).then(|| Tar {
        title_if_file: Some(tidy(title)),
        ..Tar::default()
    })
}

/// Without a default name, which depends on the other layers.
fn content(layer: &Descriptor, manifest: &Manifest, config: &Config) -> Content {
    let media_type = layer.media_type();
    if let Some(tar) = layer
        .is_tar()
        .then(|| as_tar(layer, manifest, config))
        .flatten()
    {
        return Content::Tar(tar);
    }
    let is_of_oras = layer.annotation(TITLE).is_some() && !media_type.contains(".model.");
    if media_type.ends_with("+encrypted") || (media_type.contains(".tar+") && !is_of_oras) {
        return Content::Unsupported(format!(
            "has the type {media_type:?}, which is not supported"
        ));
    }
    match given_path(layer) {
        Some(path) if media_type.ends_with(".raw+gzip") || media_type.ends_with(".raw+zstd") => {
            Content::Compressed(path)
        }
        Some(path) => Content::File(path),
        None if media_type == EMPTY => Content::Empty,
        None if media_type.contains(".weight.v1.") => Content::Unsupported(
            "holds weights that have no name, in the annotation org.cncf.model.filepath".into(),
        ),
        None => Content::Unnamed(media_type.into()),
    }
}

/// The name that a layer may have to share with others.
fn shared_name(layer: &Descriptor, config: &Config) -> Option<String> {
    match given_path(layer) {
        // Docker annotates licences with their base names, which may be the same.
        Some(path) => default_names::is_license(layer).then_some(path),
        None => default_names::of(layer, &config.format),
    }
}

/// In the manifest's order.
pub fn read(manifest: &Manifest, config: &Config) -> Vec<Layer> {
    let names: Vec<_> = manifest
        .layers()
        .iter()
        .map(|layer| shared_name(layer, config))
        .collect();
    let mut counts = HashMap::<_, usize>::new();
    names
        .iter()
        .flatten()
        .for_each(|name| *counts.entry(name).or_default() += 1);

    let mut seen_by_name = HashMap::<_, usize>::new();
    let mut seen_by_kind = HashMap::<_, usize>::new();
    let mut layers = Vec::new();
    for (descriptor, name) in manifest.layers().iter().zip(&names) {
        let mut content = content(descriptor, manifest, config);
        // Several raw layers in GGUF may be shards, or a model and its projector.
        let is_unclear = |name: &String| {
            counts[name] > 1 && config.format == "gguf" && descriptor.media_type().ends_with(".raw")
        };
        if let Some(name) = name.as_ref().filter(|name| !is_unclear(name)) {
            let number = seen_by_name.entry(name).or_default();
            *number += 1;
            content = Content::File(default_names::numbered(
                name,
                descriptor,
                *number,
                counts[name],
            ));
        }
        let number = seen_by_kind.entry(kitfile::kind(descriptor)).or_default();
        if let (Content::Tar(tar), Some(kitfile)) = (&mut content, &config.kitfile) {
            tar.folder = kitfile
                .folder_of(descriptor, *number)
                .filter(|_| tar.path.is_none());
        }
        *number += 1;
        layers.push(Layer::new(descriptor, content));
    }
    // ORAS writes a config that has a title as a file.
    let titled = manifest
        .config
        .iter()
        .filter_map(|config| Some((config, config.annotation(TITLE)?)));
    layers.extend(titled.map(|(config, title)| Layer::new(config, Content::File(tidy(title)))));
    layers
}

impl Layer {
    fn new(descriptor: &Descriptor, content: Content) -> Self {
        let is_inherited = kitfile::is_inherited(descriptor);
        Self {
            digest: descriptor.digest,
            size: descriptor.size,
            content,
            repository: None,
            is_inherited,
        }
    }
}
