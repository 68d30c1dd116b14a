//! A model's credentials: from its Secret, its ServiceAccount, or where an admin allows it the node itself.

mod identity;

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{ConfigMap, Secret, ServiceAccount},
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use modelcache_manifest::{Error, Reason, Result, Source};
use modelcache_origin::{Credentials, Service, names};

use super::{api, settings::Settings};
use crate::model::Model;

const CA_ANNOTATION: &str = "serving.kserve.io/s3-cabundle-configmap";
/// The least that Kubernetes gives. A daemon trades it for a cloud's key at once, and asks again when that runs out.
const TOKEN_SECONDS: i64 = 600;
/// A thousand daemons ask at the same moment.
const TOKEN_REUSED_FOR: Duration = Duration::from_secs(60);

pub struct CredentialResolver {
    client: Client,
    settings: Settings,
    /// By the account's uid and the audience.
    tokens: Mutex<HashMap<(String, String), (String, Instant)>>,
}

fn unusable(why: String) -> Error {
    Error::new(Reason::SecretUnusable, why)
}

impl CredentialResolver {
    pub fn new(client: Client, settings: Settings) -> Self {
        Self {
            client,
            settings,
            tokens: Mutex::default(),
        }
    }

    pub async fn credentials(&self, model: &Model) -> Result<Credentials> {
        if model.spec.writer.is_some() {
            return Ok(Credentials::default());
        }
        let source = model.spec.request()?.source;
        let namespace = self.settings.credentials_namespace(&model.key);
        let mut own = Credentials::default();
        if let Some(name) = &model.spec.secret {
            let missing = || {
                unusable(format!(
                    "there is no Secret {namespace}/{name}; create it, or fix secretRef"
                ))
            };
            own = self
                .secret(namespace, name)
                .await?
                .ok_or_else(missing)?
                .for_service(&source);
            if own.expose().is_empty() {
                let some = Service::from(&source)
                    .names()
                    .iter()
                    .take(3)
                    .copied()
                    .collect::<Vec<_>>()
                    .join(", ");
                return Err(unusable(format!(
                    "the Secret {namespace}/{name} has no key that this source reads; add some of {some}"
                )));
            }
        }
        if let Some(name) = &model.spec.service_account {
            own = self.with_account(own, namespace, name, &source).await?;
        }
        let usual = Credentials::default().with(
            names::HF_ENDPOINT,
            self.settings.hub_endpoint.as_deref().unwrap_or_default(),
        );
        let may = identity::may_use_instance(model, &self.settings.instance_identity_for);
        Ok(usual
            .with(names::INSTANCE_IDENTITY, if may { "true" } else { "" })
            .and(own)
            .for_service(&source))
    }

    pub fn hint(&self, model: &Model) -> String {
        match (
            self.settings.credentials_namespace(&model.key),
            &model.spec.secret,
            &model.spec.service_account,
        ) {
            (namespace, Some(name), _) => {
                format!("the credentials are from the Secret {namespace}/{name}")
            }
            (namespace, _, Some(name)) => {
                format!("the credentials are from the ServiceAccount {namespace}/{name}")
            }
            _ => "put credentials in a Secret, and name that in secretRef".into(),
        }
    }

    async fn secret(&self, namespace: &str, name: &str) -> Result<Option<Credentials>> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let Some(secret) = api::call("read the Secret", secrets.get_opt(name)).await? else {
            return Ok(None);
        };
        let data = secret
            .data
            .clone()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.0))
            .collect();
        let credentials = Credentials::of_tenant(data, secret.annotations())
            .map_err(|error| unusable(format!("the Secret {namespace}/{name}: {error}")))?;
        let Some(bundle) = secret
            .annotations()
            .get(CA_ANNOTATION)
            .map(|name| name.trim())
        else {
            return Ok(Some(credentials));
        };
        let missing = || {
            unusable(format!(
                "the Secret {namespace}/{name} names a CA bundle, but there is no such ConfigMap with the key cabundle.crt"
            ))
        };
        // It goes into a URL.
        let bundle = bundle
            .parse::<modelcache_manifest::NodeName>()
            .map_err(|_| missing())?;
        let found = api::call(
            "read the CA bundle",
            Api::<ConfigMap>::namespaced(self.client.clone(), namespace).get_opt(bundle.as_str()),
        )
        .await?;
        let pem = found
            .and_then(|it| it.data?.remove("cabundle.crt"))
            .ok_or_else(missing)?;
        Ok(Some(credentials.with(names::CA, &pem)))
    }

    async fn with_account(
        &self,
        mut own: Credentials,
        namespace: &str,
        name: &str,
        source: &Source,
    ) -> Result<Credentials> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), namespace);
        let refused = |error: kube::Error| match api::code(&error) {
            Some(403 | 404) => Error::new(
                Reason::IdentityUnusable,
                format!(
                    "the ServiceAccount {namespace}/{name} is missing, or not lent to us; give {}/modelcache a Role there that may get it and create its token",
                    self.settings.namespace
                ),
            ),
            _ => api::describe("use the ServiceAccount", &error),
        };
        let account = api::bounded(accounts.get(name)).await.map_err(refused)?;
        // KServe's users list their Secrets on the account.
        for listed in account.secrets.iter().flatten().filter_map(|it| {
            it.name
                .as_deref()?
                .parse::<modelcache_manifest::NodeName>()
                .ok()
        }) {
            // Only one, so that no Secret's keys go to another's endpoint.
            if own.expose().is_empty() {
                own = self
                    .secret(namespace, listed.as_str())
                    .await?
                    .unwrap_or_default()
                    .for_service(source);
            }
        }
        let (credentials, token) = identity::of_account(account.annotations(), own, source)
            .map_err(|error| error.about(format!("the ServiceAccount {namespace}/{name}")))?;
        let Some(identity::Token { key, audience }) = token else {
            return Ok(credentials);
        };

        let id = (account.uid().unwrap_or_default(), audience.clone());
        let recent = {
            let mut tokens = self.tokens.lock().unwrap();
            tokens.retain(|_, (_, at)| at.elapsed() < TOKEN_REUSED_FOR);
            tokens.get(&id).cloned()
        };
        let with_token = |token: &str| {
            identity::with_token(credentials, key, token, &self.settings.identity_defaults)
        };
        if let Some((token, _)) = recent {
            return Ok(with_token(&token));
        }
        let spec = TokenRequestSpec {
            audiences: vec![audience],
            expiration_seconds: Some(TOKEN_SECONDS),
            bound_object_ref: None,
        };
        let request = TokenRequest {
            spec,
            ..TokenRequest::default()
        };
        let params = PostParams::default();
        let token = api::bounded(accounts.create_token_request(name, &params, &request))
            .await
            .map_err(refused)?
            .status
            .map(|status| status.token)
            .unwrap_or_default();
        self.tokens
            .lock()
            .unwrap()
            .insert(id, (token.clone(), Instant::now()));
        Ok(with_token(&token))
    }
}
