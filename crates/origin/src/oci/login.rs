//! Authenticates the requests to one repository, with a login from a Docker config.
//!
//! Requests carry no credentials until the registry refuses one. Its `WWW-Authenticate` challenge
//! then says whether to send the login itself, or to exchange the login for a bearer token.
//! Concurrent requests share the result, and only one of them logs in at a time.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::{Error, ImageSource, Result};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::sync::Mutex;
use url::{Position, Url};

use super::refusal::refusal;
use crate::{
    Credentials,
    bucket::exchange,
    credentials::names::DOCKER_CONFIG_JSON,
    failure::misbehaved,
    headers,
    http::{Call, Expected, Http},
    signer::{Signer, secret_header},
};

/// If a token younger than this is refused without a challenge, the cause is not its expiry.
const MIN_AGE_TO_EXPIRE: Duration = Duration::from_secs(1);

/// The part of a Docker config that holds logins.
#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    auths: BTreeMap<String, Map<String, Value>>,
}

/// One entry of `auths` in a Docker config. A missing field is empty.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct AuthEntry {
    /// `user:password`, in Base64.
    auth: String,
    username: String,
    password: String,
    /// An OAuth refresh token.
    identitytoken: String,
}

impl AuthEntry {
    /// Reads the fields that hold text. Their names may have any case, as Go's JSON parser allows.
    fn from_fields(fields: Map<String, Value>) -> Option<Self> {
        let text_fields: Map<String, Value> = fields
            .into_iter()
            .filter(|(_, value)| value.as_str().is_some_and(|text| !text.is_empty()))
            .map(|(name, value)| (name.to_ascii_lowercase(), value))
            .collect();
        serde_json::from_value(Value::Object(text_fields)).ok()
    }

    fn has_login(&self) -> bool {
        !self.auth.is_empty() || !self.username.is_empty() || !self.identitytoken.is_empty()
    }

    /// Returns the `Authorization` header for basic authentication, if the entry names a user.
    fn basic_header(&self) -> Result<Option<HeaderValue>> {
        let auth = self.auth.trim();
        let pair = if !auth.is_empty() {
            // The pair is encoded again, because `echo user:password | base64` adds a newline.
            match BASE64_STANDARD.decode(auth) {
                Ok(decoded) => BASE64_STANDARD.encode(decoded.trim_ascii_end()),
                Err(_) => auth.to_owned(),
            }
        } else if !self.username.is_empty() {
            BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password))
        } else {
            return Ok(None);
        };
        secret_header(&format!("Basic {pair}")).map(Some)
    }
}

/// How closely a key of `auths` matches a repository. The fields are compared in this order, and
/// the greatest value wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Specificity {
    path_length: usize,
    is_exact_host: bool,
}

/// Returns how closely a key of `auths` matches the repository, or `None` if it does not match.
fn match_key(key: &str, registry: &str, repository: &str) -> Option<Specificity> {
    let address = key.rsplit("://").next()?.trim_end_matches('/');
    let (host, path) = match address.split_once('/') {
        // These paths are versions of the registry's API, not repositories.
        Some((host, "v1" | "v2")) => (host, ""),
        Some((host, path)) => (host, path),
        None => (address, ""),
    };

    let registry_domain = registry.split_once('.').map(|(_, domain)| domain);
    let is_wildcard_match = host
        .strip_prefix("*.")
        .is_some_and(|domain| registry_domain == Some(domain));
    let is_same_host = ImageSource::registry_named(host) == ImageSource::registry_named(registry);
    if !is_wildcard_match && !is_same_host {
        return None;
    }

    let is_below_path = format!("{repository}/").starts_with(&format!("{path}/"));
    if !path.is_empty() && !is_below_path {
        return None;
    }
    Some(Specificity {
        path_length: path.len(),
        is_exact_host: !is_wildcard_match,
    })
}

/// Returns the registry's entry whose key covers the longest part of the repository's path. The
/// entry is empty if the config has no login for the repository.
fn entry_for(config: &str, registry: &str, repository: &str) -> Result<AuthEntry> {
    let config: Config = serde_json::from_str(config).map_err(|error| {
        Error::invalid_credentials(format!(
            "the Docker config is malformed at line {}; log in again to write it anew",
            error.line()
        ))
    })?;

    let mut candidates = Vec::new();
    for (key, fields) in config.auths {
        if let Some(specificity) = match_key(&key, registry, repository)
            && let Some(entry) = AuthEntry::from_fields(fields)
            && entry.has_login()
        {
            candidates.push((specificity, entry));
        }
    }

    let best = candidates
        .into_iter()
        .max_by_key(|(specificity, _)| *specificity);
    Ok(best.map(|(_, entry)| entry).unwrap_or_default())
}

/// Signs the requests to one repository.
pub struct Login {
    http: Arc<Http>,
    /// The repository's URL in the registry's API.
    url: Url,
    credentials: Credentials,
    grant: Mutex<Option<Grant>>,
}

/// The result of the latest login.
struct Grant {
    /// The value of the `Authorization` header.
    header: HeaderValue,
    /// The challenge that the header answers.
    challenge: String,
    obtained_at: Instant,
}

impl Login {
    pub fn new(http: Arc<Http>, url: &Url, credentials: &Credentials) -> Self {
        Self {
            http,
            url: url.clone(),
            credentials: credentials.clone(),
            grant: Mutex::default(),
        }
    }

