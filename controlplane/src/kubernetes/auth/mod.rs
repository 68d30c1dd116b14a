//! Authenticates and authorizes gRPC callers through Kubernetes, and writes the models that admins
//! assign.
//!
//! A TokenReview says who a caller is, and a SubjectAccessReview says whether RBAC allows the call.
//! The only state is a short-lived cache of the daemons' reviews, which concurrent calls share.

mod hub_clients;
mod uploads;

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, PostParams},
};
use modelcache_manifest::{Digest, Error, InUse, ModelKey, Name, NodeName, Reason, Result};
use modelcache_proto::{fleet::GetPassportResponse, status::from_error};
use modelcache_transport::bearer;
use tokio::sync::{Semaphore, watch};
use tonic::{Status, metadata::MetadataMap};

use super::{
    api,
    certs::Certificates,
    cluster::{pods, usage},
    compile_cache::advisor::Advisor,
    crds::model::CachedModel,
    names::{DAEMON_ACCOUNT, PRODUCT, REFRESH},
};
use crate::{
    authority::{Authority, CompileCaches, Operation},
    engine::Engine,
    model::{Model, Spec},
    policy::scope::Labels,
};

/// The key in a user's `extra` that names the node of the token's pod.
const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
/// How long the review of a daemon's token is reused. A daemon makes several calls for each model.
const REVIEW_REUSED_FOR: Duration = Duration::from_secs(60);
/// In a fleet of more than 1,000, a review is reused for this long for each daemon. So a busy fleet
/// of any size costs the API server at most 17 reviews a second.
const REVIEW_REUSED_PER_DAEMON: Duration = Duration::from_millis(60);
/// Limits concurrent pod listings. After a model is deleted, all of its nodes ask for their pods at
/// the same moment.
const LISTINGS_AT_ONCE: usize = 16;
/// Limits concurrent reviews of tokens. After a change of leader, all daemons connect at once.
const REVIEWS_AT_ONCE: usize = 32;
/// How often the write of a CachedModel is retried after a conflict.
const MAX_CONFLICTS: u32 = 5;

pub struct ClusterAuthority {
    client: Client,
    namespace: String,
    certs: watch::Receiver<Option<Arc<Certificates>>>,
    advisor: Advisor,
    /// The daemons whose tokens were recently reviewed, by the digest of the token.
    daemons: Mutex<HashMap<Digest, ReviewedDaemon>>,
    listing_slots: Semaphore,
    /// Daemons and admins have slots of their own, so that neither waits for the other.
    daemon_review_slots: Semaphore,
    admin_review_slots: Semaphore,
}

struct ReviewedDaemon {
    node: NodeName,
    reviewed_at: Instant,
}

impl ReviewedDaemon {
    fn is_recent(&self, daemons: usize) -> bool {
        self.reviewed_at.elapsed()
            < REVIEW_REUSED_FOR.max(REVIEW_REUSED_PER_DAEMON * daemons as u32)
    }
}

/// The RBAC permission that an operation needs.
struct Permission<'a> {
    /// Any one of these verbs is enough.
    verbs: &'static [&'static str],
    resource: &'static str,
    namespace: Option<&'a Name>,
    name: Option<&'a Name>,
}

impl<'a> Permission<'a> {
    fn on_model(verbs: &'static [&'static str], key: &'a ModelKey) -> Self {
        Self {
            name: Some(&key.name),
            ..Self::on_models(verbs, Some(&key.namespace))
        }
    }

    /// The model may be cluster-wide.
    fn on_any_model(verbs: &'static [&'static str], key: &'a ModelKey) -> Self {
        if !key.is_cluster_wide() {
            return Self::on_model(verbs, key);
        }

        Self {
            verbs,
            resource: "clustercachedmodels",
            namespace: None,
            name: Some(&key.name),
        }
    }

    fn on_models(verbs: &'static [&'static str], namespace: Option<&'a Name>) -> Self {
        Self {
            verbs,
            resource: "cachedmodels",
            namespace,
            name: None,
        }
    }

    fn on_nodes(verbs: &'static [&'static str]) -> Self {
        Self {
            verbs,
            resource: "cachenodes",
            namespace: None,
            name: None,
        }
    }

    fn attributes(&self, verb: &str) -> ResourceAttributes {
        ResourceAttributes {
            group: Some("modelcache.dev".into()),
            resource: Some(self.resource.into()),
            verb: Some(verb.into()),
            namespace: self.namespace.map(Name::to_string),
            name: self.name.map(Name::to_string),
            ..ResourceAttributes::default()
        }
    }
}

