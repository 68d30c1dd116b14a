//! Decides the models' claims and volumes: one pair for each model, group and namespace.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use modelcache_manifest::{Error, ModelKey, Name, Reason};

use super::read_only::{self, Scope};
use crate::{
    kubernetes::{
        action::Action,
        cluster::{
            object::{
                each, expected_volume, is_bound, is_deleted, is_lost, is_on_its_own_volume,
                model_of, named, path_of,
            },
            view::ClusterView,
        },
        crds::group::CacheNodeGroup,
        names::{self, component},
        objects::volume::{LocalVolume, speed_up_binding},
    },
    policy::{condition::name_some, placement::Placement},
};

/// Plans one pass. Call [`Self::plan_model`] for every model, and then [`Self::plan_unused`].
pub struct ClaimPlanner<'a> {
    view: &'a ClusterView<'a>,
    /// The scopes in which the watch is known to have every pod that could write to a claim.
    checked: &'a HashSet<Scope>,
    /// The live claims, by the name of the volume that each should have.
    claims: HashMap<String, &'a PersistentVolumeClaim>,
    /// Each model's volumes that pods hold.
    held_volumes: HashMap<ModelKey, Vec<&'a String>>,
    /// The volumes that the models planned so far need.
    wanted_volumes: HashSet<String>,
    /// The groups of each model planned so far.
    planned_groups: HashMap<ModelKey, HashSet<String>>,
}

#[derive(Default)]
pub struct ClaimsPlan {
    pub actions: Vec<Action>,
    /// The claims that are ready in each of their namespaces.
    pub bound: Vec<String>,
    pub error: Option<Error>,
    /// The scopes whose pods must be checked before a claim is created there.
    pub unchecked: BTreeSet<Scope>,
}

impl<'a> ClaimPlanner<'a> {
    pub fn new(view: &'a ClusterView<'a>, checked: &'a HashSet<Scope>) -> Self {
        let mut held_volumes = HashMap::<_, Vec<_>>::new();
        for volume in view.usage.by_volume.keys() {
            if let Some(model) = named(&view.cluster.volumes, volume).and_then(model_of) {
                held_volumes.entry(model).or_default().push(volume);
            }
        }
        Self {
            view,
            checked,
            claims: each(&view.cluster.model_claims)
                .map(|claim| (expected_volume(claim), claim))
                .collect(),
            held_volumes,
            wanted_volumes: HashSet::new(),
            planned_groups: HashMap::new(),
        }
    }

    pub fn plan_model(&mut self, model: &ModelKey, placement: &Placement) -> ClaimsPlan {
        let cluster = self.view.cluster;
        let mut plan = ClaimsPlan::default();
        self.planned_groups.insert(
            model.clone(),
            placement.groups.keys().map(Name::to_string).collect(),
        );
        for (group_name, selected_namespaces) in &placement.groups {
            let Some(group) = named(&cluster.groups, group_name.as_str()) else {
                continue;
            };
            let mut namespaces: Vec<_> = selected_namespaces.iter().collect();
            if !model.is_cluster_wide() {
                namespaces.push(&model.namespace);
            }
            namespaces.retain(|namespace| cluster.has_namespace(namespace.as_str()));

            let claim_name = model.claim_name(group_name);
            let mut is_ready = !namespaces.is_empty();
            for namespace in namespaces {
                let wanted = self.wanted_volume(model, group, namespace, &claim_name);
                is_ready &= self.plan_claim(&wanted, &mut plan);
            }
            if is_ready {
                plan.bound.push(claim_name);
            }
        }
        plan.error = plan.error.or_else(|| self.revoked_pods_error(model));
        plan
    }

