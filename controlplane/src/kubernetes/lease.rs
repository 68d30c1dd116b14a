//! Elects the leader through a Lease. Expiry is judged by our own clock alone, so clocks need not agree.

use std::time::{Duration, Instant, SystemTime};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use modelcache_manifest::{Error, Reason};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{api, names::PRODUCT};

const DURATION: Duration = Duration::from_secs(15);
/// A leader that cannot renew stops well before another may take over.
const RENEW_WITHIN: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A leader whose own thread has not come round for this long must not keep the Lease.
const STUCK_AFTER: Duration = Duration::from_secs(60);
const ADDRESS: &str = "modelcache.dev/leader-address";
const EPOCH: &str = "modelcache.dev/epoch";

#[derive(Clone)]
pub struct Election {
    pub leases: Api<Lease>,
    /// The pod's name.
    pub identity: String,
    /// Where followers reach this replica.
    pub address: String,
}

pub struct Term {
    pub epoch: u64,
    /// No later than any follower could have seen it begin.
    began: Instant,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease
        .spec
        .as_ref()?
        .holder_identity
        .as_deref()
        .filter(|holder| !holder.is_empty())
}

impl Election {
    /// Follows until this replica leads. `follow` hears the leader's address at each look.
    pub async fn win(&self, mut follow: impl FnMut(Option<&str>)) -> Term {
        let mut unchanged = (None, Instant::now());
        loop {
            match api::call("read the Lease", self.leases.get_opt(PRODUCT)).await {
                Ok(lease) => {
                    let version = lease.as_ref().and_then(|lease| lease.resource_version());
                    if version != unchanged.0 {
                        unchanged = (version, Instant::now());
                    }
                    let is_held = |lease: &&Lease| {
                        holder(lease).is_some_and(|it| it != self.identity)
                            && unchanged.1.elapsed() < DURATION
                    };
                    let held = lease.as_ref().filter(is_held);
                    follow(
                        held.and_then(|lease| lease.annotations().get(ADDRESS))
                            .map(String::as_str),
                    );
                    if held.is_none() {
                        let began = Instant::now();
                        match self.take(lease).await {
                            Ok(epoch) => return Term { epoch, began },
                            Err(error) if api::code(&error) == Some(409) => continue,
                            Err(error) => {
                                tracing::warn!("{}", api::describe("take the Lease", &error))
                            }
                        }
                    }
                }
                Err(error) => tracing::warn!("{error}"),
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn take(&self, found: Option<Lease>) -> kube::Result<u64> {
        let new = || Lease {
            metadata: ObjectMeta {
                name: Some(PRODUCT.into()),
                ..ObjectMeta::default()
            },
            spec: None,
        };
        let exists = found.is_some();
        let mut lease = found.unwrap_or_else(new);
        // The clock keeps the epoch growing even when the Lease was deleted.
        let clock = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_millis() as u64);
        let epoch = lease
            .annotations()
            .get(EPOCH)
            .and_then(|it| it.parse().ok())
            .map_or(0, |it: u64| it + 1)
            .max(clock);
        lease.annotations_mut().extend([
            (EPOCH.into(), epoch.to_string()),
            (ADDRESS.into(), self.address.clone()),
        ]);
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            acquire_time: Some(MicroTime(Timestamp::now())),
            renew_time: Some(MicroTime(Timestamp::now())),
            lease_transitions: Some(
                lease
                    .spec
                    .and_then(|spec| spec.lease_transitions)
                    .map_or(0, |count| count + 1),
            ),
            ..LeaseSpec::default()
        });
        let params = PostParams::default();
        api::bounded(async {
            if exists {
                self.leases.replace(PRODUCT, &params, &lease).await
            } else {
                self.leases.create(&params, &lease).await
            }
        })
        .await?;
        Ok(epoch)
    }

