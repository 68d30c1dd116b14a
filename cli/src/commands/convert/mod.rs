//! Runs `convert`, which converts KServe's local-model manifests to modelcache's resources.

mod kserve;
mod uri;

use std::{
    fs::File,
    io::{self, Read},
};

use modelcache_manifest::{Error, Result, decoded_text};
use serde_json::{Value, json};

use crate::{
    args::{ConvertArgs, Output},
    console,
};

const MAX_INPUT_BYTES: u64 = 16 << 20;

pub fn run(args: ConvertArgs, output: Output) -> Result<()> {
    let mut objects = Vec::new();
    let mut notes = Vec::new();
    for file in &args.files {
        let label = if file == "-" { "standard input" } else { file };
        let manifests = read_manifests(file).map_err(|error| error.about(label))?;
        for manifest in &manifests {
            let converted = kserve::convert(manifest);
            objects.extend(converted.object);
            notes.extend(converted.notes);
        }
    }

    let report = json!({ "apiVersion": "v1", "kind": "List", "items": objects, "notes": notes });
    output.report(&report, || print_yaml(&objects));
    for note in &notes {
        tracing::warn!("{note}");
    }

    if objects.is_empty() {
        return Err(Error::invalid(
            "nothing was converted; give LocalModelNodeGroup, LocalModelCache or \
             LocalModelNamespaceCache manifests",
        ));
    }
    Ok(())
}

fn print_yaml(objects: &[Value]) {
    for object in objects {
        let yaml = serde_saphyr::to_string(object).expect("plain data");
        console::print(format!("---\n{}", yaml.trim_end()));
    }
}

/// Reads a YAML or JSON file with any number of documents. A document is one manifest, an array of
/// them, or a list as `kubectl get` prints it.
fn read_manifests(file: &str) -> Result<Vec<Value>> {
    let content = read_limited(file)
        .map_err(|error| Error::invalid(format!("it cannot be read: {error}; check the path")))?;
    if content.len() as u64 > MAX_INPUT_BYTES {
        return Err(Error::invalid(
            "it is larger than 16 MiB, which is the limit; split it",
        ));
    }
    let text = decoded_text(&content)?;

    let mut manifests: Vec<Value> = Vec::new();
    for document in parse_documents(&text)? {
        if let Some(items) = document["items"].as_array() {
            manifests.extend_from_slice(items);
        } else if let Some(items) = document.as_array() {
            manifests.extend_from_slice(items);
        } else {
            manifests.push(document);
        }
    }
    manifests.retain(|manifest| !manifest.is_null());
    Ok(manifests)
}

/// Reads a file, or standard input for `-`. It stops one byte after the limit, so that the caller
/// can tell that the input is too large.
fn read_limited(file: &str) -> io::Result<Vec<u8>> {
    let reader: Box<dyn Read> = if file == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(file)?)
    };
    let mut content = Vec::new();
    reader.take(MAX_INPUT_BYTES + 1).read_to_end(&mut content)?;
    Ok(content)
}

/// Parses the text as a series of JSON values, or else as a series of YAML documents.
fn parse_documents(text: &str) -> Result<Vec<Value>> {
    let as_json: serde_json::Result<Vec<Value>> = serde_json::Deserializer::from_str(text)
        .into_iter::<Value>()
        .collect();
    if let Ok(documents) = as_json {
        return Ok(documents);
    }

    serde_saphyr::from_multiple_with_options(text, yaml_options()).map_err(|error| {
        // Only the error's first line is shown. The others quote the input, which may be a Secret.
        let message = error.to_string();
        let first_line = message.lines().next().unwrap_or_default();
        let cause = first_line.trim_start_matches("error: ");
        Error::invalid(format!(
            "it is neither YAML nor JSON: {cause}; fix that line"
        ))
    })
}

/// Raises the YAML parser's limits on counts, since an input far smaller than [`MAX_INPUT_BYTES`]
/// would exceed them. Its limits on depth and on aliases are unchanged.
fn yaml_options() -> serde_saphyr::Options {
    let max_bytes = MAX_INPUT_BYTES as usize;
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_events: max_bytes,
            max_nodes: max_bytes / 4,
            max_documents: max_bytes
        }
    }
}
