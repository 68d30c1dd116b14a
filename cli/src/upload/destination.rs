//! The control plane or the cluster that an upload goes to.

use modelcache_controlplane::kubernetes::plugin::Cluster;
use modelcache_manifest::{Error, ModelKey, Name, Reason, Result};
use modelcache_proto::{
    fleet::{GrantRequest, GrantResponse, upload_grants_client::UploadGrantsClient},
    v1::{AssignModelRequest, GetModelRequest, ListModelsRequest, Model, ModelSpec},
};
use modelcache_transport::{Remote, Trust};

use crate::{
    args::{CONTROL_PLANE_ADDRESS, DestinationArgs},
    commands::{rpc, target::local_control_plane},
};

const DEFAULT_GROUP: &str = "default";

pub struct Destination<'a> {
    args: &'a DestinationArgs,
    namespace: Name,
    control_plane: Remote,
    /// With a cluster, models are read and written through its API, as the kubeconfig's user.
    cluster: Option<Cluster>,
}

impl DestinationArgs {
    /// Whether a flag says that a fleet or a cluster is meant.
    pub fn is_explicit(&self) -> bool {
        self.control_plane.is_some()
            || self.kube.is_requested()
            || self.namespace.is_some()
            || !self.group.is_empty()
            || self.node.is_some()
            || self.collection.is_some()
            || self.hub_name.is_some()
    }

    pub async fn connect(&self) -> Result<Destination<'_>> {
        let mut namespace = self.namespace.clone();
        let mut cluster = None;
        let control_plane = if let Some(address) = &self.control_plane {
            self.client.control_plane(address)?
        } else if self.kube.is_requested() {
            let cluster = cluster.insert(self.kube.connect().await?);
            namespace.get_or_insert_with(|| cluster.namespace().into());
            self.check_may_tunnel(cluster).await?;
            cluster.control_plane_without_token().await?
        } else {
            local_control_plane(&self.client).await?.ok_or_else(|| {
                let message = format!(
                    "no control plane runs at {CONTROL_PLANE_ADDRESS}; start `modelcache serve`, \
                     or give --control-plane or --kube"
                );
                Error::new(Reason::ControlPlaneUnavailable, message)
            })?
        };

        let namespace = Name::namespace(&namespace.unwrap_or_default())?;
        Ok(Destination {
            args: self,
            namespace,
            control_plane,
            cluster,
        })
    }

    async fn check_may_tunnel(&self, cluster: &Cluster) -> Result<()> {
        if cluster.may_tunnel().await? {
            return Ok(());
        }

        let message = format!(
            "you may not connect to modelcache's pods; an admin can allow it with `kubectl -n {} \
             create rolebinding NAME --role=modelcache-upload --user=USER`",
            self.kube.install_namespace
        );
        Err(Error::new(Reason::AccessDenied, message))
    }

    /// Adds the flags' groups to a spec, and gives it their other settings.
    fn applied_to(&self, mut spec: ModelSpec) -> ModelSpec {
        for group in self.group.iter().map(Name::to_string) {
            if !spec.node_groups.contains(&group) {
                spec.node_groups.push(group);
            }
        }
        if spec.node_groups.is_empty() {
            spec.node_groups.push(DEFAULT_GROUP.into());
        }
        if let Some(collection) = &self.collection {
            spec.collection = collection.to_string();
        }
        if let Some(name) = &self.hub_name {
            spec.hub_name = name.to_string();
        }

        spec
    }
}

impl Destination<'_> {
    pub fn key(&self, name: &Name) -> ModelKey {
        ModelKey {
            namespace: self.namespace.clone(),
            name: name.clone(),
        }
    }

    pub async fn spec_of(&self, key: &ModelKey) -> Result<Option<ModelSpec>> {
        if let Some(cluster) = &self.cluster {
            return Ok(cluster.model(key).await?.and_then(|model| model.spec));
        }

        let request = GetModelRequest {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
        };
        let mut client = rpc::control_plane_client(&self.control_plane);
        match rpc::call(&self.control_plane, client.get_model(request)).await {
            Ok(response) => Ok(response.model.and_then(|model| model.spec)),
            Err(error) if error.reason == Reason::ModelNotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The models of the key's namespace.
    pub async fn models_beside(&self, key: &ModelKey) -> Result<Vec<Model>> {
        if let Some(cluster) = &self.cluster {
            return cluster.own_models(key).await;
        }

        // Only a list of all namespaces has the cluster-wide models.
        let namespace = if key.is_cluster_wide() {
            String::new()
        } else {
            key.namespace.to_string()
        };
        let mut client = rpc::control_plane_client(&self.control_plane);
        let mut models = rpc::call(
            &self.control_plane,
            client.list_models(ListModelsRequest { namespace }),
        )
        .await?
        .models;
        models.retain(|model| model.namespace == key.namespace.as_str());
        Ok(models)
    }

    pub async fn create(&self, key: &ModelKey, spec: ModelSpec) -> Result<()> {
        let spec = self.args.applied_to(spec);
        match &self.cluster {
            Some(cluster) => cluster.create_model(key, spec).await,
            None => self.assign(key, spec).await,
        }
    }

    /// Writes the model only if a flag changes it.
    pub async fn update(&self, key: &ModelKey, existing: ModelSpec) -> Result<()> {
        let spec = self.args.applied_to(existing.clone());
        match &self.cluster {
            _ if spec == existing => Ok(()),
            Some(cluster) => cluster.update_model(key, spec).await,
            None => self.assign(key, spec).await,
        }
    }

    async fn assign(&self, key: &ModelKey, spec: ModelSpec) -> Result<()> {
        let request = AssignModelRequest {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            spec: Some(spec),
            refresh: false,
        };
        let mut client = rpc::control_plane_client(&self.control_plane);
        rpc::call(&self.control_plane, client.assign_model(request)).await?;
        Ok(())
    }

    pub(super) async fn grant(&self, key: &ModelKey, bytes: u64) -> Result<GrantResponse> {
        let ask = async |write_proof| {
            let request = GrantRequest {
                namespace: key.namespace.to_string(),
                name: key.name.to_string(),
                bytes,
                node: self.args.node.clone().map(String::from).unwrap_or_default(),
                write_proof,
            };
            let mut client = UploadGrantsClient::new(self.control_plane.channel());
            rpc::call(&self.control_plane, client.grant(request)).await
        };

        match &self.cluster {
            Some(cluster) => cluster.with_write_proof(key, ask).await,
            None => ask(String::new()).await,
        }
    }

    /// A daemon in a cluster gets no token, since the caller's is good for far more than this.
    pub(super) async fn daemon(&self, granted: &GrantResponse) -> Result<Remote> {
        if let Some(cluster) = &self.cluster {
            return cluster.daemon(&granted.node.parse()?).await;
        }

        let mut trust = self.args.client.trust()?;
        if !granted.server_name.is_empty() {
            trust = Trust {
                server_name: Some(granted.server_name.clone()),
                token: None,
                ..trust
            };
        }
        Remote::new(
            &format!("the daemon of {}", granted.node),
            &granted.address,
            trust,
        )
    }
}
