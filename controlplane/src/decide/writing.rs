//! When a writer runs, on which node, and what follows from how it ends.

use std::collections::BTreeSet;

use modelcache_manifest::{Digest, Error, Name, NodeName, Reason, ReplicaState, Revision};

use super::Member;
use crate::model::{Run, Stage};

const FIRST_PAUSE_SECONDS: u64 = 5;
const LONGEST_PAUSE_SECONDS: u64 = 300;

/// What the shell knows of a model's writer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Writer {
    /// Why it cannot run at all.
    pub obstacle: Option<Error>,
    /// Changes with the model, its groups, the writer or the Secret. `None` until the Secret has been read, and nothing moves.
    pub terms: Option<Digest>,
    pub attempts: u32,
    pub most_bytes: Option<u64>,
    pub cordoned: BTreeSet<NodeName>,
    /// With the id of its run.
    pub job: Option<(Name, Job)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Job {
    /// It could not be made.
    Refused(Error),
    /// With what holds it up.
    Starting(Option<Error>),
    Running,
    Succeeded,
    Failed(Error),
}

pub struct Trouble {
    pub error: Error,
    /// Another attempt may well succeed.
    pub is_retried: bool,
}

/// No container ran, so trying again costs nothing, and is the only way to learn that the cause has gone.
fn is_of_start(error: &Error) -> bool {
    use Reason::*;
    matches!(
        error.reason,
        WriterRefused | WriterUnschedulable | WriterImageUnavailable | WriterNotStarted
    )
}

impl Writer {
    fn job_of(&self, run: &Run) -> Option<&Job> {
        self.job
            .as_ref()
            .filter(|(id, _)| *id == run.id)
            .map(|(_, job)| job)
    }
}

fn is_needed(target: &Revision, members: &[Member]) -> bool {
    members.iter().any(|it| it.is_wanted) && !members.iter().any(|it| it.has(target.pin))
}

/// `target` is the revision that the model's writer is for, and `id` the name of a run that starts now.
pub fn advance(
    previous: Option<&Run>,
    (target, writer): (&Revision, &Writer),
    members: &[Member],
    (now, id): (u64, Name),
) -> Option<Run> {
    let previous = previous.filter(|run| run.pin == target.pin);
    let is_written = previous.is_some_and(|run| run.stage == Stage::Written);
    if !is_needed(target, members) || (writer.obstacle.is_some() && !is_written) {
        return None;
    }
    let Some(present_terms) = writer.terms else {
        return previous.cloned();
    };
    let carried = match previous {
        Some(
            run @ Run {
                stage: Stage::Failed { at },
                terms,
                failures,
                ..
            },
        ) if *terms == present_terms => {
            let pause = (FIRST_PAUSE_SECONDS << (*failures).saturating_sub(1).min(10))
                .min(LONGEST_PAUSE_SECONDS);
            if *failures >= writer.attempts || now < at + pause {
                return Some(run.clone());
            }
            Some(run)
        }
        Some(Run {
            stage: Stage::Failed { .. },
            ..
        })
        | None => None,
        Some(run) => match follow(run, writer, members, now) {
            None => Some(run),
            going_on => return going_on,
        },
    };
    // A node that is only restarting may have the revision, and a second run might not give the same.
    let is_in_doubt =
        target.seal.is_some() && members.iter().any(|it| !it.is_connected && !it.is_lost);
    let merit = |it: &&Member| {
        let is_untried = previous.is_none_or(|run| run.node != it.name);
        (
            !writer.cordoned.contains(&it.name),
            !it.is_lost,
            is_untried,
            it.free_bytes,
        )
    };
    let Some(host) = members
        .iter()
        .filter(|it| it.is_wanted && it.is_connected && !is_in_doubt)
        .max_by_key(merit)
    else {
        return previous
            .filter(|run| matches!(run.stage, Stage::Failed { .. }))
            .cloned();
    };
    let (failure, failures) = carried.map_or((None, 0), |run| (run.failure.clone(), run.failures));
    Some(Run {
        pin: target.pin,
        id,
        node: host.name.clone(),
        stage: Stage::Opening,
        terms: present_terms,
        failure,
        failures,
    })
}

