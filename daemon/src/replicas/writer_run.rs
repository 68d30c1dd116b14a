//! The node's part in a writer's run: it opens the run's folder, watches the folder grow, and
//! publishes what was written.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, Name, Reason, Result, Revision, Staging, Traffic, human};
use modelcache_store::{Store, model::Record};
use tracing::Instrument;

use super::{
    id::ReplicaId,
    replica::{Event, Replica},
    seal::{self, Commit},
    set::Replicas,
};
use crate::{
    cache::{Cache, fetch::space_needed},
    control::client::ControlClient,
    gc::{
        quota::{Charge, Quota},
        run::Evictor,
    },
    tasks::Tasks,
};

const MEASURE_INTERVAL: Duration = Duration::from_millis(250);
/// How long a run may keep the cache beyond its budget while the daemon cannot evict, as during a
/// change of leader.
const EXCESS_GRACE_PERIOD: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct WriterHost {
    pub cache: Cache,
    pub control: ControlClient,
    pub replicas: Arc<Replicas>,
    pub evictor: Arc<Evictor>,
    pub quota: Arc<Quota>,
    pub tasks: Tasks,
}

impl WriterHost {
    /// Waits while a writer is to produce the revision, and hosts each run that is on this node.
    /// Returns `None` once no writer is needed any more, as when another node has the revision.
    pub async fn await_writer(
        &self,
        replica: &Replica,
        revision: &Revision,
    ) -> Result<Option<Record>> {
        let mut changes = self.replicas.subscribe();
        loop {
            let Some(writing) = self.replicas.view().writing(&replica.id).cloned() else {
                return Ok(None);
            };
            match writing.staging {
                None => replica.apply(Event::RunClosed),
                Some(staging) if replica.has_failed_in(&staging.run) => {}
                Some(staging) => match self.host_and_close(replica, revision, staging.run).await? {
                    Some(record) => return Ok(Some(record)),
                    None => continue,
                },
            }
            let _ = changes.changed().await;
        }
    }

    async fn host_and_close(
        &self,
        replica: &Replica,
        revision: &Revision,
        run: Name,
    ) -> Result<Option<Record>> {
        let outcome = self.host(replica, revision, &run).await;
        if outcome.is_ok() {
            self.close_run(run.clone()).await;
        } else {
            let cleanup = self
                .clone()
                .truncate_failed_run(replica.id.clone(), run.clone());
            self.tasks.spawn_until_shutdown(cleanup.in_current_span());
        }
        match outcome {
            Ok(None) => replica.apply(Event::RunClosed),
            // The run's folder may never have opened. A failure must name the run all the same.
            _ => replica.apply(Event::RunOpened(run)),
        }
        outcome
    }

    /// Returns `None` if the control plane cancels the run.
    async fn host(
        &self,
        replica: &Replica,
        revision: &Revision,
        run: &Name,
    ) -> Result<Option<Record>> {
        let charge = self.quota.open_charge(&replica.id);
        let mut is_open = false;
        let mut previous_bytes = 0;
        let mut within_budget_at = Instant::now();
        while let Some(staging) = self.staging(&replica.id, run) {
            let bytes = self.measure(run, !is_open && !staging.is_written).await?;
            check_size(bytes, &staging)?;
            if bytes > previous_bytes {
                charge.set_written_bytes(bytes).await?;
            }
            previous_bytes = bytes;
            self.keep_within_budget(bytes, &mut within_budget_at)
                .await?;

            replica.progress.set_done(bytes);
            if !is_open {
                is_open = true;
                replica.apply(Event::RunOpened(run.clone()));
            }
            if staging.is_written {
                match self.publish(replica, revision, &staging, &charge).await {
                    Err(error) if error.reason == Reason::ControlPlaneUnavailable => {}
                    outcome => return outcome.map(Some),
                }
            }
            tokio::time::sleep(MEASURE_INTERVAL).await;
        }
        Ok(None)
    }

    /// It is `None` once the run is no longer assigned to this node.
    fn staging(&self, replica: &ReplicaId, run: &Name) -> Option<Staging> {
        self.replicas
            .view()
            .writing(replica)?
            .staging
            .clone()
            .filter(|staging| staging.run == *run)
    }

