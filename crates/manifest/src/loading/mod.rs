//! Checks whether a model can load, as far as its own files show: the files that they refer to
//! exist, and none is truncated.
//!
//! The parser of each format reads a file's header or index, and returns the `Needs` of that file.
//! `needs` compares those with the model's paths and sizes. Every finding is a warning, never
//! an error. The module holds no state and opens no file, because callers supply the content.
//!
//! - `names`: what file names alone show, such as a missing shard.
//! - `json`: shard indexes, and the lists of components of diffusers and sentence-transformers.
//! - `gguf`, `onnx` and `safetensors`: the headers of weight files.
//! - `object_values` and `read_limit`: the bounds on memory and on reading.

mod gguf;
mod json;
mod names;
mod needs;
mod object_values;
mod onnx;
mod read_limit;
mod safetensors;
mod sizes;
#[cfg(test)]
mod tests;
mod warnings;

use std::io::{self, BufReader, Read, Seek};

pub(crate) use self::{
    json::shards_of_index,
    names::{ShardSet, shard_set},
};
pub use self::{names::is_weights, sizes::Sizes};
use self::{needs::Needs, read_limit::ReadLimit, warnings::broken};
use crate::{Warning, WarningReason, path::split_folder, quoted};

/// The possible sizes of a Git LFS pointer. Git LFS writes no smaller pointer, and takes no larger
/// file for one.
const LFS_POINTER_BYTES: std::ops::Range<u64> = 100..1024;
const LFS_POINTER_START: &[u8] = b"version https://git-lfs.github.com/spec/";
/// How much of a file is read to recognise a pointer or a failed download.
const START_BYTES: u64 = 64;
/// The most indexes and lists of components that are checked. Each may cost a pass over all paths.
const MAX_JSON_FILES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    /// An index of shards, such as `model.safetensors.index.json`.
    ShardIndex,
    /// `model_index.json` of diffusers.
    Pipeline,
    /// `modules.json` of sentence-transformers.
    Modules,
    Gguf,
    Onnx,
    Safetensors,
    Other,
}

impl Format {
    fn of(path: &str) -> Self {
        let (_, name) = split_folder(path);
        let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
        match extension {
            "gguf" => Self::Gguf,
            "onnx" => Self::Onnx,
            "safetensors" => Self::Safetensors,
            "json" if is_shard_index(name) => Self::ShardIndex,
            "json" if name == "model_index.json" => Self::Pipeline,
            "json" if name == "modules.json" => Self::Modules,
            _ => Self::Other,
        }
    }

    fn is_json(self) -> bool {
        matches!(self, Self::ShardIndex | Self::Pipeline | Self::Modules)
    }

    fn needs(self, file: &mut BufReader<impl Read + Seek>, size: u64) -> io::Result<Needs> {
        match self {
            Self::ShardIndex => json::shard_index(&json::read(file, json::MAX_INDEX_BYTES)?),
            Self::Pipeline => json::pipeline(&json::read(file, json::MAX_LIST_BYTES)?),
            Self::Modules => json::modules(&json::read(file, json::MAX_LIST_BYTES)?),
            Self::Gguf => gguf::needs(file),
            Self::Onnx => onnx::needs(file, size),
            Self::Safetensors => safetensors::needs(file),
            Self::Other => Ok(Needs::default()),
        }
    }
}

fn is_shard_index(name: &str) -> bool {
    name.split_once(".index.")
        .is_some_and(|(weights, _)| is_weights(weights))
}

/// Whether a preview should read the file from the origin, because it is small and shows much.
pub fn is_worth_previewing(path: &str, size: u64) -> bool {
    let may_be_lfs_pointer = is_weights(path) && LFS_POINTER_BYTES.contains(&size);
    (Format::of(path).is_json() && size <= json::MAX_INDEX_BYTES) || may_be_lfs_pointer
}

/// Checks a model by the names of its files alone.
pub fn check_names(files: &Sizes) -> Vec<Warning> {
    Warning::condense(names::check(files))
}