    fn wanted_volume<'b>(
        &self,
        model: &'b ModelKey,
        group: &'b CacheNodeGroup,
        namespace: &'b Name,
        claim_name: &str,
    ) -> LocalVolume<'b> {
        LocalVolume {
            group,
            component: component::MODEL,
            volume_name: names::model_volume(namespace.as_str(), claim_name),
            claim_namespace: namespace.as_str(),
            claim_name: claim_name.into(),
            path: format!("{}/models/{model}", self.view.cluster.cache_path(group)),
            model: Some(model),
        }
    }

    /// Returns whether pods can use the claim.
    fn plan_claim(&mut self, wanted: &LocalVolume, plan: &mut ClaimsPlan) -> bool {
        self.wanted_volumes.insert(wanted.volume_name.clone());
        let volume = named(&self.view.cluster.volumes, &wanted.volume_name);
        let claim = self.claims.get(&wanted.volume_name).copied();

        // A volume's path cannot be changed, and a volume goes only after its claim.
        let outdated_volume =
            volume.filter(|volume| is_deleted(*volume) || path_of(volume) != Some(&wanted.path));
        if outdated_volume.is_some()
            || claim.is_some_and(|claim| is_deleted(claim) || is_lost(claim))
        {
            self.plan_replacement(wanted, outdated_volume, claim, plan);
            return false;
        }

        let is_ready = claim.is_some_and(|claim| is_bound(claim) && is_on_its_own_volume(claim));
        if !is_ready && !self.may_create(wanted, plan) {
            return false;
        }
        let writable = self.view.usage.writable_by_volume.get(&wanted.volume_name);
        if let Some(error) = read_only::writable_mounts_error(writable.into_iter().flatten()) {
            plan.error = Some(error);
        }
        plan.actions.extend(wanted.apply(volume, claim));
        if !is_ready && let Some((volume, claim)) = volume.zip(claim) {
            plan.actions.extend(speed_up_binding(volume, claim));
        }
        is_ready
    }

    /// Deletes at once, even under running pods. New pods must not get another model's folder, or
    /// one that no daemon fills.
    fn plan_replacement(
        &self,
        wanted: &LocalVolume,
        outdated_volume: Option<&PersistentVolume>,
        claim: Option<&PersistentVolumeClaim>,
        plan: &mut ClaimsPlan,
    ) {
        plan.actions.extend(claim.and_then(Action::delete));
        plan.actions
            .extend(outdated_volume.and_then(Action::delete));
        if let Some(pods) = self.view.usage.by_volume.get(&wanted.volume_name) {
            let message = format!(
                "the claim {}/{} has to be made anew, and new pods cannot use it until these are \
                 gone; delete {}",
                wanted.claim_namespace,
                wanted.claim_name,
                name_some(pods)
            );
            plan.error
                .get_or_insert(Error::new(Reason::ClaimInUse, message));
        }
    }

    /// Whether it is certain that a new claim would give no pod a writable mount.
    fn may_create(&self, wanted: &LocalVolume, plan: &mut ClaimsPlan) -> bool {
        if let Some(pods) = self.view.usage.writable_by_volume.get(&wanted.volume_name) {
            let pods: BTreeSet<_> = pods.iter().map(|pod| pod.id()).collect();
            let message = format!(
                "the claim {}/{} is not made while pods would mount it without readOnly; delete {}",
                wanted.claim_namespace,
                wanted.claim_name,
                name_some(pods)
            );
            plan.error
                .get_or_insert(Error::new(Reason::WritableMount, message));
            return false;
        }

        let scope = Scope {
            namespace: wanted.claim_namespace.into(),
            group: wanted.group.name_any(),
        };
        if self.checked.contains(&scope) {
            return true;
        }
        if let Err(error) = read_only::check_storage_class(self.view.cluster) {
            plan.error.get_or_insert(error);
        }
        plan.unchecked.insert(scope);
        false
    }

    /// Whether a cluster-wide model is still on the volume's group, but no longer selects the
    /// volume's namespace. The model must have been planned.
    fn is_revoked(&self, model: &ModelKey, volume: &str) -> bool {
        let is_on_group = self
            .planned_groups
            .get(model)
            .is_some_and(|groups| groups.contains(names::group_of(volume)));
        model.is_cluster_wide() && is_on_group && !self.wanted_volumes.contains(volume)
    }

    fn revoked_pods_error(&self, model: &ModelKey) -> Option<Error> {
        let revoked = self
            .held_volumes
            .get(model)?
            .iter()
            .filter(|volume| self.is_revoked(model, volume));
        let pods = name_some(revoked.flat_map(|volume| &self.view.usage.by_volume[*volume]));
        if pods.is_empty() {
            return None;
        }
        let message = format!(
            "pods of namespaces that it is not for still have its folder mounted; delete {pods}"
        );
        Some(Error::new(Reason::ClaimInUse, message))
    }

    /// Deletes the claims and volumes that no model needs.
    ///
    /// A claim that pods hold outlasts its model, so that a model that was deleted by mistake can
    /// come back under them. A revoked claim goes at once.
    pub fn plan_unused(mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        for volume in each(&self.view.cluster.volumes) {
            let name = volume.name_any();
            if self.wanted_volumes.contains(&name) {
                continue;
            }
            let Some(model) = model_of(volume) else {
                continue;
            };
            let claim = self.claims.remove(&name);
            if self.view.usage.by_volume.contains_key(&name) && !self.is_revoked(&model, &name) {
                continue;
            }
            actions.extend(match claim {
                Some(claim) => Action::delete_if_ours(claim),
                None => Action::delete_if_ours(volume),
            });
        }

        // The unwanted claims that are left have lost their volumes.
        for (volume_name, claim) in self.claims {
            if !self.wanted_volumes.contains(&volume_name) && is_on_its_own_volume(claim) {
                actions.extend(Action::delete_if_ours(claim));
            }
        }
        actions
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubernetes::testing::*;

    const CLAIM: &str = "PersistentVolumeClaim m.g";
    const VOLUME: &str = "PersistentVolume modelcache.team.m.g";

    /// A cluster with the bound claim `team/m.g`, which shows `model`.
    fn with_claim_on(model: &str) -> TestCluster {
        let mut cluster = TestCluster::new();
        cluster.add_model_volume(model);
        add(
            &mut cluster.objects.model_claims,
            TestCluster::model_claim(),
        );
        cluster
    }

    /// Plans for the model `<namespace>/m` on the group `g`, or for no model at all.
    fn plan_for(cluster: &TestCluster, namespace: Option<&str>, selected: &[&str]) -> ClaimsPlan {
        let view = cluster.view();
        let checked = [Scope {
            namespace: "team".into(),
            group: "g".into(),
        }]
        .into();
        let mut planner = ClaimPlanner::new(&view, &checked);
        let mut plan = ClaimsPlan::default();
        if let Some(namespace) = namespace {
            let selected = selected.iter().map(|name| name.parse().unwrap()).collect();
            let placement = Placement {
                groups: [("g".parse().unwrap(), selected)].into(),
                ..Placement::default()
            };
            plan = planner.plan_model(&ModelKey::parse(namespace, "m").unwrap(), &placement);
        }
        plan.actions.extend(planner.plan_unused());
        plan
    }

    #[test]
    fn a_models_claim_stays_and_is_ready() {
        let plan = plan_for(&with_claim_on("team/m"), Some("team"), &[]);
        assert_eq!(deletions(&plan.actions), NOTHING);
        assert_eq!(plan.bound, ["m.g"]);
    }

    #[test]
    fn a_deleted_models_claim_goes_after_its_pods_and_its_volume_after_that() {
        let mut cluster = with_claim_on("team/m");
        let deletes = |cluster: &TestCluster| deletions(&plan_for(cluster, None, &[]).actions);
        cluster.add_model_pod("up");
        assert_eq!(deletes(&cluster), NOTHING);
        cluster.objects.model_pods.clear();
        assert_eq!(deletes(&cluster), [CLAIM]);
        cluster.objects.model_claims.clear();
        assert_eq!(deletes(&cluster), [VOLUME]);
    }

    #[test]
    fn a_claim_that_a_cluster_model_revokes_goes_even_under_pods() {
        let mut cluster = with_claim_on("_cluster/m");
        cluster.add_model_pod("up");
        assert_eq!(
            deletions(&plan_for(&cluster, Some("_cluster"), &["team"]).actions),
            NOTHING
        );

        let plan = plan_for(&cluster, Some("_cluster"), &[]);
        assert_eq!(deletions(&plan.actions), [CLAIM]);
        assert!(plan.error.unwrap().message.ends_with("delete team/server"));
    }

    #[test]
    fn a_claim_on_another_models_folder_is_replaced_even_under_pods() {
        let mut cluster = with_claim_on("_cluster/m");
        cluster.add_model_pod("up");
        let plan = plan_for(&cluster, Some("team"), &[]);
        assert_eq!(deletions(&plan.actions), [VOLUME, CLAIM]);
        assert_eq!(plan.error.unwrap().reason, Reason::ClaimInUse);
        assert_eq!(plan.bound, NOTHING);
    }

    #[test]
    fn a_lost_claim_or_one_whose_volume_was_deleted_is_replaced() {
        let mut lost = TestCluster::new();
        add(
            &mut lost.objects.model_claims,
            TestCluster::model_claim().in_phase("Lost"),
        );
        let mut without_volume = with_claim_on("team/m");
        let volume = json!(*without_volume.objects.volumes.remove(0));
        add(&mut without_volume.objects.volumes, volume.deleted());
        for cluster in [lost, without_volume] {
            assert_eq!(
                deletions(&plan_for(&cluster, Some("team"), &[]).actions),
                [CLAIM]
            );
        }
    }

    #[test]
    fn a_claim_without_a_volume_goes_only_if_it_is_really_ours() {
        let ours = TestCluster::model_claim;
        let table = [
            (ours(), vec![CLAIM]),
            (ours().copied(), vec![]),
            (ours().with(&["spec", "volumeName"], "theirs"), vec![]),
        ];
        for (claim, deleted) in table {
            let mut cluster = TestCluster::new();
            add(&mut cluster.objects.model_claims, claim);
            assert_eq!(deletions(&plan_for(&cluster, None, &[]).actions), deleted);
        }
    }

    #[test]
    fn no_claim_is_created_while_a_pod_could_write_to_it() {
        let mut cluster = TestCluster::new();
        let creates_claim =
            |plan: &ClaimsPlan| !applied(&plan.actions, "PersistentVolumeClaim").is_empty();
        assert!(creates_claim(&plan_for(&cluster, Some("team"), &[])));

        let unchecked = plan_for(&cluster, Some("own"), &[]);
        assert!(!creates_claim(&unchecked));
        assert_eq!(unchecked.unchecked.first().unwrap().namespace, "own");

        let container =
            json!({ "name": "c", "volumeMounts": [{ "name": "v", "mountPath": "/m" }] });
        let pod = plain("team/writable")
            .mounting("m.g")
            .with(&["spec", "containers"], [container]);
        add(&mut cluster.objects.model_pods, pod);
        let plan = plan_for(&cluster, Some("team"), &[]);
        assert!(!creates_claim(&plan));
        assert_eq!(plan.error.unwrap().reason, Reason::WritableMount);
    }
}
