//! Runs `ls`, which lists the replicas on each node, or with `--models` the control plane's models.

use std::process::ExitCode;

use modelcache_controlplane::kubernetes::plugin::{
    CatalogGroup, Cluster, FormerCacheSpec, ListedCompileCache,
};
use modelcache_daemon::offline;
use modelcache_manifest::{Error, Name, Result, human};
use modelcache_proto::v1::{
    ListModelsRequest, ListRequest, ListResponse, ListStorageRequest, ListStorageResponse, Model,
};
use serde_json::{Value, json};

use super::{
    report::{REPLICA_HEADER, describe_source, exit_code, or_dash, replica_row},
    rpc,
    target::Target,
};
use crate::{
    args::{ClientArgs, LsArgs, NODE_ADDRESS, Output, TargetArgs},
    console,
};

/// The header of a table whose rows come from [`model_row`].
const MODEL_HEADER: [&str; 9] = [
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

pub async fn run(args: LsArgs, output: Output) -> Result<ExitCode> {
    let mut former_caches = Vec::new();
    let mut compile_caches = Vec::new();
    if args.daemon.is_none() && args.target.is_kubernetes() {
        let cluster = args.target.kube.connect().await?;
        if args.groups || !cluster.is_operator().await? {
            report_namespace(&cluster, &args, output).await?;
            return Ok(ExitCode::SUCCESS);
        }
        compile_caches = cluster.compile_caches(args.namespace.as_deref()).await?;
        former_caches = cluster.former_caches().await?;
        former_caches.retain(|cache| {
            args.target
                .node
                .as_ref()
                .is_none_or(|node| *node == cache.node)
        });
    } else if args.groups {
        return Err(Error::invalid("--groups is for Kubernetes; give --kube"));
    }

    let namespace = args.namespace.clone().unwrap_or_default();
    if args.models {
        if args.daemon.is_some() {
            tracing::warn!("--daemon is ignored, since --models asks the control plane");
        }
        report_models(&args.target, namespace, output).await?;
        return Ok(ExitCode::SUCCESS);
    }

    let nodes = list_storage(&args, namespace).await?;
    let mut report = json!({ "nodes": nodes });
    if !former_caches.is_empty() {
        report["formerCaches"] = json!(former_caches);
    }
    add_compile_caches(&mut report, &compile_caches);
    output.report(&report, || {
        print_replicas(&nodes);
        print_compile_caches(&compile_caches);
        console::print("");
        print_space(&nodes);
        print_former_caches(&former_caches);
    });
    Ok(exit_code(nodes.iter().all(|node| node.error.is_empty())))
}

/// Lists what one namespace may use, from its own objects. A tenant sees no node's disk.
async fn report_namespace(cluster: &Cluster, args: &LsArgs, output: Output) -> Result<()> {
    let namespace = Name::namespace(args.namespace.as_deref().unwrap_or(cluster.namespace()))?;
    if args.groups {
        let groups = cluster.groups_of(namespace.as_str()).await?;
        output.report(&json!({ "groups": groups }), || {
            console::table(
                ["GROUP", "NODES", "TOLERATES"],
                groups.iter().map(group_row),
            )
        });
    } else {
        let models = cluster.models_of(namespace.as_str()).await?;
        let compile_caches = cluster.compile_caches(Some(namespace.as_str())).await?;
        let mut report = json!({ "models": models });
        add_compile_caches(&mut report, &compile_caches);
        output.report(&report, || {
            console::table(MODEL_HEADER, models.iter().map(model_row));
            print_compile_caches(&compile_caches);
        });
    }
    Ok(())
}

fn group_row(group: &CatalogGroup) -> [String; 3] {
    let nodes = match &group.node_selector {
        Some(labels) if labels.is_empty() => "all".to_owned(),
        Some(labels) => {
            Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
        }
        None => "by affinity; see --output json".to_owned(),
    };
    let taints = group
        .tolerations
        .iter()
        .map(|toleration| toleration.key.as_deref().unwrap_or("*"));
    [
        group.name.clone(),
        nodes,
        or_dash(&Vec::from_iter(taints).join(",")),
    ]
}

fn add_compile_caches(report: &mut Value, caches: &[ListedCompileCache]) {
    if !caches.is_empty() {
        report["compileCaches"] = json!(caches);
    }
}

fn print_compile_caches(caches: &[ListedCompileCache]) {
    if caches.is_empty() {
        return;
    }
    let header = [
        "NAMESPACE",
        "COMPILE CACHE",
        "ACCOUNT",
        "IMAGE",
        "MODELS",
        "SIZE",
        "NODES",
        "LAST USED",
    ];
    let row = |cache: &ListedCompileCache| {
        [
            cache.namespace.clone(),
            cache.name.clone(),
            cache.key.service_account.clone(),
            cache.image.clone(),
            or_dash(&cache.key.models),
            or_dash(&cache.size_bytes.map(human).unwrap_or_default()),
            or_dash(&cache.nodes),
            cache.last_used.clone(),
        ]
    };
    console::print("");
    console::table(header, caches.iter().map(row));
}

fn print_former_caches(caches: &[FormerCacheSpec]) {
    if caches.is_empty() {
        return;
    }
    let row = |cache: &FormerCacheSpec| {
        [
            cache.node.clone(),
            cache.path.clone(),
            human(cache.size_bytes.unsigned_abs()),
        ]
    };
    console::print("");
    console::table(["NODE", "FORMER CACHE", "SIZE"], caches.iter().map(row));
}

async fn report_models(target: &TargetArgs, namespace: String, output: Output) -> Result<()> {
    let Target::ControlPlane(remote) = target.open().await? else {
        return Err(Error::invalid(
            "--models needs a control plane; give --control-plane",
        ));
    };
    let mut client = rpc::control_plane_client(&remote);
    let response = rpc::call(&remote, client.list_models(ListModelsRequest { namespace })).await?;

    output.report(&response, || {
        console::table(MODEL_HEADER, response.models.iter().map(model_row));
    });
    Ok(())
}

/// Returns what each node stores. A single daemon or a cache folder counts as one node.
async fn list_storage(args: &LsArgs, namespace: String) -> Result<Vec<ListStorageResponse>> {
    if let Some(address) = &args.daemon {
        let response = ask_daemon(&args.target.client, address, &namespace).await?;
        return Ok(vec![to_storage_response(response)]);
    }

    match args.target.open().await? {
        Target::ControlPlane(remote) => {
            let request = ListStorageRequest {
                node: args.target.node_filter(),
                namespace,
            };
            let mut client = rpc::control_plane_client(&remote);
            rpc::call_nodes(&remote, client.list_storage(request)).await
        }
        Target::Folder(store) => {
            // A daemon on this machine takes precedence over the default folder.
            if !args.target.is_explicit()
                && let Ok(response) =
                    ask_daemon(&args.target.client, NODE_ADDRESS, &namespace).await
            {
                return Ok(vec![to_storage_response(response)]);
            }
            let response = offline::list(&store, &namespace)?;
            Ok(vec![to_storage_response(response)])
        }
    }
}

async fn ask_daemon(args: &ClientArgs, address: &str, namespace: &str) -> Result<ListResponse> {
    let daemon = args.daemon(address)?;
    let request = ListRequest {
        namespace: namespace.to_owned(),
        all: true,
    };
    let mut client = rpc::node_cache_client(&daemon);
    rpc::call(&daemon, client.list(request)).await
}

fn to_storage_response(response: ListResponse) -> ListStorageResponse {
    ListStorageResponse {
        node: response.node,
        models: response.models,
        cached_bytes: response.cached_bytes,
        free_bytes: response.free_bytes,
        error: String::new(),
    }
}

fn print_replicas(nodes: &[ListStorageResponse]) {
    let mut rows = Vec::new();
    for node in nodes {
        for replica in &node.models {
            rows.push(replica_row(&node.node, replica));
        }
    }
    console::table(REPLICA_HEADER, rows);
}

/// Prints the used and free space of each node that answered, and a total for several nodes.
fn print_space(nodes: &[ListStorageResponse]) {
    let mut rows = Vec::new();
    for node in nodes {
        if node.error.is_empty() {
            rows.push([
                or_dash(&node.node),
                human(node.cached_bytes),
                human(node.free_bytes),
            ]);
        }
    }
    if nodes.len() > 1 {
        let cached_bytes: u64 = nodes.iter().map(|node| node.cached_bytes).sum();
        let free_bytes: u64 = nodes.iter().map(|node| node.free_bytes).sum();
        rows.push(["TOTAL".to_owned(), human(cached_bytes), human(free_bytes)]);
    }
    console::table(["NODE", "CACHED", "ROOM"], rows);
}

fn model_row(model: &Model) -> [String; 9] {
    let spec = model.spec.clone().unwrap_or_default();
    let status = model.status.clone().unwrap_or_default();
    let nodes = status
        .nodes
        .map(|nodes| format!("{}/{}", nodes.ready, nodes.desired));
    let ready = model.condition("Ready").cloned().unwrap_or_default();

    let failure = ["Stalled", "Degraded"]
        .into_iter()
        .filter_map(|kind| model.condition(kind))
        .find(|condition| condition.is_true());
    let summary = match failure {
        Some(failure) => format!("{}: {}", failure.reason, failure.message),
        None => ready.reason,
    };
    [
        model.namespace.clone(),
        model.name.clone(),
        describe_source(&spec.source, &spec.include, &spec.exclude),
        spec.node_groups.join(","),
        status.revision,
        human(status.size_bytes),
        or_dash(&nodes.unwrap_or_default()),
        ready.status,
        summary,
    ]
}
