//! Kubernetes says who a caller is, and RBAC what an admin may do.

use std::{
    collections::HashMap,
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
    crds::model::CachedModel,
    names::{DAEMON_ACCOUNT, PRODUCT, REFRESH},
};
use crate::{
    authority::{Authority, Operation},
    engine::Engine,
    model::{Model, Spec},
};

const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
/// A daemon makes several calls for each model, and one review serves them all.
const DAEMON_REMEMBERED: Duration = Duration::from_secs(60);
/// After a model is deleted, all of its nodes ask for their pods at the same moment.
const LISTINGS_AT_ONCE: usize = 16;

pub struct ClusterAuthority {
    client: Client,
    namespace: String,
    certs: watch::Receiver<Option<Arc<Certificates>>>,
    daemons: Mutex<HashMap<Digest, (NodeName, Instant)>>,
    listing_slots: Semaphore,
}

fn token(caller: &MetadataMap) -> Result<&str, Status> {
    let missing = || {
        Status::unauthenticated("no token was sent; send one as `authorization: Bearer <token>`")
    };
    bearer(caller.as_ref())
        .filter(|token| !token.is_empty())
        .ok_or_else(missing)
}

impl ClusterAuthority {
    pub fn new(
        client: Client,
        namespace: String,
        certs: watch::Receiver<Option<Arc<Certificates>>>,
    ) -> Self {
        Self {
            client,
            namespace,
            certs,
            daemons: Mutex::default(),
            listing_slots: Semaphore::new(LISTINGS_AT_ONCE),
        }
    }

    fn models(&self, key: &ModelKey) -> Api<CachedModel> {
        Api::namespaced(self.client.clone(), key.namespace.as_str())
    }

    /// With no audience, the token must be one for the API server.
    async fn user(&self, token: &str, audience: Option<&str>) -> Result<Option<UserInfo>, Status> {
        let spec = TokenReviewSpec {
            token: Some(token.into()),
            audiences: audience.map(|it| vec![it.into()]),
        };
        let reviews = Api::all(self.client.clone());
        let review = TokenReview {
            spec,
            ..TokenReview::default()
        };
        let review = api::call(
            "review a token",
            reviews.create(&PostParams::default(), &review),
        )
        .await
        .map_err(from_error)?;
        let is_for_us = |audiences: &Option<Vec<String>>| {
            audience.is_none_or(|ours| audiences.iter().flatten().any(|it| it == ours))
        };
        Ok(review
            .status
            .filter(|it| it.authenticated == Some(true) && is_for_us(&it.audiences))
            .and_then(|it| it.user))
    }

