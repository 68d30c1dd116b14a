//! What the gRPC services need from a backend: who may call, and where a changed model goes.

use std::{net::IpAddr, sync::Arc};

use modelcache_manifest::{InUse, ModelKey, Name, NodeName, Result};
use modelcache_proto::fleet::{
    AdviseRequest, AdviseResponse, Finding, GetPassportResponse, PodRef,
};
use tonic::metadata::MetadataMap;

use crate::{
    engine::Engine,
    model::{Model, Spec},
    policy::scope::Labels,
};

/// What an admin asks to do.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Assign(&'a ModelKey),
    Unassign(&'a ModelKey),
    Get(&'a ModelKey),
    List(Option<&'a Name>),
    Watch(Option<&'a Name>),
    ListNodes,
    /// Anything that has daemons work on their disks, or call other servers.
    Maintain,
}

/// Answers the pods that have a compile cache. `node` is that of the daemon which asks for one.
#[async_trait::async_trait]
pub trait CompileCaches: Send + Sync {
    async fn find(&self, node: &NodeName, pod: &PodRef) -> Result<Finding>;

    async fn advise(
        &self,
        node: &NodeName,
        pod: &PodRef,
        request: &AdviseRequest,
    ) -> Result<AdviseResponse>;
}

#[async_trait::async_trait]
pub trait Authority: Send + Sync {
    async fn authorize(
        &self,
        caller: &MetadataMap,
        operation: Operation<'_>,
    ) -> Result<(), tonic::Status>;

    /// Checks that the caller may write the model, and returns that. `proof` is empty unless the
    /// caller has no token.
    async fn authorize_upload(
        &self,
        caller: &MetadataMap,
        proof: &str,
        engine: &Engine,
        key: &ModelKey,
    ) -> Result<Model, tonic::Status>;

    /// The name in a daemon's certificate, if the backend has issued that.
    fn certificate_name(&self, _: &NodeName) -> Option<String> {
        None
    }

    /// Returns the node that a daemon may speak for, or `None` if it may speak for any.
    async fn identify(&self, caller: &MetadataMap) -> Result<Option<NodeName>, tonic::Status>;

    /// Lets a daemon connect with its first report. After a success, the engine knows its node.
    async fn admit(&self, engine: &Engine, node: &NodeName, group: &Name) -> Result<()>;

    /// It is called when a daemon has connected, before the daemon is sent anything.
    fn note_first_report(&self, _: &Engine, _: &NodeName) {}

    /// Whether daemons are given the credentials of a model.
    fn shares_credentials(&self) -> bool;

    /// Reads what a node's pods mount, as of the start of the call or later. It is `None` for a
    /// backend without pods.
    async fn read_in_use(&self, _: &NodeName) -> Option<Result<InUse>> {
        None
    }

    /// The labels of the namespace from which a node's Hub endpoint is called, if that is known.
    async fn labels_of_hub_client(
        &self,
        node: Option<NodeName>,
        client: IpAddr,
    ) -> Result<Option<Labels>>;

    /// It is `None` for a backend without pods.
    fn compile_caches(&self) -> Option<&dyn CompileCaches> {
        None
    }

    /// Issues a new certificate to a daemon. It is `None` for a backend that issues none.
    fn node_credentials(&self, _: &NodeName) -> Option<Result<GetPassportResponse>> {
        None
    }

    /// Returns the model as it was stored.
    async fn assign(
        &self,
        engine: &Arc<Engine>,
        key: &ModelKey,
        spec: Spec,
        refresh: bool,
    ) -> Result<Model>;

    /// Returns whether the model existed.
    async fn unassign(&self, engine: &Engine, key: &ModelKey) -> Result<bool>;

    /// Drops the nodes' copies that the state does not know, and returns their models.
    async fn accept_state(&self, _: &Engine) -> Vec<ModelKey> {
        Vec::new()
    }

    /// Handles a daemon's request for a source, by adding the spec's groups to its model.
    async fn request(self: Arc<Self>, engine: Arc<Engine>, key: ModelKey, spec: Spec)
    -> Result<()>;
}