/// `None` if its node is lost, which is not the writer's fault.
fn follow(run: &Run, writer: &Writer, members: &[Member], now: u64) -> Option<Run> {
    let host = members.iter().find(|it| it.name == run.node)?;
    let folder = host
        .copy(run.pin)
        .filter(|copy| copy.run.as_ref() == Some(&run.id))
        .map(|copy| &copy.state);
    let fail = |error: &Error| Run {
        stage: Stage::Failed { at: now },
        failure: Some(error.clone().about(format!("on {}", run.node))),
        failures: run.failures + u32::from(!is_of_start(error) && run.stage != Stage::Opening),
        ..run.clone()
    };
    let at = |stage| Run {
        stage,
        ..run.clone()
    };
    Some(match (&run.stage, folder, writer.job_of(run)) {
        (_, Some(ReplicaState::Failed(error)), _) => fail(error),
        _ if !host.is_wanted || (host.is_lost && !host.is_connected) => return None,
        (Stage::Opening, Some(_), _) => at(Stage::Opened),
        (Stage::Opening | Stage::Written, ..)
        | (Stage::Opened, _, None | Some(Job::Refused(_))) => run.clone(),
        (_, _, Some(Job::Failed(error))) => fail(error),
        (_, _, Some(Job::Starting(_))) => at(Stage::Started),
        (_, _, Some(Job::Running)) => Run {
            failure: None,
            ..at(Stage::Started)
        },
        (_, _, Some(Job::Succeeded)) => Run {
            failure: None,
            ..at(Stage::Written)
        },
        (_, _, None | Some(Job::Refused(_))) => {
            fail(&Error::new(Reason::WriterFailed, "its Job was deleted"))
        }
    })
}

