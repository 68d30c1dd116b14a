//! The status of groups and of nodes.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use modelcache_manifest::{Error, ReplicaState, human};

use super::{
    Change, Step, World, is_deleted, is_running,
    jobs::{jobs_of, node_of_job, pods_of},
    membership::Seat,
    read_only,
    workloads::Plan,
};
use crate::{
    decide::status::{Why, condition, fallback, some_of},
    kubernetes::{
        api::status_patch,
        events::events,
        names,
        resources::{
            NodeCounts,
            group::{CacheNodeGroup, CacheNodeGroupStatus, ManagementState},
            node::{CacheNode, CacheNodeStatus, Display, NodeModel},
            read_conditions, write_conditions,
        },
        watches::named,
    },
};

/// A daemon that is silent for less than this is taken to be reconnecting, as after a change of leader.
pub const RECONNECT_TIME: Duration = Duration::from_secs(10);
/// A pod that takes longer than this to start is probably not just pulling its image.
const START_TIME: Duration = Duration::from_secs(90);

/// How a node's daemon is.
enum Health {
    Connected,
    Starting(Why),
    Failing(Why),
}

fn record<'a>(seat: &Seat, world: &World<'a>) -> Option<&'a CacheNode> {
    let is_its_own = |it: &&CacheNode| {
        Some(&it.spec.node_uid) == seat.node.metadata.uid.as_ref()
            && it.spec.group == seat.group.name_any()
    };
    named(&world.cluster.cache_nodes, &seat.node.name_any()).filter(is_its_own)
}

/// What the kubelet or the scheduler says is wrong.
fn pod_trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let of_container = status
        .container_statuses
        .iter()
        .flatten()
        .find_map(|container| {
            let state = container
                .state
                .as_ref()
                .filter(|state| state.running.is_none())?;
            let ended = state.terminated.as_ref().or(container
                .last_state
                .as_ref()
                .and_then(|it| it.terminated.as_ref()));
            let crash = ended
                .filter(|it| it.exit_code != 0 && it.reason.as_deref() != Some("Unknown"))
                .map(|it| {
                    let last_line = it.message.as_deref().and_then(|log| log.lines().last());
                    format!(
                        "exits with {}: {}",
                        it.exit_code,
                        last_line.or(it.reason.as_deref()).unwrap_or_default()
                    )
                });
            let waiting = state
                .waiting
                .as_ref()
                .filter(|it| it.reason.as_deref() != Some("ContainerCreating"));
            crash.or_else(|| match waiting?.reason.as_deref()? {
                // The kubelet goes back and forth between these.
                reason if reason.contains("Image") => Some(format!(
                    "cannot get the image {}; check its name and pull secrets",
                    container.image
                )),
                reason => Some(format!(
                    "waits with {reason}: {}",
                    waiting?.message.as_deref().unwrap_or_default()
                )),
            })
        });
    let refused = || {
        status
            .message
            .clone()
            .filter(|_| status.phase.as_deref() == Some("Failed"))
    };
    Some(format!(
        "the pod {}/{} {}",
        pod.namespace()?,
        pod.name_any(),
        of_container.or_else(refused)?
    ))
}

fn prepare_trouble(seat: &Seat, world: &World) -> Option<String> {
    let node = seat.node.name_any();
    let job = jobs_of(world, seat.group, "prepare").find(|job| node_of_job(job) == Some(&node))?;
    let has_succeeded = job
        .status
        .as_ref()
        .is_some_and(|status| status.succeeded > Some(0));
    let (pods, is_overdue): (Vec<_>, _) = (
        pods_of(world, job).collect(),
        world.age(job) > RECONNECT_TIME,
    );
    let no_pod = || {
        format!(
            "the Job {}/{} has no pod; its events say why",
            world.settings.init_namespace,
            job.name_any()
        )
    };
    pods.iter()
        .find_map(|pod| pod_trouble(pod))
        .or_else(|| (pods.is_empty() && is_overdue).then(no_pod))
        .filter(|_| !has_succeeded)
}

