//! Which cloud identity a model may use.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use modelcache_manifest::{Cloud, Error, Reason, Result, Source};
use modelcache_origin::{Credentials, names::*};
use serde_json::json;

use crate::model::Model;

const AWS_ROLE: &str = "eks.amazonaws.com/role-arn";
const AZURE_CLIENT: &str = "azure.workload.identity/client-id";
const GOOGLE_AUDIENCE: &str = "modelcache.dev/google-audience";

/// A token of the account, to be put under `key`.
#[derive(Debug, PartialEq)]
pub struct Token {
    pub key: &'static str,
    pub audience: String,
}

/// Never beside a Secret or an account, which could name an endpoint that would then be sent the node's key.
pub fn may_use_instance(model: &Model, namespaces: &[String]) -> bool {
    model.spec.secret.is_none()
        && model.spec.service_account.is_none()
        && namespaces
            .iter()
            .any(|it| it == model.key.namespace.as_str())
}

/// Adds what an account's annotations say to `own`, which wins.
pub fn of_account(
    annotations: &BTreeMap<String, String>,
    own: Credentials,
    source: &Source,
) -> Result<(Credentials, Option<Token>)> {
    let said = |name: &str| annotations.get(name).map_or("", |value| value.trim());
    let credentials = Credentials::of_tenant(BTreeMap::new(), annotations)?
        .with(AWS_ROLE_ARN, said(AWS_ROLE))
        .with(AZURE_CLIENT_ID, said(AZURE_CLIENT))
        .with(AZURE_TENANT_ID, said("azure.workload.identity/tenant-id"))
        .and(own.clone())
        .for_service(source);
    let has = |names: &[&str]| {
        names
            .iter()
            .any(|name| credentials.expose().contains_key(*name))
    };
    let token = |key, audience: &str| {
        Some(Token {
            key,
            audience: audience.into(),
        })
    };
    let lacks = |what: &str| {
        Err(Error::new(
            Reason::IdentityUnusable,
            format!("it has no identity for this source; {what}, or list a Secret on it"),
        ))
    };
    let cloud = if let Source::Bucket(source) = source {
        Some(source.bucket.cloud)
    } else {
        None
    };
    let keys = [
        AWS_ACCESS_KEY_ID,
        GOOGLE_CREDENTIALS,
        GOOGLE_OAUTH_ACCESS_TOKEN,
        AZURE_STORAGE_ACCESS_KEY,
        AZURE_STORAGE_SAS_TOKEN,
        AZURE_CLIENT_SECRET,
    ];
    let token = match cloud {
        _ if has(&keys) => None,
        Some(Cloud::S3) if has(&[AWS_ROLE_ARN]) => token(
            AWS_WEB_IDENTITY_TOKEN,
            Some(said("eks.amazonaws.com/audience"))
                .filter(|it| !it.is_empty())
                .unwrap_or("sts.amazonaws.com"),
        ),
        Some(Cloud::Azure) if has(&[AZURE_CLIENT_ID]) => {
            token(AZURE_FEDERATED_TOKEN, "api://AzureADTokenExchange")
        }
        Some(Cloud::Gcs) if !said(GOOGLE_AUDIENCE).is_empty() => {
            let audience = said(GOOGLE_AUDIENCE);
            let account = said("iam.gke.io/gcp-service-account");
            let impersonation = format!(
                "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{account}:generateAccessToken"
            );
            let login = json!({
                "type": "external_account",
                "audience": audience,
                "token_url": "https://sts.googleapis.com/v1/token",
                "service_account_impersonation_url": (!account.is_empty()).then_some(impersonation),
            });
            // GKE's own pool wants a token for the pool's name.
            let pool = audience
                .strip_prefix("identitynamespace:")
                .and_then(|rest| rest.split(':').next());
            return Ok((
                credentials.with(GOOGLE_CREDENTIALS, &login.to_string()),
                token(GOOGLE_SUBJECT_TOKEN, pool.unwrap_or(audience)),
            ));
        }
        _ if !own.expose().is_empty() || has(&[S3_ANONYMOUS]) => None,
        Some(Cloud::S3) => return lacks(&format!("annotate it with {AWS_ROLE}")),
        Some(Cloud::Azure) => return lacks(&format!("annotate it with {AZURE_CLIENT}")),
        Some(Cloud::Gcs) => return lacks(&format!("annotate it with {GOOGLE_AUDIENCE}")),
        None => return lacks("use secretRef, since cloud identities are for buckets"),
    };
    Ok((credentials, token))
}

