//! One replica's state in memory, which its own task shares with lookups, peers and the reporter.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant, UNIX_EPOCH},
};

use modelcache_manifest::{
    Damage, Error, FetchReport, Name, Need, NodeName, ReplicaReport, Result, Revision, Warning,
};
use modelcache_store::{
    Store,
    model::{CorruptFile, Record},
};
use modelcache_transfer::{Priority, Progress, Urgency, peer::Routing};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::{id::ReplicaId, state};
use crate::cache::sharing::PeerSharing;

/// A fallback to the origin is reported this long after its download has ended. The download may
/// take only seconds, and an admin should still see it.
const FALLBACK_REPORTED_FOR: Duration = Duration::from_secs(600);

/// Damage is reported this long after it was found, so that a control plane that is down hears of
/// it.
const DAMAGE_REPORTED_FOR: Duration = Duration::from_secs(24 * 3600);
/// A replica's use is recorded on disk at most this often, so that not every hit is a write.
const USE_RECORD_INTERVAL: Duration = Duration::from_secs(10);

type State = state::State<Arc<PeerSharing>, Arc<Record>>;
pub type Event = state::Event<Arc<PeerSharing>, Arc<Record>>;

pub struct Replica {
    pub id: ReplicaId,
    pub progress: Progress,
    /// It is cancelled when the replica is no longer assigned, and at shutdown.
    pub stop: CancellationToken,
    /// The warnings about its files. Those never change, so they are checked once.
    pub warnings: OnceLock<Vec<Warning>>,
    state: Mutex<State>,
    /// Fires for a change in any replica of the node.
    changed: watch::Sender<()>,
    wake: Notify,
    demand: watch::Sender<Demand>,
    /// It follows from the demand.
    priority: watch::Sender<Priority>,
    routing: watch::Sender<Routing>,
    /// Every node that any route has allowed to read the replica. None is removed, so that a change
    /// of leader interrupts no transfer.
    allowed_peers: Mutex<BTreeSet<NodeName>>,
    /// The same for the nodes that may read one file, each with that file's index.
    borrowers: Mutex<BTreeSet<(NodeName, usize)>>,
    /// What a scrub has found, until it is quarantined on disk.
    flagged: Mutex<Vec<FlaggedFile>>,
    damage: Mutex<Option<FoundDamage>>,
    fell_back_at: Mutex<Option<Instant>>,
    use_recorded_at: Mutex<Option<Instant>>,
}

/// Who wants the replica on this node.
#[derive(Clone, Copy, Default, PartialEq)]
struct Demand {
    assigned: Option<Need>,
    /// A caller has asked for the replica, and it has not been ready since.
    is_requested: bool,
    is_awaited_elsewhere: bool,
    /// The priority in the model's spec.
    level: i32,
}

impl Demand {
    fn need(&self) -> Option<Need> {
        if self.is_requested {
            Some(Need::Awaited)
        } else {
            self.assigned
        }
    }

    fn priority(&self) -> Priority {
        let urgency = match self.need() {
            Some(Need::Awaited) => Urgency::Awaited,
            _ if self.is_awaited_elsewhere => Urgency::AwaitedElsewhere,
            _ => Urgency::Prefetch,
        };
        Priority {
            urgency,
            level: self.level,
        }
    }
}

struct FoundDamage {
    damage: Box<Damage>,
    found_at: Instant,
    is_repaired: bool,
}

#[derive(Clone)]
struct FlaggedFile {
    record: Arc<Record>,
    file: CorruptFile,
}

impl Replica {
    /// With a `record`, the replica starts out ready.
    pub fn new(
        id: ReplicaId,
        record: Option<Record>,
        changed: watch::Sender<()>,
        stop: CancellationToken,
    ) -> Self {
        let state = record.map_or(State::Queued, |record| State::Ready(Arc::new(record)));
        Self {
            id,
            progress: Progress::default(),
            stop,
            warnings: OnceLock::new(),
            state: Mutex::new(state),
            changed,
            wake: Notify::new(),
            demand: watch::Sender::default(),
            priority: watch::Sender::default(),
            routing: watch::Sender::default(),
            allowed_peers: Mutex::default(),
            borrowers: Mutex::default(),
            flagged: Mutex::default(),
            damage: Mutex::default(),
            fell_back_at: Mutex::default(),
            use_recorded_at: Mutex::default(),
        }
    }

