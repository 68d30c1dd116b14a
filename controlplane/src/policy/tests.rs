use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{
    Digest, ModelKey, Need, Reason,
    ReplicaState::{Failed, Fetching, Ready},
    Revision, SealId, Verification,
};

use modelcache_manifest::{Error, NodeName, PinId, ReplicaReport, ReplicaState};
use std::collections::BTreeSet;

use super::{assignment::*, member::Member, placement::*, rollout::*, status::*, *};
use crate::model::{Model, Spec, Status};

/// One model through time.
struct Story {
    model: Model,
    status: Status,
    error: Option<Error>,
    placement: Placement,
    seals: HashMap<PinId, Sealed>,
    now: SystemTime,
}

fn commit(name: &str) -> String {
    Digest::of_fields(["commit", name]).prefix(40)
}

fn pin(name: &str) -> PinId {
    PinId(Digest::of(name))
}

fn sealed(name: &str) -> Sealed {
    Sealed {
        id: SealId(Digest::of(name)),
        bytes: 9,
        files: 1,
    }
}

fn failed(reason: Reason) -> ReplicaState {
    Failed(Error::new(reason, "it broke"))
}

impl Story {
    fn new() -> Self {
        let spec = Spec {
            source: "o/m".into(),
            node_groups: vec!["g".into()],
            ..Spec::default()
        };
        let key = ModelKey::parse("", "m").unwrap();
        let model = Model {
            key,
            uid: "u".into(),
            generation: 1,
            spec,
            refresh: String::new(),
        };
        let now = SystemTime::UNIX_EPOCH;
        Self {
            model,
            status: Status::default(),
            error: None,
            placement: Placement::default(),
            seals: HashMap::new(),
            now,
        }
    }

    fn resolved() -> Self {
        let mut story = Self::new();
        story.resolve("v1");
        story
    }

    fn resolve(&mut self, name: &str) {
        let identity = self.model.spec.request().unwrap().identity();
        let verification = Verification::Verified;
        let revision = Revision {
            pin: pin(name),
            seal: None,
            identity,
            commit: Some(commit(name)),
            bytes: 9,
            files: 1,
            verification,
            checksums: Default::default(),
        };
        let resolution = Resolution {
            key: self.model.resolution_key().unwrap(),
            revision,
            warnings: vec![],
        };
        self.status.rollout = take_up(&self.status.rollout, resolution);
    }

    fn edit(&mut self, source: &str) {
        self.model.spec.source = source.into();
        self.model.generation += 1;
    }

    fn members(&self, revision: &str, states: &[ReplicaState]) -> Vec<Member> {
        let member = |(index, state): (usize, &ReplicaState)| {
            let key = self.model.key.clone();
            let state = state.clone();
            let replica = ReplicaReport::new(key, pin(revision), state, index as u64 + 1, 9);
            Member {
                name: format!("n{index}").parse().unwrap(),
                group: "g".parse().unwrap(),
                is_wanted: true,
                is_lost: false,
                free_bytes: None,
                is_connected: true,
                is_expected: false,
                address: String::new(),
                zone: String::new(),
                replicas: vec![replica],
            }
        };
        states.iter().enumerate().map(member).collect()
    }

