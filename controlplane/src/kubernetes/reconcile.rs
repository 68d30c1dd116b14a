//! The leader's loop: take a snapshot, tell the engine, decide, write.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::watch;

use super::{
    Settings,
    decide::{
        World,
        health::{self, RECONNECT_TIME},
        is_deleted,
        membership::{self, Fleet},
        placement::{placement, vacancies},
        tidy, workloads,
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
}

impl Reconciler {
    /// Gives the engine the whole cluster. No daemon may hear from it before.
    pub async fn sync(&self) {
        self.watches.synced().await;
        let cluster = self.watches.snapshot();
        self.tell_engine(&cluster, &membership::fleet(&cluster));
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
        self.tell_engine(&cluster, &fleet);
        let daemons: BTreeMap<_, _> =
            self.engine.nodes().into_iter().map(|(name, node)| (name.to_string(), node)).collect();
        let world = World {
            settings: &self.settings,
            cluster: &cluster,
            fleet: &fleet,
            daemons: &daemons,
            now: Timestamp::now(),
        };

        let bundles = self.keyring.borrow().as_ref().map(|keyring| tidy::bundles(&world, &keyring.bundle));
        self.writer.write(&bundles.unwrap_or_default()).await;
        for group in &cluster.groups {
            let plan = workloads::plan(group, &world);
            let refusal = self.writer.write(&plan.steps).await;
            self.writer.write(health::group_status(group, &plan, refusal.as_ref(), &world).as_slice()).await;
        }
        let mut steps = tidy::node_records(&world);
        steps.extend(fleet.seats.values().filter_map(|seat| health::node_status(seat, &world)));
        steps.extend(tidy::manifests(&world));
        self.writer.write(&steps).await;
    }

    /// Nodes come first, or a new model would be ready for lack of them.
    fn tell_engine(&self, cluster: &Snapshot, fleet: &Fleet) {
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

        let (mut present, vacancies) = (HashSet::new(), vacancies(cluster, fleet));
        for object in cluster.models.iter().filter(|object| !is_deleted(&***object)) {
            // The definition admits only names that parse.
            let Ok(model) = object.model() else { continue };
            present.insert(model.key.clone());
            let placement = placement(&model, cluster, &vacancies);
            self.engine.put_model(model, placement, || object.stored_status());
        }
        let gone = self.engine.models().into_iter().filter(|shown| !present.contains(&shown.model.key));
        gone.for_each(|shown| self.engine.remove_model(&shown.model.key));
    }
}
