//! Calls AWS's token service, which exchanges an identity token or a key for the key of a role.

use std::{sync::Arc, time::SystemTime};

use modelcache_manifest::{Error, Reason, Result};
use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    client::HttpRequest,
};
use serde::Deserialize;
use url::Url;

use super::{
    address::aws_endpoint,
    exchange::{self, ASSUMED_LIFETIME},
    key::{IssuedKey, Key},
};
use crate::{
    Credentials,
    credentials::{Role, names::AWS_ENDPOINT_URL_STS},
    http::{Call, Expected, Http},
    signer::Signer,
    xml::from_xml,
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
    result: AssumedRole,
}

#[derive(Deserialize)]
struct AssumedRole {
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

impl Keys {
    /// Whether the values that requests carry in headers are valid there.
    fn fit_in_headers(&self) -> bool {
        self.access_key_id
            .bytes()
            .chain(self.session_token.bytes())
            .all(|byte| byte.is_ascii_graphic())
    }
}

impl<'a> TokenService<'a> {
    pub fn new(http: &'a Http, region: &'a str, credentials: &Credentials) -> Result<Self> {
        let url = match credentials.endpoint(AWS_ENDPOINT_URL_STS, "https")? {
            Some(endpoint) => endpoint,
            None => aws_endpoint("sts", region)?,
        };
        Ok(Self { http, url, region })
    }

    pub async fn assume_role_with_web_identity(
        &self,
        role: &str,
        token: &str,
    ) -> Result<IssuedKey> {
        let fields = [
            ("Action", "AssumeRoleWithWebIdentity"),
            VERSION,
            ("RoleSessionName", SESSION_NAME),
            ("RoleArn", role),
            ("WebIdentityToken", token),
        ];
        let call = exchange::post_form(self.url.clone(), &fields);
        self.request_key(call).await
    }

    pub async fn assume_role(&self, key: Arc<AwsCredential>, role: &Role) -> Result<IssuedKey> {
        let session_name = role.session_name.as_deref().unwrap_or(SESSION_NAME);
        let mut fields = vec![
            ("Action", "AssumeRole"),
            VERSION,
            ("RoleSessionName", session_name),
            ("RoleArn", &role.arn),
        ];
        if let Some(id) = role.external_id.as_deref() {
            fields.push(("ExternalId", id));
        }

        let signer = FormSigner {
            key,
            region: self.region.into(),
        };
        let call = exchange::post_form(self.url.clone(), &fields).signed_by(Arc::new(signer));
        self.request_key(call).await
    }

    async fn request_key(&self, call: Call) -> Result<IssuedKey> {
        let content = self
            .http
            .fetch(&call, Expected::Small, exchange::refusal)
            .await?
            .content;
        let keys = match from_xml::<Answer>(&content) {
            Ok(answer) if answer.result.keys.fit_in_headers() => answer.result.keys,
            _ => return Err(exchange::unreadable(&call)),
        };

        let lifetime = humantime::parse_rfc3339(&keys.expiration)
            .ok()
            .and_then(|expires_at| expires_at.duration_since(SystemTime::now()).ok());
        let token = Some(keys.session_token).filter(|token| !token.is_empty());
        let key = AwsCredential {
            key_id: keys.access_key_id,
            secret_key: keys.secret_access_key,
            token,
        };
        Ok(IssuedKey {
            key: Key::Aws(Arc::new(key)),
            lifetime: lifetime.or(ASSUMED_LIFETIME),
        })
    }
}

/// Signs a request to the token service, including the form in its body.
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