/// Returns the error for a user who lacks the permission that an operation needs.
fn denied(user: UserInfo, verb: &str, permission: &Permission<'_>) -> Status {
    let resource = permission.resource;
    let place = match permission.namespace {
        Some(namespace) => format!("in namespace {namespace}"),
        None => "across the cluster".to_owned(),
    };
    let user = user.username.unwrap_or_default();
    let remedy =
        "bind it to modelcache-view, modelcache-edit, modelcache-admin or modelcache-operator";
    Status::permission_denied(format!(
        "{user} may not {verb} {resource} {place}; {remedy}"
    ))
}

fn unknown_token() -> Status {
    Status::unauthenticated("Kubernetes does not accept the token; get a new one")
}

fn bearer_token(caller: &MetadataMap) -> Result<&str, Status> {
    let missing = || {
        Status::unauthenticated("no token was sent; send one as `authorization: Bearer <token>`")
    };
    bearer(caller.as_ref())
        .filter(|token| !token.is_empty())
        .ok_or_else(missing)
}

/// Whether the canonical form of the object's spec is `spec`.
fn has_equivalent_spec(object: &CachedModel, spec: &Spec) -> bool {
    let canonical = object
        .any()
        .model()
        .and_then(|model| model.spec.canonical());
    canonical.is_ok_and(|canonical| canonical == *spec)
}

impl ClusterAuthority {
    pub fn new(
        client: Client,
        namespace: String,
        certs: watch::Receiver<Option<Arc<Certificates>>>,
        advisor: Advisor,
    ) -> Self {
        Self {
            client,
            namespace,
            certs,
            advisor,
            daemons: Mutex::default(),
            listing_slots: Semaphore::new(LISTINGS_AT_ONCE),
            daemon_review_slots: Semaphore::new(REVIEWS_AT_ONCE),
            admin_review_slots: Semaphore::new(REVIEWS_AT_ONCE),
        }
    }

    fn models(&self, key: &ModelKey) -> Api<CachedModel> {
        Api::namespaced(self.client.clone(), key.namespace.as_str())
    }

    /// Returns the user that a token belongs to, or `None` if the token is not valid for
    /// `audience`. With no audience, the token must be one for the API server.
    async fn review_token(
        &self,
        token: &str,
        audience: Option<&str>,
    ) -> Result<Option<UserInfo>, Status> {
        let review = TokenReview {
            spec: TokenReviewSpec {
                token: Some(token.into()),
                audiences: audience.map(|audience| vec![audience.into()]),
            },
            ..TokenReview::default()
        };
        let reviews = Api::<TokenReview>::all(self.client.clone());
        let params = PostParams::default();
        let review = api::call("review a token", reviews.create(&params, &review))
            .await
            .map_err(from_error)?;

        let Some(status) = review.status else {
            return Ok(None);
        };
        let confirmed_audiences = status.audiences.unwrap_or_default();
        let is_for_audience = audience.is_none_or(|wanted| {
            confirmed_audiences
                .iter()
                .any(|confirmed| confirmed == wanted)
        });
        if status.authenticated == Some(true) && is_for_audience {
            Ok(status.user)
        } else {
            Ok(None)
        }
    }

    /// Asks RBAC whether the user may do what `attributes` describe.
    async fn is_allowed(
        &self,
        user: &UserInfo,
        attributes: ResourceAttributes,
    ) -> Result<bool, Status> {
        let UserInfo {
            username,
            uid,
            groups,
            extra,
        } = user.clone();
        let review = SubjectAccessReview {
            spec: SubjectAccessReviewSpec {
                user: username,
                uid,
                groups,
                extra,
                resource_attributes: Some(attributes),
                ..Default::default()
            },
            ..Default::default()
        };

        let reviews = Api::<SubjectAccessReview>::all(self.client.clone());
        let params = PostParams::default();
        let review = api::call("review a right", reviews.create(&params, &review))
            .await
            .map_err(from_error)?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }

    async fn has_permission(
        &self,
        user: &UserInfo,
        permission: &Permission<'_>,
    ) -> Result<bool, Status> {
        for verb in permission.verbs {
            if self.is_allowed(user, permission.attributes(verb)).await? {
                return Ok(true);
            }
        }

        Ok(false)
    }

