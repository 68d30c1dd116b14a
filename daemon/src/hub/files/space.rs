//! The endpoint's budget. Its files go in the order of their last use, and give way to models.
//!
//! Only their sum is kept in memory, and the list is read from the disk for each eviction. These
//! evictions need no control plane, since no pod mounts such a file.

use std::{sync::Arc, time::SystemTime};

use modelcache_manifest::{Amount, Error, Result};
use modelcache_store::{
    Store,
    endpoint::{EndpointFile, FileEntry},
    space::{Footprint, Needs},
};
use tokio::sync::{Mutex, Notify};

use super::{HubFile, downloads::Running};
use crate::cache::Cache;

const MAX_FILES: u64 = 100_000;
/// An eviction may free this share of the budget, even if less is needed, since it reads the list.
const BATCH_PERCENT: u64 = 1;

pub struct HubSpace {
    cache: Cache,
    /// It is `None` if the endpoint is off. Its earlier files then stay until their room is needed.
    limit: Option<Amount>,
    pub running: Running,
    /// The files that are stored or admitted. It may be too high until the next count.
    used: Mutex<Tally>,
    /// Fires when another eviction may have taken some of the files.
    pub outdated: Notify,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Tally {
    bytes: u64,
    files: u64,
}

/// One of the endpoint's files, as an eviction sees it.
struct Candidate {
    bytes: u64,
    is_downloading: bool,
}

impl Tally {
    fn with(self, bytes: u64) -> Self {
        Self {
            bytes: self.bytes + bytes,
            files: self.files + 1,
        }
    }

    fn less(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            files: self.files.saturating_sub(other.files),
        }
    }

    fn covers(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.files >= other.files
    }

    fn batch(self) -> Self {
        Self {
            bytes: self.bytes / 100 * BATCH_PERCENT,
            files: self.files / 100 * BATCH_PERCENT,
        }
    }
}

/// A file takes at least two inodes.
impl From<Footprint> for Tally {
    fn from(footprint: Footprint) -> Self {
        Self {
            bytes: footprint.bytes,
            files: footprint.inodes.div_ceil(2),
        }
    }
}

/// Returns the indexes of the files to evict, and what that frees. `oldest_first` has all files.
/// Once `wanted` is free, it takes more only while the whole stays within `batch`.
fn plan(oldest_first: &[Candidate], wanted: Tally, batch: Tally) -> (Vec<usize>, Tally) {
    let mut chosen = Vec::new();
    let mut freed = Tally::default();
    for (index, file) in oldest_first
        .iter()
        .enumerate()
        .filter(|(_, file)| !file.is_downloading)
    {
        let is_in_batch = wanted != Tally::default() && batch.covers(freed.with(file.bytes));
        if freed.covers(wanted) && !is_in_batch {
            break;
        }
        chosen.push(index);
        freed = freed.with(file.bytes);
    }
    (chosen, freed)
}

/// The endpoint's files at one moment.
struct Survey {
    files: Vec<EndpointFile>,
    candidates: Vec<Candidate>,
    used: Tally,
}

impl Survey {
    /// It drops the entries of files that are gone, or that a model has now. It blocks.
    fn take(store: &Store) -> Result<Self> {
        let mut survey = Self {
            files: Vec::new(),
            candidates: Vec::new(),
            used: Tally::default(),
        };
        for file in store.endpoint().files()? {
            let is_downloading = store.blobs().is_leased(file.key);
            if file.blob.is_none() && file.bytes == 0 && !is_downloading {
                store.endpoint().forget(file.key)?;
                continue;
            }
            let bytes = if is_downloading {
                file.entry.size
            } else {
                file.bytes
            };
            survey.used = survey.used.with(bytes);
            survey.candidates.push(Candidate {
                bytes,
                is_downloading,
            });
            survey.files.push(file);
        }
        Ok(survey)
    }

    fn evict(&mut self, cache: &Cache, chosen: &[usize]) -> Result<()> {
        for &index in chosen {
            if cache.store().endpoint().remove(self.files[index].key)? {
                let bytes = self.candidates[index].bytes;
                self.used = self.used.less(Tally { bytes, files: 1 });
                cache.metrics.evicted_bytes.inc_by(bytes);
            }
        }
        Ok(())
    }
}

impl HubSpace {
    pub fn new(cache: Cache, limit: Option<Amount>) -> Arc<Self> {
        Arc::new(Self {
            cache,
            limit,
            running: Running::default(),
            used: Mutex::default(),
            outdated: Notify::new(),
        })
    }

    async fn budget(&self) -> Result<Tally> {
        let bytes = match self.limit {
            None => u64::MAX,
            Some(Amount::Bytes(bytes)) => bytes,
            Some(share) => share.of(self.cache.with_store(|store| store.space().size()).await?),
        };
        Ok(Tally {
            bytes,
            files: MAX_FILES,
        })
    }

    pub async fn used_bytes(&self) -> u64 {
        self.used.lock().await.bytes
    }

    pub(super) async fn could_hold(&self, file: &HubFile) -> Result<bool> {
        Ok(file.size() <= self.budget().await?.bytes)
    }

    pub(super) async fn has_room_for(&self, file: &HubFile) -> Result<bool> {
        Ok(self.used_bytes().await + file.size() <= self.budget().await?.bytes)
    }

