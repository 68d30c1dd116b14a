//! Checks that a selection of files makes sense as model weights: no shard is dropped, and no
//! second format is fetched needlessly.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Error, Filter, Pin, Reason, Result, Selection, Warning, WarningReason, error::quoted, human,
    loading, path::split_folder,
};

const INDEX_SUFFIX: &str = ".safetensors.index.json";
pub const MAX_INDEXES_CHECKED: usize = 256;

/// Every path that the origin lists, and whether it is selected.
pub type Listed = BTreeMap<String, bool>;

/// `set` names what the shard belongs to. `alternative` is the second remedy in the message.
fn dropped_shard_error(shard: &str, set: &str, alternative: &str) -> Error {
    let message = format!(
        "the selection drops {}, a shard of {}, so the model would not load; \
         select every shard, or {alternative}",
        quoted(shard),
        quoted(set)
    );
    Error::new(Reason::IncompleteShards, message)
}

/// Refuses a selection that takes only part of a numbered set of GGUF or safetensors files.
///
/// An incomplete set of another format only gets a warning, from [`loading`].
pub fn check_numbered_shards(listed: &Listed) -> Result<()> {
    let mut sets: BTreeMap<loading::ShardSet, Vec<(&String, bool)>> = BTreeMap::new();
    for (path, selected) in listed {
        let is_checked_format = path.ends_with(".gguf") || path.ends_with(".safetensors");
        if is_checked_format && let Some(set) = loading::shard_set(path) {
            sets.entry(set).or_default().push((path, *selected));
        }
    }

    for (set, shards) in &sets {
        let is_any_selected = shards.iter().any(|(_, selected)| *selected);
        let first_dropped = shards.iter().find(|(_, selected)| !selected);
        if is_any_selected && let Some((dropped, _)) = first_dropped {
            return Err(dropped_shard_error(dropped, &set.pattern, "none"));
        }
    }
    Ok(())
}

/// Returns the warnings about the filters. `filter` must have listed every path of the model.
pub fn filter_warnings(listed: &Listed, filter: &Filter) -> Vec<Warning> {
    Selection::warning_about(&filter.unmatched())
        .into_iter()
        .chain(all_excluded(listed, filter.excluded_weights()))
        .collect()
}

/// Warns if `exclude` drops all of a model's weights but keeps its configuration. `dropped` is one
/// of the weight files that it drops.
pub fn all_excluded(listed: &Listed, dropped: Option<&str>) -> Option<Warning> {
    let dropped = dropped?;
    let selected = || {
        listed
            .iter()
            .filter(|(_, selected)| **selected)
            .map(|(path, _)| path)
    };
    let has_weights = selected().any(|path| loading::is_weights(path));
    let has_config = selected().any(|path| split_folder(path).1 == "config.json");
    if has_weights || !has_config {
        return None;
    }

    let message = format!(
        "exclude drops all weights, such as {}; keep those of one format",
        quoted(dropped)
    );
    Some(Warning::new(WarningReason::MissingFiles, message))
}

/// Returns the safetensors indexes whose shards the selection may have dropped. Only an index's
/// content can tell for sure, so the caller passes that to [`check_index`].
///
/// It returns the first [`MAX_INDEXES_CHECKED`]. A missing shard of any other gets a warning once
/// the model is fetched.
pub fn indexes_to_check(listed: &Listed) -> Vec<&str> {
    let shards = |is_selected: bool| -> Vec<&str> {
        listed
            .iter()
            .filter(|(path, selected)| **selected == is_selected && path.ends_with(".safetensors"))
            .map(|(path, _)| path.as_str())
            .collect()
    };
    let (selected_shards, dropped_shards) = (shards(true), shards(false));
    let may_lack_shards = |index: &str, is_selected: bool| {
        let (folder, _) = split_folder(index);
        has_path_in(&dropped_shards, folder)
            && (is_selected || has_path_in(&selected_shards, folder))
    };

    listed
        .iter()
        .filter(|(path, selected)| {
            path.ends_with(INDEX_SUFFIX) && may_lack_shards(path, **selected)
        })
        .map(|(path, _)| path.as_str())
        .take(MAX_INDEXES_CHECKED)
        .collect()
}

fn has_path_in(sorted: &[&str], folder: &str) -> bool {
    let first = sorted.partition_point(|path| *path < folder);
    sorted
        .get(first)
        .is_some_and(|path| path.starts_with(folder))
}

