//! The calls to the control plane with which Hub endpoints share their work.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Digest, Error, FetchKey, NodeName, Policy, Reason, Result, Supply};
use modelcache_origin::mirror::{Dated, Query};
use modelcache_proto::{chunks::Joiner, fleet};
use url::Url;

use super::client::ControlClient;

/// A client waits during these calls, and the Hub can be read without them.
const PEER_CALL_TIMEOUT: Duration = Duration::from_secs(8);
/// These two together stay below the 10 seconds after which a client gives up.
const POLICIES_TIMEOUT: Duration = Duration::from_secs(2);
const EXEMPTIONS_TIMEOUT: Duration = Duration::from_secs(6);

/// What the control plane has from the Hub.
pub enum Relayed {
    Answer(Dated),
    Failure {
        error: Error,
        /// How much longer the Hub throttles requests without a token.
        pause: Duration,
    },
}

impl ControlClient {
    /// Every enforced policy. A control plane that does not know the call has none.
    pub async fn hub_policies(&self) -> Result<Vec<Arc<Policy>>> {
        let asking = async {
            let request = fleet::GetHubPoliciesRequest::default();
            match self.grpc().get_hub_policies(request).await {
                Err(status) if status.code() == tonic::Code::Unimplemented => Ok("[]".into()),
                outcome => outcome.map(|response| response.into_inner().policies),
            }
        };
        let json = self.call_within(POLICIES_TIMEOUT, asking).await?;
        serde_json::from_str(&json).map_err(|error| Error::new(Reason::Internal, error.to_string()))
    }

    /// The names of the policies that do not apply to the pod that has this address.
    pub async fn hub_exemptions(&self, client: IpAddr) -> Result<Vec<String>> {
        let request = fleet::GetHubPoliciesRequest {
            client: client.to_canonical().to_string(),
        };
        let mut grpc = self.grpc();
        let response = self.call_within(EXEMPTIONS_TIMEOUT, grpc.get_hub_policies(request));
        Ok(response.await?.into_inner().exemptions)
    }

    pub async fn ask_hub(
        &self,
        endpoint: &Url,
        query: &Query,
        max_age: Duration,
    ) -> Result<Relayed> {
        let request = fleet::AskHubRequest {
            endpoint: endpoint.to_string(),
            query: serde_json::to_string(query).expect("a query is plain data"),
            max_age_milliseconds: max_age.as_millis().try_into().unwrap_or(u64::MAX),
        };
        let mut parts = self.call(self.grpc().ask_hub(request)).await?.into_inner();
        let received_at = SystemTime::now();
        let mut age = Duration::ZERO;
        let mut joiner = Joiner::default();
        while let Some(part) = self.call(parts.message()).await? {
            if !part.reason.is_empty() {
                return Ok(Relayed::Failure {
                    error: Error::new(Reason::named(&part.reason), part.message),
                    pause: Duration::from_millis(part.pause_milliseconds),
                });
            }
            age = Duration::from_millis(part.age_milliseconds);
            joiner.push(&part.chunk)?;
        }
        Ok(Relayed::Answer(Dated {
            answer: joiner.finish()?,
            fetched_at: received_at - age,
        }))
    }

    /// Returns the supply, and the grant to show to its peers.
    pub async fn locate_hub_file(
        &self,
        mut request: fleet::LocateHubFileRequest,
    ) -> Result<(Supply, Digest)> {
        request.node = self.node.to_string();
        let response = self
            .call_within(PEER_CALL_TIMEOUT, self.grpc().locate_hub_file(request))
            .await?;
        let fleet::LocateHubFileResponse { supply, grant } = response.into_inner();
        Ok((supply.unwrap_or_default().parse()?, grant.parse()?))
    }

    pub async fn report_hub_files(&self, stored: &[FetchKey], gone: &[FetchKey]) -> Result<()> {
        let request = fleet::ReportHubFilesRequest {
            node: self.node.to_string(),
            stored_keys: stored.iter().map(FetchKey::to_string).collect(),
            gone_keys: gone.iter().map(FetchKey::to_string).collect(),
        };
        self.call(self.grpc().report_hub_files(request)).await?;
        Ok(())
    }

    pub async fn check_hub_grant(
        &self,
        reader: &NodeName,
        key: FetchKey,
        grant: Digest,
    ) -> Result<()> {
        let request = fleet::CheckHubGrantRequest {
            node: self.node.to_string(),
            key: key.to_string(),
            reader: reader.to_string(),
            grant: grant.to_string(),
        };
        self.call_within(PEER_CALL_TIMEOUT, self.grpc().check_hub_grant(request))
            .await?;
        Ok(())
    }
}