    /// Returns the conditions that hold, with their reasons.
    fn observe(&mut self, revision: &str, states: &[ReplicaState]) -> String {
        let members = self.members(revision, states);
        self.now += Duration::from_secs(1);
        self.status = decide(Facts {
            model: &self.model,
            previous: &self.status,
            rollout: advance(
                self.status.rollout.clone(),
                &self.seals,
                &members,
                &self.placement,
            ),
            holders: BTreeSet::new(),
            error: self.error.as_ref(),
            placement: &self.placement,
            credentials_hint: None,
            members: &members,
            now: self.now,
        });
        let holding = self
            .status
            .conditions
            .iter()
            .filter(|it| it.is_true && it.type_ != "Resolved");
        holding
            .map(|it| format!("{}:{}", it.type_, it.reason))
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn pins(&self) -> Vec<PinId> {
        self.status
            .rollout
            .revisions()
            .map(|revision| revision.pin)
            .collect()
    }
}

#[test]
fn ready_waits_for_every_node_and_then_outlasts_joins_and_failures() {
    let mut story = Story::resolved();
    assert_eq!(
        story.observe("v1", &[Ready, Fetching]),
        "Reconciling:Fetching"
    );
    assert_eq!(story.observe("v1", &[Ready, Ready]), "Ready:Cached");
    assert_eq!(
        story.observe("v1", &[Ready, Ready, Fetching]),
        "Ready:Filling"
    );
    assert_eq!(
        story.observe("v1", &[Ready, Ready, failed(Reason::NoSpace)]),
        "Ready:Filling Degraded:NoSpace"
    );
    assert_eq!(
        story
            .status
            .condition("Ready")
            .unwrap()
            .last_transition_time,
        "1970-01-01T00:00:02Z"
    );
}

#[test]
fn no_nodes_is_ready_only_once_resolved() {
    let mut story = Story::new();
    assert_eq!(story.observe("v1", &[]), "Reconciling:Resolving");
    story.resolve("v1");
    assert_eq!(story.observe("v1", &[]), "Ready:ScaledToZero");
}

#[test]
fn only_what_needs_a_person_stalls() {
    let mut story = Story::resolved();
    let passing = failed(Reason::OriginUnavailable);
    let lasting = failed(Reason::DigestMismatch);
    let passing_alone = story.observe("v1", std::slice::from_ref(&passing));
    assert_eq!(
        passing_alone,
        "Reconciling:OriginUnavailable Degraded:OriginUnavailable"
    );
    assert_eq!(
        story.observe("v1", &[passing, lasting]),
        "Stalled:DigestMismatch Degraded:DigestMismatch"
    );
    assert_eq!(story.observe("v1", &[Ready, Ready]), "Ready:Cached");
}

#[test]
fn an_obstacle_keeps_a_model_from_looking_ready() {
    let mut story = Story::resolved();
    story.placement.obstacle = Some(Error::invalid("no such group"));
    assert_eq!(story.observe("v1", &[]), "Stalled:InvalidSpec");
}

#[test]
fn a_message_stays_short_on_a_thousand_nodes() {
    let mut story = Story::resolved();
    story.observe("v1", &vec![failed(Reason::NoSpace); 1000]);
    assert_eq!(
        story.status.condition("Degraded").unwrap().message,
        "on n0, n1, n2 and 997 more: it broke"
    );
}

#[test]
fn the_old_revision_serves_until_every_node_has_the_new() {
    let mut story = Story::resolved();
    story.seals.insert(pin("v1"), sealed("seal"));
    story.observe("v1", &[Ready, Ready]);

    story.edit("o/typo");
    story.error = Some(Error::new(Reason::SourceNotFound, "no such repository"));
    assert_eq!(
        story.observe("v1", &[Ready, Ready]),
        "Stalled:SourceNotFound"
    );
    assert_eq!(story.pins(), [pin("v1")]);

    story.edit("o/m@v2");
    story.resolve("v2");
    assert_eq!(
        story.observe("v2", &[Ready, Fetching]),
        "Reconciling:Fetching"
    );
    assert_eq!(story.pins(), [pin("v1"), pin("v2")]);
    assert_eq!(story.observe("v2", &[Ready, Ready]), "Ready:Cached");
    assert_eq!(story.pins(), [pin("v2")]);
}

#[test]
fn a_revision_that_never_arrived_is_replaced_at_once() {
    let mut story = Story::resolved();
    let changed = [failed(Reason::SourceChanged)];
    assert!(is_outdated(
        &story.status.rollout,
        &story.members("v1", &changed)
    ));
    story.resolve("v2");
    story.seals.insert(pin("v2"), sealed("seal"));
    story.observe("v1", &changed);
    assert_eq!(story.pins(), [pin("v2")]);
    assert!(!is_outdated(
        &story.status.rollout,
        &story.members("v2", &changed)
    ));
}

#[test]
fn only_source_filters_and_refresh_make_a_model_resolve_again() {
    let story = Story::resolved();
    let still_answers = |change: fn(&mut Model)| {
        let mut model = story.model.clone();
        change(&mut model);
        story.status.rollout.is_resolved_for(&model)
    };
    assert!(still_answers(
        |model| model.spec.source = " hf://o/m@main ".into()
    ));
    assert!(still_answers(|model| model
        .spec
        .node_groups
        .push("h".into())));
    assert!(still_answers(|model| model.spec.secret = Some("s".into())));
    assert!(!still_answers(|model| model
        .spec
        .exclude
        .push("*.md".into())));
    assert!(!still_answers(|model| model.refresh = "1".into()));
}

#[test]
fn nodes_that_are_out_of_sight_make_nothing_ready_and_promote_nothing() {
    let mut story = Story::resolved();
    story.seals.insert(pin("v1"), sealed("seal"));
    story.observe("v1", &[Ready]);
    story.placement.vacancy = Some("its only node is down".into());
    assert_eq!(story.observe("v1", &[]), "Ready:ScaledToZero");

    story.edit("o/m@v2");
    story.resolve("v2");
    assert_eq!(story.observe("v2", &[]), "Reconciling:NoUsableNode");
    assert_eq!(story.pins(), [pin("v1"), pin("v2")]);
    story.placement = Placement {
        obstacle: Some(Error::invalid("no such group")),
        ..Placement::default()
    };
    story.observe("v2", &[]);
    assert_eq!(story.pins(), [pin("v1"), pin("v2")]);
}

impl Story {
    fn roll_out(&mut self, name: &str) {
        self.resolve(name);
        self.seals.insert(pin(name), sealed(name));
        self.observe(name, &[Ready]);
    }

    fn land(&mut self, node: &str, name: &str) {
        self.placement.pods.anywhere.insert(name.into());
        self.placement
            .pods
            .by_node
            .entry(node.parse().unwrap())
            .or_default()
            .insert(name.into());
    }

