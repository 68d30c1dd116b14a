//! Tests that take one model through its rollout, status, assignments and choice of holders.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, SystemTime},
};

use modelcache_manifest::{
    Digest, Error, ModelKey, Name, Need, NodeName, PinId, Reason, ReplicaReport,
    ReplicaState::{self, Failed, Fetching, Ready},
    Revision, SealId, Verification,
};

use super::{
    assignment::{self, Demand},
    member::Member,
    placement::Placement,
    promotion::Promoter,
    rollout::{Resolution, Sealed, advance, apply_resolution, is_outdated},
    spread,
    status::{Facts, decide},
};
use crate::model::{Model, Spec, Status};

/// One model and its surroundings, which a test takes through time.
pub(super) struct Scenario {
    pub model: Model,
    pub status: Status,
    error: Option<Error>,
    pub placement: Placement,
    pub seals: HashMap<PinId, Sealed>,
    now: SystemTime,
}

fn commit(name: &str) -> String {
    Digest::of_fields(["commit", name]).prefix(40)
}

pub(super) fn pin(name: &str) -> PinId {
    PinId(Digest::of(name))
}

pub(super) fn sealed(name: &str) -> Sealed {
    Sealed {
        id: SealId(Digest::of(name)),
        bytes: 9,
        files: 1,
    }
}

pub(super) fn failed(reason: Reason) -> ReplicaState {
    Failed(Error::new(reason, "it broke"))
}

