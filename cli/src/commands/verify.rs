//! Runs `verify`, which reads and hashes cached models, and can repair the damaged ones.

use std::process::ExitCode;

use modelcache_daemon::{
    Cache, Pull,
    offline::{self, Verified},
};
use modelcache_manifest::{Error, Reason, Result, human};
use modelcache_origin::Credentials;
use modelcache_proto::v1::{VerifiedModel, VerifyRequest, VerifyResponse};
use modelcache_store::Store;
use modelcache_transfer::{Limits, Progress};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{
    report::{exit_code, or_dash},
    rpc,
    target::Target,
};
use crate::{
    args::{OriginArgs, Output, VerifyArgs},
    console,
};

pub async fn run(args: VerifyArgs, output: Output) -> Result<ExitCode> {
    let request = VerifyRequest {
        node: args.target.node_filter(),
        namespace: args.namespace.clone().unwrap_or_default(),
        name: args.model.clone().map(String::from).unwrap_or_default(),
        repair: args.repair,
    };
    let nodes = match args.target.open().await? {
        Target::ControlPlane(remote) => {
            let mut client = rpc::control_plane_client(&remote);
            rpc::call_nodes(&remote, client.verify(request)).await?
        }
        Target::Folder(store) => vec![VerifyResponse {
            models: verify_folder(store, &request, &args.origins).await?,
            ..Default::default()
        }],
    };

    if let Some(name) = &args.model
        && nodes.iter().all(|node| node.models.is_empty())
    {
        return Err(Error::new(
            Reason::ModelNotFound,
            format!("no copy of {name} is ready; see `modelcache ls`"),
        ));
    }
    output.report(&json!({ "nodes": nodes }), || print_results(&nodes));
    Ok(exit_code(nodes.iter().all(is_intact)))
}

/// Whether the node answered, and none of its models is still damaged.
fn is_intact(node: &VerifyResponse) -> bool {
    let is_usable = |model: &VerifiedModel| model.damaged_files.is_empty() || model.repaired;
    let was_read = |model: &VerifiedModel| model.read_error.is_empty();
    node.error.is_empty()
        && node
            .models
            .iter()
            .all(|model| was_read(model) && is_usable(model))
}

async fn verify_folder(
    store: Store,
    request: &VerifyRequest,
    origins: &OriginArgs,
) -> Result<Vec<VerifiedModel>> {
    let mut results = Vec::new();
    for mut verified in offline::verify(&store, request)? {
        if request.repair && !verified.result.damaged_files.is_empty() {
            let cache = Cache::new(store.clone(), origins.build(), Limits::default())?;
            let outcome = repair(&cache, &verified).await;
            verified.result.repaired = outcome.is_ok();
            verified.result.message = match outcome {
                Ok(()) => String::new(),
                Err(error) => error.message,
            };
        }
        results.push(verified.result);
    }
    Ok(results)
}

/// Downloads a revision's damaged pieces again from its origin.
async fn repair(cache: &Cache, verified: &Verified) -> Result<()> {
    let request = verified.record.revision.request()?;
    let credentials = Credentials::from_env(&request.source).await?;
    let progress = Progress::default();
    let never_cancelled = CancellationToken::new();
    let pull = Pull {
        cache,
        request: &request,
        credentials: &credentials,
        progress: &progress,
        stop: &never_cancelled,
        take_from: None,
        policies: &[],
    };
    pull.repair(&verified.model, &verified.record).await
}

fn print_results(nodes: &[VerifyResponse]) {
    let mut rows = Vec::new();
    for node in nodes {
        for model in &node.models {
            rows.push([
                or_dash(&node.node),
                model.namespace.clone(),
                model.name.clone(),
                model.revision.clone(),
                human(model.bytes),
                describe_result(model),
            ]);
        }
    }
    let header = ["NODE", "NAMESPACE", "NAME", "REVISION", "SIZE", "RESULT"];
    console::table(header, rows);
}

fn describe_result(model: &VerifiedModel) -> String {
    let files = model.damaged_files.join(", ");
    if files.is_empty() && !model.read_error.is_empty() {
        format!("Not checked: {}", model.read_error)
    } else if files.is_empty() {
        "Whole".to_owned()
    } else if model.repaired {
        format!("Repaired: {files}")
    } else if model.message.is_empty() {
        format!("Damaged: {files}")
    } else {
        format!("Damaged: {files}; not repaired: {}", model.message)
    }
}
