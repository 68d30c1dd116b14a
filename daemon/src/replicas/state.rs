//! A replica's life cycle, and when a failed download is retried. No I/O.
//!
//! ```text
//! Queued ──> Downloading or Writing ──> Ready ──(invalidated)──> Queued
//!                  │         ^
//!                  v         │ after `retry_delay`
//!                  Failed ───┘
//! ```
//!
//! A replica whose files are still on the disk becomes ready from any state.

use std::time::Duration;

use modelcache_manifest::{Error, Name, Reason, ReplicaState};
use modelcache_origin::backoff;

/// The type parameters stand for a running download and a published record. The life cycle does not
/// look inside either.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum State<Download, Record> {
    /// Nothing runs. The replica waits for a slot or for a writer, or is not wanted on this node.
    #[default]
    Queued,
    Downloading {
        download: Download,
        /// Why the previous attempt failed, or why this one is blocked.
        failure: Option<Failure>,
    },
    /// A writer's run has its folder open on this node.
    Writing {
        run: Name,
        /// Why the run's output cannot be published yet.
        failure: Option<Failure>,
    },
    Ready(Record),
    /// The last attempt failed, and the next has not begun.
    Failed {
        failure: Failure,
        /// The writer's run that failed, if it was one.
        run: Option<Name>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub error: Error,
    /// How many attempts have failed in a row.
    pub count: u32,
    /// The most bytes that one of those attempts had.
    pub furthest: u64,
}

#[derive(Clone, Debug)]
pub enum Event<Download, Record> {
    /// The published files may be missing or wrong.
    Invalidated,
    /// The replica is not on this node, and nobody wants it here.
    Unwanted,
    DownloadStarted(Download),
    RunOpened(Name),
    RunClosed,
    /// All files have arrived, but they cannot be published yet.
    Blocked {
        error: Error,
        bytes_done: u64,
    },
    Failed {
        error: Error,
        bytes_done: u64,
    },
    Published(Record),
}

impl<Download, Record> State<Download, Record> {
    pub fn step(self, event: Event<Download, Record>) -> Self {
        match (self, event) {
            (Self::Ready(_), Event::Invalidated) => Self::Queued,
            (state, Event::Invalidated) => state,
            (_, Event::Unwanted | Event::RunClosed) => Self::Queued,
            (state, Event::DownloadStarted(download)) => Self::Downloading {
                download,
                failure: state.failure().cloned(),
            },
            // An earlier failure is dropped, since it says nothing about this run.
            (_, Event::RunOpened(run)) => Self::Writing { run, failure: None },
            (mut state, Event::Blocked { error, bytes_done }) => {
                let count = state.failure_count();
                if let Self::Downloading { failure, .. } | Self::Writing { failure, .. } =
                    &mut state
                {
                    *failure = Some(Failure {
                        error,
                        count,
                        furthest: bytes_done,
                    });
                }
                state
            }
            (state, Event::Failed { error, bytes_done }) => {
                let furthest = state
                    .failure()
                    .map_or(0, |failure| failure.furthest)
                    .max(bytes_done);
                let failure = Failure {
                    error,
                    count: state.failure_count() + 1,
                    furthest,
                };
                Self::Failed {
                    failure,
                    run: state.run().cloned(),
                }
            }
            (_, Event::Published(record)) => Self::Ready(record),
        }
    }

    /// The state that callers and the control plane see. A failure stays in view until a new
    /// attempt gets further, so that a model's status does not flicker with each retry.
    pub fn reported(&self, bytes_done: u64) -> ReplicaState {
        match self {
            Self::Queued => ReplicaState::Queued,
            Self::Ready(_) => ReplicaState::Ready,
            Self::Downloading {
                failure: Some(failure),
                ..
            } if bytes_done > failure.furthest => ReplicaState::Fetching,
            _ => match self.failure() {
                Some(failure) => ReplicaState::Failed(failure.error.clone()),
                None => ReplicaState::Fetching,
            },
        }
    }

    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Downloading { failure, .. } | Self::Writing { failure, .. } => failure.as_ref(),
            Self::Failed { failure, .. } => Some(failure),
            Self::Queued | Self::Ready(_) => None,
        }
    }

    pub fn failure_count(&self) -> u32 {
        self.failure().map_or(0, |failure| failure.count)
    }

    pub fn run(&self) -> Option<&Name> {
        match self {
            Self::Writing { run, .. } => Some(run),
            Self::Failed { run, .. } => run.as_ref(),
            _ => None,
        }
    }

    pub fn download(&self) -> Option<&Download> {
        match self {
            Self::Downloading { download, .. } => Some(download),
            _ => None,
        }
    }

    pub fn record(&self) -> Option<&Record> {
        match self {
            Self::Ready(record) => Some(record),
            _ => None,
        }
    }
}

