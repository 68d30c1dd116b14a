//! A real API server with Nodes and Pods that exist only as objects, real control planes, and a
//! simulated daemon for each Node. The daemons are tasks in this process.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use modelcache_transport::{Authorities, Remote, Token, Trust};
use nix::sched::{CloneFlags, setns};
use tonic::codegen::http::{Method, Request};

use crate::{fake_objects, harness::*, lab::*, pods::Cluster, simulated::SimulatedDaemon};

/// The API path of the control plane's namespace.
const NAMESPACE_PATH: &str = "/api/v1/namespaces/modelcache";
const CALLS_AT_ONCE: usize = 16;
/// Writing counts as finished when there has been no API write for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(10);
const GIVE_UP_AFTER: Duration = Duration::from_secs(1800);

/// Nodes, models and pods are dealt out in turn to the groups and the namespaces.
#[derive(Clone, Copy)]
pub struct Size {
    pub nodes: usize,
    pub groups: usize,
    pub namespaces: usize,
    pub other_pods: usize,
}

pub struct FakeCluster {
    pub lab: Lab,
    pub size: Size,
    client: kube::Client,
    /// For each node, a service account token that is bound to its daemon's Pod.
    tokens: Vec<String>,
}

fn control_plane_address(replica: usize) -> String {
    format!("10.77.0.1:{}", 7071 + replica)
}

impl Size {
    pub fn group_of(&self, index: usize) -> String {
        format!("g{}", index % self.groups)
    }

    fn namespace_of(&self, index: usize) -> String {
        format!("team-{}", index % self.namespaces)
    }
}

impl FakeCluster {
    /// Runs `work` in a new cluster, in which no control plane runs yet.
    pub fn with<T: Send>(size: Size, work: impl AsyncFnOnce(&Self) -> T + Send) -> T {
        let _cluster = Cluster::start("up-head");
        let mut sandbox = Sandbox::with(origin_at(8080));
        sandbox.set("KUBECONFIG", &in_lab("admin.conf"));
        let lab = Lab { sandbox };

        // A new thread enters the cluster's network. The runtime's threads and the control planes
        // inherit that network, because this thread starts them.
        let run_in_cluster_network = move || {
            setns(network_of("head"), CloneFlags::CLONE_NEWNET).unwrap();
            let runtime = tokio::runtime::Runtime::new().unwrap();
            runtime.block_on(async { work(&Self::create(lab, size).await).await })
        };
        std::thread::scope(|scope| scope.spawn(run_in_cluster_network).join().unwrap())
    }

    async fn create(lab: Lab, size: Size) -> Self {
        let mut cluster = Self {
            lab,
            size,
            client: admin_client().await,
            tokens: Vec::new(),
        };
        cluster.create_other_pods().await;
        cluster.install_chart();
        let nodes = stream::iter(0..size.nodes).map(|index| cluster.create_node(index));
        cluster.tokens = nodes.buffered(CALLS_AT_ONCE).collect().await;
        cluster
    }

    async fn create_other_pods(&self) {
        let size = self.size;
        for index in 0..size.namespaces {
            let name = size.namespace_of(index);
            self.post(
                "/api/v1/namespaces",
                json!({ "metadata": { "name": name } }),
            )
            .await;
            let account = format!("/api/v1/namespaces/{name}/serviceaccounts/default");
            while self.get(&account).await.is_none() {}
        }
        let create = async |index| {
            let path = format!("/api/v1/namespaces/{}/pods", size.namespace_of(index));
            let node = format!("n{}", index % size.nodes);
            self.post(&path, fake_objects::other_pod(&format!("p{index}"), &node))
                .await;
        };
        stream::iter(0..size.other_pods)
            .for_each_concurrent(CALLS_AT_ONCE, create)
            .await;
    }

    /// It also writes a kubeconfig that has the control plane's service account.
    fn install_chart(&self) {
        let setting = |index| {
            format!(
                ",nodeGroups.{}.storage.local.prepare=false",
                self.size.group_of(index)
            )
        };
        let groups: String = (0..self.size.groups).map(setting).collect();
        self.lab.sh(&format!(
            "helm install modelcache {CHART} -n modelcache --create-namespace \
               --set crds.upgrade=false{groups}
             cp $KUBECONFIG control-plane.conf
             token=$(kubectl -n modelcache create token modelcache --duration 2h)
             export KUBECONFIG=control-plane.conf
             kubectl config set-credentials it --token $token
             kubectl config set-context --current --user it"
        ));
    }

