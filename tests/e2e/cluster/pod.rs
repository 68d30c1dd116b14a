//! Inference pods, as the tests make them. All of them pass `restricted`.

use super::lab::*;
use crate::harness::*;

pub struct Pod(pub Value);

impl Pod {
    /// `id` is a name, or `namespace/name`. It ends when the file /tmp/stop appears, and is then restarted.
    pub fn new(id: &str) -> Self {
        let (namespace, name) = id.split_once('/').unwrap_or(("default", id));
        Self(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name, "namespace": namespace },
            "spec": {
                "terminationGracePeriodSeconds": 1,
                "securityContext": { "runAsNonRoot": true, "runAsUser": 1234, "seccompProfile": { "type": "RuntimeDefault" } },
                "containers": [{
                    "name": "app",
                    "image": "lab.local/busybox:1",
                    "command": ["sh", "-c", "trap exit TERM; until rm /tmp/stop 2>/dev/null; do sleep 0.1; done"],
                    "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
                    "volumeMounts": [{ "name": "tmp", "mountPath": "/tmp" }],
                }],
                "volumes": [{ "name": "tmp", "emptyDir": {} }],
            },
        }))
    }

    pub fn labelled(mut self, models: &str) -> Self {
        self.0["metadata"]["labels"]["modelcache.dev/inject"] = json!("true");
        self.0["metadata"]["annotations"]["modelcache.dev/models"] = json!(models);
        self
    }

    /// At /model. It does not ask for read-only.
    pub fn claiming(self, claim: &str, sub_path: &str) -> Self {
        let volume = json!({ "name": "model", "persistentVolumeClaim": { "claimName": claim } });
        self.mounting(
            volume,
            json!({ "name": "model", "mountPath": "/model", "subPath": sub_path }),
        )
    }

    /// Sets `readOnly` on the volume that was added last.
    pub fn read_only(mut self) -> Self {
        let volumes = self.0["spec"]["volumes"].as_array_mut().unwrap();
        volumes.last_mut().unwrap()["persistentVolumeClaim"]["readOnly"] = json!(true);
        self
    }

    /// As the daemon's user, who owns the models' files.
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

    /// Its first act is to list and hash what it was given.
    pub fn reporting(mut self, folder: &str) -> Self {
        let script = &mut self.0["spec"]["containers"][0]["command"][2];
        *script = json!(format!(
            "cd {folder}; find . -type f | xargs sha256sum; {}",
            text(script)
        ));
        self
    }

    /// No image with curl or Python can be pulled here, so it gets the machine's, through read-only volumes.
    pub fn with_tools(mut self, lab: &Lab) -> Self {
        let folders = lab.sh(
            r#"tools=$(dirname "$(dirname "$(command -v hf)")"); python=$(dirname "$(readlink -f "$(command -v hf)")")/python
               printf '%s\n' "$(dirname "$python")" "$tools" "$("$python" -c 'import sys; print(sys.base_prefix)')" /usr /lib /lib64"#,
        );
        let (bin, folders) = folders.split_once('\n').unwrap();
        let folders: std::collections::BTreeSet<_> = folders.lines().collect();
        for (index, folder) in folders.iter().enumerate() {
            let name = format!("tools-{index}");
            let mut spec = json!({ "accessModes": ["ReadOnlyMany"], "storageClassName": "tools" });
            let mut volume = spec.clone();
            volume["capacity"] = json!({ "storage": "1" });
            volume["hostPath"] = json!({ "path": folder });
            spec["volumeName"] = json!(name);
            spec["resources"] = json!({ "requests": { "storage": "1" } });
            for (kind, spec) in [
                ("PersistentVolume", volume),
                ("PersistentVolumeClaim", spec),
            ] {
                lab.try_apply(json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name }, "spec": spec }))
                    .succeeds();
            }
            let volume = json!({ "name": name, "persistentVolumeClaim": { "claimName": name, "readOnly": true } });
            self = self.mounting(
                volume,
                json!({ "name": name, "mountPath": folder, "readOnly": true }),
            );
        }
        let path = format!("/bin:{bin}:{}", lab.sandbox.variables["PATH"]);
        self.0["spec"]["containers"][0]["env"] =
            json!([{ "name": "PATH", "value": path }, { "name": "HOME", "value": "/tmp" }]);
        self
    }
}

/// What kubectl takes to name the pod.
fn named(id: &str) -> String {
    let (namespace, name) = id.split_once('/').unwrap_or(("default", id));
    format!("{name} -n {namespace}")
}

impl Lab {
    /// It enforces `restricted`, and has the label `team=<name>`.
    pub fn namespace(&self, name: &str) {
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted", "team": name });
        self.try_apply(
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } }),
        )
        .succeeds();
        eventually("it has its account", || {
            !self
                .get(&format!("serviceaccount default -n {name}"))
                .is_null()
        });
    }

    /// Returns what kubectl warned of.
    #[track_caller]
    pub fn create(&self, pod: Pod) -> String {
        self.try_apply(pod.0).succeeds().stderr
    }

    /// A dry run, which prints the pod as it would be stored.
    pub fn try_out(&self, pod: Pod) -> Ran {
        let file = self.sandbox.write("pod.json", pod.0.to_string());
        self.try_sh(&format!(
            "kubectl create --dry-run=server -o json -f {file}"
        ))
    }

    pub fn pod(&self, id: &str) -> Value {
        self.get(&format!("pod {}", named(id)))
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
        self.try_sh(&format!(
            "kubectl exec -i -c app {} -- sh -e < {}",
            named(id),
            self.sandbox.write("script", script)
        ))
    }

    pub fn log(&self, id: &str, container: &str) -> String {
        self.try_sh(&format!("kubectl logs -c {container} {}", named(id)))
            .stdout
    }

    /// Waits until the pod runs.
    #[track_caller]
    pub fn assert_reads(&self, id: &str, folder: &str, model: &Model) {
        self.await_running(id);
        assert_says(
            &self
                .exec(id, &format!("sha256sum {folder}/{WEIGHTS}"))
                .succeeds()
                .stdout,
            &[model.weights.sha256()],
        );
    }

    #[track_caller]
    pub fn restart_container(&self, id: &str) {
        let restarts =
            || self.await_running(id)["status"]["containerStatuses"][0]["restartCount"].as_u64();
        let before = restarts();
        self.exec(id, "touch /tmp/stop");
        eventually("it has restarted", || restarts() > before);
    }

    pub fn revision(&self, model: &str) -> String {
        text(&self.get(model)["status"]["revision"]).into()
    }
}
