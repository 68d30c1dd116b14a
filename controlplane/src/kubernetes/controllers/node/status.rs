//! Decides a CacheNode's status.

use kube::ResourceExt;
use modelcache_manifest::{Capacity, ReplicaState, human};

use super::health::{self, Health, cache_node_of, on_root_disk};
use crate::{
    kubernetes::{
        action::{Action, Change},
        api::status_patch,
        cluster::{membership::GroupMember, view::ClusterView},
        crds::{
            common::{read_conditions, write_conditions},
            node::{CacheNode, CacheNodeStatus, Display, NodeModel},
        },
        events,
    },
    policy::condition::{Cause, Conditions, origin_fallback},
};

/// The sizes that a status shows. They are `None` until the daemon has reported.
#[derive(Default)]
struct Space {
    total: Option<i64>,
    free: Option<i64>,
    cached: Option<i64>,
}

/// Returns `None` if the status needs no write.
pub fn plan(member: &GroupMember, view: &ClusterView) -> Option<Action> {
    let cache_node = cache_node_of(member, view)?;
    let daemon = view.daemons.on(&member.node.name_any())?;
    let previous = cache_node.status();
    let replicas = daemon.replicas.all();
    let (is_connected, connection) = match health::of_daemon(member, view) {
        Health::Connected => (true, Cause::new("Connected", "the daemon is connected")),
        Health::Starting(cause) | Health::Failing(cause) => (false, cause),
    };
    // A compile cache that fails on a node costs a pod only time, and that pod gets an event.
    let of_models = replicas.iter().filter(|it| !it.key.is_compile_cache());
    let error = of_models
        .clone()
        .find_map(|replica| Some(replica.state.error()?.clone().about(&replica.key)));
    let summary = match &error {
        Some(error) if is_connected => error.reason.to_string(),
        _ => connection.reason.clone(),
    };
    let is_falling_back = of_models.clone().any(|replica| replica.is_fallback);
    let previous_conditions = read_conditions(&previous.conditions);
    let conditions = Conditions::new(&previous_conditions, view.now.into())
        .add("Ready", is_connected, connection)
        .add_abnormal("Degraded", error.as_ref().map(Cause::from))
        .add_abnormal(
            "OriginFallback",
            is_falling_back.then(|| origin_fallback("this node")),
        )
        .add_abnormal(
            "OnRootDisk",
            daemon
                .capacity
                .is_on_root_disk
                .then(|| on_root_disk("this node", &member.group)),
        )
        .finish();

    let models: Vec<_> = replicas.iter().map(NodeModel::from).collect();
    let ready_count = of_models
        .clone()
        .filter(|replica| replica.state == ReplicaState::Ready)
        .count();
    let space = space_to_show(daemon.capacity, &models, &previous);
    let status = CacheNodeStatus {
        observed_generation: cache_node.metadata.generation,
        total_bytes: space.total,
        free_bytes: space.free,
        cached_bytes: space.cached,
        conditions: write_conditions(&conditions, cache_node.metadata.generation?),
        display: Some(Display {
            models: Some(format!("{ready_count}/{}", of_models.count())),
            free: space.free.map(|free| human(free as u64)),
            summary: Some(summary),
        }),
        models,
    };
    if status == previous {
        return None;
    }
    let patch = status_patch::<CacheNode>(&cache_node.uid()?, &status);
    let events = events::for_changes(&previous_conditions, &conditions);
    Some(Action::on(cache_node, Change::Status { patch, events }))
}

/// Keeps the previous figures while they are about right. Free space changes all the time on a
/// shared disk, and that alone must not cause writes.
fn space_to_show(capacity: Capacity, models: &[NodeModel], previous: &CacheNodeStatus) -> Space {
    if capacity.total_bytes == 0 {
        return Space::default();
    }
    let total = capacity.total_bytes as i64;
    let free = capacity.free_bytes as i64;
    let cached = capacity.cached_bytes as i64;

    let is_free_close = previous
        .free_bytes
        .is_some_and(|old| (old - free).abs() <= total / 20);
    let is_busy = models.iter().any(|model| model.state != "Ready");
    let is_about_right = models == previous.models
        && previous.total_bytes == Some(total)
        && is_free_close
        && (previous.cached_bytes == Some(cached) || is_busy);
    if is_about_right {
        Space {
            total: Some(total),
            free: previous.free_bytes,
            cached: previous.cached_bytes,
        }
    } else {
        Space {
            total: Some(total),
            free: Some(free),
            cached: Some(cached),
        }
    }
}
