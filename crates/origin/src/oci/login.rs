//! Answers a registry's challenge, with a login from a Docker config.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::{Error, ImageSource, Result};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::Deserialize;
use tokio::sync::Mutex;
use url::{Position, Url};

use crate::{
    Credentials,
    bucket::exchange,
    credentials::names::DOCKER_CONFIG_JSON,
    headers,
    headers::parameter,
    http::{Call, Http, misbehaved},
    signer::{Signer, secret_header},
};

/// A refusal this soon after a login, with no challenge, is not about the token's age.
const FRESH: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Entry {
    fn basic(&self) -> Result<Option<HeaderValue>> {
        let pair = match (self.auth.trim(), self.username.as_str()) {
            ("", "") => return Ok(None),
            ("", user) => BASE64_STANDARD.encode(format!("{user}:{}", self.password)),
            // `echo user:password | base64` adds a newline.
            (encoded, _) => BASE64_STANDARD
                .decode(encoded)
                .map_or(encoded.into(), |pair| {
                    BASE64_STANDARD.encode(pair.trim_ascii_end())
                }),
        };
        secret_header(&format!("Basic {pair}")).map(Some)
    }
}

/// The entry for the registry, or for the longest part of the repository's path.
fn entry_for(config: &str, registry: &str, repository: &str) -> Result<Entry> {
    #[derive(Deserialize)]
    struct Config {
        #[serde(default)]
        auths: BTreeMap<String, serde_json::Map<String, serde_json::Value>>,
    }
    let malformed = |error: serde_json::Error| {
        Error::invalid_credentials(format!(
            "the Docker config is malformed at line {}; log in again to write it anew",
            error.line()
        ))
    };
    let fitting = |(key, fields): (String, serde_json::Map<_, _>)| {
        // Go reads these names in any case.
        let given = fields
            .into_iter()
            .filter(|(_, value)| value.as_str().is_some_and(|it| !it.is_empty()));
        let given: serde_json::Map<_, _> = given
            .map(|(name, value)| (name.to_ascii_lowercase(), value))
            .collect();
        let entry: Entry = serde_json::from_value(given.into()).ok()?;
        let key = key.rsplit("://").next()?.trim_end_matches('/');
        let (host, path) = key
            .split_once('/')
            .filter(|(_, path)| !["v1", "v2"].contains(path))
            .unwrap_or((key.split('/').next()?, ""));
        let is_below = host
            .strip_prefix("*.")
            .is_some_and(|domain| registry.split_once('.').is_some_and(|it| it.1 == domain));
        let has_login = [&entry.auth, &entry.username, &entry.identitytoken]
            .iter()
            .any(|it| !it.is_empty());
        let fits = has_login
            && (is_below
                || ImageSource::registry_named(host) == ImageSource::registry_named(registry))
            && (path.is_empty() || format!("{repository}/").starts_with(&format!("{path}/")));
        fits.then_some(((path.len(), !is_below), entry))
    };
    let entries = serde_json::from_str::<Config>(config)
        .map_err(malformed)?
        .auths
        .into_iter()
        .filter_map(fitting);
    Ok(entries
        .max_by_key(|(length, _)| *length)
        .map(|(_, entry)| entry)
        .unwrap_or_default())
}

pub struct Login {
    http: Arc<Http>,
    url: Url,
    credentials: Credentials,
    grant: Mutex<Option<Grant>>,
}

struct Grant {
    header: HeaderValue,
    challenge: String,
    got_at: Instant,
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

