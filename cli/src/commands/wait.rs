//! Polls, so that a restart of the server in between does no harm.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, Identity, Match, Name, Reason, Request, Result, Selection};
use modelcache_proto::v1::{
    GetModelRequest, ListModelsRequest, ListNodesRequest, LookupRequest, LookupResponse, Model,
    Node,
};
use modelcache_transport::Remote;

use super::{answer, control_plane, node_cache};
use crate::{
    args::{CONTROL_PLANE_ADDRESS, NODE_ADDRESS, Output, Wait},
    console,
    meter::Meter,
};

const NODES_SHOWN: usize = 16;
const POLL_EVERY: Duration = Duration::from_millis(200);
/// A server or an assignment may be a moment behind us. Longer than this, and it is taken for a mistake.
const ABSENCE_ALLOWED: Duration = Duration::from_secs(5);
/// Once a server has answered, its absence is more likely a restart.
const OUTAGE_ALLOWED: Duration = Duration::from_secs(120);

enum Standing<T> {
    Done(T),
    /// With the bytes done and in all, for each node that is shown.
    Pending {
        why: String,
        progress: Vec<(String, u64, u64)>,
    },
}

pub async fn run(args: Wait, output: Output) -> Result<()> {
    let mut question = args.subject.question()?;
    if let Some(address) = &args.daemon {
        let daemon = args.client.daemon(address)?;
        let look =
            async || on_node(answer(&daemon, node_cache(&daemon).lookup(question.clone())).await?);
        let hit = poll(&args, look).await?;
        output.report(&hit, || console::print(&hit.path));
        return Ok(());
    }
    let (remote, of_serve) = match &args.control_plane {
        Some(address) => (args.client.control_plane(address)?, None),
        None if args.kube.is_meant() => {
            let cluster = args.kube.connect().await?;
            question.namespace = args
                .subject
                .namespace
                .clone()
                .unwrap_or_else(|| cluster.namespace().into());
            (cluster.control_plane().await?, None)
        }
        None => (
            args.client.control_plane(CONTROL_PLANE_ADDRESS)?,
            Some(args.client.control_plane(NODE_ADDRESS)?),
        ),
    };
    let look = async || {
        let (model, remote) = match (find(&remote, &question).await, &of_serve) {
            (Err(first), Some(other)) if first.reason == Reason::ControlPlaneUnavailable => {
                let found = find(other, &question).await;
                (
                    found.map_err(|second| {
                        if second.reason == Reason::ModelNotFound {
                            second
                        } else {
                            first
                        }
                    })?,
                    other,
                )
            }
            (found, _) => (found?, &remote),
        };
        let asked = ListNodesRequest {
            namespace: model.namespace.clone(),
            name: model.name.clone(),
            group: String::new(),
        };
        let target = model
            .status
            .as_ref()
            .map(|it| it.target_revision.clone())
            .unwrap_or_default();
        let mut standing = everywhere(model, args.nodes)?;
        // Who may not list nodes sees the slowest one's progress.
        if let Standing::Pending { progress, .. } = &mut standing
            && let Ok(listed) = answer(remote, control_plane(remote).list_nodes(asked)).await
        {
            *progress = slowest(listed.nodes, &target);
        }
        Ok(standing)
    };
    let model = poll(&args, look).await?;
    model
        .status
        .iter()
        .flat_map(|status| &status.warnings)
        .for_each(|warning| tracing::warn!("{warning}"));
    let ready = model
        .condition("Ready")
        .map(|ready| ready.message.as_str())
        .unwrap_or_default();
    output.report(&model, || {
        console::print(format!(
            "{}/{} is ready: {ready}",
            model.namespace, model.name
        ))
    });
    Ok(())
}

