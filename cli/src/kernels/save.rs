//! Runs beside the server. It uploads the folder after a miss, and empties it if the server keeps
//! failing after a hit.

use std::{ops::Range, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use modelcache_compile_folder::{Listing, clear};
use modelcache_manifest::{
    Digest, Error, ModelKey, Offer, Reason, Result, Seal, SealedFile,
    compile_cache::{ARCHIVE, FOLDER},
};
use modelcache_proto::fleet::{
    AdviseRequest, FileRange, UploadGrant, advise_response::Advice,
    compile_caches_client::CompileCachesClient,
};
use modelcache_transfer::task::blocking;
use modelcache_transport::Remote;
use sha2::{Digest as _, Sha256};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep, timeout},
};

use super::{connect, timed_out};
use crate::{
    args::SaveKernelsArgs,
    commands::rpc,
    upload::{Content, Tally, Upload, call},
};

const RETRY_DELAY: Duration = Duration::from_secs(5);
/// How many uploads may fail because the folder has changed.
const MAX_CHANGED_UPLOADS: u32 = 5;
const CHUNK_BYTES: u64 = 512 << 10;
/// Once the server has ended, this is how long the control plane may take to let the upload begin.
const LAST_WAIT: Duration = Duration::from_secs(5);
const LAST_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// It is within a pod's default grace period.
const LAST_UPLOAD_LIMIT: Duration = Duration::from_secs(25);

pub async fn run(args: SaveKernelsArgs) -> Result<()> {
    let terminate = || signal(SignalKind::terminate()).map_err(crate::cannot_start);
    let mut idling = terminate()?;
    // After a bug the container idles too, since its exit would take the pod out of service.
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    match tokio::spawn(until_terminated(args, terminate()?)).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => tracing::error!("{error}"),
        Err(_panic) => {}
    }
    idling.recv().await;
    Ok(())
}

async fn until_terminated(args: SaveKernelsArgs, mut terminate: Signal) -> Result<()> {
    let mut saver = Saver::new(connect(&args.daemon)?);
    tokio::select! {
        () = saver.follow_advice() => {
            terminate.recv().await;
        }
        _ = terminate.recv() => {
            if args.after_server {
                saver.last_wait_ends_at = Some(Instant::now() + LAST_WAIT);
                saver.quiet = None;
                let _ = timeout(LAST_UPLOAD_LIMIT, saver.follow_advice()).await;
            }
        }
    }
    Ok(())
}

struct Saver {
    daemon: Remote,
    quiet: Option<QuietFolder>,
    has_cleared: bool,
    changed_uploads: u32,
    /// Why it gives up. It is sent with the next question.
    failure: Option<Error>,
    /// The last transient error, so that the log does not repeat it.
    logged: Option<Error>,
    /// It is set once the server has ended.
    last_wait_ends_at: Option<Instant>,
}

struct QuietFolder {
    listing: Arc<Listing>,
    /// It is `None` until this pod has its turn, since only then is the folder read.
    sha256: Option<Digest>,
}

enum Next {
    AskAfter(Duration),
    Stop(String),
}

const AT_ONCE: Next = Next::AskAfter(Duration::ZERO);

impl Saver {
    fn new(daemon: Remote) -> Self {
        Self {
            daemon,
            quiet: None,
            has_cleared: false,
            changed_uploads: 0,
            failure: None,
            logged: None,
            last_wait_ends_at: None,
        }
    }

    async fn follow_advice(&mut self) {
        loop {
            let next = self.step().await;
            let mut delay = match next.unwrap_or_else(|error| self.after_failure(error)) {
                Next::AskAfter(delay) => delay,
                Next::Stop(cause) => return tracing::info!("nothing more to do: {cause}"),
            };
            if let Some(end) = self.last_wait_ends_at.filter(|_| !delay.is_zero()) {
                if Instant::now() >= end {
                    return;
                }
                delay = LAST_POLL_INTERVAL;
            }
            sleep(delay).await;
        }
    }

    fn after_failure(&mut self, error: Error) -> Next {
        if self.logged.as_ref() != Some(&error) {
            tracing::warn!("{error}");
            self.logged = Some(error.clone());
        }
        self.quiet = None;

        let has_changed = matches!(error.reason, Reason::SourceChanged | Reason::DigestMismatch);
        self.changed_uploads += u32::from(has_changed);
        let may_pass = matches!(
            error.reason,
            Reason::ControlPlaneUnavailable | Reason::TimedOut
        ) || (has_changed && self.changed_uploads < MAX_CHANGED_UPLOADS);
        if may_pass {
            Next::AskAfter(RETRY_DELAY)
        } else if self.failure.replace(error).is_none() {
            AT_ONCE
        } else {
            Next::Stop("the failure cannot be reported".into())
        }
    }

