//! Runs `controlplane`. It is standalone if `--state-dir` is given, and in Kubernetes otherwise.

use std::{net::SocketAddr, path::PathBuf};

use modelcache_controlplane::{kubernetes, standalone};
use modelcache_manifest::{Error, Result};
use tokio_util::sync::CancellationToken;

use crate::{args::ControlPlaneArgs, wiring};

pub async fn run(args: ControlPlaneArgs, stop: CancellationToken) -> Result<()> {
    match args.state_dir.clone() {
        Some(state_dir) => run_standalone(args, state_dir, stop).await,
        None => run_in_kubernetes(args, stop).await,
    }
}

async fn run_standalone(
    args: ControlPlaneArgs,
    state_dir: PathBuf,
    stop: CancellationToken,
) -> Result<()> {
    let token = args.access.token()?;
    let listener = args.server_tls.listen(args.listen, &args.access).await?;
    let settings = standalone::Settings {
        state_dir,
        share_credentials: true,
        node_timeout: args.node_timeout,
        serves_metrics: true,
        hub_endpoint: wiring::hub_endpoint(),
        policies: args.policies.read()?,
    };
    let services = standalone::start(settings, args.origins.build(), stop.clone())?;

    tracing::info!("the control plane is listening on {}", listener.address());
    listener.serve(services.require_token(token), stop).await;
    Ok(())
}

async fn run_in_kubernetes(mut args: ControlPlaneArgs, stop: CancellationToken) -> Result<()> {
    if !args.policies.policy.is_empty() {
        return Err(Error::invalid(
            "--policy needs --state-dir; in Kubernetes, give the file to `kubectl apply`",
        ));
    }
    args.origins.deny_local_origins = true;
    let settings = args.cluster.settings()?;
    let (Some(pod_name), Some(pod_ip)) = (args.cluster.pod_name, args.cluster.pod_ip) else {
        return Err(wiring::outside_kubernetes());
    };
    let listener = wiring::bind_in_pod(args.listen, "--listen").await?;
    let identity = kubernetes::PodIdentity {
        name: pod_name,
        address: SocketAddr::new(pod_ip, listener.address().port()),
    };

    tracing::info!("the control plane is listening on {}", listener.address());
    let mut listeners = vec![listener];
    if let Some(address) = args.webhook_listen {
        listeners.push(wiring::bind_in_pod(address, "--webhook-listen").await?);
    }
    kubernetes::run(settings, identity, listeners, args.origins.build(), stop).await
}
