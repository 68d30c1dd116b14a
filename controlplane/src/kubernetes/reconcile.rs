//! The leader's loop: take a snapshot, tell the engine, decide, write.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use modelcache_manifest::{Error, ModelKey, ReplicaState};
use tokio::sync::watch;

use super::{
    Settings,
    decide::{
        Step, World,
        claims::Claims,
        frozen, garbage,
        health::{self, RECONNECT_TIME},
        membership::{self, Fleet},
        placement::{Surroundings, placement, vacancies},
        read_only::{self, Scope},
        tidy,
        usage::usage,
        workloads,
        writers::Case,
    },
    keyring::Keyring,
    pod_checks::PodChecks,
    watches::{Snapshot, Watches, label, named},
    writer::Writer,
    writer_secrets::WriterSecrets,
};
use crate::{
    engine::{Engine, Membership},
    metrics::Metrics,
};

/// Gathers a burst of changes into one pass.
const BREATH: Duration = Duration::from_millis(200);
/// Some decisions depend on how long something has lasted.
const TICK: Duration = Duration::from_secs(2);
/// The collector also runs whenever there is garbage.
const COLLECT_EVERY: Duration = Duration::from_secs(600);

const NODE_WRITES_PER_PASS: usize = 64;
const GAP_PER_NODE: Duration = Duration::from_millis(100);

pub struct Reconciler {
    pub settings: Settings,
    pub watches: Watches,
    pub engine: Arc<Engine>,
    pub keyring: watch::Receiver<Option<Arc<Keyring>>>,
    pub writer: Writer,
    pub secrets: WriterSecrets,
    pub pod_checks: PodChecks,
    pub metrics: Arc<Metrics>,
    /// Why the API server has turned down a step for a model.
    pub refusals: HashMap<(ModelKey, Purpose), Error>,
    pub collected_at: Option<Instant>,
    pub described_at: HashMap<String, Instant>,
    /// A place in the list of nodes.
    pub last_described: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Claims,
    Run,
}

/// What the models need of the cluster.
#[derive(Default)]
struct Needs {
    steps: Vec<((ModelKey, Purpose), Vec<Step>)>,
    /// The ids of the runs whose objects must stay.
    runs: HashSet<String>,
    leftovers: Vec<Step>,
    /// The conditions of frozen models.
    statuses: Vec<Step>,
    unchecked: BTreeSet<Scope>,
}

impl Reconciler {
    /// Gives the engine the whole cluster. No daemon may hear from it before.
    pub async fn sync(&self) {
        self.watches.synced().await;
        let cluster = self.watches.snapshot();
        let fleet = membership::fleet(&cluster);
        let usage = usage(&cluster);
        let daemons = BTreeMap::new();
        self.tell_of_nodes(&cluster, &fleet);
        let settings = &self.settings;
        let now = Timestamp::now();
        self.tell_of_models(&World {
            settings,
            cluster: &cluster,
            fleet: &fleet,
            daemons: &daemons,
            usage: &usage,
            now,
        });
    }