/// A writer that could not run is no trouble to a revision that nodes have.
pub fn trouble(
    run: Option<&Run>,
    (target, writer): (&Revision, &Writer),
    members: &[Member],
) -> Option<Trouble> {
    let lasting = |error: &Error| Trouble {
        error: error.clone(),
        is_retried: false,
    };
    let Some(run) = run else {
        return writer
            .obstacle
            .as_ref()
            .filter(|_| target.seal.is_none() || is_needed(target, members))
            .map(lasting);
    };
    if let Some(Job::Refused(error) | Job::Starting(Some(error))) = writer.job_of(run) {
        return Some(lasting(&error.clone().about(format!("on {}", run.node))));
    }
    let Error {
        reason, message, ..
    } = run.failure.as_ref()?;
    let failures = run.failures;
    let attempts = writer.attempts;
    Some(
        match run
            .failure
            .as_ref()
            .filter(|it| is_of_start(it) || failures == 0)
        {
            Some(error) => lasting(error),
            None if failures < attempts => Trouble {
                error: Error::new(
                    *reason,
                    format!("{message} (attempt {failures} of {attempts})"),
                ),
                is_retried: true,
            },
            None => {
                let remedy = "it runs again when the model is refreshed, or its spec, Secret, writer or group changes";
                lasting(&Error::new(
                    *reason,
                    format!("{message} (attempt {failures} of {attempts}; {remedy})"),
                ))
            }
        },
    )
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{ModelKey, Origin, Pin, ReplicaReport, Request};

    use super::*;

    struct Story {
        target: Revision,
        writer: Writer,
        members: Vec<Member>,
        run: Option<Run>,
        now: u64,
    }

    impl Story {
        fn new() -> Self {
            let pin = Pin::new(
                Origin::Writer {
                    name: "w".parse().unwrap(),
                    id: "1".into(),
                },
                Vec::new(),
            )
            .unwrap();
            let member = |(name, free): (&str, u64)| Member {
                name: name.parse().unwrap(),
                group: "g".parse().unwrap(),
                is_wanted: true,
                is_connected: true,
                is_lost: false,
                free_bytes: Some(free),
                is_expected: false,
                address: String::new(),
                zone: String::new(),
                copies: Vec::new(),
            };
            Self {
                target: Revision::new(&Request::parse("o/m", &[], &[], "").unwrap(), &pin),
                writer: Writer {
                    obstacle: None,
                    terms: Some(Digest::of("1")),
                    attempts: 2,
                    most_bytes: None,
                    cordoned: BTreeSet::new(),
                    job: None,
                },
                members: [("roomy", 9), ("tight", 1)].map(member).into(),
                run: None,
                now: 0,
            }
        }

        /// Lets a long time pass, and gives the run's node, stage and failures.
        fn step(&mut self) -> String {
            self.now += 1000;
            let id = format!("run-{}", self.now).parse().unwrap();
            self.run = advance(
                self.run.as_ref(),
                (&self.target, &self.writer),
                &self.members,
                (self.now, id),
            );
            let stage = |run: &Run| {
                format!("{:?}", run.stage)
                    .split(' ')
                    .next()
                    .unwrap()
                    .to_owned()
            };
            self.run
                .as_ref()
                .map(|run| format!("{} {} {}", run.node, stage(run), run.failures))
                .unwrap_or_default()
        }

        fn report(&mut self, state: ReplicaState) -> String {
            let run = self.run.clone().unwrap();
            let copy = ReplicaReport::new(ModelKey::parse("", "m").unwrap(), run.pin, state, 0, 0);
            let host = self
                .members
                .iter_mut()
                .find(|it| it.name == run.node)
                .unwrap();
            host.copies = vec![ReplicaReport {
                run: Some(run.id),
                ..copy
            }];
            self.step()
        }

        fn job(&mut self, job: Job) -> String {
            self.writer.job = Some((self.run.clone().unwrap().id, job));
            self.step()
        }

        fn attempt(&mut self, reason: Reason) -> String {
            self.step();
            self.report(ReplicaState::Fetching);
            self.job(Job::Failed(Error::new(reason, "it broke")))
        }
    }

    #[test]
    fn one_run_serves_all_nodes_and_is_repeated_only_when_none_can_have_its_files() {
        let mut story = Story::new();
        assert_eq!(story.step(), "roomy Opening 0");
        assert_eq!(story.report(ReplicaState::Fetching), "roomy Opened 0");
        assert_eq!(story.job(Job::Running), "roomy Started 0");
        assert_eq!(story.job(Job::Succeeded), "roomy Written 0");
        assert_eq!(story.report(ReplicaState::Ready), "");
        story.target.seal = Some(modelcache_manifest::SealId(Digest::of("seal")));
        story.members[0].is_connected = false;
        story.members[0].copies = Vec::new();
        assert_eq!(story.step(), "");
        story.members.remove(0);
        assert_eq!(story.step(), "tight Opening 0");
    }

    #[test]
    fn attempts_are_bounded_until_something_changes_but_a_start_that_fails_is_free() {
        let mut story = Story::new();
        assert_eq!(
            story.attempt(Reason::WriterImageUnavailable),
            "roomy Failed 0"
        );
        assert_eq!(story.attempt(Reason::WriterFailed), "tight Failed 1");
        let is_retried = |it: &Story| {
            trouble(it.run.as_ref(), (&it.target, &it.writer), &it.members)
                .unwrap()
                .is_retried
        };
        assert!(is_retried(&story));
        assert_eq!(story.attempt(Reason::WriterTimedOut), "roomy Failed 2");
        assert_eq!(
            (story.step(), is_retried(&story)),
            ("roomy Failed 2".into(), false)
        );
        story.writer.terms = Some(Digest::of("2"));
        assert_eq!(story.step(), "tight Opening 0");
    }

    #[test]
    fn neither_a_full_disk_at_the_start_nor_a_run_on_outdated_terms_uses_up_the_attempts() {
        let mut story = Story::new();
        story.writer.attempts = 1;
        story.step();
        assert_eq!(
            story.report(ReplicaState::Failed(Error::new(Reason::NoSpace, "full"))),
            "roomy Failed 0"
        );
        story.step();
        story.writer.terms = Some(Digest::of("mended"));
        assert_eq!(
            [story.attempt(Reason::WriterFailed), story.step()],
            ["tight Failed 1", "roomy Opening 0"]
        );
    }

    #[test]
    fn a_lost_node_or_job_means_a_new_folder() {
        let mut story = Story::new();
        story.step();
        story.report(ReplicaState::Fetching);
        story.job(Job::Running);
        story.writer.job = None;
        assert_eq!(
            [story.step(), story.step()],
            ["roomy Failed 1", "tight Opening 1"]
        );
        story.members.pop();
        assert_eq!(story.step(), "roomy Opening 1");
    }
}
