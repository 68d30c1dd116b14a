//! Lists the files of a folder that is pushed.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use modelcache_manifest::{
    Error, Evidence, Filter, Pin, Reason, RelPath, Result, Selection, Warning,
    signature::{MAX_SIGNATURE_BYTES, SIGNATURE_FILE, Unusable},
    weights::{self, Listed},
};

use super::file::{LocalFile, changed, shown, unreadable};

/// It counts unselected entries too, and each that a link leads to again.
const MAX_ENTRIES: usize = 1_000_000;
/// The bookkeeping of git, of `hf download` and of a file system. It is no part of a model.
const LEFT_OUT: [&str; 3] = [".git", ".cache/huggingface", "lost+found"];

pub struct Folder {
    path: PathBuf,
    selection: Selection,
    pub files: BTreeMap<RelPath, LocalFile>,
    /// The folder's signature, even if the filters leave that file out.
    pub evidence: Evidence,
    pub warnings: Vec<Warning>,
    /// Those of [`LEFT_OUT`] that the folder has.
    pub left_out: Vec<String>,
}

struct Walk<'a> {
    root: PathBuf,
    filter: Filter<'a>,
    entries: usize,
    /// The folders that are being listed, without links, outermost first.
    ancestors: Vec<PathBuf>,
    listed: Listed,
    files: BTreeMap<RelPath, LocalFile>,
    left_out: Vec<String>,
}

fn unsafe_link(path: &Path, what: &str) -> Error {
    let message = format!(
        "the link {} {what}; exclude it, or replace it with a copy, as `cp -rL` does",
        shown(path)
    );
    Error::new(Reason::UnsafePath, message)
}

impl Folder {
    /// A path that names a file gives a model of that one file.
    pub fn list(path: &Path, selection: &Selection) -> Result<Self> {
        let root = path
            .canonicalize()
            .map_err(|error| unreadable(path, error))?;
        let mut walk = Walk {
            root: root.clone(),
            filter: Filter::new(selection),
            entries: 0,
            ancestors: Vec::new(),
            listed: Listed::new(),
            files: BTreeMap::new(),
            left_out: Vec::new(),
        };
        if root.is_dir() {
            walk.folder(root, "")?;
        } else {
            walk.entry(&root, name_of(path)?)?;
        }

        if walk.files.is_empty() {
            let message = format!(
                "{} has no file to send, with {selection}; check the path and the filters",
                shown(path)
            );
            return Err(Error::new(Reason::NoFilesSelected, message));
        }
        weights::check_numbered_shards(&walk.listed)?;

        Ok(Self {
            path: path.into(),
            selection: selection.clone(),
            evidence: walk.signatures(path)?,
            warnings: weights::filter_warnings(&walk.listed, &walk.filter),
            files: walk.files,
            left_out: walk.left_out,
        })
    }

    /// Fails if a file has come, gone or changed since the folder was listed.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = Self::list(&self.path, &self.selection)?.files;
        let mut paths = self.files.keys().chain(now.keys());
        match paths.find(|path| self.files.get(path) != now.get(path)) {
            Some(path) => Err(changed(&self.path.join(path))),
            None => Ok(()),
        }
    }
}

fn name_of(path: &Path) -> Result<&str> {
    path.file_name()
        .and_then(|name| name.to_str())
        .ok_or_else(|| {
            Error::new(
                Reason::UnsafePath,
                format!("the name of {} is not UTF-8; rename it", shown(path)),
            )
        })
}

impl Walk<'_> {
    /// `given` is the path as the user wrote it. A single file's signature lies beside that.
    fn signatures(&self, given: &Path) -> Result<Evidence> {
        let paths = if self.root.is_dir() {
            Vec::from_iter(self.resolve(&self.root.join(SIGNATURE_FILE)))
        } else {
            vec![
                given.with_file_name(SIGNATURE_FILE),
                given.with_added_extension("sig"),
            ]
        };
        let mut evidence = Evidence::default();
        let found = paths.iter().filter_map(|path| path.canonicalize().ok());
        for file in found.filter_map(|path| LocalFile::at(&path).ok()) {
            if file.size() > MAX_SIGNATURE_BYTES as u64 {
                evidence.unusable = Some(Unusable::TooLarge);
            } else {
                evidence.add_file(&file.read_all()?);
            }
        }
        Ok(evidence)
    }

    /// `prefix` is the folder's path in the model. It is empty or ends in a slash.
    fn folder(&mut self, folder: PathBuf, prefix: &str) -> Result<()> {
        let mut paths = Vec::new();
        for entry in folder
            .read_dir()
            .map_err(|error| unreadable(&folder, error))?
        {
            paths.push(entry.map_err(|error| unreadable(&folder, error))?.path());
            self.count_entry()?;
        }
        paths.sort();

        self.ancestors.push(folder);
        for path in paths {
            self.entry(&path, &format!("{prefix}{}", name_of(&path)?))?;
        }
        self.ancestors.pop();
        Ok(())
    }

    fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        if self.entries <= MAX_ENTRIES {
            return Ok(());
        }

        let message = "the folder has more than 1,000,000 entries, which is the limit; name a \
                       smaller one, or exclude some of its folders";
        Err(Error::new(Reason::TooManyFiles, message))
    }

    fn entry(&mut self, path: &Path, name: &str) -> Result<()> {
        if LEFT_OUT.contains(&name) {
            self.left_out.push(name.into());
            return Ok(());
        }
        if path.is_dir() {
            return self.inner_folder(path, name);
        }

        let is_selected = self.filter.list(name)?;
        self.listed.insert(name.into(), is_selected);
        if is_selected {
            self.files
                .insert(name.parse()?, LocalFile::at(&self.resolve(path)?)?);
        }
        Pin::check_count(self.files.len())
    }

    fn inner_folder(&mut self, path: &Path, name: &str) -> Result<()> {
        let prefix = format!("{name}/");
        if self.filter.excludes(&prefix)? || (path.is_symlink() && self.filter.excludes(name)?) {
            // This counts the pattern as one that has matched.
            self.filter.list(&prefix)?;
            return Ok(());
        }

        name.parse::<RelPath>()?;
        let target = self.resolve(path)?;
        if self.ancestors.contains(&target) {
            return Err(unsafe_link(path, "leads to a folder that it is in"));
        }
        self.folder(target, &prefix)
    }

    /// Follows a link that stays inside the folder.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        if !path.is_symlink() {
            return Ok(path.into());
        }

        match path.canonicalize() {
            Ok(target) if target.starts_with(&self.root) => Ok(target),
            Ok(_) => Err(unsafe_link(path, "leaves the folder")),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Err(unreadable(path, error))
            }
            Err(_) => Err(unsafe_link(path, "leads nowhere")),
        }
    }
}
