//! The state of one revision of one model on this node.

use std::sync::{Arc, Mutex};

use modelcache_manifest::{CopyReport, CopyState, ModelKey, PinId, Problem, Revision};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    Progress,
    store::{Record, Shelf},
};

pub struct Copy {
    pub key: ModelKey,
    pub pin: PinId,
    pub progress: Progress,
    /// Makes its keeper look again now.
    pub wake: Notify,
    pub stop: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Present while the copy is ready.
    record: Option<Arc<Record>>,
    is_fetching: bool,
    /// The last failure, and how far that attempt had come.
    failure: Option<(Problem, u64)>,
    failures: u32,
}

impl Copy {
    pub fn new(key: ModelKey, pin: PinId, whole: Option<Record>, stop: CancellationToken) -> Self {
        let state = Mutex::new(State { record: whole.map(Arc::new), ..State::default() });
        Self { key, pin, progress: Progress::default(), wake: Notify::new(), stop, state }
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

    pub fn last_failure(&self) -> Option<Problem> {
        self.state.lock().unwrap().failure.clone().map(|(problem, _)| problem)
    }

    pub fn set_ready(&self, record: Arc<Record>) {
        *self.state.lock().unwrap() = State { record: Some(record), ..State::default() };
    }

    pub fn set_not_ready(&self) {
        self.state.lock().unwrap().record = None;
    }

    pub fn set_fetching(&self) {
        self.state.lock().unwrap().is_fetching = true;
    }

    pub fn set_failed(&self, problem: Problem) {
        let mut state = self.state.lock().unwrap();
        let furthest = state.failure.as_ref().map_or(0, |(_, done)| *done).max(self.progress.done());
        *state = State { failure: Some((problem, furthest)), failures: state.failures + 1, ..State::default() };
    }

    /// A failure stays in view until a new attempt gets further, so that status does not flicker with each retry.
    pub fn report(&self, revision: &Revision) -> CopyReport {
        let state = self.state.lock().unwrap();
        let done = self.progress.done();
        let (state, bytes_done, bytes_total) = match (&state.record, &state.failure) {
            (Some(record), _) => (CopyState::Ready, record.revision.bytes, record.revision.bytes),
            (_, Some((problem, furthest))) if !state.is_fetching || done <= *furthest => {
                (CopyState::Failed(problem.clone()), done, revision.bytes)
            }
            _ if state.is_fetching => (CopyState::Fetching, done, revision.bytes),
            _ => (CopyState::Queued, 0, revision.bytes),
        };
        CopyReport { key: self.key.clone(), pin: self.pin, state, bytes_done, bytes_total }
    }
}
