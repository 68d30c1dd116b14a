//! The memory that pieces wait in. Its budget bounds a transfer's memory, its connections, and what
//! a kill loses.

use std::{
    ops::Deref,
    sync::{Arc, Mutex},
};

use memmap2::MmapMut;
use modelcache_manifest::{Error, Reason, Result};
use modelcache_store::hash::PIECE_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most that one request asks for. Each batch has this much memory to itself.
pub const MAX_RANGE_BYTES: usize = 4 * PIECE_BYTES;
/// A piece up to this size is not worth a pooled buffer.
const SMALL_BYTES: usize = 128 << 10;

/// Memory mappings are reused while a batch runs, and returned to the system when it ends.
pub struct BufferPool {
    budget: Arc<Semaphore>,
    spare: Mutex<Vec<MmapMut>>,
}

/// One batch's access to the pool, with a small budget of its own.
pub struct Allowance {
    pool: Arc<BufferPool>,
    budget: Arc<Semaphore>,
}

/// The memory for one piece.
pub struct Buffer {
    pool: Arc<BufferPool>,
    /// If there is no mapping, the bytes are in `small`.
    mapped: Option<MmapMut>,
    small: Vec<u8>,
    length: usize,
    capacity: usize,
    _permit: OwnedSemaphorePermit,
}

/// The buffers for the pieces of one range request.
pub struct RangeBuffer(pub Vec<Buffer>);

impl BufferPool {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            budget: Arc::new(Semaphore::new(bytes)),
            spare: Mutex::default(),
        })
    }

    pub fn allowance(self: &Arc<Self>) -> Allowance {
        Allowance {
            pool: self.clone(),
            budget: Arc::new(Semaphore::new(MAX_RANGE_BYTES)),
        }
    }

    fn mapping(&self) -> Result<MmapMut> {
        if let Some(spare) = self.spare.lock().unwrap().pop() {
            return Ok(spare);
        }
        let mapping = MmapMut::map_anon(PIECE_BYTES).map_err(|error| {
            Error::new(
                Reason::Internal,
                format!("no memory for a download: {error}"),
            )
        })?;
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(mapping)
    }
}

fn cost_of(capacity: usize) -> usize {
    if capacity <= SMALL_BYTES {
        capacity
    } else {
        PIECE_BYTES
    }
}

async fn acquire(budget: &Arc<Semaphore>, bytes: usize) -> OwnedSemaphorePermit {
    let permit = budget.clone().acquire_many_owned(bytes as u32).await;
    permit.expect("the semaphore is never closed")
}

impl Allowance {
    pub async fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.range_buffer(capacity).await?.0.remove(0))
    }

    /// Callers are served in order, and get all their buffers or none. So a file that asks for its
    /// lowest offset first cannot block itself, nor can two files block each other.
    pub async fn range_buffer(&self, bytes: usize) -> Result<RangeBuffer> {
        let starts = (0..bytes.max(1)).step_by(PIECE_BYTES);
        let capacities: Vec<_> = starts
            .map(|start| (bytes - start).min(PIECE_BYTES))
            .collect();
        let cost = capacities.iter().copied().map(cost_of).sum();
        let mut permit = tokio::select! {
            biased;
            own = acquire(&self.budget, cost) => own,
            shared = acquire(&self.pool.budget, cost) => shared,
        };

        let mut buffers = Vec::new();
        for capacity in capacities {
            let is_small = capacity <= SMALL_BYTES;
            buffers.push(Buffer {
                pool: self.pool.clone(),
                mapped: if is_small {
                    None
                } else {
                    Some(self.pool.mapping()?)
                },
                small: if is_small {
                    vec![0; capacity]
                } else {
                    Vec::new()
                },
                length: 0,
                capacity,
                _permit: permit.split(cost_of(capacity)).expect("the costs add up"),
            });
        }
        Ok(RangeBuffer(buffers))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.pool.spare.lock().unwrap().clear();
    }
}

impl RangeBuffer {
    pub fn len(&self) -> usize {
        self.0.iter().map(|buffer| buffer.len()).sum()
    }

    pub fn is_full(&self) -> bool {
        self.0.iter().all(Buffer::is_full)
    }

    /// Takes as much as fits, and returns how much that was.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        for buffer in &mut self.0 {
            taken += buffer.fill(&bytes[taken..]);
        }
        taken
    }
}

impl Buffer {
    pub fn is_full(&self) -> bool {
        self.length == self.capacity
    }

    /// Takes as much as fits, and returns how much that was.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let taken = bytes.len().min(self.capacity - self.length);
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
        if let Some(mapping) = self.mapped.take() {
            self.pool.spare.lock().unwrap().push(mapping);
        }
    }
}
