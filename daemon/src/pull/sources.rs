//! Where a pull reads its files: at the origin, and before that in an earlier cache.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use modelcache_manifest::{Origin, PinnedFile, RelPath, Result};
use modelcache_origin::{
    Body, FileSource, Files,
    local::{EarlierCache, LocalFile},
};
use modelcache_transfer::{OriginSource, task::blocking};

/// A folder that a pull tries each file from, once.
pub struct TakeFrom {
    folder: EarlierCache,
    tried: Mutex<HashSet<RelPath>>,
    bytes_read: Arc<AtomicU64>,
}

impl TakeFrom {
    pub fn new(folder: EarlierCache) -> Arc<Self> {
        Arc::new(Self {
            folder,
            tried: Mutex::default(),
            bytes_read: Arc::default(),
        })
    }

    /// The fetcher counts these bytes as the origin's.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    async fn open(&self, origin: &Origin, file: &PinnedFile) -> Option<TakenFile> {
        if !self.tried.lock().unwrap().insert(file.path.clone()) {
            return None;
        }

        let (folder, origin, file) = (self.folder.clone(), origin.clone(), file.clone());
        let found = blocking(move || folder.find(&origin, &file)).await?;
        Some(TakenFile {
            file: Arc::new(found),
            bytes_read: self.bytes_read.clone(),
        })
    }
}

struct TakenFile {
    file: Arc<LocalFile>,
    bytes_read: Arc<AtomicU64>,
}

#[async_trait]
impl FileSource for TakenFile {
    fn is_sequential(&self) -> bool {
        true
    }

    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        let body = self.file.body(range.unwrap_or(0..self.file.size()));
        let next = async |(mut body, bytes_read): (Body, Arc<AtomicU64>)| {
            let Some(chunk) = body.next().await? else {
                return Ok(None);
            };
            bytes_read.fetch_add(chunk.len() as u64, Relaxed);
            Ok(Some((chunk, (body, bytes_read))))
        };
        Ok(Body::streamed(futures::stream::try_unfold(
            (body, self.bytes_read.clone()),
            next,
        )))
    }

    async fn confirm(&self) -> Result<()> {
        Ok(())
    }
}

/// An origin that is read with the user's own credentials.
pub struct DirectOrigin {
    pub origin: Origin,
    /// An error here matters only if some file must be read from the origin.
    pub files: Result<Files>,
    pub take_from: Option<Arc<TakeFrom>>,
}

#[async_trait]
impl OriginSource for DirectOrigin {
    fn address(&self) -> String {
        self.origin.to_string()
    }

    /// The fetcher opens a file again if its bytes were wrong, and then gets the origin's.
    async fn open(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        if let Some(folder) = &self.take_from
            && let Some(taken) = folder.open(&self.origin, file).await
        {
            return Ok(Arc::new(taken));
        }

        let open = self.files.as_ref().map_err(Clone::clone)?;
        open(file)
    }
}
