//! `controlplane`, `daemon`, and `serve`, which is both.

use std::{net::SocketAddr, time::Duration};

use modelcache_controlplane::{kubernetes, standalone};
use modelcache_daemon::{Mode, Node, NodeSettings};
use modelcache_manifest::{NodeName, Request, Result};
use modelcache_proto::v1::{EnsureRequest, EnsureResponse};
use modelcache_store::{DaemonLock, Store};
use modelcache_transport::{Listener, Remote, Trust};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    args::{Controlplane, Daemon, Output, Serve},
    console,
    meter::Meter,
    wiring,
};

pub async fn controlplane(args: Controlplane, stop: CancellationToken) -> Result<()> {
    let Some(state_dir) = args.state_dir.clone() else {
        return in_kubernetes(args, stop).await;
    };
    let token = args.access.token()?;
    let listener = args.identity.listen(args.listen, &args.access).await?;
    let settings = standalone::Settings {
        state_dir,
        share_credentials: true,
        node_timeout: args.node_timeout,
        serves_metrics: true,
    };
    let services = standalone::start(settings, args.origins.connect(), stop.clone())?;
    tracing::info!("the control plane is listening on {}", listener.address());
    listener.serve(services.require_token(token), stop).await;
    Ok(())
}

async fn in_kubernetes(mut args: Controlplane, stop: CancellationToken) -> Result<()> {
    args.origins.deny_local_origins = true;
    let settings = args.cluster.settings()?;
    let name = args.cluster.pod_name.zip(args.cluster.pod_ip);
    let (name, ip) = name.ok_or_else(wiring::outside_kubernetes)?;
    let listener = bind_in_pod(args.listen).await?;
    let identity = kubernetes::PodIdentity {
        name,
        address: SocketAddr::new(ip, listener.address().port()),
    };
    tracing::info!("the control plane is listening on {}", listener.address());
    kubernetes::run(settings, identity, listener, args.origins.connect(), stop).await
}

/// A pod's network may be IPv4, IPv6 or both, and its kernel may have no IPv6 at all.
async fn bind_in_pod(address: SocketAddr) -> Result<Listener> {
    if address.ip().is_unspecified()
        && let Ok(both) =
            Listener::bind((std::net::Ipv6Addr::UNSPECIFIED, address.port()).into()).await
    {
        return Ok(both);
    }
    Listener::bind(address).await
}

pub async fn daemon(mut args: Daemon, stop: CancellationToken) -> Result<()> {
    args.cache.origins.deny_local_origins |= args.in_cluster;
    let name = wiring::node_name(args.node);
    let store = args.cache.store()?;
    let access = &args.client.access;
    let token = access.token()?;
    let control_plane = args.client.control_plane(&args.control_plane)?;
    let lock = lock(&store, &name)?;
    let is_in_cluster = args.in_cluster;
    let listener = if is_in_cluster {
        bind_in_pod(args.listen).await?
    } else {
        args.identity.listen(args.listen, access).await?
    };
    let cache = args.cache.open(
        store,
        args.cache.origins.connect(),
        args.peers.peer_bandwidth,
    )?;
    let address = args.peers.address(
        listener.address(),
        is_in_cluster || args.identity.tls_cert.is_some(),
    )?;
    let settings = NodeSettings {
        name,
        group: args.group,
        control_plane,
        address,
        zone: args.peers.zone,
        trust: args.client.trust()?,
        mode: if is_in_cluster {
            Mode::Cluster
        } else {
            Mode::Standalone {
                evicts: args.upkeep.evict,
            }
        },
        scrub: args.upkeep.scrub(),
    };
    let node = Node::start(settings, cache, lock, stop.clone()).await;
    tracing::info!("the daemon is listening on {}", listener.address());
    let services = node.services();
    let (listener, services) = if is_in_cluster {
        (listener.with_tls(node.server_tls()), services)
    } else {
        (listener, services.require_token(token))
    };
    tokio::join!(listener.serve(services, stop), node.until_stopped());
    Ok(())
}

