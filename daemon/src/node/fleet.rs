//! The daemon's calls to the control plane.

use std::time::Duration;

use futures::FutureExt;
use modelcache_manifest::{Error, InUse, Name, NodeName, Pin, Reason, Request, Result, Seal};
use modelcache_origin::Credentials;
use modelcache_proto::{
    MAX_MESSAGE_BYTES,
    chunks::{self, Joiner},
    fleet::{self, RevisionRef, fleet_client::FleetClient},
    v1::ModelSpec,
};
use modelcache_transport::{Channel, Remote};
use tonic::{Response, Status, Streaming};

use super::copy::Copy;

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// Longer than the control plane waits for the API server. Nothing is published meanwhile.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Fleet {
    pub remote: Remote,
    node: NodeName,
}

/// What it takes to read a revision's origin.
pub struct Access {
    pub credentials: Credentials,
    /// Empty unless the pin is redacted.
    pub secret_url: String,
}

fn reference(copy: &Copy) -> Option<RevisionRef> {
    Some(RevisionRef::new(&copy.key, copy.pin))
}

impl Fleet {
    pub fn new(remote: Remote, node: NodeName) -> Self {
        Self { remote, node }
    }

    pub fn client(&self) -> FleetClient<Channel> {
        FleetClient::new(self.remote.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub async fn pin(&self, copy: &Copy) -> Result<Pin> {
        let mut client = self.client();
        let request = fleet::GetPinRequest { revision: reference(copy), node: self.node.to_string() };
        let pin: Pin = self.joined(client.get_pin(request), |part| part.chunk).await?.finish()?;
        if pin.id() != copy.pin {
            return Err(Error::new(Reason::Internal, "the control plane sent another pin; refresh the model"));
        }
        Ok(pin)
    }

    pub async fn seal(&self, copy: &Copy, pin: &Pin) -> Result<Seal> {
        let (mut client, request) = (self.client(), fleet::GetSealRequest { revision: reference(copy) });
        let seal: Seal = self.joined(client.get_seal(request), |part| part.chunk).await?.finish()?;
        seal.check_against(pin).map(|()| seal)
    }

    /// Returns the id of the seal that stands.
    pub async fn commit(&self, copy: &Copy, seal: &Seal) -> Result<modelcache_manifest::SealId> {
        let mut revision = reference(copy);
        let content = serde_json::to_vec(seal).expect("a seal is plain data");
        let parts = chunks::split(content.into())
            .map(move |chunk| fleet::CommitSealRequest { revision: revision.take(), chunk });
        self.call(self.client().commit_seal(tokio_stream::iter(parts))).await?.into_inner().seal.parse()
    }

    /// The control plane grants it only while this node reads the origin.
    pub async fn access(&self, copy: &Copy) -> Result<Access> {
        let request = fleet::GetAccessRequest { revision: reference(copy), node: self.node.to_string() };
        let access = self.ask_for_access(request.clone()).await?;
        let fleet = self.clone();
        let renew = move || {
            let fleet = fleet.clone();
            let request = request.clone();
            async move { Ok(fleet.ask_for_access(request).await?.credentials) }.boxed()
        };
        Ok(Access { credentials: access.credentials.renewed_by(renew), ..access })
    }

    async fn ask_for_access(&self, request: fleet::GetAccessRequest) -> Result<Access> {
        let answer = self.call(self.client().get_access(request)).await?.into_inner();
        if answer.is_withheld {
            let message = "the control plane has not heard that this node reads the origin; check their connection";
            return Err(Error::new(Reason::ControlPlaneUnavailable, message));
        }
        Ok(Access { credentials: Credentials::new(answer.credentials), secret_url: answer.secret_url })
    }

    pub async fn passport(&self) -> Result<fleet::GetPassportResponse> {
        Ok(self.call(self.client().get_passport(fleet::GetPassportRequest {})).await?.into_inner())
    }

    pub async fn retry_model(&self, namespace: &str, name: &str) -> Result<()> {
        let request = fleet::RetryModelRequest { namespace: namespace.into(), name: name.into() };
        self.call(self.client().retry_model(request)).await.map(drop)
    }

    pub async fn request_model(&self, namespace: &Name, request: &Request, group: &Name) -> Result<()> {
        let spec = Some(ModelSpec::for_request(request, vec![group.to_string()]));
        let request = fleet::RequestModelRequest { namespace: namespace.to_string(), spec };
        self.call(self.client().request_model(request)).await.map(drop)
    }

    /// Has every pod that was on this node when the call began.
    pub async fn in_use(&self) -> Result<InUse> {
        let mut client = self.client();
        let asking = self.call_within(IN_USE_TIMEOUT, client.get_in_use(fleet::GetInUseRequest {}));
        let answer = asking.await?.into_inner();
        match answer.in_use {
            Some(in_use) if answer.is_complete => in_use.parse(),
            _ => {
                let message = "the control plane cannot say for certain what pods mount; upgrade it";
                Err(Error::new(Reason::ControlPlaneUnavailable, message))
            }
        }
    }

    pub async fn finish_errand(&self, id: String, outcome: fleet::finish_errand_request::Outcome) -> Result<()> {
        self.call(self.client().finish_errand(fleet::FinishErrandRequest { id, outcome: Some(outcome) }))
            .await
            .map(drop)
    }

    async fn joined<T>(
        &self,
        call: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
        chunk_of: fn(T) -> Vec<u8>,
    ) -> Result<Joiner> {
        let (mut parts, mut joiner) = (self.call(call).await?.into_inner(), Joiner::default());
        while let Some(part) = self.call(parts.message()).await? {
            joiner.push(&chunk_of(part))?;
        }
        Ok(joiner)
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T> {
        self.call_within(CALL_TIMEOUT, call).await
    }

    async fn call_within<T>(&self, limit: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T> {
        let timed_out = |_| Err(Status::deadline_exceeded("the call timed out"));
        tokio::time::timeout(limit, call).await.unwrap_or_else(timed_out).map_err(|status| self.remote.error(status))
    }
}
