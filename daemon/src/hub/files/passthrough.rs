//! Sends bytes that are not stored here, as they come from a peer or from the Hub.
//!
//! A file that is sent to its end is hashed from its start, also if the caller resumes it.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use futures::TryStreamExt;
use modelcache_manifest::{Digest, Error, Reason};
use modelcache_store::hash::{FileHasher, Midstate, PIECE_BYTES};
use modelcache_transfer::{Checkpoint, task::blocking};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Delivery, Extent, Files, SMALL_RANGE_BYTES, exposure::Claim, remote::RemoteFile};
use crate::hub::api::Failure;

/// Each takes up to 24 MiB.
const MAX_LONG_READINGS: usize = 8;
const MAX_SHORT_READING_BYTES: usize = 64 << 20;

/// Bounds the memory of the bytes that are passed through. Short readings never wait for long ones.
pub struct Passing {
    long: Semaphore,
    short_bytes: Semaphore,
}

impl Default for Passing {
    fn default() -> Self {
        Self {
            long: Semaphore::new(MAX_LONG_READINGS),
            short_bytes: Semaphore::new(MAX_SHORT_READING_BYTES),
        }
    }
}

impl Passing {
    async fn admit(&self, bytes: u64) -> SemaphorePermit<'_> {
        let permit = if bytes <= SMALL_RANGE_BYTES {
            self.short_bytes.acquire_many(bytes as u32).await
        } else {
            self.long.acquire().await
        };
        permit.expect("the semaphores are never closed")
    }
}

/// Hashes a file in order, and compares earlier claims with it.
struct Audit {
    hasher: FileHasher,
    claims: Vec<Claim>,
    are_claims_right: bool,
}

impl Audit {
    /// A sample never spans two chunks, since all are cut at the same offsets.
    fn add(&mut self, chunk: &[u8]) {
        let offset = self.hasher.size();
        for claim in &self.claims {
            if let Claim::Sample(range, digest) = claim
                && (offset..offset + chunk.len() as u64).contains(&range.start)
            {
                let bytes = &chunk[(range.start - offset) as usize..(range.end - offset) as usize];
                self.are_claims_right &= Digest::of(bytes) == *digest;
            }
        }
        for piece in chunk.chunks(PIECE_BYTES) {
            if let Some(state) = self.hasher.add(piece) {
                self.compare_starts(state);
            }
        }
    }

    fn compare_starts(&mut self, state: Midstate) {
        let pieces = self.pieces();
        for claim in &self.claims {
            if let Claim::Start(sent) = claim {
                self.are_claims_right &= sent.pieces != pieces || sent.state == state;
            }
        }
    }

    fn pieces(&self) -> u64 {
        self.hasher.size() / PIECE_BYTES as u64
    }
}

impl Files {
    pub(super) async fn pass_through(&self, delivery: &mut Delivery) -> Result<(), Failure> {
        let remote = Arc::new(RemoteFile::locate(self, delivery.file.clone()).await?);
        if delivery.wanted.extent == Extent::Part {
            // An empty rest is left by a download that was to verify the file, and has stopped.
            if !delivery.wanted.range.is_empty() && !self.pass_part(delivery, &remote).await? {
                return self.end_unverified(delivery).await;
            }
            if let Some(blob) = self.downloads.start(&delivery.file).verified().await? {
                return self.settle(delivery, &blob).await;
            }
        }
        self.pass_while_hashing(delivery, &remote).await?;
        self.unverified.check(delivery)
    }

    /// Returns whether the file must be verified before the response ends.
    async fn pass_part(
        &self,
        delivery: &mut Delivery,
        remote: &Arc<RemoteFile>,
    ) -> Result<bool, Error> {
        let _memory = self.passing.admit(delivery.wanted.length()).await;
        let mut chunks = remote.chunks(delivery.wanted.range.clone());
        let mut must_verify = false;
        while let Some((range, bytes)) = chunks.try_next().await? {
            let hashed = bytes.clone();
            let claim = Claim::Sample(range, blocking(move || Digest::of(hashed)).await);
            must_verify |= self.unverified.record(delivery, claim);
            delivery.send(bytes).await;
        }
        Ok(must_verify)
    }

    /// Reads the whole file, and sends what the caller still lacks. Fails if the file is wrong.
    async fn pass_while_hashing(
        &self,
        delivery: &mut Delivery,
        remote: &Arc<RemoteFile>,
    ) -> Result<(), Error> {
        let file = delivery.file.clone();
        let _memory = self.passing.admit(file.size()).await;
        let attempt = fastrand::u64(..);
        let mut own_claim = None;
        let mut audit = Audit {
            hasher: FileHasher::new(&file.pinned, None),
            claims: self.unverified.claims(file.key),
            are_claims_right: true,
        };

        let mut chunks = remote.chunks(0..file.size());
        let mut last_part = Bytes::new();
        while let Some((range, bytes)) = chunks.try_next().await? {
            let part = overlap(&bytes, &range, &delivery.wanted.range);
            audit = blocking(move || {
                audit.add(&bytes);
                audit
            })
            .await;
            if range.end == file.size() {
                last_part = part;
            } else if !part.is_empty() {
                let claim = Claim::Start(Checkpoint {
                    attempt,
                    pieces: audit.pieces(),
                    state: audit.hasher.state(),
                });
                self.unverified.record(delivery, claim.clone());
                own_claim = Some(claim);
                delivery.send(part).await;
            }
        }

        if !audit.hasher.finish().matches(&file.pinned.check) {
            self.cache.metrics.transfer.wrong_files.inc();
            self.unverified.note_wrong(file.key).await;
            let message = format!(
                "{} has failed its digest; download it again",
                file.pinned.path
            );
            return Err(Error::new(Reason::DigestMismatch, message));
        }
        if audit.are_claims_right {
            audit.claims.extend(own_claim);
            self.unverified.note_right(file.key, &audit.claims);
        } else {
            self.unverified.note_wrong(file.key).await;
        }
        delivery.send(last_part).await;
        Ok(())
    }
}

/// The part of `bytes` that is wanted. They are the file's bytes in `range`.
fn overlap(bytes: &Bytes, range: &Range<u64>, wanted: &Range<u64>) -> Bytes {
    let index = |offset: u64| (offset.clamp(range.start, range.end) - range.start) as usize;
    bytes.slice(index(wanted.start)..index(wanted.end))
}
