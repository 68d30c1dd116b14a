//! Works out what each layer of a manifest holds, by the rules of the tool that packed it. This
//! module does no I/O.
//!
//! The media type is not enough for that. ORAS, for example, calls every layer a tar. So the rules
//! also use the annotations, and in some cases the config. docs/archives.md lists the tools.

use std::collections::HashMap;

use modelcache_manifest::{
    Digest,
    oci::{Descriptor, Manifest, TITLE, normalize_path},
};
use url::Url;

use super::{
    default_names,
    kitfile::{self, Kitfile},
};

pub const EMPTY_TYPE: &str = "application/vnd.oci.empty.v1+json";
const GZIP_LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
/// Tar's type flag for a folder. ModelPack's metadata gives it as a number.
const FOLDER_FLAG: u8 = b'5';
/// A path with one of these extensions is assumed to be a file and not a folder.
const FILE_EXTENSIONS: [&str; 11] = [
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
];

/// The facts that are known only from the manifest's config.
#[derive(Default)]
pub struct Config {
    /// Whether this is a container image. Every tar layer is then part of one filesystem, even if
    /// it has a title.
    pub is_image: bool,
    pub kitfile: Option<Kitfile>,
    /// The format of a ModelPack's weights, such as `gguf`.
    pub weights_format: String,
}

pub struct Layer {
    pub digest: Digest,
    pub size: u64,
    pub content: Content,
    /// The layer's repository, if the layer comes from a parent kit and not from the source.
    pub repository: Option<Url>,
    /// Whether a kit that has this artifact as its parent takes the layer.
    pub is_inheritable: bool,
}

/// What a layer holds.
pub enum Content {
    /// A plain file with this path.
    File(String),
    /// A plain file that has no name.
    Unnamed { media_type: String },
    /// One file with this path, compressed with gzip or zstd.
    Compressed(String),
    /// A tar, which must be unpacked.
    Tar(Tar),
    /// A layer that cannot be used. `problem` continues a sentence that starts with the layer.
    Unsupported { problem: String },
    /// OCI's placeholder for no content.
    Empty,
}

#[derive(Default)]
pub struct Tar {
    /// Whether the tar is a layer of a container image. Only `/models` then belongs to the model.
    pub is_image_layer: bool,
    /// The folder that the names of the tar's entries are relative to.
    pub folder: Option<String>,
    /// The path in the layer's ModelPack annotation.
    pub path: Option<String>,
    /// Whether the tar is assumed to hold only the file at `path`. A filter can then skip the
    /// download.
    pub is_one_file: bool,
    /// The layer's title, if the layer may be a plain file. ORAS for Python marks a folder only by
    /// its media type. So the layer is a file of this name, unless its first entry is a folder of
    /// this name.
    pub title_if_file: Option<String>,
    /// Whether release 0.1.0 looked for the tar's files in a different folder.
    pub was_misread: bool,
}

impl Layer {
    fn new(descriptor: &Descriptor, content: Content) -> Self {
        Self {
            digest: descriptor.digest,
            size: descriptor.size,
            content,
            repository: None,
            is_inheritable: kitfile::is_inheritable(descriptor),
        }
    }

    /// Whether the layer is a plain file with this path.
    pub fn is_file(&self, path: &str) -> bool {
        matches!(&self.content, Content::File(own_path) if own_path == path)
    }
}

/// Describes each layer, in the manifest's order.
pub fn classify(manifest: &Manifest, config: &Config) -> Vec<Layer> {
    let descriptors = manifest.layers();
    let names = generated_names(descriptors, config);

    let mut seen_by_kind = HashMap::<_, usize>::new();
    let mut layers = Vec::new();
    for (descriptor, name) in descriptors.iter().zip(names) {
        let mut content = match name {
            Some(name) => Content::File(name),
            None => content_of(descriptor, manifest, config),
        };

        let seen_of_kind = seen_by_kind.entry(kitfile::kind(descriptor)).or_default();
        if let Some(kitfile) = &config.kitfile
            && let Content::Tar(tar) = &mut content
            && tar.path.is_none()
        {
            tar.folder = kitfile.folder_of(descriptor, *seen_of_kind);
        }
        *seen_of_kind += 1;

        layers.push(Layer::new(descriptor, content));
    }

    // If the config has a title, ORAS writes the config as a file too.
    if let Some(descriptor) = &manifest.config
        && let Some(title) = descriptor.annotation(TITLE)
    {
        layers.push(Layer::new(descriptor, Content::File(normalize_path(title))));
    }
    layers
}

/// Whether the config must be fetched to interpret the layers.
pub fn needs_config(manifest: &Manifest) -> bool {
    let is_titled_tar = |layer: &Descriptor| {
        layer.is_tar() && layer.annotation(TITLE).is_some() && !layer.has_olot_annotations()
    };
    let is_unnamed_weights = |layer: &Descriptor| {
        layer.media_type().ends_with(".model.weight.v1.raw") && layer.file_path().is_none()
    };

    let is_kit = manifest.config_type() == kitfile::CONFIG_TYPE;
    let may_be_image_or_oras = manifest.has_image_config()
        && !is_from_olot(manifest)
        && manifest.layers().iter().any(is_titled_tar);
    let needs_weights_format = manifest.layers().iter().any(is_unnamed_weights);
    is_kit || may_be_image_or_oras || needs_weights_format
}