    /// Renews until the Lease is lost, and says how. It has a thread and a connection of its own, so that a busy leader
    /// stays the leader. That thread cancels `running`, since the caller's may be the one that is stuck.
    pub async fn hold(&self, Term { began, .. }: Term, running: CancellationToken) -> Error {
        let election = self.clone();
        let how = apart(running, STUCK_AFTER, async move || {
            let namespace = election.leases.namespace().unwrap_or_default();
            match api::connect().await {
                Ok(client) => Self {
                    leases: Api::namespaced(client, namespace),
                    ..election
                }
                .renew(began)
                .await
                .into(),
                Err(error) => error.message,
            }
        });
        let how = how
            .await
            .unwrap_or_else(|| "this replica was stuck; check its CPU and memory".into());
        Error::new(
            Reason::ControlPlaneUnavailable,
            format!("no longer the leader, so starting again: {how}"),
        )
    }

    async fn renew(&self, began: Instant) -> &'static str {
        let mut deadline = tokio::time::Instant::from(began) + RENEW_WITHIN;
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let started = tokio::time::Instant::now();
            let renew = |spec: &mut LeaseSpec| spec.renew_time = Some(MicroTime(Timestamp::now()));
            match tokio::time::timeout_at(deadline, self.change_if_ours(renew)).await {
                Ok(Ok(true)) => deadline = started + RENEW_WITHIN,
                Ok(Ok(false)) => break "the Lease was removed, or is another replica's",
                Ok(Err(error)) if started < deadline => {
                    tracing::warn!("{}", api::describe("renew the Lease", &error))
                }
                _ => break "the Lease could not be renewed in time; check the API server",
            }
        }
    }

    /// Lets another replica lead at once.
    pub async fn resign(&self) {
        let _ = tokio::time::timeout(
            RENEW_EVERY,
            self.change_if_ours(|spec| spec.holder_identity = None),
        )
        .await;
    }

    async fn change_if_ours(&self, change: impl FnOnce(&mut LeaseSpec)) -> kube::Result<bool> {
        let ours = self
            .leases
            .get_opt(PRODUCT)
            .await?
            .filter(|lease| holder(lease) == Some(&self.identity));
        let Some(mut lease) = ours else {
            return Ok(false);
        };
        change(lease.spec.get_or_insert_default());
        self.leases
            .replace(PRODUCT, &PostParams::default(), &lease)
            .await
            .map(|_| true)
    }
}

/// Runs `work` on a runtime of its own, until the caller has not polled this for `patience`. Then it cancels `running`.
async fn apart<T: Send + 'static>(
    running: CancellationToken,
    patience: Duration,
    work: impl AsyncFnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (pulse, mut pulses) = watch::channel(());
    let mut working = tokio::task::spawn_blocking(move || {
        let _ending = running.drop_guard();
        let is_alive = async {
            while let Ok(Ok(())) = tokio::time::timeout(patience, pulses.changed()).await {}
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .ok()?;
        let outcome = runtime.block_on(async {
            tokio::select! { outcome = work() => Some(outcome), () = is_alive => None }
        });
        // A name lookup may be hanging.
        runtime.shutdown_background();
        outcome
    });
    loop {
        match tokio::time::timeout(LOOK_EVERY, &mut working).await {
            Ok(outcome) => return outcome.ok().flatten(),
            Err(_) => pulse.send_replace(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn renewals_go_on_while_the_leaders_runtime_is_blocked_and_end_with_the_leader() {
        let (renewed, renewals) = mpsc::channel();
        let running = CancellationToken::new();
        let mut holding = Box::pin(apart(running.clone(), Duration::MAX, async move || {
            while renewed.send(()).is_ok() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }));
        assert_eq!((&mut holding).now_or_never(), None);
        let next = || renewals.recv_timeout(STUCK_AFTER);
        assert_eq!(
            ([next(), next(), next()], running.is_cancelled()),
            ([Ok(()); 3], false)
        );
        drop(holding);
        let end = std::iter::repeat_with(next)
            .take(60_000)
            .find_map(Result::err);
        assert_eq!(end, Some(mpsc::RecvTimeoutError::Disconnected));
    }

    #[tokio::test]
    async fn a_stuck_leader_is_stopped_from_outside() {
        let running = CancellationToken::new();
        let mut holding = Box::pin(apart(
            running.clone(),
            Duration::from_millis(10),
            std::future::pending::<()>,
        ));
        assert_eq!((&mut holding).now_or_never(), None);
        assert!(
            tokio::time::timeout(STUCK_AFTER, running.cancelled())
                .await
                .is_ok()
        );
        assert_eq!(holding.await, None);
    }
}
