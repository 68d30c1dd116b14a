//! The state of one revision of one model on this node.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use modelcache_manifest::{
    Error, FetchReport, ModelKey, Name, Need, NodeName, PinId, ReplicaReport, ReplicaState, Revision, Warning,
};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    Progress,
    peers::{Holding, Supplier},
    store::{Flaw, Record, Shelf},
};

/// A download that had to do without peers may take seconds, and someone should still see that it did.
const FALLBACK_SHOWN_FOR: Duration = Duration::from_secs(600);

const USE_NOTED_EVERY: Duration = Duration::from_secs(10);

pub struct Copy {
    pub key: ModelKey,
    pub pin: PinId,
    pub progress: Progress,
    /// Makes its keeper look again now.
    pub wake: Notify,
    pub stop: CancellationToken,
    /// What its files show. They never change, so they are checked once.
    pub warnings: OnceLock<Vec<Warning>>,
    wish: watch::Sender<Wish>,
    state: Mutex<State>,
    /// Every node that the control plane has ever sent here for it, so that a change of leader cuts no transfer.
    readers: Mutex<BTreeSet<NodeName>>,
    /// What a scrub has found, until that is noted on the disk.
    flaws: Mutex<Vec<(Arc<Record>, Flaw)>>,
    use_noted_at: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Default)]
struct Wish {
    assigned: Option<Need>,
    /// A caller has asked for it, and it has not been ready since.
    is_asked: bool,
}

impl Wish {
    fn need(&self) -> Option<Need> {
        self.assigned.max(self.is_asked.then_some(Need::Awaited))
    }
}

#[derive(Default)]
struct State {
    /// Present while the copy is ready.
    record: Option<Arc<Record>>,
    /// Present while it is being fetched.
    supplier: Option<Arc<Supplier>>,
    fell_back_at: Option<Instant>,
    /// The last failure, and how far that attempt had come.
    failure: Option<(Error, u64)>,
    failures: u32,
    /// The writer's run whose folder is open, or that the failure is about.
    run: Option<Name>,
}

impl State {
    fn is_falling_back(&self) -> bool {
        self.supplier.as_ref().is_some_and(|supplier| !supplier.complaints().fallbacks.is_empty())
    }
}

impl Copy {
    pub fn new(key: ModelKey, pin: PinId, whole: Option<Record>, stop: CancellationToken) -> Self {
        let state = Mutex::new(State { record: whole.map(Arc::new), ..State::default() });
        let (progress, wake, wish, readers, flaws, use_noted_at) = Default::default();
        Self { key, pin, progress, wake, stop, warnings: OnceLock::new(), wish, state, readers, flaws, use_noted_at }
    }

    pub fn assign(&self, need: Option<Need>) {
        self.wish.send_modify(|wish| wish.assigned = need);
    }

