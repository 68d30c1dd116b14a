//! Gets a key from a cloud's token service, or from this machine's metadata service.

use std::time::Duration;

use modelcache_manifest::{Error, Reason, Result};
use object_store::{
    ClientOptions, RetryConfig,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    },
};
use reqwest::{
    Method,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use crate::{
    failure::{host, misbehaved},
    http::{Call, Expected, Http, Reply},
    roots,
};

/// The lifetime of a key whose expiry is unknown. object_store does not say when its keys expire,
/// but they last longer than this.
pub const ASSUMED_LIFETIME: Option<Duration> = Some(Duration::from_secs(300));
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);

/// An OAuth access token.
pub struct Token {
    pub value: String,
    pub lifetime: Option<Duration>,
}

pub fn post(url: Url, content_type: &'static str, body: String) -> Call {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    Call {
        method: Method::POST,
        headers,
        body: Some(body),
        ..Call::get(url)
    }
}

pub fn post_form(url: Url, fields: &[(&str, &str)]) -> Call {
    let body = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(fields)
        .finish();
    post(url, "application/x-www-form-urlencoded", body)
}

/// Turns a token service's unsuccessful reply into an error with a remedy.
pub fn refusal(reply: &Reply) -> Error {
    let remedy = if reply.explanation.mentions("expired") {
        "the credentials have expired: give new ones"
    } else {
        "check the credentials, and that the cloud's role trusts this identity"
    };
    let message = format!(
        "{} gives no key for this identity ({}); {remedy}",
        host(&reply.url),
        reply.answer()
    );
    Error::new(Reason::AccessDenied, message)
}

pub async fn fetch_json<T: DeserializeOwned>(http: &Http, call: &Call) -> Result<T> {
    let content = http.fetch(call, Expected::Small, refusal).await?.content;
    serde_json::from_slice(&content).map_err(|_| unreadable(call))
}

/// The error for a response that cannot be parsed. It omits the response, which may hold a key.
pub fn unreadable(call: &Call) -> Error {
    misbehaved(&call.url, "does not answer as a token service does")
}

/// Posts `fields` to an OAuth token endpoint.
pub async fn oauth(http: &Http, url: Url, fields: &[(&str, &str)]) -> Result<Token> {
    #[derive(Deserialize)]
    struct Answer {
        access_token: String,
        expires_in: Option<u64>,
    }

    let answer: Answer = fetch_json(http, &post_form(url, fields)).await?;
    Ok(Token {
        value: answer.access_token,
        lifetime: answer
            .expires_in
            .map(Duration::from_secs)
            .or(ASSUMED_LIFETIME),
    })
}

pub fn no_instance_identity(error: object_store::Error) -> Error {
    let message = format!(
        "this machine's own identity gives no key ({error}); attach one, or give credentials"
    );
    Error::new(Reason::AccessDenied, message)
}

pub fn few_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 2,
        ..RetryConfig::default()
    }
}

/// The only client that calls a metadata service. It bypasses the proxy and the egress policy,
/// which is safe because no source or Secret can influence the address.
#[derive(Debug)]
pub struct MetadataConnector;

impl HttpConnector for MetadataConnector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Self))
    }
}

#[async_trait::async_trait]
impl HttpService for MetadataConnector {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        send_directly(request)
            .await
            .map_err(|error| HttpError::new_boxed(HttpErrorKind::Connect, error))
    }
}

async fn send_directly(
    request: HttpRequest,
) -> Result<HttpResponse, Box<dyn std::error::Error + Send + Sync>> {
    let client = reqwest::Client::builder()
        .tls_backend_preconfigured(roots::client_config(None)?)
        .no_proxy()
        .timeout(METADATA_TIMEOUT)
        .build()?;
    let request = request.map(|body| body.as_bytes().cloned().unwrap_or_default());
    let response = client.execute(request.try_into()?).await?;

    let status = response.status();
    let mut converted = HttpResponse::new(response.bytes().await?.into());
    *converted.status_mut() = status;
    Ok(converted)
}
