//! The files of a pin that are unpacked, and not published as they are. They are stored, so fields may only be added.

use serde::{Deserialize, Serialize};

use crate::{Digest, RelPath, Selection};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archives {
    /// The lowest first.
    pub layers: Vec<Archive>,
    /// What is in them is not known before, so the filters apply as they are unpacked.
    pub selection: Selection,
    /// The patterns that match nothing outside the archives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmatched: Vec<String>,
    /// One of the weight files outside the archives that `exclude` has dropped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excluded_weights: Option<String>,
    /// False in the pins of release 0.1.0, where a layer may overwrite another. Their revisions must still unpack.
    #[serde(default)]
    pub is_strict: bool,
    /// Release 0.1.0 would make other files of the same layers, so the revision needs another name.
    #[serde(default)]
    pub is_revised: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archive {
    /// The pinned file.
    pub path: RelPath,
    /// Set for a container image, of which only this folder is the model.
    pub root: Option<RelPath>,
    /// The model's folder that the entries' names start from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<RelPath>,
    /// Set if it is no archive, but this one file in compressed form.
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
    /// For a source that is one tar or zip.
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

    /// What they add to the name of a revision. Part of the stored format.
    pub(crate) fn id_fields(&self) -> Vec<String> {
        let lists = [self.selection.include(), self.selection.exclude()];
        let mut fields: Vec<_> = lists
            .iter()
            .map(|patterns| Digest::of_fields(patterns).to_string())
            .collect();
        if self.is_revised {
            let places = self
                .layers
                .iter()
                .flat_map(|layer| [&layer.root, &layer.folder, &layer.file]);
            let places = places.map(|place| place.as_ref().map_or("", RelPath::as_str));
            fields.push(Digest::of_fields(places).to_string());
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
