//! Lists which pods have which revisions. It reads only from the API server, so it needs no control
//! plane.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use modelcache_manifest::{CURRENT, ModelKey, Name, Reason, Result, Revision, Seal, SealedFile};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;

use crate::{
    kubernetes::{
        api,
        cluster::slim_pod::SlimPod,
        crds::model::{AnyModel, CachedModel, ClusterCachedModel},
        names::parse_model_claim,
        storage,
    },
    model::{Model, Rollout},
    storage::Manifest,
};

const PAGE_SIZE: u32 = 200;

#[derive(Default, Serialize)]
pub struct Inventory {
    pub revisions: Vec<UsedRevision>,
}

/// The fields that are `None` are unknown, because the model is deleted or may not be read.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UsedRevision {
    /// It is `None` for a ClusterCachedModel.
    pub namespace: Option<String>,
    pub model: String,
    /// For an unknown revision, this is what the pod's `subPath` says.
    pub revision: String,
    pub source: Option<String>,
    pub commit: Option<String>,
    /// Whether its files were sent by a caller, and not read from its source.
    pub is_uploaded: bool,
    pub verification: Option<String>,
    /// The SHA-256 of its seal, which covers every file's name and digest.
    pub seal: Option<String>,
    pub signers: BTreeSet<String>,
    pub violations: Vec<Violation>,
    pub files: Option<Vec<SealedFile>>,
    pub pods: Vec<UsingPod>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Violation {
    pub policy: String,
    pub is_enforced: bool,
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct UsingPod {
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    pub phase: String,
}

struct Known {
    model: Model,
    rollout: Rollout,
}

/// One `subPath` of a model's claim in one container.
struct Mount {
    owner: Name,
    group: Name,
    name: String,
    /// When the container started, in seconds since 1970. It is `None` if it follows `current`.
    resolved_at: Option<u64>,
}

pub async fn list(
    client: &Client,
    install_namespace: &str,
    namespace: Option<&str>,
) -> Result<Inventory> {
    let (pods, own) = match namespace {
        Some(name) => (
            Api::<Pod>::namespaced(client.clone(), name),
            Api::<CachedModel>::namespaced(client.clone(), name),
        ),
        None => (Api::all(client.clone()), Api::all(client.clone())),
    };
    let pods = list_all(pods, |pod| !mounts_of(pod).is_empty()).await?;
    let own = list_all(own, |_| true).await?;
    let shared = Api::<ClusterCachedModel>::all(client.clone());
    let shared = unless_refused(
        "shared models are unknown",
        list_all(shared, |_| true).await,
    )?;
    let objects = own.iter().map(CachedModel::any);
    let objects = objects.chain(shared.iter().flatten().map(ClusterCachedModel::any));
    let models = objects.filter_map(known).collect();

    let mut revisions = gather(&pods, &models);
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), install_namespace);
    for (used, sealed) in &mut revisions {
        let Some((model, revision)) = sealed else {
            continue;
        };
        let reading = read_seal(&config_maps, model, revision).await;
        match unless_refused("the files' digests are left out", reading)? {
            Some(seal) => used.files = seal.map(|seal| seal.files),
            None => break,
        }
    }
    let revisions = revisions.into_iter().map(|(used, _)| used).collect();
    Ok(Inventory { revisions })
}

