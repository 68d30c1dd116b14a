//! Parses the JSON files that name a model's other files.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{
    needs::{NeededFiles, Needs, malformed},
    object_values::{Collector, ObjectValues},
};
use crate::{decoded_text, human};

pub const MAX_INDEX_BYTES: u64 = 64 << 20;
/// The limit for a list of components.
pub const MAX_LIST_BYTES: u64 = 1 << 20;

/// Reads a file to its end, and refuses one that is larger than `limit`.
pub fn read(file: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    file.take(limit + 1).read_to_end(&mut content)?;
    if content.len() as u64 > limit {
        return Err(malformed(&format!("it is larger than {}", human(limit))));
    }
    Ok(content)
}

fn parse<T: DeserializeOwned>(content: &[u8]) -> io::Result<T> {
    let text = decoded_text(content).map_err(|error| malformed(&error.message))?;
    serde_json::from_str(&text).map_err(|error| malformed(&error.to_string()))
}

impl Collector for NeededFiles {
    type Value = String;

    fn collect(&mut self, shard: String) -> io::Result<()> {
        self.add(shard, 0)
    }
}

/// Returns the names of the shards that an index refers to.
pub fn shards_of_index(content: &[u8]) -> io::Result<Vec<String>> {
    Ok(shard_index(content)?.files.min_sizes.into_keys().collect())
}

/// Returns the needs of a shard index: all of its shards, of any size.
pub fn shard_index(content: &[u8]) -> io::Result<Needs> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: ObjectValues<NeededFiles>,
    }

    let index: Index = parse(content)?;
    Ok(Needs {
        files: index.weight_map.0,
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