    /// Takes one step in the life cycle, and notifies all who watch the node's replicas.
    pub fn apply(&self, event: Event) {
        let is_published = matches!(event, Event::Published(_));
        let ends_attempt = is_published || matches!(event, Event::Failed { .. } | Event::Unwanted);

        let mut state = self.state.lock().unwrap();
        match event {
            Event::Published(_) if is_falling_back(&state) => {
                *self.fell_back_at.lock().unwrap() = Some(Instant::now());
            }
            Event::Failed { .. } | Event::Unwanted | Event::RunOpened(_) | Event::RunClosed => {
                *self.fell_back_at.lock().unwrap() = None;
            }
            _ => {}
        }
        let was_queued = matches!(*state, State::Queued);
        *state = std::mem::take(&mut *state).step(event);
        let is_unchanged = was_queued && matches!(*state, State::Queued);
        drop(state);

        if is_published {
            self.change_demand(|demand| demand.is_requested = false);
            if let Some(found) = &mut *self.damage.lock().unwrap() {
                found.is_repaired = true;
            }
        }
        if ends_attempt {
            self.progress.end();
        }
        if !is_unchanged {
            self.changed.send_replace(());
        }
    }

    /// Makes the replica a miss, until its task has found it intact or has repaired it.
    pub fn invalidate(&self) {
        self.apply(Event::Invalidated);
        self.wake();
    }

    /// Makes the replica's task start its next attempt now.
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    pub async fn until_woken(&self) {
        self.wake.notified().await;
    }

    /// It is present while the replica is ready.
    pub fn record(&self) -> Option<Arc<Record>> {
        self.state.lock().unwrap().record().cloned()
    }

    /// It is present while the replica is being downloaded.
    pub fn sharing(&self) -> Option<Arc<PeerSharing>> {
        self.state.lock().unwrap().download().cloned()
    }

    /// How many attempts have failed in a row.
    pub fn failure_count(&self) -> u32 {
        self.state.lock().unwrap().failure_count()
    }

    pub fn last_error(&self) -> Option<Error> {
        self.state
            .lock()
            .unwrap()
            .failure()
            .map(|failure| failure.error.clone())
    }

    pub fn has_failed_in(&self, run: &Name) -> bool {
        let state = self.state.lock().unwrap();
        state.failure().is_some() && state.run() == Some(run)
    }

    /// Returns the record or the download, whichever there is, as of one moment.
    pub fn content(&self) -> Option<Content> {
        match &*self.state.lock().unwrap() {
            State::Ready(record) => Some(Content::Published(record.clone())),
            State::Downloading { download, .. } => Some(Content::Arriving(download.clone())),
            _ => None,
        }
    }

    /// `level` is the priority in the model's spec.
    pub fn set_need(&self, need: Option<Need>, level: i32) {
        self.change_demand(|demand| {
            demand.assigned = need;
            demand.level = level;
        });
    }

    fn change_demand(&self, change: impl FnOnce(&mut Demand)) {
        self.demand.send_if_modified(|demand| {
            let before = *demand;
            change(demand);
            if demand.priority() != before.priority() {
                self.priority.send_replace(demand.priority());
            }
            *demand != before
        });
    }

    pub fn watch_priority(&self) -> watch::Receiver<Priority> {
        self.priority.subscribe()
    }

