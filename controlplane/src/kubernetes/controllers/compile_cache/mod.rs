//! Derives the key of each pod that has a compile cache, and tells the engine of each CompileCache.
//! `kubernetes/compile_cache/` has the whole course.

mod plan;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use kube::{Client, Resource, ResourceExt, runtime::events::EventType};
use modelcache_manifest::{ModelKey, Name, compile_cache::Restored};

use self::plan::{CachePlanner, UPLOAD_TIME};
use super::{Work, gc, keys, keys::Key};
use crate::{
    engine::Engine,
    kubernetes::{
        action::Action,
        cluster::{object::is_deleted, terms::Term, view::ClusterView},
        compile_cache::{
            key::{self, Hardware},
            pod::{CompilePod, MAX_FAILURES},
            recorder::Recorder,
            table::{KeyedPod, Stored, Table},
        },
        events,
        names::WARM,
    },
    metrics::Metrics,
    policy::drop_reason::DropReason,
};

/// How soon a pod is planned again whose key depends on a model that is not resolved yet.
const KEY_RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// An older start gets no event from a new leader. Its first event may have expired.
const EVENT_TIME: Duration = Duration::from_secs(1800);

pub struct CompileCacheController {
    recorder: Recorder,
    engine: Arc<Engine>,
    table: Arc<Table>,
    metrics: Arc<Metrics>,
    nodes: HashMap<String, NodeFacts>,
    /// For each CompileCache's UID, the pods that have failed and ended since one last did well.
    failed_pods: HashMap<String, BTreeSet<String>>,
}

/// What keys and placements depend on.
#[derive(Default)]
struct NodeFacts {
    group: String,
    hardware: Option<Hardware>,
    /// Those of its models' revisions that are in some CompileCache's key.
    revisions: BTreeSet<String>,
}

impl NodeFacts {
    fn of(name: &str, view: &ClusterView) -> Option<Self> {
        let member = view.members.get(name)?;
        let labels = member.node.labels().keys();
        let revisions = labels.filter_map(|label| label.strip_prefix(WARM));
        Some(Self {
            group: member.group.name_any(),
            hardware: Hardware::of(member, view),
            revisions: revisions
                .filter(|revision| !keys::compile_caches_with(revision, view.cluster).is_empty())
                .map(String::from)
                .collect(),
        })
    }
}

