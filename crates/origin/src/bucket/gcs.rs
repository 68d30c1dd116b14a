//! Google Cloud Storage, through its JSON API.

use std::sync::Arc;

use modelcache_manifest::{Check, Error, Result};
use object_store::gcp::GoogleCloudStorageBuilder;
use serde::Deserialize;
use url::Url;

use super::{
    Description, Page, below,
    exchange::{self, ASSUMED_LIFETIME, ToMetadata},
    session::{Granted, Key},
};
use crate::{
    Credentials, checksums,
    credentials::names::*,
    http::{Http, misbehaved},
    signer::secret_header,
};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

pub fn locate(bucket: &str, credentials: &Credentials) -> Result<Url> {
    let usual = || Url::parse("https://storage.googleapis.com").expect("a fixed URL");
    Ok(below(
        &credentials
            .endpoint(STORAGE_EMULATOR_HOST, "http")?
            .unwrap_or_else(usual),
        &format!("/storage/v1/b/{bucket}"),
    ))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    name: String,
    size: String,
    generation: String,
    content_encoding: Option<String>,
    crc32c: Option<String>,
    md5_hash: Option<String>,
}

pub fn page(content: &[u8]) -> Option<Page> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Listed {
        kind: String,
        #[serde(default)]
        items: Vec<Described>,
        next_page_token: Option<String>,
    }
    let listed = serde_json::from_slice::<Listed>(content)
        .ok()
        .filter(|it| it.kind == "storage#objects")?;
    let objects = listed
        .items
        .into_iter()
        .map(|it| Some((it.name, it.size.parse().ok()?)))
        .collect::<Option<_>>()?;
    Some(Page {
        objects,
        next: listed.next_page_token.filter(|token| !token.is_empty()),
    })
}

pub fn describe(content: &[u8], url: &Url) -> Result<Description> {
    let object: Described = serde_json::from_slice(content)
        .map_err(|_| misbehaved(url, "does not describe it as GCS does"))?;
    let stated = [("crc32c", object.crc32c), ("md5", object.md5_hash)];
    let checksum = stated
        .into_iter()
        .find_map(|(algorithm, value)| checksums::parse(algorithm, &value?));
    // GCS unpacks such an object as it sends it, in one piece. Its size and checksums are those of the packed form.
    let is_transcoded = object.content_encoding.as_deref() == Some("gzip");
    Ok(Description {
        size: object.size.parse().ok().filter(|_| !is_transcoded),
        check: Check::Generation(object.generation),
        checksum: checksum.filter(|_| !is_transcoded),
        version: None,
        compression: None,
    })
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Login {
    ServiceAccount,
    AuthorizedUser {
        client_id: String,
        client_secret: String,
        refresh_token: String,
        token_uri: Option<Url>,
    },
    ExternalAccount {
        audience: String,
        token_url: Url,
        service_account_impersonation_url: Option<Url>,
    },
}

fn unusable() -> Error {
    let remedy = "give the JSON of a service account's key, of gcloud's login, or of a workload identity with a token file";
    Error::invalid_credentials(format!("the Google credentials cannot be used; {remedy}"))
}

pub async fn key(http: &Http, credentials: &Credentials) -> Result<Granted> {
    if let Some(token) = credentials.word(GOOGLE_OAUTH_ACCESS_TOKEN)? {
        return Ok((Key::Bearer(token.into()), None));
    }
    let builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name("unused")
        .with_http_connector(ToMetadata)
        .with_retry(exchange::few_retries());
    let token = async |builder: GoogleCloudStorageBuilder| {
        Ok((
            builder
                .build()?
                .credentials()
                .get_credential()
                .await?
                .bearer
                .clone(),
            ASSUMED_LIFETIME,
        ))
    };
    let Some(json) = credentials.get(GOOGLE_CREDENTIALS) else {
        return match credentials.flag(INSTANCE_IDENTITY)? {
            Some(true) => token(builder)
                .await
                .map(exchange::bearer)
                .map_err(exchange::no_instance_identity),
            _ => Ok((Key::Anonymous, None)),
        };
    };
    Ok(exchange::bearer(
        match serde_json::from_str(json).map_err(|_| unusable())? {
            // It signs its own token, and calls nobody.
            Login::ServiceAccount => token(builder.with_service_account_key(json))
                .await
                .map_err(|_| unusable())?,
            Login::AuthorizedUser {
                client_id,
                client_secret,
                refresh_token,
                token_uri,
            } => {
                let url = token_uri.unwrap_or_else(|| {
                    Url::parse("https://oauth2.googleapis.com/token").expect("a fixed URL")
                });
                let fields = [
                    ("grant_type", "refresh_token"),
                    ("client_id", &client_id),
                    ("client_secret", &client_secret),
                    ("refresh_token", &refresh_token),
                ];
                exchange::oauth(http, url, &fields).await?
            }
            Login::ExternalAccount {
                audience,
                token_url,
                service_account_impersonation_url,
            } => {
                let fields = [
                    (
                        "grant_type",
                        "urn:ietf:params:oauth:grant-type:token-exchange",
                    ),
                    (
                        "requested_token_type",
                        "urn:ietf:params:oauth:token-type:access_token",
                    ),
                    ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
                    (
                        "subject_token",
                        credentials
                            .word(GOOGLE_SUBJECT_TOKEN)?
                            .ok_or_else(unusable)?,
                    ),
                    ("audience", &audience),
                    ("scope", SCOPE),
                ];
                let federated = exchange::oauth(http, token_url, &fields).await?;
                match service_account_impersonation_url {
                    Some(url) => (impersonate(http, url, &federated.0).await?, federated.1),
                    None => federated,
                }
            }
        },
    ))
}

/// The result lasts an hour, as the federated token does at most.
async fn impersonate(http: &Http, url: Url, federated: &str) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        access_token: String,
    }
    let header = [(
        reqwest::header::AUTHORIZATION,
        secret_header(&format!("Bearer {federated}"))?,
    )];
    let call = exchange::post(
        url,
        "application/json",
        serde_json::json!({ "scope": [SCOPE] }).to_string(),
    );
    let call = call.signed_by(Arc::new(reqwest::header::HeaderMap::from_iter(header)));
    Ok(exchange::json::<Answer>(http, &call).await?.access_token)
}
