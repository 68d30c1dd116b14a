//! `modelcache.internal.v1.Fleet`.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use modelcache_manifest::{Error, ModelKey, Name, NodeName, Pin, PinId, Reason};
use modelcache_proto::{
    Skipped,
    chunks::{self, Joiner},
    fleet::{self, RevisionRef, fleet_server::Fleet},
    status::from_error,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, metadata::MetadataMap};

use super::{
    Service, render,
    stream::{send_changes, take_reports},
};
use crate::{
    engine::{entry::ModelEntry, nodes::Greeting},
    storage::Manifest,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

type Answer<T> = Result<Response<T>, Status>;
type Parts<T> = BoxStream<'static, Result<T, Status>>;

fn not_assigned(what: impl std::fmt::Display) -> Status {
    from_error(Error::new(
        Reason::ModelNotFound,
        format!("{what} is not assigned to this node"),
    ))
}

impl Service {
    /// A daemon learns only of revisions that its node should hold.
    async fn revision(
        &self,
        caller: &MetadataMap,
        asked: Option<RevisionRef>,
    ) -> Result<(Arc<ModelEntry>, PinId), Status> {
        let node = self.authority.identify(caller).await?;
        let (key, pin) = RevisionRef::parse(asked).map_err(from_error)?;
        let entry = self.assigned(node, &key)?;
        let has_it = entry.snapshot().status.rollout.revision(pin).is_some();
        if has_it {
            Ok((entry, pin))
        } else {
            Err(not_assigned(format!(
                "revision {} of {key}",
                pin.revision()
            )))
        }
    }

    /// The caller, unless it is of release 0.1.0. That one asks for access before it has a route, and cannot do without.
    /// It is known by its hello, or before that by claiming no name. Outside a cluster the claimed name counts.
    async fn deferring_node(
        &self,
        caller: &MetadataMap,
        claimed: &str,
    ) -> Result<Option<NodeName>, Status> {
        let node = self
            .authority
            .identify(caller)
            .await?
            .or_else(|| claimed.parse().ok());
        let has_said_so = |node: &NodeName| {
            self.engine
                .nodes
                .get(node)
                .is_some_and(|it| it.greeting.defers_access)
        };
        Ok(node.filter(|node| !claimed.is_empty() || has_said_so(node)))
    }

    fn assigned(&self, node: Option<NodeName>, key: &ModelKey) -> Result<Arc<ModelEntry>, Status> {
        let is_placed = |entry: &Arc<ModelEntry>| {
            let in_group = |name| {
                self.engine.nodes.get(name).is_some_and(|it| {
                    entry
                        .snapshot()
                        .placement
                        .groups
                        .contains_key(&it.membership.group)
                })
            };
            node.as_ref().is_none_or(in_group)
        };
        self.engine
            .models
            .get(key)
            .ok()
            .filter(is_placed)
            .ok_or_else(|| not_assigned(key))
    }
}

fn in_parts<T: 'static + Send>(content: Arc<[u8]>, wrap: fn(Vec<u8>) -> T) -> Response<Parts<T>> {
    Response::new(futures::stream::iter(chunks::split(content).map(wrap).map(Ok)).boxed())
}

#[tonic::async_trait]
impl Fleet for Service {
    type ConnectStream = ReceiverStream<Result<fleet::ConnectResponse, Status>>;
    type GetPinStream = Parts<fleet::GetPinResponse>;
    type GetSealStream = Parts<fleet::GetSealResponse>;

    async fn connect(
        &self,
        request: Request<Streaming<fleet::ConnectRequest>>,
    ) -> Answer<Self::ConnectStream> {
        let (caller, _, mut reports) = request.into_parts();
        let allowed = self.authority.identify(&caller).await?;
        let no_hello = || Status::invalid_argument("the stream must start with a hello");
        let first = tokio::time::timeout(HELLO_TIMEOUT, reports.message())
            .await
            .map_err(|_| no_hello())??;
        let mut first = first.ok_or_else(no_hello)?;
        let hello = first.hello.take().ok_or_else(no_hello)?;
        let node: NodeName = hello.node.parse().map_err(from_error)?;
        let group: Name = hello.group.parse().map_err(from_error)?;
        if let Some(allowed) = allowed.filter(|allowed| *allowed != node) {
            return Err(Status::permission_denied(format!(
                "the token is of node {allowed}, and cannot speak for {node}"
            )));
        }
        let mut skipped = Skipped::default();
        let report = first.report(&mut skipped);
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
        };
        let (to_daemon, errands) = mpsc::channel(4);
        let session = self
            .engine
            .nodes
            .connect(&node, greeting, report, to_daemon)
            .map_err(from_error)?;
        tracing::info!(%node, %group, "a daemon has connected");

        let (desires, stream) = mpsc::channel(1);
        let engine = self.engine.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = send_changes(&engine, &node, &group, errands, &desires) => {}
                Err(status) = take_reports(&engine, &node, &session, reports) => drop(desires.try_send(Err(status))),
                () = desires.closed() => {}
                () = session.hang_up.cancelled() => {}
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn get_pin(&self, request: Request<fleet::GetPinRequest>) -> Answer<Self::GetPinStream> {
        let (entry, pin) = self
            .revision(request.metadata(), request.get_ref().revision.clone())
            .await?;
        let defers_access = self
            .deferring_node(request.metadata(), &request.get_ref().node)
            .await?
            .is_some();
        let content = match self
            .engine
            .manifests
            .pin_with_secret(&entry, pin)
            .await
            .map_err(from_error)?
        {
            Some(pin) if defers_access => serde_json::to_vec(&pin.redacted())
                .expect("a pin is plain data")
                .into(),
            _ => self
                .engine
                .manifests
                .read(&entry, Manifest::Pin(pin))
                .await
                .map_err(from_error)?,
        };
        Ok(in_parts(content, |chunk| fleet::GetPinResponse { chunk }))
    }

