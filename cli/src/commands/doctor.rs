use std::process::ExitCode;

use modelcache_daemon::offline;
use modelcache_manifest::Result;
use modelcache_proto::v1::{Check, DiagnoseRequest, DiagnoseResponse};
use serde_json::json;

use super::{
    control_plane, exit,
    ls::or_dash,
    target::{Target, gather},
};
use crate::{
    args::{Output, Scope},
    console,
};

/// A control plane that does not answer is one finding among the others.
pub async fn run(scope: Scope, output: Output) -> Result<ExitCode> {
    let is_cluster_wide =
        scope.kube.is_meant() && scope.cache_dir.is_none() && scope.control_plane.is_none();
    let mut general = if is_cluster_wide {
        scope.kube.connect().await?.diagnose().await
    } else {
        Vec::new()
    };
    let of_nodes = async {
        match scope.target().await? {
            Target::Folder(store) => Ok(vec![DiagnoseResponse {
                checks: offline::diagnose(&store),
                ..Default::default()
            }]),
            Target::ControlPlane(remote) => {
                let asked = DiagnoseRequest { node: scope.node() };
                gather(&remote, control_plane(&remote).diagnose(asked), |it| {
                    (&it.node, &it.error)
                })
                .await
            }
        }
    };
    let mut nodes = of_nodes.await.unwrap_or_else(|error| {
        general.push(Check::new("control plane", Err::<&str, _>(error)));
        Vec::new()
    });
    for node in nodes.iter_mut().filter(|it| !it.error.is_empty()) {
        node.checks
            .push(Check::new("daemon", Err::<&str, _>(&node.error)));
    }
    let of_nodes = nodes
        .iter()
        .flat_map(|it| it.checks.iter().map(|check| (it.node.as_str(), check)));
    let all: Vec<_> = general
        .iter()
        .map(|check| ("", check))
        .chain(of_nodes)
        .collect();
    output.report(&json!({ "checks": general, "nodes": nodes }), || {
        let row = |(node, it): &(&str, &Check)| {
            [
                or_dash(node),
                it.name.clone(),
                it.result.clone(),
                it.message.clone(),
            ]
        };
        console::table(["NODE", "CHECK", "RESULT", "DETAIL"], all.iter().map(row));
    });
    Ok(exit(all.iter().all(|(_, check)| check.result != "Failed")))
}