/// Adds the account's token, and what the cloud's own webhook would give a pod where nothing else says it.
/// `configured` is the admin's word for that, which wins over what the token's issuer shows.
pub fn with_token(
    credentials: Credentials,
    key: &str,
    token: &str,
    configured: &Credentials,
) -> Credentials {
    // Another store has regions of its own.
    let is_for_aws = !credentials.expose().contains_key(AWS_ENDPOINT_URL_S3);
    let is_meant = |name: &str| match key {
        AWS_WEB_IDENTITY_TOKEN => name == AWS_REGION && is_for_aws,
        AZURE_FEDERATED_TOKEN => [AZURE_TENANT_ID, AZURE_AUTHORITY_HOST].contains(&name),
        _ => false,
    };
    let defaults = of_issuer(token).unwrap_or_default().and(configured.clone());
    let defaults = Credentials::new(
        defaults
            .expose()
            .clone()
            .into_iter()
            .filter(|(name, _)| is_meant(name)),
    );
    defaults.and(credentials).with(key, token)
}

/// EKS has its region in the URL of the cluster's issuer, and AKS its tenant and its cloud.
fn of_issuer(token: &str) -> Option<Credentials> {
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(token.split('.').nth(1)?)
        .ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    let mut parts = claims["iss"].as_str()?.strip_prefix("https://")?.split('/');
    let labels: Vec<_> = parts.next()?.split('.').collect();
    let found = Credentials::default();
    Some(match labels[..] {
        ["oidc", "eks", region, "amazonaws", ..] | ["oidc-eks", region, ..] => {
            found.with(AWS_REGION, region)
        }
        [_, "oic", "prod-aks", "azure", cloud] => {
            let authority = match cloud {
                "us" => "https://login.microsoftonline.us",
                "cn" => "https://login.chinacloudapi.cn",
                _ => "",
            };
            found
                .with(AZURE_TENANT_ID, parts.next()?)
                .with(AZURE_AUTHORITY_HOST, authority)
        }
        _ => found,
    })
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
            may_use_instance(&model, &["ml".into(), "_cluster".into()])
        };
        assert!(may("ml", None, None) && may("_cluster", None, None));
        assert!(
            !may("other", None, None) && !may("ml", Some("s"), None) && !may("ml", None, Some("a"))
        );
    }

    #[test]
    fn each_cloud_gets_a_token_for_its_own_audience_unless_there_is_a_key() {
        let gke = "identitynamespace:p.svc.id.goog:https://container.googleapis.com/v1/projects/p/locations/l/clusters/c";
        let annotations = [
            (AWS_ROLE, "arn"),
            (AZURE_CLIENT, "id"),
            (GOOGLE_AUDIENCE, gke),
        ]
        .map(|(name, value)| (name.into(), value.into()))
        .into();
        let audience = |annotations, source: &str, own| {
            of_account(annotations, own, &source.parse().unwrap())
                .map(|(_, token)| token.map(|it| it.audience))
        };
        for (source, expected) in [
            ("s3://b", "sts.amazonaws.com"),
            ("az://b", "api://AzureADTokenExchange"),
            ("gs://b", "p.svc.id.goog"),
        ] {
            assert_eq!(
                audience(&annotations, source, Credentials::default())
                    .unwrap()
                    .unwrap(),
                expected
            );
            assert!(
                of_account(
                    &BTreeMap::new(),
                    Credentials::default(),
                    &source.parse().unwrap()
                )
                .unwrap_err()
                .message
                .contains("annotate it with")
            );
        }
        assert_eq!(
            audience(
                &annotations,
                "s3://b",
                Credentials::default().with(AWS_ACCESS_KEY_ID, "k")
            )
            .unwrap(),
            None
        );
    }

    #[test]
    fn a_default_comes_from_the_model_then_the_admin_then_the_issuer() {
        let value = |name: &str, key, issuer: &str, configured: &str, own: Credentials| {
            let token = format!(
                "h.{}.s",
                BASE64_URL_SAFE_NO_PAD.encode(json!({ "iss": issuer }).to_string())
            );
            with_token(
                own,
                key,
                &token,
                &Credentials::default().with(name, configured),
            )
            .expose()
            .get(name)
            .cloned()
        };
        let eks = "https://oidc.eks.cn-north-1.amazonaws.com.cn/id/0A";
        let aks = "https://eastus.oic.prod-aks.azure.com/tenant/cluster/";
        let none = Credentials::default;
        for (name, key, issuer, snapshot) in [
            (AWS_REGION, AWS_WEB_IDENTITY_TOKEN, eks, "cn-north-1"),
            (AZURE_TENANT_ID, AZURE_FEDERATED_TOKEN, aks, "tenant"),
        ] {
            assert_eq!(value(name, key, issuer, "", none()).unwrap(), snapshot);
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
