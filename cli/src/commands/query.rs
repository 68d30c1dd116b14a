//! `lookup` and `ls`.

use std::process::ExitCode;

use modelcache_daemon::{
    offline,
    store::{Budget, Store},
};
use modelcache_manifest::{Reason, Result, human};
use modelcache_proto::v1::{ListModelsRequest, ListRequest, ListResponse, Model, NodeModel};
use modelcache_transport::Remote;

use super::{answer, control_plane, node_cache};
use crate::{
    args::{Client, Lookup, Ls, NODE_ADDRESS, Output, Place},
    console, wiring,
};

/// Asks the daemon or the folder that was named. With neither, the usual daemon, and if none runs the usual folder.
async fn ask<T>(
    place: &Place,
    client: &Client,
    of_daemon: impl AsyncFnOnce(Remote) -> Result<T>,
    of_folder: impl FnOnce(Store) -> Result<T>,
) -> Result<T> {
    match (&place.daemon, &place.cache_dir) {
        (Some(address), _) => return of_daemon(client.daemon(address)?).await,
        (None, Some(_)) => {}
        (None, None) => match of_daemon(client.daemon(NODE_ADDRESS)?).await {
            Err(problem) if problem.reason == Reason::ControlPlaneUnavailable => tracing::debug!("{problem}"),
            outcome => return outcome,
        },
    }
    of_folder(Store::open(&wiring::cache_dir(place.cache_dir.as_ref())?, Budget::UNLIMITED)?)
}

pub async fn lookup(args: Lookup, output: Output) -> Result<ExitCode> {
    let question = args.subject.question()?;
    let of_daemon = async |daemon| answer(&daemon, node_cache(&daemon).lookup(question.clone())).await;
    let found = ask(&args.place, &args.client, of_daemon, |store| offline::lookup(&store, &question)).await?;
    output.report(&found, || match found.hit {
        true => console::print(&found.path),
        false => console::note(format!("miss ({}): {}", found.reason, found.message)),
    });
    Ok(if found.hit { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn ls(args: Ls, output: Output) -> Result<()> {
    let namespace = args.namespace.unwrap_or_default();
    let Place { daemon, cache_dir } = &args.place;
    if let (Some(address), None, None) = (&args.control_plane, daemon, cache_dir) {
        let remote = args.client.control_plane(address)?;
        let listed = answer(&remote, control_plane(&remote).list_models(ListModelsRequest { namespace })).await?;
        let header = ["NAMESPACE", "NAME", "SOURCE", "GROUPS", "REVISION", "SIZE", "NODES", "READY", "STATUS"];
        output.report(&listed, || console::table(header, listed.models.iter().map(model_row)));
        return Ok(());
    }
    let of_daemon =
        async |daemon| answer(&daemon, node_cache(&daemon).list(ListRequest { namespace: namespace.clone() })).await;
    let of_folder = |store| Ok(ListResponse { models: offline::list(&store, &namespace)?, ..ListResponse::default() });
    let listed = ask(&args.place, &args.client, of_daemon, of_folder).await?;
    let header = ["NAMESPACE", "NAME", "SOURCE", "REVISION", "SIZE", "STATE"];
    output.report(&listed, || console::table(header, listed.models.iter().map(copy_row)));
    Ok(())
}

fn source(uri: &str, include: &[String], exclude: &[String]) -> String {
    format!("{uri}{}", if include.is_empty() && exclude.is_empty() { "" } else { " (filtered)" })
}

fn model_row(model: &Model) -> [String; 9] {
    let (spec, status) = (model.spec.clone().unwrap_or_default(), model.status.clone().unwrap_or_default());
    let (nodes, ready) = (status.nodes.unwrap_or_default(), model.condition("Ready").cloned().unwrap_or_default());
    let trouble = ["Stalled", "Degraded"].into_iter().filter_map(|kind| model.condition(kind)).find(|it| it.is_true());
    [
        model.namespace.clone(),
        model.name.clone(),
        source(&spec.source, &spec.include, &spec.exclude),
        spec.node_groups.join(","),
        status.revision,
        human(status.size_bytes),
        format!("{}/{}", nodes.ready, nodes.desired),
        ready.status,
        trouble.map_or(ready.reason, |it| format!("{}: {}", it.reason, it.message)),
    ]
}

fn copy_row(copy: &NodeModel) -> [String; 6] {
    let state = match copy.state.as_str() {
        "Failed" => format!("{}: {}", copy.reason, copy.message),
        "Fetching" => format!("Fetching, {} so far", human(copy.bytes_done)),
        state => state.into(),
    };
    let source = source(&copy.source, &copy.include, &copy.exclude);
    [copy.namespace.clone(), copy.name.clone(), source, copy.revision.clone(), human(copy.bytes_total), state]
}
