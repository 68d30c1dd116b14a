//! Runs `accept-state`, which says that a control plane's empty or restored state is meant.

use std::process::ExitCode;

use modelcache_manifest::Result;
use modelcache_proto::v1::AcceptStateRequest;
use serde_json::json;

use super::rpc;
use crate::{
    args::{AcceptStateArgs, Output},
    console,
};

pub async fn run(args: AcceptStateArgs, output: Output) -> Result<ExitCode> {
    let remote = args.client.control_plane(&args.control_plane)?;
    let mut client = rpc::control_plane_client(&remote);
    let models = rpc::call(&remote, client.accept_state(AcceptStateRequest {}))
        .await?
        .models;
    output.report(&json!({ "models": models }), || {
        if models.is_empty() {
            console::print("The state knows every copy of the nodes that have connected.");
        }
        for model in &models {
            console::print(format!("Dropped the unknown copies of {model}."));
        }
    });
    Ok(ExitCode::SUCCESS)
}