    /// Creates a ready Node, and a running daemon Pod of the same name. Returns that Pod's token.
    async fn create_node(&self, index: usize) -> String {
        let name = format!("n{index}");
        let group = self.size.group_of(index);
        self.post("/api/v1/nodes", fake_objects::node(&name, &group))
            .await;

        let pods = format!("{NAMESPACE_PATH}/pods");
        let pod = self
            .post(&pods, fake_objects::daemon_pod(&name, &group))
            .await;
        let running =
            json!({ "containerStatuses": [{ "name": "daemon", "state": { "running": {} } }] });
        self.patch_status(&format!("{pods}/{name}"), running).await;

        let uid = &pod["metadata"]["uid"];
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid });
        let spec = json!({ "audiences": ["modelcache"], "expirationSeconds": 7200, "boundObjectRef": pod });
        let path = format!("{NAMESPACE_PATH}/serviceaccounts/modelcache-daemon/token");
        text(&self.post(&path, json!({ "spec": spec })).await["status"]["token"]).into()
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Value,
    ) -> kube::Result<Value> {
        let body = if body.is_null() {
            Vec::new()
        } else {
            body.to_string().into_bytes()
        };
        let request = Request::builder().method(method).uri(path);
        let request = request.header("content-type", content_type).body(body);
        self.client.request(request.unwrap()).await
    }

    pub async fn get(&self, path: &str) -> Option<Value> {
        self.call(Method::GET, path, "application/json", Value::Null)
            .await
            .ok()
    }

    async fn post(&self, path: &str, object: Value) -> Value {
        self.call(Method::POST, path, "application/json", object)
            .await
            .unwrap()
    }

    pub async fn delete(&self, path: &str) {
        self.call(Method::DELETE, path, "application/json", Value::Null)
            .await
            .unwrap();
    }

    pub async fn patch_status(&self, path: &str, status: Value) {
        let path = format!("{path}/status");
        let patch = json!({ "status": status });
        self.call(Method::PATCH, &path, "application/merge-patch+json", patch)
            .await
            .unwrap();
    }

    /// Starts one replica of the control plane, and waits until it has logged `awaited`.
    pub fn start_control_plane(&self, replica: usize, awaited: &str) -> Process {
        let name = format!("replica-{replica}");
        let variables = [
            ("KUBECONFIG", "control-plane.conf"),
            ("MODELCACHE_POD_NAMESPACE", "modelcache"),
            ("MODELCACHE_POD_NAME", &name),
            ("MODELCACHE_POD_IP", "10.77.0.1"),
            ("MODELCACHE_DAEMON_DEFAULTS", r#"{"image": "i"}"#),
        ];
        let args = ["controlplane", "--listen", &control_plane_address(replica)];
        let mut process = self.lab.sandbox.spawn_with(&variables, BINARY, &args);
        process.logged(awaited);
        process
    }

    /// Does what the DaemonSet controller would, which does not run here. Until then, a group
    /// counts as provisioning.
    pub async fn observe_daemon_sets(&self) {
        for index in 0..self.size.groups {
            let group = self.size.group_of(index);
            let path = format!("/apis/apps/v1/namespaces/modelcache/daemonsets/modelcache-{group}");
            while self.get(&path).await.is_none() {}
            self.patch_status(&path, json!({ "observedGeneration": 1 }))
                .await;
        }
    }

    /// Starts a daemon for each node. They are dealt out to the replicas, as by a Service.
    pub fn start_daemons(&self, replicas: usize) -> Vec<Arc<SimulatedDaemon>> {
        let ca_bundle = eventually_some("the CA is published", || {
            let config_map = self.lab.get("configmap modelcache-ca -n modelcache");
            config_map["data"]["ca.crt"].as_str().map(str::to_owned)
        });

        let mut daemons = Vec::new();
        for (index, token) in self.tokens.iter().enumerate() {
            let trust = Trust {
                authorities: Some(Authorities::Pem(ca_bundle.clone())),
                server_name: Some("modelcache".into()),
                token: Some(Token::Fixed(token.clone())),
                insecure: false,
            };
            let remote = |offset| {
                let address = control_plane_address((index / self.size.groups + offset) % replicas);
                Remote::new("the control plane", &address, trust.clone()).unwrap()
            };
            let remotes = (0..replicas).map(remote).collect();
            daemons.push(SimulatedDaemon::start(
                format!("n{index}"),
                self.size.group_of(index),
                remotes,
            ));
        }
        daemons
    }

    /// Pushes a model to the origin, and creates its CachedModel. Returns that object's API path.
    pub async fn create_model(&self, index: usize) -> String {
        let repo = format!("o/m{index}");
        let weights = Content::noise(index as u64, 200_000);
        self.lab
            .sandbox
            .origin
            .push(&repo, "main", &[("w.bin", &weights)]);

        let model = json!({
            "apiVersion": "modelcache.dev/v1alpha1",
            "kind": "CachedModel",
            "metadata": { "name": format!("m{index}") },
            "spec": { "source": format!("hf://{repo}"), "nodeGroups": [self.size.group_of(index)] },
        });
        let namespace = self.size.namespace_of(index);
        let path = format!("/apis/modelcache.dev/v1alpha1/namespaces/{namespace}/cachedmodels");
        self.post(&path, model).await;
        format!("{path}/m{index}")
    }

    /// Whether the model's status says that it is on every node of its group, and has its claim.
    pub fn is_cached(&self, model: &Value) -> bool {
        let status = &model["status"];
        status["nodes"]["ready"] == self.size.nodes / self.size.groups
            && condition(model, "Ready=True/Cached").is_some()
            && status["claims"][0].is_string()
    }

    pub async fn models(&self) -> Vec<Value> {
        let list = self.get("/apis/modelcache.dev/v1alpha1/cachedmodels").await;
        list.unwrap()["items"].as_array().unwrap().clone()
    }

    pub async fn wait_until_all_are_cached(&self, leader: &mut Process, interval: Duration) {
        wait_until("all models are cached", interval, async || {
            assert!(!leader.has_ended(), "{}", leader.stderr());
            let models = self.models().await;
            models.iter().all(|model| self.is_cached(model))
        })
        .await;
    }

    /// Waits until the control plane has made no API write for [`QUIET_PERIOD`], and returns the
    /// number of its writes so far.
    pub async fn wait_for_writes_to_stop(&self) -> usize {
        self.wait_for_quiet(QUIET_PERIOD).await
    }

    /// The same, with another period.
    pub async fn wait_for_quiet(&self, period: Duration) -> usize {
        let mut writes = self.lab.writes().len();
        wait_until("nothing is written", period, async || {
            let earlier = std::mem::replace(&mut writes, self.lab.writes().len());
            writes == earlier
        })
        .await;
        writes
    }
}

async fn admin_client() -> kube::Client {
    let kubeconfig = kube::config::Kubeconfig::read_from(in_lab("admin.conf")).unwrap();
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default())
        .await
        .unwrap();
    kube::Client::try_from(config).unwrap()
}

/// Checks the condition after each `interval`, until it holds.
pub async fn wait_until(what: &str, interval: Duration, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    loop {
        tokio::time::sleep(interval).await;
        if holds().await {
            eprintln!("  {what} after {:.2?}", started.elapsed());
            return;
        }
        assert!(
            started.elapsed() < GIVE_UP_AFTER,
            "gave up waiting until {what}"
        );
    }
}

pub async fn wait_until_connected(daemons: &[Arc<SimulatedDaemon>]) {
    let are_connected = async || daemons.iter().all(|daemon| daemon.is_connected());
    wait_until(
        "all are connected",
        Duration::from_millis(100),
        are_connected,
    )
    .await;
}

pub fn statuses(models: Vec<Value>) -> Vec<Value> {
    models
        .into_iter()
        .map(|model| model["status"].clone())
        .collect()
}
