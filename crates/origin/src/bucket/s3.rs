//! S3 and compatible stores: a bucket's address and region, its listing format, and its
//! credentials.

use std::sync::Arc;

use modelcache_manifest::{Error, Name, Reason, Result};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use percent_encoding::percent_decode_str;
use reqwest::Method;
use serde::Deserialize;
use url::Url;

use super::{
    address::{aws_endpoint, invalid_region, join_url},
    answers::Page,
    exchange::{self, ASSUMED_LIFETIME, MetadataConnector},
    key::{IssuedKey, Key},
    sts::TokenService,
};
use crate::{
    Credentials, RetryPolicy,
    credentials::names::*,
    headers,
    http::{Call, Http},
    retry::RETRY_RESOLVE_FOR,
    xml::from_xml,
};

const MAX_REGION_BYTES: usize = 255;

/// Accepts any name that fits into a signature's scope, since other stores than AWS name their
/// regions freely.
fn is_region(text: &str) -> bool {
    (1..=MAX_REGION_BYTES).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !b"/,".contains(&byte))
}

pub fn locate(bucket: &str, region: &str, credentials: &Credentials) -> Result<Url> {
    let scheme = if credentials.flag(S3_USE_HTTPS)? == Some(false) {
        "http"
    } else {
        "https"
    };
    let custom_endpoint = credentials.endpoint(AWS_ENDPOINT_URL_S3, scheme)?;
    // AWS's certificates cover one label, so a name with dots goes in the path.
    let is_virtual_hosted = credentials
        .flag(S3_USE_VIRTUAL_BUCKET)?
        .unwrap_or(custom_endpoint.is_none() && bucket.parse::<Name>().is_ok());

    let mut url = match custom_endpoint {
        Some(endpoint) => endpoint,
        None => aws_endpoint("s3", region)?,
    };
    if !is_virtual_hosted {
        return Ok(join_url(&url, &format!("/{bucket}")));
    }

    let invalid_host = || {
        Error::invalid_credentials(format!(
            "the bucket cannot be part of the endpoint's name; set {S3_USE_VIRTUAL_BUCKET} to false"
        ))
    };
    let host = format!("{bucket}.{}", url.domain().ok_or_else(invalid_host)?);
    url.set_host(Some(&host)).map_err(|_| invalid_host())?;
    Ok(url)
}

/// Asks for the bucket's region, which S3 tells anyone. It refuses a signature for any other.
pub async fn find_region(http: &Http, bucket: &str, credentials: &Credentials) -> Result<String> {
    let given = credentials.get(AWS_REGION);
    let guess = given.unwrap_or("us-east-1");
    if !is_region(guess) {
        return Err(invalid_region(guess));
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
    let outcome = RetryPolicy::new(RETRY_RESOLVE_FOR)
        .retry(|| http.send(&call))
        .await;
    let reply = match outcome {
        Ok(reply) => reply,
        // Go on with the guess. A response to HEAD has no body, so only the listing's response can
        // tell throttling from an outage.
        Err(error) if error.reason == Reason::OriginUnavailable && !is_aws => {
            return Ok(guess.into());
        }
        Err(error) => return Err(error),
    };

    let stated = headers::text(reply.response.headers(), "x-amz-bucket-region")
        .filter(|region| is_region(region));
    Ok(stated.unwrap_or(guess).into())
}

pub fn parse_page(content: &[u8]) -> Option<Page> {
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
    let is_url_encoded = listed.encoding_type.as_deref() == Some("url");
    let mut objects = Vec::new();
    for Object { mut key, size } in listed.contents {
        if is_url_encoded {
            let escaped = key.replace('+', " ");
            key = percent_decode_str(&escaped)
                .decode_utf8()
                .ok()?
                .into_owned();
        }
        objects.push((key, size));
    }

    let next_token = if listed.is_truncated {
        Some(
            listed
                .next_continuation_token
                .filter(|token| !token.is_empty())?,
        )
    } else {
        None
    };
    Some(Page {
        objects,
        next_token,
    })
}

/// Gets the first key, and then assumes each configured role with the key of the one before.
pub async fn obtain_key(http: &Http, region: &str, credentials: &Credentials) -> Result<IssuedKey> {
    let mut issued = first_key(http, region, credentials).await?;
    for role in credentials.roles_to_assume()? {
        let Key::Aws(key) = issued.key else {
            return Err(Error::invalid(
                "a role is to be assumed, but no keys are given to assume it with; give them",
            ));
        };
        issued = TokenService::new(http, region, credentials)?
            .assume_role(key, &role)
            .await?;
    }
    Ok(issued)
}

/// Uses the first that is given of a key pair, a web identity, and the machine's own identity. With
/// none of them, requests are anonymous: the machine's identity is used only if that is asked for.
async fn first_key(http: &Http, region: &str, credentials: &Credentials) -> Result<IssuedKey> {
    if credentials.flag(S3_ANONYMOUS)? == Some(true) {
        return Ok(IssuedKey::permanent(Key::Anonymous));
    }

    if let Some((id, secret)) =
        both_or_neither(credentials, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)?
    {
        let key = AwsCredential {
            key_id: id.into(),
            secret_key: secret.into(),
            token: credentials
                .header_value(AWS_SESSION_TOKEN)?
                .map(String::from),
        };
        return Ok(IssuedKey::permanent(Key::Aws(Arc::new(key))));
    }

    if let Some((role, token)) = both_or_neither(credentials, AWS_ROLE_ARN, AWS_WEB_IDENTITY_TOKEN)?
    {
        return TokenService::new(http, region, credentials)?
            .assume_role_with_web_identity(role, token)
            .await;
    }

    if credentials.flag(INSTANCE_IDENTITY)? == Some(true) {
        let key = instance_key()
            .await
            .map_err(exchange::no_instance_identity)?;
        return Ok(IssuedKey {
            key: Key::Aws(key),
            lifetime: ASSUMED_LIFETIME,
        });
    }
    Ok(IssuedKey::permanent(Key::Anonymous))
}

/// The values of two variables that must be given together.
fn both_or_neither<'a>(
    credentials: &'a Credentials,
    first: &str,
    second: &str,
) -> Result<Option<(&'a str, &'a str)>> {
    let first_value = credentials.header_value(first)?;
    let second_value = credentials.header_value(second)?;
    if first_value.is_some() != second_value.is_some() {
        return Err(Error::invalid(format!(
            "{first} and {second} go together; give both"
        )));
    }
    Ok(first_value.zip(second_value))
}

/// Asks for the key of an EC2 instance's role, or of a container's role on ECS or EKS.
async fn instance_key() -> object_store::Result<Arc<AwsCredential>> {
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name("unused")
        .with_http_connector(MetadataConnector)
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

    let store = builder.build()?;
    store.credentials().get_credential().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aws_gets_the_bucket_in_its_host_and_any_other_endpoint_in_its_path() {
        let url_of = |bucket, settings: &[(&str, &str)]| {
            let mut credentials = Credentials::default();
            for (name, value) in settings {
                credentials = credentials.with(name, value);
            }
            locate(bucket, "eu-west-1", &credentials)
                .unwrap()
                .to_string()
        };
        assert_eq!(url_of("b", &[]), "https://b.s3.eu-west-1.amazonaws.com/");
        assert_eq!(url_of("a.b", &[]), "https://s3.eu-west-1.amazonaws.com/a.b");
        assert_eq!(
            url_of("b", &[("S3_ENDPOINT", "minio:9000/"), (S3_USE_HTTPS, "0")]),
            "http://minio:9000/b"
        );
        assert_eq!(
            url_of(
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
