//! The leader's loop: take a snapshot, tell the engine, decide, write.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use modelcache_manifest::{ModelKey, Problem};
use tokio::sync::watch;

use super::{
    Settings,
    decide::{
        Step, World,
        claims::Claims,
        health::{self, RECONNECT_TIME},
        membership::{self, Fleet},
        placement::{Surroundings, placement, vacancies},
        tidy,
        usage::usage,
        workloads,
    },
    keyring::Keyring,
    watches::{Snapshot, Watches, label, named},
    writer::Writer,
};
use crate::engine::{Engine, Membership};

/// Gathers a burst of changes into one pass.
const BREATH: Duration = Duration::from_millis(200);
/// Some decisions depend on how long something has lasted.
const TICK: Duration = Duration::from_secs(2);

pub struct Reconciler {
    pub settings: Settings,
    pub watches: Watches,
    pub engine: Arc<Engine>,
    pub keyring: watch::Receiver<Option<Arc<Keyring>>>,
    pub writer: Writer,
    /// Why the API server has turned down a model's claim or volume.
    pub refusals: HashMap<ModelKey, Problem>,
}

/// What the models' claims need. Steps for those of no model have no key.
type ClaimSteps = Vec<(Option<ModelKey>, Vec<Step>)>;

impl Reconciler {
    /// Gives the engine the whole cluster. No daemon may hear from it before.
    pub async fn sync(&self) {
        self.watches.synced().await;
        let cluster = self.watches.snapshot();
        let fleet = membership::fleet(&cluster);
        self.tell_of_nodes(&cluster, &fleet);
        self.tell_of_models(&cluster, &fleet);
    }

    pub async fn run(mut self) -> std::convert::Infallible {
        let mut reports = self.engine.nodes_changed.subscribe();
        loop {
            self.pass().await;
            tokio::time::sleep(BREATH).await;
            tokio::select! {
                () = self.watches.changed() => {}
                _ = reports.changed() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    async fn pass(&mut self) {
        let cluster = self.watches.snapshot();
        let fleet = membership::fleet(&cluster);
        self.tell_of_nodes(&cluster, &fleet);
        let claim_steps = self.tell_of_models(&cluster, &fleet);
        let daemons: BTreeMap<_, _> =
            self.engine.nodes().into_iter().map(|(name, node)| (name.to_string(), node)).collect();
        let world = World {
            settings: &self.settings,
            cluster: &cluster,
            fleet: &fleet,
            daemons: &daemons,
            now: Timestamp::now(),
        };

        if let Some(keyring) = { self.keyring.borrow().clone() } {
            self.writer.write(&tidy::bundles(&world, &keyring.bundle)).await;
            self.writer.write(tidy::webhook(&world, &keyring.bundle, &keyring.webhook_path()).as_slice()).await;
        }
        for group in &cluster.groups {
            let plan = workloads::plan(group, &world);
            let refusal = self.writer.write(&plan.steps).await;
            self.writer.write(health::group_status(group, &plan, refusal.as_ref(), &world).as_slice()).await;
        }
        self.refusals.clear();
        for (key, steps) in claim_steps {
            self.refusals.extend(key.zip(self.writer.write(&steps).await));
        }
        let mut steps = tidy::warm_labels(&world);
        steps.extend(tidy::node_records(&world));
        steps.extend(fleet.seats.values().filter_map(|seat| health::node_status(seat, &world)));
        steps.extend(tidy::manifests(&world));
        self.writer.write(&steps).await;
    }

    /// Nodes come first, or a new model would be ready for lack of them.
    fn tell_of_nodes(&self, cluster: &Snapshot, fleet: &Fleet) {
        if let Some(keyring) = &*self.keyring.borrow() {
            self.engine.set_passport_version(&keyring.passport_version);
        }
        for (name, seat) in &fleet.seats {
            let (Ok(node), Ok(group)) = (name.parse(), seat.group.name_any().parse()) else { continue };
            let zone = label(seat.node, "topology.kubernetes.io/zone").unwrap_or_default().into();
            let membership =
                Membership { group, zone, uid: seat.node.uid().unwrap_or_default(), is_live: seat.is_live };
            let record = named(&cluster.cache_nodes, name);
            let record =
                record.filter(|it| it.spec.node_uid == membership.uid && it.spec.group == membership.group.as_str());
            self.engine.put_node(node, membership, || {
                record.and_then(|it| it.status.as_ref()).map(|it| it.remembered()).unwrap_or_default()
            });
        }
        self.engine.retain_nodes(|name, _| fleet.seats.contains_key(name.as_str()));
        // It may come back with another disk.
        self.engine.forget_copies_after(RECONNECT_TIME);
    }

    fn tell_of_models(&self, cluster: &Snapshot, fleet: &Fleet) -> ClaimSteps {
        let (usage, init_namespace) = (usage(cluster), self.settings.init_namespace.as_str());
        // Before any model goes, so that no daemon hears of that without hearing who still has it mounted.
        self.engine.set_in_use(usage.by_node.clone());
        let surroundings = Surroundings { cluster, vacancies: vacancies(cluster, fleet), init_namespace };
        let (mut claims, mut present, mut steps) = (Claims::new(cluster, &usage), HashSet::new(), ClaimSteps::new());
        for object in cluster.all_models().filter(|object| object.metadata.deletion_timestamp.is_none()) {
            // The definitions admit only names that parse.
            let Ok(model) = object.model() else { continue };
            let (key, mut placement) = (model.key.clone(), placement(object, &model, &surroundings));
            let plan = claims.plan(&key, &placement);
            placement.pods = usage.by_model.get(&key).cloned().unwrap_or_default();
            (placement.claims, placement.claim_problem) =
                (plan.bound, plan.problem.or(self.refusals.get(&key).cloned()));
            self.engine.put_model(model, placement, || object.stored_status());
            steps.extend((!plan.steps.is_empty()).then(|| (Some(key.clone()), plan.steps)));
            present.insert(key);
        }
        let gone = self.engine.models().into_iter().filter(|shown| !present.contains(&shown.model.key));
        gone.for_each(|shown| self.engine.remove_model(&shown.model.key));
        steps.push((None, claims.leftovers()));
        steps
    }
}
