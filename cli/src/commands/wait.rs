//! Runs `wait`, which waits until a model is on every node of its groups, or on one daemon's node.
//!
//! It polls the server, so that the wait continues if the server restarts.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use modelcache_controlplane::kubernetes::plugin::Cluster;
use modelcache_manifest::{Error, Identity, Match, Name, Reason, Request, Result, Selection};
use modelcache_proto::v1::{
    GetModelRequest, ListModelsRequest, ListNodesRequest, LookupRequest, LookupResponse, Model,
    Node,
};
use modelcache_transport::Remote;

use super::rpc;
use crate::{
    args::{CONTROL_PLANE_ADDRESS, NODE_ADDRESS, Output, WaitArgs},
    console,
    meter::Meter,
};

const MAX_NODES_SHOWN: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long the server or the model may be missing. Either may appear just after this command
/// starts, but a longer absence is probably a mistake.
const STARTUP_GRACE: Duration = Duration::from_secs(5);
/// How long a server that has answered before may be unavailable. It is probably restarting.
const RESTART_GRACE: Duration = Duration::from_secs(120);

/// The result of one poll.
enum Readiness<T> {
    Ready(T),
    Pending {
        /// Why the model is not ready. It becomes part of the error if the wait times out.
        message: String,
        progress: Vec<NodeProgress>,
    },
}

struct NodeProgress {
    /// The node's name. It is empty if this is the progress of the model as a whole.
    node: String,
    bytes_done: u64,
    bytes_total: u64,
}

struct ControlPlanes {
    primary: Remote,
    /// The control plane to ask while the primary one is unavailable.
    fallback: Option<Remote>,
}

pub async fn run(args: WaitArgs, output: Output) -> Result<()> {
    let lookup = args.model.lookup_request()?;
    match &args.daemon {
        Some(address) => wait_for_daemon(&args, address, lookup, output).await,
        None => wait_for_groups(&args, lookup, output).await,
    }
}

async fn wait_for_daemon(
    args: &WaitArgs,
    address: &str,
    lookup: LookupRequest,
    output: Output,
) -> Result<()> {
    let daemon = args.client.daemon(address)?;
    let hit = poll_with_timeout(args, async || poll_daemon(&daemon, &lookup).await).await?;
    output.report(&hit, || console::print(&hit.path));
    Ok(())
}

async fn wait_for_groups(args: &WaitArgs, mut lookup: LookupRequest, output: Output) -> Result<()> {
    let control_planes = if let Some(address) = &args.control_plane {
        ControlPlanes {
            primary: args.client.control_plane(address)?,
            fallback: None,
        }
    } else if args.kube.is_requested() {
        let cluster = args.kube.connect().await?;
        if args.model.namespace.is_none() {
            lookup.namespace = cluster.namespace().to_owned();
        }
        if !cluster.is_operator().await? {
            let poll = async || poll_namespace(&cluster, &lookup, args.nodes).await;
            report_ready(&poll_with_timeout(args, poll).await?, output);
            return Ok(());
        }
        ControlPlanes {
            primary: cluster.control_plane().await?,
            fallback: None,
        }
    } else {
        // `serve` runs its control plane on the daemon's address.
        ControlPlanes {
            primary: args.client.control_plane(CONTROL_PLANE_ADDRESS)?,
            fallback: Some(args.client.control_plane(NODE_ADDRESS)?),
        }
    };

    let poll = async || poll_control_plane(&control_planes, &lookup, args.nodes).await;
    let model = poll_with_timeout(args, poll).await?;
    report_ready(&model, output);
    Ok(())
}

fn report_ready(model: &Model, output: Output) {
    if let Some(status) = &model.status {
        for warning in &status.warnings {
            tracing::warn!("{warning}");
        }
    }
    let message = match model.condition("Ready") {
        Some(ready) => ready.message.as_str(),
        None => "",
    };
    let line = format!("{}/{} is ready: {message}", model.namespace, model.name);
    output.report(model, || console::print(line));
}

/// Calls `poll` until the model is ready, an error ends the wait, or `--timeout` expires.
async fn poll_with_timeout<T>(
    args: &WaitArgs,
    poll: impl AsyncFn() -> Result<Readiness<T>>,
) -> Result<T> {
    let timeout = args.timeout.unwrap_or(Duration::MAX);
    let model_label = short_label(&args.model.model);
    let mut last_message = "no answer came".to_owned();

    let polling = poll_until_ready(poll, model_label, &mut last_message);
    let outcome = tokio::time::timeout(timeout, polling).await;
    outcome.unwrap_or_else(|_| {
        let waited = humantime::format_duration(timeout);
        let message = format!("not ready after {waited}: {last_message}");
        Err(Error::new(Reason::TimedOut, message))
    })
}

