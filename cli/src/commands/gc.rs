//! Runs `gc`, which removes the replicas that are neither assigned nor in use.

use std::process::ExitCode;

use modelcache_daemon::offline::{self, GcOptions};
use modelcache_manifest::{Result, human};
use modelcache_proto::v1::{CollectGarbageRequest, CollectGarbageResponse};
use serde_json::json;

use super::{
    report::{REPLICA_HEADER, exit_code, replica_row},
    rpc,
    target::Target,
};
use crate::{
    args::{GcArgs, Output},
    console,
};

pub async fn run(args: GcArgs, output: Output) -> Result<ExitCode> {
    let nodes = collect_garbage(&args).await?;
    output.report(&json!({ "nodes": nodes }), || {
        print_removed(&nodes, args.dry_run);
    });
    Ok(exit_code(nodes.iter().all(|node| node.error.is_empty())))
}

async fn collect_garbage(args: &GcArgs) -> Result<Vec<CollectGarbageResponse>> {
    match args.target.open().await? {
        Target::Folder(store) => {
            let options = GcOptions {
                is_dry_run: args.dry_run,
                drops_pulled: args.pulled,
            };
            Ok(vec![offline::collect_garbage(&store, options)?])
        }

        Target::ControlPlane(remote) => {
            let request = CollectGarbageRequest {
                node: args.target.node_filter(),
                dry_run: args.dry_run,
                pulled: args.pulled,
            };
            let mut client = rpc::control_plane_client(&remote);
            rpc::call_nodes(&remote, client.collect_garbage(request)).await
        }
    }
}

fn print_removed(nodes: &[CollectGarbageResponse], is_dry_run: bool) {
    let mut rows = Vec::new();
    for node in nodes {
        for replica in &node.removed {
            rows.push(replica_row(&node.node, replica));
        }
    }
    if !rows.is_empty() {
        console::table(REPLICA_HEADER, rows);
    }

    let freed_bytes: u64 = nodes.iter().map(|node| node.freed_bytes).sum();
    let verb = if is_dry_run { "would free" } else { "freed" };
    console::print(format!("{verb} {}", human(freed_bytes)));
}
