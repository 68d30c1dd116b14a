//! Removes revisions and files. The folder goes first, then the record, then the files, so that whatever a crash
//! leaves is either whole or counted as loose.

use std::{collections::HashSet, fs::File};

use modelcache_manifest::{Digest, Error, Reason, Result};

use super::{Activity, DaemonLock, Published, Shelved, Store, Withdrawn, disk, try_lock};

/// While it lives, nothing is reserved or published.
pub struct Eviction {
    store: Store,
    _locks: (Activity, File, File),
}

impl Store {
    pub fn begin_eviction(&self) -> Result<Eviction> {
        self.restore_withdrawn()?;
        Ok(Eviction { store: self.clone(), _locks: (self.begin()?, self.lock("space")?, self.lock("publish")?) })
    }

    /// For a process that cannot know what a daemon or a pull is fetching.
    pub fn lock_out_others(&self) -> Result<(DaemonLock, Eviction)> {
        let remedy = |it: Error| Error::new(it.reason, format!("{it}; to go through a daemon, give --control-plane"));
        let daemon = self.lock_for_daemon("a gc").map_err(remedy)?;
        let path = self.layout.lock("activity");
        if !try_lock(&disk::open(&path)?, &path)? {
            return Err(Error::new(
                Reason::CacheUnusable,
                "a pull is using the cache folder; try again when it has ended",
            ));
        }
        Ok((daemon, self.begin_eviction()?))
    }
}

impl Eviction {
    /// Leaves out the folders that a reader has locked, or that cannot be moved.
    pub fn withdraw<'a>(&self, folders: impl IntoIterator<Item = &'a Published>) -> Vec<Withdrawn> {
        let withdraw = |it: &Published| {
            let outcome = Withdrawn::new(&self.store, it);
            outcome.inspect_err(|error| tracing::warn!(model = %it.shelf, "{error}")).ok()?
        };
        folders.into_iter().filter_map(withdraw).collect()
    }

    /// The revision's files and its record stay, so it can come back with no fetch.
    pub fn unpublish(&self, withdrawn: Withdrawn) -> Result<()> {
        disk::remove(&withdrawn.take_off_shelf()?)
    }

    /// `withdrawn` is its folder, if it has one.
    pub fn forget(&self, shelved: &Shelved, withdrawn: Option<Withdrawn>) -> Result<()> {
        let layout = &self.store.layout;
        let Shelved { shelf, name, .. } = shelved;
        let folder = withdrawn.as_ref().map(Withdrawn::take_off_shelf).transpose()?;
        self.store.remove_notice(shelf, name)?;
        [layout.scrubbed(shelf, name), layout.record(shelf, name)].iter().try_for_each(|path| disk::remove(path))?;
        if shelved.revision.is_some() {
            disk::sync_folder(&layout.records_of(shelf))?;
        }
        folder.map_or(Ok(()), |folder| disk::remove(&folder))
    }

    /// A partial file that someone is fetching stays. `booked` are fetch keys that are about to be used.
    pub fn remove_files(&self, blobs: &[Digest], partials: &[Digest], booked: &HashSet<Digest>) -> Result<()> {
        let store = &self.store;
        let layout = &self.store.layout;
        blobs.iter().flat_map(|it| [layout.table(*it), layout.blob(*it)]).try_for_each(|path| disk::remove(&path))?;
        for key in partials {
            if let Some(_claim) = store.try_claim(*key)? {
                disk::remove(&layout.partial_table(*key)).and_then(|()| disk::remove(&layout.partial(*key)))?;
            }
        }
        let keys =
            disk::entries(&layout.origins())?.into_iter().filter_map(|it| it.file_name()?.to_str()?.parse().ok());
        for key in keys.filter(|key| !booked.contains(key)) {
            let is_spent = || {
                !layout.partial(key).exists() && !store.led_to(key).is_some_and(|it| layout.blob(it.sha256).exists())
            };
            if is_spent()
                && let Some(_claim) = store.try_claim(key)?
                && is_spent()
            {
                disk::remove(&layout.provenance(key))?;
            }
        }
        Ok(())
    }
}
