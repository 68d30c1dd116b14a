//! The interface through which callers read a file, whatever the kind of source.

use std::{ops::Range, sync::Arc};

use modelcache_manifest::{PinnedFile, Result};

use crate::Body;

/// One pinned file at its origin.
#[async_trait::async_trait]
pub trait FileSource: Send + Sync {
    /// Whether parallel ranges gain nothing. If so, the rest of the file is read as one range.
    fn is_sequential(&self) -> bool {
        false
    }

    /// Does what the first range would have to wait for, such as looking up a download link. It is
    /// optional, and leaves any failure to [`Self::open`].
    async fn prepare(&self) {}

    /// Starts to read a range, or the entire file. A source that cannot serve ranges answers with
    /// the entire file.
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body>;

    /// Fails if the bytes may come from more than one version of the file. Call it after the last
    /// byte.
    async fn confirm(&self) -> Result<()>;
}

/// Opens the files of one pin, which share one login.
pub type Files = Box<dyn Fn(&PinnedFile) -> Result<Arc<dyn FileSource>> + Send + Sync>;
