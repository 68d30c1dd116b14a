//! Holds the Hub's files to the policies that bind a caller.
//!
//! A large file's signed digest is compared with the one in the Hub's listing, which the download
//! must meet in any case. A small file has no SHA-256 there, so it is read before it is sent.

use std::{
    num::NonZero,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
    time::{Duration, Instant, UNIX_EPOCH},
};

use futures::TryStreamExt;
use lru::LruCache;
use modelcache_manifest::{
    Digest, Error, Evidence, PinnedFile, Policy, Reason, Result, SealedFile,
    signature::{MAX_SIGNATURE_BYTES, SIGNATURE_FILE, SignedFiles, Unusable},
};
use modelcache_origin::mirror::Entry;
use modelcache_transfer::task::blocking;
use modelcache_transport::file_server::Part;
use tokio::sync::{OnceCell, Semaphore};

use super::{Api, Failure};
use crate::hub::{Caller, files::Wanted, metadata::HubRevision};

const MAX_COMMITS: NonZero<usize> = NonZero::new(64).unwrap();
const MAX_DIGESTS: NonZero<usize> = NonZero::new(65_536).unwrap();
/// A commit never changes, but a certificate expires.
const CHECK_AGAIN_AFTER: Duration = Duration::from_secs(600);
/// The Hub keeps no file of more than 10 MiB in git itself.
const MAX_READ_BYTES: u64 = MAX_SIGNATURE_BYTES as u64;
const READS_AT_ONCE: usize = 8;

type Checked = Arc<OnceCell<Result<Arc<SignedFiles>>>>;

/// What has been checked already.
pub struct Approvals {
    /// By a hash of the repository, the commit and the policy.
    signatures: Mutex<LruCache<Digest, (Instant, Checked)>>,
    /// The SHA-256 of small files, by their ETags.
    digests: Mutex<LruCache<String, Digest>>,
    reads: Semaphore,
}

impl Default for Approvals {
    fn default() -> Self {
        Self {
            signatures: Mutex::new(LruCache::new(MAX_COMMITS)),
            digests: Mutex::new(LruCache::sparse(MAX_DIGESTS)),
            reads: Semaphore::new(READS_AT_ONCE),
        }
    }
}

impl Approvals {
    fn signature_of(&self, hub: &HubRevision, policy: &Policy) -> Checked {
        let policy = serde_json::to_string(policy).expect("a policy is plain data");
        let key = Digest::of_fields([&hub.repo.to_string(), &hub.info.commit, &policy]);
        let mut signatures = self.signatures.lock().unwrap();
        let new = || (Instant::now(), Checked::default());
        let entry = signatures.get_or_insert_mut(key, new);
        if entry.0.elapsed() > CHECK_AGAIN_AFTER {
            *entry = new();
        }
        entry.1.clone()
    }
}

impl Api {
    pub(super) async fn approve_file(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        entry: &Entry,
    ) -> Result<(), Failure> {
        for policy in &caller.policies {
            let file = entry.pinned()?;
            policy.judge_name(&file.path).map_err(Failure::forbidden)?;
            if policy.signers.is_none() {
                continue;
            }
            let signed = self.signed_files(caller, hub, policy).await?;
            let sha256 = match file.sha256() {
                Some(digest) => digest,
                None => self.digest_of(caller, hub, entry).await?,
            };
            let size = file.size.unwrap_or(u64::MAX);
            let path = file.path;
            let outcome = policy.judge_file(&signed, &SealedFile { path, size, sha256 });
            outcome.map_err(Failure::forbidden)?;
        }
        Ok(())
    }

    async fn signed_files(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        policy: &Arc<Policy>,
    ) -> Result<Arc<SignedFiles>, Failure> {
        let check = async || {
            let evidence = self.evidence(caller, hub).await?;
            let policy = policy.clone();
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let verify = move || policy.signed_files(&evidence, now).map(Arc::new);
            Ok::<_, Failure>(blocking(verify).await)
        };
        let checked = self.approvals.signature_of(hub, policy);
        let outcome = checked.get_or_try_init(check).await?;
        outcome.clone().map_err(Failure::forbidden)
    }

    async fn evidence(&self, caller: &Caller, hub: &HubRevision) -> Result<Evidence, Failure> {
        let mut evidence = Evidence::default();
        let entry = self.metadata.entry(caller, hub, SIGNATURE_FILE).await?;
        match entry
            .filter(Entry::is_file)
            .map(|it| it.pinned())
            .transpose()?
        {
            Some(file) if file.size > Some(MAX_READ_BYTES) => {
                evidence.unusable = Some(Unusable::TooLarge);
            }
            Some(file) => evidence.add_file(&self.read(caller, hub, file).await?),
            None => {}
        }
        Ok(evidence)
    }

    async fn digest_of(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        entry: &Entry,
    ) -> Result<Digest, Failure> {
        let digests = &self.approvals.digests;
        if let Some(digest) = digests.lock().unwrap().get(entry.etag()) {
            return Ok(*digest);
        }
        let file = entry.pinned()?;
        if file.size > Some(MAX_READ_BYTES) {
            let message = format!(
                "the Hub gives no SHA-256 for {}, which has more than 16 MiB; declare the model",
                file.path
            );
            return Err(Failure::forbidden(Error::new(
                Reason::PolicyUnchecked,
                message,
            )));
        }
        let content = self.read(caller, hub, file).await?;
        let digest = blocking(move || Digest::of(content)).await;
        digests.lock().unwrap().put(entry.etag().into(), digest);
        Ok(digest)
    }

    /// Reads a small file as a caller would, so it is verified, cached and shared with peers.
    async fn read(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        file: PinnedFile,
    ) -> Result<Vec<u8>, Failure> {
        let _slot = self.approvals.reads.acquire().await;
        let file = Arc::new(self.files.describe(caller, hub, file));
        let wanted = Wanted::whole(file.size());
        let mut content = Vec::new();
        if wanted.length() == 0 {
            return Ok(content);
        }
        let mut parts = self.files.clone().stream(caller.address, file, wanted);
        while let Some(part) = parts.try_next().await? {
            content.extend(blocking(move || bytes_of(part)).await?);
        }
        Ok(content)
    }
}

fn bytes_of(part: Part) -> Result<Vec<u8>> {
    let (file, range) = match part {
        Part::Bytes(bytes) => return Ok(bytes.into()),
        Part::File(file, range) => (file, range),
    };
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start)
        .map_err(|error| {
            let message = format!("cannot read the stored file: {error}; try again");
            Error::new(Reason::CacheUnusable, message)
        })?;
    Ok(bytes)
}