    /// Counts a file against the budget, and evicts older ones for it. Returns false, and evicts
    /// nothing, if it would still not fit. The caller has leased its key.
    pub(super) async fn admit(&self, file: &HubFile) -> Result<bool> {
        let budget = self.budget().await?;
        let size = file.size();
        let key = file.key;
        let mut used = self.used.lock().await;
        // An earlier attempt may have left an entry, which would count twice.
        self.cache
            .with_store(move |store| store.endpoint().forget(key))
            .await?;
        if !budget.covers(used.with(size)) {
            let evict = move |survey: &Survey| {
                let wanted = survey.used.with(size).less(budget);
                let (chosen, freed) = plan(&survey.candidates, wanted, budget.batch());
                if freed.covers(wanted) {
                    chosen
                } else {
                    Vec::new()
                }
            };
            self.evict(&mut used, evict).await?;
            if !budget.covers(used.with(size)) {
                return Ok(false);
            }
        }

        let now = SystemTime::now();
        let entry = FileEntry {
            source: file.source(),
            commit: file.commit.clone(),
            path: file.pinned.path.clone(),
            size,
            checked_at: now,
        };
        self.cache
            .with_store(move |store| store.endpoint().record(key, &entry, now))
            .await?;
        let admitted = used.with(size);
        self.set_used(&mut used, admitted);
        Ok(true)
    }

    /// Takes back an admission.
    pub(super) async fn release(&self, file: &HubFile) {
        let key = file.key;
        let mut used = self.used.lock().await;
        let _ = self
            .cache
            .with_store(move |store| store.endpoint().forget(key))
            .await;
        let rest = used.less(Tally {
            bytes: file.size(),
            files: 1,
        });
        self.set_used(&mut used, rest);
    }

    /// Counts the files again, and evicts what is beyond the endpoint's budget or the cache's.
    pub async fn trim(&self) {
        let trimming = async {
            let budget = self.budget().await?;
            self.cache.metrics.hub.limit_bytes.set(budget.bytes as i64);
            let excess = Tally::from(
                self.cache
                    .with_store(|store| store.space().excess())
                    .await?,
            );
            let evict = move |survey: &Survey| {
                let own = survey.used.less(budget);
                let wanted = Tally {
                    bytes: own.bytes.max(excess.bytes),
                    files: own.files.max(excess.files),
                };
                plan(&survey.candidates, wanted, Tally::default()).0
            };
            self.evict(&mut *self.used.lock().await, evict).await
        };
        if let Err(error) = trimming.await {
            tracing::warn!("cannot trim the Hub endpoint's files: {error}");
        }
    }

    /// Evicts stored files until the needs fit, if they are enough for that. Returns whether the
    /// needs would fit without the running downloads, and do not fit with them.
    pub async fn evict_for(&self, needs: &Needs) -> bool {
        let needs = needs.clone();
        let evicting = async {
            let measure = move |store: &Store| store.space().shortfall(&needs);
            let wanted = Tally::from(self.cache.with_store(measure).await?);
            if wanted == Tally::default() {
                return Ok(false);
            }
            let evict = move |survey: &Survey| {
                let (chosen, freed) = plan(&survey.candidates, wanted, Tally::default());
                if freed.covers(wanted) {
                    chosen
                } else {
                    Vec::new()
                }
            };
            let mut used = self.used.lock().await;
            let has_evicted = self.evict(&mut used, evict).await?;
            Ok(!has_evicted && used.covers(wanted))
        };
        evicting.await.unwrap_or_else(|error: Error| {
            tracing::warn!("cannot evict the Hub endpoint's files: {error}");
            false
        })
    }

    /// Like [`Self::evict_for`], but stops the running downloads too if that takes it.
    pub async fn give_way(&self, needs: &Needs) {
        if self.evict_for(needs).await {
            self.stop_downloads().await;
            self.evict_for(needs).await;
        }
    }

    pub async fn stop_downloads(&self) {
        tracing::info!("stopping the Hub endpoint's downloads, to make room for a model");
        self.running.stop_all().await;
    }

    /// Returns whether any file was chosen.
    async fn evict(
        &self,
        used: &mut Tally,
        choose: impl FnOnce(&Survey) -> Vec<usize> + Send + 'static,
    ) -> Result<bool> {
        let cache = self.cache.clone();
        let evict = move |store: &Store| {
            let mut survey = Survey::take(store)?;
            let chosen = choose(&survey);
            survey.evict(&cache, &chosen)?;
            Ok::<_, Error>((survey.used, !chosen.is_empty()))
        };
        let (counted, has_evicted) = self.cache.with_store(evict).await?;
        self.set_used(used, counted);
        Ok(has_evicted)
    }

    fn set_used(&self, used: &mut Tally, value: Tally) {
        *used = value;
        self.cache.metrics.hub.cached_bytes.set(value.bytes as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_first_with_small_ones_in_batches_and_no_download() {
        let files = [(50, true), (1, false), (2, false), (3, false), (90, false)];
        let files = files.map(|(bytes, is_downloading)| Candidate {
            bytes,
            is_downloading,
        });
        let chosen = |wanted, batch| {
            let wanted = Tally {
                bytes: wanted,
                files: 0,
            };
            plan(
                &files,
                wanted,
                Tally {
                    bytes: batch,
                    files: 100,
                },
            )
            .0
        };
        assert_eq!(chosen(0, 10), [0; 0]);
        assert_eq!(chosen(2, 0), [1, 2]);
        assert_eq!(chosen(1, 10), [1, 2, 3]);
        assert_eq!(chosen(200, 0), [1, 2, 3, 4]);
    }
}