    async fn may(&self, user: &UserInfo, attributes: ResourceAttributes) -> Result<bool, Status> {
        let UserInfo {
            username,
            uid,
            groups,
            extra,
        } = user.clone();
        let resource_attributes = Some(attributes);
        let spec = SubjectAccessReviewSpec {
            user: username,
            uid,
            groups,
            extra,
            resource_attributes,
            ..Default::default()
        };
        let reviews = Api::all(self.client.clone());
        let review = SubjectAccessReview {
            spec,
            ..Default::default()
        };
        let review = api::call(
            "review a right",
            reviews.create(&PostParams::default(), &review),
        )
        .await
        .map_err(from_error)?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

#[async_trait::async_trait]
impl Authority for ClusterAuthority {
    /// Each call needs the right that the same thing needs through kubectl.
    async fn authorize(
        &self,
        caller: &MetadataMap,
        operation: Operation<'_>,
    ) -> Result<(), Status> {
        // Never one for our own audience: pods hand those to their node's daemon.
        let user = self.user(token(caller)?, None).await?;
        let user = user.ok_or_else(|| {
            Status::unauthenticated("Kubernetes does not accept the token; get a new one")
        })?;
        let (verbs, namespace, name): (&[&str], _, _) = match operation {
            Operation::Assign(key) => {
                let found = api::call(
                    "read the model",
                    self.models(key).get_opt(key.name.as_str()),
                )
                .await;
                match found.map_err(from_error)? {
                    Some(_) => (&["update", "patch"], Some(&key.namespace), Some(&key.name)),
                    None => (&["create"], Some(&key.namespace), None),
                }
            }
            Operation::Unassign(key) => (&["delete"], Some(&key.namespace), Some(&key.name)),
            Operation::Get(key) => (&["get"], Some(&key.namespace), Some(&key.name)),
            Operation::List(namespace) => (&["list"], namespace, None),
            Operation::Watch(namespace) => (&["watch"], namespace, None),
            Operation::ListNodes => (&["list"], None, None),
            Operation::Maintain => (&["maintain"], None, None),
        };
        let (resource, namespace) = match operation {
            Operation::ListNodes | Operation::Maintain => ("cachenodes", None),
            Operation::Get(key) if key.is_cluster_wide() => ("clustercachedmodels", None),
            _ => ("cachedmodels", namespace),
        };
        for verb in verbs {
            let attributes = ResourceAttributes {
                group: Some("modelcache.dev".into()),
                resource: Some(resource.into()),
                verb: Some((*verb).into()),
                namespace: namespace.map(Name::to_string),
                name: name.map(Name::to_string),
                ..ResourceAttributes::default()
            };
            if self.may(&user, attributes).await? {
                return Ok(());
            }
        }
        // The same words whether or not the model exists, which is not this caller's to know.
        let verb = if matches!(operation, Operation::Assign(_)) {
            "create or update"
        } else {
            verbs[0]
        };
        let place = namespace.map_or("across the cluster".into(), |namespace| {
            format!("in namespace {namespace}")
        });
        let user = user.username.unwrap_or_default();
        let remedy =
            "bind it to modelcache-view, modelcache-edit, modelcache-admin or modelcache-operator";
        Err(Status::permission_denied(format!(
            "{user} may not {verb} {resource} {place}; {remedy}"
        )))
    }

    async fn identify(&self, caller: &MetadataMap) -> Result<Option<NodeName>, Status> {
        let token = token(caller)?;
        let fingerprint = Digest::of(token);
        if let Some((node, _)) = self
            .daemons
            .lock()
            .unwrap()
            .get(&fingerprint)
            .filter(|(_, at)| at.elapsed() < DAEMON_REMEMBERED)
        {
            return Ok(Some(node.clone()));
        }
        let user = self.user(token, Some(PRODUCT)).await?;
        let user = user.ok_or_else(|| {
            Status::unauthenticated("the token is not a valid one for the audience modelcache")
        })?;
        let is_daemon = user.username
            == Some(format!(
                "system:serviceaccount:{}:{DAEMON_ACCOUNT}",
                self.namespace
            ));
        let node = user
            .extra
            .as_ref()
            .and_then(|extra| extra.get(NODE_NAME)?.first()?.parse::<NodeName>().ok());
        let node = node.filter(|_| is_daemon).ok_or_else(|| {
            Status::permission_denied(
                "only a daemon's pod, with a token that names its node, may call this",
            )
        })?;
        let mut daemons = self.daemons.lock().unwrap();
        daemons.retain(|_, (_, at)| at.elapsed() < DAEMON_REMEMBERED);
        daemons.insert(fingerprint, (node.clone(), Instant::now()));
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
        Some(
            pods::on_node(&self.client, node)
                .await
                .map(|pods| usage::possible_mounts(&pods)),
        )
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
            let found = api::call("read the model", models.get_opt(name)).await?;
            let mut object = found
                .clone()
                .unwrap_or_else(|| CachedModel::new(name, Default::default()));
            // A spec that means the same keeps the spelling that its owner chose.
            if !found.as_ref().is_some_and(|it| {
                it.any()
                    .model()
                    .and_then(|it| it.spec.canonical())
                    .is_ok_and(|it| it == spec)
            }) {
                object.spec = spec.clone().into();
            }
            if refresh {
                object
                    .annotations_mut()
                    .insert(REFRESH.into(), format!("{:016x}", fastrand::u64(..)));
            }
            let written = match found {
                Some(_) => api::bounded(models.replace(name, &params, &object)).await,
                None => api::bounded(models.create(&params, &object)).await,
            };
            match written {
                Ok(object) => return object.any().model(),
                Err(error) if api::code(&error) == Some(409) && conflicts < 5 => conflicts += 1,
                Err(error) if api::code(&error) == Some(404) => {
                    return Err(Error::invalid(format!(
                        "there is no namespace {}; create it first",
                        key.namespace
                    )));
                }
                Err(error) => {
                    return Err(api::describe(
                        format!("write the CachedModel {key}"),
                        &error,
                    ));
                }
            }
        }
    }

    async fn unassign(&self, _: &Engine, key: &ModelKey) -> Result<bool> {
        match api::bounded(
            self.models(key)
                .delete(key.name.as_str(), &DeleteParams::default()),
        )
        .await
        {
            Ok(_) => Ok(true),
            Err(error) if api::code(&error) == Some(404) => Ok(false),
            Err(error) => Err(api::describe(
                format!("delete the CachedModel {key}"),
                &error,
            )),
        }
    }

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
