//! The checks of `doctor` that ask Kubernetes.

use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::Deployment,
    core::v1::{Namespace, PersistentVolume, Pod},
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use modelcache_manifest::{Error, Reason, Result};
use modelcache_proto::v1::Check;
use serde_json::json;

use super::Cluster;
use crate::{
    kubernetes::{
        api,
        cluster::object::{is_deleted, label},
        crds::group::CacheNodeGroup,
        names::{COMPONENT, OURS, PRODUCT, READ_ONLY},
    },
    policy::condition::name_some,
};

const NO_SUCH_MODEL: &str = "doctor-asks-for-no-model";

fn writing_pod(group: &str) -> Pod {
    let pod = json!({
        "metadata": { "name": "modelcache-doctor" },
        "spec": {
            "volumes": [{ "name": "model", "persistentVolumeClaim": { "claimName": format!("{NO_SUCH_MODEL}.{group}") } }],
            "containers": [{ "name": "none", "image": "none", "volumeMounts": [{ "name": "model", "mountPath": "/m" }] }],
        },
    });
    serde_json::from_value(pod).expect("a fixed pod")
}

impl Cluster {
    pub async fn diagnose(&self) -> Vec<Check> {
        let checks = [
            ("groups", self.groups().await),
            ("init namespace", self.init_namespace().await),
            ("tenant", self.claims().await),
        ];
        let dry_runs = [self.webhook().await, self.read_only().await];
        checks
            .into_iter()
            .map(|(name, outcome)| Check::new(name, outcome))
            .chain(dry_runs)
            .collect()
    }

    async fn list_groups(&self) -> Result<Vec<CacheNodeGroup>> {
        let groups = Api::<CacheNodeGroup>::all(self.client.clone());
        Ok(
            api::call("list the groups", groups.list(&ListParams::default()))
                .await?
                .items,
        )
    }

