//! Takes over what an earlier download has left in a partial file.
//!
//! If that download ran in this process, its checkpoint says how much is right, and nothing is
//! read. A checkpoint holds only while the file keeps its date. Any other piece is checked against
//! the table.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

use futures::{StreamExt, stream};
use modelcache_manifest::{Checksum, Error, FetchKey, Result};
use modelcache_store::{
    blob::{Partial, PieceRun},
    hash::{FileHasher, PIECE_BYTES},
};

use crate::{task::blocking, upstream::Context};

/// After this long, the bytes on disk are checked again.
const CHECKPOINT_LIFETIME: Duration = Duration::from_secs(3600);

/// The state in which this process left each partial file.
#[derive(Default)]
pub struct Checkpoints(Mutex<HashMap<FetchKey, Checkpoint>>);

struct Checkpoint {
    hasher: FileHasher,
    /// The origin's checksum that the hasher computes, if any.
    checksum: Option<Checksum>,
    file_date: SystemTime,
    saved_at: Instant,
}

impl Checkpoints {
    fn insert(&self, key: FetchKey, checkpoint: Checkpoint) {
        let mut checkpoints = self.0.lock().unwrap();
        checkpoints.retain(|_, old| old.saved_at.elapsed() < CHECKPOINT_LIFETIME);
        checkpoints.insert(key, checkpoint);
    }

    /// A checkpoint is used once, so none remains after a failure of the disk.
    fn take(&self, key: FetchKey) -> Option<Checkpoint> {
        let checkpoint = self.0.lock().unwrap().remove(&key)?;
        (checkpoint.saved_at.elapsed() < CHECKPOINT_LIFETIME).then_some(checkpoint)
    }
}

/// Closes an unfinished file, and saves a checkpoint once its bytes are safely on disk.
pub async fn suspend(context: &Context, hasher: FileHasher, partial: Partial) {
    let length = partial.length();
    if length == 0 || !length.is_multiple_of(PIECE_BYTES as u64) || !context.is_resumable() {
        return;
    }
    let data = partial.data().clone();
    if let Ok(file_date) = blocking(move || data.sync_and_date()).await {
        let checkpoint = Checkpoint {
            hasher,
            checksum: context.checksum_to_compute().cloned(),
            file_date,
            saved_at: Instant::now(),
        };
        let key = context.request.key;
        context.resources.checkpoints.insert(key, checkpoint);
    }
}

/// Returns the file, and a hasher that has seen all of it that is right.
pub async fn resume(context: &Context, partial: Partial) -> Result<(FileHasher, Partial)> {
    let fresh = context.new_hasher();
    let checkpoint = context.resources.checkpoints.take(context.request.key);
    if !partial.may_resume() {
        return Ok((fresh, partial));
    }

    let checksum = context.checksum_to_compute().cloned();
    let (mut hasher, runs, mut partial) = blocking(move || {
        let hasher = checkpoint
            .filter(|checkpoint| checkpoint.checksum == checksum)
            .filter(|checkpoint| partial.data().date() == Ok(checkpoint.file_date))
            .map(|checkpoint| checkpoint.hasher)
            .filter(|hasher| partial.has_entry(hasher.size(), hasher.state()))
            .unwrap_or(fresh);
        let runs = partial.listed_from(hasher.size());
        (hasher, runs, partial)
    })
    .await;

    let checking = async {
        if hasher.needs_every_byte() {
            check_in_order(context, &partial, runs, &mut hasher).await;
        } else {
            check_in_parallel(context, &partial, runs, &mut hasher).await;
        }
    };
    let stop = &context.request.stop;
    let checked = stop.run_until_cancelled(checking).await;
    checked.ok_or_else(Error::stopped)?;

    blocking(move || {
        partial.resume_at(hasher.size())?;
        Ok((hasher, partial))
    })
    .await
}

/// Advances the hasher up to the first wrong piece, with all hashing threads and their lanes.
async fn check_in_parallel(
    context: &Context,
    partial: &Partial,
    runs: Vec<PieceRun>,
    hasher: &mut FileHasher,
) {
    let resources = &context.resources;
    let check = |run: PieceRun| {
        let data = partial.data().clone();
        resources.hashing.run(move || (data.count_right(&run), run))
    };
    let threads = resources.limits.hashing_threads;
    let mut checked = stream::iter(runs).map(check).buffered(threads).boxed();
    while let Some((right, run)) = checked.next().await {
        for entry in &run.entries()[..right] {
            hasher.skip(*entry);
        }
        context.progress.set(hasher.size());
        if right < run.entries().len() {
            return;
        }
    }
}

/// Advances the hasher up to the first wrong piece, and shows it every byte.
async fn check_in_order(
    context: &Context,
    partial: &Partial,
    runs: Vec<PieceRun>,
    hasher: &mut FileHasher,
) {
    let mut piece = vec![0; PIECE_BYTES];
    for run in runs {
        for &entry in run.entries() {
            let data = partial.data().clone();
            let mut advanced = hasher.clone();
            let check = move || {
                data.read_at(&mut piece, advanced.size()).ok()?;
                (advanced.add(&piece) == Some(entry)).then_some((advanced, piece))
            };
            let Some(outcome) = context.resources.hashing.run(check).await else {
                return;
            };
            (*hasher, piece) = outcome;
            context.progress.set(hasher.size());
        }
    }
}
