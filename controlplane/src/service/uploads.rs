//! Implements `modelcache.internal.v1.UploadGrants`, and the calls in which daemons redeem a grant.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Error, ModelKey, NodeName, Offer, Reason, Result};
use modelcache_proto::{
    chunks::Joiner,
    fleet::{self, UploadGrant, upload_grants_server::UploadGrants},
    status::from_error,
};
use tonic::{Request, Response, Streaming};

use super::{RpcResult, Service};
use crate::{
    engine::{
        entry::ModelEntry,
        uploads::{Bearer, no_grant},
    },
    model::Model,
};

/// How long the engine may take to learn of a model that was written a moment ago.
const WATCH_WAIT: Duration = Duration::from_secs(10);

#[tonic::async_trait]
impl UploadGrants for Service {
    async fn grant(
        &self,
        request: Request<fleet::GrantRequest>,
    ) -> RpcResult<fleet::GrantResponse> {
        let (caller, _, request) = request.into_parts();
        let key = ModelKey::parse(&request.namespace, &request.name).map_err(from_error)?;
        let model = self
            .authority
            .authorize_upload(&caller, &request.write_proof, &self.engine, &key)
            .await?;
        let response = self.grant_upload(&model, &request).await;
        response
            .map(Response::new)
            .map_err(|error| from_error(error.about(key)))
    }
}

impl Service {
    async fn grant_upload(
        &self,
        model: &Model,
        request: &fleet::GrantRequest,
    ) -> Result<fleet::GrantResponse> {
        let only_node = Some(&request.node).filter(|node| !node.is_empty());
        let only_node = only_node.map(|node| node.parse::<NodeName>()).transpose()?;

        let models = &self.engine.models;
        let seen = models.wait_for(model, WATCH_WAIT, |seen| {
            seen.model.generation >= model.generation
        });
        if seen.await.is_none() {
            return Err(Error::new(
                Reason::ControlPlaneUnavailable,
                "it is stored, but not seen yet; try again",
            ));
        }

        let entry = models.get(&model.key)?;
        let (secret, receiver) =
            self.engine
                .grant_upload(&entry, request.bytes, only_node.as_ref())?;
        Ok(fleet::GrantResponse {
            grant: Some(UploadGrant {
                namespace: request.namespace.clone(),
                name: request.name.clone(),
                secret,
            }),
            server_name: self
                .authority
                .certificate_name(&receiver.name)
                .unwrap_or_default(),
            node: receiver.name.into(),
            address: receiver.address,
        })
    }

    /// Anyone can have a daemon ask, so a missing model gives the same error as a wrong secret.
    fn model_of(&self, grant: &UploadGrant) -> Result<Arc<ModelEntry>> {
        let key = ModelKey::parse_stored(&grant.namespace, &grant.name)?;
        self.engine.models.get(&key).map_err(|_| no_grant())
    }

    pub(super) async fn open_granted_upload(
        &self,
        request: Request<fleet::OpenUploadRequest>,
    ) -> RpcResult<fleet::OpenUploadResponse> {
        let node = self.authority.identify(request.metadata()).await?;
        let grant = request.into_inner().grant.unwrap_or_default();
        let entry = self.model_of(&grant).map_err(from_error)?;
        entry
            .open_upload(&Bearer {
                secret: &grant.secret,
                node,
            })
            .map_err(from_error)?;

        let snapshot = entry.snapshot();
        Ok(Response::new(fleet::OpenUploadResponse {
            identity: Some((&snapshot.model.spec.identity()).into()),
            scope: snapshot.upload_scope().0.to_string(),
        }))
    }

    pub(super) async fn commit_granted_upload(
        &self,
        request: Request<Streaming<fleet::CommitUploadRequest>>,
    ) -> RpcResult<fleet::CommitUploadResponse> {
        let (caller, _, mut messages) = request.into_parts();
        let node = self.authority.identify(&caller).await?;
        let first = messages.message().await?.unwrap_or_default();
        let grant = first.grant.unwrap_or_default();
        let entry = self.model_of(&grant).map_err(from_error)?;

        let bearer = Bearer {
            secret: &grant.secret,
            node,
        };
        entry.check_upload_is_open(&bearer).map_err(from_error)?;

        let mut joiner = Joiner::default();
        joiner.push(&first.chunk).map_err(from_error)?;
        while let Some(message) = messages.message().await? {
            joiner.push(&message.chunk).map_err(from_error)?;
        }
        let offer: Offer = joiner.finish().map_err(from_error)?;

        let outcome = if first.is_dry_run {
            self.engine.check_offer(&entry, &offer).await
        } else {
            self.engine.commit_upload(&entry, &bearer, &offer).await
        };
        outcome.map_err(|error| from_error(error.about(&entry.snapshot().model.key)))?;
        Ok(Response::new(fleet::CommitUploadResponse {}))
    }
}
