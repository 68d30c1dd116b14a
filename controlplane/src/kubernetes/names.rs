//! The names and labels that the control plane and the chart agree on.

use modelcache_manifest::{ModelKey, Name};

pub const GROUP: &str = "modelcache.dev/group";
/// An annotation on a model. A new value makes the control plane resolve the source again.
pub const REFRESH: &str = "modelcache.dev/refresh";
/// Holds a hash of everything that we specified for an object.
pub const SPEC_HASH: &str = "modelcache.dev/spec-hash";
pub const MODEL_UID: &str = "modelcache.dev/model-uid";
pub const PIN: &str = "modelcache.dev/pin";
/// Holds the number of ConfigMaps over which a stored manifest is split.
pub const PARTS: &str = "modelcache.dev/parts";
/// Holds the model that a volume or a stored manifest belongs to, as `<namespace>/<name>`.
pub const MODEL: &str = "modelcache.dev/model";
pub const FINALIZER: &str = "modelcache.dev/teardown";
/// The prefix of each [`warm_label`].
pub const WARM: &str = "warm.modelcache.dev/";
/// An annotation on a group that is being taken down. It says that the purge has ended.
pub const PURGED: &str = "modelcache.dev/purged";
/// An annotation on a pod. It lists the volumes whose files Velero does not copy.
pub const BACKUP_EXCLUDES: &str = "backup.velero.io/backup-volumes-excludes";
/// How many substitutes a model's claim can have. The chart's `read-only.yaml` has the same limit.
const SUBSTITUTES: u8 = 8;
/// An annotation on a CompileCache. It has the time at which a pod last had its key.
pub const LAST_USED: &str = "modelcache.dev/last-used";
pub const WAIT_CONTAINER: &str = "modelcache-wait";
pub const APP_NAME: &str = "app.kubernetes.io/name";
/// Kubernetes puts this label on a Job's pods.
pub const JOB_NAME: &str = "job-name";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// The value of [`MANAGED_BY`]. It is also the name of our field manager, of the Lease and of the
/// Service that admins call, and a name in every certificate.
pub const PRODUCT: &str = "modelcache";
/// A label selector for the objects that we manage.
pub const MANAGED_BY_SELECTOR: &str = "app.kubernetes.io/managed-by=modelcache";

/// The values of the label [`COMPONENT`].
pub mod component {
    /// A group's own volume and claim.
    pub const CACHE: &str = "cache";
    pub const CONTROL_PLANE: &str = "control-plane";
    pub const DAEMON: &str = "daemon";
    /// The Jobs, volumes and claims that move or remove a former cache.
    pub const FORMER: &str = "former";
    /// A model's volumes and claims.
    pub const MODEL: &str = "model";
    pub const NODE: &str = "node";
    pub const PREPARE: &str = "prepare";
    pub const PURGE: &str = "purge";
    pub const WRITER: &str = "writer";
}

/// What a pod that has a compile cache is given.
pub mod compile_cache {
    /// The annotation by which a pod asks for one. The webhook adds a label of the same name.
    pub const ANNOTATION: &str = "modelcache.dev/compile-cache";
    /// An annotation that lists the variables whose values are not part of the key.
    pub const IGNORED_VARIABLES: &str = "modelcache.dev/compile-cache-ignore";
    pub const INSTALL_CONTAINER: &str = "modelcache-tools";
    pub const RESTORE_CONTAINER: &str = "modelcache-restore";
    pub const SAVE_CONTAINER: &str = "modelcache-save";
    pub const FOLDER_VOLUME: &str = "modelcache-compile";
    pub const TOOLS_VOLUME: &str = "modelcache-tools";
    pub const TOKEN_VOLUME: &str = "modelcache-token";
}

