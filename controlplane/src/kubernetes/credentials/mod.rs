//! Finds the credentials with which a model's source is read.
//!
//! They come from the model's Secret or ServiceAccount or, where an admin allows it, from the
//! node's own cloud identity. The only state is a short-lived cache of ServiceAccount tokens.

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
use modelcache_manifest::{Error, NodeName, Reason, Result, Source};
use modelcache_origin::{Credentials, Service, names};

use super::{api, settings::Settings};
use crate::model::Model;

/// KServe's annotation on a Secret. It names a ConfigMap that holds a CA bundle.
const CA_ANNOTATION: &str = "serving.kserve.io/s3-cabundle-configmap";
/// The shortest lifetime that Kubernetes allows for a token. That is enough, because a daemon
/// exchanges the token for a cloud's key at once, and asks for a new token when that key expires.
const TOKEN_SECONDS: i64 = 600;
/// Tokens are cached for this long, because a thousand daemons may ask at the same moment.
const TOKEN_REUSED_FOR: Duration = Duration::from_secs(60);

pub struct CredentialResolver {
    client: Client,
    settings: Settings,
    tokens: Mutex<HashMap<TokenKey, CachedToken>>,
}

#[derive(PartialEq, Eq, Hash)]
struct TokenKey {
    account_uid: String,
    audience: String,
}

struct CachedToken {
    token: String,
    created_at: Instant,
}

fn secret_unusable(message: String) -> Error {
    Error::new(Reason::SecretUnusable, message)
}

impl CredentialResolver {
    pub fn new(client: Client, settings: Settings) -> Self {
        Self {
            client,
            settings,
            tokens: Mutex::default(),
        }
    }

    /// Returns the credentials for a model's source. They are empty for a model that has a writer.
    pub async fn credentials(&self, model: &Model) -> Result<Credentials> {
        if model.spec.writer.is_some() {
            return Ok(Credentials::default());
        }
        let source = model.spec.request()?.source;
        let namespace = self.settings.credentials_namespace(&model.key);

        let mut own = Credentials::default();
        if let Some(name) = &model.spec.secret {
            own = self.read_required_secret(namespace, name, &source).await?;
        }
        if let Some(name) = &model.spec.service_account {
            own = self.with_account(own, namespace, name, &source).await?;
        }

        let mut defaults = self.defaults();
        if identity::may_use_node_identity(model, &self.settings.instance_identity_for) {
            defaults = defaults.with(names::INSTANCE_IDENTITY, "true");
        }
        Ok(defaults.and(own).for_service(&source))
    }

    /// What the chart gives to every model.
    pub fn defaults(&self) -> Credentials {
        Credentials::of_hub(self.settings.hub_endpoint.as_deref().unwrap_or_default())
    }

    /// Tells a user where a model's credentials come from, or where to put some.
    pub fn hint(&self, model: &Model) -> String {
        let namespace = self.settings.credentials_namespace(&model.key);
        if let Some(name) = &model.spec.secret {
            format!("the credentials are from the Secret {namespace}/{name}")
        } else if let Some(name) = &model.spec.service_account {
            format!("the credentials are from the ServiceAccount {namespace}/{name}")
        } else {
            "put credentials in a Secret, and name that in secretRef".into()
        }
    }

    /// Reads the Secret that a model names. It must exist, and have a key that the source uses.
    async fn read_required_secret(
        &self,
        namespace: &str,
        name: &str,
        source: &Source,
    ) -> Result<Credentials> {
        let Some(credentials) = self.read_secret(namespace, name).await? else {
            return Err(secret_unusable(format!(
                "there is no Secret {namespace}/{name}; create it, or fix secretRef"
            )));
        };

        let credentials = credentials.for_service(source);
        if credentials.expose().is_empty() {
            let usable_keys = Service::from(source).names();
            let examples: Vec<_> = usable_keys.iter().take(3).copied().collect();
            let examples = examples.join(", ");
            return Err(secret_unusable(format!(
                "the Secret {namespace}/{name} has no key that this source reads; \
                 add some of {examples}"
            )));
        }
        Ok(credentials)
    }

    /// Reads a Secret, and the CA bundle that it names. Returns `None` if there is no such Secret.
    async fn read_secret(&self, namespace: &str, name: &str) -> Result<Option<Credentials>> {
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
            .map_err(|error| secret_unusable(format!("the Secret {namespace}/{name}: {error}")))?;

        let Some(bundle_name) = secret.annotations().get(CA_ANNOTATION) else {
            return Ok(Some(credentials));
        };
        let Some(pem) = self.read_ca_bundle(namespace, bundle_name.trim()).await? else {
            return Err(secret_unusable(format!(
                "the Secret {namespace}/{name} names a CA bundle, \
                 but there is no such ConfigMap with the key cabundle.crt"
            )));
        };
        Ok(Some(credentials.with(names::CA, &pem)))
    }

