//! The leader's loop. It turns each change into the keys that it concerns, plans one key at a time,
//! and sends the writes of several keys at once.
//!
//! A plan runs between two events, so it sees one state of the cluster. It looks only at its own
//! key's objects, so its cost follows the change and not the fleet.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::Client;
use modelcache_manifest::{ModelKey, NodeName};
use tokio::{sync::watch, task::JoinSet};

use super::{
    apply::Applier,
    certs::Certificates,
    cluster::{
        view::ClusterView,
        watches::{Changed, Watches},
    },
    compile_cache::table::Table,
    controllers::{
        Controllers,
        claims::pod_waits,
        former,
        keys::{self, Key},
        node,
    },
    queue::Queue,
    settings::Settings,
};
use crate::{
    engine::{Engine, feed::Subscription},
    metrics::Metrics,
};

/// The least time between two rounds of one key, so that the next one covers a burst of changes.
const MIN_PAUSE: Duration = Duration::from_millis(200);
/// A key pauses for at least this many times as long as its plan took, so that no key takes more
/// than about a tenth of the loop.
const PAUSE_PER_PLANNING_TIME: u32 = 10;
/// Every key is planned again within this time, in case a change has been overlooked.
const RESYNC_INTERVAL: Duration = Duration::from_secs(600);
/// With many keys, the interval is this long for each of them instead.
const RESYNC_INTERVAL_PER_KEY: Duration = Duration::from_millis(500);
/// The nodes have a queue of their own, so that thousands of them never hold up a model.
const NODES_AT_ONCE: usize = 4;
const OTHERS_AT_ONCE: usize = 8;

pub struct Reconciler {
    settings: Settings,
    watches: Watches,
    engine: Arc<Engine>,
    certs: watch::Receiver<Option<Arc<Certificates>>>,
    controllers: Controllers,
    applier: Arc<Applier>,
    metrics: Arc<Metrics>,
    queues: Queues,
    /// Each round returns its key, and when that should be planned again.
    rounds: JoinSet<(Key, Option<Duration>)>,
    /// Each returns the key that has waited.
    waits: JoinSet<Key>,
    changed_daemons: Arc<Subscription<NodeName>>,
    changed_models: Arc<Subscription<ModelKey>>,
}

struct Queues {
    nodes: Queue<Key>,
    others: Queue<Key>,
}

impl Queues {
    fn of(&mut self, key: &Key) -> &mut Queue<Key> {
        match key {
            Key::Node(_) => &mut self.nodes,
            _ => &mut self.others,
        }
    }

    fn add(&mut self, key: Key, delay: Duration) {
        self.of(&key).add(key, delay);
    }

    fn add_all(&mut self, keys: impl IntoIterator<Item = Key>) {
        for key in keys {
            self.add(key, Duration::ZERO);
        }
    }
}

fn view_of<'a>(
    settings: &'a Settings,
    watches: &'a Watches,
    engine: &'a Engine,
) -> ClusterView<'a> {
    ClusterView {
        settings,
        cluster: &watches.state,
        members: &watches.members,
        daemons: engine.nodes.as_ref(),
        now: Timestamp::now(),
    }
}

impl Reconciler {
    pub fn new(
        client: &Client,
        settings: Settings,
        watches: Watches,
        engine: Arc<Engine>,
        certs: watch::Receiver<Option<Arc<Certificates>>>,
        metrics: Arc<Metrics>,
        compile_caches: Arc<Table>,
    ) -> Self {
        let applier = Arc::new(Applier::new(client.clone(), metrics.clone()));
        Self {
            controllers: Controllers::new(
                client,
                &settings,
                &engine,
                &applier,
                &metrics,
                compile_caches,
            ),
            queues: Queues {
                nodes: Queue::new(NODES_AT_ONCE),
                others: Queue::new(OTHERS_AT_ONCE),
            },
            rounds: JoinSet::new(),
            waits: JoinSet::new(),
            changed_daemons: engine.nodes.changed.subscribe(|_| true),
            changed_models: engine.models.changed.subscribe(|_| true),
            settings,
            watches,
            engine,
            certs,
            applier,
            metrics,
        }
    }

    /// Tells the engine of every node and model. No daemon may connect before this has returned,
    /// since it would take a missing model for a deleted one.
    pub async fn load_cluster(&mut self) {
        self.watches.list_models_again().await;
        self.take_certificates();
        self.engine.track_mounts();

        let view = view_of(&self.settings, &self.watches, &self.engine);
        // The nodes come first. Without them, a model would count as ready on all of none.
        for name in view
            .cluster
            .nodes
            .iter()
            .filter_map(|node| node.metadata.name.as_ref())
        {
            node::update_engine(&self.engine, name, &view);
        }
        for model in view.cluster.model_keys() {
            self.controllers.plan(&Key::Model(model), &view);
        }
        // The pods come before the compile caches, which would otherwise count as unused.
        let pods = view.cluster.compile_pods.iter().map(keys::of_compile_pod);
        for key in pods.chain(keys::of_all_compile_caches(view.cluster)) {
            self.controllers.plan(&key, &view);
        }
        self.queues.add_all(keys::all(view.cluster));
    }

