//! Applies a request's filters to what an origin lists.

use modelcache_manifest::{
    Error, Pin, Reason, Request, Result, Warning, quoted,
    weights::{self, Listed},
};

use crate::http::{Call, Http, Refusal};

/// Unselected names are kept too, to find dropped shards.
const MAX_LISTED: usize = 1_000_000;

pub struct Listing<'a, T> {
    request: &'a Request,
    entries_seen: usize,
    pub listed: Listed,
    pub chosen: Vec<T>,
}

impl<'a, T> Listing<'a, T> {
    pub fn new(request: &'a Request) -> Self {
        Self {
            request,
            entries_seen: 0,
            listed: Listed::new(),
            chosen: Vec::new(),
        }
    }

    /// Call for each page, with all that it has.
    pub fn count(&mut self, entries: usize) -> Result<()> {
        self.entries_seen += entries;
        if self.entries_seen > MAX_LISTED {
            let message = "the origin lists more than 1,000,000 entries, which is the limit; name a smaller part of it";
            return Err(Error::new(Reason::TooManyFiles, message));
        }
        Ok(())
    }

    /// `is_covered` says that the source itself does not leave the file out.
    pub fn add(
        &mut self,
        path: &str,
        is_covered: bool,
        describe: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        let is_selected = is_covered && self.request.selection.selects(path);
        if is_selected {
            self.chosen.push(describe()?);
        }
        self.listed.insert(path.into(), is_selected);
        Pin::check_count(self.chosen.len())
    }

    pub fn unmatched_patterns(&self) -> Vec<String> {
        self.request
            .selection
            .unmatched(self.listed.keys().map(String::as_str))
    }

    pub fn warnings(&self) -> Vec<Warning> {
        weights::filter_warnings(&self.listed, &self.request.selection)
    }

    /// `culprit` is what leaves everything out, if that is not the filter.
    pub fn check_choice(&self, culprit: Option<String>) -> Result<()> {
        if self.chosen.is_empty() {
            let examples: Vec<_> = self
                .listed
                .keys()
                .take(8)
                .map(|path| quoted(path))
                .collect();
            let culprit =
                culprit.unwrap_or_else(|| format!("the filter ({})", self.request.selection));
            let message = format!(
                "{culprit} matches none of the {} files; choose among names like {}",
                self.listed.len(),
                examples.join(", ")
            );
            return Err(Error::new(Reason::NoFilesSelected, message));
        }
        if self.request.sha256.is_some() && self.chosen.len() > 1 {
            let count = self.chosen.len();
            return Err(Error::invalid(format!(
                "sha256 is for one file, but {count} are selected; include one"
            )));
        }
        Ok(())
    }
}

/// Refuses a selection that drops a shard. `call_for` reads a listed file, if it can be read alone.
pub async fn check_shards(
    listed: &Listed,
    http: &Http,
    call_for: impl Fn(&str) -> Option<Call>,
    refusal: Refusal,
) -> Result<()> {
    weights::check_numbered_shards(listed)?;
    for index in weights::indexes_in_doubt(listed) {
        if let Some(call) = call_for(index) {
            weights::check_index(listed, index, &http.fetch(&call, refusal).await?.1)?;
        }
    }
    Ok(())
}
