//! Turns KServe's local-model manifests into ours.

mod kserve;
mod uri;

use std::io::Read;

use modelcache_manifest::{Error, Result, decoded_text};
use serde_json::{Value, json};

use crate::{
    args::{Convert, Output},
    console,
};

const MAX_INPUT_BYTES: u64 = 16 << 20;

pub fn run(args: Convert, output: Output) -> Result<()> {
    let mut objects = Vec::new();
    let mut notes = Vec::new();
    for file in &args.files {
        for given in read(file)
            .map_err(|error| error.about(if file == "-" { "standard input" } else { file }))?
        {
            let converted = kserve::convert(&given);
            objects.extend(converted.object);
            notes.extend(converted.notes);
        }
    }
    output.report(
        &json!({ "apiVersion": "v1", "kind": "List", "items": objects, "notes": notes }),
        || {
            for object in &objects {
                console::print(format!(
                    "---\n{}",
                    serde_saphyr::to_string(object)
                        .expect("plain data")
                        .trim_end()
                ));
            }
        },
    );
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    if objects.is_empty() {
        return Err(Error::invalid(
            "nothing was converted; give LocalModelNodeGroup, LocalModelCache or LocalModelNamespaceCache manifests",
        ));
    }
    Ok(())
}

/// YAML or JSON, with any number of documents, which may be lists as `kubectl get` prints them.
fn read(file: &str) -> Result<Vec<Value>> {
    let source: std::io::Result<Box<dyn Read>> = if file == "-" {
        Ok(Box::new(std::io::stdin()))
    } else {
        std::fs::File::open(file).map(|it| Box::new(it) as _)
    };
    let mut content = Vec::new();
    source
        .and_then(|it| it.take(MAX_INPUT_BYTES + 1).read_to_end(&mut content))
        .map_err(|error| Error::invalid(format!("it cannot be read: {error}; check the path")))?;
    if content.len() as u64 > MAX_INPUT_BYTES {
        return Err(Error::invalid(
            "it is larger than 16 MiB, which is the limit; split it",
        ));
    }
    let text = decoded_text(&content)?;
    let documents: Vec<Value> = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect::<Result<_, _>>()
        .or_else(|_| serde_saphyr::from_multiple_with_options(&text, roomy()))
        .map_err(|error| {
            // The lines that it goes on to quote may be a Secret's.
            Error::invalid(format!(
                "it is neither YAML nor JSON: {}; fix that line",
                error
                    .to_string()
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .trim_start_matches("error: ")
            ))
        })?;
    let items = |document: Value| {
        document["items"]
            .as_array()
            .or(document.as_array())
            .cloned()
            .unwrap_or_else(|| vec![document])
    };
    Ok(documents
        .into_iter()
        .flat_map(items)
        .filter(|item| !item.is_null())
        .collect())
}

/// The parser's own limits on counts lie far below our limit on size. Those on depth and aliases stay.
fn roomy() -> serde_saphyr::Options {
    let most = MAX_INPUT_BYTES as usize;
    serde_saphyr::options! { budget: serde_saphyr::budget! { max_events: most, max_nodes: most / 4, max_documents: most } }
}
