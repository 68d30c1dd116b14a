//! `modelcache.internal.v1.Fleet`.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use modelcache_manifest::{ModelKey, Name, NodeName, PinId, Problem, Reason};
use modelcache_proto::{
    chunks::{self, Joiner},
    fleet::{self, RevisionRef, fleet_server::Fleet},
    status::from_problem,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, metadata::MetadataMap};

use super::{
    Service, render,
    stream::{send_changes, take_reports},
};
use crate::{
    backend::Manifest,
    engine::{Entry, Greeting},
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

type Answer<T> = Result<Response<T>, Status>;
type Parts<T> = BoxStream<'static, Result<T, Status>>;

fn not_assigned(what: impl std::fmt::Display) -> Status {
    from_problem(Problem::new(Reason::ModelNotFound, format!("{what} is not assigned to this node")))
}

impl Service {
    /// A daemon learns only of revisions that its node should hold.
    async fn revision(&self, caller: &MetadataMap, asked: Option<RevisionRef>) -> Result<(Arc<Entry>, PinId), Status> {
        let node = self.authority.identify(caller).await?;
        let (key, pin) = RevisionRef::parse(asked).map_err(from_problem)?;
        let entry = self.assigned(node, &key)?;
        let has_it = entry.shown().status.rollout.revision(pin).is_some();
        if has_it { Ok((entry, pin)) } else { Err(not_assigned(format!("revision {} of {key}", pin.revision()))) }
    }

    fn assigned(&self, node: Option<NodeName>, key: &ModelKey) -> Result<Arc<Entry>, Status> {
        let is_placed = |entry: &Arc<Entry>| {
            let in_group = |name| {
                self.engine
                    .node(name)
                    .is_some_and(|it| entry.shown().placement.groups.contains_key(&it.membership.group))
            };
            node.as_ref().is_none_or(in_group)
        };
        self.engine.entry(key).ok().filter(is_placed).ok_or_else(|| not_assigned(key))
    }

    async fn parts<T: 'static + Send>(
        &self,
        entry: &Entry,
        manifest: Manifest,
        wrap: fn(Vec<u8>) -> T,
    ) -> Answer<Parts<T>> {
        let content = self.engine.manifest(entry, manifest).await.map_err(from_problem)?;
        Ok(Response::new(futures::stream::iter(chunks::split(content).map(wrap).map(Ok)).boxed()))
    }
}

#[tonic::async_trait]
impl Fleet for Service {
    type ConnectStream = ReceiverStream<Result<fleet::ConnectResponse, Status>>;
    type GetPinStream = Parts<fleet::GetPinResponse>;
    type GetSealStream = Parts<fleet::GetSealResponse>;

