//! A running count of the bytes that a cache takes beyond its files' content, for its limit.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::Mutex,
    time::{Duration, Instant},
};

use modelcache_manifest::Result;

use super::Footprint;
use crate::{Store, fs, model::Record};

/// The folders are listed at least this often, since other processes change them too.
const MAX_AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Bookkeeping(Mutex<Count>);

#[derive(Default)]
struct Count {
    bytes: u64,
    listed_at: Option<Instant>,
    /// Each record is parsed only once, or again when its length changes.
    records: HashMap<(PathBuf, u64), Footprint>,
}

impl Bookkeeping {
    pub fn bytes(&self, store: &Store) -> Result<u64> {
        let mut count = self.0.lock().unwrap();
        if count.listed_at.is_some_and(|time| time.elapsed() < MAX_AGE) {
            return Ok(count.bytes);
        }

        let mut records = HashMap::new();
        for (_, path) in store.models().record_paths()? {
            let id = (path.clone(), fs::length(&path));
            let footprint = match count.records.get(&id) {
                Some(known) => Some(*known),
                None => fs::read_json::<Record>(&path)?.map(|record| record.footprint()),
            };
            records.extend(footprint.map(|footprint| (id, footprint)));
        }
        let provenances = fs::entries(&store.layout.provenances())?;
        let stored_files = provenances
            .iter()
            .filter(|path| fs::length(path) > 0)
            .count() as u64;
        *count = Count {
            bytes: stored_files * Footprint::of_file(0).bytes
                + records.values().copied().sum::<Footprint>().bytes,
            listed_at: Some(Instant::now()),
            records,
        };
        Ok(count.bytes)
    }

    pub fn add(&self, footprint: Footprint) {
        self.0.lock().unwrap().bytes += footprint.bytes;
    }

    /// Call this after records or provenances have been removed.
    pub fn invalidate(&self) {
        self.0.lock().unwrap().listed_at = None;
    }
}
