//! Writes the model that an upload is for, with the user's own credentials.

use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams, PostParams},
};
use modelcache_manifest::{Error, ModelKey, Result};
use modelcache_proto::v1;
use serde_json::{Value, json};

use super::{Cluster, namespace};
use crate::{
    clock::unix_time,
    kubernetes::{
        api,
        crds::model::{CachedModel, ClusterCachedModel},
        write_proof,
    },
    service::render,
};

impl Cluster {
    /// The models that are written in this namespace, which may be `_cluster`.
    pub async fn own_models(&self, key: &ModelKey) -> Result<Vec<v1::Model>> {
        let params = ListParams::default();
        if key.is_cluster_wide() {
            let models = Api::<ClusterCachedModel>::all(self.client.clone());
            let listed = api::call("list the models", models.list(&params)).await?;
            return Ok(listed
                .iter()
                .filter_map(|model| namespace::describe(model.any()))
                .collect());
        }

        let listed = api::call("list the models", self.models(key).list(&params)).await?;
        Ok(listed
            .iter()
            .filter_map(|model| namespace::describe(model.any()))
            .collect())
    }

    pub async fn model(&self, key: &ModelKey) -> Result<Option<v1::Model>> {
        if key.is_cluster_wide() {
            let mut models = self.own_models(key).await?.into_iter();
            return Ok(models.find(|model| model.name == key.name.as_str()));
        }

        let object = api::call(
            "read the model",
            self.models(key).get_opt(key.name.as_str()),
        )
        .await?;
        Ok(object.and_then(|object| namespace::describe(object.any())))
    }

    pub async fn create_model(&self, key: &ModelKey, spec: v1::ModelSpec) -> Result<()> {
        if key.is_cluster_wide() {
            return Err(Error::invalid(format!(
                "there is no ClusterCachedModel {}; create it first, with the source {}",
                key.name, spec.source
            )));
        }

        let object = CachedModel::new(
            key.name.as_str(),
            render::spec(Some(spec)).canonical()?.into(),
        );
        match api::with_timeout(self.models(key).create(&PostParams::default(), &object)).await {
            Ok(_) => Ok(()),
            Err(error) if api::status_code(&error) == Some(404) => Err(Error::invalid(format!(
                "there is no namespace {}; create it first",
                key.namespace
            ))),
            Err(error) => Err(api::describe("create the model", &error)),
        }
    }

    /// Sets the fields that an upload's flags can change, and no other.
    pub async fn update_model(&self, key: &ModelKey, spec: v1::ModelSpec) -> Result<()> {
        let fields = json!({
            "nodeGroups": spec.node_groups,
            "hubName": spec.hub_name,
            "collection": spec.collection,
        });
        let given = fields
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| *value != "");
        let given: Value = given
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        self.patch(key, json!({ "spec": given })).await
    }

    /// Calls `show` with a proof of the right to write the model, which is void afterwards.
    pub async fn with_write_proof<T>(
        &self,
        key: &ModelKey,
        show: impl AsyncFnOnce(String) -> Result<T>,
    ) -> Result<T> {
        let proof = write_proof::new(unix_time());
        let name = write_proof::annotation(&proof);
        let annotating = |value: Value| json!({ "metadata": { "annotations": { &name: value } } });

        self.patch(key, annotating(json!(""))).await?;
        let outcome = show(proof).await;
        // A proof that stays behind expires by itself.
        let _ = self.patch(key, annotating(Value::Null)).await;
        outcome
    }

    fn models(&self, key: &ModelKey) -> Api<CachedModel> {
        Api::namespaced(self.client.clone(), key.namespace.as_str())
    }

    async fn patch(&self, key: &ModelKey, patch: Value) -> Result<()> {
        let client = self.client.clone();
        let models: Api<DynamicObject> = if key.is_cluster_wide() {
            Api::all_with(client, &ApiResource::erase::<ClusterCachedModel>(&()))
        } else {
            Api::namespaced_with(
                client,
                key.namespace.as_str(),
                &ApiResource::erase::<CachedModel>(&()),
            )
        };

        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        api::call(
            "write the model",
            models.patch(key.name.as_str(), &params, &patch),
        )
        .await?;
        Ok(())
    }
}