/// Refuses a selection that takes an index or some of its shards, but not all of its shards.
pub fn check_index(listed: &Listed, index: &str, content: &[u8]) -> Result<()> {
    // An index that does not parse is accepted here. It gets a warning once it is fetched.
    let Ok(shards) = loading::shards_of_index(content) else {
        return Ok(());
    };
    let (folder, _) = split_folder(index);
    let shards: BTreeSet<_> = shards
        .iter()
        .map(|shard| format!("{folder}{shard}"))
        .collect();

    let is_in_use = listed.get(index) == Some(&true)
        || shards.iter().any(|shard| listed.get(shard) == Some(&true));
    let first_dropped = shards
        .iter()
        .find(|shard| listed.get(*shard) == Some(&false));
    if is_in_use && let Some(dropped) = first_dropped {
        return Err(dropped_shard_error(
            dropped,
            index,
            "exclude the index and all its shards",
        ));
    }
    Ok(())
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WeightFormat {
    name: &'static str,
    /// A pattern that excludes the files of this format.
    pattern: &'static str,
}

fn weight_format(path: &str) -> Option<WeightFormat> {
    let (_, file_name) = split_folder(path);
    let (_, extension) = file_name.rsplit_once('.')?;
    let (name, pattern) = match extension {
        "safetensors" if file_name.starts_with("consolidated") => {
            ("consolidated safetensors", "*consolidated*")
        }
        "safetensors" => ("safetensors", "*.safetensors*"),
        "bin" if file_name.contains("pytorch_model") => ("PyTorch", "*pytorch_model*.bin*"),
        "bin" if file_name.starts_with("openvino") => ("OpenVINO", "*openvino*"),
        "pth" => ("PyTorch checkpoint", "*.pth"),
        "h5" => ("TensorFlow", "*.h5"),
        "msgpack" => ("Flax", "*.msgpack"),
        "onnx" | "onnx_data" => ("ONNX", "*.onnx*"),
        "gguf" => ("GGUF", "*.gguf"),
        "ot" => ("Rust", "*.ot"),
        _ => return None,
    };
    Some(WeightFormat { name, pattern })
}

/// Advises `unpack` if the pin's only file is an archive. KServe would unpack it, even where the
/// source is a folder that holds nothing else.
pub fn lone_archive(pin: &Pin) -> Option<Warning> {
    let [file] = pin.files() else { return None };
    if !crate::is_archive_name(file.path.as_str()) {
        return None;
    }

    let message = format!(
        "{} is delivered as it is; set unpack to get the files in it",
        quoted(file.path.as_str())
    );
    Some(Warning::new(WarningReason::Advice, message))
}

/// Warns if the weights come in several formats, because an inference server loads only one.
pub fn duplicate_formats(pin: &Pin) -> Option<Warning> {
    let mut bytes_by_format: BTreeMap<WeightFormat, u64> = BTreeMap::new();
    for file in pin.files() {
        if let Some(format) = weight_format(file.path.as_str()) {
            *bytes_by_format.entry(format).or_default() += file.size.unwrap_or(0);
        }
    }

    // A format that is far smaller than the largest is ignored, because it holds something other
    // than the weights, such as a saved random state.
    let largest = *bytes_by_format.values().max()?;
    let mut formats: Vec<_> = bytes_by_format
        .into_iter()
        .filter(|(_, bytes)| *bytes >= largest / 50)
        .collect();
    if formats.len() < 2 {
        return None;
    }

    // The advice is to keep the first format, so safetensors is sorted to the front.
    formats.sort_by_key(|(format, _)| format.name != "safetensors");
    let redundant = &formats[1..];

    let descriptions: Vec<_> = formats
        .iter()
        .map(|(format, bytes)| format!("{} ({})", format.name, human(*bytes)))
        .collect();
    let flags: Vec<_> = redundant
        .iter()
        .map(|(format, _)| format!("--exclude '{}'", format.pattern))
        .collect();
    let redundant_bytes: u64 = redundant.iter().map(|(_, bytes)| bytes).sum();
    let message = format!(
        "the weights come in {} formats: {}; {} would save {}",
        formats.len(),
        descriptions.join(", "),
        flags.join(" "),
        human(redundant_bytes)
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
        let is_read = |selected: [bool; 3]| {
            let files = listed(&[
                (index, selected[0]),
                ("a/x.safetensors", selected[1]),
                ("a/y.safetensors", selected[2]),
                ("b/z.safetensors", false),
            ]);
            !indexes_to_check(&files).is_empty()
        };
        assert!(!is_read([true, true, true]));
        assert!(!is_read([false, false, false]));
        assert!(is_read([true, false, false]));
        assert!(is_read([false, true, false]));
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
