//! The task that makes one copy whole, and keeps trying until it is.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, Pin, Reason, Result, Revision, Seal, Verification, human};
use modelcache_origin::backoff;
use tokio::sync::SemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::{
    Node,
    access::OriginAccess,
    bookings::{Booking, files_of},
    copy::Copy,
    view::{links_to, record_of},
};
use crate::{
    peers::Supplier,
    store::Record,
    transfer::{Order, stopped},
};

/// However often it is woken, a copy that fails is not tried more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(500);

fn pause_after(error: &Error, failures: u32) -> Duration {
    let (first, longest, doublings) = match error.reason {
        // Each attempt reads a whole file three times, on every node.
        Reason::DigestMismatch | Reason::UnsafeArchive => (5, 6 * 3600, 2 * failures),
        Reason::NoSpace | Reason::CacheUnusable => (1, 30, failures),
        reason if reason.is_transient() => (1, 30, failures),
        _ => (5, 600, failures),
    };
    backoff(Duration::from_secs(first), Duration::from_secs(longest), doublings)
}

impl Node {
    pub(super) async fn keep(self: Arc<Self>, copy: Arc<Copy>) {
        let mut lacking_since = None;
        while let Some(revision) = { self.view().revision(&copy).cloned() } {
            let outcome = self.make_whole(&copy, &revision, &mut lacking_since).await;
            lacking_since = lacking_since.filter(|_| outcome.is_err());
            if copy.stop.is_cancelled() {
                return;
            }
            let pause = match outcome {
                Ok(None) => {
                    copy.set_standby();
                    self.changed.send_replace(());
                    Duration::MAX
                }
                Ok(Some(_)) if copy.is_accused() => Duration::ZERO,
                Ok(Some(record)) => {
                    copy.set_ready(record.clone());
                    self.changed.send_replace(());
                    Box::pin(self.offer_late_seal(&copy, &record)).await
                }
                Err(error) => {
                    if copy.last_failure().as_ref() != Some(&error) {
                        tracing::error!(model = %copy.key, reason = %error.reason, "{error}");
                    }
                    self.metrics().count_failure(error.reason);
                    let pause = pause_after(&error, copy.failures());
                    copy.set_failed(error);
                    self.changed.send_replace(());
                    copy.stop.run_until_cancelled(tokio::time::sleep(LEAST_PAUSE)).await;
                    pause
                }
            };
            if copy.stop.run_until_cancelled(tokio::time::timeout(pause, copy.wake.notified())).await.is_none() {
                return;
            }
        }
    }

    /// `None` if it is not here, and not wanted here.
    async fn make_whole(
        self: &Arc<Self>,
        copy: &Arc<Copy>,
        revision: &Revision,
        lacking_since: &mut Option<Instant>,
    ) -> Result<Option<Arc<Record>>> {
        if copy.is_accused() {
            let copy = copy.clone();
            self.with_store(move |store| copy.settle_flaws(|record, flaw| store.condemn(&copy.shelf(), record, flaw)))
                .await?;
        }
        let record = match self.restore(copy, revision).await {
            Some(record) => record,
            None => {
                let began = *lacking_since.get_or_insert_with(Instant::now);
                copy.set_not_ready();
                self.changed.send_replace(());
                let (shelf, name) = (copy.shelf(), copy.pin.revision());
                // Elsewhere, running readers have it by its path.
                if self.is_in_cluster {
                    self.with_store(move |store| store.set_aside(&shelf, &name)).await?;
                }
                let Some(record) = self.download_while_wanted(copy, revision).await? else { return Ok(None) };
                self.metrics().observe_arrival(copy.is_awaited(), began.elapsed());
                record
            }
        };
        let record = Arc::new(record);
        self.check_files(copy, &record).await;
        self.present(copy, revision.clone()).await?;
        Ok(Some(record))
    }

    async fn check_files(&self, copy: &Copy, record: &Arc<Record>) {
        if copy.warnings.get().is_some() {
            return;
        }
        let shelf = copy.shelf();
        let record = record.clone();
        let _slot = self.restoring_slots.acquire().await;
        let warnings = self.with_store(move |store| record.warnings(&store.folder(&shelf, &record))).await;
        for warning in copy.warnings.get_or_init(|| warnings) {
            tracing::warn!(model = %copy.key, reason = %warning.reason, "{warning}");
        }
    }