/// Whether the manifest was written by olot, a tool that adds a model's layers to an image.
pub fn is_from_olot(manifest: &Manifest) -> bool {
    manifest
        .annotations
        .get("io.opendatahub.author")
        .is_some_and(|author| author == "olot")
}

/// Returns one entry for each layer: its default name, numbered if several layers share that name.
/// The entry is `None` if the layer gets no name in this way.
fn generated_names(layers: &[Descriptor], config: &Config) -> Vec<Option<String>> {
    let shared_names: Vec<_> = layers
        .iter()
        .map(|layer| shared_name(layer, config))
        .collect();
    let mut counts = HashMap::<&String, usize>::new();
    for name in shared_names.iter().flatten() {
        *counts.entry(name).or_default() += 1;
    }

    let mut last_numbers = HashMap::<&String, usize>::new();
    let mut names = Vec::new();
    for (layer, name) in layers.iter().zip(&shared_names) {
        let Some(name) = name else {
            names.push(None);
            continue;
        };

        // Several raw GGUF layers get no name, since they may be either shards, or a model and its
        // projector.
        let count = counts[name];
        let is_raw_gguf = config.weights_format == "gguf" && layer.media_type().ends_with(".raw");
        if is_raw_gguf && count > 1 {
            names.push(None);
            continue;
        }

        let number = last_numbers.entry(name).or_default();
        *number += 1;
        names.push(Some(default_names::numbered(name, layer, *number, count)));
    }
    names
}

/// Returns the layer's name, if it is a name that other layers may have too.
fn shared_name(layer: &Descriptor, config: &Config) -> Option<String> {
    match layer.file_path() {
        // Docker annotates licences with their base names, which may be equal.
        Some(path) if layer.is_license() => Some(path),
        Some(_) => None,
        None => default_names::of(layer, &config.weights_format),
    }
}

/// Describes a layer that has no generated name.
fn content_of(layer: &Descriptor, manifest: &Manifest, config: &Config) -> Content {
    if layer.is_tar()
        && let Some(tar) = as_tar(layer, manifest, config)
    {
        return Content::Tar(tar);
    }

    let media_type = layer.media_type();
    let is_unsupported_tar = media_type.contains(".tar+") && !may_be_from_oras(layer);
    if media_type.ends_with("+encrypted") || is_unsupported_tar {
        let problem = format!("has the type {media_type:?}, which is not supported");
        return Content::Unsupported { problem };
    }

    match layer.file_path() {
        Some(path) if layer.is_compressed_file() => Content::Compressed(path),
        Some(path) => Content::File(path),
        None if media_type == EMPTY_TYPE => Content::Empty,
        None if media_type.contains(".weight.v1.") => {
            let problem = "holds weights that have no name, \
                           in the annotation org.cncf.model.filepath";
            Content::Unsupported {
                problem: problem.into(),
            }
        }
        None => Content::Unnamed {
            media_type: media_type.into(),
        },
    }
}

/// Describes a layer that has a tar's media type. Returns `None` if the layer is really a plain
/// file, since ORAS gives that media type to every layer.
fn as_tar(layer: &Descriptor, manifest: &Manifest, config: &Config) -> Option<Tar> {
    let image_layer = Tar {
        is_image_layer: manifest.has_image_config(),
        ..Tar::default()
    };

    if layer.has_olot_annotations() {
        // olot's simple artifacts have an image's config, but no `/models` folder.
        let is_simple_artifact = layer.annotation(TITLE).is_none()
            && layer.annotation("olot.layer.content.inlayerpath").is_none();
        if is_simple_artifact {
            return Some(Tar {
                was_misread: true,
                ..Tar::default()
            });
        }
        return Some(image_layer);
    }

    let is_from_oras = may_be_from_oras(layer) && kitfile::kind(layer).is_none();
    if !is_from_oras && let Some(path) = layer.model_annotation("filepath") {
        return Some(model_pack_tar(layer, normalize_path(path)));
    }

    let Some(title) = layer.annotation(TITLE) else {
        return Some(image_layer);
    };
    let is_marked_as_folder = layer.annotation("io.deis.oras.content.unpack") == Some("true");
    if !is_from_oras || is_marked_as_folder {
        return Some(Tar::default());
    }
    if config.is_image {
        return Some(image_layer);
    }
    if layer.media_type() == GZIP_LAYER_TYPE {
        return Some(Tar {
            title_if_file: Some(normalize_path(title)),
            ..Tar::default()
        });
    }
    None
}

/// Describes a ModelPack's tar, which holds the file or the folder at `path`.
fn model_pack_tar(layer: &Descriptor, path: String) -> Tar {
    let extension = path.rsplit_once('.').map_or("", |(_, extension)| extension);
    let is_one_file =
        FILE_EXTENSIONS.contains(&extension) && layer.file_metadata()["typeflag"] != FOLDER_FLAG;
    Tar {
        path: Some(path),
        is_one_file,
        ..Tar::default()
    }
}

/// Whether the layer has a title, as every layer of ORAS does, and is not a ModelPack's layer.
fn may_be_from_oras(layer: &Descriptor) -> bool {
    layer.annotation(TITLE).is_some() && !layer.media_type().contains(".model.")
}
