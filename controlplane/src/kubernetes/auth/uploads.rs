//! Decides who may upload to a model: whoever may write it, and the Job that reads its volume.

use k8s_openapi::api::{authentication::v1::UserInfo, core::v1::Pod};
use kube::{Api, ResourceExt};
use modelcache_manifest::{Error, ModelKey, Reason, Result, Source};
use modelcache_proto::status::from_error;
use tonic::{Status, metadata::MetadataMap};

use super::{ClusterAuthority, Permission, bearer_token, denied, unknown_token};
use crate::{
    clock::unix_time,
    kubernetes::{
        api,
        crds::model::{AnyModel, ClusterCachedModel},
        volume_reader::{AUDIENCE, job_name},
        write_proof,
    },
    model::Model,
};

const POD_NAME: &str = "authentication.kubernetes.io/pod-name";
const POD_UID: &str = "authentication.kubernetes.io/pod-uid";

struct Found {
    model: Model,
    /// The model has the annotation of the caller's proof.
    is_proven: bool,
    is_resolved: bool,
}

impl ClusterAuthority {
    /// No refusal says whether the model exists.
    pub(super) async fn model_to_upload_to(
        &self,
        caller: &MetadataMap,
        proof: &str,
        key: &ModelKey,
    ) -> Result<Model, Status> {
        let _slot = self.admin_review_slots.acquire().await;
        if !proof.is_empty() {
            let found = self.find(key, proof).await.map_err(from_error)?;
            let proven = found.filter(|found| found.is_proven);
            return proven.map(|found| found.model).ok_or_else(|| {
                Status::permission_denied(
                    "the model lacks the annotation that shows your right to write it; check this \
                     machine's clock",
                )
            });
        }

        let token = bearer_token(caller)?;
        if let Some(user) = self.review_token(token, None).await? {
            let permission = Permission::on_any_model(&["update", "patch"], key);
            if !self.has_permission(&user, &permission).await? {
                return Err(denied(user, "update", &permission));
            }
            let missing = Error::new(
                Reason::ModelNotFound,
                format!("there is no model {key}; create it"),
            );
            let found = self
                .find(key, "")
                .await
                .and_then(|found| found.ok_or(missing));
            return Ok(found.map_err(from_error)?.model);
        }

        let user = self
            .review_token(token, Some(AUDIENCE))
            .await?
            .ok_or_else(unknown_token)?;
        let model = self.model_of_reader(&user, key).await.map_err(from_error)?;
        model.ok_or_else(|| {
            Status::permission_denied(
                "the token is not of the Job that reads this model's volume now",
            )
        })
    }

    async fn find(&self, key: &ModelKey, proof: &str) -> Result<Option<Found>> {
        let now = unix_time();
        let describe = |object: AnyModel| {
            let is_proven = write_proof::holds(proof, object.metadata.annotations.as_ref(), now);
            let model = object.model()?;
            let is_resolved = object.stored_status().rollout.is_resolved_for(&model);
            Ok(Found {
                model,
                is_proven,
                is_resolved,
            })
        };

        if key.is_cluster_wide() {
            let models = Api::<ClusterCachedModel>::all(self.client.clone());
            let object = api::call("read the model", models.get_opt(key.name.as_str())).await?;
            object.map(|object| describe(object.any())).transpose()
        } else {
            self.read_model(key)
                .await?
                .map(|object| describe(object.any()))
                .transpose()
        }
    }

    /// Returns the model if it waits for a volume, and the token's pod is of the volume's Job.
    /// Whoever could forge such a pod could also write to the volume.
    async fn model_of_reader(&self, user: &UserInfo, key: &ModelKey) -> Result<Option<Model>> {
        let extra = |name: &str| user.extra.as_ref()?.get(name)?.first().cloned();
        let Some(pod) = extra(POD_NAME) else {
            return Ok(None);
        };
        let unresolved = self.find(key, "").await?.filter(|found| !found.is_resolved);
        let Some(Found { model, .. }) = unresolved else {
            return Ok(None);
        };
        let is_volume = model
            .spec
            .request()
            .is_ok_and(|request| matches!(request.source, Source::Volume(_)));

        let namespace = if key.is_cluster_wide() {
            &self.namespace
        } else {
            key.namespace.as_str()
        };
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let pod = api::call("read the pod", pods.get_metadata_opt(&pod)).await?;
        let is_reader = pod.is_some_and(|pod| {
            let mut owners = pod.owner_references().iter();
            pod.uid() == extra(POD_UID)
                && owners.any(|owner| owner.kind == "Job" && owner.name == job_name(&model))
        });
        Ok((is_volume && is_reader).then_some(model))
    }
}
