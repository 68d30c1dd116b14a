//! Turns the pages of a repository's tree into the files of a pin. No I/O.

use modelcache_manifest::{Check, Error, HubSource, PinnedFile, Reason, Result, is_commit};
use serde::Deserialize;
use url::Url;

use crate::listing::Listing;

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

pub fn add(listing: &mut Listing<PinnedFile>, source: &HubSource, page: &[Entry]) -> Result<()> {
    listing.count(page.len())?;
    let mut files = page.iter().filter(|entry| entry.r#type == "file");
    files.try_for_each(|entry| {
        listing.add(&entry.path, source.covers(&entry.path), || entry.pinned())
    })
}

pub fn check(listing: &Listing<PinnedFile>, source: &HubSource) -> Result<()> {
    if listing.listed.is_empty() {
        return Err(Error::new(
            Reason::NoFilesSelected,
            "the repository has no files at this revision; name another",
        ));
    }
    let missing = source
        .subpath
        .as_ref()
        .filter(|_| !listing.listed.keys().any(|listed| source.covers(listed)));
    listing.check_choice(missing.map(|path| format!("the path {path}")))
}

/// A mirror may pass on the Hub's own link. Its query then goes to the mirror, which alone may get the token.
pub fn next_page(endpoint: &Url, current: &Url, link: &str) -> Option<Url> {
    let link = current.join(link).ok()?;
    if link.origin() == endpoint.origin() && link.path().starts_with(endpoint.path()) {
        return Some(link);
    }
    let mut next = current.clone();
    next.set_query(Some(link.query()?));
    Some(next)
}

impl Entry {
    fn pinned(&self) -> Result<PinnedFile> {
        let path = self.path.parse()?;
        let (oid, size) = self.lfs.as_ref().map_or((&self.oid, self.size), |lfs| {
            (&lfs.oid, lfs.size.or(self.size))
        });
        if oid.starts_with('*') {
            return Err(super::refusal::gated());
        }
        let check = match self.lfs {
            Some(_) => oid.parse().ok().map(Check::Sha256),
            None => is_commit(oid).then(|| Check::GitBlob(oid.to_ascii_lowercase())),
        };
        match check.filter(|_| size.is_some()) {
            Some(check) => Ok(PinnedFile::new(path, size, check)),
            None => Err(Error::new(
                Reason::OriginMisbehaved,
                format!(
                    "the origin lists {path} without a size or a digest, so it cannot be verified; exclude it"
                ),
            )),
        }
    }
}
