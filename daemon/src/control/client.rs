//! The daemon's calls to the control plane.

use std::time::Duration;

use futures::FutureExt;
use modelcache_manifest::{
    Contents, Error, Identity, InUse, Name, NodeName, Offer, Pin, Reason, Request, Result, Scope,
    Seal, SealId,
};
use modelcache_origin::Credentials;
use modelcache_proto::{
    MAX_MESSAGE_BYTES,
    chunks::{self, Joiner},
    fleet::{self, RevisionRef, finish_errand_request::Outcome, fleet_client::FleetClient},
    v1::ModelSpec,
};
use modelcache_transport::{Channel, Remote};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

use crate::replicas::id::ReplicaId;

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// This is longer than the control plane waits for the API server. It is much shorter than for
/// other calls, since nothing can be published during this one.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct ControlClient {
    pub remote: Remote,
    pub(super) node: NodeName,
}

/// What it takes to read a revision's origin.
pub struct Access {
    pub credentials: Credentials,
    /// It is empty unless the pin's URL is redacted.
    pub secret_url: String,
}

/// What the control plane says of a grant that it accepts.
pub struct OpenedUpload {
    pub identity: Identity,
    pub scope: Scope,
}

fn reference(replica: &ReplicaId) -> Option<RevisionRef> {
    Some(RevisionRef::new(&replica.model, replica.pin))
}

impl ControlClient {
    pub fn new(remote: Remote, node: NodeName) -> Self {
        Self { remote, node }
    }

