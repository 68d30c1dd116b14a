//! Decides which cloud identity a model may use, and which token that identity needs.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use modelcache_manifest::{Cloud, Error, Reason, Result, Source};
use modelcache_origin::{Credentials, names::*};
use serde_json::json;

use crate::model::Model;

// These are annotations on a ServiceAccount.
const AWS_ROLE: &str = "eks.amazonaws.com/role-arn";
const AWS_AUDIENCE: &str = "eks.amazonaws.com/audience";
const AZURE_CLIENT: &str = "azure.workload.identity/client-id";
const AZURE_TENANT: &str = "azure.workload.identity/tenant-id";
const GOOGLE_ACCOUNT: &str = "iam.gke.io/gcp-service-account";
const GOOGLE_AUDIENCE: &str = "modelcache.dev/google-audience";

/// With any of these credentials, a bucket can be read without a token of the ServiceAccount.
const DIRECT_CREDENTIALS: [&str; 6] = [
    AWS_ACCESS_KEY_ID,
    GOOGLE_CREDENTIALS,
    GOOGLE_OAUTH_ACCESS_TOKEN,
    AZURE_STORAGE_ACCESS_KEY,
    AZURE_STORAGE_SAS_TOKEN,
    AZURE_CLIENT_SECRET,
];

/// The credentials of a model that names a ServiceAccount.
#[derive(Debug)]
pub struct AccountIdentity {
    pub credentials: Credentials,
    /// The token that the caller must still request, and add with [`with_token`].
    pub needed_token: Option<NeededToken>,
}

/// Describes a ServiceAccount token that has yet to be requested.
#[derive(Debug, PartialEq)]
pub struct NeededToken {
    /// The name under which the token is added to the credentials.
    pub key: &'static str,
    pub audience: String,
}

impl AccountIdentity {
    fn complete(credentials: Credentials) -> Self {
        Self {
            credentials,
            needed_token: None,
        }
    }

    fn needing_token(credentials: Credentials, key: &'static str, audience: &str) -> Self {
        let audience = audience.to_owned();
        Self {
            credentials,
            needed_token: Some(NeededToken { key, audience }),
        }
    }
}

/// Whether a model may use the cloud identity of the node that downloads it.
///
/// A model with a Secret or a ServiceAccount never may. Either could name an endpoint, and the
/// node's key would then be sent to that endpoint.
pub fn may_use_node_identity(model: &Model, allowed_namespaces: &[String]) -> bool {
    let is_namespace_allowed = allowed_namespaces
        .iter()
        .any(|allowed| allowed == model.key.namespace.as_str());
    is_namespace_allowed && model.spec.secret.is_none() && model.spec.service_account.is_none()
}

/// Merges the settings in a ServiceAccount's annotations with the model's `own` credentials, which
/// take precedence. It fails if the result offers no way to read the source.
pub fn of_account(
    annotations: &BTreeMap<String, String>,
    own: Credentials,
    source: &Source,
) -> Result<AccountIdentity> {
    let annotation = |name: &str| annotations.get(name).map_or("", |value| value.trim());
    let has_own_credentials = !own.expose().is_empty();
    let credentials = Credentials::of_tenant(BTreeMap::new(), annotations)?
        .with(AWS_ROLE_ARN, annotation(AWS_ROLE))
        .with(AZURE_CLIENT_ID, annotation(AZURE_CLIENT))
        .with(AZURE_TENANT_ID, annotation(AZURE_TENANT))
        .and(own)
        .for_service(source);
    if DIRECT_CREDENTIALS
        .iter()
        .any(|name| has(&credentials, name))
    {
        return Ok(AccountIdentity::complete(credentials));
    }

    let cloud = match source {
        Source::Bucket(source) => Some(source.bucket.cloud),
        _ => None,
    };
    match cloud {
        Some(Cloud::S3) if has(&credentials, AWS_ROLE_ARN) => {
            let audience = match annotation(AWS_AUDIENCE) {
                "" => "sts.amazonaws.com",
                audience => audience,
            };
            Ok(AccountIdentity::needing_token(
                credentials,
                AWS_WEB_IDENTITY_TOKEN,
                audience,
            ))
        }
        Some(Cloud::Azure) if has(&credentials, AZURE_CLIENT_ID) => {
            let audience = "api://AzureADTokenExchange";
            Ok(AccountIdentity::needing_token(
                credentials,
                AZURE_FEDERATED_TOKEN,
                audience,
            ))
        }
        Some(Cloud::Gcs) if !annotation(GOOGLE_AUDIENCE).is_empty() => {
            let audience = annotation(GOOGLE_AUDIENCE);
            let account = annotation(GOOGLE_ACCOUNT);
            Ok(google_identity(credentials, audience, account))
        }
        _ if has_own_credentials || has(&credentials, S3_ANONYMOUS) => {
            Ok(AccountIdentity::complete(credentials))
        }
        _ => Err(no_identity(cloud)),
    }
}

