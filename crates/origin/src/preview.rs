//! Checks a model before it is fetched, by reading only its small files from the origin.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Cursor},
};

use futures::{StreamExt, TryStreamExt, stream};
use modelcache_manifest::{
    Digest, Pin, PinnedFile, RelPath, Result, Warning, WarningReason, loading,
};

use crate::{Files, RetryPolicy, retry::RETRY_RESOLVE_FOR};

const MAX_FILES: usize = 64;
/// The limit on all the files that are read.
const MAX_BYTES: u64 = 128 << 20;
/// The limit on one file that is read for its digest.
const MAX_HASHED_BYTES: u64 = MAX_BYTES / MAX_FILES as u64;
const FILES_AT_ONCE: usize = 8;

/// The size of each pinned file. An unknown size is given as `u64::MAX`.
pub fn sizes(pin: &Pin) -> loading::Sizes<'_> {
    pin.files()
        .iter()
        .map(|file| (file.path.as_str(), file.size.unwrap_or(u64::MAX)))
        .collect()
}

pub async fn check(pin: &Pin, files: &Files) -> Vec<Warning> {
    if pin.archives().is_some() {
        let message = "what its archives hold is not known before a pull, and is checked then";
        return vec![Warning::new(WarningReason::NotChecked, message)];
    }

    let sizes = sizes(pin);
    let small_files = pin
        .files()
        .iter()
        .filter(|file| loading::is_worth_previewing(file.path.as_str(), sizes[file.path.as_str()]));
    let mut total_bytes = 0;
    let small_files = small_files.take(MAX_FILES).take_while(|file| {
        total_bytes += sizes[file.path.as_str()];
        total_bytes <= MAX_BYTES
    });
    let reads =
        stream::iter(small_files).map(async |file| (file.path.as_str(), read(files, file).await));
    let contents: HashMap<_, _> = reads.buffer_unordered(FILES_AT_ONCE).collect().await;

    loading::check(&sizes, |path| match contents.get(path)? {
        Ok(content) => Some(Ok(Cursor::new(content))),
        Err(error) => Some(Err(io::Error::other(error.clone()))),
    })
}

/// Reads the smallest of the files that have no SHA-256, and returns their digests.
pub async fn hash_small_files(pin: &Pin, files: &Files) -> Result<BTreeMap<RelPath, Digest>> {
    let is_small = |file: &&PinnedFile| file.size.is_some_and(|size| size <= MAX_HASHED_BYTES);
    let mut small = Vec::from_iter(pin.files().iter().filter(is_small));
    small.retain(|file| file.sha256().is_none());
    small.sort_by_key(|file| file.size);
    small.truncate(MAX_FILES);
    let hash = |file: PinnedFile| async move {
        let content = read(files, &file).await?;
        Ok((file.path, Digest::of(content)))
    };
    let reads = stream::iter(Vec::from_iter(small.into_iter().cloned())).map(hash);
    reads.buffer_unordered(FILES_AT_ONCE).try_collect().await
}

/// Reads a file into memory. It needs no limit, since a body never exceeds the pinned size.
async fn read(files: &Files, file: &PinnedFile) -> Result<Vec<u8>> {
    let source = files(file)?;
    let attempt = || async {
        let mut body = source.open(None).await?;
        let mut content = Vec::new();
        while let Some(chunk) = body.next().await? {
            content.extend_from_slice(&chunk);
        }
        Ok(content)
    };
    RetryPolicy::new(RETRY_RESOLVE_FOR).retry(attempt).await
}
