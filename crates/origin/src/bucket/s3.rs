use std::sync::Arc;

use modelcache_manifest::{Error, Name, Reason, Result, quoted};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use percent_encoding::percent_decode_str;
use reqwest::Method;
use serde::Deserialize;
use url::Url;

use super::{
    Page, below,
    exchange::{self, ASSUMED_LIFETIME, ToMetadata},
    from_xml,
    session::{Granted, Key},
    sts::TokenService,
};
use crate::{
    Credentials, RETRY_RESOLVE_FOR, RetryPolicy,
    credentials::names::*,
    headers,
    http::{Call, Http},
};

const MAX_REGION_BYTES: usize = 255;

fn no_region(region: &str) -> Error {
    Error::invalid_credentials(format!(
        "{} is no region; set {AWS_REGION} to one like us-east-1",
        quoted(region)
    ))
}

/// Other stores name their regions freely. A name only has to fit into a signature's scope.
fn is_region(text: &str) -> bool {
    (1..=MAX_REGION_BYTES).contains(&text.len())
        && text
            .bytes()
            .all(|it| it.is_ascii_graphic() && !b"/,".contains(&it))
}

pub fn aws(service: &str, region: &str) -> Result<Url> {
    let domain = if region.starts_with("cn-") {
        "amazonaws.com.cn"
    } else {
        "amazonaws.com"
    };
    let is_label = region
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let url = Url::parse(&format!("https://{service}.{region}.{domain}")).ok();
    url.filter(|_| is_label).ok_or_else(|| no_region(region))
}

pub fn locate(bucket: &str, region: &str, credentials: &Credentials) -> Result<Url> {
    let scheme = if credentials.flag(S3_USE_HTTPS)? == Some(false) {
        "http"
    } else {
        "https"
    };
    let own = credentials.endpoint(AWS_ENDPOINT_URL_S3, scheme)?;
    // AWS's certificates cover one label, so a name with dots goes in the path.
    let is_virtual = credentials
        .flag(S3_USE_VIRTUAL_BUCKET)?
        .unwrap_or(own.is_none() && bucket.parse::<Name>().is_ok());
    let mut url = own.map_or_else(|| aws("s3", region), Ok)?;
    if !is_virtual {
        return Ok(below(&url, &format!("/{bucket}")));
    }
    let unfit = || {
        Error::invalid_credentials(format!(
            "the bucket cannot be part of the endpoint's name; set {S3_USE_VIRTUAL_BUCKET} to false"
        ))
    };
    let host = format!("{bucket}.{}", url.domain().ok_or_else(unfit)?);
    url.set_host(Some(&host)).map_err(|_| unfit())?;
    Ok(url)
}

/// S3 tells anyone where a bucket is, and refuses a signature for any other region.
pub async fn region(http: &Http, bucket: &str, credentials: &Credentials) -> Result<String> {
    let given = credentials.get(AWS_REGION);
    let guess = given.unwrap_or("us-east-1");
    if !is_region(guess) {
        return Err(no_region(guess));
    }
    let is_aws = credentials.get(AWS_ENDPOINT_URL_S3).is_none();
    if given.is_some() && !is_aws {
        return Ok(guess.into());
    }
    let call = Call {
        method: Method::HEAD,
        is_to_bucket: is_aws,
        ..Call::get(locate(bucket, guess, credentials)?)
    };
    let reply = match RetryPolicy::new(RETRY_RESOLVE_FOR)
        .retry(|| http.send(&call))
        .await
    {
        // An answer to HEAD has no body. The listing's will tell throttling from an outage.
        Err(error) if error.reason == Reason::OriginUnavailable && !is_aws => {
            return Ok(guess.into());
        }
        reply => reply?,
    };
    let told =
        headers::text(reply.response.headers(), "x-amz-bucket-region").filter(|it| is_region(it));
    Ok(told.unwrap_or(guess).into())
}

