//! What the names of weight files say about their companions.

use std::collections::BTreeMap;

use super::{Sizes, missing, starting_with};
use crate::{Warning, quoted, weights::split_folder};

const EXTENSIONS: [&str; 10] = [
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
        .is_some_and(|(_, extension)| EXTENSIONS.contains(&extension))
}

/// For `m-00002-of-00003.gguf`: the name of the set, `m-*-of-00003.gguf`, and its size.
pub fn shard_set(path: &str) -> Option<(String, usize)> {
    let (head, tail) = path.rsplit_once("-of-")?;
    let name = head.trim_end_matches(|c: char| c.is_ascii_digit());
    let count = tail.split('.').next()?.parse().ok()?;
    let is_shard = name.len() < head.len()
        && !tail.contains('/')
        && (is_weights(tail) || name.ends_with(".data-"));
    is_shard.then(|| (format!("{name}*-of-{tail}"), count))
}

/// The start of the name of a file that this one cannot load without.
fn companion(path: &str) -> Option<String> {
    let (stem, extension) = path.rsplit_once('.')?;
    let name = split_folder(stem).1;
    match extension {
        "xml" if name.starts_with("openvino") => Some(format!("{stem}.bin")),
        // TensorFlow's checkpoints and saved models.
        "index" if name == "variables" || name.contains("ckpt") => Some(format!("{stem}.data-")),
        _ if extension.starts_with("data-") && shard_set(path).is_some() => {
            Some(format!("{stem}.index"))
        }
        _ => None,
    }
}

pub fn check<'a>(files: &'a Sizes) -> impl Iterator<Item = Warning> + 'a {
    let mut sets: BTreeMap<_, usize> = BTreeMap::new();
    for set in files.keys().filter_map(|path| shard_set(path)) {
        *sets.entry(set).or_default() += 1;
    }
    let incomplete = sets
        .into_iter()
        .filter(|((_, count), present)| present < count);
    let incomplete = incomplete.map(|((set, count), present)| {
        missing(format!(
            "the model has only {present} of the {count} shards of {}",
            quoted(&set)
        ))
    });
    let alone = files.keys().filter_map(|path| {
        let companion =
            companion(path).filter(|start| starting_with(files, start).next().is_none())?;
        Some(missing(format!(
            "the model lacks {}, which {} needs",
            quoted(&companion),
            quoted(path)
        )))
    });
    incomplete.chain(alone)
}
