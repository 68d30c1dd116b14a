//! A running count of the bytes in `blobs/`, so that a reservation need not list every blob.
//!
//! Other processes change the folder too: a `pull`, an earlier release, or an admin's `rm`. To
//! notice that, the counter sets the folder's date to a *marker*, a random moment in the past. Any
//! change that it did not make itself replaces the marker, and the folder is then listed again.
//! The real date would not do, since two changes within one tick of the clock get the same one.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use modelcache_manifest::Result;

use crate::fs::{self, IoContext};

/// The folder is listed at least this often, since the marker misses two things: a blob that is
/// resized, and a foreign change at the same moment as one of ours.
const MAX_AGE: Duration = Duration::from_secs(60);
/// Markers lie in the 1990s. These are seconds since 1970.
const MARKERS: std::ops::Range<u64> = 631_152_000..946_684_800;

pub struct BlobUsage {
    folder: PathBuf,
    /// It is read and written only under the folder's `flock`.
    count: Mutex<Option<Count>>,
}

#[derive(Clone, Copy)]
struct Count {
    bytes: u64,
    marker: SystemTime,
    listed_at: Instant,
}

impl BlobUsage {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            count: Mutex::default(),
        }
    }

    pub fn bytes(&self) -> Result<u64> {
        let Some(folder) = self.lock_folder()? else {
            return Ok(0);
        };
        if let Some(count) = self.valid_count(&folder) {
            return Ok(count.bytes);
        }

        // The marker is set before the listing, so that a change during the listing replaces it.
        let marker = marker_of(&folder).or_else(|| set_marker(&folder));
        let listed_at = Instant::now();
        let bytes = fs::entries(&self.folder)?
            .iter()
            .map(|blob| fs::length(blob))
            .sum();
        *self.count.lock().unwrap() = marker.map(|marker| Count {
            bytes,
            marker,
            listed_at,
        });
        Ok(bytes)
    }

    /// Runs `change`, which adds, replaces or removes the file `blob`, and counts the difference.
    pub fn track<T>(&self, blob: &Path, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(folder) = self.lock_folder()? else {
            return change();
        };
        let Some(count) = self.valid_count(&folder) else {
            return change();
        };

        let before = fs::length(blob);
        let outcome = change();
        let bytes = (count.bytes + fs::length(blob)).saturating_sub(before);
        let marker = set_marker(&folder);
        *self.count.lock().unwrap() = marker.map(|marker| Count {
            bytes,
            marker,
            ..count
        });
        outcome
    }

    /// Returns `None` if the folder does not exist.
    fn lock_folder(&self) -> Result<Option<File>> {
        let folder = fs::absent_is_none(File::open(&self.folder)).context("list", &self.folder)?;
        if let Some(folder) = &folder {
            folder.lock().context("lock", &self.folder)?;
        }
        Ok(folder)
    }

    fn valid_count(&self, folder: &File) -> Option<Count> {
        let count = (*self.count.lock().unwrap())?;
        let is_valid =
            count.listed_at.elapsed() < MAX_AGE && marker_of(folder) == Some(count.marker);
        is_valid.then_some(count)
    }
}

/// The folder's date, if that is a marker.
fn marker_of(folder: &File) -> Option<SystemTime> {
    let date = folder.metadata().ok()?.modified().ok()?;
    let seconds = date.duration_since(UNIX_EPOCH).ok()?.as_secs();
    MARKERS.contains(&seconds).then_some(date)
}

/// Returns `None` if the date cannot be set, as on a read-only disk. Nothing is counted then, and
/// the folder is listed each time.
fn set_marker(folder: &File) -> Option<SystemTime> {
    let marker = UNIX_EPOCH + Duration::from_secs(fastrand::u64(MARKERS));
    folder.set_modified(marker).ok()?;
    Some(marker)
}
