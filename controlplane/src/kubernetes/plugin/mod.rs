//! A cluster as an admin's command line sees it, with that admin's own kubeconfig.

mod doctor;
mod why;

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
use modelcache_manifest::{Error, Reason, Result, causes};
use modelcache_transport::{Authorities, Remote, Token, Trust};

pub use self::why::Explanation;
use super::{
    api,
    cluster::object::is_deleted,
    names::{self, CA, CA_KEY, COMPONENT, OPERATOR_ACCOUNT},
};

/// Longer than anyone waits for a model. It stays in this process.
const TOKEN_SECONDS: i64 = 12 * 3600;
const PORT: u16 = 7071;

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    /// Where modelcache is installed.
    home: String,
}

impl Cluster {
    pub async fn connect(
        kubeconfig: Option<&Path>,
        context: Option<String>,
        home: String,
    ) -> Result<Self> {
        let unusable = |error: &(dyn std::error::Error + 'static)| {
            // A parser goes on to quote the file, which has keys in it.
            let cause = causes(error).lines().next().unwrap_or_default().to_owned();
            Error::invalid(format!(
                "no cluster was found ({cause}); check --kubeconfig and --context"
            ))
        };
        let options = KubeConfigOptions {
            context,
            ..KubeConfigOptions::default()
        };
        let mut config = match kubeconfig
            .map(Kubeconfig::read_from)
            .transpose()
            .map_err(|it| unusable(&it))?
        {
            Some(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|it| unusable(&it))?,
            None if options.context.is_some() => Config::from_kubeconfig(&options)
                .await
                .map_err(|it| unusable(&it))?,
            None => Config::infer().await.map_err(|it| unusable(&it))?,
        };
        config.proxy_url = None;
        Ok(Self {
            client: Client::try_from(config).map_err(|it| unusable(&it))?,
            home,
        })
    }

    /// The namespace of the context.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Through the API server. A kubeconfig may have only a certificate, so we ask for a token of the chart's account.
    pub async fn control_plane(&self) -> Result<Remote> {
        let maps = self.at_home::<ConfigMap>();
        let accounts = self.at_home::<ServiceAccount>();
        let bundle = api::call("read modelcache's CA", maps.get_opt(CA))
            .await?
            .and_then(|it| it.data?.remove(CA_KEY));
        let message = format!(
            "modelcache does not run in namespace {}; give its own as --install-namespace",
            self.home
        );
        let bundle = bundle.ok_or_else(|| Error::new(Reason::ControlPlaneUnavailable, message))?;
        let spec = TokenRequestSpec {
            expiration_seconds: Some(TOKEN_SECONDS),
            ..TokenRequestSpec::default()
        };
        let request = TokenRequest {
            spec,
            ..TokenRequest::default()
        };
        let params = PostParams::default();
        let action = format!(
            "give a token of {OPERATOR_ACCOUNT}, for which you need the Role modelcache-plugin"
        );
        let token = api::call(
            action,
            accounts.create_token_request(OPERATOR_ACCOUNT, &params, &request),
        )
        .await?;
        let trust = Trust {
            authorities: Some(Authorities::Pem(bundle)),
            server_name: Some(names::control_plane_host(&self.home)),
            token: token.status.map(|status| Token::Fixed(status.token)),
            insecure: false,
        };
        let cluster = self.clone();
        Remote::tunnelled("the cluster's control plane", trust, move || {
            cluster.clone().dial()
        })
    }

    async fn dial(
        self,
    ) -> io::Result<impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + use<>> {
        let pods = self.at_home::<Pod>();
        let replicas = ListParams::default().labels(&format!("{COMPONENT}=control-plane"));
        let is_ready = |pod: &Pod| {
            let mut conditions = pod
                .status
                .iter()
                .flat_map(|status| status.conditions.iter().flatten());
            !is_deleted(pod) && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
        };
        let replica = pods
            .list(&replicas)
            .await
            .map_err(io::Error::other)?
            .into_iter()
            .find(is_ready);
        let replica = replica.ok_or_else(|| io::Error::other("no replica is ready"))?;
        let mut forwarder = pods
            .portforward(&replica.name_any(), &[PORT])
            .await
            .map_err(io::Error::other)?;
        forwarder
            .take_stream(PORT)
            .ok_or_else(|| io::Error::other("the port was not forwarded"))
    }

    fn at_home<K: kube::Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.home)
    }
}
