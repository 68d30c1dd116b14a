//! Applies a request's filters to what an origin lists.

use modelcache_manifest::{
    Error, Pin, Reason, Request, Result, Warning, quoted,
    weights::{self, Listed},
};

use crate::http::{Call, Http, RefusalMapper};

/// The limit on a listing's entries. It counts unselected names too, since they are kept to find
/// dropped shards.
const MAX_LISTED: usize = 1_000_000;
const EXAMPLES_SHOWN: usize = 8;

pub struct Listing<'a, T> {
    request: &'a Request,
    entries_seen: usize,
    /// Every path, and whether it is selected.
    pub listed: Listed,
    /// A description of each selected file.
    pub selected: Vec<T>,
}

impl<'a, T> Listing<'a, T> {
    pub fn new(request: &'a Request) -> Self {
        Self {
            request,
            entries_seen: 0,
            listed: Listed::new(),
            selected: Vec::new(),
        }
    }

    /// Counts a page's entries against the limit. Pass all of them, not only the files.
    pub fn count_entries(&mut self, entries: usize) -> Result<()> {
        self.entries_seen += entries;
        if self.entries_seen > MAX_LISTED {
            let message = "the origin lists more than 1,000,000 entries, which is the limit; \
                           name a smaller part of it";
            return Err(Error::new(Reason::TooManyFiles, message));
        }
        Ok(())
    }

    /// Records a file, and calls `describe` if it is selected. `is_covered` is false if the source
    /// itself leaves the file out, whatever the filters say.
    pub fn add(
        &mut self,
        path: &str,
        is_covered: bool,
        describe: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        let is_selected = is_covered && self.request.selection.selects(path);
        if is_selected {
            self.selected.push(describe()?);
        }
        self.listed.insert(path.into(), is_selected);
        Pin::check_count(self.selected.len())
    }

    pub fn unmatched_patterns(&self) -> Vec<String> {
        self.request
            .selection
            .unmatched(self.listed.keys().map(String::as_str))
    }

    pub fn warnings(&self) -> Vec<Warning> {
        weights::filter_warnings(&self.listed, &self.request.selection)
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
            let content = http.fetch(&call, map_refusal).await?.content;
            weights::check_index(listed, index, &content)?;
        }
    }
    Ok(())
}