fn has(credentials: &Credentials, name: &str) -> bool {
    credentials.expose().contains_key(name)
}

/// Sets up Google's workload identity federation. `account` is the Google service account to
/// impersonate, or empty if there is none.
fn google_identity(credentials: Credentials, audience: &str, account: &str) -> AccountIdentity {
    let impersonation_url = if account.is_empty() {
        None
    } else {
        let accounts = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts";
        Some(format!("{accounts}/{account}:generateAccessToken"))
    };
    let login = json!({
        "type": "external_account",
        "audience": audience,
        "token_url": "https://sts.googleapis.com/v1/token",
        "service_account_impersonation_url": impersonation_url,
    });
    let credentials = credentials.with(GOOGLE_CREDENTIALS, &login.to_string());

    // For GKE's own identity pool, the token's audience must be the name of the pool.
    let gke_pool = audience
        .strip_prefix("identitynamespace:")
        .and_then(|rest| rest.split(':').next());
    let token_audience = gke_pool.unwrap_or(audience);
    AccountIdentity::needing_token(credentials, GOOGLE_SUBJECT_TOKEN, token_audience)
}

/// Returns the error for a ServiceAccount that has no identity for the source. `cloud` is `None` if
/// the source is not a bucket.
fn no_identity(cloud: Option<Cloud>) -> Error {
    let remedy = match cloud {
        Some(Cloud::S3) => format!("annotate it with {AWS_ROLE}"),
        Some(Cloud::Azure) => format!("annotate it with {AZURE_CLIENT}"),
        Some(Cloud::Gcs) => format!("annotate it with {GOOGLE_AUDIENCE}"),
        None => "use secretRef, since cloud identities are for buckets".to_owned(),
    };
    Error::new(
        Reason::IdentityUnusable,
        format!("it has no identity for this source; {remedy}, or list a Secret on it"),
    )
}

/// Adds a ServiceAccount's token under `key`, with defaults for the settings that the cloud's own
/// webhook would give a pod.
///
/// Each setting is taken from `credentials` if it is there, otherwise from what the admin has
/// `configured`, and otherwise from the token's issuer.
pub fn with_token(
    credentials: Credentials,
    key: &str,
    token: &str,
    configured: &Credentials,
) -> Credentials {
    // An AWS region does not apply to another S3-compatible store, which has its own regions.
    let is_for_aws = !has(&credentials, AWS_ENDPOINT_URL_S3);
    let applies = |name: &str| match key {
        AWS_WEB_IDENTITY_TOKEN => name == AWS_REGION && is_for_aws,
        AZURE_FEDERATED_TOKEN => [AZURE_TENANT_ID, AZURE_AUTHORITY_HOST].contains(&name),
        _ => false,
    };

    let from_issuer = defaults_from_issuer(token).unwrap_or_default();
    let all_defaults = from_issuer.and(configured.clone()).expose().clone();
    let defaults = Credentials::new(all_defaults.into_iter().filter(|(name, _)| applies(name)));
    defaults.and(credentials).with(key, token)
}

/// Derives settings from the URL of a token's issuer. On EKS the URL contains the region. On AKS it
/// contains the tenant, and shows which Azure cloud the cluster is in.
fn defaults_from_issuer(token: &str) -> Option<Credentials> {
    let issuer = issuer_of(token)?;
    let mut segments = issuer.strip_prefix("https://")?.split('/');
    let host_labels: Vec<_> = segments.next()?.split('.').collect();

    let defaults = match host_labels[..] {
        ["oidc", "eks", region, "amazonaws", ..] | ["oidc-eks", region, ..] => {
            Credentials::default().with(AWS_REGION, region)
        }
        [_, "oic", "prod-aks", "azure", cloud] => {
            let tenant = segments.next()?;
            let authority = match cloud {
                "us" => "https://login.microsoftonline.us",
                "cn" => "https://login.chinacloudapi.cn",
                _ => "",
            };
            Credentials::default()
                .with(AZURE_TENANT_ID, tenant)
                .with(AZURE_AUTHORITY_HOST, authority)
        }
        _ => Credentials::default(),
    };
    Some(defaults)
}

