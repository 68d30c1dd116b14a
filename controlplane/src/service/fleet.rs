//! Implements `modelcache.internal.v1.Fleet`, the API that daemons call.
//!
//! Each connected daemon has one task, which runs both directions of its stream (see `stream`).

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use modelcache_manifest::{Error, ModelKey, Name, NodeName, Pin, PinId, Reason};
use modelcache_proto::{
    Skipped,
    chunks::{self, Joiner},
    fleet::{self, RevisionRef, fleet_server::Fleet},
    status::from_error,
};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, metadata::MetadataMap};

use super::{
    RpcResult, Service, render,
    stream::{receive_reports, send_changes},
};
use crate::{
    authority::CompileCaches,
    engine::{entry::ModelEntry, nodes::Greeting},
    storage::Manifest,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// A manifest that is sent in several messages.
type ChunkStream<T> = BoxStream<'static, Result<T, Status>>;

fn not_assigned(what: impl std::fmt::Display) -> Status {
    from_error(Error::new(
        Reason::ModelNotFound,
        format!("{what} is not assigned to this node"),
    ))
}

impl Service {
    /// Finds the requested revision. A daemon may learn only of revisions that are assigned to its
    /// node.
    async fn assigned_revision(
        &self,
        caller: &MetadataMap,
        requested: Option<RevisionRef>,
    ) -> Result<(Arc<ModelEntry>, PinId), Status> {
        let node = self.authority.identify(caller).await?;
        let (key, pin) = RevisionRef::parse(requested).map_err(from_error)?;
        let entry = self.assigned_model(node, &key)?;
        if entry.snapshot().status.rollout.revision(pin).is_none() {
            let revision = format!("revision {} of {key}", pin.revision());
            return Err(not_assigned(revision));
        }
        Ok((entry, pin))
    }

    /// Joins the chunks of a document about the assigned revision that the first message names.
    async fn receive_document<M, T: DeserializeOwned>(
        &self,
        request: Request<Streaming<M>>,
        parts: fn(M) -> (Option<RevisionRef>, Vec<u8>),
    ) -> Result<(Arc<ModelEntry>, PinId, T), Status> {
        let (caller, _, mut messages) = request.into_parts();
        let mut message = messages.message().await?.map(parts);
        let revision = message.as_mut().and_then(|(revision, _)| revision.take());
        let (entry, pin) = self.assigned_revision(&caller, revision).await?;

        let mut joiner = Joiner::default();
        while let Some((_, chunk)) = message {
            joiner.push(&chunk).map_err(from_error)?;
            message = messages.message().await?.map(parts);
        }
        Ok((entry, pin, joiner.finish().map_err(from_error)?))
    }

    /// Finds a model that is assigned to the node's group. `node` is `None` for a caller that may
    /// speak for any node.
    fn assigned_model(
        &self,
        node: Option<NodeName>,
        key: &ModelKey,
    ) -> Result<Arc<ModelEntry>, Status> {
        let entry = self.engine.models.get(key).map_err(|_| not_assigned(key))?;
        let Some(name) = node else {
            return Ok(entry);
        };
        let Some(node) = self.engine.nodes.get(&name) else {
            return Err(not_assigned(key));
        };
        let snapshot = entry.snapshot();
        if !snapshot
            .placement
            .groups
            .contains_key(&node.membership.group)
        {
            return Err(not_assigned(key));
        }
        Ok(entry)
    }

    async fn compile_caches_for(
        &self,
        caller: &MetadataMap,
    ) -> Result<(&dyn CompileCaches, NodeName), Status> {
        let node = self.authority.identify(caller).await?;
        let no_pods = || Status::unimplemented("this control plane runs without Kubernetes");
        self.authority
            .compile_caches()
            .zip(node)
            .ok_or_else(no_pods)
    }

    /// Returns the caller's node if its daemon asks for access only when it reads the origin.
    ///
    /// A daemon of release 0.1.0 asks for access before it has a route, and cannot work without.
    /// Such a daemon is recognised by its hello or, before the hello, by stating no node name in
    /// the request. Outside a cluster, the stated name is what identifies the node.
    async fn deferring_node(
        &self,
        caller: &MetadataMap,
        stated_name: &str,
    ) -> Result<Option<NodeName>, Status> {
        let identified = self.authority.identify(caller).await?;
        let Some(name) = identified.or_else(|| stated_name.parse().ok()) else {
            return Ok(None);
        };
        if !stated_name.is_empty() {
            return Ok(Some(name));
        }
        match self.engine.nodes.get(&name) {
            Some(node) if node.greeting.defers_access => Ok(Some(name)),
            _ => Ok(None),
        }
    }
}

fn chunked_response<T: 'static + Send>(
    content: Arc<[u8]>,
    to_message: fn(Vec<u8>) -> T,
) -> Response<ChunkStream<T>> {
    let messages = chunks::split(content).map(to_message).map(Ok);
    Response::new(futures::stream::iter(messages).boxed())
}