    async fn groups(&self) -> Result<String> {
        let groups = self.list_groups().await?;
        let trouble = |group: &CacheNodeGroup| {
            let ready = group
                .status
                .as_ref()?
                .conditions
                .iter()
                .find(|it| it.r#type == "Ready" && it.status != "True")?;
            Some(format!(
                "the group {} is not ready, with {}: {}",
                group.name_any(),
                ready.reason,
                ready.message
            ))
        };
        match groups.iter().find_map(trouble) {
            Some(message) => Err(Error::invalid(message)),
            None if groups.is_empty() => {
                Err(Error::invalid("there is no CacheNodeGroup; create one"))
            }
            None => Ok(format!(
                "all are ready: {}",
                name_some(groups.iter().map(ResourceExt::name_any))
            )),
        }
    }

    async fn init_namespace_name(&self) -> Result<String> {
        let deployment = api::call(
            "read the control plane's Deployment",
            self.at_home::<Deployment>().get(PRODUCT),
        )
        .await?;
        let containers = deployment
            .spec
            .into_iter()
            .filter_map(|it| it.template.spec)
            .flat_map(|it| it.containers);
        let mut variables = containers.filter_map(|it| it.env).flatten();
        Ok(variables
            .find(|it| it.name == "MODELCACHE_INIT_NAMESPACE")
            .and_then(|it| it.value)
            .unwrap_or_default())
    }

    async fn init_namespace(&self) -> Result<String> {
        let name = self.init_namespace_name().await?;
        let found = api::call(
            "read the init namespace",
            Api::<Namespace>::all(self.client.clone()).get_opt(&name),
        )
        .await?;
        match found
            .filter(|it| !is_deleted(it))
            .as_ref()
            .map(|it| label(it, "pod-security.kubernetes.io/enforce"))
        {
            Some(Some("privileged")) => Ok(format!("{name} exists, and admits the prepare Job")),
            Some(_) => Err(Error::invalid(format!(
                "{name} may refuse the prepare Job; label it pod-security.kubernetes.io/enforce=privileged"
            ))),
            None => Err(Error::invalid(format!(
                "{name} has been deleted; run `helm upgrade --reuse-values` to put it back"
            ))),
        }
    }

    async fn claims(&self) -> Result<String> {
        let readers = ListParams::default().labels(&format!("{OURS},{COMPONENT}=model"));
        let volumes = api::call(
            "list the volumes",
            Api::<PersistentVolume>::all(self.client.clone()).list(&readers),
        )
        .await?;
        let is_usable = |it: &PersistentVolume| {
            it.status
                .as_ref()
                .is_some_and(|it| it.phase.as_deref() == Some("Bound"))
                && it
                    .spec
                    .iter()
                    .flat_map(|it| it.mount_options.iter().flatten())
                    .any(|option| option == "ro")
        };
        match name_some(
            volumes
                .iter()
                .filter(|it| !is_deleted(*it) && !is_usable(it))
                .map(ResourceExt::name_any),
        ) {
            none if none.is_empty() => Ok(format!(
                "all {} claims of models are bound and read-only",
                volumes.items.len()
            )),
            some => Err(Error::invalid(format!(
                "the volumes {some} are not bound and read-only; see their models' conditions"
            ))),
        }
    }

    /// Fails if a pod can write to a model now, or a new one could.
    async fn read_only(&self) -> Check {
        const NAME: &str = "read-only";
        let (groups, namespace) =
            match tokio::try_join!(self.list_groups(), self.init_namespace_name()) {
                Ok(found) => found,
                Err(error) => return Check::new(NAME, Err::<&str, _>(error)),
            };
        let reasons = [Reason::WritableMount, Reason::StorageClassMissing].map(Reason::as_str);
        let mut conditions = groups
            .iter()
            .flat_map(|group| &group.status)
            .flat_map(|status| &status.conditions);
        if let Some(trouble) =
            conditions.find(|it| it.status == "True" && reasons.contains(&it.reason.as_str()))
        {
            return Check::new(NAME, Err::<&str, _>(&trouble.message));
        }
        // No webhook sets `readOnly` in the init namespace, so there the policy has to refuse.
        let pods = Api::<Pod>::namespaced(self.client.clone(), &namespace);
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        for group in groups.iter().map(ResourceExt::name_any) {
            match api::call("try a pod", pods.create(&dry_run, &writing_pod(&group))).await {
                Err(refusal) if refusal.message.contains(READ_ONLY) => {}
                Err(other) => return Check::warning(NAME, format!("not checked: {other}")),
                Ok(_) => {
                    let message = format!(
                        "the API server admits a pod that could write to the models of {group}; run `helm upgrade \
                         --reuse-values` to put back the policy {READ_ONLY}"
                    );
                    return Check::new(NAME, Err::<&str, _>(message));
                }
            }
        }
        Check::new(
            NAME,
            Ok::<_, &str>("the API server refuses pods that could write to a model, and none runs"),
        )
    }

    /// Only our webhook would refuse this pod in those words. It is a dry run, so nothing is made.
    async fn webhook(&self) -> Check {
        let webhooks = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
        if let Ok(None) = api::bounded(webhooks.get_opt(PRODUCT)).await {
            return Check::warning(
                "webhook",
                "there is none, so labelled pods get no models; set webhook.enabled",
            );
        }
        let pod: Pod = serde_json::from_value(json!({
            "metadata": {
                "name": "modelcache-doctor",
                "labels": { "modelcache.dev/inject": "true" },
                "annotations": { "modelcache.dev/models": NO_SUCH_MODEL },
            },
            "spec": { "containers": [{ "name": "none", "image": "none" }] },
        }))
        .expect("a fixed pod");
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let said = api::call("try a pod", self.at_home().create(&dry_run, &pod))
            .await
            .err()
            .map(|it| it.message)
            .unwrap_or_default();
        let remedy =
            "check that the control plane runs, and that the API server can reach its port 7071";
        match &said {
            _ if said.contains("cannot create resource") => {
                Check::warning("webhook", "not checked, since you may not create pods")
            }
            _ if said.contains(&format!("no model {NO_SUCH_MODEL}")) => {
                Check::new("webhook", Ok::<_, &str>("the API server reaches it"))
            }
            _ => Check::new(
                "webhook",
                Err::<&str, _>(format!("it did not answer ({said}); {remedy}")),
            ),
        }
    }
}
