//! The node's part in a writer's run: it opens the folder, watches it grow, and publishes what was written.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Digest, Error, Name, Reason, Result, Revision, Staging, Traffic, human};

use super::{
    Node,
    bookings::{Booking, files_of},
    copy::Copy,
};
use crate::store::Record;

/// While the daemon cannot evict, as during a change of leader.
const EXCESS_BORNE_FOR: Duration = Duration::from_secs(20);
const MEASURE_EVERY: Duration = Duration::from_millis(250);

impl Node {
    /// `None` once no writer is to make the revision any more, as when another node has it.
    pub(super) async fn await_writer(
        self: &Arc<Self>,
        copy: &Arc<Copy>,
        revision: &Revision,
    ) -> Result<Option<Record>> {
        let mut changes = self.changed.subscribe();
        while let Some(writing) = self.view().writing(copy).cloned() {
            if writing.staging.is_none() {
                copy.set_run(None);
            }
            let Some(Staging { run, .. }) = writing.staging.filter(|it| !copy.has_failed_in(&it.run)) else {
                let _ = changes.changed().await;
                continue;
            };
            let outcome = self.host(copy, revision, &run).await;
            match outcome {
                Err(_) => self.in_background(self.clone().stunt(copy.clone(), run.clone())),
                Ok(_) => self.close_run(run.clone()).await,
            }
            copy.set_run((!matches!(outcome, Ok(None))).then_some(run));
            if !matches!(outcome, Ok(None)) {
                return outcome;
            }
        }
        Ok(None)
    }

    async fn close_run(&self, run: Name) {
        if let Err(error) = self.with_store(move |store| store.close_run(&run)).await {
            tracing::warn!("{error}");
        }
    }

    fn staging(&self, copy: &Copy, run: &Name) -> Option<Staging> {
        self.view().writing(copy)?.staging.clone().filter(|it| it.run == *run)
    }

    /// Only the control plane can stop a Job, and a removed file would grow unseen. So until then they are emptied.
    async fn stunt(self: Arc<Self>, copy: Arc<Copy>, run: Name) {
        while self.staging(&copy, &run).is_some() {
            let folder = run.clone();
            self.with_store(move |store| store.empty_run(&folder)).await;
            tokio::time::sleep(MEASURE_EVERY).await;
        }
        self.close_run(run).await;
    }

    /// `None` if the run was called off.
    async fn host(self: &Arc<Self>, copy: &Arc<Copy>, revision: &Revision, run: &Name) -> Result<Option<Record>> {
        let (mut is_open, booking, mut booked) = (false, self.begin_booking(copy), 0);
        let mut within_budget_at = Instant::now();
        loop {
            let Some(Staging { run, most_bytes, is_written }) = self.staging(copy, run) else { return Ok(None) };
            let (must_open, folder) = (!is_open && !is_written, run.clone());
            let measuring = self.with_store(move |store| {
                if must_open { store.open_run(&folder) } else { Ok(()) }.map(|()| store.bytes_written(&folder))
            });
            let bytes = measuring.await?;
            if let Some(most) = most_bytes.filter(|most| bytes > *most) {
                let message = format!("the writer wrote more than its {}; raise its maxSize", human(most));
                return Err(Error::new(Reason::WriterOutputTooLarge, message));
            }
            if bytes > std::mem::replace(&mut booked, bytes) {
                booking.set(vec![(Digest::of(run.as_str()), bytes)]).await?;
            }
            let excess = self.trim_to_budget().await?;
            within_budget_at = if excess == 0 { Instant::now() } else { within_budget_at };
            if excess > 0 && (self.may_evict() || within_budget_at.elapsed() > EXCESS_BORNE_FOR) {
                let (bytes, excess) = (human(bytes), human(excess));
                let message = format!(
                    "with {bytes} written, the cache is {excess} beyond its budget; free some space, or raise the limit"
                );
                return Err(Error::new(Reason::NoSpace, message));
            }
            copy.progress.set_written(bytes);
            if !std::mem::replace(&mut is_open, true) {
                copy.set_run(Some(run.clone()));
                self.changed.send_replace(());
            }
            if is_written {
                match self.publish_written(copy, revision, run, &booking).await {
                    Err(error) if error.reason == Reason::ControlPlaneUnavailable => {}
                    outcome => return outcome.map(Some),
                }
            }
            tokio::time::sleep(MEASURE_EVERY).await;
        }
    }

    async fn publish_written(
        &self,
        copy: &Copy,
        revision: &Revision,
        run: Name,
        booking: &Booking<'_>,
    ) -> Result<Record> {
        let (pin, identity) = (self.fleet.pin(copy).await?, revision.identity.clone());
        let taking = self.with_store(move |store| {
            let activity = store.begin()?;
            store.take_written(&activity, &run, &pin, &identity).map(|taken| (taken, pin, activity))
        });
        let ((seal, warnings), pin, activity) = taking.await?;
        booking.set(files_of(&pin.clone().with_files_of(&seal)?, Some(&seal))).await?;
        if self.commit(copy, &pin, &seal).await?.is_some() {
            let message = "no node has this revision any more, and the writer now gives other files; refresh the model";
            return Err(Error::new(Reason::SourceChanged, message));
        }
        let traffic = Traffic { origin_bytes: seal.bytes(), peer_bytes: 0 };
        let record = Record { warnings, ..Record::new(revision.clone(), &pin, seal, traffic) };
        let shelf = copy.shelf();
        tracing::info!(model = %copy.key, revision = %record.name(), "written, {}", human(record.revision.bytes));
        self.with_store(move |store| store.publish(&activity, &shelf, &record).map(|_| record)).await
    }

    /// Removes the folders of runs that the control plane no longer knows.
    pub(super) async fn close_abandoned_runs(&self) {
        let _rearranging = self.rearranging.lock().await;
        let view = self.view();
        let runs = view.desired.models.iter().filter_map(|it| Some(it.writing.as_ref()?.staging.as_ref()?.run.clone()));
        let kept: Vec<_> = runs.collect();
        match self.with_store(move |store| store.close_runs_except(&kept)).await {
            Ok(closed) => {
                closed.iter().for_each(|run| tracing::info!("removed the staging folder {run}, which no Job has"));
                self.transfers.lanes.metrics.collected_folders.inc_by(closed.len() as u64);
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
}
