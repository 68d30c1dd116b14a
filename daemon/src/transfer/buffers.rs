//! The memory that pieces wait in. Its budget alone bounds a transfer's memory, its connections, and what a kill loses.

use std::{
    ops::Deref,
    sync::{Arc, Mutex},
};

use memmap2::MmapMut;
use modelcache_manifest::{Error, Reason, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::hashing::PIECE_BYTES;

const SHARED_BYTES: usize = 96 << 20;
/// Each model has this much to itself, so that models whose origins hang cannot stop the others.
const OWN_BYTES: usize = LONGEST_SPAN;
pub const LONGEST_SPAN: usize = 4 * PIECE_BYTES;
/// A shorter piece is not worth a pooled buffer.
const SMALL_BYTES: usize = 128 << 10;

/// Mappings are reused while a transfer runs, and go straight back to the system afterwards.
pub struct Pool {
    budget: Arc<Semaphore>,
    spare: Mutex<Vec<MmapMut>>,
}

/// One model's share of the pool.
pub struct Allowance {
    pool: Arc<Pool>,
    budget: Arc<Semaphore>,
}

pub struct Buffer {
    pool: Arc<Pool>,
    mapped: Option<MmapMut>,
    small: Vec<u8>,
    length: usize,
    capacity: usize,
    _permit: OwnedSemaphorePermit,
}

/// The pieces of one request.
pub struct Span(pub Vec<Buffer>);

impl Pool {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { budget: Arc::new(Semaphore::new(SHARED_BYTES)), spare: Mutex::default() })
    }

    pub fn allowance(self: &Arc<Self>) -> Allowance {
        Allowance { pool: self.clone(), budget: Arc::new(Semaphore::new(OWN_BYTES)) }
    }

    fn mapping(&self) -> Result<MmapMut> {
        if let Some(spare) = self.spare.lock().unwrap().pop() {
            return Ok(spare);
        }
        let mapping = MmapMut::map_anon(PIECE_BYTES)
            .map_err(|error| Error::new(Reason::Internal, format!("no memory for a download: {error}")))?;
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(mapping)
    }
}

impl Allowance {
    pub async fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.span(capacity).await?.0.remove(0))
    }

    /// Callers are served in order, and get all or nothing. A file that asks lowest offset first therefore cannot block
    /// itself, nor two files each other.
    pub async fn span(&self, bytes: usize) -> Result<Span> {
        let cost_of = |capacity| if capacity <= SMALL_BYTES { capacity } else { PIECE_BYTES };
        let capacities = (0..bytes.max(1)).step_by(PIECE_BYTES).map(|start| (bytes - start).min(PIECE_BYTES));
        let cost = capacities.clone().map(cost_of).sum::<usize>() as u32;
        let take = async |budget: &Arc<Semaphore>| budget.clone().acquire_many_owned(cost).await.expect("never closed");
        let mut permit = tokio::select! {
            biased;
            own = take(&self.budget) => own,
            shared = take(&self.pool.budget) => shared,
        };
        let buffer = |capacity| {
            let is_small = capacity <= SMALL_BYTES;
            Ok(Buffer {
                pool: self.pool.clone(),
                mapped: if is_small { None } else { Some(self.pool.mapping()?) },
                small: vec![0; if is_small { capacity } else { 0 }],
                length: 0,
                capacity,
                _permit: permit.split(cost_of(capacity)).expect("the costs add up"),
            })
        };
        capacities.map(buffer).collect::<Result<_>>().map(Span)
    }
}

impl Span {
    pub fn len(&self) -> usize {
        self.0.iter().map(|buffer| buffer.len()).sum()
    }

    pub fn is_full(&self) -> bool {
        self.0.iter().all(|buffer| buffer.room() == 0)
    }

    /// Takes as much as fits, and returns how much that was.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        self.0.iter_mut().fold(0, |taken, buffer| taken + buffer.fill(&bytes[taken..]))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.pool.spare.lock().unwrap().clear();
    }
}

impl Buffer {
    pub fn room(&self) -> usize {
        self.capacity - self.length
    }

    /// Takes as much as fits, and returns how much that was.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let taken = bytes.len().min(self.room());
        let memory = self.mapped.as_deref_mut().unwrap_or(&mut self.small);
        memory[self.length..][..taken].copy_from_slice(&bytes[..taken]);
        self.length += taken;
        taken
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapped.as_deref().unwrap_or(&self.small)[..self.length]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.spare.lock().unwrap().extend(self.mapped.take());
    }
}
