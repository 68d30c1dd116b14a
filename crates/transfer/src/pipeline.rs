//! Hashes a file's pieces in order, and then writes them. The stages overlap, each on its own pool.
//!
//! SHA-256 is serial and the slowest step, so its stage does little else. It also computes a CRC
//! that the origin stated, since another thread would have to read the piece from memory again. A
//! slower checksum has a stage of its own.

use modelcache_manifest::{Error, Reason, Result};
use modelcache_store::{
    blob::Partial,
    hash::{Checksummer, FileHasher, Midstate},
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    buffers::Buffer,
    resources::Resources,
    task::{join, spawn_owned},
};

struct Item {
    offset: u64,
    bytes: Buffer,
    /// SHA-256's state after the piece, where that is known.
    after: Option<Midstate>,
}

/// Its queues need no bound, since every piece in them holds a part of the memory budget.
pub struct Pipeline {
    input: UnboundedSender<Item>,
    hashing: AbortOnDropHandle<Result<FileHasher>>,
    checksumming: Option<AbortOnDropHandle<Result<Checksummer>>>,
    writing: AbortOnDropHandle<Result<Partial>>,
    length: u64,
}

/// A stage's queue closes only when a write has failed. [`Pipeline::finish`] has the real cause.
fn send(queue: &UnboundedSender<Item>, item: Item) -> Result<()> {
    queue
        .send(item)
        .map_err(|_| Error::new(Reason::CacheUnusable, "a write failed"))
}

impl Pipeline {
    /// `on_written` is called after each full piece is written.
    pub fn start(
        resources: &Resources,
        mut hasher: FileHasher,
        partial: Partial,
        on_written: impl Fn(&Partial) + Send + 'static,
    ) -> Self {
        let length = partial.length();

        let (to_writing, queue) = unbounded_channel();
        let write = move |partial: &mut Partial, item: Item| {
            partial.write(item.offset, &item.bytes, item.after)?;
            if item.after.is_some() {
                on_written(partial);
            }
            Ok(())
        };
        let writing = spawn_owned(
            resources
                .writing
                .clone()
                .run_in_order(queue, partial, write),
        );

        let slow_checksummer = hasher
            .checksummer
            .take_if(|checksummer| checksummer.is_slow());
        let (after_hashing, checksumming) = match slow_checksummer {
            None => (to_writing, None),
            Some(checksummer) => {
                let (to_checksumming, queue) = unbounded_channel();
                let checksum = move |checksummer: &mut Checksummer, item: Item| {
                    checksummer.update(&item.bytes);
                    send(&to_writing, item)
                };
                let stage = resources
                    .hashing
                    .clone()
                    .run_in_order(queue, checksummer, checksum);
                (to_checksumming, Some(spawn_owned(stage)))
            }
        };

        let (input, queue) = unbounded_channel();
        let hash = move |hasher: &mut FileHasher, mut item: Item| {
            item.after = hasher.add_verified(&item.bytes, item.after);
            send(&after_hashing, item)
        };
        let hashing = spawn_owned(resources.hashing.clone().run_in_order(queue, hasher, hash));

        Self {
            input,
            hashing,
            checksumming,
            writing,
            length,
        }
    }

    /// The offset of the next piece.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Adds the next piece. It fails once a write has failed.
    pub fn push(&mut self, bytes: Buffer) -> Result<()> {
        self.push_item(bytes, None)
    }

    /// Adds a piece that the caller has verified to lead to `after`. It is not hashed again.
    pub fn push_verified(&mut self, bytes: Buffer, after: Midstate) -> Result<()> {
        self.push_item(bytes, Some(after))
    }

    fn push_item(&mut self, bytes: Buffer, after: Option<Midstate>) -> Result<()> {
        let offset = self.length;
        self.length += bytes.len() as u64;
        send(
            &self.input,
            Item {
                offset,
                bytes,
                after,
            },
        )
    }

    /// Waits until all that was pushed is written.
    pub async fn finish(self) -> Result<(FileHasher, Partial)> {
        drop(self.input);
        let partial = join(self.writing).await?;
        let mut hasher = join(self.hashing).await?;
        if let Some(checksumming) = self.checksumming {
            hasher.checksummer = Some(join(checksumming).await?);
        }
        Ok((hasher, partial))
    }
}
