//! Measures the real control plane and API server with 100 and with 1,000 simulated daemons.
//!
//! Each size gets a new cluster that has no kubelets. The control plane is a child process, and the
//! daemons are tasks in this process. A run creates 100 models, waits until every daemon has them
//! all, and then kills and restarts the control plane.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use modelcache_transport::{Authorities, Remote, Token, Trust};
use nix::sched::{CloneFlags, setns};
use tonic::codegen::http::Request;

use crate::{
    harness::*,
    lab::*,
    memory_mib,
    pods::Cluster,
    report::{Report, Table, Target},
    simulated::SimulatedDaemon,
};

const MODELS: usize = 100;
const CONTROL_PLANE_ADDRESS: &str = "10.77.0.1:7071";
/// The API path of the control plane's namespace.
const NAMESPACE_PATH: &str = "/api/v1/namespaces/modelcache";
/// How long API writes are counted while nothing changes.
const REST: Duration = Duration::from_secs(30);
/// Writing counts as finished when there has been no API write for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(10);
/// The target for how much a figure grows with ten times as many daemons.
const MAX_GROWTH: f64 = 12.0;
/// The target for the control plane's peak memory with 1,000 daemons.
const MEMORY_LIMIT_MIB: f64 = 512.0;

/// The results for one number of daemons. All writes are the control plane's, to the API server.
struct Figures {
    /// The time from the creation of the first model until every daemon has every model.
    seconds: f64,
    peak_memory_mib: f64,
    /// The writes that caching the models took.
    writes: usize,
    writes_at_rest: usize,
    /// The time from when the restarted control plane leads until every daemon is connected.
    reconnect_seconds: f64,
    writes_after_restart: usize,
}

/// A figure that grows with the number of daemons.
struct Growth {
    few: f64,
    many: f64,
}

impl Growth {
    fn ratio(&self) -> f64 {
        self.many / self.few
    }

    fn cells(&self, label: &str, suffix: &str) -> Vec<String> {
        vec![
            label.to_owned(),
            format!("{:.0}{suffix}", self.few),
            format!("{:.0}{suffix}", self.many),
            format!("{:.1}", self.ratio()),
        ]
    }

    fn target(&self) -> Target {
        Target {
            description: format!("at most {MAX_GROWTH}"),
            is_met: self.ratio() <= MAX_GROWTH,
        }
    }
}

pub fn measure() -> Report {
    let few = measure_in_new_cluster(100);
    let many = measure_in_new_cluster(1000);
    Report {
        table: Some(table_of(&few, &many)),
        note: "Every model's status was the same after the kill as before.".into(),
    }
}

fn table_of(few: &Figures, many: &Figures) -> Table {
    let mut table = Table::new(&["100 models", "100 daemons", "1,000 daemons", "Ratio"]);

    let time = Growth {
        few: few.seconds,
        many: many.seconds,
    };
    table.add_row(
        time.cells("Time until all are everywhere", " s"),
        Some(time.target()),
    );

    let memory = Growth {
        few: few.peak_memory_mib,
        many: many.peak_memory_mib,
    };
    let memory_target = Target {
        description: format!("at most {MAX_GROWTH}, and under {MEMORY_LIMIT_MIB} MiB"),
        is_met: memory.ratio() <= MAX_GROWTH && memory.many < MEMORY_LIMIT_MIB,
    };
    table.add_row(memory.cells("Peak memory", " MiB"), Some(memory_target));

    let writes = Growth {
        few: few.writes as f64,
        many: many.writes as f64,
    };
    table.add_row(writes.cells("API writes", ""), Some(writes.target()));

    let at_rest = vec![
        "API writes in 30 s at rest".to_owned(),
        few.writes_at_rest.to_string(),
        many.writes_at_rest.to_string(),
    ];
    let at_rest_target = Target {
        description: "none".into(),
        is_met: few.writes_at_rest == 0 && many.writes_at_rest == 0,
    };
    table.add_row(at_rest, Some(at_rest_target));

    let reconnect = vec![
        "After a kill, until all are back".to_owned(),
        format!("{:.0} s", few.reconnect_seconds),
        format!("{:.0} s", many.reconnect_seconds),
    ];
    table.add_row(reconnect, None);

    let after_restart = vec![
        "API writes for that".to_owned(),
        few.writes_after_restart.to_string(),
        many.writes_after_restart.to_string(),
    ];
    table.add_row(after_restart, None);
    table
}

