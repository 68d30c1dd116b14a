//! The objects that a group becomes.

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{Resource, ResourceExt};
use modelcache_manifest::{Digest, ModelKey};
use serde_json::{Value, json};

use super::{daemon::DaemonSettings, membership::terms};
use crate::kubernetes::{
    Settings,
    names::{
        self, CA, CA_KEY, COMPONENT, DAEMON_ACCOUNT, GROUP, MANAGED_BY, MODEL, PRODUCT, SPEC_HASH,
        STORAGE_CLASS,
    },
    resources::group::CacheNodeGroup,
    watches::{Snapshot, named},
};

pub const CACHE: &str = "/var/cache/modelcache";
pub const SECRETS: &str = "/var/run/modelcache";
const PORT: u16 = 7070;
/// Kubernetes wants a capacity, and enforces none on a local folder.
const TOKEN_CAPACITY: &str = "1Mi";

pub struct Blueprint<'a> {
    pub group: &'a CacheNodeGroup,
    pub daemon: DaemonSettings,
    pub settings: &'a Settings,
}

/// A folder on each node of a group, and the one claim that can mount it.
pub struct Storage<'a> {
    pub group: &'a CacheNodeGroup,
    pub namespace: &'a str,
    pub volume: String,
    pub claim: String,
    pub path: String,
    pub component: &'static str,
    /// Set if this is a reader's view of one model, and not the whole cache.
    pub model: Option<&'a ModelKey>,
}

impl Storage<'_> {
    fn component_and_mode(&self) -> (&str, &str) {
        (
            self.component,
            if self.model.is_some() {
                "ReadOnlyMany"
            } else {
                "ReadWriteMany"
            },
        )
    }

    pub fn volume(&self) -> Value {
        let (component, mode) = self.component_and_mode();
        let mut metadata = metadata(self.group, component, None, &self.volume);
        metadata["annotations"][MODEL] = json!(self.model.map(ToString::to_string));
        json!({
            "metadata": metadata,
            "spec": {
                "capacity": { "storage": TOKEN_CAPACITY },
                "accessModes": [mode],
                // This keeps a pod's fsGroup from changing owners. It does not stop writes: see `read_only`.
                "mountOptions": self.model.map(|_| ["ro"]),
                "persistentVolumeReclaimPolicy": "Retain",
                "storageClassName": STORAGE_CLASS,
                "claimRef": { "namespace": self.namespace, "name": self.claim },
                "local": { "path": self.path },
                "nodeAffinity": { "required": { "nodeSelectorTerms": terms(self.group) } },
            },
        })
    }

    pub fn claim(&self) -> Value {
        let (component, mode) = self.component_and_mode();
        json!({
            "metadata": metadata(self.group, component, Some(self.namespace), &self.claim),
            "spec": {
                "accessModes": [mode],
                "storageClassName": STORAGE_CLASS,
                "volumeName": self.volume,
                "resources": { "requests": { "storage": TOKEN_CAPACITY } },
            },
        })
    }
}

pub fn path_of(volume: &PersistentVolume) -> Option<&str> {
    Some(&volume.spec.as_ref()?.local.as_ref()?.path)
}

/// Where the daemons really write, which differs from the spec while a group is unmanaged.
pub fn root_of<'a>(group: &'a CacheNodeGroup, cluster: &'a Snapshot) -> &'a str {
    let root = named(&cluster.volumes, &names::of_group(&group.name_any())).and_then(path_of);
    root.unwrap_or(group.spec.storage.local.path.trim_end_matches('/'))
}

pub fn labels(group: &CacheNodeGroup, component: &str) -> Value {
    json!({ "app.kubernetes.io/name": PRODUCT, MANAGED_BY: PRODUCT, COMPONENT: component, GROUP: group.name_any() })
}

/// Owned by the group, so that deleting it removes them even while no control plane runs.
pub fn metadata(
    group: &CacheNodeGroup,
    component: &str,
    namespace: Option<&str>,
    name: &str,
) -> Value {
    let owner = json!({
        "apiVersion": CacheNodeGroup::api_version(&()),
        "kind": CacheNodeGroup::kind(&()),
        "name": group.name_any(),
        "uid": group.uid(),
        "controller": true,
    });
    json!({ "name": name, "namespace": namespace, "labels": labels(group, component), "ownerReferences": [owner] })
}

