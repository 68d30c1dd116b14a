//! Agrees with the control plane on a revision's content, before the revision is published.

use std::time::Duration;

use modelcache_manifest::{Pin, Reason, Result, Seal, SealedFile, Verification};
use modelcache_store::Store;

use super::{
    replica::{Event, Replica},
    set::Replicas,
};
use crate::{approval, cache::Cache, control::client::ControlClient};

const RETRY_DELAY: Duration = Duration::from_millis(500);

pub enum Commit {
    /// These files may be published.
    Accepted,
    /// Another node was first, with the other content that this seal describes.
    Superseded(Seal),
}

/// Fails if a policy forbids the files that a revision's archives or its writer have given.
pub async fn approve_contents(
    control: &ControlClient,
    replicas: &Replicas,
    cache: &Cache,
    replica: &Replica,
    files: &[SealedFile],
) -> Result<()> {
    let view = replicas.view();
    let model = view.model(&replica.id.model);
    if !model.is_some_and(|model| model.needs_approval) {
        return Ok(());
    }
    let files = files.to_vec();
    let read = move |store: &Store| approval::contents(store, &files);
    let contents = cache.with_store(read).await?;
    control.approve_contents(&replica.id, &contents).await
}

/// Commits `seal`. If the origin gives no digests, it waits for as long as the control plane is
/// unreachable. The download stays open meanwhile, so that peers can finish theirs from it.
pub async fn commit(
    control: &ControlClient,
    replica: &Replica,
    pin: &Pin,
    seal: &Seal,
) -> Result<Commit> {
    let mut is_blocked = false;
    loop {
        let error = match control.commit_seal(&replica.id, seal).await {
            Ok(committed) if committed == seal.id() => return Ok(Commit::Accepted),
            Ok(_) => return Ok(Commit::Superseded(control.seal(&replica.id, pin).await?)),
            Err(error) => error,
        };
        // The origin's digests allow no other content, so the seal can be committed later.
        if pin.verification() == Verification::Verified && error.reason != Reason::DigestMismatch {
            return Ok(Commit::Accepted);
        }
        if error.reason != Reason::ControlPlaneUnavailable {
            return Err(error);
        }

        if is_blocked {
            tokio::time::sleep(RETRY_DELAY).await;
        } else {
            is_blocked = true;
            tracing::warn!("the files are here, and wait for their seal: {error}");
            replica.apply(Event::Blocked {
                error,
                bytes_done: replica.progress.done(),
            });
        }
    }
}
