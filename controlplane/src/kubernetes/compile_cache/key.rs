//! Completes a pod's key with its models and its node, and compares keys. No I/O.

use std::collections::BTreeSet;

use kube::ResourceExt;
use modelcache_manifest::{Digest, Error, ModelKey, Name, Reason, Result};

use super::pod::CompilePod;
use crate::{
    kubernetes::{
        cluster::{membership::GroupMember, object::label, usage, view::ClusterView},
        controllers::model::{collection, placement::allows},
        crds::compile_cache::CompileKey,
    },
    policy::condition::name_some,
};

/// The labels by which device plugins, clouds and autoscalers name a node's GPU.
const GPU_LABELS: [&str; 8] = [
    "nvidia.com/gpu.product",
    "amd.com/gpu.device-id",
    "amd.com/gpu.product-name",
    "gpu.intel.com/product",
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-tpu-accelerator",
    "k8s.amazonaws.com/accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
];
/// It stands for the GPU on a node that has none of those.
const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
const DRIVER_LABELS: [&str; 6] = [
    "nvidia.com/cuda.driver-version.full",
    "nvidia.com/cuda.driver.major",
    "nvidia.com/cuda.driver.minor",
    "nvidia.com/cuda.driver.rev",
    "amd.com/gpu.driver-version",
    "cloud.google.com/gke-gpu-driver-version",
];

/// The parts of a key that a node decides.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    processor: String,
    gpu: String,
    driver: String,
}

/// A pod's key, and the group of its node.
#[derive(Clone, Debug, PartialEq)]
pub struct Located {
    pub key: CompileKey,
    pub group: Name,
}

/// Finds the revision that a pod of a group gets for a `subPath` of a model.
pub type FindRevision<'a> = &'a dyn Fn(&ModelKey, &Name, &str) -> Option<String>;

impl Hardware {
    /// It is `None` until the node's daemon has stated its processor.
    pub fn of(member: &GroupMember, view: &ClusterView) -> Option<Self> {
        let labels = |names: &[&str]| {
            let pair = |name: &&str| Some(format!("{name}={}", label(&*member.node, name)?));
            Vec::from_iter(names.iter().filter_map(pair)).join(",")
        };
        let processor = view.daemons.on(&member.node.name_any())?.processor;
        let mut gpu = labels(&GPU_LABELS);
        if gpu.is_empty() {
            gpu = labels(&[INSTANCE_TYPE]);
        }
        (!processor.is_empty()).then(|| Self {
            processor,
            gpu,
            driver: labels(&DRIVER_LABELS),
        })
    }

    pub fn suits(&self, key: &CompileKey) -> bool {
        self.processor == key.processor && self.gpu == key.gpu && self.driver == key.driver
    }
}

/// A transient error means that the key may be known in a moment.
pub fn locate(pod: &CompilePod, view: &ClusterView, find: FindRevision) -> Result<Located> {
    let not_yet = |cause: &str| Error::new(Reason::ControlPlaneUnavailable, cause);
    let member = pod.mounts.node().and_then(|node| view.members.get(node));
    let Some(member) = member else {
        let message = "the pod is on no node of a CacheNodeGroup; give it a nodeSelector";
        return Err(Error::new(Reason::UnknownGroup, message));
    };
    let group: Name = member.group.name_any().parse()?;
    if !is_open_to(member, &pod.namespace().unwrap_or_default(), view) {
        let message = format!(
            "the group {group} is not open to this namespace; an admin can change its \
             allowedNamespaces"
        );
        return Err(Error::new(Reason::NamespaceNotAllowed, message));
    }
    let hardware = Hardware::of(member, view).ok_or_else(|| {
        not_yet("the node's daemon has not connected; check its pod, and its release")
    })?;

    let mut models = BTreeSet::new();
    for (model, mounted_as) in usage::mounted_by(&pod.mounts, view.cluster) {
        if collection::of_key(&model, view.cluster).is_some() {
            models.insert(model.name.to_string());
            continue;
        }
        let revision = find(&model, &group, mounted_as)
            .ok_or_else(|| not_yet(&format!("{model} has no such revision; see its status")))?;
        models.insert(format!("{}@{revision}", model.name));
    }

    let key = CompileKey {
        models: Vec::from_iter(models).join(","),
        processor: hardware.processor,
        gpu: hardware.gpu,
        driver: hardware.driver,
        ..pod.partial_key.clone()
    };
    Ok(Located { key, group })
}

fn is_open_to(member: &GroupMember, namespace: &str, view: &ClusterView) -> bool {
    let namespace = view.cluster.namespaces.named(namespace);
    namespace.is_some_and(|namespace| allows(&member.group, namespace.labels()))
}

impl CompileKey {
    /// The name of the CompileCache for this key. It is `None` until the image's digest is known.
    pub fn name(&self) -> Option<String> {
        (!self.image_digest.is_empty()).then(|| format!("compile-{}", self.hash()))
    }

    /// A hash of all but the image's digest, which a pod that misses need not wait for.
    pub fn fingerprint(&self) -> String {
        let without_digest = Self {
            image_digest: String::new(),
            ..self.clone()
        };
        without_digest.hash()
    }

    fn hash(&self) -> String {
        Digest::of(serde_json::to_vec(self).expect("a key is plain data")).prefix(20)
    }

    /// Each model's name and revision. Collections have none, and are left out.
    pub fn revisions(&self) -> impl Iterator<Item = (&str, &str)> {
        let models = self.models.split(',');
        models.filter_map(|model| model.split_once('@'))
    }

    /// Names the parts that differ. A digest that this key lacks is not compared.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let Self {
            service_account,
            label,
            image_digest,
            command,
            arguments,
            variables,
            models,
            devices,
            processor,
            gpu,
            driver,
        } = self;
        let is_same_image = image_digest.is_empty() || *image_digest == other.image_digest;
        let parts = [
            ("ServiceAccount", *service_account == other.service_account),
            ("label", *label == other.label),
            ("image digest", is_same_image),
            ("command", *command == other.command),
            ("arguments", *arguments == other.arguments),
            ("models", *models == other.models),
            ("devices", *devices == other.devices),
            ("processor", *processor == other.processor),
            ("GPU", *gpu == other.gpu),
            ("driver", *driver == other.driver),
        ];
        let differing = parts.into_iter().filter(|(_, is_same)| !is_same);
        let mut differences: Vec<_> = differing.map(|(part, _)| part.to_owned()).collect();

        let names = variables.keys().chain(other.variables.keys());
        let changed: BTreeSet<_> = names
            .filter(|name| variables.get(*name) != other.variables.get(*name))
            .collect();
        if !changed.is_empty() {
            differences.push(format!("variables ({})", name_some(changed)));
        }
        differences
    }
}
