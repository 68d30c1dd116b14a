//! Runs `serve`, which is a control plane and one daemon in one process, on one port.
//!
//! The models on the command line are downloaded while the servers run. If one of them fails, the
//! servers stop and the command fails.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use modelcache_controlplane::{ScopedPolicy, standalone};
use modelcache_daemon::{Node, NodeSettings};
use modelcache_manifest::{Request, Result};
use modelcache_proto::v1::{EnsureRequest, EnsureResponse};
use modelcache_store::Store;
use modelcache_transport::{Remote, Trust};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{hub_endpoint::HubEndpoint, rpc};
use crate::{
    args::{Output, ServeArgs},
    console,
    meter::Meter,
    wiring,
};

pub async fn run(args: ServeArgs, output: Output, stop: CancellationToken) -> Result<()> {
    let mut requests = Vec::new();
    for uri in &args.uris {
        requests.push(args.filter.request(uri)?);
    }
    let policies = args.policies.read()?;
    let name = wiring::node_name(args.node.clone());
    let store = args.cache.open_store()?;
    let origins = args.cache.origins.build();
    let token = args.access.token()?;
    let lock = wiring::lock_for_daemon(&store, &name)?;
    let listener = args.server_tls.listen(args.listen, &args.access).await?;
    let address = listener.address();
    let hub = HubEndpoint::standalone(&args.hub, &origins, &args.access).await?;

    // The servers get a child of the signal's token, so that a failed download can stop them too.
    let stop_servers = stop.child_token();
    let control_plane_services = standalone::start(
        control_plane_settings(&store, policies),
        origins.clone(),
        stop_servers.clone(),
    )?;

    let has_tls = args.server_tls.is_enabled();
    let settings = NodeSettings {
        name,
        group: args.group.clone(),
        control_plane: Remote::in_process("the control plane", control_plane_services.clone()),
        address: args.peers.advertised_url(address, has_tls)?,
        zone: args.peers.zone.clone(),
        trust: Trust {
            token: token.clone(),
            ..Trust::default()
        },
        mode: args.upkeep.standalone_mode(),
        scrub: args.upkeep.scrub_settings(),
        keep_replaced_members: args.upkeep.keep_replaced_members,
        hub: hub.settings(),
    };
    let cache = args
        .cache
        .build_for_server(store, origins, args.peers.peer_bandwidth)?;
    let node = Node::start(settings, cache, lock, stop_servers.clone()).await;
    tracing::info!("the control plane and the daemon are listening on {address}");

    let daemon = Remote::in_process("the daemon", node.services());
    let fetching = async {
        let outcome = stop
            .run_until_cancelled(fetch_all(&daemon, requests, output))
            .await;
        match outcome {
            None => Ok(()),
            // A download that ends because of a signal is not a failure.
            Some(_) if stop.is_cancelled() => Ok(()),
            Some(Ok(names)) => {
                let example = example_call(&args, address, &names);
                console::note(format!("Try this in another terminal:\n  {example}"));
                Ok(())
            }
            Some(Err(error)) => {
                stop_servers.cancel();
                Err(error)
            }
        }
    };

    let services = control_plane_services
        .merge(node.services())
        .require_token(token);
    let serving = listener
        .taking_uploads()
        .serve(services, stop_servers.clone());
    let serving_hub = hub.serve(&node, stop_servers.clone());
    let (outcome, ..) = tokio::join!(fetching, serving, serving_hub, node.until_stopped());
    outcome
}

fn control_plane_settings(store: &Store, policies: Vec<ScopedPolicy>) -> standalone::Settings {
    standalone::Settings {
        state_dir: store.root().join("controlplane"),
        // The daemon in this process already has the credentials. Not sharing them means that no
        // caller on the open port can ask for them.
        share_credentials: false,
        node_timeout: Duration::from_secs(10),
        serves_metrics: false,
        hub_endpoint: wiring::hub_endpoint(),
        policies,
    }
}

/// Downloads the models concurrently, and returns their names. It prints their folders in the order
/// of `requests`, each as soon as that model and all earlier ones are complete.
async fn fetch_all(daemon: &Remote, requests: Vec<Request>, output: Output) -> Result<Vec<String>> {
    let mut responses: Vec<Option<EnsureResponse>> = vec![None; requests.len()];
    let mut fetches = JoinSet::new();
    for (index, request) in requests.into_iter().enumerate() {
        let daemon = daemon.clone();
        fetches.spawn(async move {
            let outcome = fetch(&daemon, &request).await;
            (index, outcome)
        });
    }

    let mut printed_names = Vec::new();
    while let Some(Ok((index, outcome))) = fetches.join_next().await {
        responses[index] = Some(outcome?);
        while let Some(Some(response)) = responses.get(printed_names.len()) {
            output.report(response, || console::print(&response.path));
            printed_names.push(response.name.clone());
        }
    }
    Ok(printed_names)
}

/// Asks the daemon to download one model, shows the progress, and returns the last response.
async fn fetch(daemon: &Remote, request: &Request) -> Result<EnsureResponse> {
    let ensure_request = EnsureRequest {
        source: request.source.expose(),
        include: request.include(),
        exclude: request.selection.exclude(),
        sha256: request.sha256.map(String::from).unwrap_or_default(),
        unpack: request.unpack,
        ..EnsureRequest::default()
    };
    let mut client = rpc::node_cache_client(daemon);
    let mut stream = rpc::call(daemon, client.ensure(ensure_request)).await?;

    let mut meter = Meter::new(request.source.short_name());
    let mut last_response = EnsureResponse::default();
    while let Some(response) = stream
        .message()
        .await
        .map_err(|status| daemon.error(status))?
    {
        let done = response.bytes_done;
        meter.show(done, response.bytes_total, done);
        last_response = response;
    }
    Ok(last_response)
}

/// Returns a `grpcurl` command that looks up the first of `names`, or that downloads a small model
/// if there are no names.
fn example_call(args: &ServeArgs, mut address: SocketAddr, names: &[String]) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let tls_flag = if args.server_tls.is_enabled() {
        "-cacert ca.pem"
    } else {
        "-plaintext"
    };
    let token_flag = match &args.access.token_file {
        Some(file) => format!(" -H \"authorization: Bearer $(cat {file:?})\""),
        None => String::new(),
    };
    let call = match names.first() {
        Some(name) => {
            format!("-d '{{\"name\": \"{name}\"}}' {address} modelcache.v1.NodeCache/Lookup")
        }
        None => format!(
            "-d '{{\"source\": \"sentence-transformers/all-MiniLM-L6-v2\"}}' {address} \
             modelcache.v1.NodeCache/Ensure"
        ),
    };
    format!("grpcurl {tls_flag}{token_flag} {call}")
}