async fn poll<T>(args: &Wait, look: impl AsyncFn() -> Result<Standing<T>>) -> Result<T> {
    let mut last_word = "no answer came".to_owned();
    let polling = async {
        let mut meters = HashMap::new();
        let model = args.subject.model.split('?').next().unwrap_or_default();
        let mut last_seen = Instant::now();
        let mut outage_allowed = ABSENCE_ALLOWED;
        loop {
            match look().await {
                Ok(Standing::Done(value)) => return Ok(value),
                Ok(Standing::Pending { why, progress }) => {
                    last_seen = Instant::now();
                    outage_allowed = OUTAGE_ALLOWED;
                    last_word = why;
                    meters.retain(|shown, _| progress.iter().any(|(node, ..)| node == shown));
                    for (node, done, total) in progress {
                        let label = if node.is_empty() {
                            model.rsplit('/').next().unwrap_or_default()
                        } else {
                            &node
                        };
                        meters
                            .entry(node.clone())
                            .or_insert_with(|| Meter::new(label))
                            .show(done, total, done);
                    }
                }
                Err(error) => {
                    let allowed = match error.reason {
                        Reason::ControlPlaneUnavailable => outage_allowed,
                        Reason::ModelNotFound => ABSENCE_ALLOWED,
                        _ => Duration::ZERO,
                    };
                    if last_seen.elapsed() >= allowed {
                        return Err(error);
                    }
                    last_word = error.message;
                }
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    let limit = args.timeout.unwrap_or(Duration::MAX);
    tokio::time::timeout(limit, polling)
        .await
        .unwrap_or_else(|_| {
            Err(Error::new(
                Reason::TimedOut,
                format!(
                    "not ready after {}: {last_word}",
                    humantime::format_duration(limit)
                ),
            ))
        })
}

async fn find(remote: &Remote, question: &LookupRequest) -> Result<Model> {
    let namespace = Name::namespace(&question.namespace)?.to_string();
    if question.source.is_empty() {
        let request = GetModelRequest {
            namespace,
            name: question.name.clone(),
        };
        return Ok(answer(remote, control_plane(remote).get_model(request))
            .await?
            .model
            .unwrap_or_default());
    }
    let request = Request::parse(
        &question.source,
        &question.include,
        &question.exclude,
        &question.sha256,
    )?;
    let request = request.with_unpack(question.unpack);
    let is_meant = |model: &Model| {
        let spec = model.spec.clone().unwrap_or_default();
        let status = model.status.clone().unwrap_or_default();
        Selection::new(&spec.include, &spec.exclude).is_ok_and(|selection| {
            let held = Identity {
                source: spec.source,
                selection,
                sha256: spec.sha256.parse().ok(),
                unpack: spec.unpack,
                written_as: None,
            };
            request.matches(&held, Some(&status.commit)) == Match::Exact
        })
    };
    let listed = answer(
        remote,
        control_plane(remote).list_models(ListModelsRequest { namespace }),
    )
    .await?;
    let missing = || {
        Error::new(
            Reason::ModelNotFound,
            format!("no model has {}; assign it first", request.identity()),
        )
    };
    listed.models.into_iter().find(is_meant).ok_or_else(missing)
}

/// A failure that needs a person ends the wait. It is never wrong usage of this command.
fn unless_lasting(reason: &str, message: &str) -> Result<()> {
    match Reason::named(reason) {
        reason if reason.is_transient() => Ok(()),
        Reason::InvalidSpec => Err(Error::new(Reason::SourceNotFound, message)),
        reason => Err(Error::new(reason, message)),
    }
}

fn everywhere(model: Model, least_nodes: u32) -> Result<Standing<Model>> {
    let status = model.status.clone().unwrap_or_default();
    let nodes = status.nodes.unwrap_or_default();
    let ready = model.condition("Ready").cloned().unwrap_or_default();
    if ready.is_true()
        && nodes.ready == nodes.desired
        && (nodes.ready >= least_nodes || ready.reason == "OnDemand")
    {
        return Ok(Standing::Done(model));
    }
    let mut why = match nodes.desired < least_nodes && ready.is_true() {
        true => format!(
            "its groups have {} of the {least_nodes} nodes waited for; check the daemons' --group",
            nodes.desired
        ),
        false => ready.message,
    };
    for trouble in ["Stalled", "Degraded"]
        .into_iter()
        .filter_map(|kind| model.condition(kind))
        .filter(|it| it.is_true())
    {
        // A writer that has attempts left is Degraded, and still Reconciling.
        if !model
            .condition("Reconciling")
            .is_some_and(|it| it.is_true() && it.reason == trouble.reason)
        {
            unless_lasting(&trouble.reason, &trouble.message)?;
        }
        why.clone_from(&trouble.message);
    }
    Ok(Standing::Pending {
        why,
        progress: vec![(String::new(), status.slowest_bytes_done, status.size_bytes)],
    })
}

fn slowest(nodes: Vec<Node>, revision: &str) -> Vec<(String, u64, u64)> {
    let progress = |node: Node| {
        let copy = node
            .models
            .iter()
            .find(|it| it.revision == revision && it.state != "Ready")?;
        Some((node.name, copy.bytes_done, copy.bytes_total))
    };
    let mut all: Vec<_> = nodes.into_iter().filter_map(progress).collect();
    all.sort_by_key(|(_, done, _)| *done);
    all.truncate(NODES_SHOWN);
    all
}

fn on_node(found: LookupResponse) -> Result<Standing<LookupResponse>> {
    match found.reason.as_str() {
        _ if found.hit => return Ok(Standing::Done(found)),
        "NotAssigned" | "OtherSelection" => {
            return Err(Error::new(Reason::ModelNotFound, found.message));
        }
        "Resolving" | "Standby" | "Queued" | "Fetching" | "Damaged" => {}
        failure => unless_lasting(failure, &found.message)?,
    }
    Ok(Standing::Pending {
        why: found.message,
        progress: vec![(String::new(), found.bytes_done, found.bytes_total)],
    })
}
