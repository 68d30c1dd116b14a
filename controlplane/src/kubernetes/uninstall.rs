//! The chart's pre-delete hook. It stops the control plane and takes every group down by itself, so it also works
//! when no replica does.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use k8s_openapi::{api::apps::v1::Deployment, jiff::Timestamp};
use kube::{Api, ResourceExt, api::DeleteParams};
use modelcache_manifest::{Result, human};

use super::{
    Settings, api,
    decide::{
        World, garbage,
        membership::{Fleet, nodes_of},
        node_of,
        objects::root_of,
        teardown::{self, Manner},
        tidy,
        usage::usage,
    },
    names::{COMPONENT, PRODUCT},
    watches::{Snapshot, Watches, label, named},
    writer::Writer,
};
use crate::decide::status::some_of;

/// Helm waits five minutes. What is left after this goes with its group, by owner reference.
const PATIENCE: Duration = Duration::from_secs(240);

/// For each group, what its nodes' disks hold.
fn holdings(cluster: &Snapshot) -> BTreeMap<String, String> {
    let describe = |group| {
        let nodes: Vec<_> = nodes_of(group, cluster)
            .map(ResourceExt::name_any)
            .collect();
        let records = nodes
            .iter()
            .filter_map(|node| named(&cluster.cache_nodes, node)?.status.as_ref());
        let bytes = records.filter_map(|it| it.cached_bytes).sum::<i64>();
        let root = root_of(group, cluster);
        let holding = format!(
            "{} in {root} on {}",
            human(bytes.unsigned_abs()),
            some_of(&nodes)
        );
        (!nodes.is_empty()).then(|| (group.name_any(), holding))
    };
    cluster
        .groups
        .iter()
        .filter_map(|group| describe(group))
        .collect()
}

/// Returns what remains, in lines for the admin.
pub async fn uninstall(settings: Settings) -> Result<Vec<String>> {
    let client = api::connect().await?;
    let started = Instant::now();
    let watches = Watches::start(&client, &settings);
    let mut writer = Writer::new(client.clone(), Default::default());
    watches.synced().await;
    let holdings = holdings(&watches.snapshot());
    let deployments = Api::<Deployment>::namespaced(client, &settings.namespace);
    match api::bounded(deployments.delete(PRODUCT, &DeleteParams::background())).await {
        Err(error) if api::code(&error) != Some(404) => {
            return Err(api::describe("stop the control plane", &error));
        }
        _ => {}
    }

    let manner = Manner {
        waits_for_pods: false,
        purges: settings.purges_on_delete,
    };
    let fleet = Fleet::default();
    let daemons = BTreeMap::new();
    let mut unpurged = BTreeMap::new();
    let mut lines = loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let cluster = watches.snapshot();
        let is_late = started.elapsed() > PATIENCE;
        let usage = usage(&cluster);
        let now = Timestamp::now();
        let world = World {
            settings: &settings,
            cluster: &cluster,
            fleet: &fleet,
            daemons: &daemons,
            usage: &usage,
            now,
        };
        let mut replicas = cluster
            .pods
            .iter()
            .filter(|pod| label(&***pod, COMPONENT) == Some("control-plane"));
        if !is_late && replicas.any(|pod| node_of(pod).is_some_and(|node| world.is_live(node))) {
            continue;
        }
        let mut steps = garbage::steps(&world, &HashSet::new());
        let mut waits = Vec::new();
        steps.extend(
            cluster
                .nodes
                .iter()
                .filter_map(|node| tidy::warm_labels(node, &world)),
        );
        for group in &cluster.groups {
            let plan = teardown::plan(group, manner, &world);
            steps.extend(plan.steps);
            steps.extend(teardown::set_finalizer(group, false));
            unpurged.extend(plan.unpurged.map(|nodes| (group.name_any(), nodes)));
            waits.extend(
                plan.waiting
                    .map(|why| format!("Gave up on the group {}: {}.", group.name_any(), why.1)),
            );
        }
        writer.write(&steps).await;
        if is_late || (steps.is_empty() && waits.is_empty()) {
            let pods: std::collections::BTreeSet<_> = usage.by_volume.values().flatten().collect();
            let kept = format!(
                "These pods keep their models, and their claims go when they do: {}.",
                some_of(&pods)
            );
            break waits
                .into_iter()
                .chain((!pods.is_empty()).then_some(kept))
                .collect::<Vec<_>>();
        }
    };
    lines.extend(
        holdings
            .iter()
            .map(|(group, holding)| match unpurged.get(group) {
                None => format!("The group {group} leaves {holding}."),
                Some(nodes) if nodes.is_empty() => format!("Purged the group {group}: {holding}."),
                Some(nodes) => {
                    format!(
                        "Purged the group {group}, which had {holding}, but its files stay on {}.",
                        nodes.join(", ")
                    )
                }
            }),
    );
    if !manner.purges && !holdings.is_empty() {
        lines.push(
            "A new install takes those files up again. With the value purgeOnDelete, they would be removed.".into(),
        );
    }
    Ok(lines)
}