pub async fn serve(args: Serve, output: Output, stop: CancellationToken) -> Result<()> {
    let requests = args
        .uris
        .iter()
        .map(|uri| args.filter.request(uri))
        .collect::<Result<Vec<_>>>()?;
    let name = wiring::node_name(args.node.clone());
    let store = args.cache.store()?;
    let origins = args.cache.origins.connect();
    let token = args.access.token()?;
    let lock = lock(&store, &name)?;
    let listener = args.identity.listen(args.listen, &args.access).await?;
    let address = listener.address();

    // Not the signal's own token, so that a failure can stop the servers too.
    let running = stop.child_token();
    let settings = standalone::Settings {
        state_dir: store.root().join("controlplane"),
        // Its own daemon has them, so nobody on the open port can ask for them.
        share_credentials: false,
        node_timeout: Duration::from_secs(10),
        serves_metrics: false,
    };
    let cluster = standalone::start(settings, origins.clone(), running.clone())?;
    let control_plane = Remote::in_process("the control plane", cluster.clone());
    let settings = NodeSettings {
        name,
        group: args.group.clone(),
        control_plane,
        address: args
            .peers
            .address(address, args.identity.tls_cert.is_some())?,
        zone: args.peers.zone.clone(),
        trust: Trust {
            token: token.clone(),
            ..Trust::default()
        },
        mode: Mode::Standalone {
            evicts: args.upkeep.evict,
        },
        scrub: args.upkeep.scrub(),
    };
    let cache = args.cache.open(store, origins, args.peers.peer_bandwidth)?;
    let node = Node::start(settings, cache, lock, running.clone()).await;
    tracing::info!("the control plane and the daemon are listening on {address}");

    let daemon = Remote::in_process("the daemon", node.services());
    let fetching = async {
        let outcome = stop
            .run_until_cancelled(fetch_all(&daemon, requests, output))
            .await;
        match outcome.filter(|_| !stop.is_cancelled()).transpose() {
            Ok(Some(names)) => console::note(format!(
                "Try this in another terminal:\n  {}",
                example(&args, address, &names)
            )),
            Ok(None) => {}
            Err(error) => {
                running.cancel();
                return Err(error);
            }
        }
        Ok(())
    };
    let serving = listener.serve(
        cluster.merge(node.services()).require_token(token),
        running.clone(),
    );
    tokio::join!(fetching, serving, node.until_stopped()).0
}

fn lock(store: &Store, node: &NodeName) -> Result<DaemonLock> {
    store.lock_for_daemon(&format!("node {node}, process {}", std::process::id()))
}

/// Fetches side by side, prints in the order given, and returns the models' names.
async fn fetch_all(daemon: &Remote, requests: Vec<Request>, output: Output) -> Result<Vec<String>> {
    let mut fetches = JoinSet::new();
    let mut hits = vec![None; requests.len()];
    for (index, request) in requests.into_iter().enumerate() {
        let daemon = daemon.clone();
        fetches.spawn(async move { ensure(&daemon, &request).await.map(|hit| (index, hit)) });
    }
    let mut names = Vec::new();
    while let Some(Ok(outcome)) = fetches.join_next().await {
        let (index, hit) = outcome?;
        hits[index] = Some(hit);
        while let Some(Some(hit)) = hits.get(names.len()) {
            output.report(hit, || console::print(&hit.path));
            names.push(hit.name.clone());
        }
    }
    Ok(names)
}

async fn ensure(daemon: &Remote, request: &Request) -> Result<EnsureResponse> {
    let asked = EnsureRequest {
        source: request.source.expose(),
        include: request.include(),
        exclude: request.selection.exclude(),
        sha256: request.sha256.map(String::from).unwrap_or_default(),
        unpack: request.unpack,
        ..EnsureRequest::default()
    };
    let mut answers = super::answer(daemon, super::node_cache(daemon).ensure(asked)).await?;
    let mut meter = Meter::new(request.source.short_name());
    let mut last = EnsureResponse::default();
    while let Some(answer) = answers
        .message()
        .await
        .map_err(|status| daemon.error(status))?
    {
        meter.show(answer.bytes_done, answer.bytes_total, answer.bytes_done);
        last = answer;
    }
    Ok(last)
}

fn example(args: &Serve, mut address: SocketAddr, names: &[String]) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    let transport = if args.identity.tls_cert.is_some() {
        "-cacert ca.pem"
    } else {
        "-plaintext"
    };
    let token = args
        .access
        .token_file
        .as_ref()
        .map(|file| format!(" -H \"authorization: Bearer $(cat {file:?})\""));
    let call = match names.first() {
        Some(name) => {
            format!("-d '{{\"name\": \"{name}\"}}' {address} modelcache.v1.NodeCache/Lookup")
        }
        None => format!(
            "-d '{{\"source\": \"sentence-transformers/all-MiniLM-L6-v2\"}}' {address} modelcache.v1.NodeCache/Ensure"
        ),
    };
    format!("grpcurl {transport}{} {call}", token.unwrap_or_default())
}