impl CompileCacheController {
    pub fn new(
        client: Client,
        engine: Arc<Engine>,
        table: Arc<Table>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            recorder: Recorder::new(client),
            engine,
            table,
            metrics,
            nodes: HashMap::new(),
            failed_pods: HashMap::new(),
        }
    }

    /// Returns the keys that a change of the node or of its daemon concerns.
    pub fn note_node(&mut self, name: &str, view: &ClusterView) -> Vec<Key> {
        let cluster = view.cluster;
        if cluster.compile_pods.is_empty() && cluster.compile_caches.is_empty() {
            self.nodes.clear();
            return Vec::new();
        }
        let before = self.nodes.remove(name).unwrap_or_default();
        let facts = NodeFacts::of(name, view);
        let unknown = NodeFacts::default();
        let now = facts.as_ref().unwrap_or(&unknown);

        let mut concerned = Vec::new();
        let revisions: Vec<_> = if now.group == before.group && now.hardware == before.hardware {
            now.revisions
                .symmetric_difference(&before.revisions)
                .collect()
        } else {
            let pods = cluster.compile_pods.with(Term::Node(name.into()));
            concerned.extend(pods.map(keys::of_compile_pod));
            now.revisions.union(&before.revisions).collect()
        };
        for revision in revisions {
            concerned.extend(keys::compile_caches_with(revision, cluster));
        }
        self.nodes.extend(facts.map(|facts| (name.into(), facts)));
        concerned
    }

    pub fn plan_pod(&mut self, namespace: &str, name: &str, view: &ClusterView) -> Work {
        let find_revision = |model: &ModelKey, group: &Name, mounted_as: &str| {
            let snapshot = self.engine.models.snapshot(model)?;
            let revision = snapshot.status.rollout.mounted_in(group, mounted_as)?;
            Some(revision.pin.revision())
        };
        let pod = view.cluster.compile_pods.get_shared(namespace, name);
        let keyed = pod.map(|pod| {
            let located = key::locate(pod, view, &find_revision);
            Arc::new(KeyedPod::new(pod.clone(), located))
        });
        let previous = self.table.pods.set(namespace, name, keyed.clone());

        let mut work = Work::default();
        for name in keyed.iter().chain(&previous).flat_map(|it| it.cache_name()) {
            let key = ModelKey::of_compile_cache(namespace, name);
            work.next_keys.extend(key.map(Key::Model));
        }
        let previous_pod = previous.as_ref().map(|previous| &*previous.pod);
        let Some(keyed) = &keyed else {
            if let Some(pod) = previous_pod.filter(|pod| pod.does_badly() && !pod.is_going()) {
                self.count_failure(pod, view);
            }
            return work;
        };

        let pod = &keyed.pod;
        self.table
            .changed_pods
            .publish(&pod.uid().unwrap_or_default());
        let previous_pod = previous_pod.filter(|previous| previous.uid() == pod.uid());
        if previous_pod.is_none_or(|previous| previous.restore != pod.restore) {
            self.announce_start(pod, view);
        }
        self.count_outcome(pod, previous_pod, view);
        if !pod.is_going()
            && keyed
                .located
                .as_ref()
                .is_err_and(|it| it.reason.is_transient())
        {
            work.requeue_within(KEY_RETRY_INTERVAL);
        }
        work
    }

    /// Counts a pod that has just ended badly. One that has just begun to do well resets the count.
    fn count_outcome(&mut self, pod: &CompilePod, before: Option<&CompilePod>, view: &ClusterView) {
        let was_going = before.is_some_and(CompilePod::is_going);
        let did_well = before.is_some_and(CompilePod::does_well);
        if was_going || did_well {
            return;
        }
        if pod.is_going() && pod.does_badly() {
            self.count_failure(pod, view);
        } else if pod.does_well()
            && let Some(uid) = self.archive_on_probation(pod, view)
        {
            self.failed_pods.remove(&uid);
        }
    }

    fn count_failure(&mut self, pod: &CompilePod, view: &ClusterView) {
        if let Some(uid) = self.archive_on_probation(pod, view) {
            let failed = self.failed_pods.entry(uid).or_default();
            if failed.len() < MAX_FAILURES {
                failed.extend(pod.uid());
            }
        }
    }

    /// The UID of the CompileCache that the pod has lately hit, if that still exists.
    fn archive_on_probation(&self, pod: &CompilePod, view: &ClusterView) -> Option<String> {
        let caches = &view.cluster.compile_caches;
        let cache = caches.get_shared(&pod.namespace()?, &pod.report()?.name)?;
        let stored = Stored::of(cache.clone(), &self.engine.models);
        let counts = pod.is_on_probation(view.now) && stored.was_sent_to(pod);
        stored.cache.uid().filter(|_| counts)
    }

    /// Gives the pod an event, and counts it, unless an earlier leader has.
    fn announce_start(&self, pod: &CompilePod, view: &ClusterView) {
        let restore = pod.restore.as_ref();
        let Some(restore) = restore.filter(|restore| restore.age(view.now) < EVENT_TIME) else {
            return;
        };
        let (type_, reason, result) = match restore.report.result {
            Restored::Hit => (EventType::Normal, "CompileCacheHit", "hit"),
            Restored::Miss => (EventType::Normal, "CompileCacheMiss", "miss"),
            Restored::Failed => (EventType::Warning, "CompileCacheFailed", "failed"),
        };
        let event = events::event(type_, reason, &restore.report.message);
        let metrics = self.metrics.clone();
        let count = move || metrics.compile_caches.count_start(result);
        self.recorder.record(pod.object_ref(&()), event, count);
    }

    /// Adds, updates or removes the engine's model for a CompileCache.
    pub fn plan_cache(&mut self, key: &ModelKey, view: &ClusterView) -> Work {
        let mut work = Work {
            garbage: gc::plan::unused_manifests(key, view),
            ..Work::default()
        };
        let namespace = key.namespace.as_str();
        let name = key.compile_cache_name().unwrap_or_default();
        let cache = view.cluster.compile_caches.get_shared(namespace, name);
        let cache = cache.filter(|cache| !is_deleted(cache.as_ref())).cloned();
        let previous = self.table.caches.set(namespace, name, cache.clone());
        let uid = cache.as_ref().and_then(|cache| cache.uid());
        if let Some(previous) = previous.and_then(|previous| previous.uid())
            && uid.as_ref() != Some(&previous)
        {
            self.failed_pods.remove(&previous);
        }
        let (Some(cache), Some(uid)) = (cache, uid) else {
            self.engine.models.remove(key);
            return work;
        };

        let stored = Stored::of(cache.clone(), &self.engine.models);
        let planner = CachePlanner {
            stored: &stored,
            pods: &self.table.pods.all_in(namespace),
            failed_pods: self.failed_pods.get(&uid).map_or(0, BTreeSet::len),
            view,
        };
        let model = planner.model(key);
        // Until the engine has the model, it is not known whether there is an archive.
        let snapshot = self.engine.models.snapshot(key);
        let is_known = snapshot.is_some_and(|snapshot| snapshot.is_running(&model));
        let placement = planner.placement(&model);
        self.engine
            .put_model(model, placement, || cache.stored_status());

        match planner.drop_reason().filter(|_| is_known) {
            Some(reason) => self.drop_cache(&stored, reason, &mut work),
            None => work.actions.extend(planner.note_use()),
        }
        if stored.archive.is_none() {
            work.requeue_within(UPLOAD_TIME / 10);
        }
        work
    }

    fn drop_cache(&self, stored: &Stored, reason: DropReason, work: &mut Work) {
        let cache = stored.cache.as_ref();
        work.actions.extend(Action::delete(cache));

        let type_ = match reason {
            DropReason::Unused => EventType::Normal,
            _ => EventType::Warning,
        };
        let event = events::event(type_, "CompileCacheDropped", reason.explain());
        let metrics = self.metrics.clone();
        let count = move || metrics.compile_caches.count_drop(reason);
        self.recorder.record(cache.object_ref(&()), event, count);
    }
}
