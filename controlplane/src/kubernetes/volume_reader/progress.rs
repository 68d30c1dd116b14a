//! Says how the Job that reads a volume is doing. No I/O.

use k8s_openapi::{
    api::{batch::v1::Job, core::v1::Pod},
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use modelcache_manifest::{Error, Reason};

use super::READ_AS;
use crate::kubernetes::cluster::object::{
    container_statuses, end_of, failed_exit, is_complete, is_running,
};

/// A pod that has not started is reported after this long.
const START_TIME: SignedDuration = SignedDuration::from_secs(15);
/// Pulling an image and attaching a volume may take this long.
const CREATION_TIME: SignedDuration = SignedDuration::from_secs(120);
/// It is replaced after this long, since the volume may have moved to another node.
const START_DEADLINE: SignedDuration = SignedDuration::from_secs(600);

pub struct Progress {
    pub status: Error,
    pub must_start_again: bool,
}

pub fn reading(job: &str) -> Error {
    Error::new(
        Reason::ReadingVolume,
        format!("the Job {job} reads the volume; its log has the progress"),
    )
}

/// The model is not resolved, so a Job that has succeeded was for an earlier state of it.
pub fn of_job(job: &Job, pod: Option<&Pod>, now: Timestamp) -> Progress {
    let name = job.name_any();
    let failed = |message: String| Error::new(Reason::SourceUnreadable, message);
    if is_complete(job) {
        return Progress {
            status: reading(&name),
            must_start_again: true,
        };
    }

    let exit = pod.and_then(|pod| container_statuses(pod).find_map(failed_exit));
    if let Some(cause) = exit.or_else(|| end_of(job)?.message.clone()) {
        let mut message = format!("the Job {name} has failed: {cause}");
        if cause.contains("Permission denied") {
            message += &format!(", or name another in the annotation {READ_AS}");
        }
        message += " (it runs again in 5 minutes, or when the model is refreshed)";
        return Progress {
            status: failed(message),
            must_start_again: false,
        };
    }

    let has_started = pod.is_some_and(|pod| is_running(pod) || phase(pod) == Some("Succeeded"));
    let age = job
        .creation_timestamp()
        .map_or(SignedDuration::ZERO, |time| now.duration_since(time.0));
    let obstacle = why_not_started(pod, age).filter(|_| !has_started && age >= START_TIME);
    Progress {
        status: match obstacle {
            Some(cause) => failed(format!(
                "the Job {name} does not start: {cause}; see its events"
            )),
            None => reading(&name),
        },
        must_start_again: !has_started && age >= START_DEADLINE,
    }
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

fn why_not_started(pod: Option<&Pod>, age: SignedDuration) -> Option<String> {
    let Some(pod) = pod else {
        return Some("Kubernetes refuses its pod, as for a quota or a policy".into());
    };

    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    if let Some(unschedulable) =
        conditions.find(|condition| condition.reason.as_deref() == Some("Unschedulable"))
    {
        return unschedulable.message.clone();
    }

    let waiting = container_statuses(pod)
        .next()?
        .state
        .as_ref()?
        .waiting
        .as_ref()?;
    match waiting.reason.as_deref()? {
        "ContainerCreating" => {
            (age >= CREATION_TIME).then(|| "it still waits for its volume or its image".into())
        }
        reason => Some(format!(
            "{reason}, {}",
            waiting.message.as_deref().unwrap_or_default()
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn progress(seconds: i64, job_status: Value, pod_status: Value) -> (Reason, String, bool) {
        let metadata = json!({ "name": "read", "creationTimestamp": "1970-01-01T00:00:00Z" });
        let job =
            serde_json::from_value(json!({ "metadata": metadata, "status": job_status })).unwrap();
        let pod = (!pod_status.is_null())
            .then(|| serde_json::from_value(json!({ "status": pod_status })).unwrap());
        let found = of_job(&job, pod.as_ref(), Timestamp::from_second(seconds).unwrap());
        (
            found.status.reason,
            found.status.message,
            found.must_start_again,
        )
    }

    #[test]
    fn a_pod_that_does_not_start_is_reported_and_then_replaced() {
        let condition = json!({
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable",
            "message": "in use",
        });
        let pending = json!({ "conditions": [condition] });
        assert_eq!(
            progress(1, json!({}), pending.clone()).0,
            Reason::ReadingVolume
        );

        let (reason, message, must_start_again) = progress(20, json!({}), pending.clone());
        assert_eq!(
            (reason, must_start_again),
            (Reason::SourceUnreadable, false)
        );
        assert!(message.contains("in use"), "{message}");
        assert!(progress(600, json!({}), pending).2);
        assert!(
            progress(20, json!({}), Value::Null)
                .1
                .contains("refuses its pod")
        );
    }

    #[test]
    fn a_long_read_is_left_alone_and_an_earlier_one_is_repeated() {
        let running = json!({ "containerStatuses": [{ "state": { "running": {} } }] });
        let (reason, _, must_start_again) = progress(9000, json!({}), running);
        assert_eq!((reason, must_start_again), (Reason::ReadingVolume, false));

        let complete = json!({ "conditions": [{ "type": "Complete", "status": "True" }] });
        assert!(progress(30, complete, Value::Null).2);
    }

    #[test]
    fn a_volume_that_does_not_attach_is_reported_in_the_end() {
        let state = json!({ "waiting": { "reason": "ContainerCreating" } });
        let creating = json!({ "containerStatuses": [{ "state": state }] });
        let reason_at = |seconds| progress(seconds, json!({}), creating.clone()).0;
        assert_eq!(reason_at(60), Reason::ReadingVolume);
        assert_eq!(reason_at(120), Reason::SourceUnreadable);
    }
}