    async fn answer(
        &self,
        challenge: &str,
        credentials: &Credentials,
    ) -> Result<Option<HeaderValue>> {
        let registry = &self.url[Position::BeforeHost..Position::AfterPort];
        let repository = self.url.path().trim_start_matches("/v2/");
        let entry = entry_for(
            credentials.get(DOCKER_CONFIG_JSON).unwrap_or("{}"),
            registry,
            repository,
        )?;
        if !challenge.to_ascii_lowercase().starts_with("bearer ") {
            return entry.basic();
        }
        let realm = parameter(challenge, "realm").and_then(|realm| Url::parse(realm).ok());
        let mut realm = realm
            .filter(|it| ["https", self.url.scheme()].contains(&it.scheme()))
            .ok_or_else(|| misbehaved(&self.url, "names no safe place to log in"))?;
        let scope = format!("repository:{repository}:pull");
        let wanted: Vec<_> = parameter(challenge, "service")
            .map(|it| ("service", it))
            .into_iter()
            .chain([("scope", scope.as_str())])
            .collect();
        let call = if entry.identitytoken.is_empty() {
            realm.query_pairs_mut().extend_pairs(wanted);
            Call::get(realm).signed_by(Arc::new(HeaderMap::from_iter(
                entry.basic()?.map(|basic| (AUTHORIZATION, basic)),
            )))
        } else {
            let refresh = [
                ("grant_type", "refresh_token"),
                ("client_id", "modelcache"),
                ("refresh_token", &entry.identitytoken),
            ];
            exchange::form(realm, &[&wanted[..], &refresh].concat())
        };
        let answer: serde_json::Value =
            serde_json::from_slice(&self.http.fetch(&call, super::repository::refusal).await?.1)
                .unwrap_or_default();
        let token = answer["token"]
            .as_str()
            .or(answer["access_token"].as_str())
            .ok_or_else(|| exchange::unreadable(&call))?;
        secret_header(&format!("Bearer {token}")).map(Some)
    }
}

#[async_trait::async_trait]
impl Signer for Login {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        request.headers_mut().extend(
            self.grant
                .lock()
                .await
                .as_ref()
                .map(|grant| (AUTHORIZATION, grant.header.clone())),
        );
        Ok(())
    }

    /// A registry's token lasts for minutes, so this happens many times in a large download.
    async fn reconsider(&self, refusal: &HeaderMap, sent_at: Instant) -> Result<bool> {
        let mut grant = self.grant.lock().await;
        let challenge = match (headers::text(refusal, "www-authenticate"), &*grant) {
            (_, Some(grant)) if grant.got_at > sent_at => return Ok(true),
            (Some(challenge), _) => challenge.to_owned(),
            // ECR answers an expired token with 403, and no challenge.
            (None, Some(grant)) if grant.got_at.elapsed() >= FRESH => grant.challenge.clone(),
            (None, _) => return Ok(false),
        };
        let credentials = match &*grant {
            Some(_) => self
                .credentials
                .renewed()
                .await
                .unwrap_or_else(|_| self.credentials.clone()),
            None => self.credentials.clone(),
        };
        let header = self.answer(&challenge, &credentials).await?;
        *grant = header.map(|header| Grant {
            header,
            challenge,
            got_at: Instant::now(),
        });
        Ok(grant.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_to_its_own_registry_and_the_longest_path_wins() {
        let config = r#"{"auths": {"https://index.docker.io/v1/": {"username": "hub"}, "quay.io": {"username": "any"},
            "quay.io/team": {"username": "team"}, "http://reg:5000": {"username": "port"}}, "credsStore": "desktop"}"#;
        let user = |registry, repository| entry_for(config, registry, repository).unwrap().username;
        assert_eq!(
            [
                user("registry-1.docker.io", "a/b"),
                user("quay.io", "team/m"),
                user("quay.io", "teams/m")
            ],
            ["hub", "team", "any"]
        );
        assert_eq!(
            [
                user("reg:5000", "m"),
                user("reg", "m"),
                user("quay.io.evil.com", "m")
            ],
            ["port", "", ""]
        );
    }

    #[test]
    fn an_empty_entry_never_hides_a_login_and_a_wildcard_covers_one_level() {
        let user = |auths: &str| {
            entry_for(
                &format!(r#"{{"auths": {{{auths}}}}}"#),
                "r.example.test",
                "m",
            )
            .unwrap()
            .username
        };
        assert_eq!(
            user(
                r#""http://r.example.test": {"Username": "me", "auth": null}, "r.example.test": {}"#
            ),
            "me"
        );
        assert_eq!(
            user(r#""*.example.test": {"username": "me"}, "*.test": {"username": "other"}"#),
            "me"
        );
    }
}
