use std::process::ExitCode;

use modelcache_daemon::offline;
use modelcache_manifest::{Error, Result, human};
use modelcache_proto::v1::{
    ListModelsRequest, ListRequest, ListResponse, ListStorageRequest, ListStorageResponse, Model,
    NodeModel,
};
use serde_json::json;

use super::{
    answer, control_plane, exit, node_cache,
    target::{Target, gather},
};
use crate::{
    args::{Ls, NODE_ADDRESS, Output},
    console,
};

pub async fn run(args: Ls, output: Output) -> Result<ExitCode> {
    let namespace = args.namespace.clone().unwrap_or_default();
    let of_daemon = async |address| {
        let daemon = args.scope.client.daemon(address)?;
        answer(
            &daemon,
            node_cache(&daemon).list(ListRequest {
                namespace: namespace.clone(),
                all: true,
            }),
        )
        .await
    };
    let of_one = |ListResponse {
                      node,
                      models,
                      cached_bytes,
                      free_bytes,
                      ..
                  }| {
        vec![ListStorageResponse {
            node,
            models,
            cached_bytes,
            free_bytes,
            error: String::new(),
        }]
    };
    let nodes = match (&args.daemon, args.models) {
        (Some(address), false) => of_one(of_daemon(address).await?),
        _ => match (args.scope.target().await?, args.models) {
            (Target::ControlPlane(remote), true) => {
                let listed = answer(
                    &remote,
                    control_plane(&remote).list_models(ListModelsRequest { namespace }),
                )
                .await?;
                let header = [
                    "NAMESPACE",
                    "NAME",
                    "SOURCE",
                    "GROUPS",
                    "REVISION",
                    "SIZE",
                    "NODES",
                    "READY",
                    "STATUS",
                ];
                output.report(&listed, || {
                    console::table(header, listed.models.iter().map(model_row))
                });
                return Ok(ExitCode::SUCCESS);
            }
            (Target::ControlPlane(remote), false) => {
                let asked = ListStorageRequest {
                    node: args.scope.node(),
                    namespace,
                };
                gather(&remote, control_plane(&remote).list_storage(asked), |it| {
                    (&it.node, &it.error)
                })
                .await?
            }
            (Target::Folder(_), true) => {
                return Err(Error::invalid(
                    "--models needs a control plane; give --control-plane",
                ));
            }
            (Target::Folder(_), _)
                if !args.scope.is_given()
                    && let Ok(listed) = of_daemon(NODE_ADDRESS).await =>
            {
                of_one(listed)
            }
            (Target::Folder(store), _) => of_one(offline::list(&store, &namespace)?),
        },
    };
    output.report(&json!({ "nodes": nodes }), || {
        print_copies(
            nodes
                .iter()
                .flat_map(|it| it.models.iter().map(|model| (&it.node, model))),
        );
        let total = |it: &ListStorageResponse| {
            [
                or_dash(&it.node),
                human(it.cached_bytes),
                human(it.free_bytes),
            ]
        };
        let sum = |bytes: fn(&ListStorageResponse) -> u64| human(nodes.iter().map(bytes).sum());
        let all = (nodes.len() > 1).then(|| {
            [
                "TOTAL".into(),
                sum(|it| it.cached_bytes),
                sum(|it| it.free_bytes),
            ]
        });
        console::print("");
        console::table(
            ["NODE", "CACHED", "ROOM"],
            nodes
                .iter()
                .filter(|it| it.error.is_empty())
                .map(total)
                .chain(all),
        );
    });
    Ok(exit(nodes.iter().all(|it| it.error.is_empty())))
}

pub fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.into()
}

pub fn print_copies<'a>(copies: impl Iterator<Item = (&'a String, &'a NodeModel)>) {
    let row = |(node, copy): (&String, &NodeModel)| {
        let source = source(&copy.source, &copy.include, &copy.exclude);
        let state = match copy.state.as_str() {
            "Failed" => format!("{}: {}", copy.reason, copy.message),
            "Fetching" => format!("Fetching, {} so far", human(copy.bytes_done)),
            state => state.into(),
        };
        let size = human(copy.bytes_total);
        [
            node,
            &copy.namespace,
            &copy.name,
            &source,
            &copy.revision,
            &size,
            &copy.usage,
            &copy.last_used,
            &state,
        ]
        .map(|it| or_dash(it))
    };
    console::table(
        [
            "NODE",
            "NAMESPACE",
            "NAME",
            "SOURCE",
            "REVISION",
            "SIZE",
            "USAGE",
            "LAST USED",
            "STATE",
        ],
        copies.map(row),
    );
}

fn source(uri: &str, include: &[String], exclude: &[String]) -> String {
    format!(
        "{uri}{}",
        if include.is_empty() && exclude.is_empty() {
            ""
        } else {
            " (filtered)"
        }
    )
}

fn model_row(model: &Model) -> [String; 9] {
    let spec = model.spec.clone().unwrap_or_default();
    let status = model.status.clone().unwrap_or_default();
    let nodes = status.nodes.unwrap_or_default();
    let ready = model.condition("Ready").cloned().unwrap_or_default();
    let trouble = ["Stalled", "Degraded"]
        .into_iter()
        .filter_map(|kind| model.condition(kind))
        .find(|it| it.is_true());
    [
        model.namespace.clone(),
        model.name.clone(),
        source(&spec.source, &spec.include, &spec.exclude),
        spec.node_groups.join(","),
        status.revision,
        human(status.size_bytes),
        format!("{}/{}", nodes.ready, nodes.desired),
        ready.status,
        trouble.map_or(ready.reason, |it| format!("{}: {}", it.reason, it.message)),
    ]
}
