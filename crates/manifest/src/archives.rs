//! The files of a pin that are unpacked instead of being published as they are.
//!
//! These types are stored, so fields may only be added.

use serde::{Deserialize, Serialize};

use crate::{Digest, RelPath, Selection};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archives {
    /// The archives in the order of unpacking, so the lowest layer comes first.
    pub layers: Vec<Archive>,
    /// The filters. They apply during unpacking, because an archive's entries are not known before.
    pub selection: Selection,
    /// The patterns that match nothing outside the archives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmatched: Vec<String>,
    /// One of the weight files outside the archives that `exclude` has dropped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excluded_weights: Option<String>,
    /// Whether unpacking applies the checks that release 0.1.0 lacks. It is false in that release's
    /// pins, where a layer may overwrite another, because their revisions must still unpack.
    #[serde(default)]
    pub is_strict: bool,
    /// Whether release 0.1.0 would unpack the same layers into different files. If so, the revision
    /// gets a different name.
    #[serde(default)]
    pub is_revised: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archive {
    /// The path of the archive in the pin.
    pub path: RelPath,
    /// The only folder of a container image that belongs to the model. It is `None` for any other
    /// archive.
    pub root: Option<RelPath>,
    /// The folder of the model that the entries are unpacked into.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<RelPath>,
    /// The path of the decompressed file, if this is a single compressed file and not an archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<RelPath>,
}

impl Archive {
    pub fn new(path: RelPath) -> Self {
        Self {
            path,
            root: None,
            folder: None,
            file: None,
        }
    }
}

impl Archives {
    /// Describes a source that is a single tar or zip file.
    pub fn of_one(path: RelPath, selection: &Selection) -> Self {
        Self {
            layers: vec![Archive::new(path)],
            selection: selection.clone(),
            unmatched: [selection.include(), selection.exclude()].concat(),
            excluded_weights: None,
            is_strict: true,
            is_revised: true,
        }
    }

    /// Returns the fields that the archives add to a pin's id. They are part of the stored format.
    pub(crate) fn id_fields(&self) -> Vec<String> {
        let lists = [self.selection.include(), self.selection.exclude()];
        let mut fields: Vec<_> = lists
            .iter()
            .map(|patterns| Digest::of_fields(patterns).to_string())
            .collect();
        if self.is_revised {
            let paths = self
                .layers
                .iter()
                .flat_map(|layer| [&layer.root, &layer.folder, &layer.file])
                .map(|path| path.as_ref().map_or("", RelPath::as_str));
            fields.push(Digest::of_fields(paths).to_string());
        }
        fields
    }
}

/// Whether KServe would unpack a file of this name.
pub fn is_archive_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let endings = [
        ".tar", ".tar.gz", ".tgz", ".taz", ".tz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".zip",
    ];
    endings.iter().any(|ending| name.ends_with(ending))
}
