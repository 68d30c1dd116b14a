//! How a writer's Job is, in words for the model's owner, who cannot see the init namespace.

use std::time::Duration;

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{ContainerState, Pod},
};
use modelcache_manifest::{Error, Reason, quoted};

use super::{
    World, is_deleted,
    jobs::{end_of, pods_of},
};
use crate::decide::writing::Job as State;

const LINES_SHOWN: usize = 5;
/// The scheduler may see a pod before it sees that the pod's claim is bound.
const SCHEDULING_TIME: Duration = Duration::from_secs(5);

fn container_of(pod: &Pod) -> Option<&ContainerState> {
    pod.status
        .as_ref()?
        .container_statuses
        .as_ref()?
        .first()?
        .state
        .as_ref()
}

/// `secrets` are the values that the Job was given. If those are no longer known, its log is not shown.
pub fn state(
    job: &Job,
    start_deadline: Duration,
    secrets: Option<&[String]>,
    world: &World,
) -> State {
    let pod = pods_of(world, job).next();
    let container = pod.and_then(container_of);
    let status = pod.and_then(|it| it.status.as_ref());
    let failed = |message: String| State::Failed(Error::new(Reason::WriterFailed, message));
    let deadline = job
        .spec
        .as_ref()
        .and_then(|it| it.active_deadline_seconds)
        .unwrap_or(i64::MAX)
        .unsigned_abs();
    let end = end_of(job);
    // A writer that is told to stop may exit with 0, half done.
    let is_interrupted = pod.is_some_and(is_deleted)
        || status.is_some_and(|it| it.phase.as_deref() == Some("Failed"));
    match container.and_then(|it| it.terminated.as_ref()) {
        _ if end.is_some_and(|it| it.type_ == "Complete") && !is_interrupted => State::Succeeded,
        Some(ended) if ended.exit_code == 0 && end.is_none() && !is_interrupted => State::Running,
        _ if world.age(job).as_secs() >= deadline => State::Failed(Error::new(
            Reason::WriterTimedOut,
            format!("the writer did not end within {deadline} s; raise its activeDeadlineSeconds"),
        )),
        _ if pod.is_some_and(is_deleted) => failed("the writer's pod was deleted".into()),
        Some(ended) if ended.exit_code != 0 => {
            let cause = ended
                .reason
                .as_ref()
                .filter(|it| *it != "Error")
                .map(|it| format!(" ({it})"));
            let lines = secrets.map_or("it runs again".into(), |it| {
                last_lines(ended.message.as_deref().unwrap_or_default(), it)
            });
            failed(format!(
                "the writer exited with {}{}; {lines}",
                ended.exit_code,
                cause.unwrap_or_default()
            ))
        }
        _ if is_interrupted || end.is_some() => {
            let cause = status
                .and_then(|it| it.message.as_deref())
                .unwrap_or("it was deleted");
            failed(format!("the writer's pod did not finish: {cause}"))
        }
        _ if container.is_some_and(|it| it.running.is_some()) => State::Running,
        _ if world.age(job) < start_deadline => State::Starting(hindrance(job, pod, world)),
        _ => State::Failed(hindrance(job, pod, world).unwrap_or_else(|| {
            let remedy = "see the events of the init namespace, or raise its startDeadlineSeconds";
            Error::new(
                Reason::WriterNotStarted,
                format!("the writer did not start within {start_deadline:?}; {remedy}"),
            )
        })),
    }
}

fn hindrance(job: &Job, pod: Option<&Pod>, world: &World) -> Option<Error> {
    let Some(pod) = pod else {
        let refusal = world
            .cluster
            .job_refusals
            .iter()
            .find(|it| it.involved_object.uid == job.metadata.uid)?;
        let message = format!(
            "Kubernetes refuses the writer's pod: {}",
            refusal.message.as_deref()?
        );
        return Some(Error::new(Reason::WriterRefused, message));
    };
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    if let Some(it) = conditions.find(|it| it.reason.as_deref() == Some("Unschedulable")) {
        let message = format!(
            "the writer's pod fits nowhere; lower its requests, or make room: {}",
            it.message.as_deref()?
        );
        return (world.age(pod) >= SCHEDULING_TIME)
            .then(|| Error::new(Reason::WriterUnschedulable, message));
    }
    let waiting = container_of(pod)?.waiting.as_ref()?;
    match waiting.reason.as_deref()? {
        "ContainerCreating" => None,
        reason if reason.contains("Image") => {
            let image = pod.spec.as_ref()?.containers.first()?.image.as_deref()?;
            let message =
                format!("cannot get the writer's image {image}; check its name and pull secrets");
            Some(Error::new(Reason::WriterImageUnavailable, message))
        }
        reason => {
            let message = format!(
                "the writer waits with {reason}: {}",
                waiting.message.as_deref()?
            );
            Some(Error::new(Reason::WriterNotStarted, message))
        }
    }
}

/// Without the Secret's values, and without the user or the query of any URL.
fn last_lines(log: &str, secrets: &[String]) -> String {
    let mut parts: Vec<_> = secrets
        .iter()
        .flat_map(|it| it.lines())
        .map(str::trim)
        .filter(|it| it.len() > 3)
        .collect();
    parts.sort_by_key(|part| std::cmp::Reverse(part.len()));
    let log = parts
        .iter()
        .fold(log.to_owned(), |log, part| log.replace(part, "…"));
    let hide = |word: &str| match word
        .split_once('?')
        .filter(|(_, query)| query.contains('='))
        .map_or(word, |it| it.0)
    {
        word if let Some((before, rest)) = word.split_once("://") => {
            let authority = rest.split('/').next().unwrap_or_default();
            format!(
                "{before}://{}",
                &rest[authority.rfind('@').map_or(0, |at| at + 1)..]
            )
        }
        word => word.into(),
    };
    let lines = log.split(['\n', '\r']).map(|line| {
        line.split_whitespace()
            .map(hide)
            .collect::<Vec<_>>()
            .join(" ")
    });
    let lines: Vec<_> = lines
        .filter(|line| !line.is_empty())
        .map(|line| quoted(&line))
        .collect();
    match &lines[lines.len().saturating_sub(LINES_SHOWN)..] {
        [] => "it logged nothing".into(),
        last => format!("its last lines: {}", last.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_cut_to_its_end_and_shows_no_secret() {
        let log = "1\n2\n3\r4\ntoken hunter2 refused\nGET https://me:pw@host/f?sig=x failed\n\nurl: /f?sig=x why?\n";
        let shown = r#"its last lines: "3", "4", "token … refused", "GET https://host/f failed", "url: /f why?""#;
        assert_eq!(last_lines(log, &["hunter2\n".into(), "1".into()]), shown);
    }
}
