use std::{collections::BTreeMap, env, fmt, fs, path::PathBuf};

use modelcache_manifest::{Digest, Problem, Result};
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
        let stored = token_file().and_then(|path| fs::read_to_string(path).ok()).map(|token| (TOKEN.into(), token));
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

    pub(crate) fn hub_endpoint(&self) -> Result<Url> {
        let text = self.0.get(ENDPOINT).map_or(DEFAULT_ENDPOINT, String::as_str);
        let url = Url::parse(text.trim_end_matches('/')).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.ok_or_else(|| Problem::invalid(format!("{ENDPOINT} is not a URL; write it like {DEFAULT_ENDPOINT}")))
    }

    /// The token, if it is meant for `endpoint`. A pin may name another endpoint than the credentials now do.
    pub(crate) fn hub_authorization(&self, endpoint: &Url) -> Result<Option<HeaderValue>> {
        let Some(token) = self.0.get(TOKEN) else { return Ok(None) };
        let mut header = HeaderValue::from_str(&format!("Bearer {token}"))
            .ok()
            .filter(|_| token.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or_else(|| {
                Problem::invalid(format!("{TOKEN} has spaces or other stray characters inside; give the token alone"))
            })?;
        header.set_sensitive(true);
        Ok((self.hub_endpoint()?.origin() == endpoint.origin()).then_some(header))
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
}
