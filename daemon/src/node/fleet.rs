//! The daemon's calls to the control plane.

use std::time::Duration;

use futures::FutureExt;
use modelcache_manifest::{Digest, InUse, Name, Pin, Problem, Reason, Request, Result, Seal};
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

pub struct Fleet {
    pub remote: Remote,
}

fn reference(copy: &Copy) -> Option<RevisionRef> {
    Some(RevisionRef::new(&copy.key, copy.pin))
}

impl Fleet {
    pub fn new(remote: Remote) -> Self {
        Self { remote }
    }

    pub fn client(&self) -> FleetClient<Channel> {
        FleetClient::new(self.remote.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub async fn pin(&self, copy: &Copy) -> Result<Pin> {
        let (mut client, request) = (self.client(), fleet::GetPinRequest { revision: reference(copy) });
        let pin: Pin = self.joined(client.get_pin(request), |part| part.chunk).await?.finish()?;
        if pin.id() != copy.pin {
            return Err(Problem::new(Reason::Internal, "the control plane sent another pin; refresh the model"));
        }
        Ok(pin)
    }

    pub async fn seal(&self, copy: &Copy, pin: &Pin) -> Result<Seal> {
        let (mut client, request) = (self.client(), fleet::GetSealRequest { revision: reference(copy) });
        let seal: Seal = self.joined(client.get_seal(request), |part| part.chunk).await?.finish()?;
        seal.check_against(pin).map(|()| seal)
    }

    /// Returns the id of the seal that stands.
    pub async fn commit(&self, copy: &Copy, seal: &Seal) -> Result<Digest> {
        let mut revision = reference(copy);
        let content = serde_json::to_vec(seal).expect("a seal is plain data");
        let parts = chunks::split(content.into())
            .map(move |chunk| fleet::CommitSealRequest { revision: revision.take(), chunk });
        self.call(self.client().commit_seal(tokio_stream::iter(parts))).await?.into_inner().seal.parse()
    }

    pub async fn access(&self, copy: &Copy) -> Result<Credentials> {
        let (remote, request) = (self.remote.clone(), fleet::GetAccessRequest { revision: reference(copy) });
        let ask = move || {
            let (fleet, request) = (Self::new(remote.clone()), request.clone());
            async move {
                Ok(Credentials::new(fleet.call(fleet.client().get_access(request)).await?.into_inner().credentials))
            }
            .boxed()
        };
        Ok(ask().await?.renewed_by(ask))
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

    /// `None` unless it answers soon.
    pub async fn in_use(&self) -> Option<InUse> {
        let answer =
            tokio::time::timeout(Duration::from_secs(5), self.client().get_in_use(fleet::GetInUseRequest {})).await;
        answer.ok()?.ok()?.into_inner().in_use?.parse().ok()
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
        let timed_out = |_| Err(Status::deadline_exceeded("the call timed out"));
        tokio::time::timeout(CALL_TIMEOUT, call)
            .await
            .unwrap_or_else(timed_out)
            .map_err(|status| self.remote.problem(status))
    }
}
