use std::{collections::BTreeMap, env, fmt, fs, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::{Digest, Problem, Result, plain_text};
use percent_encoding::percent_decode_str;
use reqwest::header::HeaderValue;
use url::Url;

const TOKEN: &str = "HF_TOKEN";
const ENDPOINT: &str = "HF_ENDPOINT";
const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// Endpoints and the keys that they receive, under the names of the usual variables. `Debug` shows no value.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials(BTreeMap<String, String>);

impl Credentials {
    /// Keeps the names that some origin reads. Values are trimmed: files and Secrets often end in a newline.
    pub fn new(entries: impl IntoIterator<Item = (String, String)>) -> Self {
        let trim = |value: &str| value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}').to_owned();
        let known = entries.into_iter().filter(|(name, _)| [TOKEN, ENDPOINT].contains(&name.as_str()));
        Self(known.map(|(name, value)| (name, trim(&value))).filter(|(_, value)| !value.is_empty()).collect())
    }

    /// The variables of this process, and else the token that `hf auth login` stored.
    pub fn from_env() -> Self {
        let read = |path: PathBuf| match fs::read(&path) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                tracing::warn!("going on without the token in {}: {error}", path.display());
                None
            }
            read => read.ok(),
        };
        let stored = token_file().and_then(read).map(|token| (TOKEN.into(), plain_text(&token)));
        let variables = [TOKEN, ENDPOINT].into_iter().filter_map(|name| Some((name.into(), env::var(name).ok()?)));
        Self::new(stored.into_iter().chain(variables))
    }

    pub fn expose(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    /// Changes when any value does.
    pub fn fingerprint(&self) -> Digest {
        Digest::of_fields(self.0.iter().flat_map(|(name, value)| [name, value]))
    }

    /// Without its user and password, which are no part of a model's identity.
    pub(crate) fn hub_endpoint(&self) -> Result<Url> {
        let mut url = self.endpoint_as_given()?;
        let _ = (url.set_username(""), url.set_password(None));
        Ok(url)
    }

    fn endpoint_as_given(&self) -> Result<Url> {
        let text = self.0.get(ENDPOINT).map_or(DEFAULT_ENDPOINT, String::as_str);
        let url = Url::parse(text.trim_end_matches('/')).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.ok_or_else(|| Problem::invalid(format!("{ENDPOINT} is not a URL; write it like {DEFAULT_ENDPOINT}")))
    }

    /// The token, if it is meant for `endpoint`. A pin may name another endpoint than the credentials now do.
    pub(crate) fn hub_authorization(&self, endpoint: &Url) -> Result<Option<HeaderValue>> {
        let given = self.endpoint_as_given()?;
        let value = match self.0.get(TOKEN) {
            _ if !given.username().is_empty() || given.password().is_some() => {
                let pair = format!("{}:{}", given.username(), given.password().unwrap_or_default());
                format!("Basic {}", BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>()))
            }
            Some(token) if token.bytes().all(|byte| byte.is_ascii_graphic()) => format!("Bearer {token}"),
            Some(_) => {
                return Err(Problem::invalid(format!(
                    "{TOKEN} has spaces or other stray characters inside; give the token alone"
                )));
            }
            None => return Ok(None),
        };
        let mut header = HeaderValue::from_str(&value).expect("it is visible ASCII");
        header.set_sensitive(true);
        Ok((given.origin() == endpoint.origin()).then_some(header))
    }
}

fn token_file() -> Option<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    let home = || path("HF_HOME").or_else(|| Some(cache()?.join("huggingface")));
    path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_goes_only_to_the_endpoint_that_stands_beside_it() {
        let credentials =
            Credentials::new([(TOKEN.into(), "t\r\n".into()), (ENDPOINT.into(), "https://a/hub/".into())]);
        let header = |endpoint: &str| credentials.hub_authorization(&endpoint.parse().unwrap()).unwrap();
        assert_eq!(header("https://a/hub").unwrap(), "Bearer t");
        assert_eq!(header("https://b/hub"), None);
        assert_eq!(header("http://a/hub"), None);
    }

    #[test]
    fn a_password_in_the_endpoint_is_a_credential_and_no_part_of_the_address() {
        let credentials = Credentials::new([(ENDPOINT.into(), "https://me:p%40ss@a/hub".into())]);
        let endpoint = credentials.hub_endpoint().unwrap();
        assert_eq!(endpoint.as_str(), "https://a/hub");
        assert_eq!(credentials.hub_authorization(&endpoint).unwrap().unwrap(), "Basic bWU6cEBzcw==");
    }
}
