//! The one stream to the control plane: desired state comes down, and reports go up.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use modelcache_manifest::{Desired, ModelKey, NodeReport, PinId, Reason, ReplicaState, Result, Route};
use modelcache_origin::backoff;
use modelcache_proto::{
    Skipped,
    fleet::{self, ConnectRequest, ConnectResponse, Hello},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::{Node, burst::Burst};
use crate::peers::Directions;

const PROGRESS_EVERY: Duration = Duration::from_millis(500);
/// A report looks at every copy, so a node with many models makes fewer.
const REST_PER_COPY: Duration = Duration::from_millis(5);
const CAPACITY_EVERY: Duration = Duration::from_secs(15);
const MESSAGES_AT_ONCE: usize = 256;

/// What outlives one connection.
struct Link {
    instance: String,
    highest_epoch: u64,
    failures: u32,
}

impl Node {
    pub(super) async fn stay_connected(self: Arc<Self>) {
        let mut link = Link { instance: format!("{:016x}", fastrand::u64(..)), highest_epoch: 0, failures: 0 };
        let mut logged = None;
        while let Some(Err(error)) = self.shutdown.run_until_cancelled(self.converse(&mut link)).await {
            self.directions.send_if_modified(|directions| std::mem::take(&mut directions.is_connected));
            self.in_use.send_replace(None);
            if link.failures == 0 || logged.as_ref() != Some(&error) {
                tracing::warn!("serving what is cached, and trying again: {error}");
            }
            logged = Some(error);
            let pause = backoff(Duration::from_millis(100), Duration::from_secs(3), link.failures);
            self.shutdown.run_until_cancelled(tokio::time::sleep(pause)).await;
            link.failures += 1;
        }
    }

    async fn converse(self: &Arc<Self>, link: &mut Link) -> Result<Infallible> {
        let hello = Hello {
            node: self.name.to_string(),
            group: self.group.to_string(),
            instance: link.instance.clone(),
            address: self.address.clone(),
            zone: self.zone.clone(),
            defers_access: true,
        };
        let (reports, outgoing) = mpsc::channel(1);
        let listening = async {
            let incoming = self.fleet.client().connect(ReceiverStream::new(outgoing)).await;
            self.listen(incoming.map_err(|status| self.fleet.remote.error(status))?.into_inner(), link).await
        };
        tokio::select! {
            ended = listening => ended,
            never = self.keep_reporting(hello, reports) => Ok(never),
        }
    }

    async fn listen(self: &Arc<Self>, incoming: Streaming<ConnectResponse>, link: &mut Link) -> Result<Infallible> {
        let (mut incoming, mut is_first) = (incoming.ready_chunks(MESSAGES_AT_ONCE), true);
        loop {
            let arrived = incoming.next().await.unwrap_or_else(|| vec![Err(Status::unavailable("it hung up"))]);
            let arrived: Result<Vec<_>, _> = arrived.into_iter().collect();
            let Burst { assignments, directions, errands } =
                Burst::of(arrived.map_err(|status| self.fleet.remote.error(status))?);
            let mut skipped = Skipped::default();
            if let Some(assignments) = assignments {
                self.take_up(assignments, link, std::mem::take(&mut is_first), &mut skipped).await?;
            }
            if let Some(directions) = directions {
                self.follow(directions, &mut skipped);
            }
            self.metrics().skipped_items.inc_by(skipped.0.len() as u64);
            skipped.0.iter().for_each(|error| tracing::warn!("skipping {error}"));
            errands.into_iter().for_each(|errand| drop(tokio::spawn(self.clone().run_errand(errand))));
        }
    }

    async fn take_up(
        self: &Arc<Self>,
        mut message: ConnectResponse,
        link: &mut Link,
        is_first: bool,
        skipped: &mut Skipped,
    ) -> Result<()> {
        let in_use = message.in_use.take().and_then(|it| skipped.unless_bad("what pods mount", it.parse()));
        let passport_version = std::mem::take(&mut message.passport_version);
        let view = self.view();
        let mut desired = if message.is_partial { view.desired.clone() } else { Desired::default() };
        desired.update(message.desired(skipped), &view.desired);
        if desired.epoch < link.highest_epoch {
            return Err(self.fleet.remote.error(Status::unavailable("it is no longer the leader")));
        }
        self.renew_passport(&passport_version).await?;
        (link.highest_epoch, link.failures) = (desired.epoch, 0);
        if is_first {
            tracing::info!("connected to {}", self.fleet.remote);
            let waiting = view.copies().filter(|(_, copy)| {
                copy.last_failure().is_some_and(|error| error.reason == Reason::ControlPlaneUnavailable)
            });
            waiting.for_each(|(_, copy)| copy.wake.notify_one());
        }
        if desired.models != view.desired.models {
            self.save_desired(desired.clone()).await;
            // First, so that a model that has just gone is not judged by older pods.
            self.in_use.send_replace(in_use.clone());
            self.adopt(desired).await;
            self.admit_readers(&self.directions.borrow().routes);
        }
        self.in_use.send_replace(in_use);
        Ok(())
    }

    fn follow(&self, directions: fleet::Directions, skipped: &mut Skipped) {
        for pause in directions.pauses {
            self.transfers.origins.pause(pause.origin, Duration::from_millis(pause.milliseconds));
        }
        let routes: HashMap<_, _> =
            directions.routes.into_iter().filter_map(|route| skipped.unless_bad("a route", route.parse())).collect();
        self.admit_readers(&routes);
        self.directions.send_replace(Directions { routes, is_connected: true, heard_at: Some(Instant::now().into()) });
    }

    fn admit_readers(&self, routes: &HashMap<(ModelKey, PinId), Route>) {
        let view = self.view();
        routes
            .iter()
            .for_each(|(revision, route)| view.find(revision).into_iter().for_each(|copy| copy.allow(&route.readers)));
    }

    async fn keep_reporting(&self, hello: Hello, reports: mpsc::Sender<ConnectRequest>) -> Infallible {
        let (mut changes, mut refusals, mut pauses) =
            (self.changed.subscribe(), self.transfers.origins.refusals(), Vec::new());
        let (mut hello, mut sent, mut measured) = (Some(hello), NodeReport::default(), None::<Instant>);
        loop {
            let copies = self.view().reports();
            let is_busy = copies.iter().any(|copy| copy.state != ReplicaState::Ready);
            let mut report = NodeReport { capacity: sent.capacity, copies };
            // Measuring lists folders, so it is not done for every bit of progress.
            if !is_busy && report != sent || measured.is_none_or(|at| at.elapsed() >= CAPACITY_EVERY) {
                report.capacity = self.with_store(|store| store.capacity()).await.unwrap_or_default();
                measured = Some(Instant::now());
                tokio::task::spawn_blocking(crate::return_free_memory);
            }
            if hello.is_some() || report != sent || !pauses.is_empty() {
                let news = ConnectRequest::after(hello.is_none().then_some(&sent), &report);
                let message = ConnectRequest { hello: hello.take(), pauses: std::mem::take(&mut pauses), ..news };
                // If the stream has ended, the listener is about to learn why.
                let _ = reports.send(message).await;
                sent = report;
                tokio::time::sleep((REST_PER_COPY * sent.copies.len().saturating_sub(4) as u32).min(PROGRESS_EVERY))
                    .await;
            }
            tokio::select! {
                _ = tokio::time::timeout(if is_busy { PROGRESS_EVERY } else { CAPACITY_EVERY }, changes.changed()) => {}
                () = self.measure_again.notified() => measured = None,
                refusal = refusals.recv() => pauses.extend(refusal.map(Into::into)),
            }
        }
    }
}
