//! Sends the node's reports up the stream, whenever they change.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Capacity, NodeReport, ReplicaState};
use modelcache_proto::fleet::{ConnectRequest, Hello};
use tokio::sync::mpsc;

use crate::{cache::Cache, gc::run::Evictor, hub::HubSpace, replicas::set::Replicas};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const CAPACITY_INTERVAL: Duration = Duration::from_secs(15);

pub struct Reporter {
    pub cache: Cache,
    pub replicas: Arc<Replicas>,
    pub evictor: Arc<Evictor>,
    pub hub_space: Arc<HubSpace>,
}

impl Reporter {
    /// Sends the hello with a whole report, and after that only what has changed.
    pub async fn report_continuously(
        &self,
        hello: Hello,
        stream: mpsc::Sender<ConnectRequest>,
    ) -> Infallible {
        let mut changes = self.replicas.subscribe();
        let mut throttling_events = self.cache.origins.throttling_events();
        let mut hello = Some(hello);
        let mut pauses = Vec::new();
        let mut sent = NodeReport::default();
        let mut measured_at = None::<Instant>;
        loop {
            let mut report = NodeReport {
                capacity: sent.capacity,
                replicas: self.replicas.view().reports(),
            };
            let is_busy = report
                .replicas
                .iter()
                .any(|replica| replica.state != ReplicaState::Ready);

            // The capacity is not measured for each bit of progress, since that lists folders.
            let has_just_settled = !is_busy && report != sent;
            if has_just_settled
                || measured_at.is_none_or(|time| time.elapsed() >= CAPACITY_INTERVAL)
            {
                // After a failure the last figures stay, since zeros would read as "unknown".
                report.capacity = self.measure_capacity().await.unwrap_or(sent.capacity);
                measured_at = Some(Instant::now());
                tokio::task::spawn_blocking(return_free_memory);
            }

            if hello.is_some() || report != sent || !pauses.is_empty() {
                let earlier = if hello.is_some() { None } else { Some(&sent) };
                let message = ConnectRequest {
                    hello: hello.take(),
                    pauses: std::mem::take(&mut pauses),
                    ..ConnectRequest::after(earlier, &report)
                };
                // An error means that the stream has ended, and its listener is about to learn why.
                let _ = stream.send(message).await;
                sent = report;
                tokio::time::sleep(min_interval(sent.replicas.len())).await;
            }

            let interval = if is_busy {
                PROGRESS_INTERVAL
            } else {
                CAPACITY_INTERVAL
            };
            tokio::select! {
                _ = tokio::time::timeout(interval, changes.changed()) => {}
                () = self.evictor.until_evicted() => measured_at = None,
                event = throttling_events.recv() => pauses.extend(event.map(Into::into)),
            }
        }
    }

    /// The Hub endpoint's files count as free, since they give way to any model.
    async fn measure_capacity(&self) -> Option<Capacity> {
        let measuring = self.cache.with_store(|store| store.space().capacity());
        let mut capacity = measuring.await.ok()?;
        capacity.free_bytes += self.hub_space.used_bytes().await;
        Some(capacity)
    }
}

/// The least time between two reports. It grows with the replicas, since a report looks at each. It
/// stays short, because a download waits for its route until it has been reported.
fn min_interval(replicas: usize) -> Duration {
    (Duration::from_micros(20) * replicas as u32).min(PROGRESS_INTERVAL)
}

/// Returns freed memory to the system. glibc keeps what a download has freed, and that would count
/// against an idle daemon's pod.
fn return_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "nix has no wrapper for malloc_trim")]
    // SAFETY: the call takes no pointer, and locks each arena itself.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