    pub(super) fn grpc(&self) -> FleetClient<Channel> {
        FleetClient::new(self.remote.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Opens the stream. The control plane answers only after the first report.
    pub async fn connect(
        &self,
        reports: mpsc::Receiver<fleet::ConnectRequest>,
    ) -> Result<Streaming<fleet::ConnectResponse>> {
        match self.grpc().connect(ReceiverStream::new(reports)).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(self.remote.error(status)),
        }
    }

    pub async fn pin(&self, replica: &ReplicaId) -> Result<Pin> {
        let request = fleet::GetPinRequest {
            revision: reference(replica),
            node: self.node.to_string(),
        };
        let pin: Pin = self
            .join_chunks(self.grpc().get_pin(request), |part| part.chunk)
            .await?
            .finish()?;
        if pin.id() != replica.pin {
            return Err(Error::new(
                Reason::Internal,
                "the control plane sent another pin; refresh the model",
            ));
        }
        Ok(pin)
    }

    pub async fn seal(&self, replica: &ReplicaId, pin: &Pin) -> Result<Seal> {
        let request = fleet::GetSealRequest {
            revision: reference(replica),
        };
        let seal: Seal = self
            .join_chunks(self.grpc().get_seal(request), |part| part.chunk)
            .await?
            .finish()?;
        seal.check_against(pin)?;
        Ok(seal)
    }

    /// Returns the id of the revision's seal. That is another than this one's, if a node was first
    /// with other content.
    pub async fn commit_seal(&self, replica: &ReplicaId, seal: &Seal) -> Result<SealId> {
        let content = serde_json::to_vec(seal).expect("a seal is plain data");
        // Only the first part names the revision.
        let mut revision = reference(replica);
        let parts = chunks::split(content.into()).map(move |chunk| fleet::CommitSealRequest {
            revision: revision.take(),
            chunk,
        });
        let response = self
            .call(self.grpc().commit_seal(tokio_stream::iter(parts)))
            .await?;
        response.into_inner().seal.parse()
    }

    /// Fails if a policy forbids these files.
    pub async fn approve_contents(&self, replica: &ReplicaId, contents: &Contents) -> Result<()> {
        let content = serde_json::to_vec(contents).expect("a list of files is plain data");
        let mut revision = reference(replica);
        let parts = chunks::split(content.into()).map(move |chunk| fleet::ApproveContentsRequest {
            revision: revision.take(),
            chunk,
        });
        let mut grpc = self.grpc();
        self.call(grpc.approve_contents(tokio_stream::iter(parts)))
            .await?;
        Ok(())
    }

    /// The control plane grants access only while this node is routed to the origin.
    pub async fn access(&self, replica: &ReplicaId) -> Result<Access> {
        let access = self.get_access(replica).await?;
        let client = self.clone();
        let replica = replica.clone();
        let renew = move || {
            let client = client.clone();
            let replica = replica.clone();
            async move { Ok(client.get_access(&replica).await?.credentials) }.boxed()
        };
        Ok(Access {
            credentials: access.credentials.renewed_by(renew),
            ..access
        })
    }

    async fn get_access(&self, replica: &ReplicaId) -> Result<Access> {
        let request = fleet::GetAccessRequest {
            revision: reference(replica),
            node: self.node.to_string(),
        };
        let answer = self
            .call(self.grpc().get_access(request))
            .await?
            .into_inner();
        if answer.is_withheld {
            let message = "the control plane has not heard that this node reads the origin; check \
                           their connection";
            return Err(Error::new(Reason::ControlPlaneUnavailable, message));
        }
        Ok(Access {
            credentials: Credentials::new(answer.credentials),
            secret_url: answer.secret_url,
        })
    }

    /// Gets the node's certificate, and the keys that pods' tokens are signed with.
    pub async fn node_credentials(&self) -> Result<fleet::GetPassportResponse> {
        let response = self
            .call(self.grpc().get_passport(fleet::GetPassportRequest {}))
            .await?;
        Ok(response.into_inner())
    }

    pub async fn retry_model(&self, namespace: &str, name: &str) -> Result<()> {
        let request = fleet::RetryModelRequest {
            namespace: namespace.into(),
            name: name.into(),
        };
        self.call(self.grpc().retry_model(request)).await?;
        Ok(())
    }

    pub async fn request_model(
        &self,
        namespace: &Name,
        request: &Request,
        group: &Name,
    ) -> Result<()> {
        let spec = ModelSpec::for_request(request, vec![group.to_string()]);
        let request = fleet::RequestModelRequest {
            namespace: namespace.to_string(),
            spec: Some(spec),
        };
        self.call(self.grpc().request_model(request)).await?;
        Ok(())
    }

    /// The answer covers every pod that was on this node when the call began.
    pub async fn in_use(&self) -> Result<InUse> {
        let response = self
            .call_within(
                IN_USE_TIMEOUT,
                self.grpc().get_in_use(fleet::GetInUseRequest {}),
            )
            .await?;
        let answer = response.into_inner();
        match answer.in_use {
            Some(in_use) if answer.is_complete => in_use.parse(),
            _ => {
                let message =
                    "the control plane cannot say for certain what pods mount; upgrade it";
                Err(Error::new(Reason::ControlPlaneUnavailable, message))
            }
        }
    }

    pub async fn open_upload(&self, grant: &fleet::UploadGrant) -> Result<OpenedUpload> {
        let request = fleet::OpenUploadRequest {
            grant: Some(grant.clone()),
        };
        let opened = self
            .call(self.grpc().open_upload(request))
            .await?
            .into_inner();
        Ok(OpenedUpload {
            identity: opened.identity.unwrap_or_default().try_into()?,
            scope: Scope(opened.scope.parse()?),
        })
    }

    /// Fails if committing the offer would.
    pub async fn check_upload(&self, grant: &fleet::UploadGrant, offer: &Offer) -> Result<()> {
        self.send_offer(grant, offer, true).await
    }

    pub async fn commit_upload(&self, grant: &fleet::UploadGrant, offer: &Offer) -> Result<()> {
        self.send_offer(grant, offer, false).await
    }

    async fn send_offer(
        &self,
        grant: &fleet::UploadGrant,
        offer: &Offer,
        is_dry_run: bool,
    ) -> Result<()> {
        let content = serde_json::to_vec(offer).expect("an offer is plain data");
        let mut grant = Some(grant.clone());
        let parts = chunks::split(content.into()).map(move |chunk| fleet::CommitUploadRequest {
            grant: grant.take(),
            is_dry_run,
            chunk,
        });
        self.call(self.grpc().commit_upload(tokio_stream::iter(parts)))
            .await?;
        Ok(())
    }

    pub async fn find_compile_cache(&self, pod: fleet::PodRef) -> Result<fleet::Finding> {
        let request = fleet::FindCompileCacheRequest { pod: Some(pod) };
        let response = self.call(self.grpc().find_compile_cache(request)).await?;
        Ok(response.into_inner().finding.unwrap_or_default())
    }

    pub async fn advise_compile_cache(
        &self,
        pod: fleet::PodRef,
        request: fleet::AdviseRequest,
    ) -> Result<fleet::AdviseResponse> {
        let request = fleet::AdviseCompileCacheRequest {
            pod: Some(pod),
            request: Some(request),
        };
        let response = self.call(self.grpc().advise_compile_cache(request)).await?;
        Ok(response.into_inner().response.unwrap_or_default())
    }

    pub async fn finish_admin_op(&self, id: String, outcome: Outcome) -> Result<()> {
        let request = fleet::FinishErrandRequest {
            id,
            outcome: Some(outcome),
        };
        self.call(self.grpc().finish_errand(request)).await?;
        Ok(())
    }

    async fn join_chunks<T>(
        &self,
        call: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
        chunk_of: fn(T) -> Vec<u8>,
    ) -> Result<Joiner> {
        let mut parts = self.call(call).await?.into_inner();
        let mut joiner = Joiner::default();
        while let Some(part) = self.call(parts.message()).await? {
            joiner.push(&chunk_of(part))?;
        }
        Ok(joiner)
    }

    pub(super) async fn call<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T> {
        self.call_within(CALL_TIMEOUT, call).await
    }

    pub(super) async fn call_within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T> {
        let outcome = match tokio::time::timeout(limit, call).await {
            Ok(outcome) => outcome,
            Err(_) => Err(Status::deadline_exceeded("the call timed out")),
        };
        outcome.map_err(|status| self.remote.error(status))
    }
}
