//! Whether a selection of files makes sense as model weights: no missing shard, no needless second format.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Error, Pin, Reason, Result, Selection, Warning, WarningReason, error::quoted, human, loading,
};

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// Every path that the origin lists, and whether it is selected.
pub type Listed = BTreeMap<String, bool>;

pub(crate) fn split_folder(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

fn dropped_shard(shard: &str, of: &str, or_else: &str) -> Error {
    let message = format!(
        "the selection drops {}, a shard of {}, so the model would not load; select every shard, or {or_else}",
        quoted(shard),
        quoted(of)
    );
    Error::new(Reason::IncompleteShards, message)
}

/// Refuses a selection that takes part of a numbered set of GGUF or safetensors files. Other formats get a warning.
pub fn check_numbered_shards(listed: &Listed) -> Result<()> {
    let mut sets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (path, selected) in listed
        .iter()
        .filter(|(path, _)| path.ends_with(".gguf") || path.ends_with(".safetensors"))
    {
        if let Some(set) = loading::shard_set(path) {
            sets.entry(set).or_default().push((path, *selected));
        }
    }
    for ((set, _), shards) in sets
        .iter()
        .filter(|(_, shards)| shards.iter().any(|(_, selected)| *selected))
    {
        if let Some((dropped, _)) = shards.iter().find(|(_, selected)| !selected) {
            return Err(dropped_shard(dropped, set, "none"));
        }
    }
    Ok(())
}

/// About the filters, for a listing that has all of a model's names.
pub fn filter_warnings(listed: &Listed, selection: &Selection) -> Vec<Warning> {
    let unmatched =
        Selection::warning_about(&selection.unmatched(listed.keys().map(String::as_str)));
    unmatched
        .into_iter()
        .chain(all_excluded(listed, selection))
        .collect()
}

/// A weight file that `exclude` drops.
pub fn some_excluded<'a>(listed: &'a Listed, selection: &Selection) -> Option<&'a String> {
    listed
        .keys()
        .find(|path| loading::is_weights(path) && selection.excludes(path))
}

/// Warns if `exclude` takes all weights from a model whose configuration stays.
pub fn all_excluded(listed: &Listed, selection: &Selection) -> Option<Warning> {
    let selected = || {
        listed
            .iter()
            .filter(|(_, selected)| **selected)
            .map(|(path, _)| path)
    };
    if selected().any(|path| loading::is_weights(path))
        || !selected().any(|path| split_folder(path).1 == "config.json")
    {
        return None;
    }
    let dropped = some_excluded(listed, selection)?;
    let message = format!(
        "exclude drops all weights, such as {}; keep those of one format",
        quoted(dropped)
    );
    Some(Warning::new(WarningReason::MissingFiles, message))
}

/// The safetensors indexes that the selection may have broken. Only their content can tell.
pub fn indexes_in_doubt(listed: &Listed) -> Vec<&str> {
    let in_doubt = |index: &str, index_selected: bool| {
        let folder = split_folder(index).0;
        let nearby = listed
            .range(folder.to_owned()..)
            .take_while(|(path, _)| path.starts_with(folder));
        let shards = nearby
            .filter(|(path, _)| path.ends_with(".safetensors"))
            .map(|(_, selected)| *selected);
        shards.clone().any(|selected| !selected)
            && (index_selected || shards.clone().any(|selected| selected))
    };
    let indexes = listed
        .iter()
        .filter(|(path, _)| path.ends_with(INDEX_SUFFIX));
    indexes
        .filter(|(path, selected)| in_doubt(path, **selected))
        .map(|(path, _)| path.as_str())
        .collect()
}

/// Refuses a selection that takes an index or some of its shards, but not all of its shards.
pub fn check_index(listed: &Listed, index: &str, content: &[u8]) -> Result<()> {
    // A file that is no index gets a warning once it is fetched.
    let Ok(shards) = loading::shards_of_index(content) else {
        return Ok(());
    };
    let folder = split_folder(index).0;
    let shards: BTreeSet<_> = shards
        .iter()
        .map(|shard| format!("{folder}{shard}"))
        .collect();
    let in_use = listed.get(index) == Some(&true)
        || shards.iter().any(|shard| listed.get(shard) == Some(&true));
    match shards
        .iter()
        .find(|shard| listed.get(*shard) == Some(&false))
    {
        Some(dropped) if in_use => Err(dropped_shard(
            dropped,
            index,
            "exclude the index and all its shards",
        )),
        _ => Ok(()),
    }
}