fn health(seat: &Seat, world: &World) -> Health {
    let silent_for = world
        .daemons
        .get(&seat.node.name_any())
        .map_or(Some(Duration::ZERO), |it| {
            it.silent_since.map(|at| at.elapsed())
        });
    let conditions = record(seat, world)
        .and_then(|it| it.status.as_ref())
        .into_iter()
        .flat_map(|it| &it.conditions);
    let was_connected = conditions
        .into_iter()
        .any(|it| it.r#type == "Ready" && it.status == "True");
    let is_up = seat
        .pod
        .is_some_and(|pod| is_running(pod) && !is_deleted(pod));
    let silent_for = match silent_for {
        _ if !seat.is_live => {
            return Health::Failing(Why::new(
                "NodeNotReady",
                "Kubernetes says that the node is not ready",
            ));
        }
        None => return Health::Connected,
        Some(time) if time < RECONNECT_TIME && was_connected && is_up => return Health::Connected,
        Some(time) => time,
    };
    if let Some(trouble) = prepare_trouble(seat, world) {
        return Health::Failing(Why::new("PrepareFailed", trouble));
    }
    if let Some(trouble) = seat
        .pod
        .filter(|pod| !is_deleted(*pod))
        .and_then(pod_trouble)
    {
        return Health::Failing(Why::new("DaemonFailing", trouble));
    }
    let namespace = &world.settings.namespace;
    let storage = &seat.group.spec.storage.local;
    let hint = match seat.pod {
        Some(pod) if is_up => format!(
            "the pod {namespace}/{} has not connected; its log says why",
            pod.name_any()
        ),
        Some(pod) if !storage.prepare => {
            format!(
                "the pod {namespace}/{} has not started; with prepare: false, {} must exist",
                pod.name_any(),
                storage.path
            )
        }
        Some(pod) => format!(
            "the pod {namespace}/{} has not started; its events say why",
            pod.name_any()
        ),
        None => {
            let name = names::of_group(&seat.group.name_any());
            format!(
                "no daemon pod is on the node; the events of the DaemonSet {namespace}/{name} or its pods say why"
            )
        }
    };
    match silent_for < START_TIME {
        true => Health::Starting(Why::new("DaemonStarting", hint)),
        false => Health::Failing(Why::new("DaemonMissing", hint)),
    }
}

fn abnormal(why: Option<Why>) -> (bool, Why) {
    (
        why.is_some(),
        why.unwrap_or_else(|| Why::new("AsExpected", "")),
    )
}

fn on_root_disk(nodes: &str) -> Why {
    let remedy = "if a disk of its own is meant, mount that and restart the daemon";
    Why::new(
        "SharedWithKubelet",
        format!("on {nodes}, the cache is on the kubelet's disk, usually the root disk; {remedy}"),
    )
}

pub fn node_status(seat: &Seat, world: &World) -> Option<Step> {
    let record = record(seat, world)?;
    let daemon = world.daemons.get(&seat.node.name_any())?;
    let before = record.status.clone().unwrap_or_default();
    let mut copies: Vec<_> = daemon.copies.values().flatten().collect();
    copies.sort_by_key(|copy| (&copy.key, copy.pin));
    let models: Vec<_> = copies.iter().map(|copy| NodeModel::from(*copy)).collect();

    let ready = match health(seat, world) {
        Health::Connected => (true, Why::new("Connected", "the daemon is connected")),
        Health::Starting(why) | Health::Failing(why) => (false, why),
    };
    let failure = copies
        .iter()
        .find_map(|copy| Some(Why::from(&copy.state.error()?.clone().about(&copy.key))));
    let summary = failure
        .as_ref()
        .filter(|_| ready.0)
        .unwrap_or(&ready.1)
        .0
        .clone();
    let earlier = read_conditions(&before.conditions);
    let fell_back = copies
        .iter()
        .any(|copy| copy.is_fallback)
        .then(|| fallback("this node"));
    let conditions = [
        ("Ready", ready),
        ("Degraded", abnormal(failure)),
        ("OriginFallback", abnormal(fell_back)),
        (
            "OnRootDisk",
            abnormal(
                daemon
                    .capacity
                    .is_on_root_disk
                    .then(|| on_root_disk("this node")),
            ),
        ),
    ];
    let conditions = conditions
        .map(|(kind, (holds, why))| condition(&earlier, world.now.into(), kind, holds, why));

    // Free space moves all the time on a shared disk, and that must not mean writes.
    let total = daemon.capacity.total_bytes as i64;
    let free = daemon.capacity.free_bytes as i64;
    let is_much_the_same = |old: &i64| {
        models == before.models
            && before.total_bytes == Some(total)
            && (old - free).abs() <= total / 20
    };
    let cached = daemon.capacity.cached_bytes as i64;
    let is_settled = before.free_bytes.as_ref().is_some_and(is_much_the_same)
        && (before.cached_bytes == Some(cached) || models.iter().any(|it| it.state != "Ready"));
    let (free, cached) = if is_settled {
        (before.free_bytes, before.cached_bytes)
    } else {
        (Some(free), Some(cached))
    };
    let [free, cached] = [free, cached].map(|bytes| bytes.filter(|_| total > 0));
    let whole = copies
        .iter()
        .filter(|copy| copy.state == ReplicaState::Ready)
        .count();
    let status = CacheNodeStatus {
        observed_generation: record.metadata.generation,
        total_bytes: (total > 0).then_some(total),
        free_bytes: free,
        cached_bytes: cached,
        conditions: write_conditions(&conditions, record.metadata.generation?),
        display: Some(Display {
            models: Some(format!("{whole}/{}", models.len())),
            free: free.map(|free| human(free as u64)),
            summary: Some(summary),
        }),
        models,
    };
    let patch =
        status_patch::<CacheNode>(&record.uid()?, Some(&status).filter(|it| **it != before)?);
    Some(Step::on(
        record,
        Change::Status {
            patch,
            events: events(&earlier, &conditions),
        },
    ))
}

fn overlap(group: &CacheNodeGroup, world: &World) -> Option<Why> {
    let name = group.name_any();
    let claimants = |seat: &Seat| {
        seat.rivals
            .iter()
            .chain([&seat.group])
            .map(|it| it.name_any())
            .collect::<BTreeSet<_>>()
    };
    let shared: Vec<_> = world
        .fleet
        .seats
        .values()
        .filter(|seat| !seat.rivals.is_empty() && claimants(seat).contains(&name))
        .collect();
    let others: BTreeSet<_> = shared
        .iter()
        .flat_map(|seat| claimants(seat))
        .filter(|other| *other != name)
        .collect();
    let nodes = some_of(shared.iter().map(|seat| {
        format!(
            "{} (served by {})",
            seat.node.name_any(),
            seat.group.name_any()
        )
    }));
    let message = format!(
        "it shares {nodes} with {}; a node runs one daemon, so relabel it or remove a group",
        some_of(others)
    );
    (!shared.is_empty()).then(|| Why::new("SharedNodes", message))
}

fn why_no_nodes(group: &CacheNodeGroup, world: &World) -> Why {
    let message = match world.fleet.of(group).count() {
        0 => {
            "no node is in it; that is fine if it scales from zero, and else check its selector and the nodes' labels"
        }
        _ => "none of its nodes is ready",
    };
    Why::new("NoNodes", message)
}

fn untolerated(group: &CacheNodeGroup, world: &World) -> Option<String> {
    let tainted: Vec<_> = world
        .fleet
        .tainted
        .iter()
        .filter(|(it, ..)| it.metadata.name == group.metadata.name)
        .collect();
    let nodes = some_of(tainted.iter().map(|(_, node, _)| node.name_any()));
    tainted.first().map(|(.., taint)| {
        format!(
            "; left out for the taint {}, which its tolerations lack: {nodes}",
            taint.key
        )
    })
}

/// `refusal` is why the API server has turned down one of the plan's steps.
pub fn group_status(
    group: &CacheNodeGroup,
    plan: &Plan,
    refusal: Option<&Error>,
    world: &World,
) -> Option<Step> {
    let seats: Vec<_> = world
        .fleet
        .of(group)
        .filter(|seat| seat.is_live)
        .map(|seat| (seat.node.name_any(), health(seat, world)))
        .collect();
    let on_node =
        |node: &str, Why(reason, message): &Why| Why::new(reason, format!("on {node}: {message}"));
    let failing = seats.iter().find_map(|(node, it)| {
        if let Health::Failing(why) = it {
            Some(on_node(node, why))
        } else {
            None
        }
    });
    let starting = seats.iter().find_map(|(node, it)| {
        if let Health::Starting(why) = it {
            Some(on_node(node, why))
        } else {
            None
        }
    });
    let ready = seats
        .iter()
        .filter(|(_, it)| matches!(it, Health::Connected))
        .count();
    let desired = seats.len();

    let held = (!plan.holders.is_empty()).then(|| {
        let claim = names::of_group(&group.name_any());
        let pods = some_of(&plan.holders);
        Why::new(
            "ClaimInUse",
            format!("the volume and claim {claim} wait for the pods that hold them; delete {pods}"),
        )
    });
    let stalled = plan.flaw.as_ref().or(refusal).map(Why::from).or(held);
    let provisioning = || {
        Why::new(
            "Provisioning",
            "its volume, claim and DaemonSet are being made",
        )
    };
    let pending = plan
        .waiting
        .clone()
        .or(plan.is_unfinished.then(provisioning));
    let pending = pending
        .or(failing.clone())
        .or(plan
            .is_updating
            .then(|| Why::new("Updating", "its daemons are being replaced")))
        .or(starting);
    let mut at_rest = match group.spec.management_state {
        ManagementState::Removed => {
            Why::new("Removed", "nothing of it runs; its files stay on the nodes")
        }
        ManagementState::Unmanaged => Why::new(
            "Unmanaged",
            "its volume, claim and DaemonSet are left as they are",
        ),
        ManagementState::Managed if desired == 0 => why_no_nodes(group, world),
        ManagementState::Managed => Why::new(
            "Running",
            format!("daemons are connected on {ready} of {desired} nodes"),
        ),
    };
    at_rest.1 += &untolerated(group, world).unwrap_or_default();
    let unready = stalled.clone().or(pending.clone());
    let overlap = overlap(group, world);
    let is_on_root = |node: &&String| {
        world
            .daemons
            .get(*node)
            .is_some_and(|it| it.capacity.is_on_root_disk)
    };
    let on_root = some_of(seats.iter().map(|(node, _)| node).filter(is_on_root));
    let summary = unready
        .as_ref()
        .or(overlap.as_ref())
        .unwrap_or(&at_rest)
        .0
        .clone();
    let trouble = read_only::trouble_of_group(&group.name_any(), world)
        .or_else(|| world.lack_of_init_namespace());
    let conditions = [
        ("Ready", (unready.is_none(), unready.unwrap_or(at_rest))),
        (
            "Reconciling",
            abnormal(pending.filter(|_| stalled.is_none())),
        ),
        ("Stalled", abnormal(stalled)),
        (
            "Degraded",
            abnormal(trouble.as_ref().map(Why::from).or(failing)),
        ),
        ("Overlapping", abnormal(overlap)),
        (
            "OnRootDisk",
            abnormal((!on_root.is_empty()).then(|| on_root_disk(&on_root))),
        ),
    ];

    let before = group.status.clone().unwrap_or_default();
    let earlier = read_conditions(&before.conditions);
    let conditions = conditions
        .map(|(kind, (holds, why))| condition(&earlier, world.now.into(), kind, holds, why));
    let status = CacheNodeGroupStatus {
        observed_generation: group.metadata.generation,
        nodes: Some(NodeCounts {
            ready: ready as i64,
            desired: desired as i64,
        }),
        summary: Some(summary),
        conditions: write_conditions(&conditions, group.metadata.generation?),
    };
    let patch = status_patch::<CacheNodeGroup>(&group.uid()?, &status);
    (status != before && (!is_deleted(group) || plan.waiting.is_some())).then(|| {
        Step::on(
            group,
            Change::Status {
                patch,
                events: events(&earlier, &conditions),
            },
        )
    })
}