impl Scenario {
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
        Self {
            model,
            status: Status::default(),
            error: None,
            placement: Placement::default(),
            seals: HashMap::new(),
            now: SystemTime::UNIX_EPOCH,
        }
    }

    pub(super) fn resolved() -> Self {
        let mut scenario = Self::new();
        scenario.resolve("v1");
        scenario
    }

    pub(super) fn resolve(&mut self, name: &str) {
        let identity = self.model.spec.request().unwrap().identity();
        let revision = Revision {
            pin: pin(name),
            seal: None,
            identity,
            commit: Some(commit(name)),
            bytes: 9,
            files: 1,
            verification: Verification::Verified,
            checksums: Default::default(),
            is_uploaded: false,
        };
        let resolution = Resolution {
            key: self.model.resolution_key().unwrap(),
            revision,
            warnings: vec![],
            version: None,
        };
        self.status.rollout = apply_resolution(&self.status.rollout, resolution);
    }

    fn set_source(&mut self, source: &str) {
        self.model.spec.source = source.into();
        self.model.generation += 1;
    }

    /// Builds one node for each state, with a replica of the revision in that state.
    pub(super) fn members(&self, revision: &str, states: &[ReplicaState]) -> Vec<Member> {
        let member = |(index, state): (usize, &ReplicaState)| {
            let key = self.model.key.clone();
            let state = state.clone();
            let replica = ReplicaReport::new(key, pin(revision), state, index as u64 + 1, 9);
            Member::reporting(format!("n{index}").parse().unwrap(), replica)
        };
        states.iter().enumerate().map(member).collect()
    }

    /// Runs one round in which the nodes report these states. Returns the conditions that are true,
    /// except `Resolved`, with their reasons.
    pub(super) fn observe(&mut self, revision: &str, states: &[ReplicaState]) -> String {
        self.observe_members(&self.members(revision, states))
    }

    pub(super) fn observe_members(&mut self, members: &[Member]) -> String {
        self.now += Duration::from_secs(1);
        let previous_rollout = self.status.rollout.clone();
        let promoter = Promoter {
            members,
            placement: &self.placement,
            threshold: self.model.spec.promotion_threshold(),
            now: self
                .now
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap()
                .as_secs(),
        };
        let rollout = advance(previous_rollout, &self.seals, &promoter);
        self.status = decide(Facts {
            model: &self.model,
            previous: &self.status,
            rollout,
            holders: BTreeSet::new(),
            error: self.error.as_ref(),
            placement: &self.placement,
            credentials_hint: None,
            members,
            faults: Default::default(),
            rates: &Default::default(),
            now: self.now,
        });

        let true_conditions: Vec<_> = self
            .status
            .conditions
            .iter()
            .filter(|condition| condition.is_true && condition.type_ != "Resolved")
            .map(|condition| format!("{}:{}", condition.type_, condition.reason))
            .collect();
        true_conditions.join(" ")
    }

    fn pins(&self) -> Vec<PinId> {
        self.status
            .rollout
            .revisions()
            .map(|revision| revision.pin)
            .collect()
    }

    /// Resolves and seals a revision, and has the only node report it as ready.
    fn roll_out(&mut self, name: &str) {
        self.resolve(name);
        self.seals.insert(pin(name), sealed(name));
        self.observe(name, &[Ready]);
    }

    /// Puts a pod on the node that mounts the model by this name.
    fn add_pod(&mut self, node: &str, name: &str) {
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
fn ready_waits_for_every_node_and_then_outlasts_joins_and_failures() {
    let mut scenario = Scenario::resolved();
    assert_eq!(
        scenario.observe("v1", &[Ready, Fetching]),
        "Reconciling:Fetching"
    );
    assert_eq!(scenario.observe("v1", &[Ready, Ready]), "Ready:Cached");
    assert_eq!(
        scenario.observe("v1", &[Ready, Ready, Fetching]),
        "Ready:Filling"
    );
    assert_eq!(
        scenario.observe("v1", &[Ready, Ready, failed(Reason::NoSpace)]),
        "Ready:Filling Degraded:NoSpace"
    );
    let ready = scenario.status.condition("Ready").unwrap();
    assert_eq!(ready.last_transition_time, "1970-01-01T00:00:02Z");
}

#[test]
fn no_nodes_is_ready_only_once_resolved() {
    let mut scenario = Scenario::new();
    assert_eq!(scenario.observe("v1", &[]), "Reconciling:Resolving");
    scenario.resolve("v1");
    assert_eq!(scenario.observe("v1", &[]), "Ready:ScaledToZero");
}

#[test]
fn only_a_failure_that_needs_a_person_stalls_the_model() {
    let mut scenario = Scenario::resolved();
    let temporary = failed(Reason::OriginUnavailable);
    let permanent = failed(Reason::DigestMismatch);
    let temporary_alone = scenario.observe("v1", std::slice::from_ref(&temporary));
    assert_eq!(
        temporary_alone,
        "Reconciling:OriginUnavailable Degraded:OriginUnavailable"
    );
    assert_eq!(
        scenario.observe("v1", &[temporary, permanent]),
        "Stalled:DigestMismatch Degraded:DigestMismatch"
    );
    assert_eq!(scenario.observe("v1", &[Ready, Ready]), "Ready:Cached");
}

#[test]
fn an_obstacle_keeps_a_model_from_looking_ready() {
    let mut scenario = Scenario::resolved();
    scenario.placement.obstacle = Some(Error::invalid("no such group"));
    assert_eq!(scenario.observe("v1", &[]), "Stalled:InvalidSpec");
}

#[test]
fn a_message_stays_short_on_a_thousand_nodes() {
    let mut scenario = Scenario::resolved();
    scenario.observe("v1", &vec![failed(Reason::NoSpace); 1000]);
    assert_eq!(
        scenario.status.condition("Degraded").unwrap().message,
        "on n0, n1, n2 and 997 more: it broke"
    );
}

#[test]
fn the_old_revision_serves_until_every_node_has_the_new() {
    let mut scenario = Scenario::resolved();
    scenario.seals.insert(pin("v1"), sealed("seal"));
    scenario.observe("v1", &[Ready, Ready]);

    scenario.set_source("o/typo");
    scenario.error = Some(Error::new(Reason::SourceNotFound, "no such repository"));
    assert_eq!(
        scenario.observe("v1", &[Ready, Ready]),
        "Stalled:SourceNotFound"
    );
    assert_eq!(scenario.pins(), [pin("v1")]);

    scenario.set_source("o/m@v2");
    scenario.resolve("v2");
    assert_eq!(
        scenario.observe("v2", &[Ready, Fetching]),
        "Reconciling:Fetching"
    );
    assert_eq!(scenario.pins(), [pin("v1"), pin("v2")]);
    assert_eq!(scenario.observe("v2", &[Ready, Ready]), "Ready:Cached");
    assert_eq!(scenario.pins(), [pin("v2")]);
}

#[test]
fn a_revision_that_never_arrived_is_replaced_at_once() {
    let mut scenario = Scenario::resolved();
    let changed = [failed(Reason::SourceChanged)];
    assert!(is_outdated(
        &scenario.status.rollout,
        &scenario.members("v1", &changed)
    ));
    scenario.resolve("v2");
    scenario.seals.insert(pin("v2"), sealed("seal"));
    scenario.observe("v1", &changed);
    assert_eq!(scenario.pins(), [pin("v2")]);
    assert!(!is_outdated(
        &scenario.status.rollout,
        &scenario.members("v2", &changed)
    ));
}

#[test]
fn only_source_filters_and_refresh_make_a_model_resolve_again() {
    let scenario = Scenario::resolved();
    let stays_resolved = |change: fn(&mut Model)| {
        let mut model = scenario.model.clone();
        change(&mut model);
        scenario.status.rollout.is_resolved_for(&model)
    };
    let respell_source = |model: &mut Model| model.spec.source = " hf://o/m@main ".into();
    let add_group = |model: &mut Model| model.spec.node_groups.push("h".into());
    let set_secret = |model: &mut Model| model.spec.secret = Some("s".into());
    let add_filter = |model: &mut Model| model.spec.exclude.push("*.md".into());
    let refresh = |model: &mut Model| model.refresh = "1".into();

    assert!(stays_resolved(respell_source));
    assert!(stays_resolved(add_group));
    assert!(stays_resolved(set_secret));
    assert!(!stays_resolved(add_filter));
    assert!(!stays_resolved(refresh));
}

#[test]
fn a_new_revision_is_neither_ready_nor_promoted_while_no_node_is_usable() {
    let mut scenario = Scenario::resolved();
    scenario.seals.insert(pin("v1"), sealed("seal"));
    scenario.observe("v1", &[Ready]);
    scenario.placement.vacancy = Some("its only node is down".into());
    assert_eq!(scenario.observe("v1", &[]), "Ready:ScaledToZero");

    scenario.set_source("o/m@v2");
    scenario.resolve("v2");
    assert_eq!(scenario.observe("v2", &[]), "Reconciling:NoUsableNode");
    assert_eq!(scenario.pins(), [pin("v1"), pin("v2")]);
    scenario.placement = Placement {
        obstacle: Some(Error::invalid("no such group")),
        ..Placement::default()
    };
    scenario.observe("v2", &[]);
    assert_eq!(scenario.pins(), [pin("v1"), pin("v2")]);
}

#[test]
fn ten_replaced_revisions_are_remembered_and_any_that_a_pod_names() {
    let mut scenario = Scenario::new();
    scenario.add_pod("n0", &commit("v1"));
    for version in 0..20 {
        scenario.roll_out(&format!("v{version}"));
    }
    let is_known = |version: &u32| {
        scenario
            .mounted_as(&pin(&format!("v{version}")).revision())
            .is_some()
    };
    assert_eq!(
        (0..20).filter(is_known).collect::<Vec<_>>(),
        [1, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
    );

    scenario.resolve("v12");
    assert_eq!(
        scenario.status.rollout.next.as_ref().unwrap().seal,
        Some(SealId(Digest::of("v12")))
    );
    let revisions = scenario.status.rollout.all_revisions();
    let occurrences = revisions.filter(|revision| revision.pin == pin("v12"));
    assert_eq!(occurrences.count(), 1);
}

#[test]
fn a_pod_that_came_before_any_revision_gets_the_first_that_arrives_and_keeps_it() {
    let mut scenario = Scenario::resolved();
    let first = scenario.model.first_link();
    scenario.add_pod("n0", &first);
    scenario.observe("v1", &[failed(Reason::AccessDenied)]);
    for version in ["v2", "v3"] {
        scenario.roll_out(version);
        scenario.observe(version, &[Ready]);
        assert_eq!(scenario.mounted_as(&first), Some(pin("v2")));
    }
}

#[test]
fn with_copies_a_node_fetches_for_its_pods_and_else_only_if_chosen() {
    let mut scenario = Scenario::new();
    scenario.model.spec.copies = Some(1);
    scenario.roll_out("v1");
    scenario.roll_out("v2");
    scenario.resolve("v3");
    scenario.add_pod("following", "current");
    scenario.add_pod("pinned", &commit("v1"));
    let group: Name = "g".parse().unwrap();
    scenario
        .placement
        .groups
        .insert(group.clone(), BTreeSet::new());

    let model = &scenario.model;
    let rollout = &scenario.status.rollout;
    let placement = &scenario.placement;
    let demand = Demand {
        model,
        rollout,
        placement,
        holders: &["chosen".parse().unwrap()].into(),
    };
    let common = assignment::common(model, rollout, placement, None, 0);
    let needs = |node: &str| {
        let node: NodeName = node.parse().unwrap();
        demand.for_node(&common, &node, &group).unwrap().needs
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
    assert_eq!(needs("other"), [].into());
    assert_eq!(common.links, [(commit("v1"), pin("v1"))].into());
}

#[test]
fn copies_are_spread_over_zones_avoid_full_disks_and_stay_put() {
    let scenario = Scenario::resolved();
    let mut nodes = scenario.members("other", &vec![Ready; 12]);
    for (index, node) in nodes.iter_mut().enumerate() {
        node.zone = format!("z{}", index % 3);
        node.free_bytes = Some([1 << 20, 1 << 30, 1 << 40, 8][index / 3]);
    }
    let choose = |name: &str, copies, nodes: &[Member], previous: &BTreeSet<NodeName>| {
        spread::holders(
            &ModelKey::parse("", name).unwrap(),
            copies,
            scenario.status.rollout.target().unwrap(),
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
    assert!(choose("m", 5, &nodes, &before).is_superset(&before));
    assert!(choose("m", 1, &nodes, &before).is_subset(&before));
    assert_eq!(choose("m", 0, &nodes, &before).len(), 0);
    assert_eq!(choose("m", 99, &nodes, &before).len(), 12);

    // A holder stays while it is briefly disconnected, and when its own replica fills its disk.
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

#[test]
fn a_hub_model_is_shared_only_if_it_is_for_everyone_and_has_never_had_credentials() {
    let is_shared = |change: fn(&mut Scenario)| {
        let mut scenario = Scenario::resolved();
        scenario.placement.is_for_everyone = true;
        change(&mut scenario);
        let rollout = &scenario.status.rollout;
        assignment::common(&scenario.model, rollout, &scenario.placement, None, 0).is_shared
    };
    assert!(is_shared(|_| ()));
    assert!(!is_shared(|it| it.placement.is_for_everyone = false));
    assert!(!is_shared(|it| it.placement.has_credentials = true));
    assert!(!is_shared(|it| {
        it.status.rollout.had_credentials = true;
        it.resolve("v2");
    }));
    assert!(is_shared(|it| {
        it.placement.has_credentials = true;
        it.status.rollout.serving.as_mut().unwrap().is_uploaded = true;
    }));
}