    async fn read_model(&self, key: &ModelKey) -> Result<Option<CachedModel>> {
        let models = self.models(key);
        api::call("read the model", models.get_opt(key.name.as_str())).await
    }

    /// Returns the permission that the same operation would need through kubectl.
    async fn permission_for<'a>(&self, operation: Operation<'a>) -> Result<Permission<'a>> {
        let permission = match operation {
            Operation::Assign(key) => {
                let exists = self.read_model(key).await?.is_some();
                if exists {
                    Permission::on_model(&["update", "patch"], key)
                } else {
                    Permission::on_models(&["create"], Some(&key.namespace))
                }
            }
            Operation::Unassign(key) => Permission::on_model(&["delete"], key),
            Operation::Get(key) => Permission::on_any_model(&["get"], key),
            Operation::List(namespace) => Permission::on_models(&["list"], namespace),
            Operation::Watch(namespace) => Permission::on_models(&["watch"], namespace),
            Operation::ListNodes => Permission::on_nodes(&["list"]),
            Operation::Maintain => Permission::on_nodes(&["maintain"]),
        };
        Ok(permission)
    }

    /// Returns the node of a daemon, or `None` if the user is not a daemon or names no node.
    fn node_of_daemon(&self, user: &UserInfo) -> Option<NodeName> {
        let daemon_account = format!("system:serviceaccount:{}:{DAEMON_ACCOUNT}", self.namespace);
        if user.username != Some(daemon_account) {
            return None;
        }
        let node_names = user.extra.as_ref()?.get(NODE_NAME)?;
        node_names.first()?.parse().ok()
    }

    fn recently_reviewed(&self, token_digest: &Digest) -> Option<NodeName> {
        let daemons = self.daemons.lock().unwrap();
        let daemon = daemons.get(token_digest)?;
        if daemon.is_recent(daemons.len()) {
            Some(daemon.node.clone())
        } else {
            None
        }
    }

    fn remember_review(&self, token_digest: Digest, node: NodeName) {
        let mut daemons = self.daemons.lock().unwrap();
        // Old reviews are dropped whenever the map would otherwise grow.
        if daemons.len() == daemons.capacity() {
            let known = daemons.len();
            daemons.retain(|_, daemon| daemon.is_recent(known));
            let recent = daemons.len();
            daemons.reserve(recent);
        }
        let reviewed_at = Instant::now();
        daemons.insert(token_digest, ReviewedDaemon { node, reviewed_at });
    }
}

#[async_trait::async_trait]
impl Authority for ClusterAuthority {
    /// Each call needs the permission that the same operation needs through kubectl.
    async fn authorize(
        &self,
        caller: &MetadataMap,
        operation: Operation<'_>,
    ) -> Result<(), Status> {
        // A token for our own audience is never accepted here, because pods hand those tokens to
        // their node's daemon.
        let token = bearer_token(caller)?;
        let _slot = self.admin_review_slots.acquire().await;
        let Some(user) = self.review_token(token, None).await? else {
            return Err(unknown_token());
        };

        let permission = self.permission_for(operation).await.map_err(from_error)?;
        if self.has_permission(&user, &permission).await? {
            return Ok(());
        }

        // The message is the same whether or not the model exists, which this caller may not learn.
        let verb = if matches!(operation, Operation::Assign(_)) {
            "create or update"
        } else {
            permission.verbs[0]
        };
        Err(denied(user, verb, &permission))
    }

    async fn authorize_upload(
        &self,
        caller: &MetadataMap,
        proof: &str,
        _: &Engine,
        key: &ModelKey,
    ) -> Result<Model, Status> {
        self.model_to_upload_to(caller, proof, key).await
    }

    fn certificate_name(&self, node: &NodeName) -> Option<String> {
        Some(node.certificate_name())
    }

