//! The JSON files that name a model's other files.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{Needs, malformed};
use crate::decoded_text;

pub const MAX_BYTES: u64 = 64 << 20;

pub fn read(file: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_BYTES {
        Err(malformed("it is larger than 64 MiB"))
    } else {
        Ok(content)
    }
}

fn parse<T: DeserializeOwned>(content: &[u8]) -> io::Result<T> {
    let text = decoded_text(content).map_err(|error| malformed(&error.message))?;
    serde_json::from_str(&text).map_err(|error| malformed(&error.to_string()))
}

pub fn shards_of_index(content: &[u8]) -> io::Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    Ok(parse::<Index>(content)?.weight_map.into_values().collect())
}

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

/// A component is a pair of a library and a class, under the name of its folder. An absent one has nulls.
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

pub fn modules(content: &[u8]) -> io::Result<Needs> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
        r#type: String,
    }
    // Other tools have files of this name.
    let modules: Vec<Module> = parse(content).unwrap_or_default();
    // Normalize has no settings, so its folder is empty, and git keeps none of those.
    let has_files = |module: &Module| {
        !["", "."].contains(&&*module.path) && !module.r#type.ends_with(".Normalize")
    };
    let model_folders = modules
        .iter()
        .filter(|it| it.r#type.ends_with(".Dense"))
        .map(|it| it.path.clone())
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
