//! What the gRPC and HTTP routes share: checking the caller, and parsing its request.

use std::sync::Arc;

use axum::http::HeaderMap;
use modelcache_manifest::Name;
use modelcache_proto::{
    status::from_error,
    v1::{ListRequest, ListResponse, LookupRequest},
};
use tonic::Status;

use super::{
    ensure::Ensurer,
    list::Lister,
    lookup::Lookups,
    query::{Query, SourceParser},
};
use crate::auth::{Auth, Scope};

pub struct Handler {
    pub auth: Arc<dyn Auth>,
    pub parse_source: SourceParser,
    pub lookups: Arc<Lookups>,
    pub ensurer: Ensurer,
    pub lister: Arc<Lister>,
}

impl Handler {
    /// Returns the query, if the caller may make it.
    pub fn authorize(
        &self,
        headers: &HeaderMap,
        mut request: LookupRequest,
    ) -> Result<Query, Status> {
        request.namespace = self
            .auth
            .authenticate_caller(headers)?
            .namespace(&request.namespace)?;
        Query::parse(&request, self.parse_source).map_err(from_error)
    }

    pub async fn list(
        &self,
        headers: &HeaderMap,
        request: ListRequest,
    ) -> Result<ListResponse, Status> {
        let scope = self.auth.authenticate_caller(headers)?;
        let namespace = scope.namespace(&request.namespace)?;
        let mut response = ListResponse {
            node: self.lookups.node.to_string(),
            group: self.lookups.group.to_string(),
            ..ListResponse::default()
        };
        if request.all && matches!(scope, Scope::Everything) {
            let storage = self
                .lister
                .list_storage(&namespace)
                .await
                .map_err(from_error)?;
            response.models = storage.models;
            response.cached_bytes = storage.cached_bytes;
            response.free_bytes = storage.free_bytes;
        } else {
            response.models = self
                .lister
                .list_assigned(&namespace)
                .await
                .map_err(from_error)?;
            // The namespace's compile caches may be those of other ServiceAccounts.
            response
                .models
                .retain(|model| model.name.parse::<Name>().is_ok());
        }
        Ok(response)
    }
}
