//! Gets a file's bytes to a caller.
//!
//! | The file | Its bytes come from | Module |
//! | --- | --- | --- |
//! | Is stored | The disk | |
//! | Can be stored | Its download, while that runs | `downloads`, within `space` |
//! | Cannot be stored, or only a small range is wanted | A peer or the Hub | `passthrough` |
//!
//! Bytes are sent before the file is verified, but never all of them: `unverified` keeps track.
//! `peers` finds other nodes that have a file, and `lender` serves them. `upkeep` has the periodic
//! tasks.

mod downloads;
mod exposure;
mod lender;
mod passthrough;
mod peers;
mod remote;
mod space;
mod unverified;
mod upkeep;

use std::{net::IpAddr, ops::Range, sync::Arc};

use futures::{
    FutureExt, SinkExt, StreamExt,
    channel::mpsc,
    stream::{self, BoxStream},
};
use modelcache_manifest::{Error, FetchKey, PinnedFile, Reason, Result};
use modelcache_origin::mirror::{HubToken, Repo, Upstream};
use modelcache_store::{Store, blob::OpenBlob, hash::PIECE_BYTES};
use modelcache_transfer::{BlobReader, Checkpoint, Reading};
use modelcache_transport::file_server::Part;

use self::{downloads::Download, exposure::Claim, passthrough::Passing};
pub use self::{
    downloads::Downloads, lender::Lender, peers::Peers, space::HubSpace, unverified::Unverified,
    upkeep::Upkeep,
};
use super::{Caller, api::Failure, metadata::HubRevision};
use crate::cache::Cache;

/// A range up to this size does not wait for the file's download.
const SMALL_RANGE_BYTES: u64 = 8 << 20;
/// A file is downloaded once small ranges have taken this much of it.
const MAX_SAMPLED_BYTES: u64 = 64 << 20;
/// Callers get running downloads in parts, which together have about this size.
const ALL_PARTS_BYTES: u64 = 4 << 20;
const MIN_PART_BYTES: u64 = 16 << 10;
const MAX_PART_BYTES: u64 = 256 << 10;

pub struct Files {
    pub cache: Cache,
    pub upstream: Upstream,
    pub downloads: Arc<Downloads>,
    pub peers: Arc<Peers>,
    pub unverified: Arc<Unverified>,
    pub passing: Passing,
    /// Each caller that follows a download holds a reference, by which they are counted.
    pub followers: Arc<()>,
}

/// A file that a caller may read.
pub struct HubFile {
    key: FetchKey,
    repo: Repo,
    commit: String,
    pinned: PinnedFile,
    is_public: bool,
    /// The token to read it with at the Hub.
    token: Option<HubToken>,
}

#[derive(Clone, Debug)]
pub struct Wanted {
    pub range: Range<u64>,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    Whole,
    /// All from some byte on, as a client asks that resumes.
    Rest,
    Part,
}

/// One response's body, while it is produced.
struct Delivery {
    caller: IpAddr,
    file: Arc<HubFile>,
    /// Its range is what has not been sent yet.
    wanted: Wanted,
    parts: mpsc::Sender<Part>,
}

impl HubFile {
    pub fn size(&self) -> u64 {
        self.pinned.size.expect("the Hub lists every size")
    }

    fn source(&self) -> String {
        format!("hf://{}", self.repo)
    }
}

impl Wanted {
    pub fn whole(size: u64) -> Self {
        Self {
            range: 0..size,
            extent: Extent::Whole,
        }
    }

    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl Delivery {
    async fn send(&mut self, bytes: impl Into<bytes::Bytes>) {
        let bytes = bytes.into();
        self.wanted.range.start += bytes.len() as u64;
        // The receiver is dropped only together with this.
        let _ = self.parts.send(Part::Bytes(bytes)).await;
    }

    async fn send_rest(&mut self, file: std::fs::File) {
        let _ = self
            .parts
            .send(Part::File(file, self.wanted.range.clone()))
            .await;
    }
}

impl Files {
    /// A public file is read with no token unless those are throttled, so that one caller's wrong
    /// token does not fail a download that others wait for.
    pub(super) fn describe(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        pinned: PinnedFile,
    ) -> HubFile {
        let is_public = hub.info.is_public;
        let needs_token = !is_public || !self.upstream.paused_for(None).is_zero();
        HubFile {
            key: self.upstream.fetch_key(&pinned),
            repo: hub.repo.clone(),
            commit: hub.info.commit.clone(),
            pinned,
            is_public,
            token: caller.token.clone().filter(|_| needs_token),
        }
    }

    /// The stream ends with an error unless the caller may take what it has been sent as right.
    pub fn stream(
        self: Arc<Self>,
        caller: IpAddr,
        file: Arc<HubFile>,
        wanted: Wanted,
    ) -> BoxStream<'static, Result<Part, Failure>> {
        let (parts, received) = mpsc::channel(0);
        let mut delivery = Delivery {
            caller,
            file,
            wanted,
            parts,
        };
        let producing = async move { self.deliver(&mut delivery).await.err().map(Err) };
        let failure = producing.into_stream().filter_map(std::future::ready);
        stream::select(received.map(Ok), failure).boxed()
    }

