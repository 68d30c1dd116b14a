//! Splits and joins the JSON of pins and seals. They are sent in chunks, because they can exceed
//! the size limit of a gRPC message.

use std::sync::Arc;

use modelcache_manifest::{Error, Reason, Result};
use serde::de::DeserializeOwned;

const CHUNK_BYTES: usize = 1 << 20;
/// The limit is above the size of a manifest that has the most files with the longest names.
pub const MAX_BYTES: usize = 256 << 20;

/// Splits `content` into chunks. Only one chunk is copied at a time, so a thousand streams can
/// share one manifest.
pub fn split(content: Arc<[u8]>) -> impl Iterator<Item = Vec<u8>> {
    (0..content.len()).step_by(CHUNK_BYTES).map(move |start| {
        let end = content.len().min(start + CHUNK_BYTES);
        content[start..end].to_vec()
    })
}

/// Collects chunks, and parses them as JSON once all have arrived.
#[derive(Default)]
pub struct Joiner(Vec<u8>);

impl Joiner {
    pub fn push(&mut self, chunk: &[u8]) -> Result<()> {
        if self.0.len() + chunk.len() > MAX_BYTES {
            return Err(Error::invalid(
                "a manifest is larger than 256 MiB; select fewer files",
            ));
        }
        self.0.extend_from_slice(chunk);
        Ok(())
    }

    pub fn finish<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_slice(&self.0).map_err(|error| {
            Error::new(
                Reason::Internal,
                format!("a manifest cannot be read ({error}); run one release on both halves"),
            )
        })
    }
}
