//! All that takes space in a cache folder.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use modelcache_manifest::{Digest, Result, Revision};

use super::{Published, Shelf, Store, disk};

#[derive(Default)]
pub struct Inventory {
    pub revisions: Vec<Shelved>,
    /// By SHA-256.
    pub blobs: HashMap<Digest, Loose>,
    /// By fetch key.
    pub partials: HashMap<Digest, Loose>,
}

/// A revision that has a record, a folder, or both.
#[derive(Clone, Debug)]
pub struct Shelved {
    pub shelf: Shelf,
    pub name: String,
    pub revision: Option<Revision>,
    pub published: Option<Published>,
    /// Each once.
    pub files: Vec<Digest>,
    pub last_used: SystemTime,
    /// Some process holds a `flock` on its folder.
    pub is_locked: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Loose {
    pub bytes: u64,
    pub changed_at: SystemTime,
}

impl Inventory {
    pub fn bytes_of(&self, shelved: &Shelved) -> u64 {
        shelved.files.iter().filter_map(|file| self.blobs.get(file)).map(|blob| blob.bytes).sum()
    }
}

fn files_in(folder: &Path) -> Result<HashMap<Digest, Loose>> {
    let describe = |path: &Path| {
        let name = path.file_name()?.to_str()?.parse().ok()?;
        let found = path.metadata().ok()?;
        let changed_at = UNIX_EPOCH + Duration::new(found.ctime().unsigned_abs(), found.ctime_nsec() as u32);
        Some((name, Loose { bytes: found.len(), changed_at }))
    };
    Ok(disk::entries(folder)?.iter().filter_map(|path| describe(path)).collect())
}

impl Store {
    pub fn inventory(&self) -> Result<Inventory> {
        let blank = |(shelf, name): &(Shelf, String)| Shelved {
            last_used: self.layout.record(shelf, name).metadata().and_then(|it| it.modified()).unwrap_or(UNIX_EPOCH),
            shelf: shelf.clone(),
            name: name.clone(),
            revision: None,
            published: None,
            files: Vec::new(),
            is_locked: false,
        };
        let mut found = BTreeMap::new();
        for (shelf, record) in self.all_records()? {
            let it = found.entry((shelf, record.name())).or_insert_with_key(blank);
            it.files = record.seal.files.iter().chain(record.files()).map(|file| file.sha256).collect();
            it.files.sort();
            it.files.dedup();
            it.revision = Some(record.revision);
        }
        for published in self.published()? {
            let it = found.entry((published.shelf.clone(), published.revision.clone())).or_insert_with_key(blank);
            it.is_locked = File::open(&published.folder).is_ok_and(|folder| folder.try_lock().is_err());
            it.published = Some(published);
        }
        Ok(Inventory {
            revisions: found.into_values().collect(),
            blobs: files_in(&self.layout.blobs())?,
            partials: files_in(&self.layout.partials())?,
        })
    }
}
