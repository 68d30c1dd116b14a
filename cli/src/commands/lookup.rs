//! Runs `lookup`, which prints a model's folder or says why the lookup is a miss.

use std::process::ExitCode;

use modelcache_daemon::offline;
use modelcache_manifest::{Reason, Result};
use modelcache_proto::v1::{LookupRequest, LookupResponse};

use super::{report::exit_code, rpc, target::open_folder};
use crate::{
    args::{LookupArgs, NODE_ADDRESS, Output},
    console,
};

pub async fn run(args: LookupArgs, output: Output) -> Result<ExitCode> {
    let request = args.model.lookup_request()?;
    let response = look_up(&args, &request).await?;

    output.report(&response, || {
        if response.hit {
            console::print(&response.path);
        } else {
            console::note(format!("miss ({}): {}", response.reason, response.message));
        }
    });
    Ok(exit_code(response.hit))
}

/// Asks the daemon or reads the folder that the arguments name. If they name neither, it asks the
/// daemon at the default address, and reads the default folder if no daemon runs there.
async fn look_up(args: &LookupArgs, request: &LookupRequest) -> Result<LookupResponse> {
    if let Some(address) = &args.daemon {
        return ask_daemon(args, address, request).await;
    }
    if args.cache_dir.is_some() {
        return read_folder(args, request);
    }
    match ask_daemon(args, NODE_ADDRESS, request).await {
        Err(error) if error.reason == Reason::ControlPlaneUnavailable => read_folder(args, request),
        outcome => outcome,
    }
}

async fn ask_daemon(
    args: &LookupArgs,
    address: &str,
    request: &LookupRequest,
) -> Result<LookupResponse> {
    let daemon = args.client.daemon(address)?;
    let mut client = rpc::node_cache_client(&daemon);
    rpc::call(&daemon, client.lookup(request.clone())).await
}

fn read_folder(args: &LookupArgs, request: &LookupRequest) -> Result<LookupResponse> {
    let store = open_folder(args.cache_dir.as_ref())?;
    offline::lookup(&store, request)
}