/// Calls `poll` until the model is ready or an error ends the wait. `last_message` is kept up to
/// date with why the model is not ready.
async fn poll_until_ready<T>(
    poll: impl AsyncFn() -> Result<Readiness<T>>,
    model_label: &str,
    last_message: &mut String,
) -> Result<T> {
    let mut meters = HashMap::new();
    let mut last_seen = Instant::now();
    let mut has_answered = false;
    loop {
        match poll().await {
            Ok(Readiness::Ready(value)) => return Ok(value),
            Ok(Readiness::Pending { message, progress }) => {
                last_seen = Instant::now();
                has_answered = true;
                *last_message = message;
                show_progress(&mut meters, &progress, model_label);
            }
            Err(error) => {
                let grace = match error.reason {
                    Reason::ControlPlaneUnavailable if has_answered => RESTART_GRACE,
                    Reason::ControlPlaneUnavailable | Reason::ModelNotFound => STARTUP_GRACE,
                    _ => Duration::ZERO,
                };
                if last_seen.elapsed() >= grace {
                    return Err(error);
                }
                *last_message = error.message;
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Returns the last segment of a source's path, without the query. A name is returned unchanged.
fn short_label(model: &str) -> &str {
    let without_query = model.split('?').next().unwrap_or_default();
    without_query.rsplit('/').next().unwrap_or_default()
}

/// Shows one meter for each entry of `progress`, and removes the other meters.
fn show_progress(
    meters: &mut HashMap<String, Meter>,
    progress: &[NodeProgress],
    model_label: &str,
) {
    meters.retain(|node, _| progress.iter().any(|entry| entry.node == *node));
    for entry in progress {
        let label = if entry.node.is_empty() {
            model_label
        } else {
            entry.node.as_str()
        };
        let meter = meters
            .entry(entry.node.clone())
            .or_insert_with(|| Meter::new(label));
        meter.show(entry.bytes_done, entry.bytes_total, entry.bytes_done);
    }
}

async fn poll_daemon(daemon: &Remote, lookup: &LookupRequest) -> Result<Readiness<LookupResponse>> {
    let mut client = rpc::node_cache_client(daemon);
    let response = rpc::call(daemon, client.lookup(lookup.clone())).await?;
    if response.hit {
        return Ok(Readiness::Ready(response));
    }

    match response.reason.as_str() {
        "NotAssigned" | "OtherSelection" => {
            return Err(Error::new(Reason::ModelNotFound, response.message));
        }
        "Resolving" | "Standby" | "Queued" | "Fetching" | "Damaged" => {}
        failure => fail_unless_transient(failure, &response.message)?,
    }
    let progress = NodeProgress {
        node: String::new(),
        bytes_done: response.bytes_done,
        bytes_total: response.bytes_total,
    };
    Ok(Readiness::Pending {
        message: response.message,
        progress: vec![progress],
    })
}

/// Reads the model from its namespace's own objects, which is all that a tenant may.
async fn poll_namespace(
    cluster: &Cluster,
    lookup: &LookupRequest,
    min_nodes: u32,
) -> Result<Readiness<Model>> {
    let namespace = Name::namespace(&lookup.namespace)?;
    let models = cluster.models_of(namespace.as_str()).await?;
    if !lookup.source.is_empty() {
        return model_readiness(find_by_source(models, lookup)?, min_nodes);
    }
    let model = models.into_iter().find(|model| model.name == lookup.name);
    let missing = || {
        let message = format!(
            "namespace {namespace} has no model {}; list the models, or create it",
            lookup.name
        );
        Error::new(Reason::ModelNotFound, message)
    };
    model_readiness(model.ok_or_else(missing)?, min_nodes)
}

async fn poll_control_plane(
    control_planes: &ControlPlanes,
    lookup: &LookupRequest,
    min_nodes: u32,
) -> Result<Readiness<Model>> {
    let (model, remote) = control_planes.find_model(lookup).await?;
    let nodes_request = ListNodesRequest {
        namespace: model.namespace.clone(),
        name: model.name.clone(),
        group: String::new(),
    };
    let target_revision = match &model.status {
        Some(status) => status.target_revision.clone(),
        None => String::new(),
    };

    let mut readiness = model_readiness(model, min_nodes)?;
    if let Readiness::Pending { progress, .. } = &mut readiness {
        // A user who may not list nodes keeps the progress from the model's status, which is that
        // of the slowest node.
        let mut client = rpc::control_plane_client(remote);
        if let Ok(response) = rpc::call(remote, client.list_nodes(nodes_request)).await {
            *progress = slowest_nodes(response.nodes, &target_revision);
        }
    }
    Ok(readiness)
}

impl ControlPlanes {
    /// Returns the model that `lookup` refers to, and the control plane that has it.
    async fn find_model(&self, lookup: &LookupRequest) -> Result<(Model, &Remote)> {
        let primary_error = match find_model_at(&self.primary, lookup).await {
            Ok(model) => return Ok((model, &self.primary)),
            Err(error) => error,
        };
        let Some(fallback) = &self.fallback else {
            return Err(primary_error);
        };
        if primary_error.reason != Reason::ControlPlaneUnavailable {
            return Err(primary_error);
        }

        match find_model_at(fallback, lookup).await {
            Ok(model) => Ok((model, fallback)),
            Err(error) if error.reason == Reason::ModelNotFound => Err(error),
            Err(_) => Err(primary_error),
        }
    }
}

/// Asks one control plane for a model, by its name or by its source.
async fn find_model_at(remote: &Remote, lookup: &LookupRequest) -> Result<Model> {
    let namespace = Name::namespace(&lookup.namespace)?.to_string();
    let mut client = rpc::control_plane_client(remote);
    if lookup.source.is_empty() {
        let request = GetModelRequest {
            namespace,
            name: lookup.name.clone(),
        };
        let response = rpc::call(remote, client.get_model(request)).await?;
        return Ok(response.model.unwrap_or_default());
    }

    let response = rpc::call(remote, client.list_models(ListModelsRequest { namespace })).await?;
    find_by_source(response.models, lookup)
}

fn find_by_source(models: Vec<Model>, lookup: &LookupRequest) -> Result<Model> {
    let wanted = Request::parse(
        &lookup.source,
        &lookup.include,
        &lookup.exclude,
        &lookup.sha256,
    )?;
    let wanted = wanted.with_unpack(lookup.unpack);
    for model in models {
        if matches_exactly(&wanted, &model) {
            return Ok(model);
        }
    }
    let message = format!("no model has {}; assign it first", wanted.identity());
    Err(Error::new(Reason::ModelNotFound, message))
}

fn matches_exactly(wanted: &Request, model: &Model) -> bool {
    let spec = model.spec.clone().unwrap_or_default();
    let status = model.status.clone().unwrap_or_default();
    let Ok(selection) = Selection::new(&spec.include, &spec.exclude) else {
        return false;
    };
    let identity = Identity {
        source: spec.source,
        selection,
        sha256: spec.sha256.parse().ok(),
        unpack: spec.unpack,
        written_as: None,
    };
    wanted.matches(&identity, Some(&status.commit)) == Match::Exact
}

/// Decides from a model's status whether it is on all of its nodes, and on at least `min_nodes`.
fn model_readiness(model: Model, min_nodes: u32) -> Result<Readiness<Model>> {
    let status = model.status.clone().unwrap_or_default();
    let nodes = status.nodes.unwrap_or_default();
    let ready = model.condition("Ready").cloned().unwrap_or_default();

    // A model that is fetched on demand needs no node, and a tenant sees none of a shared one.
    let has_enough_nodes =
        nodes.ready >= min_nodes || ready.reason == "OnDemand" || status.nodes.is_none();
    if ready.is_true() && nodes.ready == nodes.desired && has_enough_nodes {
        return Ok(Readiness::Ready(model));
    }

    let mut message = if ready.is_true() && nodes.desired < min_nodes {
        format!(
            "its groups have {} of the {min_nodes} nodes waited for; check the daemons' --group",
            nodes.desired
        )
    } else {
        ready.message
    };
    for kind in ["Stalled", "Degraded"] {
        if let Some(failure) = model.condition(kind)
            && failure.is_true()
            && failure.reason != Reason::SingleCopy.as_str()
        {
            if !is_retrying(&model, &failure.reason) {
                fail_unless_transient(&failure.reason, &failure.message)?;
            }
            message.clone_from(&failure.message);
        }
    }

    let progress = NodeProgress {
        node: String::new(),
        bytes_done: status.slowest_bytes_done,
        bytes_total: status.size_bytes,
    };
    Ok(Readiness::Pending {
        message,
        progress: vec![progress],
    })
}

/// Whether the control plane is still working on a failure with this reason. For example, a model
/// whose writer has failed but has attempts left is both Degraded and Reconciling.
fn is_retrying(model: &Model, reason: &str) -> bool {
    model
        .condition("Reconciling")
        .is_some_and(|reconciling| reconciling.is_true() && reconciling.reason == reason)
}

/// Returns an error, which ends the wait, for a failure that a person has to fix.
fn fail_unless_transient(reason: &str, message: &str) -> Result<()> {
    match Reason::named(reason) {
        reason if reason.is_transient() => Ok(()),
        // `InvalidSpec` would give the exit status for wrong usage, but the fault is in the model
        // and not in this command's arguments.
        Reason::InvalidSpec => Err(Error::new(Reason::SourceNotFound, message)),
        reason => Err(Error::new(reason, message)),
    }
}

/// Returns the progress of the nodes on which `revision` is not ready, slowest first.
fn slowest_nodes(nodes: Vec<Node>, revision: &str) -> Vec<NodeProgress> {
    let mut progress = Vec::new();
    for node in nodes {
        let unfinished = node
            .models
            .iter()
            .find(|replica| replica.revision == revision && replica.state != "Ready");
        if let Some(replica) = unfinished {
            progress.push(NodeProgress {
                node: node.name.clone(),
                bytes_done: replica.bytes_done,
                bytes_total: replica.bytes_total,
            });
        }
    }
    progress.sort_by_key(|entry| entry.bytes_done);
    progress.truncate(MAX_NODES_SHOWN);
    progress
}
