//! Answers the calls that change models and admit nodes.

use std::{net::IpAddr, sync::Arc};

use modelcache_manifest::{ModelKey, Name, NodeName, Result};
use modelcache_proto::status::from_error;
use tonic::metadata::MetadataMap;

use super::{DEFAULT_NAMESPACE, RequestKey, Standalone, put_node, revisions_of};
use crate::{
    authority::{Authority, Operation},
    engine::{Engine, nodes::name_taken},
    model::{Model, Spec},
    policy::scope::{self, Labels},
};

/// Every caller may do anything, since the listener has already checked the shared token, if one is
/// configured.
#[async_trait::async_trait]
impl Authority for Standalone {
    async fn authorize(&self, _: &MetadataMap, _: Operation<'_>) -> Result<(), tonic::Status> {
        Ok(())
    }

    async fn authorize_upload(
        &self,
        _: &MetadataMap,
        _: &str,
        engine: &Engine,
        key: &ModelKey,
    ) -> Result<Model, tonic::Status> {
        Ok(engine
            .models
            .get(key)
            .map_err(from_error)?
            .snapshot()
            .model
            .clone())
    }

    async fn identify(&self, _: &MetadataMap) -> Result<Option<NodeName>, tonic::Status> {
        Ok(None)
    }

    async fn admit(&self, engine: &Engine, node: &NodeName, group: &Name) -> Result<()> {
        let is_connected_in_other_group = engine
            .nodes
            .get(node)
            .is_some_and(|known| known.silent_since.is_none() && known.membership.group != *group);
        if is_connected_in_other_group {
            return Err(name_taken(node));
        }
        put_node(engine, node.clone(), group.clone());
        self.save_nodes(engine).await;
        Ok(())
    }

    fn note_first_report(&self, engine: &Engine, node: &NodeName) {
        self.keep_unknown_copies(engine, node);
    }

    /// The Hub endpoint serves the default namespace's models, and so has its policies.
    async fn labels_of_hub_client(&self, _: Option<NodeName>, _: IpAddr) -> Result<Option<Labels>> {
        Ok(Some(scope::labels_by_name(DEFAULT_NAMESPACE)))
    }

    fn shares_credentials(&self) -> bool {
        self.settings.share_credentials
    }

    async fn assign(
        &self,
        engine: &Arc<Engine>,
        key: &ModelKey,
        spec: Spec,
        refresh: bool,
    ) -> Result<Model> {
        let saved = self.save_model(engine, key, refresh, |_| Ok(spec)).await?;
        let mut assigned = self.assigned_since_start.lock().unwrap();
        assigned.insert(key.clone(), saved.model.clone());
        Ok(saved.model)
    }

    async fn unassign(&self, engine: &Engine, key: &ModelKey) -> Result<bool> {
        let mut models = self.models.lock().await;
        self.set_retired(revisions_of(engine, key), true).await;
        self.assigned_since_start.lock().unwrap().remove(key);
        self.remove_model(engine, key, &mut models).await
    }

    async fn accept_state(&self, engine: &Engine) -> Vec<ModelKey> {
        self.retire_unknown_copies(engine).await
    }

    /// Callers who ask for the same model and groups share one attempt, which continues even if
    /// they all disconnect.
    async fn request(
        self: Arc<Self>,
        engine: Arc<Engine>,
        key: ModelKey,
        spec: Spec,
    ) -> Result<()> {
        let key = RequestKey {
            model: key,
            groups: spec.node_groups.clone(),
        };
        let pending = {
            let mut requests = self.requests.lock().await;
            requests
                .entry(key.clone())
                .or_insert_with(|| self.clone().spawn_request(engine, key, spec))
                .clone()
        };
        pending.await
    }
}
