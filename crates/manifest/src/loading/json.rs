//! Parses the JSON files that name a model's other files.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::needs::{Needs, malformed};
use crate::decoded_text;

pub const MAX_BYTES: u64 = 64 << 20;

/// Reads a file to its end, and refuses one that is larger than [`MAX_BYTES`].
pub fn read(file: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_BYTES {
        return Err(malformed("it is larger than 64 MiB"));
    }
    Ok(content)
}

fn parse<T: DeserializeOwned>(content: &[u8]) -> io::Result<T> {
    let text = decoded_text(content).map_err(|error| malformed(&error.message))?;
    serde_json::from_str(&text).map_err(|error| malformed(&error.to_string()))
}

/// Returns the names of the shards that an index refers to.
pub fn shards_of_index(content: &[u8]) -> io::Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let index: Index = parse(content)?;
    Ok(index.weight_map.into_values().collect())
}

/// Returns the needs of a shard index: all of its shards, of any size.
pub fn shard_index(content: &[u8]) -> io::Result<Needs> {
    let files = shards_of_index(content)?
        .into_iter()
        .map(|shard| (shard, 0))
        .collect();
    Ok(Needs {
        files,
        ..Needs::default()
    })
}

/// Returns the needs of diffusers' `model_index.json`: a folder for each component.
///
/// A component is a pair of a library and a class, under the name of its folder. An absent
/// component has nulls in their place.
pub fn pipeline(content: &[u8]) -> io::Result<Needs> {
    let fields: BTreeMap<String, Box<RawValue>> = parse(content)?;
    let is_component = |(name, value): &(String, Box<RawValue>)| {
        !name.starts_with('_') && serde_json::from_str::<[String; 2]>(value.get()).is_ok()
    };
    let folders: Vec<_> = fields
        .into_iter()
        .filter(is_component)
        .map(|(name, _)| name)
        .collect();
    Ok(Needs {
        model_folders: folders.clone(),
        folders,
        ..Needs::default()
    })
}

/// Returns the needs of sentence-transformers' `modules.json`: a folder for each module.
pub fn modules(content: &[u8]) -> io::Result<Needs> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
        r#type: String,
    }

    // A file that does not parse needs nothing, because other tools use the same file name.
    let modules: Vec<Module> = parse(content).unwrap_or_default();

    // A Normalize module needs no folder. It has no settings, so its folder is empty, and git does
    // not keep empty folders.
    let has_files = |module: &Module| {
        !["", "."].contains(&&*module.path) && !module.r#type.ends_with(".Normalize")
    };
    let model_folders = modules
        .iter()
        .filter(|module| module.r#type.ends_with(".Dense"))
        .map(|module| module.path.clone())
        .collect();
    let folders = modules
        .into_iter()
        .filter(has_files)
        .map(|module| module.path)
        .collect();
    Ok(Needs {
        folders,
        model_folders,
        ..Needs::default()
    })
}
