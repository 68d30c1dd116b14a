//! A stored file's date says whether it can be trusted.
//!
//! Every stored file is dated 2000-01-01, so one `stat` shows whether anything has written to it
//! since. A file that was read and found corrupt is dated a day earlier.

use std::{
    fs::{File, Metadata, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use modelcache_manifest::Result;

use super::{Blob, Effort, hash_with_table};
use crate::fs::{self, IoContext};

const VERIFIED: Duration = Duration::from_secs(946_684_800);
const CORRUPT: Duration = Duration::from_secs(946_598_400);

fn is_dated(found: &Metadata, date: Duration) -> bool {
    found
        .modified()
        .is_ok_and(|modified| modified == UNIX_EPOCH + date)
}

pub fn is_stamped(found: &Metadata) -> bool {
    is_dated(found, VERIFIED)
}

/// Makes a verified file read-only, and gives it the date that says so.
pub fn apply(file: &File) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o444))?;
    file.set_modified(UNIX_EPOCH + VERIFIED)
}

pub fn apply_and_sync(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    apply(&file)?;
    file.sync_all()
}

pub fn mark_corrupt(path: &Path) -> Result<()> {
    fs::set_date(path, UNIX_EPOCH + CORRUPT).context("mark", path)
}

/// Whether `path` has the blob's content. Only a file with an unknown date, as after a plain copy
/// of the cache, is read to find out.
pub fn is_intact(path: &Path, blob: Blob) -> Result<bool> {
    let Some(found) = fs::metadata(path)? else {
        return Ok(false);
    };
    if !found.is_file() || found.len() != blob.size || is_dated(&found, CORRUPT) {
        return Ok(false);
    }
    if is_stamped(&found) {
        return Ok(true);
    }

    let file = File::open(path).context("open", path)?;
    let (hashed, _) = hash_with_table(&file, Effort::ONE_THREAD).context("read", path)?;
    if hashed.sha256 != blob.sha256 {
        return Ok(false);
    }
    // If this fails, the next check reads the file again.
    let _ = apply(&file);
    Ok(true)
}
