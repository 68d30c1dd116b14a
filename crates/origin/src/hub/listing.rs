//! Turns the pages of a repository's tree into the files of a pin. It does no I/O.

use modelcache_manifest::{
    Check, Error, HubSource, PinnedFile, Reason, RelPath, Result, is_commit,
};
use serde::Deserialize;

use crate::listing::Listing;

/// A file or a folder in the tree.
#[derive(Deserialize)]
pub struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    oid: String,
    size: Option<u64>,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: Option<u64>,
}

pub fn add_entries(
    listing: &mut Listing<PinnedFile>,
    source: &HubSource,
    entries: &[Entry],
) -> Result<()> {
    for entry in entries {
        listing.count_entry(&entry.path)?;
    }
    for entry in entries.iter().filter(|entry| entry.r#type == "file") {
        listing.add(&entry.path, source.covers(&entry.path), || entry.pinned())?;
    }
    Ok(())
}

/// Checks the selection. If it is empty, the error says whether the repository, the source's path
/// or the filter is the cause.
pub fn check_selection(listing: &Listing<PinnedFile>, source: &HubSource) -> Result<()> {
    if listing.listed.is_empty() {
        let message = "the repository has no files at this revision; name another";
        return Err(Error::new(Reason::NoFilesSelected, message));
    }

    if let Some(path) = &source.subpath
        && !listing.listed.keys().any(|listed| source.covers(listed))
    {
        return listing.check_selection(Some(format!("the path {path}")));
    }
    listing.check_selection(None)
}

impl Entry {
    fn pinned(&self) -> Result<PinnedFile> {
        let lfs = self.lfs.as_ref();
        let oid = lfs.map_or(&self.oid, |lfs| &lfs.oid);
        let size = lfs.and_then(|lfs| lfs.size).or(self.size);
        pinned_file(&self.path, oid, lfs.is_some(), size)
    }
}

/// `oid` is the SHA-256 of a file in LFS, and the git blob id of any other.
pub fn pinned_file(path: &str, oid: &str, is_lfs: bool, size: Option<u64>) -> Result<PinnedFile> {
    let path: RelPath = path.parse()?;

    // The Hub masks the digests of a gated repository with asterisks.
    if oid.starts_with('*') {
        return Err(super::refusal::gated());
    }

    let check = if is_lfs {
        oid.parse().ok().map(Check::Sha256)
    } else if is_commit(oid) {
        Some(Check::GitBlob(oid.to_ascii_lowercase()))
    } else {
        None
    };
    if let Some(check) = check
        && size.is_some()
    {
        return Ok(PinnedFile::new(path, size, check));
    }

    let message = format!(
        "the origin lists {path} without a size or a digest, so it cannot be verified; exclude it"
    );
    Err(Error::new(Reason::OriginMisbehaved, message))
}