/// How long a replica waits before its next attempt. A new assignment or a caller ends the wait.
pub fn retry_delay(reason: Reason, earlier_failures: u32) -> Duration {
    let seconds = Duration::from_secs;
    match reason {
        // The delay quadruples, since each attempt reads a whole file three times.
        Reason::DigestMismatch | Reason::UnsafeArchive => {
            backoff(seconds(5), seconds(6 * 3600), 2 * earlier_failures)
        }
        Reason::NoSpace | Reason::CacheUnusable => {
            backoff(seconds(1), seconds(30), earlier_failures)
        }
        _ if reason.is_transient() => backoff(seconds(1), seconds(30), earlier_failures),
        _ => backoff(seconds(5), seconds(600), earlier_failures),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type State = super::State<&'static str, &'static str>;
    type Event = super::Event<&'static str, &'static str>;

    fn error(message: &str) -> Error {
        Error::new(Reason::OriginUnavailable, message)
    }

    fn failure(message: &str, count: u32, furthest: u64) -> Failure {
        Failure {
            error: error(message),
            count,
            furthest,
        }
    }

    fn run() -> Name {
        "run-1".parse().unwrap()
    }

    fn downloading(failure: Option<Failure>) -> State {
        State::Downloading {
            download: "download",
            failure,
        }
    }

    fn writing(failure: Option<Failure>) -> State {
        State::Writing {
            run: run(),
            failure,
        }
    }

    fn failed(failure: Failure) -> State {
        State::Failed { failure, run: None }
    }

    fn every_state() -> [State; 5] {
        let old = || failure("old", 2, 50);
        [
            State::Queued,
            downloading(Some(old())),
            writing(None),
            State::Ready("old"),
            failed(old()),
        ]
    }

    #[test]
    fn each_event_leads_from_each_state_to_the_next() {
        let old = || Some(failure("old", 2, 50));
        let new = |count, furthest| failure("new", count, furthest);
        let always = |state: State| [(); 5].map(|()| state.clone());
        let [queued, download, write, ready, fail] = every_state();

        // Each row has the next state for queued, downloading, writing, ready and failed.
        let table: [(Event, [State; 5]); 8] = [
            (
                Event::Invalidated,
                [queued.clone(), download, write, State::Queued, fail.clone()],
            ),
            (Event::Unwanted, always(State::Queued)),
            (Event::RunClosed, always(State::Queued)),
            (Event::RunOpened(run()), always(writing(None))),
            (Event::Published("new"), always(State::Ready("new"))),
            (
                Event::DownloadStarted("download"),
                [
                    downloading(None),
                    downloading(old()),
                    downloading(None),
                    downloading(None),
                    downloading(old()),
                ],
            ),
            (
                Event::Blocked {
                    error: error("new"),
                    bytes_done: 10,
                },
                [
                    queued,
                    downloading(Some(new(2, 10))),
                    writing(Some(new(0, 10))),
                    ready,
                    fail,
                ],
            ),
            (
                Event::Failed {
                    error: error("new"),
                    bytes_done: 10,
                },
                [
                    failed(new(1, 10)),
                    failed(new(3, 50)),
                    State::Failed {
                        failure: new(1, 10),
                        run: Some(run()),
                    },
                    failed(new(1, 10)),
                    failed(new(3, 50)),
                ],
            ),
        ];
        for (event, expected) in table {
            for (state, expected) in every_state().into_iter().zip(expected) {
                let case = format!("{event:?} in {state:?}");
                assert_eq!(state.step(event.clone()), expected, "{case}");
            }
        }
    }

    #[test]
    fn a_failure_is_reported_until_a_download_gets_further() {
        let old = || failure("old", 1, 50);
        let still_failed = ReplicaState::Failed(error("old"));
        let table = [
            (State::Queued, 99, ReplicaState::Queued),
            (State::Ready("record"), 0, ReplicaState::Ready),
            (downloading(None), 0, ReplicaState::Fetching),
            (downloading(Some(old())), 50, still_failed.clone()),
            (downloading(Some(old())), 51, ReplicaState::Fetching),
            (writing(None), 0, ReplicaState::Fetching),
            (writing(Some(old())), 51, still_failed.clone()),
            (failed(old()), 51, still_failed),
        ];
        for (state, bytes_done, expected) in table {
            assert_eq!(
                state.reported(bytes_done),
                expected,
                "{state:?} with {bytes_done} bytes"
            );
        }
    }

    #[test]
    fn what_may_pass_by_itself_is_retried_soon_and_wrong_bytes_rarely() {
        let after_many_failures = |reason| retry_delay(reason, 20).as_secs();
        assert!(after_many_failures(Reason::OriginUnavailable) <= 30);
        assert!(after_many_failures(Reason::NoSpace) <= 30);
        assert!((31..=600).contains(&after_many_failures(Reason::AccessDenied)));
        assert!(after_many_failures(Reason::DigestMismatch) > 3600);
    }
}
