//! Sends an offer's files to a fleet or a cluster.
//!
//! [`destination`] writes the model and gets a grant from the control plane. [`call`] then streams
//! the files to the daemon that the grant names. [`hash`] makes the offer of a folder.

pub mod call;
pub mod destination;
pub mod hash;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use modelcache_manifest::{Error, ModelKey, Offer, Reason, Result, human};
use modelcache_origin::{backoff, local::LocalFile};
use modelcache_proto::fleet::FileRange;
use serde::Serialize;

use self::destination::Destination;

/// How long an upload is tried again while a server restarts, and nothing gets through.
const RETRY_FOR: Duration = Duration::from_secs(60);

/// What the attempts of an upload have achieved.
#[derive(Default)]
pub struct Tally {
    has_reached_daemon: bool,
    sent_bytes: u64,
}

/// The bytes of an offer's files.
pub trait Content: Send + Sync {
    /// Passes the range to `send` in chunks, until that returns false. It blocks.
    fn send(&self, range: &FileRange, send: &mut dyn FnMut(Bytes) -> bool) -> Result<()>;
}

/// The files are in the offer's order.
impl Content for Vec<LocalFile> {
    fn send(&self, range: &FileRange, send: &mut dyn FnMut(Bytes) -> bool) -> Result<()> {
        let file = self.get(range.file as usize).ok_or_else(|| {
            let message = "the daemon asks for a file that was not offered";
            Error::new(Reason::ControlPlaneUnavailable, message)
        })?;
        let mut reader = file.reader(range.start..range.end)?;
        while let Some(chunk) = reader.next_chunk()? {
            if !send(chunk) {
                break;
            }
        }
        Ok(())
    }
}

pub struct Upload<'a> {
    pub model: &'a ModelKey,
    pub offer: &'a Offer,
    pub content: Arc<dyn Content>,
    /// It is called before the revision is published, and may block.
    pub check_unchanged: &'a (dyn Fn() -> Result<()> + Sync),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Uploaded {
    pub namespace: String,
    pub name: String,
    pub revision: String,
    pub node: String,
    pub size_bytes: u64,
    pub sent_bytes: u64,
}

impl Upload<'_> {
    pub async fn run(&self, destination: &Destination<'_>) -> Result<Uploaded> {
        let started = Instant::now();
        let mut tally = Tally::default();
        let mut failing_since = None;
        let mut failures = 0;
        let (revision, node) = loop {
            let sent_before = tally.sent_bytes;
            let error = match self.attempt(destination, &mut tally).await {
                Ok(outcome) => break outcome,
                Err(error) => error,
            };
            if tally.sent_bytes > sent_before {
                failing_since = None;
            }
            let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
            // Until something has got through, a wrong address is likelier than a restart.
            let limit = if tally.has_reached_daemon {
                RETRY_FOR
            } else {
                RETRY_FOR / 6
            };
            if error.reason != Reason::ControlPlaneUnavailable || failing_for >= limit {
                return Err(error);
            }

            tracing::warn!("trying again: {error}");
            tokio::time::sleep(backoff(
                Duration::from_millis(500),
                Duration::from_secs(5),
                failures,
            ))
            .await;
            failures += 1;
        };

        let sent_bytes = tally.sent_bytes;
        let size_bytes = self.offer.seal.bytes();
        tracing::info!(
            "{}: {}; sent {} to {node} in {:.1} s",
            self.model,
            human(size_bytes),
            human(sent_bytes),
            started.elapsed().as_secs_f64()
        );
        Ok(Uploaded {
            namespace: self.model.namespace.to_string(),
            name: self.model.name.to_string(),
            revision,
            node,
            size_bytes,
            sent_bytes,
        })
    }

    /// Returns the revision and the node.
    async fn attempt(
        &self,
        destination: &Destination<'_>,
        tally: &mut Tally,
    ) -> Result<(String, String)> {
        let granted = destination
            .grant(self.model, self.offer.seal.bytes())
            .await?;
        let daemon = destination.daemon(&granted).await?;
        let revision = call::run(self, &daemon, granted.grant, tally).await?;
        Ok((revision, granted.node))
    }
}

impl std::fmt::Display for Uploaded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}/{} has revision {}",
            self.namespace, self.name, self.revision
        )
    }
}