fn missing_hello() -> Status {
    Status::invalid_argument("the stream must start with a hello")
}

#[tonic::async_trait]
impl Fleet for Service {
    type ConnectStream = BoxStream<'static, Result<fleet::ConnectResponse, Status>>;
    type GetPinStream = ChunkStream<fleet::GetPinResponse>;
    type GetSealStream = ChunkStream<fleet::GetSealResponse>;
    type AskHubStream = super::hub::AnswerStream;

    async fn connect(
        &self,
        request: Request<Streaming<fleet::ConnectRequest>>,
    ) -> RpcResult<Self::ConnectStream> {
        let (caller, _, mut reports) = request.into_parts();
        let identified = self.authority.identify(&caller).await?;

        let received = tokio::time::timeout(HELLO_TIMEOUT, reports.message())
            .await
            .map_err(|_| missing_hello())?;
        let mut first_message = received?.ok_or_else(missing_hello)?;
        let hello = first_message.hello.take().ok_or_else(missing_hello)?;
        let node: NodeName = hello.node.parse().map_err(from_error)?;
        let group: Name = hello.group.parse().map_err(from_error)?;
        if let Some(allowed) = identified
            && allowed != node
        {
            return Err(Status::permission_denied(format!(
                "the token is of node {allowed}, and cannot speak for {node}"
            )));
        }

        let mut skipped = Skipped::default();
        let report = first_message.report(&mut skipped);
        self.engine.note_skipped(&node, skipped);
        self.authority
            .admit(&self.engine, &node, &group)
            .await
            .map_err(from_error)?;

        let greeting = Greeting {
            instance: hello.instance,
            address: hello.address,
            zone: hello.zone,
            defers_access: hello.defers_access,
            processor: hello.processor,
        };
        let (to_daemon, admin_ops) = mpsc::channel(4);
        let session = self
            .engine
            .nodes
            .connect(&node, greeting, report, to_daemon)
            .map_err(from_error)?;
        self.authority.note_first_report(&self.engine, &node);
        // Release 0.1.0 would drop its unknown copies at the first message. It keeps them if
        // refused.
        let unknown_copies = self.engine.unknown_copies.of(&node);
        if !hello.takes_removals && !unknown_copies.is_empty() {
            return Err(from_error(crate::engine::unknown::state_lost(
                unknown_copies.keys(),
            )));
        }
        tracing::info!(%node, %group, "a daemon has connected");

        // The messages are boxed, since a channel allocates room for 32 of them.
        let (responses, stream) = mpsc::channel(1);
        let engine = self.engine.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = send_changes(&engine, &session, hello.takes_removals, admin_ops, &responses) => {}
                Err(status) = receive_reports(&engine, &session, reports) => {
                    let _ = responses.try_send(Err(status));
                }
                () = responses.closed() => {}
                () = session.hang_up.cancelled() => {}
            }
        });
        let unboxed = ReceiverStream::new(stream).map_ok(|message| *message);
        Ok(Response::new(unboxed.boxed()))
    }

    async fn get_pin(
        &self,
        request: Request<fleet::GetPinRequest>,
    ) -> RpcResult<Self::GetPinStream> {
        let (caller, _, request) = request.into_parts();
        let (entry, pin) = self.assigned_revision(&caller, request.revision).await?;
        let defers_access = self.deferring_node(&caller, &request.node).await?.is_some();

        let manifests = &self.engine.manifests;
        let pin_with_secret = manifests
            .pin_with_secret(&entry, pin)
            .await
            .map_err(from_error)?;
        let content: Arc<[u8]> = match pin_with_secret {
            // This daemon gets the secret from `GetAccess`, and only if it reads the origin.
            Some(pin) if defers_access => serde_json::to_vec(&pin.redacted())
                .expect("a pin is plain data")
                .into(),
            _ => manifests
                .read(&entry, Manifest::Pin(pin))
                .await
                .map_err(from_error)?,
        };
        Ok(chunked_response(content, |chunk| fleet::GetPinResponse {
            chunk,
        }))
    }

    async fn get_seal(
        &self,
        request: Request<fleet::GetSealRequest>,
    ) -> RpcResult<Self::GetSealStream> {
        let (caller, _, request) = request.into_parts();
        let (entry, pin) = self.assigned_revision(&caller, request.revision).await?;

        let manifests = &self.engine.manifests;
        let content = manifests
            .read(&entry, Manifest::Seal(pin))
            .await
            .map_err(from_error)?;
        Ok(chunked_response(content, |chunk| fleet::GetSealResponse {
            chunk,
        }))
    }

    async fn commit_seal(
        &self,
        request: Request<Streaming<fleet::CommitSealRequest>>,
    ) -> RpcResult<fleet::CommitSealResponse> {
        let parts = |message: fleet::CommitSealRequest| (message.revision, message.chunk);
        let (entry, pin, offered) = self.receive_document(request, parts).await?;

        let manifests = &self.engine.manifests;
        let committed = manifests
            .commit_seal(&entry, pin, &offered)
            .await
            .map_err(from_error)?;
        Ok(Response::new(fleet::CommitSealResponse {
            seal: committed.to_string(),
        }))
    }

    async fn approve_contents(
        &self,
        request: Request<Streaming<fleet::ApproveContentsRequest>>,
    ) -> RpcResult<fleet::ApproveContentsResponse> {
        let parts = |message: fleet::ApproveContentsRequest| (message.revision, message.chunk);
        let (entry, pin, contents) = self.receive_document(request, parts).await?;
        let approving = self.engine.approve_contents(&entry, pin, contents);
        approving.await.map_err(from_error)?;
        Ok(Response::new(fleet::ApproveContentsResponse {}))
    }

    async fn get_access(
        &self,
        request: Request<fleet::GetAccessRequest>,
    ) -> RpcResult<fleet::GetAccessResponse> {
        let (caller, _, request) = request.into_parts();
        let (entry, pin) = self.assigned_revision(&caller, request.revision).await?;
        if let Some(node) = self.deferring_node(&caller, &request.node).await?
            && !self.engine.may_read_origin(&node, &entry, pin).await
        {
            tracing::warn!(
                model = %entry.snapshot().model.key,
                %node,
                "no credentials for a node that does not read the origin"
            );
            return Ok(Response::new(fleet::GetAccessResponse {
                is_withheld: true,
                ..Default::default()
            }));
        }

        let mut response = fleet::GetAccessResponse::default();
        let manifests = &self.engine.manifests;
        let pin_with_secret = manifests
            .pin_with_secret(&entry, pin)
            .await
            .map_err(from_error)?;
        if let Some(url) = pin_with_secret.as_ref().and_then(Pin::secret_url) {
            response.secret_url = url.to_string();
        }
        if self.authority.shares_credentials() {
            let credentials = manifests.credentials(&entry).await.map_err(from_error)?;
            response.credentials.extend(credentials.expose().clone());
        }
        Ok(Response::new(response))
    }

    async fn get_passport(
        &self,
        request: Request<fleet::GetPassportRequest>,
    ) -> RpcResult<fleet::GetPassportResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let Some(issued) = node.and_then(|node| self.authority.node_credentials(&node)) else {
            let message =
                "this control plane runs without Kubernetes; drop the daemon's --in-cluster";
            return Err(from_error(Error::invalid(message)));
        };
        issued.map(Response::new).map_err(from_error)
    }

    async fn get_in_use(
        &self,
        request: Request<fleet::GetInUseRequest>,
    ) -> RpcResult<fleet::GetInUseResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let Some(node) = node else {
            return Ok(Response::new(Default::default()));
        };
        let in_use = self.authority.read_in_use(&node).await;
        let in_use = in_use.transpose().map_err(from_error)?;
        Ok(Response::new(fleet::GetInUseResponse {
            is_complete: in_use.is_some(),
            in_use: in_use.map(Into::into),
        }))
    }

    async fn finish_errand(
        &self,
        request: Request<fleet::FinishErrandRequest>,
    ) -> RpcResult<fleet::FinishErrandResponse> {
        let fleet::FinishErrandRequest { id, outcome } = request.into_inner();
        let outcome = outcome.ok_or_else(|| Status::invalid_argument("there is no outcome"))?;
        self.engine.admin_ops.finish(&id, outcome);
        Ok(Response::new(fleet::FinishErrandResponse {}))
    }

    async fn open_upload(
        &self,
        request: Request<fleet::OpenUploadRequest>,
    ) -> RpcResult<fleet::OpenUploadResponse> {
        self.open_granted_upload(request).await
    }

    async fn commit_upload(
        &self,
        request: Request<Streaming<fleet::CommitUploadRequest>>,
    ) -> RpcResult<fleet::CommitUploadResponse> {
        self.commit_granted_upload(request).await
    }

    async fn find_compile_cache(
        &self,
        request: Request<fleet::FindCompileCacheRequest>,
    ) -> RpcResult<fleet::FindCompileCacheResponse> {
        let (caches, node) = self.compile_caches_for(request.metadata()).await?;
        let pod = request.into_inner().pod.unwrap_or_default();
        let finding = caches.find(&node, &pod).await.map_err(from_error)?;
        Ok(Response::new(fleet::FindCompileCacheResponse {
            finding: Some(finding),
        }))
    }

    async fn advise_compile_cache(
        &self,
        request: Request<fleet::AdviseCompileCacheRequest>,
    ) -> RpcResult<fleet::AdviseCompileCacheResponse> {
        let (caches, node) = self.compile_caches_for(request.metadata()).await?;
        let fleet::AdviseCompileCacheRequest { pod, request } = request.into_inner();
        let pod = pod.unwrap_or_default();
        let response = caches
            .advise(&node, &pod, &request.unwrap_or_default())
            .await;
        Ok(Response::new(fleet::AdviseCompileCacheResponse {
            response: Some(response.map_err(from_error)?),
        }))
    }

    async fn ask_hub(
        &self,
        request: Request<fleet::AskHubRequest>,
    ) -> RpcResult<Self::AskHubStream> {
        self.answer_for_hub(request.into_inner()).await
    }

    async fn locate_hub_file(
        &self,
        request: Request<fleet::LocateHubFileRequest>,
    ) -> RpcResult<fleet::LocateHubFileResponse> {
        self.locate_for_hub(request).await
    }

    async fn report_hub_files(
        &self,
        request: Request<fleet::ReportHubFilesRequest>,
    ) -> RpcResult<fleet::ReportHubFilesResponse> {
        self.note_hub_files(request).await
    }

    async fn check_hub_grant(
        &self,
        request: Request<fleet::CheckHubGrantRequest>,
    ) -> RpcResult<fleet::CheckHubGrantResponse> {
        self.check_grant_for_hub(request).await
    }

    async fn get_hub_policies(
        &self,
        request: Request<fleet::GetHubPoliciesRequest>,
    ) -> RpcResult<fleet::GetHubPoliciesResponse> {
        self.policies_for_hub(request).await
    }

    async fn retry_model(
        &self,
        request: Request<fleet::RetryModelRequest>,
    ) -> RpcResult<fleet::RetryModelResponse> {
        let (caller, _, request) = request.into_parts();
        let node = self.authority.identify(&caller).await?;
        let key = ModelKey::parse_stored(&request.namespace, &request.name).map_err(from_error)?;
        let entry = self.assigned_model(node, &key)?;
        entry.resolve_again().await.map_err(from_error)?;
        Ok(Response::new(fleet::RetryModelResponse {}))
    }

    async fn request_model(
        &self,
        request: Request<fleet::RequestModelRequest>,
    ) -> RpcResult<fleet::RequestModelResponse> {
        let (caller, _, request) = request.into_parts();
        self.authority.identify(&caller).await?;

        let spec = render::spec(request.spec).canonical().map_err(from_error)?;
        let key = ModelKey {
            namespace: Name::namespace(&request.namespace).map_err(from_error)?,
            name: spec.request().map_err(from_error)?.default_name(),
        };
        let name = key.name.to_string();
        let Self {
            engine, authority, ..
        } = self.clone();
        authority
            .request(engine, key, spec)
            .await
            .map_err(from_error)?;
        Ok(Response::new(fleet::RequestModelResponse { name }))
    }
}