    /// Has it fetched ahead of the queue, even on a node that was not to hold it.
    pub fn ask(&self) {
        let was_idle = self.is_on_standby();
        self.wish.send_modify(|wish| wish.is_asked = true);
        if was_idle {
            self.wake.notify_one();
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.wish.borrow().need().is_some()
    }

    /// It is neither here nor to be fetched.
    pub fn is_on_standby(&self) -> bool {
        !self.is_wanted() && self.record().is_none()
    }

    pub async fn until_awaited(&self) {
        let _ = self.wish.subscribe().wait_for(|wish| wish.need() == Some(Need::Awaited)).await;
    }

    pub async fn until_unwanted(&self) {
        let _ = self.wish.subscribe().wait_for(|wish| wish.need().is_none()).await;
    }

    pub fn set_standby(&self) {
        *self.state.lock().unwrap() = State::default();
        self.progress.end();
    }

    pub fn shelf(&self) -> Shelf {
        Shelf::Assigned(self.key.clone())
    }

    pub fn record(&self) -> Option<Arc<Record>> {
        self.state.lock().unwrap().record.clone()
    }

    /// How many attempts have failed in a row.
    pub fn failures(&self) -> u32 {
        self.state.lock().unwrap().failures
    }

    pub fn last_failure(&self) -> Option<Error> {
        self.state.lock().unwrap().failure.clone().map(|(error, _)| error)
    }

    pub fn set_ready(&self, record: Arc<Record>) {
        let mut state = self.state.lock().unwrap();
        let fell_back_at = state.is_falling_back().then(Instant::now).or(state.fell_back_at);
        *state = State { record: Some(record), fell_back_at, ..State::default() };
        drop(state);
        self.wish.send_modify(|wish| wish.is_asked = false);
        self.progress.end();
    }

    pub fn set_not_ready(&self) {
        self.state.lock().unwrap().record = None;
    }

    pub fn set_fetching(&self, supplier: Arc<Supplier>) {
        let mut state = self.state.lock().unwrap();
        (state.supplier, state.run) = (Some(supplier), None);
    }

    /// An earlier failure says nothing of this run.
    pub fn set_run(&self, run: Option<Name>) {
        *self.state.lock().unwrap() = State { run, ..State::default() };
    }

    pub fn has_failed_in(&self, run: &Name) -> bool {
        let state = self.state.lock().unwrap();
        state.failure.is_some() && state.run.as_ref() == Some(run)
    }

    pub fn supplier(&self) -> Option<Arc<Supplier>> {
        self.state.lock().unwrap().supplier.clone()
    }

    /// `None` if it has nothing to offer, and `Some(None)` if this file is still to come.
    pub fn holding(&self, file: usize) -> Option<Option<Holding>> {
        let state = self.state.lock().unwrap();
        match (&state.record, &state.supplier) {
            (Some(record), _) => {
                record.seal.files.get(file).map(|it| Some(Holding::Whole { sha256: it.sha256, size: it.size }))
            }
            (None, supplier) => Some(supplier.as_ref()?.offers.get(file)),
        }
    }

    pub fn accuse(&self, record: Arc<Record>, flaw: Flaw) {
        self.flaws.lock().unwrap().push((record, flaw));
    }

    pub fn is_accused(&self) -> bool {
        !self.flaws.lock().unwrap().is_empty()
    }

    /// Hands each flaw to `note`, and keeps those that it fails on.
    pub fn settle_flaws(&self, note: impl Fn(&Record, &Flaw) -> Result<(), Error>) -> Result<(), Error> {
        let mut flaws = self.flaws.lock().unwrap();
        flaws.iter().try_for_each(|(record, flaw)| note(record, flaw)).map(|()| flaws.clear())
    }

    /// Says yes now and then, so that not every hit is a write.
    pub fn should_note_use(&self) -> bool {
        let mut noted_at = self.use_noted_at.lock().unwrap();
        let is_due = noted_at.is_none_or(|at| at.elapsed() >= USE_NOTED_EVERY);
        *noted_at = if is_due { Some(Instant::now()) } else { *noted_at };
        is_due
    }

    pub fn is_awaited(&self) -> bool {
        self.wish.borrow().need() == Some(Need::Awaited)
    }

    pub fn allow(&self, readers: &BTreeSet<NodeName>) {
        self.readers.lock().unwrap().extend(readers.iter().cloned());
    }

    pub fn is_read_by(&self, node: &NodeName) -> bool {
        self.readers.lock().unwrap().contains(node)
    }

    /// Shows why a download that is still open gets no further.
    pub fn note_wait(&self, error: Error) {
        self.state.lock().unwrap().failure = Some((error, self.progress.done()));
    }

    pub fn set_failed(&self, error: Error) {
        let mut state = self.state.lock().unwrap();
        let furthest = state.failure.as_ref().map_or(0, |(_, done)| *done).max(self.progress.done());
        let (failures, run) = (state.failures + 1, state.run.take());
        *state = State { failure: Some((error, furthest)), failures, run, ..State::default() };
        self.progress.end();
    }

    /// A failure stays in view until a new attempt gets further, so that status does not flicker with each retry.
    pub fn report(&self, revision: &Revision) -> ReplicaReport {
        let state = self.state.lock().unwrap();
        let done = self.progress.done();
        let (shown, bytes_done, bytes_total) = match (&state.record, &state.failure) {
            (Some(record), _) => (ReplicaState::Ready, record.revision.bytes, record.revision.bytes),
            (_, Some((error, furthest))) if state.supplier.is_none() || done <= *furthest => {
                (ReplicaState::Failed(error.clone()), done, revision.bytes)
            }
            _ if state.supplier.is_some() || state.run.is_some() => (ReplicaState::Fetching, done, revision.bytes),
            _ => (ReplicaState::Queued, 0, revision.bytes),
        };
        let fetch = state.supplier.as_ref().map(|supplier| supplier.complaints());
        let fetch = fetch.map(|it| FetchReport {
            shares_done: self.progress.shares_done(),
            unusable: it.unusable,
            slow: it.slow,
        });
        ReplicaReport {
            traffic: state.record.as_ref().map_or(self.progress.traffic(), |record| record.traffic),
            is_fallback: state.is_falling_back()
                || state.fell_back_at.is_some_and(|at| at.elapsed() < FALLBACK_SHOWN_FOR),
            run: state.run.clone(),
            warnings: self.warnings.get().cloned(),
            ready_since: state.record.as_ref().and_then(|record| record.published_at),
            fetch: fetch.filter(|fetch| !fetch.shares_done.is_empty()),
            ..ReplicaReport::new(self.key.clone(), self.pin, shown, bytes_done, bytes_total)
        }
    }
}
