//! Which cloud identity a model may use.

use std::collections::BTreeMap;

use modelcache_manifest::{Cloud, Problem, Reason, Result, Source};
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
        && namespaces.iter().any(|it| it == model.key.namespace.as_str())
}

/// Adds what an account's annotations say to `own`, which wins.
pub fn of_account(
    annotations: &BTreeMap<String, String>,
    own: Credentials,
    source: &Source,
) -> Result<(Credentials, Option<Token>)> {
    let said = |name: &str| annotations.get(name).map_or("", |value| value.trim());
    let credentials = Credentials::of_tenant(BTreeMap::new(), annotations)
        .with(AWS_ROLE_ARN, said(AWS_ROLE))
        .with(AZURE_CLIENT_ID, said(AZURE_CLIENT))
        .with(AZURE_TENANT_ID, said("azure.workload.identity/tenant-id"))
        .and(own.clone())
        .for_source(source);
    let has = |names: &[&str]| names.iter().any(|name| credentials.expose().contains_key(*name));
    let token = |key, audience: &str| Some(Token { key, audience: audience.into() });
    let lacks = |what: &str| {
        Err(Problem::new(
            Reason::IdentityUnusable,
            format!("it has no identity for this source; {what}, or list a Secret on it"),
        ))
    };
    let cloud = if let Source::Bucket(source) = source { Some(source.bucket.cloud) } else { None };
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
            Some(said("eks.amazonaws.com/audience")).filter(|it| !it.is_empty()).unwrap_or("sts.amazonaws.com"),
        ),
        Some(Cloud::Azure) if has(&[AZURE_CLIENT_ID]) => token(AZURE_FEDERATED_TOKEN, "api://AzureADTokenExchange"),
        Some(Cloud::Gcs) if !said(GOOGLE_AUDIENCE).is_empty() => {
            let (audience, account) = (said(GOOGLE_AUDIENCE), said("iam.gke.io/gcp-service-account"));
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
            let pool = audience.strip_prefix("identitynamespace:").and_then(|rest| rest.split(':').next());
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

#[cfg(test)]
mod tests {
    use modelcache_manifest::ModelKey;

    use super::*;
    use crate::model::Spec;

    #[test]
    fn the_nodes_identity_is_for_listed_namespaces_and_never_beside_their_own_endpoints() {
        let may = |namespace, secret: Option<&str>, account: Option<&str>| {
            let spec =
                Spec { secret: secret.map(Into::into), service_account: account.map(Into::into), ..Spec::default() };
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
        assert!(!may("other", None, None) && !may("ml", Some("s"), None) && !may("ml", None, Some("a")));
    }

    #[test]
    fn each_cloud_gets_a_token_for_its_own_audience_unless_there_is_a_key() {
        let gke =
            "identitynamespace:p.svc.id.goog:https://container.googleapis.com/v1/projects/p/locations/l/clusters/c";
        let annotations = [(AWS_ROLE, "arn"), (AZURE_CLIENT, "id"), (GOOGLE_AUDIENCE, gke)]
            .map(|(name, value)| (name.into(), value.into()))
            .into();
        let audience = |annotations, source: &str, own| {
            of_account(annotations, own, &source.parse().unwrap()).map(|(_, token)| token.map(|it| it.audience))
        };
        for (source, expected) in
            [("s3://b", "sts.amazonaws.com"), ("az://b", "api://AzureADTokenExchange"), ("gs://b", "p.svc.id.goog")]
        {
            assert_eq!(audience(&annotations, source, Credentials::default()).unwrap().unwrap(), expected);
            assert!(
                of_account(&BTreeMap::new(), Credentials::default(), &source.parse().unwrap())
                    .unwrap_err()
                    .message
                    .contains("annotate it with")
            );
        }
        assert_eq!(
            audience(&annotations, "s3://b", Credentials::default().with(AWS_ACCESS_KEY_ID, "k")).unwrap(),
            None
        );
    }
}
