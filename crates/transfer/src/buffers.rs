//! The memory that pieces wait in, and the budgets that bound it.

use std::{
    ops::Deref,
    sync::{Arc, Mutex},
};

use memmap2::MmapMut;
use modelcache_manifest::{Error, Reason, Result};
use modelcache_store::hash::PIECE_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A piece up to this size is not worth a pooled mapping.
const SMALL_BYTES: usize = 128 << 10;

/// Memory mappings are reused while a batch runs, and returned to the system when it ends.
#[derive(Default)]
pub struct BufferPool {
    spare: Mutex<Vec<MmapMut>>,
}

/// A bound on the buffers of one purpose.
pub struct Budget {
    pool: Arc<BufferPool>,
    bytes: Arc<Semaphore>,
}

/// The memory for one piece.
pub struct Buffer {
    pool: Arc<BufferPool>,
    /// If there is no mapping, the bytes are in `small`.
    mapped: Option<MmapMut>,
    small: Vec<u8>,
    length: usize,
    capacity: usize,
    permit: Option<OwnedSemaphorePermit>,
}

impl BufferPool {
    pub fn budget(self: &Arc<Self>, bytes: usize) -> Budget {
        Budget {
            pool: self.clone(),
            bytes: Arc::new(Semaphore::new(bytes)),
        }
    }

    /// Makes a buffer that counts against no budget.
    pub fn buffer(self: &Arc<Self>, capacity: usize) -> Result<Buffer> {
        let (mapped, small) = if capacity <= SMALL_BYTES {
            (None, vec![0; capacity])
        } else {
            (Some(self.mapping()?), Vec::new())
        };
        Ok(Buffer {
            pool: self.clone(),
            mapped,
            small,
            length: 0,
            capacity,
            permit: None,
        })
    }

    pub fn release_spare(&self) {
        self.spare.lock().unwrap().clear();
    }

    fn mapping(&self) -> Result<MmapMut> {
        if let Some(spare) = self.spare.lock().unwrap().pop() {
            return Ok(spare);
        }
        let mapping = MmapMut::map_anon(PIECE_BYTES).map_err(|error| {
            let message = format!("no memory for a download: {error}");
            Error::new(Reason::Internal, message)
        })?;
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(mapping)
    }
}

fn cost_of(capacity: usize) -> u32 {
    if capacity <= SMALL_BYTES {
        capacity as u32
    } else {
        PIECE_BYTES as u32
    }
}

impl Budget {
    /// Waits for room. Callers are served in order.
    pub async fn buffer(&self, capacity: usize) -> Result<Buffer> {
        let room = self.bytes.clone().acquire_many_owned(cost_of(capacity));
        let permit = room.await.expect("the semaphore is never closed");
        self.buffer_with(permit, capacity)
    }

    pub fn has_room_for_a_piece(&self) -> bool {
        self.free_bytes() >= PIECE_BYTES
    }

    pub fn free_bytes(&self) -> usize {
        self.bytes.available_permits()
    }

    /// Takes bytes out of the budget until the permit is dropped, if there is room now.
    pub fn try_reserve(&self, bytes: u32) -> Option<OwnedSemaphorePermit> {
        self.bytes.clone().try_acquire_many_owned(bytes).ok()
    }

    /// Returns `None` if there is no room now.
    pub fn try_buffer(&self, capacity: usize) -> Option<Buffer> {
        let room = self.try_reserve(cost_of(capacity))?;
        self.buffer_with(room, capacity).ok()
    }

    fn buffer_with(&self, permit: OwnedSemaphorePermit, capacity: usize) -> Result<Buffer> {
        let mut buffer = self.pool.buffer(capacity)?;
        buffer.permit = Some(permit);
        Ok(buffer)
    }
}

impl Buffer {
    /// Takes as much as fits, and returns how much that was.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let taken = bytes.len().min(self.capacity - self.length);
        let start = self.length;
        self.memory()[start..][..taken].copy_from_slice(&bytes[..taken]);
        self.length += taken;
        taken
    }

    /// Has `read` fill the whole buffer.
    pub fn fill_with(&mut self, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        read(self.memory())?;
        self.length = self.capacity;
        Ok(())
    }

    fn memory(&mut self) -> &mut [u8] {
        &mut self.mapped.as_deref_mut().unwrap_or(&mut self.small)[..self.capacity]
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
