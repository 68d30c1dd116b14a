//! A pod that has a compile cache, reduced to what its key and its fate depend on.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use modelcache_manifest::{
    Digest,
    compile_cache::{RestoreReport, Restored},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use crate::kubernetes::{
    cluster::{
        object::{failed_exit, is_deleted},
        slim::shrink_model_pod,
        slim_pod::SlimPod,
    },
    crds::compile_cache::CompileKey,
    names::compile_cache::{
        ANNOTATION, FOLDER_VOLUME, IGNORED_VARIABLES, RESTORE_CONTAINER, SAVE_CONTAINER,
    },
    webhook::split_list,
};

/// This many failures after a hit count against the archive.
pub const MAX_FAILURES: usize = 3;
/// Once a pod has been Ready, a failure later than this after its hit is not taken for the
/// archive's.
const PROBATION: Duration = Duration::from_secs(3600);
const HASH_DIGITS: usize = 16;

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
#[serde(try_from = "Box<RawValue>")]
pub struct CompilePod {
    pub metadata: ObjectMeta,
    pub mounts: SlimPod,
    /// The parts of the key that the pod alone decides. The digest is empty until it is known.
    pub partial_key: CompileKey,
    /// The server's image, as the pod names it.
    pub image: String,
    /// Whether the server has a probe, so that being Ready says that it has compiled.
    pub has_probe: bool,
    pub is_ready: bool,
    pub restore: Option<Restore>,
    /// When `is_ready` last changed.
    readiness_since: Option<Timestamp>,
    restart_policy: RestartPolicy,
    server: ContainerStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
enum RestartPolicy {
    Never,
    OnFailure,
    #[default]
    #[serde(other)]
    Always,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Restore {
    pub report: RestoreReport,
    pub ended_at: Timestamp,
}

#[derive(Deserialize)]
struct Fields {
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    service_account_name: String,
    restart_policy: RestartPolicy,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    image: String,
    command: Vec<String>,
    args: Vec<String>,
    working_dir: String,
    env: Vec<Variable>,
    resources: Resources,
    volume_mounts: Vec<Named>,
    readiness_probe: Option<IgnoredAny>,
    startup_probe: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Variable {
    name: String,
    value: String,
    value_from: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    /// It stays text, since a controller may write a date that does not parse.
    last_transition_time: Option<String>,
}

/// The label in an annotation's value. It is `None` if the annotation asks for no cache.
pub fn label_of(annotation: &str) -> Option<&str> {
    match annotation.trim() {
        "" => None,
        text if text.eq_ignore_ascii_case("false") => None,
        text if text.eq_ignore_ascii_case("true") => Some("true"),
        text => Some(text),
    }
}

/// The digest in an image's name or id. Runtimes write a repository or a scheme before it.
fn digest_of(image: &str) -> Option<&str> {
    image.rfind("sha256:").map(|start| &image[start..])
}

fn hash<'a>(fields: impl IntoIterator<Item = &'a String>) -> String {
    Digest::of_fields(fields).prefix(HASH_DIGITS)
}

impl Container {
    fn is_server(&self) -> bool {
        let mut mounts = self.volume_mounts.iter();
        self.name != SAVE_CONTAINER && mounts.any(|mount| mount.name == FOLDER_VOLUME)
    }

    /// An ignored variable stays in the key by its name, so only pods that ignore it too match.
    fn partial_key(&self, ignored: &str) -> CompileKey {
        let ignored: BTreeSet<_> = split_list(ignored).collect();
        let in_key = |variable: &Variable| {
            if ignored.contains(variable.name.as_str()) {
                return "ignored".into();
            }
            hash([&variable.value])
        };
        let literal = self.env.iter().filter(|it| it.value_from.is_none());
        let limits = self.resources.limits.iter();
        let devices: Vec<_> = limits
            .filter(|(name, _)| name.contains('/'))
            .map(|(name, count)| format!("{name}={count}"))
            .collect();
        CompileKey {
            command: hash(self.command.iter().chain([&self.working_dir])),
            arguments: hash(&self.args),
            variables: literal
                .map(|variable| (variable.name.clone(), in_key(variable)))
                .collect(),
            devices: devices.join(","),
            ..CompileKey::default()
        }
    }
}

impl Restore {
    /// Reads the status of the container that fills the folder. It is `None` until that has ended.
    pub fn of(container: &ContainerStatus) -> Option<Self> {
        let exit = container.state.as_ref()?.terminated.as_ref();
        let exit = exit.filter(|exit| exit.exit_code == 0)?;
        let report = serde_json::from_str(exit.message.as_deref().unwrap_or_default());
        Some(Self {
            report: report.unwrap_or_else(|_| RestoreReport {
                message: format!("{RESTORE_CONTAINER} has left no report; see its log"),
                ..RestoreReport::default()
            }),
            ended_at: exit.finished_at.as_ref()?.0,
        })
    }

    pub fn age(&self, now: Timestamp) -> Duration {
        let age = now.duration_since(self.ended_at);
        age.try_into().unwrap_or_default()
    }
}

impl TryFrom<Box<RawValue>> for CompilePod {
    type Error = serde_json::Error;

