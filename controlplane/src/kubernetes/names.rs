//! The names and labels that the control plane and the chart agree on.

use modelcache_manifest::Name;

pub const GROUP: &str = "modelcache.dev/group";
pub const REFRESH: &str = "modelcache.dev/refresh";
/// A hash of all that we asked for in an object.
pub const SPEC_HASH: &str = "modelcache.dev/spec-hash";
pub const MODEL_UID: &str = "modelcache.dev/model-uid";
pub const PIN: &str = "modelcache.dev/pin";
/// How many ConfigMaps a stored manifest has.
pub const PARTS: &str = "modelcache.dev/parts";
/// The model that a volume shows, as `<namespace>/<name>`.
pub const MODEL: &str = "modelcache.dev/model";
pub const FINALIZER: &str = "modelcache.dev/teardown";
pub const WARM: &str = "warm.modelcache.dev/";
pub const WAIT_CONTAINER: &str = "modelcache-wait";
pub const APP_NAME: &str = "app.kubernetes.io/name";
/// Kubernetes puts this label on a Job's pods.
pub const JOB_NAME: &str = "job-name";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// The value of `MANAGED_BY`, our field manager, the Lease, the admins' Service, and the name in every certificate.
pub const PRODUCT: &str = "modelcache";
pub const OURS: &str = "app.kubernetes.io/managed-by=modelcache";

/// The values of the label [`COMPONENT`].
pub mod component {
    /// A group's own volume and claim.
    pub const CACHE: &str = "cache";
    pub const CONTROL_PLANE: &str = "control-plane";
    pub const DAEMON: &str = "daemon";
    /// A model's volumes and claims.
    pub const MODEL: &str = "model";
    pub const NODE: &str = "node";
    pub const PREPARE: &str = "prepare";
    pub const PURGE: &str = "purge";
    pub const WRITER: &str = "writer";
}

pub const NODE_SERVICE: &str = "modelcache-node";
pub const DAEMON_ACCOUNT: &str = "modelcache-daemon";
/// The kubectl plugin calls the control plane as this account.
pub const OPERATOR_ACCOUNT: &str = "modelcache-operator";
pub const PREPARE_ACCOUNT: &str = "modelcache-prepare";
/// The Secret with the authorities, and the ConfigMap with their certificates.
pub const CA: &str = "modelcache-ca";
pub const CA_KEY: &str = "ca.crt";
/// It has no provisioner, and keeps the default one, and other claims, away from our volumes.
pub const STORAGE_CLASS: &str = "modelcache-local";
/// On the storage class: the groups whose claims the admission policy keeps read-only, joined by commas.
pub const READ_ONLY_GROUPS: &str = "modelcache.dev/read-only-groups";
/// That policy, and the webhook that helps pods to pass it.
pub const READ_ONLY: &str = "modelcache-read-only";
pub const WEBHOOK_PATH: &str = "/webhook";

/// The volume, the claim and the DaemonSet of a group.
pub fn group_object(group: &str) -> String {
    format!("modelcache-{group}")
}

/// Daemons and followers know the control plane by this name, which no daemon's certificate has.
pub fn control_plane_host(namespace: &str) -> String {
    format!("{PRODUCT}.{namespace}.svc")
}

/// The volume behind one namespace's claim on a model.
pub fn model_volume(namespace: &str, claim: &str) -> String {
    format!("{PRODUCT}.{namespace}.{claim}")
}

/// The model and the group, if a claim is named as those of models are.
pub fn parse_model_claim(claim: &str) -> Option<(Name, Name)> {
    let (model, group) = claim.split_once('.')?;
    Some((model.parse().ok()?, group.parse().ok()?))
}

/// The group in the name of a model's volume or claim.
pub fn group_of(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or_default()
}

/// On each node that has this revision whole.
pub fn warm_label(revision: &str) -> String {
    format!("{WARM}{revision}")
}

/// The volume behind a claim of the init namespace.
pub fn job_volume(claim: &str) -> String {
    format!("{PRODUCT}.{claim}")
}
