//! Applies a request's filters to what an origin lists.

use std::collections::HashSet;

use modelcache_manifest::{
    Digest, Error, Filter, Pin, Reason, Request, Result, Warning, quoted,
    weights::{self, Listed},
};
use url::Url;

use crate::{
    http::{Call, Expected, Http, RefusalMapper},
    memory::Charge,
};

/// The limit on a listing's entries. It counts unselected names too, since they are kept to find
/// dropped shards.
const MAX_LISTED: usize = 1_000_000;
/// The limit on all names of a listing together.
const MAX_NAME_BYTES: usize = 128 << 20;
const MAX_PAGES: usize = 50_000;
/// What a listed name takes in memory, apart from its text.
const BYTES_PER_NAME: usize = 80;
const EXAMPLES_SHOWN: usize = 8;
/// How many names are filtered before other tasks get a turn.
pub const NAMES_PER_TURN: usize = 256;

pub struct Listing<'a, T> {
    request: &'a Request,
    pub filter: Filter<'a>,
    entries_seen: usize,
    name_bytes: usize,
    charge: Charge,
    /// Every path, and whether it is selected.
    pub listed: Listed,
    /// A description of each selected file.
    pub selected: Vec<T>,
}

/// The links or tokens that a listing has followed.
#[derive(Default)]
pub struct Pages(HashSet<Digest>);

impl Pages {
    /// Returns false if the listing goes in a circle, or has too many pages.
    pub fn follow(&mut self, next: &str) -> bool {
        self.0.insert(Digest::of(next)) && self.0.len() <= MAX_PAGES
    }
}

/// The URL of the next page, given the `target` of the `Link` header. A mirror may pass on a URL of
/// its upstream. Only its query is then used, since the token may go to the mirror alone.
pub fn next_page_url(endpoint: &Url, current: &Url, target: &str) -> Option<Url> {
    let target = current.join(target).ok()?;
    if target.origin() == endpoint.origin() && target.path().starts_with(endpoint.path()) {
        return Some(target);
    }

    let mut next = current.clone();
    next.set_query(Some(target.query()?));
    Some(next)
}

impl<'a, T> Listing<'a, T> {
    pub fn new(request: &'a Request, http: &Http) -> Self {
        Self {
            request,
            filter: Filter::new(&request.selection),
            entries_seen: 0,
            name_bytes: 0,
            charge: http.memory.charge(),
            listed: Listed::new(),
            selected: Vec::new(),
        }
    }

    /// Counts an entry against the limits. Pass all of them, not only the files.
    pub fn count_entry(&mut self, name: &str) -> Result<()> {
        self.entries_seen += 1;
        self.name_bytes += name.len();
        if self.entries_seen > MAX_LISTED || self.name_bytes > MAX_NAME_BYTES {
            let message = "the origin lists more than 1,000,000 entries or 128 MiB of names, \
                           which is the limit; name a smaller part of it";
            return Err(Error::new(Reason::TooManyFiles, message));
        }
        self.charge.add(BYTES_PER_NAME + name.len())
    }

    /// Records a path, and returns whether it is selected. `is_covered` is false if the source
    /// itself leaves the file out, whatever the filters say.
    pub fn add_path(&mut self, path: &str, is_covered: bool) -> Result<bool> {
        let is_selected = self.filter.list(path)? && is_covered;
        self.listed.insert(path.into(), is_selected);
        Ok(is_selected)
    }

    /// Records a file as [`Self::add_path`] does, and calls `describe` if it is selected.
    pub fn add(
        &mut self,
        path: &str,
        is_covered: bool,
        describe: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        if self.add_path(path, is_covered)? {
            self.charge.add(size_of::<T>() + path.len())?;
            self.selected.push(describe()?);
        }
        Pin::check_count(self.selected.len())
    }

    pub fn warnings(&self) -> Vec<Warning> {
        weights::filter_warnings(&self.listed, &self.filter)
    }

    /// Fails if no file is selected, or if a `sha256` is given for several. `cause` names what left
    /// every file out, if that is not the filter.
    pub fn check_selection(&self, cause: Option<String>) -> Result<()> {
        let count = self.selected.len();
        if count == 0 {
            let examples: Vec<_> = self
                .listed
                .keys()
                .take(EXAMPLES_SHOWN)
                .map(|path| quoted(path))
                .collect();
            let cause = cause.unwrap_or_else(|| format!("the filter ({})", self.request.selection));
            let message = format!(
                "{cause} matches none of the {} files; choose among names like {}",
                self.listed.len(),
                examples.join(", ")
            );
            return Err(Error::new(Reason::NoFilesSelected, message));
        }

        if self.request.sha256.is_some() && count > 1 {
            return Err(Error::invalid(format!(
                "sha256 is for one file, but {count} are selected; include one"
            )));
        }
        Ok(())
    }
}

/// Refuses a selection that drops a shard. `call_for` returns the call that reads a listed file, or
/// `None` if the file cannot be read alone.
pub async fn check_shards(
    listed: &Listed,
    http: &Http,
    call_for: impl Fn(&str) -> Option<Call>,
    map_refusal: RefusalMapper,
) -> Result<()> {
    weights::check_numbered_shards(listed)?;
    for index in weights::indexes_to_check(listed) {
        if let Some(call) = call_for(index) {
            let content = http
                .fetch(&call, Expected::File, map_refusal)
                .await?
                .content;
            weights::check_index(listed, index, &content)?;
        }
    }
    Ok(())
}