    pub async fn run(mut self) -> Infallible {
        let mut resync = std::pin::pin!(tokio::time::sleep(RESYNC_INTERVAL));
        loop {
            tokio::select! {
                changes = self.watches.next() => self.take_changes(changes),
                nodes = self.changed_daemons.next() => self.take_daemons(nodes),
                models = self.changed_models.next() => self.take_models(models),
                Ok(()) = self.certs.changed() => self.take_certificates(),
                key = self.queues.nodes.next() => self.start_round(key),
                key = self.queues.others.next() => self.start_round(key),
                Some(Ok((key, requeue_after))) = self.rounds.join_next() => {
                    self.end_round(key, requeue_after);
                }
                Some(Ok(key)) = self.waits.join_next() => self.queues.add(key, Duration::ZERO),
                () = &mut resync => resync.set(tokio::time::sleep(self.schedule_resync())),
            }
            // The renewal of the Lease shares this task, and must not wait for a long queue.
            tokio::task::consume_budget().await;
        }
    }

    /// The engine learns of nodes and their mounts at once, so before any model is planned. The
    /// exception is a group's last live node. Its models must first learn why it goes, or their
    /// next revision would count as ready on all of none.
    fn take_changes(&mut self, changes: Vec<Changed>) {
        let view = view_of(&self.settings, &self.watches, &self.engine);
        for key in keys::models_of_emptied_groups(&changes, &view) {
            self.controllers.plan(&key, &view);
            self.queues.add(key, Duration::ZERO);
        }
        for changed in changes {
            for name in keys::nodes_for_engine(&changed, view.cluster) {
                node::update_engine(&self.engine, &name, &view);
            }
            if let Changed::ModelPod(pod) = &changed
                && let Some(seconds) = pod_waits::of_started_pod(pod, &self.engine.models, &view)
            {
                self.metrics.pod_waits.observe(seconds);
            }
            if let Changed::Job(job) = &changed {
                former::note_job(job, &self.engine, &view);
            }
            if matches!(changed, Changed::StorageClass) {
                self.controllers.forget_unlisted_groups(view.cluster);
            }
            self.queues.add_all(keys::concerned_by(&changed, &view));
        }
    }

    fn take_daemons(&mut self, nodes: impl IntoIterator<Item = NodeName>) {
        let view = view_of(&self.settings, &self.watches, &self.engine);
        for name in nodes {
            self.queues
                .add_all(self.controllers.note_daemon(name.as_str(), &view));
        }
    }

    /// Of all that the engine decides, only a writer's run and a compile cache's fate concern
    /// objects in the cluster.
    fn take_models(&mut self, models: impl IntoIterator<Item = ModelKey>) {
        let concerns_objects = |key: &ModelKey| {
            let snapshot = self.engine.models.snapshot(key);
            key.is_compile_cache()
                || snapshot.is_some_and(|snapshot| snapshot.model.spec.writer.is_some())
        };
        self.queues
            .add_all(models.into_iter().filter(concerns_objects).map(Key::Model));
    }

    fn take_certificates(&mut self) {
        let Some(certs) = self.certs.borrow_and_update().clone() else {
            return;
        };
        self.engine
            .set_credentials_version(&certs.credentials_version);
        self.controllers.ca_bundle = Some(certs.bundle.clone());
        self.queues
            .add_all(keys::holding_the_ca(&self.watches.state));
    }

    /// Spreads all keys over the time until the next resync, and returns that time.
    fn schedule_resync(&mut self) -> Duration {
        let keys = keys::all(&self.watches.state);
        let interval = RESYNC_INTERVAL.max(RESYNC_INTERVAL_PER_KEY * keys.len() as u32);
        for key in keys {
            self.queues.add(key, interval.mul_f64(fastrand::f64()));
        }
        interval
    }

    fn start_round(&mut self, key: Key) {
        let view = view_of(&self.settings, &self.watches, &self.engine);
        let started = Instant::now();
        let mut work = self.controllers.plan(&key, &view);
        let pause = MIN_PAUSE.max(started.elapsed() * PAUSE_PER_PLANNING_TIME);
        self.queues.of(&key).pause(key.clone(), pause);
        self.queues.add_all(std::mem::take(&mut work.next_keys));
        if let Some(wait) = work.wait.take() {
            let key = key.clone();
            self.waits.spawn(async move {
                wait.await;
                key
            });
        }

        if work.is_empty() {
            self.end_round(key, work.requeue_after);
        } else {
            let applier = self.applier.clone();
            self.rounds
                .spawn(async move { (key, work.run(&applier).await) });
        }
    }

    fn end_round(&mut self, key: Key, requeue_after: Option<Duration>) {
        self.queues.of(&key).finish(&key);
        if let Some(delay) = requeue_after {
            self.queues.add(key, delay);
        }
    }
}