    fn mounted_as(&self, name: &str) -> Option<PinId> {
        self.status
            .rollout
            .mounted_as(name)
            .map(|revision| revision.pin)
    }
}

#[test]
fn ten_replaced_revisions_are_remembered_and_any_that_a_pod_names() {
    let mut story = Story::new();
    story.land("n0", &commit("v1"));
    (0..20).for_each(|version| story.roll_out(&format!("v{version}")));
    let is_known = |version: &u32| {
        story
            .mounted_as(&pin(&format!("v{version}")).revision())
            .is_some()
    };
    assert_eq!(
        (0..20).filter(is_known).collect::<Vec<_>>(),
        [1, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
    );

    story.resolve("v12");
    assert_eq!(
        story.status.rollout.next.as_ref().unwrap().seal,
        Some(SealId(Digest::of("v12")))
    );
    assert_eq!(
        story
            .status
            .rollout
            .all_revisions()
            .filter(|it| it.pin == pin("v12"))
            .count(),
        1
    );
}

#[test]
fn a_pod_that_came_before_any_revision_gets_the_first_that_arrives_and_keeps_it() {
    let mut story = Story::resolved();
    let first = story.model.first_link();
    story.land("n0", &first);
    story.observe("v1", &[failed(Reason::AccessDenied)]);
    for version in ["v2", "v3"] {
        story.roll_out(version);
        story.observe(version, &[Ready]);
        assert_eq!(story.mounted_as(&first), Some(pin("v2")));
    }
}

#[test]
fn with_copies_a_node_fetches_for_its_pods_and_else_only_if_chosen() {
    let mut story = Story::new();
    story.model.spec.copies = Some(1);
    ["v1", "v2"]
        .into_iter()
        .for_each(|version| story.roll_out(version));
    story.resolve("v3");
    story.land("following", "current");
    story.land("pinned", &commit("v1"));
    story
        .placement
        .groups
        .insert("g".parse().unwrap(), BTreeSet::new());
    let Story {
        model,
        placement,
        status: Status { rollout, .. },
        ..
    } = &story;
    let demand = Demand {
        model,
        rollout,
        placement,
        holders: &["chosen".parse().unwrap()].into(),
    };
    let shared = common(model, rollout, placement, None, 0);
    let needs = |node: &str| {
        demand
            .for_node(&shared, &node.parse().unwrap(), &"g".parse().unwrap())
            .unwrap()
            .needs
    };
    assert_eq!(
        needs("chosen"),
        [(pin("v2"), Need::Prefetch), (pin("v3"), Need::Prefetch)].into()
    );
    assert_eq!(
        needs("following"),
        [(pin("v2"), Need::Awaited), (pin("v3"), Need::Prefetch)].into()
    );
    assert_eq!(needs("pinned"), [(pin("v1"), Need::Awaited)].into());
    assert_eq!(
        (needs("other"), shared.links.clone()),
        ([].into(), [(commit("v1"), pin("v1"))].into())
    );
}

#[test]
fn copies_are_spread_over_zones_avoid_full_disks_and_stay_put() {
    let story = Story::resolved();
    let mut nodes = story.members("other", &vec![Ready; 12]);
    nodes.iter_mut().enumerate().for_each(|(index, node)| {
        node.zone = format!("z{}", index % 3);
        node.free_bytes = Some([1 << 20, 1 << 30, 1 << 40, 8][index / 3]);
    });
    let choose = |name: &str, copies, nodes: &[Member], previous: &BTreeSet<NodeName>| {
        spread::holders(
            &ModelKey::parse("", name).unwrap(),
            copies,
            story.status.rollout.target().unwrap(),
            nodes,
            previous,
        )
    };
    let mut on_the_emptiest = 0;
    for name in (0..100).map(|index| format!("m{index}")) {
        let chosen = choose(&name, 3, &nodes, &BTreeSet::new());
        let held = || nodes.iter().filter(|node| chosen.contains(&node.name));
        assert_eq!(
            held().map(|node| &node.zone).collect::<BTreeSet<_>>().len(),
            3
        );
        assert!(held().all(|node| node.free_bytes > Some(8)));
        on_the_emptiest += held()
            .filter(|node| node.free_bytes == Some(1 << 40))
            .count();
    }
    assert!(on_the_emptiest > 290, "{on_the_emptiest}");

    let before = choose("m", 2, &nodes[..2], &BTreeSet::new());
    assert_eq!(choose("m", 2, &nodes, &before), before);
    assert!(
        choose("m", 5, &nodes, &before).is_superset(&before)
            && choose("m", 1, &nodes, &before).is_subset(&before)
    );
    assert_eq!(
        (
            choose("m", 0, &nodes, &before).len(),
            choose("m", 99, &nodes, &before).len()
        ),
        (0, 12)
    );
    // Its own copy has filled the disk.
    nodes[0].is_connected = false;
    nodes[0].free_bytes = Some(0);
    assert_eq!(choose("m", 2, &nodes, &before), before);
    nodes[0].is_lost = true;
    let after = choose("m", 2, &nodes, &before);
    assert_eq!(
        after.intersection(&before).collect::<Vec<_>>(),
        [&nodes[1].name]
    );
}
