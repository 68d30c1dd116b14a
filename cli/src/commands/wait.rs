//! Polls, so that a restart of the server in between does no harm.

use std::time::{Duration, Instant};

use modelcache_manifest::{Identity, Match, Name, Problem, Reason, Request, Result, Selection};
use modelcache_proto::v1::{GetModelRequest, ListModelsRequest, LookupRequest, LookupResponse, Model};
use modelcache_transport::Remote;

use super::{answer, control_plane, node_cache};
use crate::{
    args::{CONTROL_PLANE_ADDRESS, NODE_ADDRESS, Output, Wait},
    console,
    meter::Meter,
};

const POLL_EVERY: Duration = Duration::from_millis(200);
/// A server or an assignment may be a moment behind us. Longer than this, and it is taken for a mistake.
const ABSENCE_ALLOWED: Duration = Duration::from_secs(5);
/// Once a server has answered, its absence is more likely a restart.
const OUTAGE_ALLOWED: Duration = Duration::from_secs(120);

enum Standing<T> {
    Done(T),
    Pending { why: String, bytes_done: u64, bytes_total: u64 },
}

pub async fn run(args: Wait, output: Output) -> Result<()> {
    let question = args.subject.question()?;
    if let Some(address) = &args.daemon {
        let daemon = args.client.daemon(address)?;
        let look = async || on_node(answer(&daemon, node_cache(&daemon).lookup(question.clone())).await?);
        let hit = poll(&args, look).await?;
        output.report(&hit, || console::print(&hit.path));
        return Ok(());
    }
    let remote = args.client.control_plane(args.control_plane.as_deref().unwrap_or(CONTROL_PLANE_ADDRESS))?;
    let of_serve = args.control_plane.is_none().then(|| args.client.control_plane(NODE_ADDRESS)).transpose()?;
    let look = async || {
        let model = match (find(&remote, &question).await, &of_serve) {
            (Err(first), Some(other)) if first.reason == Reason::ControlPlaneUnavailable => find(other, &question)
                .await
                .map_err(|second| if second.reason == Reason::ModelNotFound { second } else { first }),
            (found, _) => found,
        };
        everywhere(model?, args.nodes)
    };
    let model = poll(&args, look).await?;
    let ready = model.condition("Ready").map(|ready| ready.message.as_str()).unwrap_or_default();
    output.report(&model, || console::print(format!("{}/{} is ready: {ready}", model.namespace, model.name)));
    Ok(())
}

async fn poll<T>(args: &Wait, look: impl AsyncFn() -> Result<Standing<T>>) -> Result<T> {
    let mut last_word = "no answer came".to_owned();
    let polling = async {
        let mut meter =
            Meter::new(args.subject.model.split('?').next().unwrap_or_default().rsplit('/').next().unwrap_or_default());
        let (mut last_seen, mut outage_allowed) = (Instant::now(), ABSENCE_ALLOWED);
        loop {
            match look().await {
                Ok(Standing::Done(value)) => return Ok(value),
                Ok(Standing::Pending { why, bytes_done, bytes_total }) => {
                    (last_seen, outage_allowed, last_word) = (Instant::now(), OUTAGE_ALLOWED, why);
                    meter.show(bytes_done, bytes_total, bytes_done);
                }
                Err(problem) => {
                    let allowed = match problem.reason {
                        Reason::ControlPlaneUnavailable => outage_allowed,
                        Reason::ModelNotFound => ABSENCE_ALLOWED,
                        _ => Duration::ZERO,
                    };
                    if last_seen.elapsed() >= allowed {
                        return Err(problem);
                    }
                    last_word = problem.message;
                }
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    let limit = args.timeout.unwrap_or(Duration::MAX);
    tokio::time::timeout(limit, polling).await.unwrap_or_else(|_| {
        Err(Problem::new(
            Reason::TimedOut,
            format!("not ready after {}: {last_word}", humantime::format_duration(limit)),
        ))
    })
}

async fn find(remote: &Remote, question: &LookupRequest) -> Result<Model> {
    let namespace = Name::namespace(&question.namespace)?.to_string();
    if question.source.is_empty() {
        let request = GetModelRequest { namespace, name: question.name.clone() };
        return Ok(answer(remote, control_plane(remote).get_model(request)).await?.model.unwrap_or_default());
    }
    let request = Request::parse(&question.source, &question.include, &question.exclude, &question.sha256)?;
    let is_meant = |model: &Model| {
        let (spec, status) = (model.spec.clone().unwrap_or_default(), model.status.clone().unwrap_or_default());
        Selection::new(&spec.include, &spec.exclude).is_ok_and(|selection| {
            let held = Identity { source: spec.source, selection, sha256: spec.sha256.parse().ok() };
            request.matches(&held, Some(&status.commit)) == Match::Exact
        })
    };
    let listed = answer(remote, control_plane(remote).list_models(ListModelsRequest { namespace })).await?;
    let missing =
        || Problem::new(Reason::ModelNotFound, format!("no model has {}; assign it first", request.identity()));
    listed.models.into_iter().find(is_meant).ok_or_else(missing)
}

/// A failure that needs a person ends the wait. It is never wrong usage of this command.
fn unless_lasting(reason: &str, message: &str) -> Result<()> {
    match Reason::named(reason) {
        reason if reason.is_transient() => Ok(()),
        Reason::InvalidSpec => Err(Problem::new(Reason::SourceNotFound, message)),
        reason => Err(Problem::new(reason, message)),
    }
}

fn everywhere(model: Model, least_nodes: u32) -> Result<Standing<Model>> {
    let status = model.status.clone().unwrap_or_default();
    let (nodes, ready) = (status.nodes.unwrap_or_default(), model.condition("Ready").cloned().unwrap_or_default());
    if ready.is_true() && nodes.ready == nodes.desired && (nodes.ready >= least_nodes || ready.reason == "OnDemand") {
        return Ok(Standing::Done(model));
    }
    let mut why = match nodes.desired < least_nodes && ready.is_true() {
        true => format!(
            "its groups have {} of the {least_nodes} nodes waited for; check the daemons' --group",
            nodes.desired
        ),
        false => ready.message,
    };
    for trouble in
        ["Stalled", "Degraded"].into_iter().filter_map(|kind| model.condition(kind)).filter(|it| it.is_true())
    {
        unless_lasting(&trouble.reason, &trouble.message)?;
        why.clone_from(&trouble.message);
    }
    Ok(Standing::Pending { why, bytes_done: status.slowest_bytes_done, bytes_total: status.size_bytes })
}

fn on_node(found: LookupResponse) -> Result<Standing<LookupResponse>> {
    match found.reason.as_str() {
        _ if found.hit => return Ok(Standing::Done(found)),
        "NotAssigned" | "OtherSelection" => return Err(Problem::new(Reason::ModelNotFound, found.message)),
        "Resolving" | "Standby" | "Queued" | "Fetching" | "Damaged" => {}
        failure => unless_lasting(failure, &found.message)?,
    }
    Ok(Standing::Pending { why: found.message, bytes_done: found.bytes_done, bytes_total: found.bytes_total })
}