    async fn get_seal(
        &self,
        request: Request<fleet::GetSealRequest>,
    ) -> Answer<Self::GetSealStream> {
        let (entry, pin) = self
            .revision(request.metadata(), request.get_ref().revision.clone())
            .await?;
        let content = self
            .engine
            .manifests
            .read(&entry, Manifest::Seal(pin))
            .await
            .map_err(from_error)?;
        Ok(in_parts(content, |chunk| fleet::GetSealResponse { chunk }))
    }

    async fn commit_seal(
        &self,
        request: Request<Streaming<fleet::CommitSealRequest>>,
    ) -> Answer<fleet::CommitSealResponse> {
        let (caller, _, mut parts) = request.into_parts();
        let mut part = parts.message().await?;
        let (entry, pin) = self
            .revision(
                &caller,
                part.as_ref().and_then(|first| first.revision.clone()),
            )
            .await?;
        let mut joiner = Joiner::default();
        while let Some(fleet::CommitSealRequest { chunk, .. }) = part {
            joiner.push(&chunk).map_err(from_error)?;
            part = parts.message().await?;
        }
        let seal = self
            .engine
            .manifests
            .commit_seal(&entry, pin, &joiner.finish().map_err(from_error)?)
            .await;
        Ok(Response::new(fleet::CommitSealResponse {
            seal: seal.map_err(from_error)?.to_string(),
        }))
    }

    async fn get_access(
        &self,
        request: Request<fleet::GetAccessRequest>,
    ) -> Answer<fleet::GetAccessResponse> {
        let (entry, pin) = self
            .revision(request.metadata(), request.get_ref().revision.clone())
            .await?;
        let mut answer = fleet::GetAccessResponse::default();
        if let Some(node) = self
            .deferring_node(request.metadata(), &request.get_ref().node)
            .await?
            && !self.engine.may_read_origin(&node, &entry, pin).await
        {
            tracing::warn!(model = %entry.snapshot().model.key, %node, "no credentials for a node that does not read the origin");
            return Ok(Response::new(fleet::GetAccessResponse {
                is_withheld: true,
                ..answer
            }));
        }
        let pin = self
            .engine
            .manifests
            .pin_with_secret(&entry, pin)
            .await
            .map_err(from_error)?;
        answer.secret_url = pin
            .as_ref()
            .and_then(Pin::secret_url)
            .map(ToString::to_string)
            .unwrap_or_default();
        if self.authority.shares_credentials() {
            answer.credentials.extend(
                self.engine
                    .manifests
                    .credentials(&entry)
                    .await
                    .map_err(from_error)?
                    .expose()
                    .clone(),
            );
        }
        Ok(Response::new(answer))
    }

    async fn get_passport(
        &self,
        request: Request<fleet::GetPassportRequest>,
    ) -> Answer<fleet::GetPassportResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let none = || {
            Err(Error::invalid(
                "this control plane runs without Kubernetes; drop the daemon's --in-cluster",
            ))
        };
        node.and_then(|node| self.authority.node_credentials(&node))
            .unwrap_or_else(none)
            .map(Response::new)
            .map_err(from_error)
    }

    async fn get_in_use(
        &self,
        request: Request<fleet::GetInUseRequest>,
    ) -> Answer<fleet::GetInUseResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let Some(node) = node else {
            return Ok(Response::new(Default::default()));
        };
        let in_use = self
            .authority
            .read_in_use(&node)
            .await
            .transpose()
            .map_err(from_error)?;
        Ok(Response::new(fleet::GetInUseResponse {
            is_complete: in_use.is_some(),
            in_use: in_use.map(Into::into),
        }))
    }

    async fn finish_errand(
        &self,
        request: Request<fleet::FinishErrandRequest>,
    ) -> Answer<fleet::FinishErrandResponse> {
        let fleet::FinishErrandRequest { id, outcome } = request.into_inner();
        self.engine.admin_ops.finish(
            &id,
            outcome.ok_or_else(|| Status::invalid_argument("there is no outcome"))?,
        );
        Ok(Response::new(fleet::FinishErrandResponse {}))
    }

    async fn retry_model(
        &self,
        request: Request<fleet::RetryModelRequest>,
    ) -> Answer<fleet::RetryModelResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let key = ModelKey::parse(&request.get_ref().namespace, &request.get_ref().name)
            .map_err(from_error)?;
        self.assigned(node, &key)?
            .resolve_again()
            .await
            .map_err(from_error)?;
        Ok(Response::new(fleet::RetryModelResponse {}))
    }

    async fn request_model(
        &self,
        request: Request<fleet::RequestModelRequest>,
    ) -> Answer<fleet::RequestModelResponse> {
        let (caller, _, asked) = request.into_parts();
        self.authority.identify(&caller).await?;
        let requesting = async {
            let spec = render::spec(asked.spec).canonical()?;
            let key = ModelKey {
                namespace: Name::namespace(&asked.namespace)?,
                name: spec.request()?.default_name(),
            };
            self.authority
                .clone()
                .request(self.engine.clone(), key.clone(), spec)
                .await
                .map(|()| key.name.to_string())
        };
        Ok(Response::new(fleet::RequestModelResponse {
            name: requesting.await.map_err(from_error)?,
        }))
    }
}