    /// Returns `None` if the name is invalid, or if the ConfigMap or its key is missing.
    async fn read_ca_bundle(&self, namespace: &str, name: &str) -> Result<Option<String>> {
        let Some(name) = parse_object_name(name) else {
            return Ok(None);
        };
        let config_maps = Api::<ConfigMap>::namespaced(self.client.clone(), namespace);
        let found = api::call("read the CA bundle", config_maps.get_opt(name.as_str())).await?;
        Ok(found.and_then(|config_map| config_map.data?.remove("cabundle.crt")))
    }

    /// Adds what the ServiceAccount `name` provides to the model's `own` credentials.
    async fn with_account(
        &self,
        mut own: Credentials,
        namespace: &str,
        name: &str,
        source: &Source,
    ) -> Result<Credentials> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), namespace);
        let account = api::with_timeout(accounts.get(name))
            .await
            .map_err(|error| self.account_error(namespace, name, &error))?;

        // Only one Secret is used, so that no Secret's keys are sent to another Secret's endpoint.
        if own.expose().is_empty() {
            own = self.read_listed_secret(&account, namespace, source).await?;
        }

        let identity = identity::of_account(account.annotations(), own, source)
            .map_err(|error| error.about(format!("the ServiceAccount {namespace}/{name}")))?;
        let Some(needed) = identity.needed_token else {
            return Ok(identity.credentials);
        };

        let cache_key = TokenKey {
            account_uid: account.uid().unwrap_or_default(),
            audience: needed.audience,
        };
        let token = self
            .account_token(&accounts, name, cache_key)
            .await
            .map_err(|error| self.account_error(namespace, name, &error))?;
        Ok(identity::with_token(
            identity.credentials,
            needed.key,
            &token,
            &self.settings.identity_defaults,
        ))
    }

    /// Reads the first Secret in the account's `secrets` that has a key for the source. KServe's
    /// users list their Secrets there. The result is empty if there is no such Secret.
    async fn read_listed_secret(
        &self,
        account: &ServiceAccount,
        namespace: &str,
        source: &Source,
    ) -> Result<Credentials> {
        for reference in account.secrets.as_deref().unwrap_or_default() {
            let Some(name) = reference.name.as_deref().and_then(parse_object_name) else {
                continue;
            };
            let found = self.read_secret(namespace, name.as_str()).await?;
            let credentials = found.unwrap_or_default().for_service(source);
            if !credentials.expose().is_empty() {
                return Ok(credentials);
            }
        }
        Ok(Credentials::default())
    }

    /// Returns a recent token of the ServiceAccount `name`, or requests a new one.
    async fn account_token(
        &self,
        accounts: &Api<ServiceAccount>,
        name: &str,
        cache_key: TokenKey,
    ) -> kube::Result<String> {
        if let Some(token) = self.cached_token(&cache_key) {
            return Ok(token);
        }

        let request = TokenRequest {
            spec: TokenRequestSpec {
                audiences: vec![cache_key.audience.clone()],
                expiration_seconds: Some(TOKEN_SECONDS),
                bound_object_ref: None,
            },
            ..TokenRequest::default()
        };
        let params = PostParams::default();
        let response =
            api::with_timeout(accounts.create_token_request(name, &params, &request)).await?;
        let token = response
            .status
            .map(|status| status.token)
            .unwrap_or_default();

        let cached = CachedToken {
            token: token.clone(),
            created_at: Instant::now(),
        };
        self.tokens.lock().unwrap().insert(cache_key, cached);
        Ok(token)
    }

    /// Looks a token up, after dropping all that are too old to be reused.
    fn cached_token(&self, key: &TokenKey) -> Option<String> {
        let mut tokens = self.tokens.lock().unwrap();
        tokens.retain(|_, cached| cached.created_at.elapsed() < TOKEN_REUSED_FOR);
        tokens.get(key).map(|cached| cached.token.clone())
    }

    /// Describes a failure to read a ServiceAccount, or to create its token.
    fn account_error(&self, namespace: &str, name: &str, error: &kube::Error) -> Error {
        match api::status_code(error) {
            Some(403 | 404) => Error::new(
                Reason::IdentityUnusable,
                format!(
                    "the ServiceAccount {namespace}/{name} is missing, or not lent to us; \
                     give {}/modelcache a Role there that may get it and create its token",
                    self.settings.namespace
                ),
            ),
            _ => api::describe("use the ServiceAccount", error),
        }
    }
}

/// Validates an object's name that a tenant gave, since the name becomes part of a URL. Secrets and
/// ConfigMaps are named by the same rule as nodes.
fn parse_object_name(name: &str) -> Option<NodeName> {
    name.parse().ok()
}