    /// Returns how many bytes the writer has written.
    async fn measure(&self, run: &Name, must_open: bool) -> Result<u64> {
        let run = run.clone();
        let measure = move |store: &Store| {
            if must_open {
                store.writer_runs().open(&run)?;
            }
            store.writer_runs().bytes_written(&run)
        };
        self.cache.with_store(measure).await
    }

    /// Evicts to make room for what has been written, and fails if that is not enough.
    async fn keep_within_budget(&self, written: u64, within_budget_at: &mut Instant) -> Result<()> {
        let excess = self.evictor.trim_to_budget().await?;
        if excess.is_zero() {
            *within_budget_at = Instant::now();
            return Ok(());
        }
        if !self.evictor.may_evict() && within_budget_at.elapsed() <= EXCESS_GRACE_PERIOD {
            return Ok(());
        }
        let message = format!(
            "with {} written, the cache is {excess} beyond its budget; \
             free some space, or raise the limit",
            human(written)
        );
        Err(Error::new(Reason::NoSpace, message))
    }

    async fn publish(
        &self,
        replica: &Replica,
        revision: &Revision,
        staging: &Staging,
        charge: &Charge<'_>,
    ) -> Result<Record> {
        let pin = self.control.pin(&replica.id).await?;
        let activity = Arc::new(self.cache.with_store(Store::begin).await?);
        let lease = Arc::new(self.cache.store().blobs().lease());
        let ingest = {
            let activity = activity.clone();
            let lease = lease.clone();
            let staging = staging.clone();
            let pin = pin.clone();
            let identity = revision.identity.clone();
            move |store: &Store| {
                let output =
                    store
                        .writer_runs()
                        .ingest(&activity, &staging.run, &pin, &identity, &lease)?;
                // The folders that the writer had locked are open now.
                check_size(store.writer_runs().bytes_written(&staging.run)?, &staging)?;
                Ok::<_, Error>(output)
            }
        };
        let output = self.cache.with_store(ingest).await?;

        let files = &output.seal.files;
        seal::approve_contents(&self.control, &self.replicas, &self.cache, replica, files).await?;

        let sealed_pin = output.seal.fill_pin(pin.clone())?;
        charge
            .set_files(space_needed(&sealed_pin, Some(&output.seal)))
            .await?;
        if let Commit::Superseded(_) =
            seal::commit(&self.control, replica, &pin, &output.seal).await?
        {
            let message = "no node has this revision any more, and the writer now gives other \
                           files; refresh the model";
            return Err(Error::new(Reason::SourceChanged, message));
        }

        let traffic = Traffic {
            origin_bytes: output.seal.bytes(),
            peer_bytes: 0,
        };
        let mut record = Record::new(revision.clone(), &pin, output.seal, traffic);
        record.warnings = output.warnings;
        tracing::info!("written, {}", human(record.revision.bytes));

        let model = replica.id.model_id();
        let publish = move |store: &Store| {
            store.revision(&model, &record).publish(&activity)?;
            drop(lease);
            Ok(record)
        };
        self.cache.with_store(publish).await
    }

    async fn close_run(&self, run: Name) {
        if let Err(error) = self
            .cache
            .with_store(move |store| store.writer_runs().close(&run))
            .await
        {
            tracing::warn!("{error}");
        }
    }

    /// Keeps a failed run's files empty until the control plane has stopped its Job. They are not
    /// removed before that, since a removed file that the writer has open would grow unseen.
    async fn truncate_failed_run(self, replica: ReplicaId, run: Name) {
        while self.staging(&replica, &run).is_some() {
            let run = run.clone();
            self.cache
                .with_store(move |store| store.writer_runs().truncate(&run))
                .await;
            tokio::time::sleep(MEASURE_INTERVAL).await;
        }
        self.close_run(run).await;
    }
}

fn check_size(bytes: u64, staging: &Staging) -> Result<()> {
    match staging.most_bytes {
        Some(limit) if bytes > limit => {
            let message = format!(
                "the writer wrote more than its {}; raise its maxSize",
                human(limit)
            );
            Err(Error::new(Reason::WriterOutputTooLarge, message))
        }
        _ => Ok(()),
    }
}
