//! Builds the Job that uploads a volume's files. Its pod passes Pod Security `restricted`.

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod, Toleration},
};
use modelcache_manifest::{Digest, Name, Result, VolumeSource};
use serde_json::{Value, json};

use crate::{
    kubernetes::{
        api::without_blanks,
        cluster::object::node_of,
        names::{self, APP_NAME, CA, CA_KEY, COMPONENT, MODEL, PRODUCT},
        objects::pod::{TRUST_PATH, literal},
        settings::Settings,
        webhook::WaitSettings,
    },
    model::Model,
};

/// The audience of the Job's token. Nothing but an upload accepts it.
pub const AUDIENCE: &str = "modelcache-upload";
const MOUNT_PATH: &str = "/volume";
/// An ended Job stays this long. So does the error of one that has failed.
const KEPT_SECONDS: i32 = 300;
const DEADLINE_SECONDS: i32 = 24 * 3600;

pub struct ReaderJob<'a> {
    pub model: &'a Model,
    pub volume: &'a VolumeSource,
    pub claim: &'a PersistentVolumeClaim,
    /// A pod that has the claim mounted.
    pub user_pod: Option<Pod>,
    pub read_as: Option<i64>,
    pub image: WaitSettings,
    /// Those of the model's group.
    pub tolerations: Vec<Toleration>,
    pub settings: &'a Settings,
}

/// The name changes with all that makes the model resolve again.
pub fn job_name(model: &Model) -> String {
    let key = model.resolution_key().map(String::from).unwrap_or_default();
    let hash = Digest::of_fields([&model.uid, &key]);
    Name::slug(
        &format!("modelcache-read-{}", model.key.name),
        &hash.prefix(10),
    )
    .into()
}

impl ReaderJob<'_> {
    pub fn build(&self) -> Result<Job> {
        let key = &self.model.key;
        let kind = if key.is_cluster_wide() {
            "ClusterCachedModel"
        } else {
            "CachedModel"
        };
        let labels = json!({
            APP_NAME: PRODUCT,
            COMPONENT: "volume-reader",
            "sidecar.istio.io/inject": "false",
        });
        let job = json!({
            "metadata": {
                "name": job_name(self.model),
                "labels": labels,
                "annotations": { MODEL: key.to_string() },
                "ownerReferences": [{
                    "apiVersion": "modelcache.dev/v1alpha1",
                    "kind": kind,
                    "name": key.name,
                    "uid": self.model.uid,
                }],
            },
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": DEADLINE_SECONDS,
                "ttlSecondsAfterFinished": KEPT_SECONDS,
                "template": {
                    // A mesh's sidecar would keep the Job from ending.
                    "metadata": {
                        "labels": labels,
                        "annotations": { "linkerd.io/inject": "disabled" },
                    },
                    "spec": self.pod()?,
                },
            },
        });
        Ok(serde_json::from_value(without_blanks(job)).expect("it has the fields of a Job"))
    }

    fn pod(&self) -> Result<Value> {
        let user_spec = self.user_pod.as_ref().and_then(|pod| pod.spec.as_ref());
        let tolerations = user_spec
            .and_then(|spec| spec.tolerations.as_ref())
            .into_iter()
            .flatten();
        let pull_secrets = self
            .image
            .pull_secrets
            .iter()
            .map(|name| json!({ "name": name }));
        Ok(json!({
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": Vec::from_iter(pull_secrets),
            "affinity": self.affinity(),
            "tolerations": Vec::from_iter(tolerations.chain(&self.tolerations)),
            "securityContext": self.security_context(),
            "containers": [self.container()?],
            "volumes": [
                { "name": "volume", "persistentVolumeClaim": {
                    "claimName": self.volume.claim,
                    "readOnly": true,
                } },
                { "name": "trust", "projected": { "sources": [
                    { "serviceAccountToken": { "audience": AUDIENCE, "path": "token" } },
                    { "configMap": { "name": CA } },
                ] } },
            ],
        }))
    }

    /// A volume that only one node can have is read on the node that has it.
    fn affinity(&self) -> Option<Value> {
        let modes = self.claim.spec.as_ref()?.access_modes.as_ref()?;
        if modes.iter().any(|mode| mode == "ReadWriteMany") {
            return None;
        }

        let node = node_of(self.user_pod.as_ref()?)?;
        let is_node = json!({ "key": "metadata.name", "operator": "In", "values": [node] });
        let required = json!({ "nodeSelectorTerms": [{ "matchFields": [is_node] }] });
        let affinity = json!({ "requiredDuringSchedulingIgnoredDuringExecution": required });
        Some(json!({ "nodeAffinity": affinity }))
    }

    /// It reads as the pod that uses the volume, since that has probably written the files. It has
    /// no `fsGroup`, with which a kubelet may change their owner.
    fn security_context(&self) -> Value {
        let spec = self.user_pod.as_ref().and_then(|pod| pod.spec.as_ref());
        let of_pod = spec
            .and_then(|spec| spec.security_context.clone())
            .unwrap_or_default();
        let of_container = spec
            .and_then(|spec| spec.containers.first()?.security_context.clone())
            .unwrap_or_default();

        let user = of_container
            .run_as_user
            .or(of_pod.run_as_user)
            .filter(|user| *user != 0);
        let groups = of_pod
            .supplemental_groups
            .into_iter()
            .flatten()
            .chain(of_pod.fs_group);
        json!({
            "runAsNonRoot": true,
            "runAsUser": self.read_as.or(user),
            "runAsGroup": of_container.run_as_group.or(of_pod.run_as_group),
            "supplementalGroups": Vec::from_iter(groups),
            "seLinuxOptions": of_pod.se_linux_options,
            "seccompProfile": { "type": "RuntimeDefault" },
        })
    }

    fn container(&self) -> Result<Value> {
        let args: Vec<_> = self.args()?.iter().map(|arg| literal(arg)).collect();
        Ok(json!({
            "name": "read",
            "image": self.image.image,
            "imagePullPolicy": "IfNotPresent",
            "args": args,
            "resources": {
                "requests": { "cpu": "100m", "memory": "128Mi" },
                "limits": { "cpu": "2", "memory": "512Mi" },
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                { "name": "volume", "mountPath": MOUNT_PATH, "readOnly": true },
                { "name": "trust", "mountPath": TRUST_PATH, "readOnly": true },
            ],
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
            },
        }))
    }

    fn args(&self) -> Result<Vec<String>> {
        let request = self.model.spec.request()?;
        let host = names::control_plane_host(&self.settings.namespace);
        let mut args = vec![
            "read-volume".into(),
            MOUNT_PATH.into(),
            format!("--name={}", self.model.key.name),
            format!("--namespace={}", self.model.key.namespace),
            format!("--control-plane=https://{host}:7071"),
            format!("--tls-ca={TRUST_PATH}/{CA_KEY}"),
            format!("--token-file={TRUST_PATH}/token"),
        ];
        args.extend(self.volume.path.iter().map(|path| format!("--path={path}")));

        // With `unpack`, the filters apply to what is in the archive.
        if !request.unpack {
            args.extend(
                request
                    .selection
                    .include()
                    .iter()
                    .map(|glob| format!("--include={glob}")),
            );
            args.extend(
                request
                    .selection
                    .exclude()
                    .iter()
                    .map(|glob| format!("--exclude={glob}")),
            );
        }
        Ok(args)
    }
}
