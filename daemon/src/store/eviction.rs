//! Removes revisions and files. The folder goes first, then the record, then the files, so that whatever a crash
//! leaves is either whole or counted as loose.

use std::{collections::HashSet, fs::File, path::PathBuf};

use modelcache_manifest::{Digest, Problem, Reason, Result};

use super::{
    Activity, DaemonLock, Shelved, Store,
    disk::{self, Doing},
    try_lock,
};

/// While it lives, nothing is reserved or published.
pub struct Eviction {
    store: Store,
    _locks: (Activity, File, File),
}

/// A revision that new readers no longer find, and that can still be put back.
pub struct Withdrawn {
    pub shelved: Shelved,
    /// With its lock.
    folder: Option<(PathBuf, File)>,
}

impl Store {
    pub fn begin_eviction(&self) -> Result<Eviction> {
        Ok(Eviction { store: self.clone(), _locks: (self.begin()?, self.lock("space")?, self.lock("publish")?) })
    }

    /// For a process that cannot know what a daemon or a pull is fetching.
    pub fn lock_out_others(&self) -> Result<(DaemonLock, Eviction)> {
        let remedy =
            |it: Problem| Problem::new(it.reason, format!("{it}; to go through a daemon, give --control-plane"));
        let (daemon, path) = (self.lock_for_daemon("a gc").map_err(remedy)?, self.layout.lock("activity"));
        if !try_lock(&disk::open(&path)?, &path)? {
            return Err(Problem::new(
                Reason::CacheUnusable,
                "a pull is using the cache folder; try again when it has ended",
            ));
        }
        Ok((daemon, self.begin_eviction()?))
    }
}

impl Eviction {
    /// `None` if a reader has locked its folder.
    pub fn withdraw(&self, shelved: Shelved) -> Result<Option<Withdrawn>> {
        let Some(published) = &shelved.published else { return Ok(Some(Withdrawn { shelved, folder: None })) };
        let lock = File::open(&published.folder).doing("open", &published.folder)?;
        if !try_lock(&lock, &published.folder)? {
            return Ok(None);
        }
        Ok(Some(Withdrawn { folder: Some((self.store.take_off_shelf(published)?, lock)), shelved }))
    }

    pub fn put_back(&self, withdrawn: Withdrawn) -> Result<()> {
        let Some(((folder, _lock), it)) = withdrawn.folder.zip(withdrawn.shelved.published) else { return Ok(()) };
        disk::rename_durably(&folder, &it.folder)?;
        it.links.iter().try_for_each(|link| self.store.set_link(&it.shelf, link, &it.revision))
    }

    pub fn forget(&self, Withdrawn { shelved, folder }: Withdrawn) -> Result<()> {
        let (layout, Shelved { shelf, name, .. }) = (&self.store.layout, &shelved);
        self.store.remove_notice(shelf, name)?;
        [layout.scrubbed(shelf, name), layout.record(shelf, name)].iter().try_for_each(|path| disk::remove(path))?;
        if shelved.revision.is_some() {
            disk::sync_folder(&layout.records_of(shelf))?;
        }
        folder.map_or(Ok(()), |(folder, _lock)| disk::remove(&folder))
    }

    /// A partial file that someone is fetching stays. `booked` are fetch keys that are about to be used.
    pub fn remove_files(&self, blobs: &[Digest], partials: &[Digest], booked: &HashSet<Digest>) -> Result<()> {
        let (store, layout) = (&self.store, &self.store.layout);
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
