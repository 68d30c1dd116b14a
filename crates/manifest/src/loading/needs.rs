//! What a file requires of its model, and whether the model has it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use super::{
    names::{is_weights, shard_set},
    sizes::{Sizes, starting_with},
    warnings::{broken, missing},
};
use crate::{MAX_FILES, Warning, path::split_folder, quoted, quoted_list};

/// The most bytes in all the names that one file refers to.
const MAX_NAME_BYTES: usize = 16 << 20;

/// What one file requires of the model that it is in. Paths are relative to the file's folder.
#[derive(Default)]
pub struct Needs {
    pub files: NeededFiles,
    /// The folders that must exist.
    pub folders: Vec<String>,
    /// The folders that must hold weights if they have a `config.json`.
    pub model_folders: Vec<String>,
    /// The minimum size of the file itself.
    pub own_bytes: u64,
    /// The number of shards in the set that the file belongs to.
    pub shards: u64,
}

/// The files that must exist, each with its minimum size.
#[derive(Default)]
pub struct NeededFiles {
    pub min_sizes: BTreeMap<String, u64>,
    name_bytes: usize,
}

impl NeededFiles {
    pub fn add(&mut self, name: String, min_bytes: u64) -> io::Result<()> {
        if !self.min_sizes.contains_key(&name) {
            self.name_bytes += name.len();
        }
        let known = self.min_sizes.entry(name).or_default();
        *known = min_bytes.max(*known);

        if self.min_sizes.len() > MAX_FILES || self.name_bytes > MAX_NAME_BYTES {
            return Err(malformed("it refers to too many files"));
        }
        Ok(())
    }
}

pub fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Needs {
    /// Returns a warning about the first kind of need that the model's `files` do not meet. `path`
    /// is the file that has these needs.
    pub fn unmet(&self, files: &Sizes, path: &str) -> Option<Warning> {
        let (folder, _) = split_folder(path);

        let absent = self.absent(files, folder);
        if !absent.is_empty() {
            let is_unused_index =
                absent.len() == self.files.min_sizes.len() && is_superseded_index(files, path);
            if is_unused_index {
                return None;
            }
            return Some(missing(format!(
                "the model lacks {}, which {} refers to",
                quoted_list(&absent),
                quoted(path)
            )));
        }

        if self.shards > 1 && shard_set(path).is_none() {
            return Some(missing(format!(
                "{} is one of {} shards, and is not named as one",
                quoted(path),
                self.shards
            )));
        }

        for (name, min_bytes) in &self.files.min_sizes {
            if let Some(warning) = check_size(files, &resolve(folder, name), *min_bytes) {
                return Some(warning);
            }
        }
        check_size(files, path, self.own_bytes)
    }

    /// Lists the files, the folders and the weights that are needed but absent.
    fn absent(&self, files: &Sizes, folder: &str) -> Vec<String> {
        let mut absent = Vec::new();

        for name in self.files.min_sizes.keys() {
            let path = resolve(folder, name);
            if !files.contains_key(path.as_str()) {
                absent.push(path);
            }
        }

        for name in &self.folders {
            let prefix = resolve(folder, name) + "/";
            let has_files = starting_with(files, &prefix).next().is_some();
            if !has_files {
                absent.push(prefix);
            }
        }

        let model_folders = self
            .model_folders
            .iter()
            .map(|name| resolve(folder, name) + "/");
        for prefix in BTreeSet::from_iter(model_folders) {
            let has_config = files.contains_key(format!("{prefix}config.json").as_str());
            if has_config && !starting_with(files, &prefix).any(is_weights) {
                absent.push(format!("the weights in {prefix}"));
            }
        }
        absent
    }
}

/// Resolves `name` against `folder`, which is empty or ends in a slash. A `..` that would leave the
/// model is kept.
fn resolve(folder: &str, name: &str) -> String {
    let mut parts: Vec<_> = folder.split_terminator('/').collect();
    for part in name.split('/') {
        match part {
            "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => {
                parts.pop();
            }
            part => parts.push(part),
        }
    }
    parts.join("/")
}

/// Warns if the file at `path`, which must be in `files`, is smaller than `min_bytes`.
fn check_size(files: &Sizes, path: &str, min_bytes: u64) -> Option<Warning> {
    let size = files[path];
    if size >= min_bytes {
        return None;
    }
    let defect = format!("is cut off: it has {size} bytes, and needs at least {min_bytes}");
    Some(broken(path, &defect))
}

/// Whether `path` is a shard index whose folder holds the weights in another format.
///
/// A loader takes the format that is present, so an index that `--exclude '*.bin'` leaves behind
/// does no harm. A safetensors index is never superseded, because loaders prefer that format.
fn is_superseded_index(files: &Sizes, path: &str) -> bool {
    let (folder, index_name) = split_folder(path);
    if index_name.contains(".safetensors.") {
        return false;
    }
    let Some((weights, _)) = index_name.split_once(".index.") else {
        return false;
    };

    let own_extension = &weights[weights.rfind('.').unwrap_or(0)..];
    let is_alternative = |other: &str| {
        let (other_folder, name) = split_folder(other);
        other_folder == folder
            && is_weights(name)
            && (name.ends_with(".safetensors") || name.contains("model"))
            && !name.ends_with(own_extension)
    };
    starting_with(files, folder).any(is_alternative)
}
