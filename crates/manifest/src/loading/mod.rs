//! Whether a model can load, as far as its own files tell: what they refer to is there, and they are not cut off.
//!
//! Every finding is a warning. Callers supply the content, so no I/O happens here.

mod gguf;
mod json;
mod names;
mod onnx;
mod safetensors;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io::{self, BufReader, Read, Seek},
};

pub(crate) use self::{
    json::shards_of_index,
    names::{is_weights, shard_set},
};
use crate::{Warning, WarningReason, quoted, some_quoted, weights::split_folder};

/// Git LFS takes no larger file for a pointer, and writes none that is smaller.
const POINTER_BYTES: std::ops::Range<u64> = 100..1024;
const POINTER_START: &[u8] = b"version https://git-lfs.github.com/spec/";
const START_BYTES: u64 = 64;

/// A model's paths, each with its size.
pub type Sizes<'a> = BTreeMap<&'a str, u64>;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    /// Such as `model.safetensors.index.json`.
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

/// What one file asks of its model. Names are relative to the file's folder.
#[derive(Default)]
struct Needs {
    /// Each with its least size.
    files: BTreeMap<String, u64>,
    folders: Vec<String>,
    /// These need weights if they have a `config.json`.
    model_folders: Vec<String>,
    /// The least size of the file itself.
    own_bytes: u64,
    /// The number of files in its set.
    shards: u64,
}

impl Format {
    fn of(path: &str) -> Self {
        let name = split_folder(path).1;
        match name.rsplit_once('.').map_or("", |(_, extension)| extension) {
            "gguf" => Self::Gguf,
            "onnx" => Self::Onnx,
            "safetensors" => Self::Safetensors,
            "json"
                if name
                    .split_once(".index.")
                    .is_some_and(|(weights, _)| is_weights(weights)) =>
            {
                Self::ShardIndex
            }
            "json" if name == "model_index.json" => Self::Pipeline,
            "json" if name == "modules.json" => Self::Modules,
            _ => Self::Other,
        }
    }

    fn needs(self, file: &mut BufReader<impl Read + Seek>, size: u64) -> io::Result<Needs> {
        match self {
            Self::ShardIndex => json::shard_index(&json::read(file)?),
            Self::Pipeline => json::pipeline(&json::read(file)?),
            Self::Modules => json::modules(&json::read(file)?),
            Self::Gguf => gguf::needs(file),
            Self::Onnx => onnx::needs(file, size),
            Self::Safetensors => safetensors::needs(file),
            Self::Other => Ok(Needs::default()),
        }
    }
}

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// Whether the file is small and tells much, so that reading it from the origin is worth it for a preview.
pub fn is_worth_previewing(path: &str, size: u64) -> bool {
    let is_json = matches!(
        Format::of(path),
        Format::ShardIndex | Format::Pipeline | Format::Modules
    );
    (is_json && size <= json::MAX_BYTES) || (is_weights(path) && POINTER_BYTES.contains(&size))
}

/// What the names alone show.
pub fn check_names(files: &Sizes) -> Vec<Warning> {
    Warning::condense(names::check(files))
}

/// `open` gives a file's content, or `None` to leave that file out.
pub fn check<F: Read + Seek>(
    files: &Sizes,
    open: impl Fn(&str) -> Option<io::Result<F>>,
) -> Vec<Warning> {
    // macOS adds a file of attributes for each file that it packs.
    let files: &Sizes = &files
        .iter()
        .filter(|(path, _)| !split_folder(path).1.starts_with("._"))
        .map(|(path, size)| (*path, *size))
        .collect();
    let is_telling = |(path, size): &(&&str, &u64)| {
        Format::of(path) != Format::Other || is_weights(path) || POINTER_BYTES.contains(size)
    };
    let of_content = files.iter().filter(is_telling).filter_map(|(path, _)| {
        let checked = open(path)?.and_then(|file| check_file(files, path, BufReader::new(file)));
        checked.unwrap_or_else(|error| Some(not_checked(path, &error.to_string())))
    });
    Warning::condense(of_content.chain(names::check(files)))
}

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
    if POINTER_BYTES.contains(&size) && start.starts_with(POINTER_START) {
        let remedy = "run `git lfs pull` in the clone, and upload it again";
        let message = format!(
            "{} is a Git LFS pointer, and not the file itself; {remedy}",
            quoted(path)
        );
        return Ok(Some(Warning::new(WarningReason::LfsPointer, message)));
    }
    if let Some(flaw) = flaw_at_start(path, &start) {
        return Ok(Some(broken(path, flaw)));
    }
    match Format::of(path).needs(&mut file, size) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Ok(Some(broken(path, "is cut off")))
        }
        needs => Ok(needs?.unmet(files, path)),
    }
}

