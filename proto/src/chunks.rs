//! Pins and seals travel as JSON in chunks, since they can exceed any message.

use modelcache_manifest::{Problem, Reason, Result};
use serde::{Serialize, de::DeserializeOwned};

const CHUNK_BYTES: usize = 1 << 20;
/// Above the most files with the longest names.
const MAX_BYTES: usize = 256 << 20;

pub fn split(value: &impl Serialize) -> Vec<Vec<u8>> {
    serde_json::to_vec(value).expect("manifests are plain data").chunks(CHUNK_BYTES).map(Into::into).collect()
}

#[derive(Default)]
pub struct Joiner(Vec<u8>);

impl Joiner {
    pub fn push(&mut self, chunk: &[u8]) -> Result<()> {
        if self.0.len() + chunk.len() > MAX_BYTES {
            return Err(Problem::invalid("a manifest is larger than 256 MiB; select fewer files"));
        }
        self.0.extend_from_slice(chunk);
        Ok(())
    }

    pub fn finish<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_slice(&self.0).map_err(|error| {
            Problem::new(
                Reason::Internal,
                format!("a manifest cannot be read ({error}); run one release on both halves"),
            )
        })
    }
}
