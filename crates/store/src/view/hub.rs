//! One namespace's models that have a `hubName`, in the layout of a Hub client's cache.

use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use modelcache_manifest::{HubName, Name, Result};

use super::{set_link, target_of};
use crate::{
    Store,
    fs::{self, IoContext},
    layout,
    model::RevisionDir,
};

pub struct HubCache<'a> {
    store: &'a Store,
    path: PathBuf,
}

impl Store {
    pub fn hub_cache(&self, namespace: &Name) -> HubCache<'_> {
        HubCache {
            store: self,
            path: self.layout.hub_caches().join(namespace.as_str()),
        }
    }

    /// The namespaces that have a Hub cache.
    pub fn hub_caches(&self) -> Result<Vec<Name>> {
        layout::names_in(&self.layout.hub_caches())
    }
}

impl HubCache<'_> {
    /// Makes the revision the repository's `main`. Earlier snapshots stay while their files do.
    pub fn show(&self, name: &HubName, commit: &str, revision: &RevisionDir) -> Result<()> {
        let repository = self.path.join(name.cache_folder());
        let snapshots = repository.join("snapshots");
        fs::create_folders(&snapshots)?;
        for snapshot in fs::entries(&snapshots)?
            .iter()
            .filter(|link| !link.exists())
        {
            fs::remove(snapshot)?;
        }

        // The link is relative, since a container may see the cache folder at another path.
        let depth = self.below_root(&snapshots).components().count();
        let target = "../".repeat(depth) + &self.below_root(&revision.path()).to_string_lossy();
        let snapshot = snapshots.join(commit);
        if target_of(&snapshot).as_ref() != Some(&target) {
            set_link(self.store, &snapshot, &target)?;
        }

        self.set_main(&repository.join("refs"), commit)
    }

    fn below_root<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(self.store.root())
            .expect("it is in the cache folder")
    }

    fn set_main(&self, refs: &Path, commit: &str) -> Result<()> {
        let main = refs.join("main");
        if std::fs::read(&main).is_ok_and(|content| content == commit.as_bytes()) {
            return Ok(());
        }

        let _activity = self.store.begin()?;
        fs::create_folders(refs)?;
        fs::replace(&main, commit.as_bytes(), &self.store.layout.scratch())?;
        std::fs::set_permissions(&main, Permissions::from_mode(0o644)).context("write", &main)
    }

    /// Removes every repository but these.
    pub fn retain(&self, names: &[&HubName]) -> Result<()> {
        let kept: Vec<_> = names
            .iter()
            .map(|name| self.path.join(name.cache_folder()))
            .collect();
        let is_repository = |path: &&PathBuf| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
        };
        for repository in fs::entries(&self.path)?.iter().filter(is_repository) {
            if !kept.contains(repository) {
                fs::remove(repository)?;
            }
        }

        Ok(())
    }
}
