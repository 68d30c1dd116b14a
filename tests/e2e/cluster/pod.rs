//! Builds, runs and inspects the pods that stand in for inference servers. All of them meet the
//! `restricted` Pod Security Standard.

use std::collections::BTreeSet;

use super::lab::*;
use crate::harness::*;

/// A pod's manifest.
pub struct Pod(pub Value);

impl Pod {
    /// A pod that idles. `id` is a name, or `namespace/name`. Its container exits when the file
    /// /tmp/stop appears, and is then restarted.
    pub fn new(id: &str) -> Self {
        let (namespace, name) = id.split_once('/').unwrap_or(("default", id));
        let script = "trap exit TERM; until rm /tmp/stop 2>/dev/null; do sleep 0.1; done";
        Self(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name, "namespace": namespace },
            "spec": {
                "terminationGracePeriodSeconds": 1,
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": 1234,
                    "seccompProfile": { "type": "RuntimeDefault" },
                },
                "containers": [{
                    "name": "app",
                    "image": "lab.local/busybox:1",
                    "command": ["sh", "-c", script],
                    "securityContext": {
                        "allowPrivilegeEscalation": false,
                        "capabilities": { "drop": ["ALL"] },
                    },
                    "volumeMounts": [{ "name": "tmp", "mountPath": "/tmp" }],
                }],
                "volumes": [{ "name": "tmp", "emptyDir": {} }],
            },
        }))
    }

    /// Asks the webhook to mount these models.
    pub fn labelled(mut self, models: &str) -> Self {
        self.0["metadata"]["labels"]["modelcache.dev/inject"] = json!("true");
        self.0["metadata"]["annotations"]["modelcache.dev/models"] = json!(models);
        self
    }

    /// Asks the webhook to mount these collections.
    pub fn with_collections(mut self, collections: &str) -> Self {
        self.0["metadata"]["labels"]["modelcache.dev/inject"] = json!("true");
        self.0["metadata"]["annotations"]["modelcache.dev/collections"] = json!(collections);
        self
    }

    /// Mounts a claim at /model, without asking for read-only.
    pub fn claiming(self, claim: &str, sub_path: &str) -> Self {
        let volume = json!({ "name": "model", "persistentVolumeClaim": { "claimName": claim } });
        let mount = json!({ "name": "model", "mountPath": "/model", "subPath": sub_path });
        self.mounting(volume, mount)
    }

    /// Sets `readOnly` on the volume that was added last.
    pub fn read_only(mut self) -> Self {
        let volumes = self.0["spec"]["volumes"].as_array_mut().unwrap();
        volumes.last_mut().unwrap()["persistentVolumeClaim"]["readOnly"] = json!(true);
        self
    }

    /// Runs as the daemon's user, who owns the models' files.
    pub fn with_owners_user(mut self) -> Self {
        self.0["spec"]["securityContext"]["runAsUser"] = json!(65532);
        self
    }

    pub fn mounting(mut self, volume: Value, mount: Value) -> Self {
        self.0["spec"]["volumes"]
            .as_array_mut()
            .unwrap()
            .push(volume);
        self.0["spec"]["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap()
            .push(mount);
        self
    }

    pub fn on(mut self, node: &str) -> Self {
        self.0["spec"]["nodeSelector"]["kubernetes.io/hostname"] = json!(node);
        self
    }

    /// Makes the container first print the SHA-256 of each file in `folder`.
    pub fn reporting(mut self, folder: &str) -> Self {
        let script = &mut self.0["spec"]["containers"][0]["command"][2];
        *script = json!(format!(
            "cd {folder}; find . -type f | xargs sha256sum; {}",
            text(script)
        ));
        self
    }

    /// Mounts this machine's curl, Python and other tools through read-only volumes, because the
    /// cluster cannot pull an image that has them.
    pub fn with_tools(mut self, lab: &Lab) -> Self {
        // The script prints the folder of hf's Python, and then the folders to mount.
        let printed = lab.sh(concat!(
            r#"tools=$(dirname "$(dirname "$(command -v hf)")"); "#,
            r#"python=$(dirname "$(readlink -f "$(command -v hf)")")/python
               printf '%s\n' "$(dirname "$python")" "$tools" "#,
            r#""$("$python" -c 'import sys; print(sys.base_prefix)')" /usr /lib $(ls -d /lib64)"#,
        ));
        let (bin, folders) = printed.split_once('\n').unwrap();
        let folders: BTreeSet<_> = folders.lines().collect();

        for (index, folder) in folders.iter().enumerate() {
            let name = format!("tools-{index}");
            create_host_path_claim(lab, &name, folder);
            let claim = json!({ "claimName": name, "readOnly": true });
            let volume = json!({ "name": name, "persistentVolumeClaim": claim });
            let mount = json!({ "name": name, "mountPath": folder, "readOnly": true });
            self = self.mounting(volume, mount);
        }

        let path = format!("/bin:{bin}:{}", lab.sandbox.variables["PATH"]);
        self.0["spec"]["containers"][0]["env"] = json!([
            { "name": "PATH", "value": path },
            { "name": "HOME", "value": "/tmp" },
            { "name": "HF_HUB_DISABLE_UPDATE_CHECK", "value": "1" },
        ]);
        self
    }
}