    pub async fn run(mut self) -> std::convert::Infallible {
        let mut reports = self.engine.nodes_changed.subscribe();
        let mut assignments = self.engine.assignments_changed.subscribe();
        loop {
            let has_more = self.pass().await;
            tokio::time::sleep(BREATH + self.engine.rest()).await;
            if has_more {
                continue;
            }
            tokio::select! {
                () = self.watches.changed() => {}
                _ = reports.changed() => {}
                _ = assignments.changed() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    /// Returns whether the next pass has work, even if nothing changes.
    async fn pass(&mut self) -> bool {
        self.secrets.refresh(&self.engine).await;
        let cluster = self.watches.snapshot();
        let settings = self.settings.clone();
        let fleet = membership::fleet(&cluster);
        let usage = usage(&cluster);
        self.tell_of_nodes(&cluster, &fleet);
        let daemons: BTreeMap<_, _> = self
            .engine
            .nodes()
            .into_iter()
            .map(|(name, node)| (name.to_string(), node))
            .collect();
        let now = Timestamp::now();
        let world = World {
            settings: &settings,
            cluster: &cluster,
            fleet: &fleet,
            daemons: &daemons,
            usage: &usage,
            now,
        };
        self.pod_checks.forget_unlisted(&cluster);
        let needs = self.tell_of_models(&world);

        if let Some(keyring) = { self.keyring.borrow().clone() } {
            self.writer
                .write(&tidy::bundles(&world, &keyring.bundle))
                .await;
            self.writer
                .write(&tidy::webhooks(&world, &keyring.bundle))
                .await;
        }
        let unlisted = self
            .writer
            .write(read_only::list_groups(&cluster).as_slice())
            .await;
        for group in &cluster.groups {
            let plan = workloads::plan(group, &world);
            if let Some(nodes) = plan.unpurged.as_ref().filter(|nodes| !nodes.is_empty()) {
                tracing::warn!(
                    "the files of the group {} stay on {}",
                    group.name_any(),
                    nodes.join(", ")
                );
            }
            let refusal = self.writer.write(&plan.steps).await.or(unlisted.clone());
            self.writer
                .write(health::group_status(group, &plan, refusal.as_ref(), &world).as_slice())
                .await;
        }
        self.refusals.clear();
        for (subject, steps) in needs.steps {
            let refusal = match subject.1 {
                Purpose::Claims => self.writer.write(&steps).await,
                Purpose::Run => self.writer.write_in_turn(&steps).await,
            };
            self.refusals
                .extend(refusal.map(|refusal| (subject, refusal)));
        }
        self.writer.write(&needs.statuses).await;
        self.report_pods(&world).await;
        self.writer.write(&tidy::node_records(&world)).await;
        self.describe_nodes(&world).await;
        self.collect(
            needs
                .leftovers
                .into_iter()
                .chain(garbage::steps(&world, &needs.runs))
                .collect(),
        )
        .await;
        self.pod_checks.check(needs.unchecked, &cluster).await
    }

    async fn report_pods(&mut self, world: &World<'_>) {
        let writers: HashSet<_> = read_only::writers(world)
            .into_iter()
            .map(|(_, pod)| pod.id())
            .collect();
        self.metrics.writable_mounts.set(writers.len() as i64);
        self.engine
            .skipped_items
            .inc_by(self.pod_checks.warn(world).await as u64);
    }

    /// These are the largest and the most frequent writes, so they take turns, and a node that is fetching waits for its.
    async fn describe_nodes(&mut self, world: &World<'_>) {
        let nodes = &world.cluster.nodes;
        let mut steps = Vec::new();
        let gap = GAP_PER_NODE * nodes.len().saturating_sub(8) as u32;
        self.described_at.retain(|_, at| at.elapsed() < gap);
        for _ in 0..nodes.len() {
            self.last_described = (self.last_described + 1) % nodes.len();
            let node = &nodes[self.last_described];
            let before = steps.len();
            let name = node.name_any();
            let mut copies = world
                .daemons
                .get(&name)
                .into_iter()
                .flat_map(|it| it.copies.values().flatten());
            if self.described_at.contains_key(&name)
                && copies
                    .any(|it| matches!(it.state, ReplicaState::Queued | ReplicaState::Fetching))
            {
                continue;
            }
            steps.extend(tidy::warm_labels(node, world));
            steps.extend(
                world
                    .fleet
                    .seats
                    .get(&name)
                    .and_then(|seat| health::node_status(seat, world)),
            );
            self.described_at
                .extend((steps.len() > before).then(|| (name, Instant::now())));
            if steps.len() >= NODE_WRITES_PER_PASS {
                break;
            }
        }
        self.writer.write(&steps).await;
    }

    async fn collect(&mut self, garbage: Vec<Step>) {
        let before = self.writer.deleted;
        self.writer.write(&garbage).await;
        let deleted = self.writer.deleted - before;
        if deleted > 0
            || self
                .collected_at
                .is_none_or(|at| at.elapsed() >= COLLECT_EVERY)
        {
            tracing::info!(deleted, "the garbage collector has run");
            self.metrics.collections.inc();
            self.collected_at = Some(Instant::now());
        }
    }

    /// Nodes come first, or a new model would be ready for lack of them.
    fn tell_of_nodes(&self, cluster: &Snapshot, fleet: &Fleet) {
        if let Some(keyring) = &*self.keyring.borrow() {
            self.engine.set_passport_version(&keyring.passport_version);
        }
        for (name, seat) in &fleet.seats {
            let (Ok(node), Ok(group)) = (name.parse(), seat.group.name_any().parse()) else {
                continue;
            };
            let zone = label(seat.node, "topology.kubernetes.io/zone")
                .unwrap_or_default()
                .into();
            let membership = Membership {
                group,
                zone,
                uid: seat.node.uid().unwrap_or_default(),
                is_live: seat.is_live,
            };
            let record = named(&cluster.cache_nodes, name);
            let record = record.filter(|it| {
                it.spec.node_uid == membership.uid && it.spec.group == membership.group.as_str()
            });
            self.engine.put_node(node, membership, || {
                record
                    .and_then(|it| it.status.as_ref())
                    .map(|it| it.remembered())
                    .unwrap_or_default()
            });
        }
        self.engine
            .retain_nodes(|name, _| fleet.seats.contains_key(name.as_str()));
        // It may come back with another disk.
        self.engine.forget_copies_after(RECONNECT_TIME);
    }

    fn tell_of_models(&self, world: &World) -> Needs {
        let World {
            cluster,
            fleet,
            usage,
            ..
        } = *world;
        let init_namespace = self.settings.init_namespace.as_str();
        // Before any model goes, so that no daemon hears of that without hearing who still has it mounted.
        self.engine.set_in_use(usage.by_node.clone());
        let surroundings = Surroundings {
            cluster,
            vacancies: vacancies(cluster, fleet),
            init_namespace,
        };
        let mut claims = Claims::new(cluster, usage, &self.pod_checks.checked);
        let mut present = HashSet::new();
        let mut needs = Needs::default();
        for object in cluster
            .all_models()
            .filter(|object| object.metadata.deletion_timestamp.is_none())
        {
            // The definitions admit only names that parse.
            let Ok(model) = object.model() else { continue };
            let key = model.key.clone();
            let mut placement = placement(object, &model, &surroundings);
            let plan = claims.plan(&key, &placement);
            let refusal = |purpose| self.refusals.get(&(key.clone(), purpose));
            placement.pods = usage.by_model.get(&key).cloned().unwrap_or_default();
            placement.claims = plan.bound;
            placement.claim_error = plan.error.or(refusal(Purpose::Claims).cloned());
            needs.steps.extend(
                (!plan.steps.is_empty()).then(|| ((key.clone(), Purpose::Claims), plan.steps)),
            );
            needs.unchecked.extend(plan.unchecked);
            present.insert(key.clone());
            if let Some(unreadable) = object.unreadable() {
                needs
                    .statuses
                    .extend(frozen::status_step(object, &model, &unreadable, world));
                needs.runs.extend(frozen::runs(object, cluster));
                self.engine.freeze_model(model, placement, &unreadable);
                continue;
            }
            if model.spec.writer.is_some() {
                let shown = self.engine.entry(&key).ok().map(|entry| entry.shown());
                let shown =
                    shown.filter(|it| it.model.uid == model.uid && !it.assignment.is_frozen);
                let run = shown.map_or_else(
                    || object.stored_status().rollout.run,
                    |it| it.status.rollout.run.clone(),
                );
                let case = Case {
                    model: &model,
                    run: run.as_ref(),
                    secret: self.secrets.of(&model),
                };
                placement.writer = Some(case.facts(refusal(Purpose::Run), world));
                needs
                    .runs
                    .extend(case.active_run().map(|run| run.id.to_string()));
                needs.steps.extend(
                    case.steps(world)
                        .map(|steps| ((key.clone(), Purpose::Run), steps)),
                );
            }
            self.engine
                .put_model(model, placement, || object.stored_status());
        }
        let gone = self
            .engine
            .models()
            .into_iter()
            .filter(|shown| !present.contains(&shown.model.key));
        gone.for_each(|shown| self.engine.remove_model(&shown.model.key));
        Needs {
            leftovers: claims.leftovers(),
            ..needs
        }
    }
}
