//! Lets the fetcher read an upload's files from whoever has them, as it would from an origin.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use modelcache_manifest::{Error, Pin, PinnedFile, Reason, Result};
use modelcache_origin::{Body, FileSource, local::LocalFile};
use modelcache_transfer::OriginSource;

pub trait Sender: Send + Sync {
    /// `file` is an index in the offer.
    fn send(&self, file: usize, range: Range<u64>) -> Body;
}

/// The files of an offer, in its order.
pub struct LocalSender(Vec<Arc<LocalFile>>);

impl LocalSender {
    pub fn new(files: Vec<LocalFile>) -> Self {
        Self(files.into_iter().map(Arc::new).collect())
    }
}

impl Sender for LocalSender {
    fn send(&self, file: usize, range: Range<u64>) -> Body {
        self.0[file].body(range)
    }
}

#[derive(Clone)]
pub struct SentFiles {
    pin: Arc<Pin>,
    sender: Arc<dyn Sender>,
    /// The files that the caller was asked for from their first byte.
    begun: Arc<Mutex<HashSet<usize>>>,
}

struct SentFile {
    files: SentFiles,
    index: usize,
    size: u64,
}

impl SentFiles {
    pub fn new(pin: Arc<Pin>, sender: impl Sender + 'static) -> Self {
        Self {
            pin,
            sender: Arc::new(sender),
            begun: Arc::default(),
        }
    }
}

#[async_trait]
impl OriginSource for SentFiles {
    fn address(&self) -> String {
        self.pin.origin().to_string()
    }

    async fn open(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        let index = self
            .pin
            .files()
            .partition_point(|other| other.path < file.path);
        Ok(Arc::new(SentFile {
            files: self.clone(),
            index,
            size: file.size.unwrap_or(0),
        }))
    }
}

#[async_trait]
impl FileSource for SentFile {
    fn is_sequential(&self) -> bool {
        true
    }

    /// The fetcher asks again for a file whose digest is wrong. It would get the same bytes.
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        let range = range.unwrap_or(0..self.size);
        if range.start == 0 && !self.files.begun.lock().unwrap().insert(self.index) {
            let message = "it does not have the SHA-256 that was stated for it, so nothing was \
                           published; copy a damaged export again, or push a changed folder again";
            return Err(Error::new(Reason::DigestMismatch, message));
        }

        Ok(self.files.sender.send(self.index, range))
    }

    async fn confirm(&self) -> Result<()> {
        Ok(())
    }
}
