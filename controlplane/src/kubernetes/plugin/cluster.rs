//! Connects to a cluster, and through its API server to modelcache's control plane.

use std::{io, path::Path};

use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{ConfigMap, Pod, ServiceAccount},
};
use kube::{
    Api, Client, Config, ResourceExt,
    api::{ListParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use modelcache_manifest::{Error, NodeName, Policy, Reason, Result, causes};
use modelcache_proto::v1::{Check, Model};
use modelcache_transport::{Authorities, Remote, Token, Trust};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    compile_caches::{self, ListedCompileCache},
    doctor,
    inventory::{self, Inventory},
    namespace,
    why::{self, PodExplanation},
    workloads,
};
use crate::kubernetes::{
    api,
    cluster::object::is_deleted,
    crds::{
        catalog::CatalogGroup,
        former::{FormerCache, FormerCacheSpec},
    },
    names::{self, CA, CA_KEY, COMPONENT, OPERATOR_ACCOUNT, component},
};

/// The token must last longer than anyone waits for a model. It is never stored.
const TOKEN_SECONDS: i64 = 12 * 3600;
const CONTROL_PLANE_PORT: u16 = 7071;
const DAEMON_PORT: u16 = 7070;

/// A cluster in which modelcache is installed.
#[derive(Clone)]
pub struct Cluster {
    pub(super) client: Client,
    install_namespace: String,
}

impl Cluster {
    pub async fn connect(
        kubeconfig: Option<&Path>,
        context: Option<String>,
        install_namespace: String,
    ) -> Result<Self> {
        let mut config = load_config(kubeconfig, context).await?;
        config.proxy_url = None;

        let client = Client::try_from(config).map_err(|error| no_cluster(&error))?;
        Ok(Self {
            client,
            install_namespace,
        })
    }

    /// The namespace of the kubeconfig's context.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Whether the user may call the control plane. A tenant may not, and reads its own namespace.
    pub async fn is_operator(&self) -> Result<bool> {
        let tokens = "serviceaccounts/token";
        doctor::may_create(
            &self.client,
            &self.install_namespace,
            tokens,
            Some(OPERATOR_ACCOUNT),
        )
        .await
    }

    /// Runs those checks of `doctor` that ask Kubernetes. With a namespace, only its models and
    /// pods are checked.
    pub async fn diagnose(&self, namespace: Option<&str>) -> Vec<Check> {
        let mut checks = doctor::diagnose(&self.client, &self.install_namespace).await;
        checks.extend(workloads::diagnose(&self.client, namespace).await);
        checks.extend(doctor::check_former_caches(
            &self.former_caches().await.unwrap_or_default(),
        ));
        checks
    }

    /// Runs the checks that need only a tenant's rights.
    pub async fn diagnose_namespace(&self, namespace: &str) -> Vec<Check> {
        let mut checks = vec![doctor::check_webhook(&self.client, namespace).await];
        checks.extend(workloads::diagnose(&self.client, Some(namespace)).await);
        checks
    }

    /// The cache folders that nodes have left. There are none for a user who may not list them.
    pub async fn former_caches(&self) -> Result<Vec<FormerCacheSpec>> {
        let caches = Api::<FormerCache>::all(self.client.clone());
        match api::with_timeout(caches.list(&ListParams::default())).await {
            Ok(listed) => Ok(listed.into_iter().map(|cache| cache.spec).collect()),
            // The cluster may also have a release without this kind.
            Err(error) if matches!(api::status_code(&error), Some(403 | 404)) => Ok(Vec::new()),
            Err(error) => Err(api::describe("list the former caches", &error)),
        }
    }

    /// The namespace's own models, and the shared ones that it may use.
    pub async fn models_of(&self, namespace: &str) -> Result<Vec<Model>> {
        namespace::models(&self.client, namespace).await
    }

    /// The compile caches of one namespace, or of all.
    pub async fn compile_caches(&self, namespace: Option<&str>) -> Result<Vec<ListedCompileCache>> {
        compile_caches::list(&self.client, namespace).await
    }

    /// The groups that the namespace may use.
    pub async fn groups_of(&self, namespace: &str) -> Result<Vec<CatalogGroup>> {
        Ok(namespace::catalog(&self.client, namespace).await?.groups)
    }

    /// They come from the namespace's catalog, which its tenants may read.
    pub async fn policies_of(&self, namespace: &str) -> Result<Vec<Policy>> {
        let catalog = namespace::catalog(&self.client, namespace).await?;
        if catalog.groups.is_empty() {
            return Err(Error::new(
                Reason::NamespaceNotAllowed,
                format!("no group is open to namespace {namespace}; check its name"),
            ));
        }
        let policies = catalog.policies.into_iter();
        Ok(policies.map(|(name, rules)| rules.policy(name)).collect())
    }

    /// `None` stands for every namespace.
    pub async fn inventory(&self, namespace: Option<&str>) -> Result<Inventory> {
        inventory::list(&self.client, &self.install_namespace, namespace).await
    }

    /// Explains whether the pod found each of its models on its node, and its compile cache.
    pub async fn explain(&self, namespace: &str, name: &str) -> Result<PodExplanation> {
        why::explain(&self.client, namespace, name).await
    }

    /// Returns a route to the control plane that is tunnelled through the API server.
    pub async fn control_plane(&self) -> Result<Remote> {
        let ca_bundle = self.read_ca_bundle().await?;
        self.tunnel_to_control_plane(ca_bundle, self.request_token().await?)
    }

    /// Like [`Self::control_plane`], for a caller that brings its own proof.
    pub async fn control_plane_without_token(&self) -> Result<Remote> {
        self.tunnel_to_control_plane(self.read_ca_bundle().await?, None)
    }

    fn tunnel_to_control_plane(&self, ca_bundle: String, token: Option<Token>) -> Result<Remote> {
        let trust = Trust {
            authorities: Some(Authorities::Pem(ca_bundle)),
            server_name: Some(names::control_plane_host(&self.install_namespace)),
            token,
            insecure: false,
        };
        let instances =
            ListParams::default().labels(&format!("{COMPONENT}={}", component::CONTROL_PLANE));
        self.tunnel(
            "the cluster's control plane",
            trust,
            instances,
            CONTROL_PLANE_PORT,
        )
    }

    /// Returns a tunnelled route to a node's daemon. It carries no token.
    pub async fn daemon(&self, node: &NodeName) -> Result<Remote> {
        let trust = Trust {
            authorities: Some(Authorities::Pem(self.read_ca_bundle().await?)),
            server_name: Some(node.certificate_name()),
            ..Trust::default()
        };
        let on_node = ListParams::default()
            .labels(&format!("{COMPONENT}={}", component::DAEMON))
            .fields(&format!("spec.nodeName={node}"));
        self.tunnel(
            &format!("the daemon of {node}"),
            trust,
            on_node,
            DAEMON_PORT,
        )
    }

    fn tunnel(&self, role: &str, trust: Trust, pods: ListParams, port: u16) -> Result<Remote> {
        let cluster = self.clone();
        Remote::tunnelled(role, trust, move || {
            cluster.clone().dial(pods.clone(), port)
        })
    }

    /// Whether the user may open tunnels to modelcache's pods.
    pub async fn may_tunnel(&self) -> Result<bool> {
        doctor::may_create(
            &self.client,
            &self.install_namespace,
            "pods/portforward",
            None,
        )
        .await
    }

    async fn read_ca_bundle(&self) -> Result<String> {
        let config_maps =
            Api::<ConfigMap>::namespaced(self.client.clone(), &self.install_namespace);
        let config_map = api::call("read modelcache's CA", config_maps.get_opt(CA)).await?;
        let bundle = config_map.and_then(|config_map| config_map.data?.remove(CA_KEY));

        bundle.ok_or_else(|| {
            let message = format!(
                "modelcache does not run in namespace {}; give its own as --install-namespace",
                self.install_namespace
            );
            Error::new(Reason::ControlPlaneUnavailable, message)
        })
    }

    /// Requests a token of the chart's ServiceAccount. The admin's own credentials cannot be passed
    /// on to the control plane, since a kubeconfig may have only a client certificate.
    async fn request_token(&self) -> Result<Option<Token>> {
        let accounts =
            Api::<ServiceAccount>::namespaced(self.client.clone(), &self.install_namespace);
        let params = PostParams::default();
        let request = TokenRequest {
            spec: TokenRequestSpec {
                expiration_seconds: Some(TOKEN_SECONDS),
                ..TokenRequestSpec::default()
            },
            ..TokenRequest::default()
        };

        let action = format!(
            "give a token of {OPERATOR_ACCOUNT}, for which you need the Role modelcache-plugin"
        );
        let creating = accounts.create_token_request(OPERATOR_ACCOUNT, &params, &request);
        let response = api::call(action, creating).await?;
        Ok(response.status.map(|status| Token::Fixed(status.token)))
    }

    /// Opens a forwarded connection to any of these pods that is ready.
    async fn dial(
        self,
        params: ListParams,
        port: u16,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + Send + use<>> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.install_namespace);

        let instances = pods.list(&params).await.map_err(io::Error::other)?;
        let Some(instance) = instances.into_iter().find(is_ready) else {
            return Err(io::Error::other("no replica is ready"));
        };

        let mut forwarder = pods
            .portforward(&instance.name_any(), &[port])
            .await
            .map_err(io::Error::other)?;
        forwarder
            .take_stream(port)
            .ok_or_else(|| io::Error::other("the port was not forwarded"))
    }
}

async fn load_config(kubeconfig: Option<&Path>, context: Option<String>) -> Result<Config> {
    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };

    if let Some(path) = kubeconfig {
        let file = Kubeconfig::read_from(path).map_err(|error| no_cluster(&error))?;
        let config = Config::from_custom_kubeconfig(file, &options).await;
        config.map_err(|error| no_cluster(&error))
    } else if options.context.is_some() {
        let config = Config::from_kubeconfig(&options).await;
        config.map_err(|error| no_cluster(&error))
    } else {
        Config::infer().await.map_err(|error| no_cluster(&error))
    }
}

/// Only the first line of the cause is shown. A parser's error goes on to quote the kubeconfig,
/// which contains private keys.
fn no_cluster(error: &(dyn std::error::Error + 'static)) -> Error {
    let full_cause = causes(error);
    let cause = full_cause.lines().next().unwrap_or_default();
    Error::invalid(format!(
        "no cluster was found ({cause}); check --kubeconfig and --context"
    ))
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    !is_deleted(pod)
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