    /// Gives a published revision the names by which pods mount it.
    async fn present(&self, copy: &Copy, revision: Revision) -> Result<()> {
        let _rearranging = self.rearranging.lock().await;
        let links = self.view().model(&copy.key).map(|model| links_to(model, copy.pin)).unwrap_or_default();
        let (shelf, has_pods) = (copy.shelf(), self.is_in_cluster);
        self.with_store(move |store| {
            links.iter().try_for_each(|link| store.set_link(&shelf, link, &revision.pin.revision()))?;
            if has_pods { store.post_notice(&shelf, &revision) } else { Ok(()) }
        })
        .await
    }

    /// A download that is called off keeps what has arrived.
    async fn download_while_wanted(self: &Arc<Self>, copy: &Arc<Copy>, revision: &Revision) -> Result<Option<Record>> {
        if !copy.is_wanted() {
            return Ok(None);
        }
        let stop = copy.stop.child_token();
        // Boxed, or every resting keeper would have room for it.
        let mut downloading = Box::pin(self.download(copy, revision, &stop));
        tokio::select! {
            outcome = &mut downloading => outcome.map(Some),
            () = copy.until_unwanted() => {
                stop.cancel();
                Ok(downloading.await.ok())
            }
        }
    }

    /// What somebody waits for has slots of its own, so it never queues behind a prefetch.
    async fn fetch_slot(&self, copy: &Copy) -> SemaphorePermit<'_> {
        let ahead = async {
            copy.until_awaited().await;
            self.awaited_slots.acquire().await
        };
        let slot = tokio::select! {
            biased;
            slot = self.fetch_slots.acquire() => slot,
            slot = ahead => slot,
        };
        slot.expect("the semaphores are never closed")
    }

    /// From the disk alone: the copy is whole, or the files that it lacks are still stored.
    async fn restore(&self, copy: &Copy, revision: &Revision) -> Option<Record> {
        let (shelf, revision, _slot) = (copy.shelf(), revision.clone(), self.restoring_slots.acquire().await);
        self.with_store(move |store| {
            let republish = |record| store.publish(&store.begin()?, &shelf, record);
            let record = record_of(store, &shelf, &revision)?;
            (store.is_whole(&shelf, &record) || republish(&record).is_ok()).then_some(record)
        })
        .await
    }

    async fn download(
        self: &Arc<Self>,
        copy: &Arc<Copy>,
        revision: &Revision,
        stop: &CancellationToken,
    ) -> Result<Record> {
        if let Some(record) =
            stop.run_until_cancelled(self.await_writer(copy, revision)).await.ok_or_else(stopped)??
        {
            return Ok(record);
        }
        let asking = async {
            let slot = self.fetch_slot(copy).await;
            let pin = self.fleet.pin(copy).await?;
            let is_sealed = self.view().revision(copy).is_some_and(|latest| latest.seal.is_some());
            let seal = match is_sealed.then(|| self.fleet.seal(copy, &pin)) {
                None => None,
                // Its id still stands, and ours is compared with that.
                Some(asking) => asking
                    .await
                    .map(Some)
                    .or_else(|it| if it.reason == Reason::ManifestLost { Ok(None) } else { Err(it) })?,
            };
            let pin = match &seal {
                Some(seal) => pin.with_files_of(seal)?,
                None if pin.is_of_writer() => {
                    let message = "nothing says what the writer wrote for this revision; refresh the model";
                    return Err(Error::new(Reason::ManifestLost, message));
                }
                None => pin,
            };
            Ok((slot, pin, seal))
        };
        let (_slot, pin, seal) = stop.run_until_cancelled(asking).await.ok_or_else(stopped)??;
        let access =
            OriginAccess::new(self, copy, &pin, seal.is_some() || pin.verification() == Verification::Verified);
        let supplier = Arc::new(self.supplier(copy)?);
        let (files, booking) = (files_of(&pin, seal.as_ref()), self.begin_booking(copy));
        booking.set(files.clone()).await?;
        let (shelf, name) = (copy.shelf(), copy.pin.revision());
        let remains = &self.with_store(move |store| store.remains(&shelf, &name)).await;
        tracing::info!(model = %copy.key, revision = %copy.pin.revision(), "fetching {}", revision.identity);
        copy.set_fetching(supplier.clone());
        self.changed.send_replace(());

        let order = Order {
            pin: &pin,
            seal: None,
            origin_files: &access,
            supplier: Some(&supplier),
            remains,
            progress: &copy.progress,
            stop,
        };
        let mut failures = 0;
        loop {
            failures += 1;
            match self.fetch_and_publish(copy, revision, (order.clone(), &supplier, &booking), seal.clone()).await {
                Err(error)
                    if error.reason == Reason::NoSpace
                        && !booking.was_refused()
                        && self.make_room(&files, failures).await => {}
                outcome => return outcome.map_err(|error| access.explain(error)),
            }
        }
    }

    async fn fetch_and_publish(
        &self,
        copy: &Copy,
        revision: &Revision,
        (order, supplier, booking): (Order<'_>, &Supplier, &Booking<'_>),
        mut seal: Option<Seal>,
    ) -> Result<Record> {
        let Order { pin, stop, .. } = order;
        let fetched = loop {
            let fetched = self.transfers.fetch(Order { seal: seal.as_ref(), ..order.clone() }).await?;
            if !self.doubted_files_are_right(supplier, &fetched.seal).await? {
                continue;
            }
            if seal.is_some() {
                break fetched;
            }
            match stop.run_until_cancelled(self.commit(copy, pin, &fetched.seal)).await.ok_or_else(stopped)?? {
                None => break fetched,
                standing => seal = standing,
            }
        };
        if pin.files().iter().any(|file| file.size.is_none()) {
            booking.set(files_of(pin, Some(&fetched.seal))).await?;
        }
        let record = self.transfers.publish(fetched, (copy.shelf(), revision.clone()), order).await?;
        tracing::info!(model = %copy.key, revision = %record.name(), "ready, {}", human(record.revision.bytes));
        Ok(record)
    }

    fn supplier(&self, copy: &Copy) -> Result<Supplier> {
        let (revision, fallbacks) =
            ((copy.key.clone(), copy.pin), self.transfers.lanes.metrics.origin_fallbacks.clone());
        Ok(Supplier::new(
            revision,
            self.name.clone(),
            self.peer_trust()?,
            self.directions.subscribe(),
            self.changed.clone(),
            fallbacks,
        ))
    }

    /// We hash from memory, so a peer that reads from our disk can know of a fault there before we do.
    async fn doubted_files_are_right(&self, supplier: &Supplier, seal: &Seal) -> Result<bool> {
        let mut are_right = true;
        for (index, file) in supplier.offers.take_doubts().into_iter().filter_map(|it| Some((it, seal.files.get(it)?)))
        {
            let sha256 = file.sha256;
            if !self.with_store(move |store| store.scrub(sha256)).await? {
                tracing::error!("{} is wrong on this disk; fetching it again", file.path);
                supplier.offers.withdraw(index);
                are_right = false;
            }
        }
        Ok(are_right)
    }

    /// Returns the seal that stands, if another node was first with other bytes.
    pub(super) async fn commit(&self, copy: &Copy, pin: &Pin, ours: &Seal) -> Result<Option<Seal>> {
        let mut has_waited = false;
        loop {
            match self.fleet.commit(copy, ours).await {
                Ok(standing) if standing == ours.id() => return Ok(None),
                Ok(_) => return self.fleet.seal(copy, pin).await.map(Some),
                // The origin's digests leave no other content possible, so the seal can follow later.
                Err(_) if pin.verification() == Verification::Verified => return Ok(None),
                Err(error) if error.reason != Reason::ControlPlaneUnavailable => return Err(error),
                // The download stays open meanwhile, so that peers can finish theirs from it.
                Err(error) if !std::mem::replace(&mut has_waited, true) => {
                    tracing::warn!(model = %copy.key, "the files are here, and wait for their seal: {error}");
                    copy.note_wait(error);
                    self.changed.send_replace(());
                }
                Err(_) => tokio::time::sleep(LEAST_PAUSE).await,
            }
        }
    }

    /// Returns how long the keeper may rest.
    async fn offer_late_seal(&self, copy: &Copy, record: &Record) -> Duration {
        let is_unsealed = || self.view().revision(copy).is_some_and(|revision| revision.seal.is_none());
        if is_unsealed()
            && !matches!(copy.stop.run_until_cancelled(self.fleet.commit(copy, &record.seal)).await, Some(Ok(_)))
        {
            return Duration::from_secs(10);
        }
        Duration::MAX
    }
}
