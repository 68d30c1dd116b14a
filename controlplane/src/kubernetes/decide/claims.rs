//! The read-only claims through which pods mount models.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use modelcache_manifest::{Error, ModelKey, Name, Reason};

use super::{
    Step,
    binding::{help_binding, phase},
    drift, is_deleted,
    objects::{Storage, path_of, root_of},
    read_only::{self, Scope},
    usage::{Usage, model_of},
};
use crate::{
    decide::{Placement, status::some_of},
    kubernetes::{
        names,
        resources::group::CacheNodeGroup,
        watches::{Snapshot, named},
    },
};

pub struct Claims<'a> {
    cluster: &'a Snapshot,
    usage: &'a Usage,
    /// By the name of the volume that it should have.
    claims: HashMap<String, &'a PersistentVolumeClaim>,
    /// Each model's volumes that pods hold.
    in_use: HashMap<ModelKey, Vec<&'a String>>,
    wanted: HashSet<String>,
    /// The models that have been planned for, each with its groups.
    planned: HashMap<ModelKey, HashSet<String>>,
    /// Where the watch is known to have every pod that the admission policy has not judged.
    checked: &'a HashSet<Scope>,
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The claims that are ready in each of their namespaces.
    pub bound: Vec<String>,
    pub error: Option<Error>,
    /// Where a claim waits to be among those that are checked.
    pub unchecked: BTreeSet<Scope>,
}

/// Anyone can copy our labels to a claim of their own, which will not name that volume.
pub fn is_on_its_own_volume(claim: &PersistentVolumeClaim) -> bool {
    let ours = names::of_reader_volume(&claim.namespace().unwrap_or_default(), &claim.name_any());
    claim
        .spec
        .as_ref()
        .and_then(|spec| spec.volume_name.as_ref())
        == Some(&ours)
}