/// The format of a weight file, and a pattern that excludes it.
fn weight_format(path: &str) -> Option<(&'static str, &'static str)> {
    let name = split_folder(path).1;
    Some(match name.rsplit_once('.')?.1 {
        "safetensors" if name.starts_with("consolidated") => {
            ("consolidated safetensors", "*consolidated*")
        }
        "safetensors" => ("safetensors", "*.safetensors*"),
        "bin" if name.contains("pytorch_model") => ("PyTorch", "*pytorch_model*.bin*"),
        "bin" if name.starts_with("openvino") => ("OpenVINO", "*openvino*"),
        "pth" => ("PyTorch checkpoint", "*.pth"),
        "h5" => ("TensorFlow", "*.h5"),
        "msgpack" => ("Flax", "*.msgpack"),
        "onnx" | "onnx_data" => ("ONNX", "*.onnx*"),
        "gguf" => ("GGUF", "*.gguf"),
        "ot" => ("Rust", "*.ot"),
        _ => return None,
    })
}

/// KServe would unpack it, also where it is all that a folder holds.
pub fn lone_archive(pin: &Pin) -> Option<Warning> {
    let [file] = pin.files() else { return None };
    let message = format!(
        "{} is delivered as it is; set unpack to get the files in it",
        quoted(file.path.as_str())
    );
    crate::is_archive_name(file.path.as_str()).then(|| Warning::new(WarningReason::Advice, message))
}

/// Warns of weights in several formats, of which a server loads only one.
pub fn duplicate_formats(pin: &Pin) -> Option<Warning> {
    let mut formats: BTreeMap<_, u64> = BTreeMap::new();
    for file in pin.files() {
        if let Some(format) = weight_format(file.path.as_str()) {
            *formats.entry(format).or_default() += file.size.unwrap_or(0);
        }
    }
    // A format far smaller than the largest is an accessory, such as a saved random state.
    let largest = *formats.values().max()?;
    let mut formats: Vec<_> = formats
        .into_iter()
        .filter(|(_, bytes)| *bytes >= largest / 50)
        .collect();
    formats.sort_by_key(|((name, _), _)| *name != "safetensors");
    let spare = formats.get(1..).filter(|spare| !spare.is_empty())?;
    let named: Vec<_> = formats
        .iter()
        .map(|((name, _), bytes)| format!("{name} ({})", human(*bytes)))
        .collect();
    let patterns: Vec<_> = spare
        .iter()
        .map(|((_, pattern), _)| format!("--exclude '{pattern}'"))
        .collect();
    let message = format!(
        "the weights come in {} formats: {}; {} would save {}",
        formats.len(),
        named.join(", "),
        patterns.join(" "),
        human(spare.iter().map(|(_, bytes)| bytes).sum())
    );
    Some(Warning::new(WarningReason::Advice, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(paths: &[(&str, bool)]) -> Listed {
        paths
            .iter()
            .map(|(path, selected)| (path.to_string(), *selected))
            .collect()
    }

    #[test]
    fn one_quantisation_of_several_may_be_chosen() {
        let files = [
            ("q4-1-of-2.gguf", true),
            ("q4-2-of-2.gguf", true),
            ("q8-1-of-2.gguf", false),
        ];
        assert_eq!(check_numbered_shards(&listed(&files)), Ok(()));
    }

    #[test]
    fn an_index_is_read_only_when_a_shard_may_be_missing() {
        let index = "a/model.safetensors.index.json";
        let doubted = |selected: [bool; 3]| {
            let files = [
                (index, selected[0]),
                ("a/x.safetensors", selected[1]),
                ("a/y.safetensors", selected[2]),
            ];
            !indexes_in_doubt(&listed(
                &[&files[..], &[("b/z.safetensors", false)]].concat(),
            ))
            .is_empty()
        };
        assert!(!doubted([true, true, true]) && !doubted([false, false, false]));
        assert!(doubted([true, false, false]) && doubted([false, true, false]));
    }

    #[test]
    fn dropping_weights_that_the_index_does_not_name_is_fine() {
        let index = "model.safetensors.index.json";
        let files = listed(&[
            (index, true),
            ("x.safetensors", true),
            ("consolidated.safetensors", false),
        ]);
        assert_eq!(
            check_index(&files, index, br#"{"weight_map": {"w": "x.safetensors"}}"#),
            Ok(())
        );
        assert!(
            check_index(
                &files,
                index,
                br#"{"weight_map": {"w": "consolidated.safetensors"}}"#
            )
            .is_err()
        );
    }
}
