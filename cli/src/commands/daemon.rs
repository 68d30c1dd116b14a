//! Runs `daemon`, which is one node's daemon, in Kubernetes or standalone.

use modelcache_daemon::{Mode, Node, NodeSettings};
use modelcache_manifest::{Result, setting};
use tokio_util::sync::CancellationToken;

use super::{disk, hub_endpoint::HubEndpoint};
use crate::{args::DaemonArgs, wiring};

pub async fn run(mut args: DaemonArgs, stop: CancellationToken) -> Result<()> {
    if !args.in_cluster {
        return serve(args, stop).await;
    }
    args.cache.origins.deny_local_origins = true;
    setting::come_from_group(args.group.clone());

    let folder = wiring::cache_dir(args.cache.cache_dir.as_ref())?;
    let waiting = async {
        if args.require_mount {
            disk::until_mounted(&folder).await;
        }
        if args.await_prepare {
            disk::until_prepared(&folder).await;
        }
    };
    if stop.run_until_cancelled(waiting).await.is_none() {
        return Ok(());
    }
    tokio::select! {
        outcome = serve(args, stop) => outcome,
        () = disk::until_replaced(&folder) => {
            // The kubelet starts the container again.
            tracing::warn!("{} is on another disk now; starting again", folder.display());
            Ok(())
        }
    }
}

async fn serve(args: DaemonArgs, stop: CancellationToken) -> Result<()> {
    let name = wiring::node_name(args.node.clone());
    let store = if args.in_cluster {
        args.cache.open_node_store()?
    } else {
        args.cache.open_store()?
    };
    let access = &args.client.access;
    let token = access.token()?;
    let control_plane = args.client.control_plane(&args.control_plane)?;

    let lock = wiring::lock_for_daemon(&store, &name)?;
    let mut listener = if args.in_cluster {
        wiring::bind_in_pod(args.listen, "--listen").await?
    } else {
        args.server_tls.listen(args.listen, access).await?
    };

    let origins = args.cache.origins.build();
    let hub = if args.in_cluster {
        HubEndpoint::in_pod(&args.hub, &origins).await?
    } else {
        HubEndpoint::standalone(&args.hub, &origins, access).await?
    };
    let cache = args
        .cache
        .build_for_server(store, origins, args.peers.peer_bandwidth)?;
    let has_tls = args.in_cluster || args.server_tls.is_enabled();
    let mode = if args.in_cluster {
        Mode::Cluster
    } else {
        args.upkeep.standalone_mode()
    };
    let settings = NodeSettings {
        name,
        group: args.group.clone(),
        control_plane,
        address: args.peers.advertised_url(listener.address(), has_tls)?,
        zone: args.peers.zone.clone(),
        trust: args.client.trust()?,
        mode,
        scrub: args.upkeep.scrub_settings(),
        keep_replaced_members: args.upkeep.keep_replaced_members,
        hub: hub.settings(),
    };
    let node = Node::start(settings, cache, lock, stop.clone()).await;
    tracing::info!("the daemon is listening on {}", listener.address());

    // In a cluster, the node gets its certificate from the control plane, and checks the tokens of
    // pods itself.
    let mut services = node.services();
    if args.in_cluster {
        listener = listener.with_tls(node.server_tls());
    } else {
        services = services.require_token(token);
    }
    tokio::join!(
        listener.taking_uploads().serve(services, stop.clone()),
        hub.serve(&node, stop),
        node.until_stopped()
    );
    Ok(())
}