impl<'a> Claims<'a> {
    pub fn new(cluster: &'a Snapshot, usage: &'a Usage, checked: &'a HashSet<Scope>) -> Self {
        let by_volume = |it: &'a PersistentVolumeClaim| {
            (
                names::of_reader_volume(&it.namespace().unwrap_or_default(), &it.name_any()),
                it,
            )
        };
        let claims = cluster
            .reader_claims
            .iter()
            .map(|it| by_volume(it))
            .collect();
        let mut in_use = HashMap::<_, Vec<_>>::new();
        for volume in usage.by_volume.keys() {
            named(&cluster.volumes, volume)
                .and_then(model_of)
                .into_iter()
                .for_each(|key| in_use.entry(key).or_default().push(volume));
        }
        Self {
            cluster,
            usage,
            claims,
            in_use,
            wanted: HashSet::new(),
            planned: HashMap::new(),
            checked,
        }
    }

    pub fn plan(&mut self, key: &ModelKey, placement: &Placement) -> Plan {
        let mut plan = Plan::default();
        self.planned.insert(
            key.clone(),
            placement.groups.keys().map(Name::to_string).collect(),
        );
        for (name, others) in &placement.groups {
            let Some(group) = named(&self.cluster.groups, name.as_str()) else {
                continue;
            };
            let namespaces = others
                .iter()
                .chain((!key.is_of_cluster()).then_some(&key.namespace));
            let open = namespaces.filter(|it| {
                named(&self.cluster.namespaces, it.as_str()).is_some_and(|it| !is_deleted(it))
            });
            let are_bound: Vec<_> = open
                .map(|it| self.keep_up(&self.storage(key, group, name, it), &mut plan))
                .collect();
            if !are_bound.is_empty() && !are_bound.contains(&false) {
                plan.bound.push(key.claim_name(name));
            }
        }
        let revoked = self
            .in_use
            .get(key)
            .into_iter()
            .flatten()
            .filter(|volume| self.is_revoked(key, volume));
        let intruders: Vec<_> = revoked
            .flat_map(|volume| &self.usage.by_volume[*volume])
            .collect();
        if !intruders.is_empty() {
            let message = format!(
                "pods of namespaces that it is not for still have its folder mounted; delete {}",
                some_of(intruders)
            );
            plan.error
                .get_or_insert(Error::new(Reason::ClaimInUse, message));
        }
        plan
    }

    /// Call once the model is planned.
    fn is_revoked(&self, key: &ModelKey, volume: &str) -> bool {
        let group = names::group_in(volume);
        key.is_of_cluster()
            && !self.wanted.contains(volume)
            && self
                .planned
                .get(key)
                .is_some_and(|groups| groups.contains(group))
    }

    fn storage<'b>(
        &self,
        key: &'b ModelKey,
        group: &'b CacheNodeGroup,
        name: &Name,
        namespace: &'b Name,
    ) -> Storage<'b> {
        let root = root_of(group, self.cluster);
        let namespace = namespace.as_str();
        let claim = key.claim_name(name);
        let volume = names::of_reader_volume(namespace, &claim);
        Storage {
            group,
            namespace,
            volume,
            claim,
            path: format!("{root}/models/{key}"),
            component: "model",
            model: Some(key),
        }
    }

    /// Returns whether pods can use it.
    fn keep_up(&mut self, storage: &Storage, plan: &mut Plan) -> bool {
        self.wanted.insert(storage.volume.clone());
        let volume = named(&self.cluster.volumes, &storage.volume);
        let claim = self.claims.get(&storage.volume).copied();
        // A volume's path cannot change, and it goes only after its claim.
        let is_outdated =
            volume.is_some_and(|it| is_deleted(it) || path_of(it) != Some(&storage.path));
        if !is_outdated && !claim.is_some_and(|it| is_deleted(it) || phase(it) == Some("Lost")) {
            let is_bound =
                claim.is_some_and(|it| phase(it) == Some("Bound") && is_on_its_own_volume(it));
            if !is_bound && !self.may_open(storage, plan) {
                return false;
            }
            if let Some(error) = read_only::writable_mounts(
                self.usage
                    .writers
                    .get(&storage.volume)
                    .into_iter()
                    .flatten(),
            ) {
                plan.error = Some(error);
            }
            plan.steps.extend(drift::apply(storage.volume(), volume));
            plan.steps.extend(drift::apply(storage.claim(), claim));
            plan.steps.extend(
                volume
                    .zip(claim)
                    .filter(|_| !is_bound)
                    .and_then(|(volume, claim)| help_binding(volume, claim)),
            );
            return is_bound;
        }
        // At once, even under pods: new ones must not get the folder of another model, or one that nothing fills.
        plan.steps.extend(claim.and_then(Step::delete));
        plan.steps
            .extend(volume.filter(|_| is_outdated).and_then(Step::delete));
        if let Some(pods) = self.usage.by_volume.get(&storage.volume) {
            let message = format!(
                "the claim {}/{} has to be made anew, and new pods cannot use it until these are gone; delete {}",
                storage.namespace,
                storage.claim,
                some_of(pods)
            );
            plan.error
                .get_or_insert(Error::new(Reason::ClaimInUse, message));
        }
        false
    }

    /// Whether the claim can be made, and give no pod a writable mount.
    fn may_open(&self, storage: &Storage, plan: &mut Plan) -> bool {
        if let Some(pods) = self.usage.writers.get(&storage.volume) {
            let message = format!(
                "the claim {}/{} is not made while pods would mount it without readOnly; delete {}",
                storage.namespace,
                storage.claim,
                some_of(pods.iter().map(|pod| pod.id()).collect::<BTreeSet<_>>())
            );
            plan.error
                .get_or_insert(Error::new(Reason::WritableMount, message));
            return false;
        }
        let scope = Scope {
            namespace: storage.namespace.into(),
            group: storage.group.name_any(),
        };
        if self.checked.contains(&scope) {
            return true;
        }
        plan.error = plan
            .error
            .take()
            .or_else(|| read_only::lack_of_storage_class(self.cluster));
        plan.unchecked.insert(scope);
        false
    }

    /// Call once every model is planned. A claim in use outlasts its model, so that one deleted by mistake can come
    /// back under running pods. One whose namespace is no longer selected goes at once.
    pub fn leftovers(mut self) -> Vec<Step> {
        let mut steps = Vec::new();
        for volume in self
            .cluster
            .volumes
            .iter()
            .filter(|it| !self.wanted.contains(&it.name_any()))
        {
            let (Some(key), name) = (model_of(volume), volume.name_any()) else {
                continue;
            };
            let claim = self.claims.remove(&name);
            if self.is_revoked(&key, &name) || !self.usage.by_volume.contains_key(&name) {
                steps.extend(claim.map_or_else(|| Step::collect(&**volume), Step::collect));
            }
        }
        let is_stray = |(name, claim): &(String, &PersistentVolumeClaim)| {
            !self.wanted.contains(name) && is_on_its_own_volume(claim)
        };
        steps.extend(
            self.claims
                .into_iter()
                .filter(is_stray)
                .filter_map(|(_, claim)| Step::collect(claim)),
        );
        steps
    }
}