pub fn page(content: &[u8]) -> Option<Page> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listed {
        is_truncated: bool,
        next_continuation_token: Option<String>,
        encoding_type: Option<String>,
        #[serde(default)]
        contents: Vec<Object>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Object {
        key: String,
        size: u64,
    }
    let listed: Listed = from_xml(content).ok()?;
    let object = |Object { key, size }| match listed.encoding_type.as_deref() {
        Some("url") => Some((
            percent_decode_str(&key.replace('+', " "))
                .decode_utf8()
                .ok()?
                .into(),
            size,
        )),
        _ => Some((key, size)),
    };
    let next = if listed.is_truncated {
        Some(listed.next_continuation_token.filter(|it| !it.is_empty())?)
    } else {
        None
    };
    Some(Page {
        objects: listed
            .contents
            .into_iter()
            .map(object)
            .collect::<Option<_>>()?,
        next,
    })
}

pub async fn key(http: &Http, region: &str, credentials: &Credentials) -> Result<Granted> {
    let mut granted = first_key(http, region, credentials).await?;
    for role in credentials.roles_to_assume()? {
        let Key::Aws(key) = granted.0 else {
            return Err(Error::invalid(
                "a role is to be assumed, but no keys are given to assume it with; give them",
            ));
        };
        granted = TokenService::new(http, region, credentials)?
            .assume_role(key, &role)
            .await?;
    }
    Ok(granted)
}

/// With nothing given it is anonymous: the machine's own identity is never tried unasked.
async fn first_key(http: &Http, region: &str, credentials: &Credentials) -> Result<Granted> {
    let pair = |a, b| match (credentials.word(a)?, credentials.word(b)?) {
        (Some(_), None) | (None, Some(_)) => Err(Error::invalid(format!(
            "{a} and {b} go together; give both"
        ))),
        (a, b) => Ok(a.zip(b)),
    };
    if credentials.flag(S3_ANONYMOUS)? == Some(true) {
        return Ok((Key::Anonymous, None));
    }
    if let Some((id, secret)) = pair(AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)? {
        let token = credentials.word(AWS_SESSION_TOKEN)?.map(String::from);
        return Ok((
            Key::Aws(Arc::new(AwsCredential {
                key_id: id.into(),
                secret_key: secret.into(),
                token,
            })),
            None,
        ));
    }
    if let Some((role, token)) = pair(AWS_ROLE_ARN, AWS_WEB_IDENTITY_TOKEN)? {
        return TokenService::new(http, region, credentials)?
            .assume_role_with_web_identity(role, token)
            .await;
    }
    if credentials.flag(INSTANCE_IDENTITY)? == Some(true) {
        of_instance().await
    } else {
        Ok((Key::Anonymous, None))
    }
}

/// An EC2 instance's role, or a container's on ECS or EKS.
async fn of_instance() -> Result<Granted> {
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name("unused")
        .with_http_connector(ToMetadata)
        .with_retry(exchange::few_retries());
    for (variable, key) in [
        (
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            AmazonS3ConfigKey::MetadataEndpoint,
        ),
        (
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
            AmazonS3ConfigKey::ContainerCredentialsRelativeUri,
        ),
        (
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            AmazonS3ConfigKey::ContainerCredentialsFullUri,
        ),
        (
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            AmazonS3ConfigKey::ContainerAuthorizationTokenFile,
        ),
    ] {
        if let Ok(value) = std::env::var(variable) {
            builder = builder.with_config(key, value.trim_end_matches('/'));
        }
    }
    let key = async { builder.build()?.credentials().get_credential().await };
    Ok((
        Key::Aws(key.await.map_err(exchange::no_instance_identity)?),
        ASSUMED_LIFETIME,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aws_gets_the_bucket_in_its_host_and_any_other_endpoint_in_its_path() {
        let at = |bucket, settings: &[(&str, &str)]| {
            let credentials = settings
                .iter()
                .fold(Credentials::default(), |all, (name, value)| {
                    all.with(name, value)
                });
            locate(bucket, "eu-west-1", &credentials)
                .unwrap()
                .to_string()
        };
        assert_eq!(at("b", &[]), "https://b.s3.eu-west-1.amazonaws.com/");
        assert_eq!(at("a.b", &[]), "https://s3.eu-west-1.amazonaws.com/a.b");
        assert_eq!(
            at("b", &[("S3_ENDPOINT", "minio:9000/"), (S3_USE_HTTPS, "0")]),
            "http://minio:9000/b"
        );
        assert_eq!(
            at(
                "b",
                &[
                    ("AWS_ENDPOINT_URL", "https://r2.dev"),
                    (S3_USE_VIRTUAL_BUCKET, "True")
                ]
            ),
            "https://b.r2.dev/"
        );
    }
}