impl Blueprint<'_> {
    fn name(&self) -> String {
        names::of_group(&self.group.name_any())
    }

    pub fn path(&self) -> &str {
        self.group.spec.storage.local.path.trim_end_matches('/')
    }

    /// One volume serves every node of the group, each from its own disk.
    pub fn volume(&self) -> Value {
        self.storage().volume()
    }

    pub fn claim(&self) -> Value {
        self.storage().claim()
    }

    fn storage(&self) -> Storage<'_> {
        let group = self.group;
        let namespace = self.settings.namespace.as_str();
        let path = self.path().into();
        Storage {
            group,
            namespace,
            volume: self.name(),
            claim: self.name(),
            path,
            component: "cache",
            model: None,
        }
    }

    /// Its pods carry a hash of all that they were made for, the volume's path included.
    pub fn daemon_set(&self) -> Value {
        let mut daemon_set = self.unmarked_daemon_set();
        let template = &mut daemon_set["spec"]["template"];
        template["metadata"]["annotations"][SPEC_HASH] =
            json!(Digest::of_fields([&template.to_string(), self.path()]).prefix(16));
        daemon_set
    }

    fn unmarked_daemon_set(&self) -> Value {
        let trust = [
            json!({ "serviceAccountToken": { "audience": PRODUCT, "expirationSeconds": 3600, "path": "token" } }),
            json!({ "configMap": { "name": CA } }),
        ];
        let any_daemon = json!({ "app.kubernetes.io/name": PRODUCT, COMPONENT: "daemon" });
        json!({
            "metadata": metadata(self.group, "daemon", Some(&self.settings.namespace), &self.name()),
            "spec": {
                "selector": { "matchLabels": { COMPONENT: "daemon", GROUP: self.group.name_any() } },
                // A dead node counts as unavailable, and with the default of one it would stop every upgrade.
                "updateStrategy": { "type": "RollingUpdate", "rollingUpdate": { "maxUnavailable": "33%" } },
                "template": {
                    "metadata": { "labels": labels(self.group, "daemon") },
                    "spec": {
                        "serviceAccountName": DAEMON_ACCOUNT,
                        "automountServiceAccountToken": false,
                        "enableServiceLinks": false,
                        "priorityClassName": self.daemon.priority_class_name,
                        "imagePullSecrets": self.settings.daemon.image_pull_secrets,
                        "securityContext": self.daemon.pod_security_context,
                        "tolerations": self.group.spec.tolerations,
                        "affinity": {
                            "nodeAffinity": {
                                "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms(self.group) },
                            },
                            "podAntiAffinity": {
                                "requiredDuringSchedulingIgnoredDuringExecution": [
                                    { "topologyKey": "kubernetes.io/hostname", "labelSelector": { "matchLabels": any_daemon } },
                                ],
                            },
                        },
                        "containers": [self.daemon_container()],
                        "volumes": [
                            { "name": "cache", "persistentVolumeClaim": { "claimName": self.name() } },
                            { "name": "trust", "projected": { "sources": trust.iter().chain(&self.settings.daemon.extra_cas).collect::<Vec<_>>() } },
                        ],
                    },
                },
            },
        })
    }

    fn daemon_container(&self) -> Value {
        let args = [
            "daemon".into(),
            "--in-cluster".into(),
            format!("--listen=:{PORT}"),
            format!(
                "--control-plane=https://{}:7071",
                names::control_plane_host(&self.settings.namespace)
            ),
            format!("--group={}", self.group.name_any()),
            format!("--cache-dir={CACHE}"),
            format!("--tls-ca={SECRETS}/{CA_KEY}"),
            format!("--token-file={SECRETS}/token"),
            format!("--keep-free={}", self.daemon.keep_free),
        ];
        let limits = [
            self.daemon.limit.map(|limit| format!("--limit={limit}")),
            self.daemon
                .per_namespace
                .map(|limit| format!("--per-namespace-limit={limit}")),
            self.daemon
                .scrub_every
                .map(|every| format!("--scrub-every={}", every.as_secs())),
            self.daemon
                .scrub_rate
                .map(|rate| format!("--scrub-rate={}", rate.0)),
            self.daemon
                .origin_rate
                .map(|rate| format!("--origin-bandwidth={}", rate.0)),
            self.daemon
                .peer_rate
                .map(|rate| format!("--peer-bandwidth={}", rate.0)),
        ];
        let own = |name, field| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": field } } });
        let own = [
            own("MODELCACHE_NODE", "spec.nodeName"),
            own("MODELCACHE_ADVERTISE", "status.podIP"),
        ];
        let probe = |period, timeout, failures| {
            let request = json!({ "scheme": "HTTPS", "port": "grpc", "path": "/healthz" });
            json!({ "httpGet": request, "periodSeconds": period, "timeoutSeconds": timeout, "failureThreshold": failures })
        };
        json!({
            "name": "daemon",
            "image": self.daemon.image,
            "imagePullPolicy": self.daemon.image_pull_policy,
            "args": args.into_iter().chain(limits.into_iter().flatten()).collect::<Vec<String>>(),
            "env": own.iter().chain(&self.settings.daemon.env).collect::<Vec<_>>(),
            "ports": [{ "name": "grpc", "containerPort": PORT }],
            "resources": self.daemon.resources,
            // A new daemon has no certificate, and so no answer, until it reaches the control plane.
            "startupProbe": probe(1, 1, 600),
            "readinessProbe": probe(2, 5, 5),
            "livenessProbe": probe(10, 5, 6),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": self.restricted(true),
            "volumeMounts": [{ "name": "cache", "mountPath": CACHE }, { "name": "trust", "mountPath": SECRETS, "readOnly": true }],
        })
    }

    /// Adds what `restricted` needs where the pod's context is silent, and never overrides that.
    pub fn restricted(&self, is_read_only: bool) -> Value {
        let pod = &self.daemon.pod_security_context;
        json!({
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": is_read_only,
            "capabilities": { "drop": ["ALL"] },
            "runAsNonRoot": (pod.run_as_non_root.is_none() && pod.run_as_user != Some(0)).then_some(true),
            "seccompProfile": pod.seccomp_profile.is_none().then(|| json!({ "type": "RuntimeDefault" })),
        })
    }
}
