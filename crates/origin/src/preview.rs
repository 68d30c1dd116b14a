//! Checks a model before it is fetched, by reading only its small files from the origin.

use std::{
    collections::HashMap,
    io::{self, Cursor},
};

use futures::{StreamExt, stream};
use modelcache_manifest::{Pin, PinnedFile, Result, Warning, WarningReason, loading};

use crate::{Files, RetryPolicy, retry::RETRY_RESOLVE_FOR};

const MAX_FILES: usize = 64;
/// The limit on all the files that are read.
const MAX_BYTES: u64 = 128 << 20;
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
