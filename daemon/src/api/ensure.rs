//! Waits for a model on a caller's behalf. The download belongs to the node, so the caller may
//! leave at any time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, PinId, Reason, Result};
use modelcache_proto::v1::LookupResponse;
use tokio_util::sync::CancellationToken;

use super::{
    lookup::{Found, Lookups, Target},
    query::{Query, Subject},
};
use crate::{
    control::client::ControlClient,
    replicas::{replica::Replica, set::Replicas},
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// How long an assignment that somebody has just made may take to arrive here.
const ASSIGNMENT_WAIT: Duration = Duration::from_secs(2);
/// The same, for an assignment that this node has asked for.
const REQUESTED_ASSIGNMENT_WAIT: Duration = Duration::from_secs(15);
/// How often a caller waits for the new revision that follows a change of the source.
const MAX_SOURCE_CHANGES: u32 = 2;

#[derive(Clone)]
pub struct Ensurer {
    pub lookups: Arc<Lookups>,
    pub control: ControlClient,
    pub replicas: Arc<Replicas>,
    pub shutdown: CancellationToken,
}

impl Ensurer {
    /// Returns the hit. Until then, it calls `on_progress` with each new answer.
    pub async fn ensure(
        &self,
        query: &Query,
        mut on_progress: impl FnMut(LookupResponse),
    ) -> Result<LookupResponse> {
        let mut changes = self.replicas.subscribe();
        let ignore_old_error_until = self.retry_earlier_failure(query).await?;
        let mut assignment_deadline = None;
        let mut failures = FailureWatch::default();
        let mut last_answer = None;
        loop {
            let Found { answer, target } = self.lookups.lookup_uncounted(query).await;
            if answer.hit {
                return Ok(answer);
            }
            match target {
                Target::NotAssigned => match assignment_deadline {
                    None => {
                        assignment_deadline =
                            Some(Instant::now() + self.request_assignment(query).await?)
                    }
                    Some(deadline) if Instant::now() < deadline => {}
                    Some(_) => return Err(Error::new(Reason::ModelNotFound, answer.message)),
                },
                Target::Unresolved(Some(error)) if Instant::now() >= ignore_old_error_until => {
                    return Err(error);
                }
                Target::Unresolved(_) => {}
                Target::Replica(replica) => {
                    replica.request();
                    let is_new_assignment = assignment_deadline.is_some();
                    match failures.observe(
                        Attempts::of(&replica),
                        replica.last_error(),
                        is_new_assignment,
                    ) {
                        Next::Wait => {}
                        Next::RetryNow => replica.wake(),
                        Next::Fail(error) => return Err(error),
                    }
                    if last_answer.as_ref() != Some(&answer) {
                        on_progress(answer.clone());
                        last_answer = Some(answer);
                    }
                }
            }

            let waiting = tokio::time::timeout(PROGRESS_INTERVAL, changes.changed());
            if self.shutdown.run_until_cancelled(waiting).await.is_none() {
                return Err(Error::new(
                    Reason::ControlPlaneUnavailable,
                    "the daemon is shutting down; ask again",
                ));
            }
        }
    }

    /// Has the control plane try again what failed before the call, since the cause may be gone.
    /// Returns the time until which the node may still see that earlier failure.
    async fn retry_earlier_failure(&self, query: &Query) -> Result<Instant> {
        let Found { answer, target } = self.lookups.lookup(query).await;
        let has_failed = match &target {
            Target::NotAssigned => false,
            Target::Unresolved(error) => error.is_some(),
            Target::Replica(replica) => replica.last_error().is_some(),
        };
        if !has_failed {
            return Ok(Instant::now());
        }

        // A model that was created for this source takes the caller's form of the source, which may
        // have a new password.
        if let Subject::Source(request) = &query.subject
            && request.default_name().as_str() == answer.name
        {
            let _ = self
                .control
                .request_model(&query.namespace, request, &self.lookups.group)
                .await;
        }
        if matches!(target, Target::Unresolved(_)) {
            self.control
                .retry_model(&answer.namespace, &answer.name)
                .await?;
        }
        Ok(Instant::now() + ASSIGNMENT_WAIT)
    }

    /// Returns how long to wait for the assignment. Only a source can be asked for.
    async fn request_assignment(&self, query: &Query) -> Result<Duration> {
        let Subject::Source(request) = &query.subject else {
            return Ok(ASSIGNMENT_WAIT);
        };
        self.control
            .request_model(&query.namespace, request, &self.lookups.group)
            .await?;
        Ok(REQUESTED_ASSIGNMENT_WAIT)
    }
}

/// Tells one failure of a replica from the next.
#[derive(Clone, Copy, PartialEq)]
struct Attempts {
    pin: PinId,
    failures: u32,
}

impl Attempts {
    fn of(replica: &Replica) -> Self {
        Self {
            pin: replica.id.pin,
            failures: replica.failure_count(),
        }
    }
}

/// Decides which failures end a caller's wait: those that happen during the call.
#[derive(Default)]
struct FailureWatch {
    seen: Option<Attempts>,
    source_changes: u32,
}

#[derive(Debug, PartialEq)]
enum Next {
    Wait,
    RetryNow,
    Fail(Error),
}

impl FailureWatch {
    fn observe(
        &mut self,
        attempts: Attempts,
        error: Option<Error>,
        is_new_assignment: bool,
    ) -> Next {
        let earlier = self.seen.replace(attempts);
        let Some(error) = error else {
            return Next::Wait;
        };
        if earlier.is_none() && !is_new_assignment {
            // The failure is older than the call.
            return Next::RetryNow;
        }
        if earlier == Some(attempts) {
            return Next::Wait;
        }
        if error.reason == Reason::SourceChanged && self.source_changes < MAX_SOURCE_CHANGES {
            self.source_changes += 1;
            return Next::Wait;
        }
        Next::Fail(error)
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::Digest;

    use super::*;

    fn observe(
        watch: &mut FailureWatch,
        failures: u32,
        reason: Reason,
        is_new_assignment: bool,
    ) -> Next {
        let pin = Digest::of("pin").to_string().parse().unwrap();
        watch.observe(
            Attempts { pin, failures },
            Some(Error::new(reason, "")),
            is_new_assignment,
        )
    }

    #[test]
    fn only_a_failure_during_the_call_ends_it() {
        let denied = Reason::AccessDenied;
        let watch = &mut FailureWatch::default();
        assert_eq!(observe(watch, 3, denied, false), Next::RetryNow);
        assert_eq!(observe(watch, 3, denied, false), Next::Wait);
        assert_eq!(
            observe(watch, 4, denied, false),
            Next::Fail(Error::new(denied, ""))
        );

        let watch = &mut FailureWatch::default();
        assert_eq!(
            observe(watch, 1, denied, true),
            Next::Fail(Error::new(denied, ""))
        );
    }

    #[test]
    fn a_source_may_change_twice_during_a_call() {
        let changed = Reason::SourceChanged;
        let watch = &mut FailureWatch::default();
        assert_eq!(observe(watch, 1, changed, true), Next::Wait);
        assert_eq!(observe(watch, 2, changed, true), Next::Wait);
        assert_eq!(
            observe(watch, 3, changed, true),
            Next::Fail(Error::new(changed, ""))
        );
    }
}
