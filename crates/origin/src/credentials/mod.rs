//! Credentials: an origin's endpoint and the keys for it, under the names of the usual variables.
//!
//! A [`Credentials`] value is an in-memory map that comes from a tenant's Secret or from this
//! process's environment. It may carry a function that loads it again, which signers call when a
//! key expires or is refused. Nothing is shared between clones except that function, and nothing
//! is written to disk.
//!
//! - `names`: every name that is read, and its aliases.
//! - `local`: this process's variables, and other tools' login files.
//! - `environment`: reading one variable or file.
//! - `aws`, `profile`: reading and parsing the files in `~/.aws`.

mod aws;
mod environment;
mod local;
pub mod names;
mod profile;

use std::{collections::BTreeMap, fmt, sync::Arc};

use futures::future::BoxFuture;
use modelcache_manifest::{Cloud, Digest, Error, Origin, Result, Source, decoded_text, pem_text};
use url::Url;

use self::names::{ALIASES, CA, INSTANCE_IDENTITY, ROLES_TO_ASSUME};
pub(crate) use self::profile::Role;

type Renew = Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials>> + Send + Sync>;

/// A kind of origin, which determines the credentials that are read.
#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Hub,
    Web,
    Registry,
    Bucket(Cloud),
    Writer,
    Upload,
}

impl From<&Source> for Service {
    fn from(source: &Source) -> Self {
        match source {
            Source::Hub(_) => Self::Hub,
            Source::Http(_) => Self::Web,
            Source::Image(_) => Self::Registry,
            Source::Bucket(source) => Self::Bucket(source.bucket.cloud),
            Source::Foreign(_) => Self::Writer,
            Source::Push(_) | Source::Volume(_) => Self::Upload,
        }
    }
}

impl From<&Origin> for Service {
    fn from(origin: &Origin) -> Self {
        match origin {
            Origin::Hub { .. } => Self::Hub,
            Origin::Http { .. } | Origin::RedactedHttp { .. } => Self::Web,
            Origin::Image { .. } => Self::Registry,
            Origin::Bucket { bucket, .. } => Self::Bucket(bucket.cloud),
            Origin::Writer { .. } => Self::Writer,
            Origin::Upload { .. } => Self::Upload,
        }
    }
}

impl Service {
    /// The names that this service reads, with the most common first.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::Hub => names::HUB,
            Self::Web => names::WEB,
            Self::Registry => names::OCI,
            Self::Bucket(Cloud::S3) => names::S3,
            Self::Bucket(Cloud::Gcs) => names::GCS,
            Self::Bucket(Cloud::Azure) => names::AZURE,
            Self::Writer | Self::Upload => &[],
        }
    }
}

/// A map from the names in [`names`] to their values. `Debug` shows only the names.
#[derive(Clone, Default)]
pub struct Credentials {
    values: BTreeMap<String, String>,
    renew: Option<Renew>,
}

impl Credentials {
    /// Has only the Hub's endpoint. An empty one stands for huggingface.co.
    pub fn of_hub(endpoint: &str) -> Self {
        Self::default().with(names::HF_ENDPOINT, endpoint)
    }

    /// Resolves aliases, and drops empty values and names that no origin reads. Values are trimmed,
    /// since files and Secrets often end in a newline.
    pub fn new(entries: impl IntoIterator<Item = (String, String)>) -> Self {
        let given: BTreeMap<String, String> = entries.into_iter().collect();

        let mut values = BTreeMap::new();
        for name in names::all() {
            let value = spellings(name)
                .filter_map(|spelling| given.get(spelling))
                .map(|value| value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'))
                .find(|value| !value.is_empty());
            if let Some(value) = value {
                values.insert(name.to_owned(), value.to_owned());
            }
        }
        Self {
            values,
            renew: None,
        }
    }

    /// Reads a tenant's Secret, and KServe's annotations on it. A tenant cannot opt in to the
    /// node's own identity.
    pub fn of_tenant(
        data: BTreeMap<String, Vec<u8>>,
        annotations: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut entries = Vec::new();
        for (name, content) in data {
            if !is_known(&name) || name == INSTANCE_IDENTITY {
                continue;
            }
            let text = if name == CA {
                pem_text(&content)
            } else {
                decoded_text(&content).map_err(|error| error.about(format!("the key {name}")))?
            };
            entries.push((name, text));
        }

        for (name, value) in annotations {
            if name.starts_with(names::KSERVE) {
                entries.push((name.clone(), value.clone()));
            }
        }
        Ok(Self::new(entries))
    }

    /// Merges two sets of credentials. Where both have a name, `other` wins.
    pub fn and(mut self, other: Self) -> Self {
        self.values.extend(other.values);
        self
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        self.and(Self::new([(name.into(), value.into())]))
    }

    /// Drops the values that this kind of source does not use.
    pub fn for_service(mut self, service: impl Into<Service>) -> Self {
        let wanted = service.into().names();
        self.values.retain(|name, _| {
            wanted.contains(&name.as_str()) || [CA, INSTANCE_IDENTITY].contains(&name.as_str())
        });
        self
    }

    /// Sets the function that loads the credentials again. It is called when a key expires or is
    /// refused, which can happen in the middle of a download.
    pub fn renewed_by(
        self,
        renew: impl Fn() -> BoxFuture<'static, Result<Self>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            renew: Some(Arc::new(renew)),
            ..self
        }
    }

