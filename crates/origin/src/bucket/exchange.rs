//! Getting a key from a cloud's token service, or from the machine that we run on.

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
    header::{CONTENT_TYPE, HeaderValue},
};
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use super::session::{Granted, Key};
use crate::http::{Call, Http, Reply, host, misbehaved};

/// object_store does not say when its keys run out. They last longer than this.
pub const ASSUMED_LIFETIME: Option<Duration> = Some(Duration::from_secs(300));

pub fn post(url: Url, kind: &'static str, body: String) -> Call {
    let headers = [(CONTENT_TYPE, HeaderValue::from_static(kind))]
        .into_iter()
        .collect();
    Call {
        method: Method::POST,
        headers,
        body: Some(body),
        ..Call::get(url)
    }
}

pub fn form(url: Url, fields: &[(&str, &str)]) -> Call {
    let body = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(fields)
        .finish();
    post(url, "application/x-www-form-urlencoded", body)
}

pub fn refusal(reply: &Reply) -> Error {
    let remedy = match &reply.said {
        said if said.mentions("expired") => "the credentials have expired: give new ones",
        _ => "check the credentials, and that the cloud's role trusts this identity",
    };
    let message = format!(
        "{} gives no key for this identity ({}); {remedy}",
        host(&reply.url),
        reply.answer()
    );
    Error::new(Reason::AccessDenied, message)
}

/// What could not be read is not shown, since it may hold a key.
pub async fn json<T: DeserializeOwned>(http: &Http, call: &Call) -> Result<T> {
    serde_json::from_slice(&http.fetch(call, refusal).await?.1).map_err(|_| unreadable(call))
}

pub fn unreadable(call: &Call) -> Error {
    misbehaved(&call.url, "does not answer as a token service does")
}

/// The token, and how long it lasts.
pub async fn oauth(
    http: &Http,
    url: Url,
    fields: &[(&str, &str)],
) -> Result<(String, Option<Duration>)> {
    #[derive(Deserialize)]
    struct Answer {
        access_token: String,
        expires_in: Option<u64>,
    }
    let Answer {
        access_token,
        expires_in,
    } = json(http, &form(url, fields)).await?;
    Ok((
        access_token,
        expires_in.map(Duration::from_secs).or(ASSUMED_LIFETIME),
    ))
}

pub(super) fn bearer((token, lifetime): (String, Option<Duration>)) -> Granted {
    (Key::Bearer(token), lifetime)
}

pub fn no_instance_identity(error: object_store::Error) -> Error {
    Error::new(
        Reason::AccessDenied,
        format!(
            "this machine's own identity gives no key ({error}); attach one, or give credentials"
        ),
    )
}

pub fn few_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 2,
        ..RetryConfig::default()
    }
}

/// The one way to a metadata service: past the proxy and the guard. No source or Secret has a say in where it leads.
#[derive(Debug)]
pub struct ToMetadata;

impl HttpConnector for ToMetadata {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Self))
    }
}

#[async_trait::async_trait]
impl HttpService for ToMetadata {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let exchange = async {
            let builder = reqwest::Client::builder()
                .tls_backend_preconfigured(crate::roots::client_config(None)?);
            let client = builder.no_proxy().timeout(Duration::from_secs(3)).build()?;
            let response = client
                .execute(
                    request
                        .map(|body| body.as_bytes().cloned().unwrap_or_default())
                        .try_into()?,
                )
                .await?;
            let status = response.status();
            let mut answer = HttpResponse::new(response.bytes().await?.into());
            *answer.status_mut() = status;
            Ok(answer)
        };
        exchange
            .await
            .map_err(|error| HttpError::new_boxed(HttpErrorKind::Connect, error))
    }
}