    fn try_from(json: Box<RawValue>) -> serde_json::Result<Self> {
        let Fields { spec, status } = serde_json::from_str(json.get())?;
        let mut mounts: SlimPod = serde_json::from_str(json.get())?;
        let annotation = mounts.annotations().get(ANNOTATION);
        let label = annotation.and_then(|text| label_of(text)).map(String::from);
        let ignored = mounts
            .annotations()
            .get(IGNORED_VARIABLES)
            .cloned()
            .unwrap_or_default();
        shrink_model_pod(&mut mounts);

        let mut containers = spec.containers.into_iter();
        let server = containers.find(Container::is_server).unwrap_or_default();
        let mut init_statuses = status.init_container_statuses.iter();
        let restoring = init_statuses.find(|it| it.name == RESTORE_CONTAINER);
        let pinned = server.image.split_once('@').map(|(_, digest)| digest);
        let digest = pinned.or_else(|| digest_of(&restoring?.image_id));
        let readiness = status.conditions.iter().find(|it| it.r#type == "Ready");
        let mut statuses = status.container_statuses.into_iter();

        Ok(Self {
            metadata: mounts.metadata.clone(),
            partial_key: CompileKey {
                service_account: spec.service_account_name,
                label: label.unwrap_or_default(),
                image_digest: digest.unwrap_or_default().into(),
                ..server.partial_key(&ignored)
            },
            has_probe: server.readiness_probe.is_some() || server.startup_probe.is_some(),
            is_ready: readiness.is_some_and(|it| it.status == "True"),
            readiness_since: readiness
                .and_then(|it| it.last_transition_time.as_ref()?.parse().ok()),
            restore: restoring.and_then(Restore::of),
            restart_policy: spec.restart_policy,
            server: statuses
                .find(|it| it.name == server.name)
                .unwrap_or_default(),
            image: server.image,
            mounts,
        })
    }
}

impl CompilePod {
    pub fn report(&self) -> Option<&RestoreReport> {
        Some(&self.restore.as_ref()?.report)
    }

    pub fn has_hit(&self) -> bool {
        self.report()
            .is_some_and(|report| report.result == Restored::Hit)
    }

    pub fn is_going(&self) -> bool {
        is_deleted(self) || self.mounts.has_ended()
    }

    /// Whether the server runs another image than the key has, as after a tag has moved.
    pub fn has_another_image(&self) -> bool {
        let running = digest_of(&self.server.image_id);
        !self.image.contains('@')
            && running.is_some_and(|digest| digest != self.partial_key.image_digest)
    }

    fn exit_code(&self) -> Option<i32> {
        Some(self.server.state.as_ref()?.terminated.as_ref()?.exit_code)
    }

    /// Whether the server has ended well, and will not be restarted.
    pub fn has_succeeded(&self) -> bool {
        self.restart_policy != RestartPolicy::Always && self.exit_code() == Some(0)
    }

    /// Whether the server has failed, and will not be restarted. A deletion is no failure.
    pub fn has_failed_for_good(&self) -> bool {
        self.restart_policy == RestartPolicy::Never
            && !is_deleted(self)
            && failed_exit(&self.server).is_some()
    }

    pub fn does_well(&self) -> bool {
        self.has_succeeded() || (self.has_probe && self.is_ready)
    }

    /// Whether the server has failed at least once, and has not recovered.
    pub fn does_badly(&self) -> bool {
        self.has_failed_for_good() || (self.server.restart_count > 0 && !self.does_well())
    }

    /// Whether the server has ended at least three times, and is not Ready. The next run may have
    /// begun, since a kubelet does not wait after a long one, such as a hang that a probe ends.
    pub fn is_crash_looping(&self) -> bool {
        let state = self.server.state.as_ref();
        let is_running = state.is_some_and(|state| state.running.is_some());
        let ends = self.server.restart_count.unsigned_abs() as usize + usize::from(!is_running);
        ends >= MAX_FAILURES
            && self.has_ended_since_restore()
            && !(self.is_ready || self.has_succeeded() || is_deleted(self))
    }

    /// The count of restarts also has those from before a reboot of the node.
    fn has_ended_since_restore(&self) -> bool {
        let states = self.server.state.iter().chain(&self.server.last_state);
        let mut ends = states.filter_map(|state| state.terminated.as_ref()?.finished_at.as_ref());
        let restore = self.restore.as_ref();
        restore.is_some_and(|restore| ends.any(|end| end.0 >= restore.ended_at))
    }

    /// Whether a failure would count against the archive: the pod had a hit, and that was lately or
    /// the pod has not been Ready since.
    pub fn is_on_probation(&self, now: Timestamp) -> bool {
        let Some(restore) = self.restore.as_ref().filter(|_| self.has_hit()) else {
            return false;
        };
        let was_ready = self.is_ready || self.readiness_since > Some(restore.ended_at);
        !was_ready || restore.age(now) < PROBATION
    }
}
