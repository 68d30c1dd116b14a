//! Drives the test cluster that `tests/lab/lab` runs: installs the chart, gives each test its turn,
//! and runs kubectl, Helm and grpcurl there.

use std::{
    fs::{self, File},
    net::TcpListener,
    ops::Deref,
    path::PathBuf,
    sync::{LazyLock, Mutex, MutexGuard},
};

use nix::sched::{CloneFlags, setns};

use super::pod::Pod;
use crate::harness::*;

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lab/lab");
/// The arguments with which kubectl selects the control plane's pods.
pub const REPLICAS: &str = "pods -n modelcache -l app.kubernetes.io/component=control-plane";
const DAEMONS: &str = "pods -n modelcache -l app.kubernetes.io/component=daemon";
pub const WEIGHTS: &str = "model.safetensors";

/// The cluster, with the chart installed.
pub struct Lab {
    pub sandbox: Sandbox,
}

/// One test's exclusive use of the cluster. Its models are in the namespace `default`. What it
/// created is removed when this is dropped.
pub struct Turn(MutexGuard<'static, Lab>);

static LAB: LazyLock<Mutex<Lab>> = LazyLock::new(|| Mutex::new(Lab::install()));

/// Waits until no other test uses the cluster. The first call installs the chart.
pub fn turn() -> Turn {
    let turn = Turn(LAB.lock().unwrap_or_else(|poisoned| poisoned.into_inner()));
    // Wait for the control plane and the daemon, because the previous test may have restarted them.
    turn.await_replicas(2);
    turn.await_sole_daemon();
    turn.sh("kubectl delete formercaches --all");
    turn
}

impl Deref for Turn {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

const DIAGNOSTICS: &str = "\
    kubectl get events -A --field-selector reason=FailedScheduling \
        --sort-by .metadata.creationTimestamp | tail -5
    kubectl get modelcache,pods,jobs,pv,pvc -A -o wide
    kubectl get cng,cmodel -A -o json | grep 'message.*[a-z]\"'
    kubectl -n modelcache logs -l app.kubernetes.io/name=modelcache --prefix --tail 25";

const CLEAN_UP: &str = "\
    kubectl delete deployments --all
    kubectl delete pods --all-namespaces \
        --field-selector metadata.namespace!=modelcache,metadata.namespace!=modelcache-init
    kubectl delete cachedmodels,clustercachedmodels,cachewriters,compilecaches --all -A
    kubectl delete modelpolicies --all --ignore-not-found || true
    kubectl delete cachenodegroups --field-selector metadata.name!=h100
    kubectl label nodes --selector kubernetes.io/hostname!=node1 modelcache.dev/group-
    kubectl wait --for delete pv \
        --selector modelcache.dev/group,modelcache.dev/group!=h100 --timeout 200s";

impl Drop for Turn {
    fn drop(&mut self) {
        let has_failed = std::thread::panicking();
        if has_failed {
            eprintln!("{}", self.try_sh(DIAGNOSTICS).stdout);
            self.restore_nodes();
            self.try_sh("kubectl -n modelcache scale deployment modelcache --replicas 2");
        }

        self.sandbox.origin.clear_faults();
        self.sandbox.origin.set_down(false);
        self.sandbox
            .origin
            .behave(|behavior| behavior.throttles_for = None);
        if has_failed {
            // This ends before the harness's deadline, since a second panic would abort all tests.
            self.try_sh(&format!("timeout 240 bash -c '{CLEAN_UP}'"));
        } else {
            self.try_sh(CLEAN_UP);
        }
    }
}

impl Turn {
    /// Brings back the nodes that a failed test has left off or cut off. A pod on such a node is
    /// never deleted.
    fn restore_nodes(&self) {
        for node in ["node2", "node3", "node4"] {
            if PathBuf::from(in_lab(node)).exists() {
                let script = r#""$0" heal "$1"; "$0" start "$1" 2>/dev/null"#;
                let args = ["-c", script, SCRIPT, node];
                self.sandbox.spawn_program("bash", &args).finish();
            }
        }
    }
}

fn is_serving(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null()
        && pod["status"]["containerStatuses"][0]["ready"] == true
}

fn lab_name() -> String {
    std::env::var("LAB_NAME").unwrap_or("modelcache".into())
}

/// A path in the lab's folder on this machine.
pub fn in_lab(path: &str) -> String {
    format!("/var/tmp/{}-lab/{path}", lab_name())
}

/// Opens a host's network namespace.
pub fn network_of(host: &str) -> File {
    File::open(format!("/run/netns/{}-{host}", lab_name())).expect("no cluster runs; use tests/run")
}

/// A node's name in Kubernetes. That of node3 has 253 characters, the most that is allowed.
pub fn node_name(node: &str) -> String {
    if node == "node3" {
        format!("node3{}", format!(".{}", "n".repeat(61)).repeat(4))
    } else {
        node.into()
    }
}

/// Where a node's path is found on this machine.
pub fn on_disk(node: &str, path: &str) -> PathBuf {
    in_lab(&format!("{node}/disk{path}")).into()
}

/// The `current` link of a model of the namespace `default`, on a node's disk.
pub fn current(node: &str, group: &str, model: &str) -> PathBuf {
    on_disk(
        node,
        &format!("/srv/{group}/models/default/{model}/current"),
    )
}

/// Listens on the host `origin`, which the nodes can reach. A new thread binds the socket, because
/// `setns` moves the thread that calls it.
pub fn listen_at_origin(port: u16) -> TcpListener {
    let network = network_of("origin");
    let listen = move || {
        setns(network, CloneFlags::CLONE_NEWNET).unwrap();
        TcpListener::bind(("10.77.0.2", port)).unwrap()
    };
    std::thread::spawn(listen).join().unwrap()
}

/// Starts a test origin on the host `origin`. Its CDN uses the next port.
pub fn origin_at(port: u16) -> TestOrigin {
    TestOrigin::on([port, port + 1].map(listen_at_origin), None)
}

/// The command that installs or upgrades the release.
pub fn helm_upgrade(more: &str) -> String {
    format!(
        "helm upgrade --install modelcache {CHART} -n modelcache -f values.json --wait \
         --timeout 200s {more}"
    )
}

/// Runs its script as the cluster's admin when it is dropped, so also if the test fails.
pub struct Undo<'a> {
    lab: &'a Lab,
    script: String,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        let ran = self.lab.try_sh(&self.script);
        if !std::thread::panicking() {
            ran.succeeds();
        }
    }
}

