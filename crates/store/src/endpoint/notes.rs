//! A folder of JSON files that may be lost at any time. Each has a digest as its name, and a date.

use std::{
    cmp::Reverse,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Digest, Result};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Store,
    fs::{self, IoContext},
    layout,
    space::Footprint,
};

/// The dates of one answer differ by the time that it took to arrive.
const SAME_DATE_WITHIN: Duration = Duration::from_millis(100);

pub struct Notes<'a> {
    store: &'a Store,
    folder: PathBuf,
}

impl<'a> Notes<'a> {
    pub(super) fn new(store: &'a Store, name: &str) -> Self {
        Self {
            folder: store.layout.endpoint().join(name),
            store,
        }
    }

    fn path(&self, id: Digest) -> PathBuf {
        self.folder.join(id.to_string())
    }

    pub fn ids(&self) -> Result<Vec<Digest>> {
        layout::names_in(&self.folder)
    }

    /// Returns `None` for a note that is missing, damaged or unreadable.
    pub fn read<T: DeserializeOwned>(&self, id: Digest) -> Option<(T, SystemTime)> {
        let path = self.path(id);
        let date = path.metadata().and_then(|found| found.modified()).ok()?;
        Some((fs::read_json(&path).ok()??, date))
    }

    pub fn write(&self, id: Digest, note: &impl Serialize, date: SystemTime) -> Result<()> {
        fs::create_folders(&self.folder)?;
        self.store.write_unsynced(&self.path(id), note, date)
    }

    /// Leaves a note alone that is about as new already.
    pub fn write_if_newer(
        &self,
        id: Digest,
        note: &impl Serialize,
        date: SystemTime,
    ) -> Result<()> {
        let stored_date = self.path(id).metadata().and_then(|found| found.modified());
        if stored_date
            .is_ok_and(|stored| stored <= SystemTime::now() && stored + SAME_DATE_WITHIN > date)
        {
            return Ok(());
        }
        self.write(id, note, date)
    }

    pub fn has(&self, id: Digest) -> bool {
        self.path(id).exists()
    }

    /// Removes the oldest notes, until the others take no more than `limit`.
    pub fn trim_to(&self, limit: Footprint) -> Result<()> {
        let mut notes = Vec::new();
        for path in fs::entries(&self.folder)? {
            if let Some(found) = fs::metadata(&path)? {
                notes.push((found.modified().context("read", &path)?, found.len(), path));
            }
        }
        notes.sort_by_key(|(date, ..)| Reverse(*date));

        let mut total = Footprint::default();
        for (_, bytes, path) in notes {
            total += Footprint { bytes, inodes: 1 };
            if !limit.covers(total) {
                fs::remove(&path)?;
            }
        }
        Ok(())
    }
}
