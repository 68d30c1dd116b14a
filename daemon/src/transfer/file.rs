//! One file, from the claim on it to its place in the store.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Digest, Origin, PinnedFile, Problem, Reason, Result};
use tokio_util::sync::CancellationToken;

use super::{
    pipeline::Pipeline,
    reader::Reader,
    verdict::{Verdict, judge},
};
use crate::{
    blocking,
    hashing::{FileHasher, Hashed},
    store::{Claim, Partial, Provenance, Store},
};

/// A file lock cannot be awaited, so it is polled.
const CLAIM_POLL: Duration = Duration::from_millis(50);

pub struct FileFetch<'a> {
    pub store: &'a Store,
    pub file: &'a PinnedFile,
    pub fetch_key: Digest,
    pub sealed: Option<Digest>,
    pub origin: &'a Origin,
    pub reader: Arc<Reader>,
    pub stop: &'a CancellationToken,
}

pub fn stopped() -> Problem {
    Problem::new(Reason::Internal, "the download was stopped; it goes on from here when it is asked for again")
}

/// The stored file, unless the seal says that this revision has other bytes.
pub fn held(store: &Store, fetch_key: Digest, sealed: Option<Digest>) -> Option<Provenance> {
    store.held(fetch_key).filter(|held| sealed.is_none_or(|sealed| sealed == held.sha256))
}

impl FileFetch<'_> {
    pub async fn run(&self) -> Result<Provenance> {
        let claim = self.stop.run_until_cancelled(self.claim()).await.ok_or_else(stopped)??;
        let (store, fetch_key, sealed) = (self.store.clone(), self.fetch_key, self.sealed);
        if let Some(held) = blocking(move || held(&store, fetch_key, sealed)).await {
            self.reader.progress.set(held.size);
            return Ok(held);
        }
        let (size, resumable) = (self.file.size, self.reader.joinable);
        let (Hashed { size, sha256, .. }, partial) =
            self.read(blocking(move || claim.open(size, resumable)).await?).await?;
        self.reader.progress.set(size);
        let fetched_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let provenance =
            Provenance { sha256, size, origin: self.origin.to_string(), path: self.file.path.clone(), fetched_at };
        blocking(move || partial.commit(&provenance).map(|()| provenance)).await
    }

    async fn claim(&self) -> Result<Claim> {
        loop {
            let (store, fetch_key) = (self.store.clone(), self.fetch_key);
            if let Some(claim) = blocking(move || store.try_claim(fetch_key)).await? {
                return Ok(claim);
            }
            tokio::time::sleep(CLAIM_POLL).await;
        }
    }

    async fn read(&self, mut partial: Partial) -> Result<(Hashed, Partial)> {
        let (mut rejected, mut restarts) = (Vec::new(), 0);
        loop {
            let mut pipeline = self.resume(partial).await?;
            let read = self.stop.run_until_cancelled(self.reader.read(&mut pipeline)).await;
            let hashed;
            (hashed, partial) = pipeline.finish().await?;
            let outcome = match read.ok_or_else(stopped)? {
                Ok(end) => match judge(self.file, self.sealed, &hashed, end, &rejected) {
                    Verdict::Accept => return Ok((hashed, partial)),
                    Verdict::Refuse(problem) => Err(problem),
                    Verdict::ReadAgain(why) => {
                        tracing::warn!("reading {} again: {why}", self.file.path);
                        rejected.push(hashed.sha256);
                        Ok(())
                    }
                },
                Err(problem) if problem.reason == Reason::SourceChanged => Err(problem),
                // What has arrived is kept for the next run.
                Err(problem) if self.reader.joinable => return Err(problem),
                Err(problem) => {
                    restarts += 1;
                    self.stop
                        .run_until_cancelled(self.reader.patience.after(problem, restarts))
                        .await
                        .ok_or_else(stopped)?
                }
            };
            partial = blocking(move || partial.clear().map(|()| partial)).await?;
            outcome?;
        }
    }

    async fn resume(&self, mut partial: Partial) -> Result<Pipeline> {
        let (hasher, reader, stop) = (FileHasher::new(self.file), self.reader.clone(), self.stop.clone());
        reader.progress.set(0);
        let resumed = blocking(move || {
            let found = |length| {
                reader.progress.set(length);
                !stop.is_cancelled()
            };
            partial.resume(hasher, found).map(|hasher| (hasher, partial))
        });
        resumed.await.map(|(hasher, partial)| Pipeline::start(hasher, partial))
    }
}