impl Lab {
    /// Installs the chart on a new cluster, for a caller that has it to itself. Tests use [`turn`].
    #[allow(dead_code, reason = "the benchmark starts a cluster for each part")]
    pub fn on_new_cluster() -> Self {
        let lab = Self::install();
        lab.await_sole_daemon();
        lab
    }

    fn install() -> Self {
        let mut sandbox = Sandbox::with(origin_at(8080));
        let binaries = PathBuf::from(BINARY)
            .parent()
            .unwrap()
            .display()
            .to_string();
        sandbox.set("PATH", &format!("{binaries}:{}", sandbox.variables["PATH"]));
        sandbox.set("KUBECONFIG", &in_lab("admin.conf"));
        sandbox.set("LAB_NAME", &lab_name());

        let values = json!({
            "image": { "repository": "lab.local/modelcache", "tag": "1" },
            "hub": { "endpoint": sandbox.origin.endpoint() },
            // Keep the control plane off the nodes that tests kill.
            "controlPlane": { "nodeSelector": { "kubernetes.io/hostname": "node1" } },
            "nodeGroups": {
                "h100": { "storage": { "local": { "path": "/srv/h100" }, "keepFree": "1Gi" } },
            },
        });
        sandbox.write("values.json", values.to_string());

        let lab = Self { sandbox };
        lab.lab(&["image", "lab.local/modelcache:1", BINARY]);
        lab.sh(
            "kubectl create namespace modelcache --dry-run=client -o yaml | kubectl apply -f -
                kubectl label namespace modelcache default \
                    pod-security.kubernetes.io/{enforce,warn}=restricted
                kubectl label node node1 modelcache.dev/group=h100",
        );
        lab.helm_install("");
        lab
    }

