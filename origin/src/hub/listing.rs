//! Turns the pages of a repository's tree into the files of a pin. No I/O.

use modelcache_manifest::{
    Check, HubSource, Pin, PinnedFile, Problem, Reason, Request, Result, is_commit, quoted, weights::Listed,
};
use serde::Deserialize;

/// Unselected names are kept too, to find dropped shards.
const MAX_LISTED: usize = 1_000_000;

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

pub struct Listing<'a> {
    source: &'a HubSource,
    request: &'a Request,
    entries_seen: usize,
    listed: Listed,
    files: Vec<PinnedFile>,
}

impl<'a> Listing<'a> {
    pub fn new(source: &'a HubSource, request: &'a Request) -> Self {
        Self { source, request, entries_seen: 0, listed: Listed::new(), files: Vec::new() }
    }

    pub fn add(&mut self, page: Vec<Entry>) -> Result<()> {
        self.entries_seen += page.len();
        if self.entries_seen > MAX_LISTED {
            let message = "the repository lists more than 1,000,000 entries, which is the limit; split it";
            return Err(Problem::new(Reason::TooManyFiles, message));
        }
        for entry in page.into_iter().filter(|entry| entry.r#type == "file") {
            let selected = self.source.covers(&entry.path) && self.request.selection.selects(&entry.path);
            if selected {
                self.files.push(entry.pinned()?);
            }
            self.listed.insert(entry.path, selected);
        }
        Pin::check_count(self.files.len())
    }

    pub fn finish(self) -> Result<(Listed, Vec<PinnedFile>)> {
        if self.files.is_empty() {
            return Err(Problem::new(Reason::NoFilesSelected, self.why_empty()));
        }
        if self.request.sha256.is_some() && self.files.len() > 1 {
            let count = self.files.len();
            return Err(Problem::invalid(format!("sha256 is for one file, but {count} are selected; include one")));
        }
        Ok((self.listed, self.files))
    }

    fn why_empty(&self) -> String {
        if self.listed.is_empty() {
            return "the repository has no files at this revision; name another".into();
        }
        let examples: Vec<_> = self.listed.keys().take(8).map(|path| quoted(path)).collect();
        let filter = match &self.source.subpath {
            Some(path) if !self.listed.keys().any(|listed| self.source.covers(listed)) => format!("the path {path}"),
            _ => format!("the filter ({})", self.request.selection),
        };
        format!(
            "{filter} matches none of the {} files; choose among names like {}",
            self.listed.len(),
            examples.join(", ")
        )
    }
}

impl Entry {
    fn pinned(&self) -> Result<PinnedFile> {
        let path = self.path.parse()?;
        let (oid, size) = self.lfs.as_ref().map_or((&self.oid, self.size), |lfs| (&lfs.oid, lfs.size.or(self.size)));
        if oid.starts_with('*') {
            return Err(super::gated());
        }
        let check = match self.lfs {
            Some(_) => oid.parse().ok().map(Check::Sha256),
            None => is_commit(oid).then(|| Check::GitBlob(oid.to_ascii_lowercase())),
        };
        match check.filter(|_| size.is_some()) {
            Some(check) => Ok(PinnedFile { path, size, check }),
            None => Err(Problem::new(
                Reason::OriginMisbehaved,
                format!("the origin lists {path} without a size or a digest, so it cannot be verified; exclude it"),
            )),
        }
    }
}