/// A tenant may read less than an admin.
fn unless_refused<T>(effect: &str, outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.reason == Reason::KubernetesRefused => {
            tracing::warn!("{effect}: {error}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

async fn list_all<K>(objects: Api<K>, is_wanted: fn(&K) -> bool) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    let mut pages = api::Pages::new(objects, ListParams::default().limit(PAGE_SIZE));
    let mut all = Vec::new();
    while let Some(page) = pages.next_page().await? {
        all.extend(page.into_iter().filter(is_wanted));
    }
    Ok(all)
}

async fn read_seal(
    config_maps: &Api<ConfigMap>,
    model: &Model,
    revision: &Revision,
) -> Result<Option<Seal>> {
    let manifest = Manifest::Seal(revision.pin);
    match storage::read_manifest(config_maps, &Semaphore::new(1), model, manifest).await {
        Ok(content) => {
            let seal = serde_json::from_slice::<Seal>(&content).ok();
            Ok(seal.filter(|seal| Some(seal.id()) == revision.seal))
        }
        Err(error) if error.reason == Reason::ManifestLost => {
            tracing::warn!("{}", error.about(&model.key));
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn known(object: AnyModel) -> Option<(ModelKey, Known)> {
    let model = object.model().ok()?;
    let rollout = object.stored_status().rollout;
    Some((model.key.clone(), Known { model, rollout }))
}

/// A pod that has ended has none.
fn mounts_of(pod: &Pod) -> Vec<Mount> {
    let slim = serde_json::to_value(pod).and_then(serde_json::from_value::<SlimPod>);
    let Some(slim) = slim.ok().filter(|slim| !slim.has_ended()) else {
        return Vec::new();
    };
    let statuses = pod.status.iter().flat_map(|status| {
        let lists = [&status.init_container_statuses, &status.container_statuses];
        lists.into_iter().flatten().flatten()
    });
    let started_at = |container: &str| {
        let status = statuses.clone().find(|status| status.name == container)?;
        let time = status
            .state
            .as_ref()?
            .running
            .as_ref()?
            .started_at
            .as_ref()?;
        Some(time.0.as_second().unsigned_abs())
    };

    let mut mounts = Vec::new();
    for (claim, volume) in slim.claims() {
        let Some((owner, group)) = parse_model_claim(&claim) else {
            continue;
        };
        mounts.extend(
            slim.mounts_by_container(volume)
                .map(|(container, name)| Mount {
                    owner: owner.clone(),
                    group: group.clone(),
                    name: name.unwrap_or(CURRENT).into(),
                    resolved_at: name.and(started_at(container)),
                }),
        );
    }
    mounts
}

impl Mount {
    /// The claim's model, or else the members of its collection.
    fn models<'a>(&self, namespace: &str, models: &'a BTreeMap<ModelKey, Known>) -> Vec<&'a Known> {
        let own = ModelKey::parse(namespace, self.owner.as_str()).ok();
        let shared = ModelKey::of_cluster(self.owner.clone());
        if let Some(known) = own.iter().chain([&shared]).find_map(|key| models.get(key)) {
            return vec![known];
        }
        let is_member = |known: &&Known| {
            let collection = known.model.collection().ok().flatten();
            let groups = known.model.spec.groups().unwrap_or_default();
            collection.map(|it| it.key_in(&known.model.key.namespace)) == own
                && groups.contains(&self.group)
        };
        models.values().filter(is_member).collect()
    }

    fn revision<'a>(&self, rollout: &'a Rollout) -> Option<&'a Revision> {
        let time = self.resolved_at.filter(|_| self.name == CURRENT);
        match time.and_then(|time| rollout.served_at(&self.group, time)) {
            Some(pin) => rollout.revision(pin),
            None => rollout.mounted_in(&self.group, &self.name),
        }
    }
}

/// A revision, with what is needed to read its seal.
type Gathered<'a> = (UsedRevision, Option<(&'a Model, &'a Revision)>);

fn gather<'a>(pods: &[Pod], models: &'a BTreeMap<ModelKey, Known>) -> Vec<Gathered<'a>> {
    let mut all = BTreeMap::<_, Gathered>::new();
    for pod in pods {
        let user = UsingPod {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
            phase: pod
                .status
                .as_ref()
                .and_then(|it| it.phase.clone())
                .unwrap_or_default(),
        };
        for mount in mounts_of(pod) {
            let known = mount.models(&user.namespace, models);
            let mut found = Vec::from_iter(known.iter().map(|known| describe(known, &mount)));
            if found.is_empty() {
                found.push((unknown(Some(&user.namespace), &mount.owner, &mount), None));
            }
            for gathered in found {
                let used = &gathered.0;
                let id = (
                    used.namespace.clone(),
                    used.model.clone(),
                    used.revision.clone(),
                );
                let pods = &mut all.entry(id).or_insert(gathered).0.pods;
                if pods.last() != Some(&user) {
                    pods.push(user.clone());
                }
            }
        }
    }
    all.into_values().collect()
}

fn unknown(namespace: Option<&str>, model: &Name, mount: &Mount) -> UsedRevision {
    UsedRevision {
        namespace: namespace.map(String::from),
        model: model.to_string(),
        revision: mount.name.clone(),
        ..UsedRevision::default()
    }
}

fn describe<'a>(known: &'a Known, mount: &Mount) -> Gathered<'a> {
    let key = &known.model.key;
    let namespace = Some(key.namespace.as_str()).filter(|_| !key.is_cluster_wide());
    let unknown = unknown(namespace, &key.name, mount);
    let Some(revision) = mount.revision(&known.rollout) else {
        return (unknown, None);
    };

    let verdict = known.rollout.verdicts.get(&revision.pin);
    let findings = || verdict.into_iter().flat_map(|verdict| &verdict.findings);
    let violations = findings().filter_map(|finding| {
        let error = finding.violation.clone()?;
        Some(Violation {
            policy: finding.policy.clone(),
            is_enforced: finding.is_enforced,
            reason: error.reason,
            message: error.message,
        })
    });
    let used = UsedRevision {
        revision: revision.pin.revision(),
        source: Some(revision.identity.source.clone()),
        commit: revision.commit.clone(),
        is_uploaded: revision.is_uploaded,
        verification: Some(revision.verification.to_string()),
        seal: revision.seal.map(|seal| seal.to_string()),
        signers: findings().filter_map(|it| it.signer.clone()).collect(),
        violations: violations.collect(),
        ..unknown
    };
    (used, revision.seal.map(|_| (&known.model, revision)))
}
