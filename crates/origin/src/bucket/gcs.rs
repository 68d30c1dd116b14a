//! Google Cloud Storage, through its JSON API: a bucket's address, its listing format, and its
//! credentials.

use std::sync::Arc;

use modelcache_manifest::{Check, Error, Result};
use object_store::gcp::GoogleCloudStorageBuilder;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde::Deserialize;
use url::Url;

use super::{
    address::join_url,
    answers::{Description, Page},
    exchange::{self, ASSUMED_LIFETIME, MetadataConnector, Token},
    key::{IssuedKey, Key},
};
use crate::{
    Credentials, checksums, credentials::names::*, failure::misbehaved, http::Http,
    signer::secret_header,
};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

pub fn locate(bucket: &str, credentials: &Credentials) -> Result<Url> {
    let endpoint = credentials
        .endpoint(STORAGE_EMULATOR_HOST, "http")?
        .unwrap_or_else(|| Url::parse("https://storage.googleapis.com").expect("a fixed URL"));
    Ok(join_url(&endpoint, &format!("/storage/v1/b/{bucket}")))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObjectMetadata {
    name: String,
    size: String,
    generation: String,
    content_encoding: Option<String>,
    crc32c: Option<String>,
    md5_hash: Option<String>,
}

pub fn parse_page(content: &[u8]) -> Option<Page> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Listed {
        kind: String,
        #[serde(default)]
        items: Vec<ObjectMetadata>,
        next_page_token: Option<String>,
    }

    let listed: Listed = serde_json::from_slice(content).ok()?;
    if listed.kind != "storage#objects" {
        return None;
    }

    let objects = listed
        .items
        .into_iter()
        .map(|object| Some((object.name, object.size.parse().ok()?)))
        .collect::<Option<_>>()?;
    Some(Page {
        objects,
        next_token: listed.next_page_token.filter(|token| !token.is_empty()),
    })
}

pub fn parse_description(content: &[u8], url: &Url) -> Result<Description> {
    let object: ObjectMetadata = serde_json::from_slice(content)
        .map_err(|_| misbehaved(url, "does not describe it as GCS does"))?;
    let mut description = Description {
        size: None,
        check: Check::Generation(object.generation),
        checksum: None,
        version: None,
        compression: None,
    };

    // GCS decompresses a gzip object as it sends it, and serves no ranges of it. Its size and
    // checksums are unusable, since they describe the compressed form.
    let is_transcoded = object.content_encoding.as_deref() == Some("gzip");
    if !is_transcoded {
        let stated = [("crc32c", object.crc32c), ("md5", object.md5_hash)];
        description.size = object.size.parse().ok();
        description.checksum = stated
            .into_iter()
            .find_map(|(algorithm, value)| checksums::parse(algorithm, &value?));
    }
    Ok(description)
}

/// The JSON of Google's application default credentials.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Login {
    ServiceAccount,
    AuthorizedUser(AuthorizedUser),
    ExternalAccount(ExternalAccount),
}

/// A user's login from gcloud.
#[derive(Deserialize)]
struct AuthorizedUser {
    client_id: String,
    client_secret: String,
    refresh_token: String,
    token_uri: Option<Url>,
}

/// A federated workload identity.
#[derive(Deserialize)]
struct ExternalAccount {
    audience: String,
    token_url: Url,
    service_account_impersonation_url: Option<Url>,
}

fn unusable() -> Error {
    let remedy = "give the JSON of a service account's key, of gcloud's login, \
                  or of a workload identity with a token file";
    Error::invalid_credentials(format!("the Google credentials cannot be used; {remedy}"))
}

/// Uses the first that is given of an access token, a JSON login, and the machine's own identity.
/// With none of them, requests are anonymous.
pub async fn obtain_key(http: &Http, credentials: &Credentials) -> Result<IssuedKey> {
    if let Some(token) = credentials.header_value(GOOGLE_OAUTH_ACCESS_TOKEN)? {
        return Ok(IssuedKey::permanent(Key::Bearer(token.into())));
    }

    let token = if let Some(json) = credentials.get(GOOGLE_CREDENTIALS) {
        log_in(http, json, credentials).await?
    } else if credentials.flag(INSTANCE_IDENTITY)? == Some(true) {
        token_from(store_builder())
            .await
            .map_err(exchange::no_instance_identity)?
    } else {
        return Ok(IssuedKey::permanent(Key::Anonymous));
    };
    Ok(IssuedKey {
        key: Key::Bearer(token.value),
        lifetime: token.lifetime,
    })
}

async fn log_in(http: &Http, json: &str, credentials: &Credentials) -> Result<Token> {
    let login: Login = serde_json::from_str(json).map_err(|_| unusable())?;
    match login {
        // A service account signs its own token, so no request is sent.
        Login::ServiceAccount => {
            let builder = store_builder().with_service_account_key(json);
            token_from(builder).await.map_err(|_| unusable())
        }
        Login::AuthorizedUser(user) => user_token(http, user).await,
        Login::ExternalAccount(account) => federated_token(http, account, credentials).await,
    }
}

/// A builder for a store that is used only to get a token.
fn store_builder() -> GoogleCloudStorageBuilder {
    GoogleCloudStorageBuilder::new()
        .with_bucket_name("unused")
        .with_http_connector(MetadataConnector)
        .with_retry(exchange::few_retries())
}

async fn token_from(builder: GoogleCloudStorageBuilder) -> object_store::Result<Token> {
    let store = builder.build()?;
    let credential = store.credentials().get_credential().await?;
    Ok(Token {
        value: credential.bearer.clone(),
        lifetime: ASSUMED_LIFETIME,
    })
}

async fn user_token(http: &Http, user: AuthorizedUser) -> Result<Token> {
    let url = user
        .token_uri
        .unwrap_or_else(|| Url::parse("https://oauth2.googleapis.com/token").expect("a fixed URL"));
    let fields = [
        ("grant_type", "refresh_token"),
        ("client_id", user.client_id.as_str()),
        ("client_secret", user.client_secret.as_str()),
        ("refresh_token", user.refresh_token.as_str()),
    ];
    exchange::oauth(http, url, &fields).await
}

async fn federated_token(
    http: &Http,
    account: ExternalAccount,
    credentials: &Credentials,
) -> Result<Token> {
    let subject_token = credentials
        .header_value(GOOGLE_SUBJECT_TOKEN)?
        .ok_or_else(unusable)?;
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
        ("subject_token", subject_token),
        ("audience", account.audience.as_str()),
        ("scope", SCOPE),
    ];
    let federated = exchange::oauth(http, account.token_url, &fields).await?;

    let Some(url) = account.service_account_impersonation_url else {
        return Ok(federated);
    };
    // The service account's token lasts an hour, and the federated token lasts no longer than that.
    Ok(Token {
        value: impersonate(http, url, &federated.value).await?,
        lifetime: federated.lifetime,
    })
}

/// Exchanges a federated token for the token of a service account.
async fn impersonate(http: &Http, url: Url, federated: &str) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        access_token: String,
    }

    let mut headers = HeaderMap::new();
    headers.insert(
        AUTHORIZATION,
        secret_header(&format!("Bearer {federated}"))?,
    );
    let body = serde_json::json!({ "scope": [SCOPE] }).to_string();
    let call = exchange::post(url, "application/json", body).signed_by(Arc::new(headers));

    let answer: Answer = exchange::fetch_json(http, &call).await?;
    Ok(answer.access_token)
}