    /// Loads the credentials again, or returns a clone if there is no way to do that.
    pub async fn renewed(&self) -> Result<Self> {
        match &self.renew {
            Some(renew) => renew().await,
            None => Ok(self.clone()),
        }
    }

    /// All names and values, including the secret ones.
    pub fn expose(&self) -> &BTreeMap<String, String> {
        &self.values
    }

    /// A hash of the names and values. It leaves out identity tokens, since they change constantly.
    pub fn fingerprint(&self) -> Digest {
        let stable = self
            .values
            .iter()
            .filter(|(name, _)| !names::IDENTITY_TOKENS.contains(&name.as_str()));
        Digest::of_fields(stable.flat_map(|(name, value)| [name, value]))
    }

    pub(crate) fn secrets(&self) -> Vec<String> {
        names::SECRETS
            .iter()
            .filter_map(|name| self.values.get(*name).cloned())
            .collect()
    }

    /// The AWS roles to assume. Each is assumed with the key of the one before.
    pub(crate) fn roles_to_assume(&self) -> Result<Vec<Role>> {
        let json = self.get(ROLES_TO_ASSUME).unwrap_or("[]");
        match serde_json::from_str::<Vec<Role>>(json) {
            Ok(roles) if roles.len() <= profile::MAX_ROLES => Ok(roles),
            _ => Err(Error::invalid_credentials(format!(
                r#"{ROLES_TO_ASSUME} is malformed; list up to 8 roles, like [{{"arn": "…"}}]"#
            ))),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Reads a value that goes into a header, and so must be printable ASCII without spaces.
    pub(crate) fn header_value(&self, name: &str) -> Result<Option<&str>> {
        match self.get(name) {
            Some(value) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(Error::invalid_credentials(format!(
                    "{name} has spaces or other stray characters inside; give the value alone"
                )))
            }
            value => Ok(value),
        }
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        let Some(text) = self.get(name) else {
            return Ok(None);
        };
        match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(Some(true)),
            "0" | "false" | "no" | "off" => Ok(Some(false)),
            _ => Err(Error::invalid_credentials(format!(
                "{name} is neither true nor false; write one of them"
            ))),
        }
    }

    /// Reads a value as an endpoint's URL. A bare host gets `default_scheme`, a final slash is
    /// dropped, and a password or a query is refused.
    pub(crate) fn endpoint(&self, name: &str, default_scheme: &str) -> Result<Option<Url>> {
        let Some(text) = self.get(name) else {
            return Ok(None);
        };
        let text = if text.contains("://") {
            text.to_owned()
        } else {
            format!("{default_scheme}://{text}")
        };

        if let Ok(url) = Url::parse(text.trim_end_matches('/'))
            && matches!(url.scheme(), "http" | "https")
            && url.password().is_none()
            && url.query().is_none()
        {
            return Ok(Some(url));
        }
        Err(Error::invalid_credentials(format!(
            "{name} is not an endpoint; write it like https://host:9000"
        )))
    }
}

/// A name and its aliases, in order of precedence.
fn spellings(name: &'static str) -> impl Iterator<Item = &'static str> {
    let aliases = ALIASES
        .iter()
        .filter(move |(_, canonical)| *canonical == name)
        .map(|(alias, _)| *alias);
    [name].into_iter().chain(aliases)
}

/// Whether some origin reads this name or alias.
fn is_known(name: &str) -> bool {
    names::all().any(|known| known == name) || ALIASES.iter().any(|(alias, _)| *alias == name)
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.values.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_gives_only_what_its_source_reads_and_never_the_nodes_identity() {
        let data = [
            ("awsAccessKeyID", "id\n"),
            ("HF_TOKEN", "t"),
            (INSTANCE_IDENTITY, "true"),
            ("other", "x"),
        ];
        let annotations = [
            ("serving.kserve.io/s3-region", "r"),
            ("AWS_SECRET_ACCESS_KEY", "not data"),
        ];
        let credentials = Credentials::of_tenant(
            data.map(|(name, value)| (name.into(), value.into())).into(),
            &annotations
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
        );
        let kept = credentials.unwrap().for_service(Service::Bucket(Cloud::S3));
        assert_eq!(
            format!("{:?}", kept.expose()),
            r#"{"AWS_ACCESS_KEY_ID": "id", "AWS_REGION": "r"}"#
        );
    }

    #[test]
    fn a_key_that_is_no_text_is_named_unless_nothing_reads_it() {
        let read = |name: &str| {
            Credentials::of_tenant([(name.into(), b"\xe4".into())].into(), &BTreeMap::new())
        };
        assert!(
            read("HF_TOKEN")
                .unwrap_err()
                .message
                .starts_with("the key HF_TOKEN: it is not valid UTF-8")
        );
        assert!(read("keystore.p12").is_ok());
    }
}
