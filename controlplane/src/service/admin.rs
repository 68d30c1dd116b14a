//! Implements `modelcache.v1.ControlPlane`, the API with which operators manage models and nodes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use modelcache_manifest::{Error, ModelKey, Name, Reason};
use modelcache_proto::{
    fleet::errand::Task,
    status::from_error,
    v1::{self, control_plane_server::ControlPlane},
};
use tonic::{Request, Response, Status};

use super::{
    RpcResult, Service,
    maintenance::{NodeResponses, check_state, diagnosis_task},
    render,
    watchers::ModelEvents,
};
use crate::{authority::Operation, engine::entry::ModelSnapshot, model::Spec};

/// How long `AssignModel` waits for the model's source to be resolved.
const RESOLVE_WAIT: Duration = Duration::from_secs(5);

fn parse_key(namespace: &str, name: &str) -> Result<ModelKey, Status> {
    ModelKey::parse(namespace, name).map_err(from_error)
}

fn parse_writable_key(namespace: &str, name: &str) -> Result<ModelKey, Status> {
    let key = parse_key(namespace, name)?;
    if key.is_cluster_wide() {
        let message = "a ClusterCachedModel is written through Kubernetes; use kubectl";
        return Err(from_error(Error::invalid(message)));
    }
    Ok(key)
}

/// Parses a field that restricts a request to one name. An empty field matches every name.
fn parse_filter(text: &str) -> Result<Option<Name>, Status> {
    if text.trim().is_empty() {
        return Ok(None);
    }
    text.parse::<Name>().map(Some).map_err(from_error)
}

pub(super) fn matches_filter(filter: &Option<Name>, name: &Name) -> bool {
    filter.as_ref().is_none_or(|only| only == name)
}

/// Runs a change on a task of its own, so that a caller who disconnects cannot stop it half way.
async fn run_to_completion<T: Send + 'static>(
    change: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Status> {
    match tokio::spawn(change).await {
        Ok(outcome) => outcome.map_err(from_error),
        Err(error) => Err(Status::internal(error.to_string())),
    }
}

impl Service {
    /// Stores the model, and waits a short time for its source to be resolved.
    async fn assign_and_wait(
        self,
        key: ModelKey,
        spec: Spec,
        refresh: bool,
    ) -> Result<Arc<ModelSnapshot>, Error> {
        let Self {
            engine, authority, ..
        } = self;
        let entry = engine.models.get(&key).ok();
        let previous = entry.as_ref().map(|entry| entry.snapshot());
        let model = authority.assign(&engine, &key, spec, refresh).await?;

        // Assigning a model again without a change asks for an immediate retry.
        let is_unchanged = previous.is_some_and(|snapshot| snapshot.model == model);
        if is_unchanged && let Some(entry) = entry {
            entry.retry_now();
        }

        let snapshot = engine
            .models
            .wait_for_resolution(&model, RESOLVE_WAIT)
            .await;
        snapshot.ok_or_else(|| {
            let message = "it is stored, but not seen yet; get it again";
            Error::new(Reason::ControlPlaneUnavailable, message)
        })
    }
}

#[tonic::async_trait]
impl ControlPlane for Service {
    type WatchModelsStream = ModelEvents;
    type ListStorageStream = NodeResponses<v1::ListStorageResponse>;
    type VerifyStream = NodeResponses<v1::VerifyResponse>;
    type CollectGarbageStream = NodeResponses<v1::CollectGarbageResponse>;
    type DiagnoseStream = NodeResponses<v1::DiagnoseResponse>;

    async fn assign_model(
        &self,
        request: Request<v1::AssignModelRequest>,
    ) -> RpcResult<v1::AssignModelResponse> {
        let (caller, _, request) = request.into_parts();
        let key = parse_writable_key(&request.namespace, &request.name)?;
        self.authority
            .authorize(&caller, Operation::Assign(&key))
            .await?;

        let spec = render::spec(request.spec).canonical().map_err(from_error)?;
        let assignment = self.clone().assign_and_wait(key, spec, request.refresh);
        let snapshot = run_to_completion(assignment).await?;
        Ok(Response::new(v1::AssignModelResponse {
            model: Some(render::model(&snapshot)),
        }))
    }

    async fn unassign_model(
        &self,
        request: Request<v1::UnassignModelRequest>,
    ) -> RpcResult<v1::UnassignModelResponse> {
        let (caller, _, request) = request.into_parts();
        let key = parse_writable_key(&request.namespace, &request.name)?;
        self.authority
            .authorize(&caller, Operation::Unassign(&key))
            .await?;

        let Self {
            engine, authority, ..
        } = self.clone();
        let removal = async move { authority.unassign(&engine, &key).await };
        let existed = run_to_completion(removal).await?;
        Ok(Response::new(v1::UnassignModelResponse { existed }))
    }

