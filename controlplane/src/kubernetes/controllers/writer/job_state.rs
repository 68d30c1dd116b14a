//! Describes how a writer's Job is doing, for a model's owner who cannot see the init namespace.

use std::{cmp::Reverse, time::Duration};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{ContainerState, ContainerStateTerminated, ContainerStatus, Pod},
};
use modelcache_manifest::{Error, Reason, quoted};

use crate::{
    kubernetes::cluster::{
        object::{end_of, is_complete, is_deleted, is_image_failure},
        view::ClusterView,
    },
    policy::writer::JobState,
};

const LOG_LINES_SHOWN: usize = 5;
/// A pod counts as unschedulable only after this long. The scheduler may see it before it sees that
/// the pod's claim is bound.
const SCHEDULING_TIME: Duration = Duration::from_secs(5);

/// `secrets` are the values that the Job was given. If those are unknown, its log is not shown.
pub fn of_job(
    job: &Job,
    start_deadline: Duration,
    secrets: Option<&[String]>,
    view: &ClusterView,
) -> JobState {
    let pod = view.cluster.pods_of(job).next();
    let pod_status = pod.and_then(|pod| pod.status.as_ref());
    let container = pod.and_then(container_state);
    let exit = container.and_then(|state| state.terminated.as_ref());
    let has_ended = end_of(job).is_some();
    let is_pod_deleted = pod.is_some_and(is_deleted);
    // An exit code of 0 is not enough, since a writer that is told to stop may give it half done.
    let was_interrupted = is_pod_deleted
        || pod_status.is_some_and(|status| status.phase.as_deref() == Some("Failed"));

    if !was_interrupted && is_complete(job) {
        return JobState::Succeeded;
    }
    if !was_interrupted && !has_ended && exit.is_some_and(|exit| exit.exit_code == 0) {
        return JobState::Running;
    }
    if let Some(deadline) = job
        .spec
        .as_ref()
        .and_then(|spec| spec.active_deadline_seconds)
        && view.age(job).as_secs() >= deadline.unsigned_abs()
    {
        let message =
            format!("the writer did not end within {deadline} s; raise its activeDeadlineSeconds");
        return JobState::Failed(Error::new(Reason::WriterTimedOut, message));
    }

    let failed = |message: String| JobState::Failed(Error::new(Reason::WriterFailed, message));
    if is_pod_deleted {
        return failed("the writer's pod was deleted".into());
    }
    if let Some(exit) = exit.filter(|exit| exit.exit_code != 0) {
        return failed(describe_exit(exit, secrets));
    }
    if was_interrupted || has_ended {
        let cause = pod_status
            .and_then(|status| status.message.as_deref())
            .unwrap_or("it was deleted");
        return failed(format!("the writer's pod did not finish: {cause}"));
    }
    if container.is_some_and(|state| state.running.is_some()) {
        return JobState::Running;
    }

    let error = start_error(job, pod, view);
    if view.age(job) < start_deadline {
        return JobState::Starting(error);
    }
    JobState::Failed(error.unwrap_or_else(|| {
        let remedy = "see the events of the init namespace, or raise its startDeadlineSeconds";
        Error::new(
            Reason::WriterNotStarted,
            format!("the writer did not start within {start_deadline:?}; {remedy}"),
        )
    }))
}

fn container_status(pod: &Pod) -> Option<&ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.first()
}

fn container_state(pod: &Pod) -> Option<&ContainerState> {
    container_status(pod)?.state.as_ref()
}

fn describe_exit(exit: &ContainerStateTerminated, secrets: Option<&[String]>) -> String {
    let reason = match exit.reason.as_deref() {
        None | Some("Error") => String::new(),
        Some(reason) => format!(" ({reason})"),
    };
    let detail = match secrets {
        Some(secrets) => last_lines(exit.message.as_deref().unwrap_or_default(), secrets),
        None => "it runs again".into(),
    };
    format!(
        "the writer exited with {}{reason}; {detail}",
        exit.exit_code
    )
}

/// What keeps the writer's container from starting, if that is known.
fn start_error(job: &Job, pod: Option<&Pod>, view: &ClusterView) -> Option<Error> {
    let Some(pod) = pod else {
        let refusal = view
            .cluster
            .job_refusals
            .iter()
            .find(|event| event.involved_object.uid == job.metadata.uid)?;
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
    if let Some(condition) =
        conditions.find(|condition| condition.reason.as_deref() == Some("Unschedulable"))
    {
        if view.age(pod) < SCHEDULING_TIME {
            return None;
        }
        let detail = condition.message.as_deref()?;
        let message =
            format!("the writer's pod fits nowhere; lower its requests, or make room: {detail}");
        return Some(Error::new(Reason::WriterUnschedulable, message));
    }

    let waiting = container_state(pod)?.waiting.as_ref()?;
    match waiting.reason.as_deref()? {
        "ContainerCreating" => None,
        reason if is_image_failure(reason) => {
            let image = &container_status(pod)?.image;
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

/// The end of a log, without the secrets, and without the user or the query of any URL.
fn last_lines(log: &str, secrets: &[String]) -> String {
    let mut lines = Vec::new();
    for line in hide_secrets(log, secrets).split(['\n', '\r']) {
        let words: Vec<_> = line.split_whitespace().map(hide_url_secrets).collect();
        if !words.is_empty() {
            lines.push(quoted(&words.join(" ")));
        }
    }
    match &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..] {
        [] => "it logged nothing".into(),
        last => format!("its last lines: {}", last.join(", ")),
    }
}

/// Hides each line of each secret, unless it is too short to be one. The longest go first, since
/// one may contain another.
fn hide_secrets(log: &str, secrets: &[String]) -> String {
    let lines = secrets
        .iter()
        .flat_map(|secret| secret.lines())
        .map(str::trim);
    let mut parts: Vec<_> = lines.filter(|line| line.len() > 3).collect();
    parts.sort_by_key(|part| Reverse(part.len()));
    parts
        .iter()
        .fold(log.to_owned(), |log, part| log.replace(part, "…"))
}

fn hide_url_secrets(word: &str) -> String {
    let word = match word.split_once('?') {
        Some((before, query)) if query.contains('=') => before,
        _ => word,
    };
    let Some((scheme, rest)) = word.split_once("://") else {
        return word.into();
    };
    let authority = rest.split('/').next().unwrap_or_default();
    let host_start = authority.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[host_start..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_cut_to_its_end_and_shows_no_secret() {
        let log = "1\n2\n3\r4\ntoken hunter2 refused\nGET https://me:pw@host/f?sig=x failed\n\n\
                   url: /f?sig=x why?\n";
        let lines = r#""3", "4", "token … refused", "GET https://host/f failed", "url: /f why?""#;
        assert_eq!(
            last_lines(log, &["hunter2\n".into(), "1".into()]),
            format!("its last lines: {lines}")
        );
    }
}