/// Reads `iss` from a JWT, without verifying the JWT.
fn issuer_of(token: &str) -> Option<String> {
    let encoded = token.split('.').nth(1)?;
    let decoded = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?;
    let payload: serde_json::Value = serde_json::from_slice(&decoded).ok()?;
    payload["iss"].as_str().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::ModelKey;

    use super::*;
    use crate::model::Spec;

    #[test]
    fn the_nodes_identity_is_for_listed_namespaces_and_never_beside_their_own_endpoints() {
        let may = |namespace, secret: Option<&str>, account: Option<&str>| {
            let spec = Spec {
                secret: secret.map(Into::into),
                service_account: account.map(Into::into),
                ..Spec::default()
            };
            let model = Model {
                key: ModelKey::parse(namespace, "m").unwrap(),
                uid: String::new(),
                generation: 1,
                spec,
                refresh: String::new(),
            };
            may_use_node_identity(&model, &["ml".into(), "_cluster".into()])
        };

        assert!(may("ml", None, None));
        assert!(may("_cluster", None, None));
        assert!(!may("other", None, None));
        assert!(!may("ml", Some("s"), None));
        assert!(!may("ml", None, Some("a")));
    }

    #[test]
    fn each_cloud_gets_a_token_for_its_own_audience_unless_there_is_a_key() {
        let gke = "identitynamespace:p.svc.id.goog:\
                   https://container.googleapis.com/v1/projects/p/locations/l/clusters/c";
        let annotations = [
            (AWS_ROLE, "arn"),
            (AZURE_CLIENT, "id"),
            (GOOGLE_AUDIENCE, gke),
        ]
        .map(|(name, value)| (name.into(), value.into()))
        .into();
        let audience = |annotations, source: &str, own| {
            of_account(annotations, own, &source.parse().unwrap())
                .map(|identity| identity.needed_token.map(|token| token.audience))
        };

        for (source, expected) in [
            ("s3://b", "sts.amazonaws.com"),
            ("az://b", "api://AzureADTokenExchange"),
            ("gs://b", "p.svc.id.goog"),
        ] {
            let found = audience(&annotations, source, Credentials::default());
            assert_eq!(found.unwrap().unwrap(), expected);

            let source: Source = source.parse().unwrap();
            let unannotated = of_account(&BTreeMap::new(), Credentials::default(), &source);
            assert!(
                unannotated
                    .unwrap_err()
                    .message
                    .contains("annotate it with")
            );
        }

        let with_key = Credentials::default().with(AWS_ACCESS_KEY_ID, "k");
        assert_eq!(audience(&annotations, "s3://b", with_key).unwrap(), None);
    }

    #[test]
    fn a_default_comes_from_the_model_then_the_admin_then_the_issuer() {
        let value = |name: &str, key, issuer: &str, configured: &str, own: Credentials| {
            let payload = BASE64_URL_SAFE_NO_PAD.encode(json!({ "iss": issuer }).to_string());
            let token = format!("h.{payload}.s");
            let configured = Credentials::default().with(name, configured);
            let credentials = with_token(own, key, &token, &configured);
            credentials.expose().get(name).cloned()
        };
        let eks = "https://oidc.eks.cn-north-1.amazonaws.com.cn/id/0A";
        let aks = "https://eastus.oic.prod-aks.azure.com/tenant/cluster/";
        let none = Credentials::default;

        for (name, key, issuer, from_issuer) in [
            (AWS_REGION, AWS_WEB_IDENTITY_TOKEN, eks, "cn-north-1"),
            (AZURE_TENANT_ID, AZURE_FEDERATED_TOKEN, aks, "tenant"),
        ] {
            assert_eq!(value(name, key, issuer, "", none()).unwrap(), from_issuer);
            assert_eq!(value(name, key, issuer, "admin", none()).unwrap(), "admin");
            assert_eq!(
                value(name, key, issuer, "admin", none().with(name, "own")).unwrap(),
                "own"
            );
            assert_eq!(
                value(name, key, "https://kubernetes.default.svc", "", none()),
                None
            );
        }

        let elsewhere = none().with(AWS_ENDPOINT_URL_S3, "https://minio");
        assert_eq!(
            value(AWS_REGION, AWS_WEB_IDENTITY_TOKEN, eks, "admin", elsewhere),
            None
        );
    }
}
