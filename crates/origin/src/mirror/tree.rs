//! A listing of a repository, in the Hub's own form.

use std::{collections::BTreeSet, ops::Range};

use modelcache_manifest::{PinnedFile, Result, SealedFile};
use serde::{Deserialize, Serialize};

use crate::hub::listing::pinned_file;

/// What an entry takes in memory, apart from its path.
const ENTRY_BYTES: usize = 256;
/// The length of a git object's id.
const OID_DIGITS: usize = 40;

/// A file or a folder. It has no Xet hash, since a client that saw one would bypass the mirror.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    r#type: String,
    #[serde(default)]
    oid: String,
    #[serde(default)]
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lfs: Option<Lfs>,
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lfs {
    oid: String,
    size: u64,
    #[serde(default)]
    pointer_size: u64,
}

/// The entries are sorted by path, and every folder above an entry has an entry too.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree(Vec<Entry>);

impl Entry {
    fn folder(path: &str) -> Self {
        Self {
            r#type: "directory".into(),
            oid: "0".repeat(OID_DIGITS),
            size: 0,
            lfs: None,
            path: path.into(),
        }
    }

    pub fn is_file(&self) -> bool {
        self.r#type == "file"
    }

    /// The digest that clients name the file's content by.
    pub fn etag(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |lfs| &lfs.oid)
    }

    pub fn pinned(&self) -> Result<PinnedFile> {
        let size = self.lfs.as_ref().map_or(self.size, |lfs| lfs.size);
        pinned_file(&self.path, self.etag(), self.lfs.is_some(), Some(size))
    }

    pub(super) fn bytes(&self) -> usize {
        ENTRY_BYTES + self.path.len() + self.etag().len() + self.oid.len() + self.r#type.len()
    }
}

/// A stored file is listed as one in LFS, since only its SHA-256 is known.
impl From<&SealedFile> for Entry {
    fn from(file: &SealedFile) -> Self {
        Self {
            r#type: "file".into(),
            oid: file.sha256.prefix(OID_DIGITS),
            size: file.size,
            lfs: Some(Lfs {
                oid: file.sha256.to_string(),
                size: file.size,
                pointer_size: 0,
            }),
            path: file.path.to_string(),
        }
    }
}

impl Tree {
    /// Adds the folders that are not listed, as some mirrors leave them out. Returns `None` if the
    /// entries then take more than `max_bytes`.
    pub fn new(mut entries: Vec<Entry>, max_bytes: usize) -> Option<Self> {
        let mut bytes: usize = entries.iter().map(Entry::bytes).sum();
        let mut paths: BTreeSet<_> = entries.iter().map(|entry| entry.path.as_str()).collect();
        let mut folders = Vec::new();
        for entry in &entries {
            for (end, _) in entry.path.rmatch_indices('/') {
                if !paths.insert(&entry.path[..end]) {
                    break;
                }
                let folder = Entry::folder(&entry.path[..end]);
                bytes += folder.bytes();
                if bytes > max_bytes {
                    return None;
                }
                folders.push(folder);
            }
        }

        entries.extend(folders);
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Some(Self(entries))
    }

    pub fn entries(&self) -> &[Entry] {
        &self.0
    }

    pub fn find(&self, path: &str) -> Option<&Entry> {
        let found = self.0.binary_search_by(|entry| (*entry.path).cmp(path));
        found.ok().map(|index| &self.0[index])
    }

    /// The indexes of a folder's entries, or `None` if there is no such folder.
    pub fn list(&self, folder: &str, recursive: bool) -> Option<Vec<usize>> {
        let prefix = match folder {
            "" => String::new(),
            _ if self.find(folder)?.is_file() => return None,
            _ => format!("{folder}/"),
        };
        let is_listed =
            |index: &usize| recursive || !self.0[*index].path[prefix.len()..].contains('/');
        Some(self.starting_with(&prefix).filter(is_listed).collect())
    }

    fn starting_with(&self, prefix: &str) -> Range<usize> {
        let start = self.0.partition_point(|entry| *entry.path < *prefix);
        let count = self.0[start..].partition_point(|entry| entry.path.starts_with(prefix));
        start..start + count
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(Entry::bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn file(path: &str) -> Entry {
        let entry = json!({ "type": "file", "oid": "a", "size": 1, "path": path, "xetHash": "x" });
        serde_json::from_value(entry).unwrap()
    }

    #[test]
    fn a_folder_lists_its_own_entries_even_if_the_hub_left_out_the_folders() {
        let files = ["a/b/c", "a.txt", "a/d", "ab/e"].map(file);
        let tree = Tree::new(files.into(), usize::MAX).unwrap();
        let list = |folder, recursive| {
            let indexes = tree.list(folder, recursive)?;
            let paths = indexes.iter().map(|index| &*tree.entries()[*index].path);
            Some(Vec::from_iter(paths).join(" "))
        };
        assert_eq!(list("", false).unwrap(), "a a.txt ab");
        assert_eq!(list("a", false).unwrap(), "a/b a/d");
        assert_eq!(list("a", true).unwrap(), "a/b a/b/c a/d");
        assert_eq!(list("a.txt", true), None);
        assert_eq!(list("missing", true), None);
        assert!(!json!(tree).to_string().contains("xet"));
    }

    #[test]
    fn deep_paths_cannot_multiply_the_memory() {
        let deep = file(&"a/".repeat(100_000));
        assert_eq!(Tree::new(vec![deep], 1 << 20), None);
    }
}