/// Checks a model by the names and the content of its files.
///
/// `open` returns a file's content, or `None` to skip that file.
pub fn check<F: Read + Seek>(
    files: &Sizes,
    open: impl Fn(&str) -> Option<io::Result<F>>,
) -> Vec<Warning> {
    // `._*` files are ignored. macOS adds one, with attributes, for each file that it archives.
    let files: &Sizes = &files
        .iter()
        .filter(|(path, _)| !split_folder(path).1.starts_with("._"))
        .map(|(path, size)| (*path, *size))
        .collect();

    let mut warnings = Vec::new();
    let limit = ReadLimit::new();
    let mut json_files = 0;
    for (&path, &size) in files {
        if !is_worth_reading(path, size) {
            continue;
        }
        let Some(opened) = open(path) else {
            continue;
        };
        if Format::of(path).is_json() {
            json_files += 1;
            if json_files > MAX_JSON_FILES {
                warnings.push(not_checked(path, "the model has more than 256 indexes"));
                continue;
            }
        }

        let buffered = opened.map(|file| BufReader::new(limit.apply_to(file)));
        match buffered.and_then(|file| check_file(files, path, file)) {
            Ok(Some(warning)) => warnings.push(warning),
            Ok(None) => {}
            Err(error) => warnings.push(not_checked(path, &error.to_string())),
        }
    }

    warnings.extend(names::check(files));
    Warning::condense(warnings)
}

fn is_worth_reading(path: &str, size: u64) -> bool {
    Format::of(path) != Format::Other || is_weights(path) || LFS_POINTER_BYTES.contains(&size)
}

/// Returns the warning for a file that could not be read or parsed.
pub fn not_checked(path: &str, cause: &str) -> Warning {
    let message = format!(
        "what {} refers to cannot be checked ({}); make sure that the model loads",
        quoted(path),
        quoted(cause)
    );
    Warning::new(WarningReason::NotChecked, message)
}

fn check_file(
    files: &Sizes,
    path: &str,
    mut file: BufReader<impl Read + Seek>,
) -> io::Result<Option<Warning>> {
    let size = files[path];
    let mut start = Vec::new();
    file.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    file.rewind()?;

    if LFS_POINTER_BYTES.contains(&size) && start.starts_with(LFS_POINTER_START) {
        let remedy = "run `git lfs pull` in the clone, and upload it again";
        let message = format!(
            "{} is a Git LFS pointer, and not the file itself; {remedy}",
            quoted(path)
        );
        return Ok(Some(Warning::new(WarningReason::LfsPointer, message)));
    }
    if let Some(defect) = sign_of_failed_download(path, &start) {
        return Ok(Some(broken(path, defect)));
    }

    match Format::of(path).needs(&mut file, size) {
        Ok(needs) => Ok(needs.unmet(files, path)),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Ok(Some(broken(path, "is cut off")))
        }
        Err(error) => Err(error),
    }
}

/// Recognises, from the `start` of a weight file, what a failed download leaves in its place.
fn sign_of_failed_download(path: &str, start: &[u8]) -> Option<&'static str> {
    if !is_weights(path) {
        return None;
    }
    if start.is_empty() {
        return Some("is empty");
    }

    let text = start.trim_ascii_start().to_ascii_lowercase();
    if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") {
        return Some("is a web page");
    }

    // The remaining signs count only for formats whose header is known.
    let has_header = matches!(
        Format::of(path),
        Format::Gguf | Format::Onnx | Format::Safetensors
    );
    if !has_header {
        return None;
    }

    let starts_like_xml_or_json = text.starts_with(b"<") || text.starts_with(b"{");
    let is_text = text
        .iter()
        .all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    if starts_like_xml_or_json && is_text {
        return Some("is text, such as a server's error");
    }
    if start.iter().all(|byte| *byte == 0) {
        return Some("starts with zeros");
    }
    None
}