fn measure_in_new_cluster(nodes: usize) -> Figures {
    let _cluster = Cluster::start("up-head");
    let mut sandbox = Sandbox::with(origin_at(8080));
    sandbox.set("KUBECONFIG", &in_lab("admin.conf"));
    let lab = Lab { sandbox };

    // Install the chart, and write a kubeconfig that has the control plane's service account.
    lab.sh(&format!(
        "helm install modelcache {CHART} -n modelcache --create-namespace \
             --set crds.upgrade=false,nodeGroups.g.storage.local.prepare=false
         cp $KUBECONFIG control-plane.conf
         token=$(kubectl -n modelcache create token modelcache --duration 2h)
         export KUBECONFIG=control-plane.conf
         kubectl config set-credentials it --token $token
         kubectl config set-context --current --user it"
    ));

    // A new thread enters the cluster's network. The runtime's threads and the control plane
    // inherit that network, because this thread starts them.
    let run_in_cluster_network = || {
        setns(network_of("head"), CloneFlags::CLONE_NEWNET).unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(run(&lab, nodes))
    };
    std::thread::scope(|scope| scope.spawn(run_in_cluster_network).join().unwrap())
}

async fn run(lab: &Lab, nodes: usize) -> Figures {
    let client = admin_client().await;
    let fake_nodes = create_nodes(&client, nodes).await;
    let mut control_plane = start_control_plane(lab);
    let daemons = start_daemons(lab, fake_nodes);
    wait_until("all are connected", || {
        daemons.iter().all(|daemon| daemon.is_connected())
    })
    .await;
    let writes_at_start = wait_for_writes_to_stop(lab).await;

    // Cache every model on every node.
    let started = Instant::now();
    create_models(lab, &client).await;
    wait_until("all models are everywhere", || {
        assert!(!control_plane.has_ended(), "{}", control_plane.stderr());
        count_cached_models(lab, nodes) == MODELS
    })
    .await;
    let seconds = started.elapsed().as_secs_f64();
    let writes_when_cached = wait_for_writes_to_stop(lab).await;
    let full_nodes = lab.sh("kubectl get cnode").matches("100/100").count();
    assert_eq!(full_nodes, nodes);

    // Change nothing for a while.
    tokio::time::sleep(REST).await;
    let writes_before_kill = lab.writes().len();
    let peak_mib_before_kill = memory_mib(&control_plane, "VmHWM");
    let statuses_before_kill = model_statuses(lab);

    // Kill the control plane, and start a new one.
    control_plane.kill();
    wait_until("all have noticed", || {
        daemons.iter().all(|daemon| !daemon.is_connected())
    })
    .await;
    let new_control_plane = start_control_plane(lab);
    let restarted = Instant::now();
    wait_until("all are back", || {
        daemons.iter().all(|daemon| daemon.is_connected())
    })
    .await;
    let reconnect_seconds = restarted.elapsed().as_secs_f64();

    let writes_at_end = wait_for_writes_to_stop(lab).await;
    assert!(
        model_statuses(lab) == statuses_before_kill,
        "a model's status has changed"
    );
    let peak_mib_after_kill = memory_mib(&new_control_plane, "VmHWM");

    Figures {
        seconds,
        peak_memory_mib: peak_mib_before_kill.max(peak_mib_after_kill),
        writes: writes_when_cached - writes_at_start,
        writes_at_rest: writes_before_kill - writes_when_cached,
        reconnect_seconds,
        writes_after_restart: writes_at_end - writes_before_kill,
    }
}

async fn admin_client() -> kube::Client {
    let kubeconfig = kube::config::Kubeconfig::read_from(in_lab("admin.conf")).unwrap();
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default())
        .await
        .unwrap();
    kube::Client::try_from(config).unwrap()
}

/// A Node and its daemon's Pod, which exist only as objects in the API server.
struct FakeNode {
    name: String,
    /// A service account token that is bound to the Pod.
    token: String,
}

async fn create_nodes(client: &kube::Client, count: usize) -> Vec<FakeNode> {
    stream::iter(0..count)
        .map(|index| create_node(client, format!("n{index}")))
        .buffered(16)
        .collect()
        .await
}

/// Creates a ready Node, and a running daemon Pod of the same name.
async fn create_node(client: &kube::Client, name: String) -> FakeNode {
    let metadata = json!({
        "name": name,
        "labels": { "modelcache.dev/group": "g", "app.kubernetes.io/component": "daemon" },
    });
    let node = json!({
        "metadata": metadata,
        "status": { "conditions": [{ "type": "Ready", "status": "True" }] },
    });
    post(client, "/api/v1/nodes", node).await;

    let pod = json!({
        "metadata": metadata,
        "spec": {
            "nodeName": name,
            "serviceAccountName": "modelcache-daemon",
            "containers": [{ "name": "c", "image": "i" }],
        },
    });
    let created_pod = post(client, &format!("{NAMESPACE_PATH}/pods"), pod).await;
    mark_pod_running(client, &name).await;

    let token = create_token(client, &name, &created_pod["metadata"]["uid"]).await;
    FakeNode { name, token }
}

