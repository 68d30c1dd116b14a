//! Finds a pin's files in a plain folder, or in the cache of a Hub client.

use std::path::{Path, PathBuf};

use modelcache_manifest::{Check, Error, HubName, Origin, PinnedFile, Result};

use super::file::{LocalFile, shown, unreadable};

/// A folder that may have some of a model's files. It is only ever read.
#[derive(Clone)]
pub struct EarlierCache(PathBuf);

impl EarlierCache {
    pub fn open(folder: &Path) -> Result<Self> {
        if folder.is_file() {
            return Err(Error::invalid(format!(
                "{} is a file; give its folder",
                shown(folder)
            )));
        }

        folder
            .read_dir()
            .map_err(|error| unreadable(folder, error))?;
        Ok(Self(folder.into()))
    }

    /// Returns a readable file of the right size. The caller must check its bytes, so there is none
    /// for a file that the origin gives no digest or checksum for.
    pub fn find(&self, origin: &Origin, file: &PinnedFile) -> Option<LocalFile> {
        if !file.has_digest() && file.checksum.is_none() {
            return None;
        }

        let mut candidates = self.in_hub_cache(origin, file);
        candidates.push(self.0.join(&file.path));
        candidates
            .iter()
            .filter_map(|path| LocalFile::at(path).ok())
            .find(|found| Some(found.size()) == file.size && found.reader(0..0).is_ok())
    }

    /// A blob is named by its digest, so it is found whichever commit it was fetched for. A cache
    /// on a disk without links has only snapshots.
    fn in_hub_cache(&self, origin: &Origin, file: &PinnedFile) -> Vec<PathBuf> {
        let Origin::Hub { repo, commit, .. } = origin else {
            return Vec::new();
        };
        let Ok(name) = repo.parse::<HubName>() else {
            return Vec::new();
        };
        let blob = match &file.check {
            Check::GitBlob(id) => Some(id.clone()),
            check => check.sha256().map(String::from),
        };

        // The folder may be `HF_HUB_CACHE`, `HF_HOME`, or that of the repository.
        let repository = name.cache_folder();
        let repositories = [
            self.0.join(&repository),
            self.0.join("hub").join(&repository),
            self.0.clone(),
        ];
        let mut paths = Vec::new();
        for repository in repositories {
            paths.extend(blob.iter().map(|blob| repository.join("blobs").join(blob)));
            paths.push(repository.join("snapshots").join(commit).join(&file.path));
        }
        paths
    }
}