/// What a failed download leaves in place of weights.
fn flaw_at_start(path: &str, start: &[u8]) -> Option<&'static str> {
    let text = start.trim_ascii_start().to_ascii_lowercase();
    let is_text = text
        .iter()
        .all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    let has_header = matches!(
        Format::of(path),
        Format::Gguf | Format::Onnx | Format::Safetensors
    );
    Some(match &text[..] {
        _ if !is_weights(path) => return None,
        _ if start.is_empty() => "is empty",
        _ if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") => "is a web page",
        [b'<' | b'{', ..] if has_header && is_text => "is text, such as a server's error",
        _ if has_header && start.iter().all(|byte| *byte == 0) => "starts with zeros",
        _ => return None,
    })
}

fn broken(path: &str, flaw: &str) -> Warning {
    Warning::new(
        WarningReason::BrokenFile,
        format!("{} {flaw}; replace it at the origin", quoted(path)),
    )
}

fn missing(what: String) -> Warning {
    let remedy = "select all of it, or add what the origin lacks";
    Warning::new(
        WarningReason::MissingFiles,
        format!("{what}, so it may not load; {remedy}"),
    )
}

/// `name` as seen from `folder`, which is empty or ends in a slash. A name that leaves the model stays as it is.
fn beside(folder: &str, name: &str) -> String {
    let mut parts: Vec<_> = folder.split_terminator('/').collect();
    for part in name.split('/') {
        match part {
            "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    parts.join("/")
}

fn starting_with<'a>(files: &'a Sizes<'a>, start: &'a str) -> impl Iterator<Item = &'a str> {
    files
        .range(start..)
        .map(|(path, _)| *path)
        .take_while(move |path| path.starts_with(start))
}

impl Needs {
    fn unmet(&self, files: &Sizes, path: &str) -> Option<Warning> {
        let folder = split_folder(path).0;
        let needed: Vec<_> = self
            .files
            .iter()
            .map(|(name, least)| (beside(folder, name), *least))
            .collect();
        let absent_files = needed
            .iter()
            .map(|(name, _)| name.clone())
            .filter(|name| !files.contains_key(&**name));
        let folders = self.folders.iter().map(|name| beside(folder, name) + "/");
        let absent_folders = folders.filter(|name| starting_with(files, name).next().is_none());
        let model_folders = self
            .model_folders
            .iter()
            .map(|name| beside(folder, name) + "/");
        let lacks_weights = |name: &String| {
            files.contains_key(&*format!("{name}config.json"))
                && !starting_with(files, name).any(is_weights)
        };
        let absent_weights = model_folders
            .filter(lacks_weights)
            .map(|name| format!("the weights in {name}"));
        let absent: Vec<_> = absent_files
            .chain(absent_folders)
            .chain(absent_weights)
            .collect();
        if !absent.is_empty() {
            let is_unused = absent.len() == needed.len() && is_superseded_index(files, path);
            let what = format!(
                "the model lacks {}, which {} refers to",
                some_quoted(&absent),
                quoted(path)
            );
            return (!is_unused).then(|| missing(what));
        }
        if self.shards > 1 && shard_set(path).is_none() {
            let what = format!(
                "{} is one of {} shards, and is not named as one",
                quoted(path),
                self.shards
            );
            return Some(missing(what));
        }
        let mut sizes = needed
            .iter()
            .map(|(name, least)| (name.as_str(), *least))
            .chain([(path, self.own_bytes)]);
        let (short, least) = sizes.find(|(name, least)| files[name] < *least)?;
        Some(broken(
            short,
            &format!(
                "is cut off: it has {} bytes, and needs at least {least}",
                files[short]
            ),
        ))
    }
}

/// A loader takes the format that is there, so an index that `--exclude '*.bin'` leaves behind does no harm. That of
/// safetensors does, since it is preferred.
fn is_superseded_index(files: &Sizes, path: &str) -> bool {
    let (folder, name) = split_folder(path);
    let Some((weights, _)) = name
        .split_once(".index.")
        .filter(|_| !name.contains(".safetensors."))
    else {
        return false;
    };
    let own_ending = &weights[weights.rfind('.').unwrap_or(0)..];
    let is_alternative = |other: &str| {
        let (place, name) = split_folder(other);
        place == folder
            && is_weights(name)
            && (name.ends_with(".safetensors") || name.contains("model"))
            && !name.ends_with(own_ending)
    };
    starting_with(files, folder).any(is_alternative)
}