/// Creates a PersistentVolume for a folder of the host, and a claim of the same name for it.
fn create_host_path_claim(lab: &Lab, name: &str, folder: &str) {
    let common = json!({ "accessModes": ["ReadOnlyMany"], "storageClassName": "tools" });

    let mut volume = common.clone();
    volume["capacity"] = json!({ "storage": "1" });
    volume["hostPath"] = json!({ "path": folder });

    let mut claim = common;
    claim["volumeName"] = json!(name);
    claim["resources"] = json!({ "requests": { "storage": "1" } });

    for (kind, spec) in [
        ("PersistentVolume", volume),
        ("PersistentVolumeClaim", claim),
    ] {
        let object = json!({
            "apiVersion": "v1",
            "kind": kind,
            "metadata": { "name": name },
            "spec": spec,
        });
        lab.try_apply(object).succeeds();
    }
}

/// The arguments with which kubectl selects the pod.
fn kubectl_args(id: &str) -> String {
    let (namespace, name) = id.split_once('/').unwrap_or(("default", id));
    format!("{name} -n {namespace}")
}

impl Lab {
    /// Creates a namespace that enforces `restricted` and has the label `team=<name>`.
    pub fn namespace(&self, name: &str) {
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted", "team": name });
        let namespace = json!({
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": { "name": name, "labels": labels },
        });
        self.try_apply(namespace).succeeds();

        eventually("it has its account", || {
            !self
                .get(&format!("serviceaccount default -n {name}"))
                .is_null()
        });
    }

    /// Creates a pod, and returns kubectl's warnings.
    #[track_caller]
    pub fn create(&self, pod: Pod) -> String {
        self.try_apply(pod.0).succeeds().stderr
    }

    /// Creates a Deployment of the pod's name. It ends no old pod before a new one is ready.
    #[track_caller]
    pub fn deploy(&self, pod: Pod, replicas: u32) {
        let Pod(mut pod) = pod;
        let name = pod["metadata"]["name"].clone();
        pod["metadata"]["labels"]["app"] = name.clone();
        self.try_apply(json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": { "name": name },
            "spec": {
                "replicas": replicas,
                "selector": { "matchLabels": { "app": name } },
                "strategy": { "rollingUpdate": { "maxUnavailable": 0, "maxSurge": "100%" } },
                "template": { "metadata": pod["metadata"], "spec": pod["spec"] },
            },
        }))
        .succeeds();
    }

    /// Waits until a Deployment has rolled out, and returns the names of its pods.
    #[track_caller]
    pub fn await_rollout(&self, name: &str) -> Vec<String> {
        self.sh(&format!(
            "kubectl rollout status deployment {name} --timeout 200s"
        ));
        let mut pods = self.items(&format!("pods -l app={name}"));
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        assert!(!pods.is_empty());
        pods.iter()
            .map(|pod| text(&pod["metadata"]["name"]).into())
            .collect()
    }

    /// Creates a pod in a dry run, which prints it as it would be stored.
    pub fn try_out(&self, pod: Pod) -> Ran {
        let file = self.sandbox.write("pod.json", pod.0.to_string());
        self.try_sh(&format!(
            "kubectl create --dry-run=server -o json -f {file}"
        ))
    }

    pub fn pod(&self, id: &str) -> Value {
        self.get(&format!("pod {}", kubectl_args(id)))
    }

    #[track_caller]
    pub fn await_running(&self, id: &str) -> Value {
        let is_running =
            |pod: &Value| pod["status"]["containerStatuses"][0]["state"]["running"].is_object();
        eventually_some(&format!("{id} runs"), || {
            Some(self.pod(id)).filter(is_running)
        })
    }

    pub fn exec(&self, id: &str, script: &str) -> Ran {
        let pod = kubectl_args(id);
        let name = format!("script-{:08x}", fastrand::u32(..));
        let file = self.sandbox.write(&name, script);
        self.try_sh(&format!("kubectl exec -i -c app {pod} -- sh -e < {file}"))
    }

    pub fn log(&self, id: &str, container: &str) -> String {
        self.try_sh(&format!("kubectl logs -c {container} {}", kubectl_args(id)))
            .stdout
    }

    /// Waits until the pod runs, and checks that it reads the model's weights in `folder`.
    #[track_caller]
    pub fn assert_reads(&self, id: &str, folder: &str, model: &Model) {
        self.await_running(id);
        let ran = self.exec(id, &format!("sha256sum {folder}/{WEIGHTS}"));
        assert_says(&ran.succeeds().stdout, &[model.weights.sha256()]);
    }

    #[track_caller]
    pub fn restart_container(&self, id: &str) {
        let restarts =
            || self.await_running(id)["status"]["containerStatuses"][0]["restartCount"].as_u64();
        let before = restarts();
        self.exec(id, "touch /tmp/stop");
        eventually("it has restarted", || restarts() > before);
    }

    /// Refreshes a model, and returns the revision that it then resolves to.
    pub fn refresh(&self, model: &str) -> String {
        let target = || self.get(&format!("cmodel {model}"))["status"]["targetRevision"].clone();
        let before = target();
        self.sh(&format!(
            "kubectl annotate --overwrite cmodel {model} modelcache.dev/refresh=$RANDOM"
        ));
        text(&eventually_some("it has resolved anew", || {
            Some(target()).filter(|now| *now != before)
        }))
        .into()
    }

    pub fn await_revision(&self, model: &str, revision: &str) {
        eventually("the revision serves", || {
            self.revision(&format!("cmodel {model}")) == revision
        });
    }

    /// The revision in a model's status. `model` is like `cmodel NAME`.
    pub fn revision(&self, model: &str) -> String {
        text(&self.get(model)["status"]["revision"]).into()
    }
}
