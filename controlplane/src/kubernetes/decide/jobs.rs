//! The pods of our Jobs, and what all of those share.

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;
use modelcache_manifest::Digest;
use serde_json::{Value, json};

use super::{
    Step, World,
    binding::{help_binding, phase},
    daemon::USER,
    drift,
    objects::{Blueprint, CACHE, Storage, labels},
};
use crate::kubernetes::{
    names::{self, COMPONENT, GROUP, PREPARE_ACCOUNT, SPEC_HASH},
    resources::group::CacheNodeGroup,
    watches::{label, named},
};

pub fn jobs_of<'a>(
    world: &World<'a>,
    group: &CacheNodeGroup,
    component: &str,
) -> impl Iterator<Item = &'a Job> {
    let is_it = move |job: &&Job| {
        label(*job, GROUP) == group.metadata.name.as_deref()
            && label(*job, COMPONENT) == Some(component)
    };
    world.cluster.jobs.iter().map(|job| &**job).filter(is_it)
}

pub fn pods_of<'a>(world: &World<'a>, job: &Job) -> impl Iterator<Item = &'a Pod> {
    world
        .cluster
        .job_pods
        .iter()
        .map(|pod| &**pod)
        .filter(|pod| label(*pod, "job-name") == job.metadata.name.as_deref())
}

pub fn node_of_job(job: &Job) -> Option<&str> {
    job.spec
        .as_ref()?
        .template
        .spec
        .as_ref()?
        .node_name
        .as_deref()
}

/// The condition that says how it ended.
pub fn end_of(job: &Job) -> Option<&k8s_openapi::api::batch::v1::JobCondition> {
    let mut conditions = job
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.find(|it| it.status == "True" && ["Complete", "Failed"].contains(&it.type_.as_str()))
}

/// A folder of the group's nodes, for a pod of the init namespace.
pub fn storage<'a>(
    group: &'a CacheNodeGroup,
    component: &'static str,
    claim: String,
    path: String,
    world: &World<'a>,
) -> Storage<'a> {
    let namespace = world.settings.init_namespace.as_str();
    let volume = names::of_job_volume(&claim);
    Storage {
        group,
        namespace,
        volume,
        claim,
        path,
        component,
        model: None,
    }
}

/// Adds the steps that make it, and returns whether a pod can use it.
pub fn provide(storage: &Storage, world: &World, steps: &mut Vec<Step>) -> bool {
    let volume = named(&world.cluster.volumes, &storage.volume);
    let claim = named(&world.cluster.job_claims, &storage.claim);
    let is_bound = claim.and_then(phase) == Some("Bound");
    steps.extend(drift::apply(storage.volume(), volume));
    steps.extend(drift::apply(storage.claim(), claim));
    steps.extend(
        volume
            .zip(claim)
            .filter(|_| !is_bound)
            .and_then(|(volume, claim)| help_binding(volume, claim)),
    );
    is_bound
}

impl Blueprint<'_> {
    /// `spec` goes over what every Job has. A mesh's sidecar would keep the Job from ending, so each is told to stay out.
    pub fn job_pod(&self, component: &str, mut container: Value, mut spec: Value) -> Value {
        container["name"] = json!(component);
        container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
        let shared = json!({
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": self.settings.daemon.image_pull_secrets,
            "tolerations": self.group.spec.tolerations,
            "containers": [container],
        });
        for (field, value) in shared.as_object().into_iter().flatten() {
            if spec[field].is_null() {
                spec[field] = value.clone();
            }
        }
        let mut labels = labels(self.group, component);
        labels["sidecar.istio.io/inject"] = json!("false");
        labels["istio.io/dataplane-mode"] = json!("none");
        labels["kuma.io/sidecar-injection"] = json!("disabled");
        let annotations = json!({
            "sidecar.istio.io/inject": "false",
            "linkerd.io/inject": "disabled",
            "consul.hashicorp.com/connect-inject": "false",
            SPEC_HASH: Digest::of(spec.to_string()).prefix(16),
        });
        json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": spec })
    }

    /// Our own image, on the whole cache folder. It bypasses the scheduler, so it must fit on a node that is full.
    fn chore(&self, component: &str, args: Vec<String>, security: Value, mut spec: Value) -> Value {
        let container = json!({
            "image": self.daemon.image,
            "imagePullPolicy": self.daemon.image_pull_policy,
            "args": args,
            "resources": { "requests": { "cpu": "0", "memory": "0" }, "limits": { "memory": "256Mi" } },
            "securityContext": security,
            "volumeMounts": [{ "name": "cache", "mountPath": CACHE }],
        });
        spec["priorityClassName"] = json!(self.daemon.priority_class_name);
        self.job_pod(component, container, spec)
    }

    /// The one pod of ours that runs as root and has a hostPath.
    pub fn prepare_pod(&self, node: &str) -> Value {
        let pod = &self.daemon.pod_security_context;
        let mut args = vec![
            "prepare".into(),
            CACHE.into(),
            format!("--uid={}", pod.run_as_user.unwrap_or(USER)),
        ];
        // With neither, the platform assigns a group, and the kubelet applies it.
        args.extend(
            pod.fs_group
                .or(pod.run_as_group)
                .map(|group| format!("--gid={group}")),
        );
        let security = json!({
            "runAsUser": 0,
            "runAsNonRoot": false,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"], "add": ["CHOWN", "FOWNER", "FSETID"] },
            "seccompProfile": { "type": "RuntimeDefault" },
            "seLinuxOptions": { "type": "spc_t" },
        });
        let volume = json!({ "name": "cache", "hostPath": { "path": self.path(), "type": "DirectoryOrCreate" } });
        self.chore(
            "prepare",
            args,
            security,
            json!({ "nodeName": node, "serviceAccountName": PREPARE_ACCOUNT, "volumes": [volume] }),
        )
    }

    pub fn purge_pod(&self, node: &str, claim: &str) -> Value {
        let volume = json!({ "name": "cache", "persistentVolumeClaim": { "claimName": claim } });
        let spec = json!({ "nodeName": node, "securityContext": self.daemon.pod_security_context, "volumes": [volume] });
        self.chore(
            "purge",
            vec!["purge".into(), CACHE.into()],
            self.restricted(true),
            spec,
        )
    }

    /// A Job cannot be changed, so its name stands for all that it does. It becomes a label, of 63 bytes at most.
    pub fn name_of_chore(
        &self,
        component: &str,
        node: &impl ResourceExt,
        template: &Value,
    ) -> String {
        let hash = Digest::of_fields([
            template.to_string(),
            node.uid().unwrap_or_default(),
            self.group.uid().unwrap_or_default(),
        ]);
        modelcache_manifest::Name::slug(
            &format!("{component}-{}", node.name_any()),
            &hash.prefix(10),
        )
        .into()
    }
}
