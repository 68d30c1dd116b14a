//! Finds missing shards and companion files from the names of a model's files alone.

use std::collections::BTreeMap;

use super::{
    sizes::{Sizes, starting_with},
    warnings::missing,
};
use crate::{Warning, path::split_folder, quoted};

const WEIGHT_EXTENSIONS: [&str; 10] = [
    "safetensors",
    "gguf",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "onnx",
    "h5",
    "msgpack",
    "tflite",
];

pub fn is_weights(path: &str) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, extension)| WEIGHT_EXTENSIONS.contains(&extension))
}

/// A numbered set of shards.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ShardSet {
    /// The shards' path with `*` in place of the number, such as `m-*-of-00003.gguf`.
    pub pattern: String,
    /// How many shards the complete set has.
    pub count: usize,
}

/// Returns the set that a shard such as `m-00002-of-00003.gguf` belongs to.
pub fn shard_set(path: &str) -> Option<ShardSet> {
    let (head, tail) = path.rsplit_once("-of-")?;
    let name = head.trim_end_matches(|c: char| c.is_ascii_digit());
    let count = tail.split('.').next()?.parse().ok()?;

    let has_number = name.len() < head.len();
    let is_shard =
        has_number && !tail.contains('/') && (is_weights(tail) || name.ends_with(".data-"));
    if !is_shard {
        return None;
    }
    Some(ShardSet {
        pattern: format!("{name}*-of-{tail}"),
        count,
    })
}

/// Returns how the path starts of a file that the one at `path` cannot load without.
fn companion_prefix(path: &str) -> Option<String> {
    let (stem, extension) = path.rsplit_once('.')?;
    let (_, name) = split_folder(stem);

    if extension == "xml" && name.starts_with("openvino") {
        return Some(format!("{stem}.bin"));
    }

    // TensorFlow's checkpoints and saved models have an index and data shards, which need each
    // other.
    if extension == "index" && (name == "variables" || name.contains("ckpt")) {
        return Some(format!("{stem}.data-"));
    }
    if extension.starts_with("data-") && shard_set(path).is_some() {
        return Some(format!("{stem}.index"));
    }
    None
}

/// Warns of each incomplete set of shards, and then of each missing companion.
pub fn check(files: &Sizes) -> Vec<Warning> {
    let mut shards_present: BTreeMap<ShardSet, usize> = BTreeMap::new();
    for set in files.keys().filter_map(|path| shard_set(path)) {
        *shards_present.entry(set).or_default() += 1;
    }

    let mut warnings = Vec::new();
    for (ShardSet { pattern, count }, present) in shards_present {
        if present < count {
            warnings.push(missing(format!(
                "the model has only {present} of the {count} shards of {}",
                quoted(&pattern)
            )));
        }
    }

    for path in files.keys() {
        let Some(companion) = companion_prefix(path) else {
            continue;
        };
        let is_present = starting_with(files, &companion).next().is_some();
        if !is_present {
            warnings.push(missing(format!(
                "the model lacks {}, which {} needs",
                quoted(&companion),
                quoted(path)
            )));
        }
    }
    warnings
}
