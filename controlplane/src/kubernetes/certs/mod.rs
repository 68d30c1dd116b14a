//! Keeps this replica's certificate, and what daemons need for theirs, in step with the Secret of authorities.

mod pki;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use modelcache_manifest::{Digest, Error, NodeName, Reason, Result};
use modelcache_proto::fleet::GetPassportResponse;
use modelcache_transport::tls;
use tokio::sync::watch;

use self::pki::CertificateAuthority;
use super::{
    api,
    names::{CA, MANAGED_BY, NODE_SERVICE, PRODUCT},
};

const AUTHORITIES: &str = "authorities.json";
const REFRESH_EVERY: Duration = Duration::from_secs(20);

pub struct Certificates {
    /// The certificates of all authorities, as PEM.
    pub bundle: String,
    pub server: Arc<rustls::ServerConfig>,
    /// Changes when daemons need a new passport.
    pub credentials_version: String,
    signer: CertificateAuthority,
    /// The API server's keys for service-account tokens, as a JWK set.
    token_keys: String,
    namespace: String,
}

fn service_names(service: &str, namespace: &str) -> Vec<String> {
    let suffixes =
        ["", ".svc", ".svc.cluster.local"].map(|suffix| format!("{service}.{namespace}{suffix}"));
    [PRODUCT.into(), service.into()]
        .into_iter()
        .chain(suffixes)
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

impl Certificates {
    pub fn node_credentials(&self, node: &NodeName) -> Result<GetPassportResponse> {
        let names = [
            service_names(NODE_SERVICE, &self.namespace),
            vec![node.certificate_name()],
        ]
        .concat();
        let pki::Leaf { certificate, key } = self.signer.issue(&names)?;
        Ok(GetPassportResponse {
            version: self.credentials_version.clone(),
            authorities: self.bundle.clone(),
            certificate,
            key,
            token_keys: self.token_keys.clone(),
        })
    }
}

/// Secrets are never watched, so it polls. After a failure, the last keyring stands.
pub async fn keep_fresh(
    client: Client,
    namespace: String,
    certs: watch::Sender<Option<Arc<Certificates>>>,
) {
    loop {
        let current = certs.borrow().clone();
        let pause = match load(&client, &namespace, current.as_deref()).await {
            Ok(fresh) => {
                fresh.map(|fresh| certs.send_replace(Some(Arc::new(fresh))));
                REFRESH_EVERY
            }
            Err(error) => {
                tracing::warn!("{error}");
                Duration::from_secs(1)
            }
        };
        tokio::time::sleep(pause).await;
    }
}

/// `None` if nothing has changed.
async fn load(
    client: &Client,
    namespace: &str,
    current: Option<&Certificates>,
) -> Result<Option<Certificates>> {
    let authorities = authorities(&Api::namespaced(client.clone(), namespace)).await?;
    let request = http::Request::get("/openid/v1/jwks")
        .body(Vec::new())
        .expect("a fixed request");
    let token_keys = api::call(
        "read the keys that sign tokens",
        client.request_text(request),
    )
    .await?;
    let signer = pki::signer(&authorities, SystemTime::now()).clone();
    let bundle: String = authorities
        .iter()
        .map(|authority| authority.certificate.as_str())
        .collect();
    let credentials_version =
        Digest::of_fields([&signer.certificate, &bundle, &token_keys]).prefix(16);
    if current.is_some_and(|it| it.credentials_version == credentials_version) {
        return Ok(None);
    }
    let leaf = signer.issue(&service_names(PRODUCT, namespace))?;
    let server = tls::server_config(leaf.certificate.as_bytes(), leaf.key.as_bytes())?;
    Ok(Some(Certificates {
        bundle,
        server,
        credentials_version,
        signer,
        token_keys,
        namespace: namespace.into(),
    }))
}

/// Any replica may rotate. The API server lets one win, and the other reads the result.
async fn authorities(secrets: &Api<Secret>) -> Result<Vec<CertificateAuthority>> {
    loop {
        let found = api::call("read the Secret modelcache-ca", secrets.get_opt(CA)).await?;
        let content = found
            .as_ref()
            .and_then(|secret| secret.data.as_ref()?.get(AUTHORITIES));
        let stored: Vec<_> = content
            .map(|it| serde_json::from_slice(&it.0))
            .transpose()
            .map_err(|_| {
                Error::new(
                    Reason::Internal,
                    "the Secret modelcache-ca is damaged; delete it to start with a new authority",
                )
            })?
            .unwrap_or_default();
        let rotated = pki::rotate(stored.clone(), SystemTime::now())?;
        if rotated == stored {
            return Ok(stored);
        }
        let labels = Some([(MANAGED_BY.into(), PRODUCT.into())].into());
        let new = Secret {
            metadata: ObjectMeta {
                name: Some(CA.into()),
                labels,
                ..ObjectMeta::default()
            },
            ..Secret::default()
        };
        let data = Some(
            [(
                AUTHORITIES.into(),
                ByteString(serde_json::to_vec(&rotated).expect("plain data")),
            )]
            .into(),
        );
        let params = PostParams::default();
        let written = match found {
            Some(secret) => {
                api::bounded(secrets.replace(CA, &params, &Secret { data, ..secret })).await
            }
            None => api::bounded(secrets.create(&params, &Secret { data, ..new })).await,
        };
        match written {
            Ok(_) => return Ok(rotated),
            Err(error) if api::code(&error) == Some(409) => {}
            Err(error) => return Err(api::describe("write the Secret modelcache-ca", &error)),
        }
    }
}