pub const NODE_SERVICE: &str = "modelcache-node";
pub const DAEMON_ACCOUNT: &str = "modelcache-daemon";
/// The kubectl plugin calls the control plane as this account.
pub const OPERATOR_ACCOUNT: &str = "modelcache-operator";
pub const PREPARE_ACCOUNT: &str = "modelcache-prepare";
/// The name of the Secret that holds the certificate authorities, and of the ConfigMap that holds
/// their certificates.
pub const CA: &str = "modelcache-ca";
pub const CA_KEY: &str = "ca.crt";
/// The storage class of our volumes. It has no provisioner. It keeps the default provisioner from
/// acting on our claims, and other claims from binding to our volumes.
pub const STORAGE_CLASS: &str = "modelcache-local";
/// An annotation on the storage class. It lists the groups whose claims the admission policy keeps
/// read-only, separated by commas.
pub const READ_ONLY_GROUPS: &str = "modelcache.dev/read-only-groups";
/// An annotation of our StorageClass, with what new pods may still mount of the models that have a
/// forbidden revision.
pub const RESTRICTIONS: &str = "modelcache.dev/restrictions";
/// The name of the admission policy that keeps claims read-only, and of the webhook that helps pods
/// to pass that policy.
pub const READ_ONLY: &str = "modelcache-read-only";
pub const COMPILE_CACHE_WEBHOOK: &str = "modelcache-compile-cache";
pub const HUB_WEBHOOK: &str = "modelcache-hub";
/// The port of a daemon's Hub endpoint, and of the node-local Service for it.
pub const HUB_PORT: i32 = 7072;
/// The volumes that this lists do not keep the Cluster Autoscaler from removing the pod's node.
pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
pub const WEBHOOK_PATH: &str = "/webhook";

/// Returns the name that a group's volume, claim and DaemonSet share.
pub fn group_object(group: &str) -> String {
    format!("modelcache-{group}")
}

/// Returns the host name by which daemons and followers verify the control plane. No daemon's
/// certificate has this name.
pub fn control_plane_host(namespace: &str) -> String {
    format!("{PRODUCT}.{namespace}.svc")
}

/// Returns the name of the volume that is bound to one namespace's claim on a model.
pub fn model_volume(namespace: &str, claim: &str) -> String {
    format!("{PRODUCT}.{namespace}.{claim}")
}

/// Returns the names that a model's claim in one group can have. The first is the usual one,
/// `<model>.<group>`. The others, `<model>.alt<n>.<group>`, stand in while that cannot be replaced.
pub fn claim_names(model: &Name, group: &Name) -> impl Iterator<Item = String> + use<> {
    let (model, group) = (model.clone(), group.clone());
    (0..=SUBSTITUTES).map(move |number| match number {
        0 => format!("{model}.{group}"),
        _ => format!("{model}.alt{number}.{group}"),
    })
}

/// Returns the model and the group, if the claim has one of the [`claim_names`].
pub fn parse_model_claim(claim: &str) -> Option<(Name, Name)> {
    let (model, rest) = claim.split_once('.')?;
    let (model, group) = (model.parse().ok()?, group_of(rest).parse().ok()?);
    let is_known = !rest.contains('.') || claim_names(&model, &group).any(|name| name == claim);
    is_known.then_some((model, group))
}

/// Returns the models that a claim of this name may be for: the namespace's, and the cluster's.
pub fn models_of_claim(namespace: &str, claim: &str) -> Vec<ModelKey> {
    let Some((name, _)) = parse_model_claim(claim) else {
        return Vec::new();
    };
    let of_namespace = ModelKey::parse(namespace, name.as_str());
    of_namespace
        .into_iter()
        .chain([ModelKey::of_cluster(name)])
        .collect()
}

/// Undoes [`model_volume`], and returns the namespace and the claim.
pub fn parse_model_volume(volume: &str) -> Option<(&str, &str)> {
    volume
        .strip_prefix(PRODUCT)?
        .strip_prefix('.')?
        .split_once('.')
}

/// Returns the group from the name of a model's volume or claim.
pub fn group_of(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or_default()
}

/// Returns the label that is put on each node that has a complete replica of this revision.
pub fn warm_label(revision: &str) -> String {
    format!("{WARM}{revision}")
}

/// Returns the name of the volume that is bound to a claim in the init namespace.
pub fn job_volume(claim: &str) -> String {
    format!("{PRODUCT}.{claim}")
}