    /// Installs or upgrades the release, and returns what Helm printed. Checks that there is no Pod
    /// Security warning, which a pod that `restricted` would refuse causes.
    #[track_caller]
    pub fn helm_install(&self, more: &str) -> String {
        let ran = self.try_sh(&helm_upgrade(more)).succeeds();
        assert!(!ran.stderr.contains("PodSecurity"), "{}", ran.stderr);
        self.await_replicas(2);
        ran.stdout
    }

    /// Runs `script` when the result is dropped.
    pub fn afterwards(&self, script: &str) -> Undo<'_> {
        Undo {
            lab: self,
            script: script.into(),
        }
    }

    /// Drops what the API server sends on the connections that `selector` matches, in the syntax of
    /// iptables.
    pub fn silence(&self, selector: &str) -> Undo<'_> {
        let rule = format!("OUTPUT -p tcp --sport 6443 {selector} -j DROP");
        self.sh(&format!("iptables -I {rule}"));
        self.afterwards(&format!("iptables -D {rule}"))
    }

    /// Scales the control plane, and waits for its instances.
    #[track_caller]
    pub fn scale(&self, replicas: usize) {
        self.sh(&format!(
            "kubectl -n modelcache scale deployment modelcache --replicas {replicas}"
        ));
        self.await_replicas(replicas);
    }

    /// Waits until the control plane has exactly this many instances, and they are in service.
    #[track_caller]
    pub fn await_replicas(&self, count: usize) {
        eventually(&format!("there are {count} replicas, all ready"), || {
            let pods = self.items(REPLICAS);
            pods.len() == count && pods.iter().all(is_serving)
        });
        if count > 0 {
            // Wait for the webhook too, because the API server learns an instance's address a
            // moment after it is ready.
            let pod = || Pod::new("probe").labelled("absent");
            eventually("the webhook answers", || {
                self.try_out(pod()).stderr.contains("has no model absent")
            });
        }
    }

    /// Waits until node1 has the only daemon, and both the control plane and the node-local Service
    /// reach it.
    fn await_sole_daemon(&self) {
        eventually("node1 has the only daemon", || {
            match &self.items(DAEMONS)[..] {
                [only] => only["spec"]["nodeName"] == "node1" && is_serving(only),
                _ => false,
            }
        });
        eventually("the leader reaches it", || {
            self.plugin("ls --node node1").code == Some(0)
        });
        self.lookup("node1", "absent");
    }

    /// The name of the leader's pod.
    pub fn leader(&self) -> String {
        text(&self.get("lease modelcache -n modelcache")["spec"]["holderIdentity"]).into()
    }

    pub fn leaders_metrics(&self) -> String {
        self.sh(&format!(
            "kubectl get --raw /api/v1/namespaces/modelcache/pods/https:{}:7071/proxy/metrics",
            self.leader()
        ))
    }

    /// Starts `kubectl modelcache` with these arguments.
    pub fn spawn_plugin(&self, args: &str) -> Process {
        let install = format!("mkdir -p plugins; ln -sf {BINARY} plugins/kubectl-modelcache");
        self.spawn_on(
            "head",
            &format!("{install}; PATH=$PWD/plugins:$PATH exec kubectl modelcache {args}"),
        )
    }

    pub fn plugin(&self, args: &str) -> Ran {
        self.spawn_plugin(args).finish()
    }

    /// Sends a signal to the first container of a pod, from its node.
    #[track_caller]
    pub fn signal(&self, node: &str, pod: &Value, signal: &str) {
        // A container can be at work before its kubelet has reported it.
        let metadata = &pod["metadata"];
        let what = format!(
            "pod {} -n {}",
            text(&metadata["name"]),
            text(&metadata["namespace"])
        );
        let status = eventually_some("its container is reported to run", || {
            let status = self.get(&what)["status"]["containerStatuses"][0].clone();
            status["state"]["running"].is_object().then_some(status)
        });

        let container = text(&status["containerID"]).trim_start_matches("containerd://");
        self.lab(&[
            "on", node, "ctr", "-n", "k8s.io", "tasks", "kill", "--signal", signal, container,
        ]);
    }

    /// Runs a command of `tests/lab/lab`.
    #[track_caller]
    pub fn lab(&self, args: &[&str]) {
        self.sandbox.spawn_program(SCRIPT, args).finish().succeeds();
    }

    pub fn spawn_on(&self, host: &str, script: &str) -> Process {
        self.sandbox.spawn_program(
            SCRIPT,
            &["on", host, "bash", "-o", "pipefail", "-c", script],
        )
    }

    /// Runs a script as the cluster's admin, inside its network.
    pub fn try_sh(&self, script: &str) -> Ran {
        self.spawn_on("head", script).finish()
    }

    /// Runs a script that must succeed as the cluster's admin, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(&format!("set -e\n{script}"))
            .succeeds()
            .stdout
            .trim()
            .into()
    }

    /// Gets an object, or null if there is none. A namespaced one is looked for in `default`,
    /// unless `what` says otherwise.
    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        let printed = self.sh(&format!("kubectl get {what} --ignore-not-found -o json"));
        serde_json::from_str(&printed).unwrap_or_default()
    }

    #[track_caller]
    pub fn items(&self, what: &str) -> Vec<Value> {
        self.get(what)["items"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    }

    pub fn try_apply(&self, object: Value) -> Ran {
        let file = self.sandbox.write("object.json", object.to_string());
        self.try_sh(&format!("kubectl apply -f {file}"))
    }

    /// Applies one of modelcache's custom resources.
    pub fn try_resource(&self, kind: &str, name: &str, spec: Value) -> Ran {
        self.try_apply(json!({
            "apiVersion": "modelcache.dev/v1alpha1",
            "kind": kind,
            "metadata": { "name": name },
            "spec": spec,
        }))
    }

    #[track_caller]
    pub fn patch(&self, what: &str, patch: Value) {
        self.sh(&format!(
            "kubectl patch {what} --type merge --patch '{patch}'"
        ));
    }

    /// Creates a CacheNodeGroup with its cache in `/srv/<name>`, and gives `nodes` its label.
    #[track_caller]
    pub fn group(&self, name: &str, nodes: &[&str], mut spec: Value) {
        spec["storage"]["local"]["path"] = json!(format!("/srv/{name}"));
        spec["storage"]["keepFree"] = json!("1Gi");
        for node in nodes {
            self.label(node, name);
        }
        self.try_resource("CacheNodeGroup", name, spec).succeeds();
    }

    #[track_caller]
    pub fn label(&self, node: &str, group: &str) {
        self.sh(&format!(
            "kubectl label --overwrite node {} modelcache.dev/group={group}",
            node_name(node)
        ));
    }

    /// Pushes `lab/<name>` to the origin, and creates a CachedModel of it. No two tests may use the
    /// same size, because the size determines the weights.
    #[track_caller]
    pub fn cache(&self, name: &str, weight_bytes: usize, groups: &[&str]) -> Model {
        let model = self.sandbox.model(&format!("lab/{name}"), weight_bytes);
        let spec = json!({ "source": format!("hf://lab/{name}"), "nodeGroups": groups });
        self.try_resource("CachedModel", name, spec).succeeds();
        model
    }

    /// Waits until this generation's condition reads like `Ready=True/Cached`, and returns its
    /// message.
    #[track_caller]
    pub fn await_condition(&self, what: &str, wanted: &str) -> String {
        eventually_some(&format!("{what} has {wanted}"), || {
            let object = self.get(what);
            if object["status"]["observedGeneration"] != object["metadata"]["generation"] {
                return None;
            }
            condition(&object, wanted)
        })
    }

    #[track_caller]
    pub fn await_nodes(&self, what: &str, ready: u32, desired: u32) {
        let counts = json!({ "ready": ready, "desired": desired });
        eventually(&format!("{what} has {counts}"), || {
            self.get(what)["status"]["nodes"] == counts
        });
    }

    #[track_caller]
    pub fn daemon_pod(&self, node: &str) -> Value {
        let what = format!(
            "{DAEMONS} --field-selector spec.nodeName={}",
            node_name(node)
        );
        eventually_some("the node has a daemon", || {
            self.items(&what)
                .into_iter()
                .find(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        })
    }

    #[track_caller]
    pub fn restart_daemon(&self, node: &str) {
        let pod = self.daemon_pod(node);
        self.sh(&format!(
            "kubectl -n modelcache delete pod {}",
            text(&pod["metadata"]["name"])
        ));
    }

    /// The log of a node's daemon. It is empty until the container has started.
    #[track_caller]
    pub fn daemon_log(&self, node: &str) -> String {
        let pod = self.daemon_pod(node);
        let name = text(&pod["metadata"]["name"]);
        self.try_sh(&format!("kubectl -n modelcache logs {name}"))
            .stdout
    }

    /// The control plane's writes so far, from the API server's audit log. Leases and reviews do
    /// not count.
    pub fn writes(&self) -> Vec<String> {
        self.audited_writes()
            .into_iter()
            .filter(|write| !write.contains("leases") && !write.contains("reviews"))
            .collect()
    }

    /// Waits until the leader has renewed its Lease this many times, which it does every two
    /// seconds. This measures time by the leader's own progress.
    pub fn await_renewals(&self, count: usize) {
        let renewals = || {
            self.audited_writes()
                .iter()
                .filter(|write| write.contains("leases"))
                .count()
        };
        let before = renewals();
        eventually("the leader has renewed its Lease", || {
            renewals() >= before + count
        });
    }

    /// The verb and URI of each of the control plane's writes, from the audit log.
    fn audited_writes(&self) -> Vec<String> {
        let log = fs::read_to_string(in_lab("head/audit.log")).unwrap();
        let entries = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries
            .map(|entry| format!("{} {}", text(&entry["verb"]), text(&entry["requestURI"])))
            .collect()
    }

    /// Calls a method from `host`. `caller` is what `kubectl create token` takes, or empty for no
    /// token.
    pub fn grpcurl(
        &self,
        host: &str,
        address: &str,
        caller: &str,
        method: &str,
        request: impl std::fmt::Display,
    ) -> Ran {
        let ca = self.sandbox.path("ca.crt");
        self.sh(&format!(
            "kubectl -n modelcache get configmap modelcache-ca \
             -o 'jsonpath={{.data.ca\\.crt}}' > {ca}"
        ));

        let header = if caller.is_empty() {
            "x-none: 1".to_string()
        } else {
            let token = self.sh(&format!("kubectl create token {caller}"));
            format!("authorization: Bearer {token}")
        };
        let line = format!(
            "grpcurl -cacert {ca} -authority modelcache -emit-defaults -H '{header}' \
             -d '{request}' {address} modelcache.{method}"
        );
        self.spawn_on(host, &line).finish()
    }

    /// The address and port of a Service in the namespace `modelcache`.
    pub fn service(&self, name: &str) -> String {
        let spec = self.get(&format!("service -n modelcache {name}"))["spec"].clone();
        format!("{}:{}", text(&spec["clusterIP"]), spec["ports"][0]["port"])
    }

    #[track_caller]
    pub fn lookup(&self, node: &str, name: &str) -> Value {
        self.lookup_as("default", node, json!({ "name": name }))
    }

    /// Calls Lookup through the node-local Service, as a pod of that namespace on that node would.
    ///
    /// It retries until it gets a response, because a daemon reports its models some seconds before
    /// the Service routes to it.
    #[track_caller]
    pub fn lookup_as(&self, namespace: &str, node: &str, request: Value) -> Value {
        let address = self.service("modelcache-node");
        let caller = format!("default -n {namespace} --audience modelcache");
        let method = "v1.NodeCache/Lookup";
        let ran = eventually_some("the node's daemon answers", || {
            let ran = self.grpcurl(node, &address, &caller, method, request.clone());
            if ran.code == Some(0) { Some(ran) } else { None }
        });
        ran.json()
    }
}

/// The block of the manual that follows `<!-- tested: NAME -->`.
pub fn documented(name: &str) -> String {
    let root = PathBuf::from(CHART).join("../..");
    let pages = files_in(&root.join("docs"))
        .into_iter()
        .map(|page| format!("docs/{page}"))
        .chain(["README.md".into()]);
    let manual: String = pages
        .map(|page| fs::read_to_string(root.join(page)).unwrap())
        .collect();

    let marker = format!("<!-- tested: {name} -->\n```");
    let (_, after_marker) = manual.split_once(&marker).unwrap();
    let (_language, rest) = after_marker.split_once('\n').unwrap();
    let (block, _) = rest.split_once("```").unwrap();
    block.into()
}