async fn mark_pod_running(client: &kube::Client, pod_name: &str) {
    let patch = json!({
        "status": { "containerStatuses": [{ "name": "c", "state": { "running": {} } }] },
    });
    let request = Request::patch(format!("{NAMESPACE_PATH}/pods/{pod_name}/status"))
        .header("content-type", "application/merge-patch+json")
        .body(patch.to_string().into_bytes())
        .unwrap();
    client.request::<Value>(request).await.unwrap();
}

/// Returns a token of the daemons' service account, which is bound to one Pod.
async fn create_token(client: &kube::Client, pod_name: &str, pod_uid: &Value) -> String {
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "name": pod_name, "uid": pod_uid });
    let request = json!({
        "spec": { "audiences": ["modelcache"], "expirationSeconds": 7200, "boundObjectRef": pod },
    });
    let path = format!("{NAMESPACE_PATH}/serviceaccounts/modelcache-daemon/token");
    let response = post(client, &path, request).await;
    text(&response["status"]["token"]).into()
}

/// Creates an object in the API server, and returns the response.
async fn post(client: &kube::Client, path: &str, object: Value) -> Value {
    let request = Request::post(path)
        .header("content-type", "application/json")
        .body(object.to_string().into_bytes())
        .unwrap();
    client.request(request).await.unwrap()
}

/// Starts a control plane, and waits until it is the leader.
fn start_control_plane(lab: &Lab) -> Process {
    let variables = [
        ("KUBECONFIG", "control-plane.conf"),
        ("MODELCACHE_POD_NAMESPACE", "modelcache"),
        ("MODELCACHE_POD_NAME", "only"),
        ("MODELCACHE_POD_IP", "10.77.0.1"),
        ("MODELCACHE_DAEMON_DEFAULTS", r#"{"image": "i"}"#),
    ];
    let args = ["controlplane", "--listen", CONTROL_PLANE_ADDRESS];
    let mut process = lab.sandbox.spawn_with(&variables, BINARY, &args);
    process.logged("this replica leads");
    process
}

/// Waits until the control plane has published its CA, and starts a daemon for each node.
fn start_daemons(lab: &Lab, nodes: Vec<FakeNode>) -> Vec<Arc<SimulatedDaemon>> {
    let ca_bundle = eventually_some("the CA is published", || {
        let config_map = lab.get("configmap modelcache-ca -n modelcache");
        config_map["data"]["ca.crt"].as_str().map(str::to_owned)
    });

    let mut daemons = Vec::new();
    for node in nodes {
        let trust = Trust {
            authorities: Some(Authorities::Pem(ca_bundle.clone())),
            server_name: Some("modelcache".into()),
            token: Some(Token::Fixed(node.token)),
            insecure: false,
        };
        let remote = Remote::new("the control plane", CONTROL_PLANE_ADDRESS, trust).unwrap();
        daemons.push(SimulatedDaemon::start(node.name, remote));
    }
    daemons
}

/// Pushes each model to the origin, and creates a CachedModel of it.
async fn create_models(lab: &Lab, client: &kube::Client) {
    let path = "/apis/modelcache.dev/v1alpha1/namespaces/default/cachedmodels";
    for index in 0..MODELS {
        let repo = format!("o/m{index}");
        let weights = Content::noise(index as u64, 200_000);
        lab.sandbox
            .origin
            .push(&repo, "main", &[("w.bin", &weights)]);

        let model = json!({
            "apiVersion": "modelcache.dev/v1alpha1",
            "kind": "CachedModel",
            "metadata": { "name": format!("m{index}") },
            "spec": { "source": format!("hf://{repo}"), "nodeGroups": ["g"] },
        });
        post(client, path, model).await;
    }
}

/// Counts the CachedModels whose status says that they are on all of the nodes.
fn count_cached_models(lab: &Lab, nodes: usize) -> usize {
    let all_nodes = format!("{nodes}/{nodes}");
    lab.sh("kubectl get cmodel")
        .lines()
        .filter(|line| line.contains(&all_nodes) && line.contains("Cached"))
        .count()
}

fn model_statuses(lab: &Lab) -> Vec<Value> {
    let models = lab.items("cmodel");
    models.iter().map(|model| model["status"].clone()).collect()
}

/// Waits until the control plane has made no API write for [`QUIET_PERIOD`], and returns the number
/// of its writes so far.
async fn wait_for_writes_to_stop(lab: &Lab) -> usize {
    let mut writes = lab.writes().len();
    let mut last_change = Instant::now();
    wait_until("nothing is written", || {
        let writes_now = lab.writes().len();
        if writes_now != writes {
            writes = writes_now;
            last_change = Instant::now();
        }
        last_change.elapsed() >= QUIET_PERIOD
    })
    .await;
    writes
}

/// Polls once a second until the condition holds. Panics after 15 minutes, with `what` in the
/// message.
async fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(
            started.elapsed().as_secs() < 900,
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
