pub mod await_mounts;
pub mod convert;
pub mod doctor;
pub mod gc;
pub mod lookup;
pub mod ls;
pub mod plan;
pub mod prepare;
pub mod pull;
pub mod servers;
mod target;
pub mod verify;
pub mod wait;
pub mod why;
pub mod write;

use std::{process::ExitCode, time::Duration};

use modelcache_manifest::{Result, Revision, Verification, Warning};
use modelcache_proto::{
    MAX_MESSAGE_BYTES,
    v1::{control_plane_client::ControlPlaneClient, node_cache_client::NodeCacheClient},
};
use modelcache_transport::{Channel, Remote};
use serde_json::{Value, json};
use tonic::{Response, Status};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

fn exit(is_well: bool) -> ExitCode {
    if is_well {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn node_cache(remote: &Remote) -> NodeCacheClient<Channel> {
    NodeCacheClient::new(remote.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

fn control_plane(remote: &Remote) -> ControlPlaneClient<Channel> {
    ControlPlaneClient::new(remote.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

async fn answer<T>(
    remote: &Remote,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    let timed_out = |_| Err(Status::deadline_exceeded("the call timed out"));
    let outcome = tokio::time::timeout(CALL_TIMEOUT, call)
        .await
        .unwrap_or_else(timed_out);
    outcome
        .map(Response::into_inner)
        .map_err(|status| remote.error(status))
}

/// The fields that the reports of `plan` and `pull` share.
fn summary(revision: &Revision, warnings: &[Warning]) -> Value {
    json!({
        "source": revision.identity.source,
        "commit": revision.commit,
        "revision": revision.pin.revision(),
        "verification": revision.verification,
        "checksums": revision.checksums,
        "bytes": revision.bytes,
        "warnings": warnings.iter().map(|warning| &warning.message).collect::<Vec<_>>(),
    })
}

/// Such as `2 by CRC32C, 1 by none`.
fn checksums(revision: &Revision) -> String {
    revision
        .checksums
        .iter()
        .map(|(kind, files)| format!("{files} by {kind}"))
        .collect::<Vec<_>>()
        .join(", ")
}

/// Says which checksums stand in where there is no digest.
fn verification(revision: &Revision) -> String {
    if revision.verification == Verification::Verified
        || revision.checksums.keys().all(|kind| kind == "none")
    {
        return revision.verification.to_string();
    }
    format!(
        "{} (files checked: {})",
        revision.verification,
        checksums(revision)
    )
}