    async fn deliver(&self, delivery: &mut Delivery) -> Result<(), Failure> {
        let metrics = &self.cache.metrics.hub;
        if let Some(blob) = self.stored(delivery.file.key).await {
            self.settle(delivery, &blob).await?;
            metrics.files_from_disk.inc();
            delivery.send_rest(data_of(&blob)?).await;
            return Ok(());
        }

        self.unverified.check(delivery)?;
        if let Some((download, reader)) = self.choose_download(delivery).await {
            metrics.files_from_downloads.inc();
            if self.follow(delivery, &download, &reader).await? {
                return Ok(());
            }
        }
        metrics.files_passed_through.inc();
        self.pass_through(delivery).await
    }

    /// Returns `None` if the bytes are to be passed through.
    async fn choose_download(&self, delivery: &Delivery) -> Option<(Download, BlobReader)> {
        let Delivery { file, wanted, .. } = delivery;
        let is_small_range = wanted.extent == Extent::Part
            && wanted.length() <= SMALL_RANGE_BYTES
            && file.size() > PIECE_BYTES as u64;
        if !is_small_range {
            let download = self.downloads.start(file);
            let reader = download.started().await?;
            return Some((download, reader));
        }

        let download = if self.unverified.sampled_bytes(file.key) >= MAX_SAMPLED_BYTES {
            self.downloads.start(file)
        } else {
            self.downloads.space.running.get(file.key)?
        };
        let has_range = |reader: &BlobReader| reader.readable_bytes() >= wanted.range.end;
        let reader = download.reader().filter(has_range)?;
        Some((download, reader))
    }

    /// Sends the bytes as the download gets them. Returns false if that has lost its room on the
    /// disk, so that the rest must be passed through.
    async fn follow(
        &self,
        delivery: &mut Delivery,
        download: &Download,
        reader: &BlobReader,
    ) -> Result<bool, Failure> {
        let followers = self.followers.clone();
        let mut own_claims = Vec::<Checkpoint>::new();
        let mut must_verify = delivery.wanted.extent != Extent::Part;
        while !delivery.wanted.range.is_empty() {
            let Range { start, end } = delivery.wanted.range;
            let share = ALL_PARTS_BYTES / Arc::strong_count(&followers) as u64;
            let part_bytes = share.clamp(MIN_PART_BYTES, MAX_PART_BYTES);
            let reading = reader.read(start..end.min(start + part_bytes)).await;
            let Ok(Reading::Unverified(bytes, checkpoint)) = reading else {
                must_verify = true;
                break;
            };
            if own_claims.last() != Some(&checkpoint) {
                own_claims.retain(|claim| claim.attempt != checkpoint.attempt);
                own_claims.push(checkpoint);
                must_verify |= self.unverified.record(delivery, Claim::Start(checkpoint));
            }
            delivery.send(bytes).await;
        }
        if !must_verify {
            self.end_unverified(delivery).await?;
            return Ok(true);
        }

        let Some(blob) = download.verified().await? else {
            if delivery.wanted.extent == Extent::Whole && !own_claims.is_empty() {
                delivery.wanted.extent = Extent::Rest;
            }
            return Ok(false);
        };
        self.settle(delivery, &blob).await?;
        self.unverified.check_own(own_claims, &blob).await?;
        delivery.send_rest(data_of(&blob)?).await;
        Ok(true)
    }

    /// Ends a range that does not complete the file. The file may have been verified while the
    /// range was on its way, and the record of the earlier ranges is then gone.
    async fn end_unverified(&self, delivery: &Delivery) -> Result<(), Failure> {
        match self.stored(delivery.file.key).await {
            Some(blob) => self.settle(delivery, &blob).await,
            None => self.unverified.check(delivery),
        }
    }

    async fn stored(&self, key: FetchKey) -> Option<Arc<OpenBlob>> {
        let open = move |store: &Store| {
            let blob = store.blobs().stored(key)?;
            store.endpoint().note_use(key);
            store.blobs().pieces(blob.sha256).open().ok()
        };
        self.cache.with_store(open).await.map(Arc::new)
    }

    /// Fails if the caller may have wrong bytes from earlier responses.
    async fn settle(&self, delivery: &Delivery, blob: &Arc<OpenBlob>) -> Result<(), Failure> {
        self.unverified.settle(delivery.file.key, blob).await;
        self.unverified.check(delivery)
    }
}

fn data_of(blob: &OpenBlob) -> Result<std::fs::File> {
    blob.data.try_clone().map_err(unreadable)
}

fn unreadable(error: std::io::Error) -> Error {
    let message = format!("cannot open the stored file: {error}; try again");
    Error::new(Reason::CacheUnusable, message)
}