    async fn connect(&self, request: Request<Streaming<fleet::ConnectRequest>>) -> Answer<Self::ConnectStream> {
        let (caller, _, mut reports) = request.into_parts();
        let allowed = self.authority.identify(&caller).await?;
        let no_hello = || Status::invalid_argument("the stream must start with a hello");
        let first = tokio::time::timeout(HELLO_TIMEOUT, reports.message()).await.map_err(|_| no_hello())??;
        let mut first = first.ok_or_else(no_hello)?;
        let hello = first.hello.take().ok_or_else(no_hello)?;
        let node: NodeName = hello.node.parse().map_err(from_problem)?;
        let group: Name = hello.group.parse().map_err(from_problem)?;
        if let Some(allowed) = allowed.filter(|allowed| *allowed != node) {
            return Err(Status::permission_denied(format!(
                "the token is of node {allowed}, and cannot speak for {node}"
            )));
        }
        let report = first.try_into().map_err(from_problem)?;
        self.authority.admit(&self.engine, &node, &group).await.map_err(from_problem)?;
        let greeting = Greeting { instance: hello.instance, address: hello.address, zone: hello.zone };
        let (to_daemon, errands) = mpsc::channel(4);
        let session = self.engine.connect(&node, greeting, report, to_daemon).map_err(from_problem)?;
        tracing::info!(%node, %group, "a daemon has connected");

        let (desires, stream) = mpsc::channel(1);
        let engine = self.engine.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = send_changes(&engine, &node, &group, errands, &desires) => {}
                Err(status) = take_reports(&engine, &session, reports) => drop(desires.try_send(Err(status))),
                () = desires.closed() => {}
                () = session.hang_up.cancelled() => {}
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn get_pin(&self, request: Request<fleet::GetPinRequest>) -> Answer<Self::GetPinStream> {
        let (entry, pin) = self.revision(request.metadata(), request.get_ref().revision.clone()).await?;
        self.parts(&entry, Manifest::Pin(pin), |chunk| fleet::GetPinResponse { chunk }).await
    }

    async fn get_seal(&self, request: Request<fleet::GetSealRequest>) -> Answer<Self::GetSealStream> {
        let (entry, pin) = self.revision(request.metadata(), request.get_ref().revision.clone()).await?;
        self.parts(&entry, Manifest::Seal(pin), |chunk| fleet::GetSealResponse { chunk }).await
    }

    async fn commit_seal(
        &self,
        request: Request<Streaming<fleet::CommitSealRequest>>,
    ) -> Answer<fleet::CommitSealResponse> {
        let (caller, _, mut parts) = request.into_parts();
        let mut part = parts.message().await?;
        let (entry, pin) = self.revision(&caller, part.as_ref().and_then(|first| first.revision.clone())).await?;
        let mut joiner = Joiner::default();
        while let Some(fleet::CommitSealRequest { chunk, .. }) = part {
            joiner.push(&chunk).map_err(from_problem)?;
            part = parts.message().await?;
        }
        let seal = self.engine.commit_seal(&entry, pin, &joiner.finish().map_err(from_problem)?).await;
        Ok(Response::new(fleet::CommitSealResponse { seal: seal.map_err(from_problem)?.to_string() }))
    }

    async fn get_access(&self, request: Request<fleet::GetAccessRequest>) -> Answer<fleet::GetAccessResponse> {
        let (entry, _) = self.revision(request.metadata(), request.get_ref().revision.clone()).await?;
        let mut answer = fleet::GetAccessResponse::default();
        if self.authority.shares_credentials() {
            answer.credentials.extend(self.engine.credentials(&entry).await.map_err(from_problem)?.expose().clone());
        }
        Ok(Response::new(answer))
    }

    async fn get_passport(&self, request: Request<fleet::GetPassportRequest>) -> Answer<fleet::GetPassportResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let none =
            || Err(Problem::invalid("this control plane runs without Kubernetes; drop the daemon's --in-cluster"));
        node.and_then(|node| self.authority.passport(&node))
            .unwrap_or_else(none)
            .map(Response::new)
            .map_err(from_problem)
    }

    async fn get_in_use(&self, request: Request<fleet::GetInUseRequest>) -> Answer<fleet::GetInUseResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let in_use = node.filter(|node| self.engine.node(node).is_some()).and_then(|node| self.engine.in_use(&node));
        Ok(Response::new(fleet::GetInUseResponse { in_use: in_use.map(Into::into) }))
    }

    async fn finish_errand(&self, request: Request<fleet::FinishErrandRequest>) -> Answer<fleet::FinishErrandResponse> {
        let fleet::FinishErrandRequest { id, outcome } = request.into_inner();
        self.engine.finish_errand(&id, outcome.ok_or_else(|| Status::invalid_argument("there is no outcome"))?);
        Ok(Response::new(fleet::FinishErrandResponse {}))
    }

    async fn retry_model(&self, request: Request<fleet::RetryModelRequest>) -> Answer<fleet::RetryModelResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let key = ModelKey::parse(&request.get_ref().namespace, &request.get_ref().name).map_err(from_problem)?;
        self.assigned(node, &key)?.resolve_again().await.map_err(from_problem)?;
        Ok(Response::new(fleet::RetryModelResponse {}))
    }

    async fn request_model(&self, request: Request<fleet::RequestModelRequest>) -> Answer<fleet::RequestModelResponse> {
        let (caller, _, asked) = request.into_parts();
        self.authority.identify(&caller).await?;
        let requesting = async {
            let spec = render::spec(asked.spec).canonical()?;
            let key = ModelKey { namespace: Name::namespace(&asked.namespace)?, name: spec.request()?.default_name() };
            self.authority.clone().request(self.engine.clone(), key.clone(), spec).await.map(|()| key.name.to_string())
        };
        Ok(Response::new(fleet::RequestModelResponse { name: requesting.await.map_err(from_problem)? }))
    }
}
