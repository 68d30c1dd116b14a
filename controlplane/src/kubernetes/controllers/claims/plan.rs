//! Decides the models' claims and volumes: one pair for each model or collection, group and
//! namespace.

use std::collections::{BTreeSet, HashSet};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use modelcache_manifest::{Collection, Error, ModelKey, Name, Reason};

use super::read_only::{self, Scope};
use crate::{
    kubernetes::{
        action::Action,
        cluster::{
            membership::node_selector,
            object::{
                expected_volume, is_bound, is_deleted, is_lost, is_on_its_own_volume, model_of,
                path_of,
            },
            terms::Term,
            usage,
            view::ClusterView,
        },
        controllers::model::collection,
        crds::group::CacheNodeGroup,
        names::{self, component},
        objects::{
            metadata::Owner,
            volume::{LocalVolume, speed_up_binding},
        },
    },
    policy::{condition::name_some, placement::Placement},
};

/// Plans one model. Call [`Self::plan_model`] if the model exists, and then [`Self::plan_unused`].
pub struct ClaimPlanner<'a> {
    model: &'a ModelKey,
    view: &'a ClusterView<'a>,
    /// The scopes in which the watch is known to have every pod that could write to a claim.
    checked: &'a HashSet<Scope>,
    /// The volumes that the model needs.
    wanted_volumes: HashSet<String>,
    /// The groups that the model is on.
    groups: HashSet<String>,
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
    pub fn new(
        model: &'a ModelKey,
        view: &'a ClusterView<'a>,
        checked: &'a HashSet<Scope>,
    ) -> Self {
        Self {
            model,
            view,
            checked,
            wanted_volumes: HashSet::new(),
            groups: HashSet::new(),
        }
    }

    pub fn plan_model(&mut self, placement: &Placement) -> ClaimsPlan {
        let model = self.model;
        let cluster = self.view.cluster;
        let mut plan = ClaimsPlan::default();
        self.groups = placement.groups.keys().map(Name::to_string).collect();

        for (group_name, selected_namespaces) in &placement.groups {
            let Some(group) = cluster.groups.named(group_name.as_str()) else {
                continue;
            };
            let mut namespaces: Vec<_> = selected_namespaces.iter().collect();
            if !model.is_cluster_wide() {
                namespaces.push(&model.namespace);
            }
            namespaces.retain(|namespace| cluster.has_namespace(namespace.as_str()));

            let claims: Vec<_> = namespaces
                .into_iter()
                .map(|namespace| self.plan_namespace(group, group_name, namespace, &mut plan))
                .collect();
            if claims.iter().all(Option::is_some) {
                // The usual name is the shortest.
                plan.bound
                    .extend(claims.into_iter().flatten().min_by_key(String::len));
            }
        }
        plan.error = plan.error.or_else(|| self.revoked_pods_error());
        plan
    }

    /// Plans the usual claim, and each substitute that a pod names. Returns the first usable one.
    fn plan_namespace(
        &mut self,
        group: &CacheNodeGroup,
        group_name: &Name,
        namespace: &Name,
        plan: &mut ClaimsPlan,
    ) -> Option<String> {
        let mut usable = None;
        for (index, claim) in names::claim_names(&self.model.name, group_name).enumerate() {
            let volume = Term::Volume(names::model_volume(namespace.as_str(), &claim));
            if index > 0 && self.view.cluster.model_pods.with(volume).next().is_none() {
                continue;
            }
            let wanted = self.wanted_volume(self.model, group, namespace, &claim);
            if self.plan_claim(&wanted, plan) {
                usable.get_or_insert(claim);
            }
        }
        usable
    }

    fn wanted_volume<'b>(
        &self,
        model: &'b ModelKey,
        group: &'b CacheNodeGroup,
        namespace: &'b Name,
        claim_name: &str,
    ) -> LocalVolume<'b> {
        let folder = match collection::of_key(model, self.view.cluster) {
            Some(collection) => format!("{}/{namespace}/{collection}", Collection::FOLDER),
            None => format!("models/{model}"),
        };
        LocalVolume {
            owner: Owner::group(group, component::MODEL),
            nodes: node_selector(group),
            volume_name: names::model_volume(namespace.as_str(), claim_name),
            claim_namespace: namespace.as_str(),
            claim_name: claim_name.into(),
            path: format!("{}/{folder}", self.view.cluster.cache_path(group)),
            model: Some(model),
        }
    }

    /// Returns whether pods can use the claim.
    fn plan_claim(&mut self, wanted: &LocalVolume, plan: &mut ClaimsPlan) -> bool {
        self.wanted_volumes.insert(wanted.volume_name.clone());
        let volume = self.view.cluster.volumes.named(&wanted.volume_name);
        let claim = self
            .view
            .cluster
            .model_claims
            .get(wanted.claim_namespace, &wanted.claim_name);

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
        let writable = usage::writers(&wanted.volume_name, self.view.cluster);
        if let Some(error) = read_only::writable_mounts_error(writable) {
            plan.error = Some(error);
        }
        plan.actions
            .extend(wanted.apply(volume, claim, self.view.cluster));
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
        let pods = usage::ids(usage::holders(&wanted.volume_name, self.view.cluster));
        if !pods.is_empty() {
            let message = format!(
                "the claim {}/{} is made anew once its pods are gone, and until then the webhooks \
                 give new pods a substitute; roll or delete {}",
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
        let pods = usage::ids(usage::writers(&wanted.volume_name, self.view.cluster));
        if !pods.is_empty() {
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
            group: names::group_of(&wanted.claim_name).into(),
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
    /// volume's namespace.
    fn is_revoked(&self, volume: &str) -> bool {
        self.model.is_cluster_wide()
            && self.groups.contains(names::group_of(volume))
            && !self.wanted_volumes.contains(volume)
    }

    fn revoked_pods_error(&self) -> Option<Error> {
        let cluster = self.view.cluster;
        let volumes = cluster.volumes.with(Term::Model(self.model.clone()));
        let revoked = volumes
            .map(ResourceExt::name_any)
            .filter(|volume| self.is_revoked(volume));
        let pods = name_some(usage::ids(
            revoked.flat_map(|volume| usage::holders(&volume, cluster)),
        ));
        if pods.is_empty() {
            return None;
        }
        let message = format!(
            "pods of namespaces that it is not for still have its folder mounted; delete {pods}"
        );
        Some(Error::new(Reason::ClaimInUse, message))
    }

    /// Deletes the model's claims and volumes that it does not need.
    ///
    /// A claim that pods hold outlasts its model, so that a model that was deleted by mistake can
    /// come back under them. A revoked claim goes at once.
    pub fn plan_unused(self) -> Vec<Action> {
        let cluster = self.view.cluster;
        let of_model = || Term::Model(self.model.clone());
        let mut actions = Vec::new();
        for volume in cluster.volumes.with(of_model()) {
            let name = volume.name_any();
            let is_held = || !usage::holders(&name, cluster).is_empty() && !self.is_revoked(&name);
            if self.wanted_volumes.contains(&name) || is_held() {
                continue;
            }
            let claim = names::parse_model_volume(&name)
                .and_then(|(namespace, claim)| cluster.model_claims.get(namespace, claim));
            actions.extend(match claim {
                Some(claim) => Action::delete_if_ours(claim),
                None => Action::delete_if_ours(volume),
            });
        }

        for claim in cluster.model_claims.with(of_model()) {
            let volume = expected_volume(claim);
            let has_volume = cluster.volumes.named(&volume).and_then(model_of).is_some();
            if !has_volume
                && !self.wanted_volumes.contains(&volume)
                && is_on_its_own_volume(claim)
                && self.answers_for(claim)
            {
                actions.extend(Action::delete_if_ours(claim));
            }
        }
        actions
    }

    /// Whether a claim that has no volume is this model's to delete. Its name fits two models, and
    /// the other may have just created it. The namespace's own model comes first.
    fn answers_for(&self, claim: &PersistentVolumeClaim) -> bool {
        let namespace = claim.namespace().unwrap_or_default();
        let models = names::models_of_claim(&namespace, &claim.name_any());
        let existing = models
            .iter()
            .find(|model| self.view.cluster.model(model).is_some());
        existing.or(models.first()) == Some(self.model)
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
        let model = ModelKey::parse(namespace.unwrap_or("team"), "m").unwrap();
        let mut planner = ClaimPlanner::new(&model, &view, &checked);
        let mut plan = ClaimsPlan::default();
        if namespace.is_some() {
            let selected = selected.iter().map(|name| name.parse().unwrap()).collect();
            let placement = Placement {
                groups: [("g".parse().unwrap(), selected)].into(),
                ..Placement::default()
            };
            plan = planner.plan_model(&placement);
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
        let volume = json!(without_volume.objects.volumes.iter().next());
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
    fn a_new_claim_of_a_cluster_model_is_not_taken_for_a_deleted_namesakes() {
        let mut cluster = TestCluster::new();
        add(
            &mut cluster.objects.model_claims,
            TestCluster::model_claim(),
        );
        let spec = json!({ "source": "o/m", "nodeGroups": ["g"], "namespaceSelector": {} });
        add(
            &mut cluster.objects.cluster_models,
            plain("m").with(&["spec"], spec),
        );
        assert_eq!(deletions(&plan_for(&cluster, None, &[]).actions), NOTHING);
        assert_eq!(
            deletions(&plan_for(&cluster, Some("_cluster"), &[]).actions),
            [CLAIM]
        );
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

    #[test]
    fn a_substitute_is_made_for_a_pod_that_names_it_at_the_size_that_the_namespace_demands() {
        let mut cluster = with_claim_on("team/m");
        let limits = json!([{ "type": "PersistentVolumeClaim", "min": { "storage": "1Gi" } }]);
        add(
            &mut cluster.objects.limit_ranges,
            plain("team/limits").with(&["spec", "limits"], limits),
        );
        add(
            &mut cluster.objects.model_claims,
            TestCluster::model_claim().deleted(),
        );
        for claim in ["m.alt2.g", "m.alt9.g", "m.other.g"] {
            add(
                &mut cluster.objects.model_pods,
                plain(&format!("team/{claim}")).mounting(claim),
            );
        }
        let plan = plan_for(&cluster, Some("team"), &[]);
        let [claim] = applied(&plan.actions, "PersistentVolumeClaim")[..] else {
            panic!("there is not one claim")
        };
        assert_eq!(claim["metadata"]["name"], "m.alt2.g");
        assert_eq!(claim["spec"]["resources"]["requests"]["storage"], "1Gi");
    }
}
