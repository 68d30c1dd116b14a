//! Reads the Hub's endpoint from the credentials, and gives the token to that endpoint only.

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::{Error, Result};
use percent_encoding::percent_decode_str;
use reqwest::header::HeaderValue;
use url::Url;

use crate::{
    Credentials,
    credentials::names::{HF_ENDPOINT as ENDPOINT, HF_TOKEN as TOKEN},
    signer::secret_header,
};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

impl Credentials {
    /// The Hub's endpoint without its user and password, which are not part of a model's identity.
    pub(crate) fn hub_endpoint(&self) -> Result<Url> {
        let mut url = self.endpoint_as_given()?;
        let _ = url.set_username("");
        let _ = url.set_password(None);
        Ok(url)
    }

    fn endpoint_as_given(&self) -> Result<Url> {
        let text = self.get(ENDPOINT).unwrap_or(DEFAULT_ENDPOINT);
        match Url::parse(text.trim_end_matches('/')) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
            _ => Err(Error::invalid_credentials(format!(
                "{ENDPOINT} is not a URL; write it like {DEFAULT_ENDPOINT}"
            ))),
        }
    }

    /// The `Authorization` header, if the credentials are meant for `endpoint`. A pin may name
    /// another endpoint than the credentials now do.
    pub(crate) fn hub_authorization(&self, endpoint: &Url) -> Result<Option<HeaderValue>> {
        let given = self.endpoint_as_given()?;
        let token = self.header_value(TOKEN)?;
        if given.origin() != endpoint.origin() {
            return Ok(None);
        }

        let value = if !given.username().is_empty() || given.password().is_some() {
            basic_authorization(&given)
        } else if let Some(token) = token {
            format!("Bearer {token}")
        } else {
            return Ok(None);
        };
        secret_header(&value).map(Some)
    }
}

fn basic_authorization(url: &Url) -> String {
    let escaped = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let login: Vec<u8> = percent_decode_str(&escaped).collect();
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_goes_only_to_the_endpoint_in_the_same_credentials() {
        let credentials = Credentials::new([
            (TOKEN.into(), "t\r\n".into()),
            (ENDPOINT.into(), "https://a/hub/".into()),
        ]);
        let header = |endpoint: &str| {
            credentials
                .hub_authorization(&endpoint.parse().unwrap())
                .unwrap()
        };
        assert_eq!(header("https://a/hub").unwrap(), "Bearer t");
        assert_eq!(header("https://b/hub"), None);
        assert_eq!(header("http://a/hub"), None);
    }

    #[test]
    fn a_password_in_the_endpoint_is_a_credential_and_no_part_of_the_address() {
        let credentials = Credentials::new([(ENDPOINT.into(), "https://me:p%40ss@a/hub".into())]);
        let endpoint = credentials.hub_endpoint().unwrap();
        assert_eq!(endpoint.as_str(), "https://a/hub");
        assert_eq!(
            credentials.hub_authorization(&endpoint).unwrap().unwrap(),
            "Basic bWU6cEBzcw=="
        );
    }
}
