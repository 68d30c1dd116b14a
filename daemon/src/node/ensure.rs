//! Waits for a model on a caller's behalf. The transfer belongs to the node, so the caller may leave at any time.

use std::time::{Duration, Instant};

use modelcache_manifest::{Error, Reason, Result};
use modelcache_proto::v1::LookupResponse;

use super::{Node, lookup::Basis};
use crate::question::{Question, Subject};

const PROGRESS_EVERY: Duration = Duration::from_millis(250);
/// An assignment that was just made may still be on its way here.
const ARRIVAL_TIME: Duration = Duration::from_secs(2);
const ARRIVAL_TIME_ONCE_REQUESTED: Duration = Duration::from_secs(15);
/// The control plane answers a changed source with a new revision, which is worth waiting for this often.
const MAX_SOURCE_CHANGES: u32 = 2;

impl Node {
    /// Calls `tell` with each new answer, up to the hit.
    pub(super) async fn ensure(&self, question: &Question, mut tell: impl FnMut(LookupResponse)) -> Result<()> {
        let mut changes = self.changed.subscribe();
        let outdated = self.look_past_old_failure(question).await?;
        let (mut told, mut watched, mut source_changes, mut give_up_at) = (None, None, 0, None);
        loop {
            let (answer, basis) = self.lookup(question).await;
            match basis {
                _ if answer.hit => {
                    tell(answer);
                    return Ok(());
                }
                Basis::Nothing => match give_up_at {
                    None => give_up_at = Some(Instant::now() + self.ask_for(question).await?),
                    Some(at) if Instant::now() < at => {}
                    Some(_) => return Err(Error::new(Reason::ModelNotFound, answer.message)),
                },
                Basis::Unresolved(Some(error)) if outdated.is_none_or(|until| Instant::now() >= until) => {
                    return Err(error);
                }
                Basis::Unresolved(_) => {}
                Basis::Copy(copy) => {
                    copy.ask();
                    let failures = copy.failures();
                    match (watched.replace((copy.pin, failures)), copy.last_failure()) {
                        (_, None) => {}
                        (None, Some(_)) if give_up_at.is_none() => copy.wake.notify_one(),
                        (Some(seen), Some(_)) if seen == (copy.pin, failures) => {}
                        (_, Some(it)) if it.reason == Reason::SourceChanged && source_changes < MAX_SOURCE_CHANGES => {
                            source_changes += 1;
                        }
                        (_, Some(error)) => return Err(error),
                    }
                    if told.as_ref() != Some(&answer) {
                        tell(told.insert(answer).clone());
                    }
                }
            }
            let pause = tokio::time::timeout(PROGRESS_EVERY, changes.changed());
            if self.shutdown.run_until_cancelled(pause).await.is_none() {
                return Err(Error::new(Reason::ControlPlaneUnavailable, "the daemon is shutting down; ask again"));
            }
        }
    }

    /// What failed before the call may be mended by now. Returns until when the node may still hear of that failure.
    async fn look_past_old_failure(&self, question: &Question) -> Result<Option<Instant>> {
        let (answer, basis) = self.counted_lookup(question).await;
        let is_unresolved = matches!(basis, Basis::Unresolved(Some(_)));
        if !is_unresolved && !matches!(&basis, Basis::Copy(copy) if copy.last_failure().is_some()) {
            return Ok(None);
        }
        // A model that was made for this source takes the caller's spelling of it, which may have a new password.
        if let Subject::Source(request) = &question.subject
            && request.default_name().as_str() == answer.name
        {
            let _ = self.fleet.request_model(&question.namespace, request, &self.group).await;
        }
        if is_unresolved {
            self.fleet.retry_model(&answer.namespace, &answer.name).await?;
        }
        Ok(Some(Instant::now() + ARRIVAL_TIME))
    }

    /// Returns how long to wait for the assignment.
    async fn ask_for(&self, question: &Question) -> Result<Duration> {
        let Subject::Source(request) = &question.subject else { return Ok(ARRIVAL_TIME) };
        self.fleet.request_model(&question.namespace, request, &self.group).await?;
        Ok(ARRIVAL_TIME_ONCE_REQUESTED)
    }
}
