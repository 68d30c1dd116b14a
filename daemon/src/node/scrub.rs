//! Finds damage that no lookup would: in the background at a limited rate, or at once for an admin.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use modelcache_proto::v1::{VerifiedModel, VerifyRequest};

use super::{Node, copy::Copy};
use crate::{
    offline::{all_cores, verdict},
    store::{Condition, Flaw, Record, Store},
};

/// Pods that mount a claim ask for no lookup, so nothing else would notice a missing file.
const INSPECT_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Scrubbing {
    pub every: Duration,
    pub bytes_per_second: u64,
}

impl Node {
    pub(super) fn ready_copies(&self) -> Vec<(Arc<Copy>, Arc<Record>)> {
        self.view().copies().filter_map(|(_, copy)| Some((copy.clone(), copy.record()?))).collect()
    }

    pub(super) async fn keep_inspecting(self: Arc<Self>) {
        loop {
            tokio::time::sleep(INSPECT_EVERY).await;
            for (copy, record) in self.ready_copies() {
                let shelf = copy.shelf();
                if self.with_store(move |store| store.inspect(&shelf, &record)).await != Condition::Whole {
                    self.found_changed(&copy, "inspection");
                }
            }
        }
    }

    pub(super) async fn keep_scrubbing(self: Arc<Self>, Scrubbing { every, bytes_per_second }: Scrubbing) {
        // For a disk that cannot take the note.
        let mut scrubbed = HashMap::<_, Instant>::new();
        loop {
            tokio::time::sleep(INSPECT_EVERY.min(every)).await;
            scrubbed.retain(|_, at| at.elapsed() < every);
            let copies = self.ready_copies();
            let mut dated = self
                .with_store(|store| {
                    copies.into_iter().map(|it| (store.scrubbed_at(&it.0.shelf(), &it.1), it.0)).collect::<Vec<_>>()
                })
                .await;
            dated.retain(|(at, copy)| {
                *at + every <= SystemTime::now() && !scrubbed.contains_key(&(copy.key.clone(), copy.pin))
            });
            dated.sort_by_key(|(at, _)| *at);
            for (_, copy) in dated {
                let pace =
                    move |bytes| std::thread::sleep(Duration::from_secs_f64(bytes as f64 / bytes_per_second as f64));
                self.scrub(&copy, 1, pace).await;
                scrubbed.insert((copy.key.clone(), copy.pin), Instant::now());
            }
        }
    }

    /// `None` if the copy is not ready.
    async fn scrub(
        &self,
        copy: &Copy,
        threads: usize,
        pace: impl Fn(usize) + Send + Sync + 'static,
    ) -> Option<(Arc<Record>, Vec<Flaw>)> {
        let (shelf, record, counter) = (copy.shelf(), copy.record()?, self.metrics().scrubbed_bytes.clone());
        let reading = self.with_store(move |store| {
            let pace = |bytes| {
                counter.inc_by(bytes as u64);
                pace(bytes);
            };
            let flaws = store.find_flaws(&shelf, &record, (threads, &pace));
            if flaws.is_empty() {
                store.note_scrub(&shelf, &record);
            }
            (record, flaws)
        });
        let (record, flaws) = reading.await;
        // It may have been evicted or repaired meanwhile.
        copy.record().filter(|_| !copy.stop.is_cancelled())?;
        for flaw in &flaws {
            tracing::error!(model = %copy.key, revision = %record.name(), "{} is wrong on this disk; repairing it", flaw.path);
            self.metrics().count_failed_check("scrub");
            for (other, record) in
                self.ready_copies().into_iter().filter(|(_, it)| it.files().iter().any(|it| it.sha256 == flaw.sha256))
            {
                other.accuse(record, flaw.clone());
            }
        }
        self.view().copies().filter(|(_, copy)| copy.is_accused()).for_each(|(_, copy)| self.doubt(copy));
        Some((record, flaws))
    }

    pub(super) async fn verify(&self, asked: VerifyRequest) -> Vec<VerifiedModel> {
        let (view, mut results, one_at_a_time) = (self.view(), Vec::new(), self.verifying.lock().await);
        for (_, copy) in view.copies().filter(|(_, copy)| crate::offline::is_asked(&asked, &copy.shelf())) {
            let (shelf, name) = (copy.shelf(), copy.pin.revision());
            let unrepaired = move |store: &Store| {
                let record = store.record(&shelf, &name)?;
                Some(verdict(&shelf, &record, &store.known_flaws(&shelf, &record)))
                    .filter(|it| !it.damaged_files.is_empty())
            };
            let result = match self.scrub(copy, all_cores(), |_| ()).await {
                Some((record, flaws)) => Some(verdict(&copy.shelf(), &record, &flaws)),
                None => self.with_store(unrepaired).await,
            };
            results.extend(result.map(|result| (copy, result)));
        }
        drop(one_at_a_time);
        for (copy, result) in results.iter_mut().filter(|(_, it)| !it.damaged_files.is_empty()) {
            let failure =
                if asked.repair { self.await_repair(copy).await } else { copy.last_failure().map(|it| it.message) };
            (result.repaired, result.message) = (asked.repair && failure.is_none(), failure.unwrap_or_default());
        }
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Has it tried now, and gives the next failure.
    async fn await_repair(&self, copy: &Copy) -> Option<String> {
        let (mut changes, failures) = (self.changed.subscribe(), copy.failures());
        if copy.record().is_none() {
            copy.ask();
            copy.wake.notify_one();
        }
        while copy.record().is_none() {
            if let Some(error) = copy.last_failure().filter(|_| copy.failures() != failures) {
                return Some(error.message);
            }
            if self.view().writing(copy).is_some() {
                return Some("no node has it whole, so its writer runs again; see the model's status".into());
            }
            if copy.stop.run_until_cancelled(changes.changed()).await.is_none() {
                return Some("it is no longer assigned to this node".into());
            }
        }
        None
    }
}
