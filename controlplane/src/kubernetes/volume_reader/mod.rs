//! Reads a `pvc://` source, by a Job in the model's own namespace that uploads its files.
//!
//! The control plane may run that Job only where a Role allows it, so it cannot watch those Jobs.
//! Each attempt to resolve the model looks at the Job instead, and creates it if it is missing.
//! Kubernetes removes a Job some time after its end, and the next attempt then starts another.
//!
//! `job` builds the Job, and `progress` says how it is doing. Neither does I/O.

mod job;
mod progress;

use k8s_openapi::{
    api::{
        batch::v1::Job,
        core::v1::{PersistentVolumeClaim, Pod},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use modelcache_manifest::{Error, Reason, Result, VolumeSource};

pub use self::job::{AUDIENCE, job_name};
use self::{job::ReaderJob, progress::Progress};
use super::{
    api,
    cluster::object::{claims_of, is_deleted, node_of},
    crds::{
        group::CacheNodeGroup,
        model::{CachedModel, ClusterCachedModel},
    },
    names::{JOB_NAME, PRODUCT},
    settings::Settings,
    webhook::wait_settings,
};
use crate::model::Model;

const ROLE: &str = "modelcache-read-volumes";
/// An annotation on a model. It has the user that reads the volume.
const READ_AS: &str = "modelcache.dev/read-as-user";
const PODS_PER_PAGE: u32 = 200;

pub struct VolumeReader {
    pub client: Client,
    pub settings: Settings,
}

impl VolumeReader {
    /// Returns how far the Job is, or why it cannot run.
    pub async fn read(&self, model: &Model, volume: &VolumeSource) -> Result<Error> {
        let namespace = self.settings.credentials_namespace(&model.key);
        let jobs = Api::<Job>::namespaced(self.client.clone(), namespace);
        let name = job_name(model);

        let Some(job) = api::call("read the Job", jobs.get_opt(&name)).await? else {
            let job = self.build(model, volume, namespace).await?;
            let creating = api::with_timeout(jobs.create(&PostParams::default(), &job)).await;
            creating.map_err(|error| self.refusal("create the Job", namespace, &error))?;
            return Ok(progress::reading(&name));
        };

        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let of_job = ListParams::default().labels(&format!("{JOB_NAME}={name}"));
        let pod = api::call("list the Job's pods", pods.list(&of_job))
            .await?
            .into_iter()
            .next();
        let Progress {
            status,
            must_start_again,
        } = progress::of_job(&job, pod.as_ref(), Timestamp::now());
        if must_start_again {
            let deleting = api::with_timeout(jobs.delete(&name, &DeleteParams::background())).await;
            deleting.map_err(|error| self.refusal("delete the Job", namespace, &error))?;
        }
        Ok(status)
    }

    fn refusal(&self, action: &str, namespace: &str, error: &kube::Error) -> Error {
        // A quota or an admission policy refuses with the same code, in other words.
        let lacks_role = match error {
            kube::Error::Api(status) => {
                status.code == 403 && status.message.contains("resource \"jobs\"")
            }
            _ => false,
        };
        if !lacks_role {
            return api::describe(action, error);
        }

        let message = format!(
            "modelcache may not run the Job that reads the volume; allow it with `kubectl -n \
             {namespace} create role {ROLE} --verb=create,delete --resource=jobs && kubectl -n \
             {namespace} create rolebinding {ROLE} --role={ROLE} --serviceaccount={}:{PRODUCT}`",
            self.settings.namespace
        );
        Error::new(Reason::KubernetesRefused, message)
    }

    async fn build(&self, model: &Model, volume: &VolumeSource, namespace: &str) -> Result<Job> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace);
        let Some(claim) = api::call("read the claim", claims.get_opt(&volume.claim)).await? else {
            let message = format!(
                "namespace {namespace} has no claim {}; create it, or fix the source",
                volume.claim
            );
            return Err(Error::new(Reason::SourceNotFound, message));
        };

        let groups = Api::<CacheNodeGroup>::all(self.client.clone());
        let first_group = model
            .spec
            .groups()?
            .pop_first()
            .expect("a model has a group");
        let group = api::call("read the group", groups.get_opt(first_group.as_str())).await?;
        let job = ReaderJob {
            model,
            volume,
            claim: &claim,
            user_pod: self.find_pod_using(&claim).await?,
            read_as: self.read_as(model).await?,
            image: wait_settings(group.as_ref(), &self.settings)?,
            tolerations: group
                .map(|group| group.spec.tolerations)
                .unwrap_or_default(),
            settings: &self.settings,
        };
        job.build()
    }

    async fn read_as(&self, model: &Model) -> Result<Option<i64>> {
        let name = model.key.name.as_str();
        let metadata = if model.key.is_cluster_wide() {
            let models = Api::<ClusterCachedModel>::all(self.client.clone());
            api::call("read the model", models.get_metadata(name))
                .await?
                .metadata
        } else {
            let models =
                Api::<CachedModel>::namespaced(self.client.clone(), model.key.namespace.as_str());
            api::call("read the model", models.get_metadata(name))
                .await?
                .metadata
        };

        let Some(text) = metadata.annotations.unwrap_or_default().remove(READ_AS) else {
            return Ok(None);
        };
        match text.trim().parse::<i32>() {
            Ok(user @ 1..) => Ok(Some(user.into())),
            _ => Err(Error::invalid(format!(
                "{READ_AS}: write the number of a user other than root"
            ))),
        }
    }

    /// Finds a pod of the team's that has the claim mounted on some node.
    async fn find_pod_using(&self, claim: &PersistentVolumeClaim) -> Result<Option<Pod>> {
        let pods =
            Api::<Pod>::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default());
        let params = ListParams::default()
            .fields("status.phase!=Succeeded,status.phase!=Failed")
            .limit(PODS_PER_PAGE);
        let uses_claim = |pod: &Pod| {
            node_of(pod).is_some()
                && !is_deleted(pod)
                && claims_of(pod).any(|name| name == claim.name_any())
        };

        let mut pages = api::Pages::new(pods, params);
        while let Some(page) = pages.next_page().await? {
            if let Some(pod) = page.into_iter().find(uses_claim) {
                return Ok(Some(pod));
            }
        }
        Ok(None)
    }
}
