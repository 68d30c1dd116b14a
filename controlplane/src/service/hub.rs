//! Answers the calls with which daemons share the work of their Hub endpoints.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream, stream::BoxStream};
use modelcache_manifest::{Digest, Error, FetchKey, NodeName, Result};
use modelcache_origin::mirror::Dated;
use modelcache_proto::{chunks, fleet, status::from_error};
use serde::de::DeserializeOwned;
use tonic::{Request, Response, Status, metadata::MetadataMap};

use super::{RpcResult, Service};
use crate::engine::hub::{HubService, WantedFile};

pub type AnswerStream = BoxStream<'static, Result<fleet::AskHubResponse, Status>>;

const MAX_QUERY_BYTES: usize = 16 << 10;

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Status> {
    if json.len() > MAX_QUERY_BYTES {
        return Err(Status::invalid_argument("the question is too long"));
    }
    serde_json::from_str(json)
        .map_err(|error| Status::invalid_argument(format!("the question is unknown: {error}")))
}

fn parse_key(text: &str) -> Result<FetchKey, Status> {
    text.parse().map_err(from_error)
}

impl Service {
    fn hub(&self) -> Result<&HubService, Status> {
        let disabled = || Status::unimplemented("the Hub endpoint is not enabled");
        self.hub.as_deref().ok_or_else(disabled)
    }

    async fn calling_node(&self, caller: &MetadataMap, stated: &str) -> Result<NodeName, Status> {
        match self.authority.identify(caller).await? {
            Some(node) => Ok(node),
            None => stated.parse().map_err(from_error),
        }
    }

    pub(super) async fn answer_for_hub(
        &self,
        request: fleet::AskHubRequest,
    ) -> RpcResult<AnswerStream> {
        let hub = self.hub()?;
        if request.endpoint != hub.upstream.endpoint().as_str() {
            let message = "the control plane has another HF_ENDPOINT than the daemon";
            return Err(Status::failed_precondition(message));
        }
        let max_age = Duration::from_millis(request.max_age_milliseconds);
        let messages = match hub.ask(&parse(&request.query)?, max_age).await {
            Ok(dated) => encode(hub, dated).await,
            Err(error) => stream::iter([Ok(failure(hub, error))]).boxed(),
        };
        Ok(Response::new(messages))
    }

    pub(super) async fn policies_for_hub(
        &self,
        request: Request<fleet::GetHubPoliciesRequest>,
    ) -> RpcResult<fleet::GetHubPoliciesResponse> {
        let (caller, _, request) = request.into_parts();
        let all = self.engine.policies.lock().unwrap().clone();
        let mut enforced =
            all.ok_or_else(|| Status::unavailable("the policies are not read yet"))?;
        enforced.retain(|scoped| !scoped.policy.only_warns);

        let mut labels = None;
        if let Ok(client) = request.client.parse()
            && enforced
                .iter()
                .any(|scoped| !scoped.namespaces.selects_all())
        {
            let node = self.authority.identify(&caller).await?;
            let finding = self.authority.labels_of_hub_client(node, client);
            labels = finding.await.map_err(from_error)?;
        }
        let exempt = enforced.iter().filter(|it| !it.selects(labels.as_ref()));
        let policies = Vec::from_iter(enforced.iter().map(|scoped| &scoped.policy));
        Ok(Response::new(fleet::GetHubPoliciesResponse {
            policies: serde_json::to_string(&policies).expect("policies are plain data"),
            exemptions: exempt.map(|scoped| scoped.policy.name.clone()).collect(),
        }))
    }

    pub(super) async fn locate_for_hub(
        &self,
        request: Request<fleet::LocateHubFileRequest>,
    ) -> RpcResult<fleet::LocateHubFileResponse> {
        let (caller, _, request) = request.into_parts();
        let node = self.calling_node(&caller, &request.node).await?;
        let file = WantedFile {
            key: parse_key(&request.key)?,
            repo: parse(&request.repo)?,
            commit: request.commit,
            path: request.path,
            is_public: request.is_public,
            is_downloading: request.is_downloading,
            unusable_peers: request.unusable_peers.into_iter().collect(),
        };
        let location = self.hub()?.locate(&self.engine, &node, &file).await;
        let location = location.map_err(from_error)?;
        Ok(Response::new(fleet::LocateHubFileResponse {
            supply: Some((&location.supply).into()),
            grant: location.grant.to_string(),
        }))
    }

    pub(super) async fn note_hub_files(
        &self,
        request: Request<fleet::ReportHubFilesRequest>,
    ) -> RpcResult<fleet::ReportHubFilesResponse> {
        let (caller, _, request) = request.into_parts();
        let node = self.calling_node(&caller, &request.node).await?;
        let parse_keys = |keys: &[String]| -> Result<Vec<_>, Status> {
            keys.iter().map(|key| parse_key(key)).collect()
        };
        let stored = parse_keys(&request.stored_keys)?;
        let gone = parse_keys(&request.gone_keys)?;
        let outcome = self.hub()?.report(&self.engine, &node, &stored, &gone);
        outcome.map_err(from_error)?;
        Ok(Response::new(fleet::ReportHubFilesResponse {}))
    }

    pub(super) async fn check_grant_for_hub(
        &self,
        request: Request<fleet::CheckHubGrantRequest>,
    ) -> RpcResult<fleet::CheckHubGrantResponse> {
        let (caller, _, request) = request.into_parts();
        let node = self.calling_node(&caller, &request.node).await?;
        let reader: NodeName = request.reader.parse().map_err(from_error)?;
        let grant: Digest = request.grant.parse().map_err(from_error)?;
        let key = parse_key(&request.key)?;
        let outcome = self
            .hub()?
            .check_grant(&self.engine, &node, &reader, key, grant);
        outcome.map_err(from_error)?;
        Ok(Response::new(fleet::CheckHubGrantResponse {}))
    }
}

async fn encode(hub: &HubService, dated: Dated) -> AnswerStream {
    let memory = hub
        .sending
        .clone()
        .acquire_many_owned(dated.answer.bytes() as u32)
        .await;
    let age_milliseconds = dated.age().as_millis().min(u32::MAX.into()) as u64;
    let json: Arc<[u8]> = serde_json::to_vec(&dated.answer)
        .expect("an answer is plain data")
        .into();
    let message = move |chunk| {
        let _held = &memory;
        Ok(fleet::AskHubResponse {
            chunk,
            age_milliseconds,
            ..Default::default()
        })
    };
    stream::iter(chunks::split(json).map(message)).boxed()
}

fn failure(hub: &HubService, error: Error) -> fleet::AskHubResponse {
    fleet::AskHubResponse {
        reason: error.reason.to_string(),
        message: error.message,
        pause_milliseconds: hub.upstream.paused_for(None).as_millis() as u64,
        ..Default::default()
    }
}