    async fn get_model(
        &self,
        request: Request<v1::GetModelRequest>,
    ) -> RpcResult<v1::GetModelResponse> {
        let (caller, _, request) = request.into_parts();
        let key = parse_key(&request.namespace, &request.name)?;
        self.authority
            .authorize(&caller, Operation::Get(&key))
            .await?;

        let snapshot = self.engine.models.get(&key).map_err(from_error)?.snapshot();
        Ok(Response::new(v1::GetModelResponse {
            model: Some(render::model(&snapshot)),
        }))
    }

    async fn list_models(
        &self,
        request: Request<v1::ListModelsRequest>,
    ) -> RpcResult<v1::ListModelsResponse> {
        let (caller, _, request) = request.into_parts();
        let namespace = parse_filter(&request.namespace)?;
        self.authority
            .authorize(&caller, Operation::List(namespace.as_ref()))
            .await?;

        let snapshots = self.engine.models.snapshots();
        let models = snapshots
            .into_iter()
            .filter(|snapshot| !snapshot.model.key.is_compile_cache())
            .filter(|snapshot| matches_filter(&namespace, &snapshot.model.key.namespace))
            .map(|snapshot| render::model(&snapshot))
            .collect();
        Ok(Response::new(v1::ListModelsResponse { models }))
    }

    async fn watch_models(
        &self,
        request: Request<v1::WatchModelsRequest>,
    ) -> RpcResult<Self::WatchModelsStream> {
        let (caller, _, request) = request.into_parts();
        let namespace = parse_filter(&request.namespace)?;
        let name = parse_filter(&request.name)?;
        self.authority
            .authorize(&caller, Operation::Watch(namespace.as_ref()))
            .await?;

        let events = self.watchers.watch(self.engine.clone(), namespace, name)?;
        Ok(Response::new(events))
    }

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> RpcResult<v1::ListNodesResponse> {
        let (caller, _, request) = request.into_parts();
        self.authority
            .authorize(&caller, Operation::ListNodes)
            .await?;
        let group = parse_filter(&request.group)?;
        let only_model = match parse_filter(&request.name)? {
            Some(_) => Some(parse_key(&request.namespace, &request.name)?),
            None => None,
        };

        let mut models = BTreeMap::new();
        for snapshot in self.engine.models.snapshots() {
            let key = snapshot.model.key.clone();
            if only_model.as_ref().is_none_or(|only| *only == key) {
                models.insert(key, snapshot);
            }
        }

        // If the request names a model, only the nodes with a replica of that model are listed.
        let all_nodes = self.engine.nodes.all();
        let nodes = all_nodes
            .into_iter()
            .filter(|(_, node)| matches_filter(&group, &node.membership.group))
            .map(|(name, node)| render::node(&name, &node, &models))
            .filter(|node| only_model.is_none() || !node.models.is_empty())
            .collect();
        Ok(Response::new(v1::ListNodesResponse { nodes }))
    }

    async fn list_storage(
        &self,
        request: Request<v1::ListStorageRequest>,
    ) -> RpcResult<Self::ListStorageStream> {
        self.authority
            .authorize(request.metadata(), Operation::ListNodes)
            .await?;
        let request = request.into_inner();
        self.ask_nodes(&request.node, |_, _| Task::List(request.clone()))
    }

    async fn verify(&self, request: Request<v1::VerifyRequest>) -> RpcResult<Self::VerifyStream> {
        self.authority
            .authorize(request.metadata(), Operation::Maintain)
            .await?;
        let request = request.into_inner();
        self.ask_nodes(&request.node, |_, _| Task::Verify(request.clone()))
    }

    async fn collect_garbage(
        &self,
        request: Request<v1::CollectGarbageRequest>,
    ) -> RpcResult<Self::CollectGarbageStream> {
        self.authority
            .authorize(request.metadata(), Operation::Maintain)
            .await?;
        let request = request.into_inner();
        self.ask_nodes(&request.node, |_, _| Task::Collect(request.clone()))
    }

    async fn diagnose(
        &self,
        request: Request<v1::DiagnoseRequest>,
    ) -> RpcResult<Self::DiagnoseStream> {
        self.authority
            .authorize(request.metadata(), Operation::Maintain)
            .await?;
        let engine = self.engine.clone();
        let responses = self.ask_nodes(&request.get_ref().node, diagnosis_task)?;
        Ok(responses.map(|responses| {
            responses
                .map_ok(move |response| check_state(&engine, response))
                .boxed()
        }))
    }

    async fn accept_state(
        &self,
        request: Request<v1::AcceptStateRequest>,
    ) -> RpcResult<v1::AcceptStateResponse> {
        self.authority
            .authorize(request.metadata(), Operation::Maintain)
            .await?;
        let Self {
            engine, authority, ..
        } = self.clone();
        let models =
            run_to_completion(async move { Ok(authority.accept_state(&engine).await) }).await?;
        Ok(Response::new(v1::AcceptStateResponse {
            models: models.iter().map(ToString::to_string).collect(),
        }))
    }
}