    fn repository_name(&self) -> &str {
        self.url.path().trim_start_matches("/v2/")
    }

    /// Returns the `Authorization` header that answers a challenge. It is `None` if the challenge
    /// needs a user and a password, and the Docker config has none.
    async fn answer_challenge(
        &self,
        challenge: &str,
        credentials: &Credentials,
    ) -> Result<Option<HeaderValue>> {
        let config = credentials.get(DOCKER_CONFIG_JSON).unwrap_or("{}");
        let registry = &self.url[Position::BeforeHost..Position::AfterPort];
        let entry = entry_for(config, registry, self.repository_name())?;

        let is_bearer = challenge.to_ascii_lowercase().starts_with("bearer ");
        if !is_bearer {
            return entry.basic_header();
        }

        let call = self.token_call(challenge, &entry)?;
        let content = self
            .http
            .fetch(&call, Expected::Small, refusal)
            .await?
            .content;
        let answer: Value = serde_json::from_slice(&content).unwrap_or_default();
        let token = answer["token"]
            .as_str()
            .or(answer["access_token"].as_str())
            .ok_or_else(|| exchange::unreadable(&call))?;
        secret_header(&format!("Bearer {token}")).map(Some)
    }

    /// Builds the request for a token that may pull from the repository.
    fn token_call(&self, challenge: &str, entry: &AuthEntry) -> Result<Call> {
        // The token service may use plain HTTP only if the registry does.
        let mut realm = headers::parameter(challenge, "realm")
            .and_then(|realm| Url::parse(realm).ok())
            .filter(|realm| ["https", self.url.scheme()].contains(&realm.scheme()))
            .ok_or_else(|| misbehaved(&self.url, "names no safe place to log in"))?;

        let scope = format!("repository:{}:pull", self.repository_name());
        let mut fields = Vec::new();
        if let Some(service) = headers::parameter(challenge, "service") {
            fields.push(("service", service));
        }
        fields.push(("scope", scope.as_str()));

        if !entry.identitytoken.is_empty() {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "modelcache"),
                ("refresh_token", entry.identitytoken.as_str()),
            ]);
            return Ok(exchange::post_form(realm, &fields));
        }

        realm.query_pairs_mut().extend_pairs(fields);
        let mut login_headers = HeaderMap::new();
        if let Some(basic) = entry.basic_header()? {
            login_headers.insert(AUTHORIZATION, basic);
        }
        Ok(Call::get(realm).signed_by(Arc::new(login_headers)))
    }
}

#[async_trait::async_trait]
impl Signer for Login {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        let grant = self.grant.lock().await;
        if let Some(grant) = grant.as_ref() {
            request
                .headers_mut()
                .insert(AUTHORIZATION, grant.header.clone());
        }
        Ok(())
    }

    /// Logs in. A large download does this many times, since a registry's token lasts only minutes.
    async fn refresh(&self, response_headers: &HeaderMap, signed_at: Instant) -> Result<bool> {
        let mut grant = self.grant.lock().await;
        let challenge = match (headers::text(response_headers, "www-authenticate"), &*grant) {
            // Another request has logged in since this one was signed.
            (_, Some(grant)) if grant.obtained_at > signed_at => return Ok(true),
            (Some(challenge), _) => challenge.to_owned(),
            // ECR answers an expired token with a 403 that has no challenge.
            (None, Some(grant)) if grant.obtained_at.elapsed() >= MIN_AGE_TO_EXPIRE => {
                grant.challenge.clone()
            }
            (None, _) => return Ok(false),
        };

        // The Docker config may have changed since the last login. If it cannot be loaded again,
        // the original one is used.
        let mut credentials = self.credentials.clone();
        if grant.is_some()
            && let Ok(renewed) = self.credentials.renewed().await
        {
            credentials = renewed;
        }

        let header = self.answer_challenge(&challenge, &credentials).await?;
        *grant = header.map(|header| Grant {
            header,
            challenge,
            obtained_at: Instant::now(),
        });
        Ok(grant.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_to_its_own_registry_and_the_longest_path_wins() {
        let config = r#"{
            "auths": {
                "https://index.docker.io/v1/": {"username": "hub"},
                "quay.io": {"username": "any"},
                "quay.io/team": {"username": "team"},
                "http://reg:5000": {"username": "port"}
            },
            "credsStore": "desktop"
        }"#;
        let user = |registry, repository| entry_for(config, registry, repository).unwrap().username;

        assert_eq!(user("registry-1.docker.io", "a/b"), "hub");
        assert_eq!(user("quay.io", "team/m"), "team");
        assert_eq!(user("quay.io", "teams/m"), "any");
        assert_eq!(user("reg:5000", "m"), "port");
        assert_eq!(user("reg", "m"), "");
        assert_eq!(user("quay.io.evil.com", "m"), "");
    }

    #[test]
    fn an_empty_entry_never_hides_a_login_and_a_wildcard_covers_one_level() {
        let user = |auths: &str| {
            let config = format!(r#"{{"auths": {{{auths}}}}}"#);
            entry_for(&config, "r.example.test", "m").unwrap().username
        };

        let with_empty_entry =
            r#""http://r.example.test": {"Username": "me", "auth": null}, "r.example.test": {}"#;
        assert_eq!(user(with_empty_entry), "me");

        let wildcards = r#""*.example.test": {"username": "me"}, "*.test": {"username": "other"}"#;
        assert_eq!(user(wildcards), "me");
    }
}
