//! `modelcache.v1.ControlPlane`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use modelcache_manifest::{Error, ModelKey, Name, Reason};
use modelcache_proto::{
    fleet::errand::Task,
    status::from_error,
    v1::{self, control_plane_server::ControlPlane},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{
    Service,
    maintenance::{Answers, diagnosis},
    render,
};
use crate::{authority::Operation, engine::Engine};

const RESOLVE_WAIT: Duration = Duration::from_secs(5);

type Answer<T> = Result<Response<T>, Status>;

fn key(namespace: &str, name: &str) -> Result<ModelKey, Status> {
    ModelKey::parse(namespace, name).map_err(from_error)
}

fn writable_key(namespace: &str, name: &str) -> Result<ModelKey, Status> {
    let refusal = || {
        from_error(Error::invalid(
            "a ClusterCachedModel is written through Kubernetes; use kubectl",
        ))
    };
    Some(key(namespace, name)?)
        .filter(|key| !key.is_cluster_wide())
        .ok_or_else(refusal)
}

/// Empty means any.
fn filter(text: &str) -> Result<Option<Name>, Status> {
    (!text.trim().is_empty())
        .then(|| text.parse())
        .transpose()
        .map_err(from_error)
}

fn passes(filter: &Option<Name>, name: &Name) -> bool {
    filter.as_ref().is_none_or(|only| only == name)
}

#[tonic::async_trait]
impl ControlPlane for Service {
    type WatchModelsStream = ReceiverStream<Result<v1::WatchModelsResponse, Status>>;
    type ListStorageStream = Answers<v1::ListStorageResponse>;
    type VerifyStream = Answers<v1::VerifyResponse>;
    type CollectGarbageStream = Answers<v1::CollectGarbageResponse>;
    type DiagnoseStream = Answers<v1::DiagnoseResponse>;

    async fn assign_model(
        &self,
        request: Request<v1::AssignModelRequest>,
    ) -> Answer<v1::AssignModelResponse> {
        let (caller, _, asked) = request.into_parts();
        let key = writable_key(&asked.namespace, &asked.name)?;
        self.authority
            .authorize(&caller, Operation::Assign(&key))
            .await?;
        let spec = render::spec(asked.spec).canonical().map_err(from_error)?;
        let Self { engine, authority } = self.clone();
        // On a task of its own, so that a caller who leaves cannot stop it half way.
        let assigning = tokio::spawn(async move {
            let before = engine
                .models
                .get(&key)
                .ok()
                .map(|entry| (entry.snapshot(), entry));
            let model = authority.assign(&engine, &key, spec, asked.refresh).await?;
            if let Some((_, entry)) = before.filter(|(snapshot, _)| snapshot.model == model) {
                entry.retry_now();
            }
            let unseen = || {
                Error::new(
                    Reason::ControlPlaneUnavailable,
                    "it is stored, but not seen yet; get it again",
                )
            };
            engine
                .models
                .wait_for_resolution(&model, RESOLVE_WAIT)
                .await
                .ok_or_else(unseen)
        });
        let snapshot = assigning
            .await
            .map_err(|error| Status::internal(error.to_string()))?
            .map_err(from_error)?;
        Ok(Response::new(v1::AssignModelResponse {
            model: Some(render::model(&snapshot)),
        }))
    }

    async fn unassign_model(
        &self,
        request: Request<v1::UnassignModelRequest>,
    ) -> Answer<v1::UnassignModelResponse> {
        let key = writable_key(&request.get_ref().namespace, &request.get_ref().name)?;
        self.authority
            .authorize(request.metadata(), Operation::Unassign(&key))
            .await?;
        let Self { engine, authority } = self.clone();
        let unassigning = tokio::spawn(async move { authority.unassign(&engine, &key).await });
        let existed = unassigning
            .await
            .map_err(|error| Status::internal(error.to_string()))?
            .map_err(from_error)?;
        Ok(Response::new(v1::UnassignModelResponse { existed }))
    }

    async fn get_model(
        &self,
        request: Request<v1::GetModelRequest>,
    ) -> Answer<v1::GetModelResponse> {
        let key = key(&request.get_ref().namespace, &request.get_ref().name)?;
        self.authority
            .authorize(request.metadata(), Operation::Get(&key))
            .await?;
        let snapshot = self.engine.models.get(&key).map_err(from_error)?.snapshot();
        Ok(Response::new(v1::GetModelResponse {
            model: Some(render::model(&snapshot)),
        }))
    }

    async fn list_models(
        &self,
        request: Request<v1::ListModelsRequest>,
    ) -> Answer<v1::ListModelsResponse> {
        let namespace = filter(&request.get_ref().namespace)?;
        self.authority
            .authorize(request.metadata(), Operation::List(namespace.as_ref()))
            .await?;
        let models = self
            .engine
            .models
            .snapshots()
            .into_iter()
            .filter(|snapshot| passes(&namespace, &snapshot.model.key.namespace));
        Ok(Response::new(v1::ListModelsResponse {
            models: models.map(|snapshot| render::model(&snapshot)).collect(),
        }))
    }

    async fn watch_models(
        &self,
        request: Request<v1::WatchModelsRequest>,
    ) -> Answer<Self::WatchModelsStream> {
        let namespace = filter(&request.get_ref().namespace)?;
        let name = filter(&request.get_ref().name)?;
        self.authority
            .authorize(request.metadata(), Operation::Watch(namespace.as_ref()))
            .await?;
        let (events, stream) = mpsc::channel(1);
        let engine = self.engine.clone();
        tokio::spawn(async move {
            let wanted =
                |key: &ModelKey| passes(&namespace, &key.namespace) && passes(&name, &key.name);
            tokio::select! {
                _ = send_changes(&engine, wanted, &events) => {}
                () = events.closed() => {}
                () = engine.shutdown.cancelled() => {
                    let _ = events.try_send(Err(Status::unavailable("the control plane is shutting down; watch again")));
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Answer<v1::ListNodesResponse> {
        self.authority
            .authorize(request.metadata(), Operation::ListNodes)
            .await?;
        let v1::ListNodesRequest {
            group,
            namespace,
            name,
        } = request.get_ref();
        let group = filter(group)?;
        let only = filter(name)?.map(|_| key(namespace, name)).transpose()?;
        let models = self
            .engine
            .models
            .snapshots()
            .into_iter()
            .map(|snapshot| (snapshot.model.key.clone(), snapshot));
        let models = models
            .filter(|(key, _)| only.as_ref().is_none_or(|only| only == key))
            .collect();
        let nodes = self
            .engine
            .nodes
            .all()
            .into_iter()
            .filter(|(_, node)| passes(&group, &node.membership.group));
        let nodes = nodes.map(|(name, node)| render::node(&name, &node, &models));
        Ok(Response::new(v1::ListNodesResponse {
            nodes: nodes
                .filter(|it| only.is_none() || !it.models.is_empty())
                .collect(),
        }))
    }

    async fn list_storage(
        &self,
        request: Request<v1::ListStorageRequest>,
    ) -> Answer<Self::ListStorageStream> {
        self.authority
            .authorize(request.metadata(), Operation::ListNodes)
            .await?;
        self.ask_nodes(&request.get_ref().node, |_, _| {
            Task::List(request.get_ref().clone())
        })
    }

    async fn verify(&self, request: Request<v1::VerifyRequest>) -> Answer<Self::VerifyStream> {
        self.authority
            .authorize(request.metadata(), Operation::Maintain)
            .await?;
        self.ask_nodes(&request.get_ref().node, |_, _| {
            Task::Verify(request.get_ref().clone())
        })
    }

    async fn collect_garbage(
        &self,
        request: Request<v1::CollectGarbageRequest>,
    ) -> Answer<Self::CollectGarbageStream> {
        self.authority
            .authorize(request.metadata(), Operation::Maintain)
            .await?;
        self.ask_nodes(&request.get_ref().node, |_, _| {
            Task::Collect(request.get_ref().clone())
        })
    }

    async fn diagnose(
        &self,
        request: Request<v1::DiagnoseRequest>,
    ) -> Answer<Self::DiagnoseStream> {
        self.authority
            .authorize(request.metadata(), Operation::Maintain)
            .await?;
        self.ask_nodes(&request.get_ref().node, diagnosis)
    }
}

async fn send_changes(
    engine: &Arc<Engine>,
    wanted: impl Fn(&ModelKey) -> bool,
    events: &mpsc::Sender<Result<v1::WatchModelsResponse, Status>>,
) -> Option<()> {
    let mut changes = engine.models.statuses_changed.subscribe();
    let mut sent = BTreeMap::<ModelKey, v1::Model>::new();
    let send = async |kind: &str, model: &v1::Model| {
        events
            .send(Ok(v1::WatchModelsResponse {
                r#type: kind.into(),
                model: Some(model.clone()),
            }))
            .await
            .ok()
    };
    loop {
        let models = engine
            .models
            .snapshots()
            .into_iter()
            .filter(|snapshot| wanted(&snapshot.model.key));
        let now: BTreeMap<_, _> = models
            .map(|snapshot| (snapshot.model.key.clone(), render::model(&snapshot)))
            .collect();
        for (key, model) in &now {
            match sent.remove(key) {
                None => send("Added", model).await?,
                Some(earlier) if earlier != *model => send("Modified", model).await?,
                Some(_) => {}
            }
        }
        for gone in std::mem::replace(&mut sent, now).into_values() {
            send("Deleted", &gone).await?;
        }
        changes.changed().await.ok()?;
    }
}