    async fn identify(&self, caller: &MetadataMap) -> Result<Option<NodeName>, Status> {
        let token = bearer_token(caller)?;
        let token_digest = Digest::of(token);
        if let Some(node) = self.recently_reviewed(&token_digest) {
            return Ok(Some(node));
        }

        let _slot = self.daemon_review_slots.acquire().await;
        // Another call of the same daemon may have had the token reviewed meanwhile.
        if let Some(node) = self.recently_reviewed(&token_digest) {
            return Ok(Some(node));
        }
        // The review is boxed, since thousands of calls may wait for a slot.
        let Some(user) = Box::pin(self.review_token(token, Some(PRODUCT))).await? else {
            return Err(Status::unauthenticated(
                "the token is not a valid one for the audience modelcache",
            ));
        };
        let Some(node) = self.node_of_daemon(&user) else {
            return Err(Status::permission_denied(
                "only a daemon's pod, with a token that names its node, may call this",
            ));
        };

        self.remember_review(token_digest, node.clone());
        Ok(Some(node))
    }

    async fn admit(&self, engine: &Engine, node: &NodeName, group: &Name) -> Result<()> {
        match engine.nodes.get(node) {
            Some(known) if known.membership.group == *group => Ok(()),
            _ => Err(Error::new(
                Reason::UnknownGroup,
                format!("node {node} is not in group {group}; see the group's conditions"),
            )),
        }
    }

    fn shares_credentials(&self) -> bool {
        true
    }

    async fn read_in_use(&self, node: &NodeName) -> Option<Result<InUse>> {
        let _slot = self.listing_slots.acquire().await;
        let listing = pods::on_node(&self.client, node).await;
        Some(listing.map(|pods| usage::possible_mounts(&pods)))
    }

    async fn labels_of_hub_client(
        &self,
        node: Option<NodeName>,
        client: IpAddr,
    ) -> Result<Option<Labels>> {
        match node {
            Some(node) => self.namespace_labels_at(&node, client).await,
            None => Ok(None),
        }
    }

    fn compile_caches(&self) -> Option<&dyn CompileCaches> {
        Some(&self.advisor)
    }

    fn node_credentials(&self, node: &NodeName) -> Option<Result<GetPassportResponse>> {
        self.certs
            .borrow()
            .as_ref()
            .map(|certs| certs.node_credentials(node))
    }

    async fn assign(
        &self,
        _: &Arc<Engine>,
        key: &ModelKey,
        spec: Spec,
        refresh: bool,
    ) -> Result<Model> {
        let models = self.models(key);
        let name = key.name.as_str();
        let params = PostParams::default();
        let mut conflicts = 0;
        loop {
            let existing = self.read_model(key).await?;
            let exists = existing.is_some();
            let mut object = existing.unwrap_or_else(|| CachedModel::new(name, Default::default()));

            // An equivalent spec is left alone, so that it keeps the spelling that its owner chose.
            if !exists || !has_equivalent_spec(&object, &spec) {
                object.spec = spec.clone().into();
            }
            if refresh {
                let new_value = format!("{:016x}", fastrand::u64(..));
                object.annotations_mut().insert(REFRESH.into(), new_value);
            }

            let written = if exists {
                api::with_timeout(models.replace(name, &params, &object)).await
            } else {
                api::with_timeout(models.create(&params, &object)).await
            };
            let error = match written {
                Ok(object) => return object.any().model(),
                Err(error) => error,
            };
            match api::status_code(&error) {
                Some(409) if conflicts < MAX_CONFLICTS => conflicts += 1,
                Some(404) => {
                    return Err(Error::invalid(format!(
                        "there is no namespace {}; create it first",
                        key.namespace
                    )));
                }
                _ => {
                    let action = format!("write the CachedModel {key}");
                    return Err(api::describe(action, &error));
                }
            }
        }
    }

    async fn unassign(&self, _: &Engine, key: &ModelKey) -> Result<bool> {
        let models = self.models(key);
        let params = DeleteParams::default();
        let deleted = api::with_timeout(models.delete(key.name.as_str(), &params)).await;
        match deleted {
            Ok(_) => Ok(true),
            Err(error) if api::status_code(&error) == Some(404) => Ok(false),
            Err(error) => {
                let action = format!("delete the CachedModel {key}");
                Err(api::describe(action, &error))
            }
        }
    }

    /// Always fails, since in Kubernetes a model is assigned only through its resource.
    async fn request(self: Arc<Self>, _: Arc<Engine>, key: ModelKey, spec: Spec) -> Result<()> {
        let source = spec.request()?.identity();
        let groups = spec.node_groups.join(", ");
        let remedy = format!(
            "create a CachedModel for it in namespace {}, with the group {groups}",
            key.namespace
        );
        Err(Error::new(
            Reason::ModelNotFound,
            format!("{source} is not assigned to this node; {remedy}"),
        ))
    }
}
