//! Builds and inspects pods that have a compile cache.

use std::path::PathBuf;

use super::{lab::*, pod::Pod};
use crate::harness::*;

const TORCH_SERVER: &str = include_str!("torch_server.py");
/// What a stand-in for a server does at its start. Its kernel is the name of the pod that made it,
/// and is as private as those of NVIDIA's driver.
pub const COMPILE: &str = r#"test -e $CUDA_CACHE_PATH/kernel ||
    (umask 077; mkdir -p $CUDA_CACHE_PATH; hostname > $CUDA_CACHE_PATH/kernel)"#;

impl Pod {
    /// Asks for a compile cache, and runs `script` first. The pod is Ready once that has succeeded.
    pub fn compiling(mut self, label: &str, script: &str) -> Self {
        self.0["metadata"]["annotations"]["modelcache.dev/compile-cache"] = json!(label);
        let server = self.server();
        let idle = text(&server["command"][2]);
        server["command"][2] = json!(format!("({script}) && touch /tmp/ready; {idle}"));
        server["startupProbe"] = json!({
            "exec": { "command": ["test", "-e", "/tmp/ready"] },
            "periodSeconds": 1,
            "timeoutSeconds": 30,
            "failureThreshold": 600,
        });
        self
    }

    /// Runs `torch_server.py` with the real PyTorch, g++ and ninja.
    pub fn compiling_with_torch(self, lab: &Lab, label: &str) -> Self {
        let python = lab.sh(r#"readlink -f "$(command -v torch-python)""#);
        let script = format!(r#"{python} -c "$TORCH_SERVER""#);
        let mut pod = self.with_tools(lab).compiling(label, &script);
        pod.set_variable("TORCH_SERVER", TORCH_SERVER);
        pod
    }

    pub fn server(&mut self) -> &mut Value {
        &mut self.0["spec"]["containers"][0]
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        let mut variables = self.server()["env"].as_array().cloned().unwrap_or_default();
        variables.push(json!({ "name": name, "value": value }));
        self.server()["env"] = json!(variables);
    }

    pub fn with_spec(mut self, field: &str, value: Value) -> Self {
        self.0["spec"][field] = value;
        self
    }
}

impl Lab {
    /// Waits until the pod's server runs, and returns the report on the filling of its folder.
    #[track_caller]
    pub fn restored(&self, id: &str) -> Value {
        report_of(&self.await_running(id))
    }

    /// Checks the result of a pod's start, and what its event says.
    #[track_caller]
    pub fn assert_start(&self, id: &str, result: &str, parts: &[&str]) {
        let report = self.restored(id);
        assert_eq!(report["result"], result, "{id}: {report}");
        let reason = format!("CompileCache{result}");
        assert_says(&self.await_pod_event(id, &reason), parts);
    }

    /// Returns the event's message.
    #[track_caller]
    pub fn await_pod_event(&self, id: &str, reason: &str) -> String {
        self.await_event_of(&self.pod(id), reason)
    }

    #[track_caller]
    pub fn await_event_of(&self, object: &Value, reason: &str) -> String {
        let uid = text(&object["metadata"]["uid"]);
        let events = format!("events -A --field-selector involvedObject.uid={uid},reason={reason}");
        let what = format!("{} has the event {reason}", object["metadata"]["name"]);
        let event = eventually_some(&what, || self.items(&events).pop());
        text(&event["message"]).into()
    }

    /// Creates a pod, waits until it has saved its kernels, and returns their CompileCache.
    #[track_caller]
    pub fn save_kernels(&self, pod: Pod) -> Value {
        let name = text(&pod.0["metadata"]["name"]).to_owned();
        let namespace = text(&pod.0["metadata"]["namespace"]).to_owned();
        self.create(pod);
        self.await_saved(&format!("{namespace}/{name}"))
    }

    #[track_caller]
    pub fn await_saved(&self, id: &str) -> Value {
        let message = self.await_pod_event(id, "CompileCacheSaved");
        let mut words = message.split([' ', ',']);
        let name = words.find(|word| word.starts_with("compile-")).unwrap();
        let namespace = id.split_once('/').map_or("default", |(it, _)| it);
        self.get(&format!("compilecache {name} -n {namespace}"))
    }

    /// Waits until the pod is Ready, and returns the name of the pod that made its kernel.
    #[track_caller]
    pub fn kernel_of(&self, id: &str) -> String {
        self.await_server(id);
        let ran = self.exec(id, "cat $CUDA_CACHE_PATH/kernel");
        ran.succeeds().stdout.trim().into()
    }

    #[track_caller]
    pub fn await_server(&self, id: &str) {
        eventually(&format!("{id} is Ready"), || {
            let status = self.pod(id)["status"].clone();
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
        });
    }

    /// What `torch_server.py` has printed.
    #[track_caller]
    pub fn torch_report(&self, id: &str) -> Value {
        let log = eventually_some("the model has run", || {
            Some(self.log(id, "app")).filter(|log| log.contains("{\"") || log.contains("Traceback"))
        });
        let report = log.lines().find_map(|line| serde_json::from_str(line).ok());
        report.unwrap_or_else(|| panic!("{log}"))
    }
}

pub fn report_of(pod: &Value) -> Value {
    let statuses = pod["status"]["initContainerStatuses"].as_array().unwrap();
    let restore = statuses
        .iter()
        .find(|it| it["name"] == "modelcache-restore");
    serde_json::from_str(text(&restore.unwrap()["state"]["terminated"]["message"])).unwrap()
}

/// Where a node has the archive of a CompileCache, once it does.
pub fn archive_on(node: &str, group: &str, cache: &Value) -> PathBuf {
    let namespace = text(&cache["metadata"]["namespace"]);
    let name = text(&cache["metadata"]["name"]);
    let path = format!("/srv/{group}/models/{namespace}/_{name}/current/cache.tar");
    on_disk(node, &path)
}