    async fn step(&mut self) -> Result<Next> {
        match self.ask().await? {
            Advice::WaitSeconds(seconds) => Ok(Next::AskAfter(Duration::from_secs(seconds.into()))),
            Advice::QuietSeconds(seconds) => {
                self.await_quiet(Duration::from_secs(seconds.into())).await
            }
            Advice::Upload(grant) => self.upload(grant).await.map(|()| AT_ONCE),
            Advice::Clear(_) => {
                tracing::warn!("emptying the folder, since the server keeps failing");
                blocking(|| clear(Path::new(FOLDER))).await?;
                self.has_cleared = true;
                Ok(AT_ONCE)
            }
            Advice::Stop(cause) => Ok(Next::Stop(cause)),
        }
    }

    async fn ask(&self) -> Result<Advice> {
        let request = AdviseRequest {
            quiet_bytes: self.quiet.as_ref().map(|quiet| quiet.listing.tar_bytes()),
            has_cleared: self.has_cleared,
            failure: self.failure.iter().map(Error::to_string).collect(),
        };
        let mut client = CompileCachesClient::new(self.daemon.channel());
        let asking = timeout(RETRY_DELAY, rpc::call(&self.daemon, client.advise(request)));
        let no_answer = |_| timed_out(format!("{} does not answer", self.daemon));
        let response = asking.await.map_err(no_answer)??;
        let unknown = || Advice::Stop("the advice is of a later release".into());
        Ok(response.advice.unwrap_or_else(unknown))
    }

    /// Notes the folder as quiet, if it has content and stays the same for `time`.
    async fn await_quiet(&mut self, time: Duration) -> Result<Next> {
        let before = list().await?;
        let fingerprint = before
            .filter(Listing::has_content)
            .map(|it| it.fingerprint());
        if fingerprint.is_none() {
            return Ok(match time {
                Duration::ZERO => Next::Stop("the server has compiled nothing".into()),
                _ => Next::AskAfter(2 * RETRY_DELAY),
            });
        }
        // The control plane has not seen the server's end yet, after which no wait is needed.
        if self.last_wait_ends_at.is_some() && !time.is_zero() {
            return Ok(Next::AskAfter(time));
        }

        sleep(time).await;
        let after = list().await?;
        let unchanged = after.filter(|after| Some(after.fingerprint()) == fingerprint);
        self.quiet = unchanged.map(|listing| QuietFolder {
            listing: Arc::new(listing),
            sha256: None,
        });
        Ok(AT_ONCE)
    }

    /// The first call only hashes the archive. That may outlast the grant, so another is asked for.
    async fn upload(&mut self, grant: UploadGrant) -> Result<()> {
        let Some(quiet) = &mut self.quiet else {
            return Ok(());
        };
        let listing = quiet.listing.clone();
        let Some(sha256) = quiet.sha256 else {
            quiet.sha256 = Some(blocking(move || hash(&listing)).await?);
            return Ok(());
        };

        let archive = SealedFile {
            path: ARCHIVE.parse()?,
            size: listing.tar_bytes(),
            sha256,
        };
        let offer = Offer {
            seal: Seal {
                files: vec![archive],
            },
            original: None,
            evidence: Default::default(),
        };
        let upload = Upload {
            model: &ModelKey::parse_stored(&grant.namespace, &grant.name)?,
            offer: &offer,
            content: listing.clone(),
            check_unchanged: &|| check_unchanged(&listing),
        };
        call::run(&upload, &self.daemon, Some(grant), &mut Tally::default()).await?;
        tracing::info!("uploaded {} bytes", listing.tar_bytes());
        self.quiet = None;
        Ok(())
    }
}

/// It is `None` if the folder has changed while it was listed.
async fn list() -> Result<Option<Listing>> {
    match blocking(|| Listing::of(Path::new(FOLDER))).await {
        Err(error) if error.reason == Reason::SourceChanged => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn check_unchanged(listing: &Listing) -> Result<()> {
    if Listing::of(Path::new(FOLDER))?.fingerprint() == listing.fingerprint() {
        return Ok(());
    }
    let message = "the folder has changed during the upload";
    Err(Error::new(Reason::SourceChanged, message))
}

fn chunks(listing: &Listing, range: Range<u64>) -> impl Iterator<Item = Result<Vec<u8>>> {
    let end = range.end;
    let starts = range.step_by(CHUNK_BYTES as usize);
    starts.map(move |start| listing.read(start..end.min(start + CHUNK_BYTES)))
}

fn hash(listing: &Listing) -> Result<Digest> {
    let mut hasher = Sha256::new();
    for chunk in chunks(listing, 0..listing.tar_bytes()) {
        hasher.update(chunk?);
    }
    Ok(Digest(hasher.finalize().into()))
}

impl Content for Listing {
    fn send(&self, range: &FileRange, send: &mut dyn FnMut(Bytes) -> bool) -> Result<()> {
        for chunk in chunks(self, range.start..range.end.min(self.tar_bytes())) {
            if !send(chunk?.into()) {
                break;
            }
        }
        Ok(())
    }
}
