//! AWS's token service, which trades an identity's token, or one key, for the key of a role.

use std::{sync::Arc, time::SystemTime};

use modelcache_manifest::{Error, Reason, Result};
use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    client::HttpRequest,
};
use serde::Deserialize;
use url::Url;

use super::{
    exchange::{self, ASSUMED_LIFETIME},
    from_xml, s3,
    session::{Granted, Key},
};
use crate::{
    Credentials,
    credentials::{Role, names::AWS_ENDPOINT_URL_STS},
    http::{Call, Http},
    signer::Signer,
};

const VERSION: (&str, &str) = ("Version", "2011-06-15");
const SESSION_NAME: &str = "modelcache";

pub struct TokenService<'a> {
    http: &'a Http,
    url: Url,
    region: &'a str,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "AssumeRoleWithWebIdentityResult", alias = "AssumeRoleResult")]
    outcome: Outcome,
}

#[derive(Deserialize)]
struct Outcome {
    #[serde(rename = "Credentials")]
    keys: Keys,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

impl<'a> TokenService<'a> {
    pub fn new(http: &'a Http, region: &'a str, credentials: &Credentials) -> Result<Self> {
        let url = credentials
            .endpoint(AWS_ENDPOINT_URL_STS, "https")?
            .map_or_else(|| s3::aws("sts", region), Ok)?;
        Ok(Self { http, url, region })
    }

    pub async fn assume_role_with_web_identity(&self, role: &str, token: &str) -> Result<Granted> {
        let fields = [
            ("Action", "AssumeRoleWithWebIdentity"),
            VERSION,
            ("RoleSessionName", SESSION_NAME),
            ("RoleArn", role),
            ("WebIdentityToken", token),
        ];
        self.exchange(exchange::form(self.url.clone(), &fields))
            .await
    }

    pub async fn assume_role(&self, key: Arc<AwsCredential>, role: &Role) -> Result<Granted> {
        let mut fields = vec![
            ("Action", "AssumeRole"),
            VERSION,
            (
                "RoleSessionName",
                role.session_name.as_deref().unwrap_or(SESSION_NAME),
            ),
            ("RoleArn", &role.arn),
        ];
        fields.extend(role.external_id.as_deref().map(|id| ("ExternalId", id)));
        let signer = FormSigner {
            key,
            region: self.region.into(),
        };
        self.exchange(exchange::form(self.url.clone(), &fields).signed_by(Arc::new(signer)))
            .await
    }

    async fn exchange(&self, call: Call) -> Result<Granted> {
        let answer = from_xml::<Answer>(&self.http.fetch(&call, exchange::refusal).await?.1[..]);
        let fits_a_header = |keys: &Keys| {
            keys.access_key_id
                .bytes()
                .chain(keys.session_token.bytes())
                .all(|it| it.is_ascii_graphic())
        };
        let keys = answer
            .ok()
            .map(|it| it.outcome.keys)
            .filter(fits_a_header)
            .ok_or_else(|| exchange::unreadable(&call))?;
        let lifetime = humantime::parse_rfc3339(&keys.expiration)
            .ok()
            .and_then(|end| end.duration_since(SystemTime::now()).ok());
        let token = Some(keys.session_token).filter(|token| !token.is_empty());
        let key = AwsCredential {
            key_id: keys.access_key_id,
            secret_key: keys.secret_access_key,
            token,
        };
        Ok((Key::Aws(Arc::new(key)), lifetime.or(ASSUMED_LIFETIME)))
    }
}

struct FormSigner {
    key: Arc<AwsCredential>,
    region: String,
}

#[async_trait::async_trait]
impl Signer for FormSigner {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        let failed = || {
            Error::new(
                Reason::Internal,
                "a request to the token service cannot be signed",
            )
        };
        let form = request
            .body()
            .and_then(|body| body.as_bytes())
            .unwrap_or_default();
        let mut signed = HttpRequest::new(form.to_vec().into());
        *signed.method_mut() = request.method().clone();
        *signed.headers_mut() = request.headers().clone();
        *signed.uri_mut() = request.url().as_str().parse().map_err(|_| failed())?;
        AwsAuthorizer::new(&self.key, "sts", &self.region)
            .try_authorize(&mut signed, None)
            .map_err(|_| failed())?;
        *request.headers_mut() = signed.into_parts().0.headers;
        Ok(())
    }
}