    /// Has the replica fetched ahead of the queue, even on a node that was not chosen to hold it.
    pub fn request(&self) {
        let was_on_standby = self.is_on_standby();
        self.change_demand(|demand| demand.is_requested = true);
        if was_on_standby {
            self.wake();
            self.changed.send_replace(());
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.demand.borrow().need().is_some()
    }

    pub fn is_awaited(&self) -> bool {
        self.demand.borrow().need() == Some(Need::Awaited)
    }

    /// Whether the replica is neither here nor to be fetched.
    pub fn is_on_standby(&self) -> bool {
        !self.is_wanted() && self.record().is_none()
    }

    pub async fn until_unwanted(&self) {
        let _ = self
            .demand
            .subscribe()
            .wait_for(|demand| demand.need().is_none())
            .await;
    }

    pub fn set_routing(&self, routing: Routing) {
        if let Some(route) = &routing.route {
            self.allowed_peers
                .lock()
                .unwrap()
                .extend(route.readers.iter().cloned());
            self.borrowers
                .lock()
                .unwrap()
                .extend(route.borrowers.iter().cloned());
        }
        let is_awaited = routing.route.as_ref().is_some_and(|route| route.is_awaited);
        self.change_demand(|demand| demand.is_awaited_elsewhere = is_awaited);
        self.routing.send_replace(routing);
    }

    pub fn watch_routing(&self) -> watch::Receiver<Routing> {
        self.routing.subscribe()
    }

    pub fn allows_peer(&self, node: &NodeName, file: usize) -> bool {
        let is_reader = self.allowed_peers.lock().unwrap().contains(node);
        is_reader
            || self
                .borrowers
                .lock()
                .unwrap()
                .contains(&(node.clone(), file))
    }

    pub fn flag_corrupt(&self, record: Arc<Record>, file: CorruptFile) {
        self.flagged
            .lock()
            .unwrap()
            .push(FlaggedFile { record, file });
    }

    /// Notes that the published folder has these wrong files, unless their repair is under way.
    pub fn note_damage(&self, files: &[CorruptFile]) {
        let mut found = self.damage.lock().unwrap();
        if let Some(first) = files.first()
            && found.as_ref().is_none_or(|found| found.is_repaired)
        {
            let damage = Box::new(Damage {
                found_at: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
                first_file: first.path.clone(),
                files: files.len() as u32,
            });
            *found = Some(FoundDamage {
                damage,
                found_at: Instant::now(),
                is_repaired: false,
            });
        }
    }

    pub fn has_flagged_files(&self) -> bool {
        !self.flagged.lock().unwrap().is_empty()
    }

    /// Records the flagged files on disk. After an error they stay flagged. It blocks, and only the
    /// replica's own task may call it.
    pub fn quarantine_flagged_files(&self, store: &Store) -> Result<()> {
        let model = self.id.model_id();
        let flagged = self.flagged.lock().unwrap().clone();
        for FlaggedFile { record, file } in &flagged {
            store.revision(&model, record).quarantine(file)?;
        }
        self.flagged.lock().unwrap().drain(..flagged.len());
        Ok(())
    }

    /// Returns true at most once in each [`USE_RECORD_INTERVAL`].
    pub fn should_record_use(&self) -> bool {
        let mut recorded_at = self.use_recorded_at.lock().unwrap();
        if recorded_at.is_some_and(|time| time.elapsed() < USE_RECORD_INTERVAL) {
            return false;
        }
        *recorded_at = Some(Instant::now());
        true
    }

    pub fn report(&self, revision: &Revision) -> ReplicaReport {
        let state = self.state.lock().unwrap();
        let bytes_done = self.progress.done();
        let reported = state.reported(bytes_done);
        let mut report = ReplicaReport::new(
            self.id.model.clone(),
            self.id.pin,
            reported,
            bytes_done,
            revision.bytes,
        );
        report.traffic = self.progress.traffic();
        report.run = state.run().cloned();
        report.warnings = self.warnings.get().cloned();
        if let Some(found) = &*self.damage.lock().unwrap()
            && found.found_at.elapsed() < DAMAGE_REPORTED_FOR
        {
            report.damage = Some(found.damage.clone());
        }
        report.is_fallback = is_falling_back(&state) || self.fell_back_recently();
        match &*state {
            State::Queued => report.bytes_done = 0,
            State::Ready(record) => {
                report.bytes_done = record.revision.bytes;
                report.bytes_total = record.revision.bytes;
                report.traffic = record.traffic;
                report.ready_since = record.published_at;
            }
            State::Downloading { download, .. } => {
                report.fetch = self.fetch_report(download).map(Box::new)
            }
            State::Writing { .. } | State::Failed { .. } => {}
        }
        report
    }

    /// It is `None` until the download knows which files it lacks.
    fn fetch_report(&self, download: &PeerSharing) -> Option<FetchReport> {
        let shares = self.progress.shares();
        if shares.is_empty() {
            return None;
        }
        let health = download.selector.health();
        Some(FetchReport {
            shares_done: shares.iter().map(|share| share.servable).collect(),
            shares_left: shares
                .iter()
                .map(|share| {
                    if share.restarts_from_zero {
                        0
                    } else {
                        share.size.saturating_sub(share.servable)
                    }
                })
                .collect(),
            peer_rates: health.rates,
            is_awaited: self.is_awaited(),
            is_yielding: self.progress.is_yielding(),
            unusable: health.unusable,
            slow: health.slow,
        })
    }

    fn fell_back_recently(&self) -> bool {
        self.fell_back_at
            .lock()
            .unwrap()
            .is_some_and(|time| time.elapsed() < FALLBACK_REPORTED_FOR)
    }
}

/// What a replica has to offer to peers.
pub enum Content {
    Published(Arc<Record>),
    Arriving(Arc<PeerSharing>),
}

fn is_falling_back(state: &State) -> bool {
    state
        .download()
        .is_some_and(|download| download.selector.health().is_falling_back)
}
