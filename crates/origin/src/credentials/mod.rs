//! Endpoints and the keys that they receive, under the names of the usual variables.

mod aws;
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

/// A kind of origin, as far as credentials go.
#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Hub,
    Web,
    Registry,
    Bucket(Cloud),
    Writer,
}

impl From<&Source> for Service {
    fn from(source: &Source) -> Self {
        match source {
            Source::Hub(_) => Self::Hub,
            Source::Http(_) => Self::Web,
            Source::Image(_) => Self::Registry,
            Source::Bucket(source) => Self::Bucket(source.bucket.cloud),
            Source::Foreign(_) => Self::Writer,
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
        }
    }
}

impl Service {
    /// The names that it reads. The most usual come first.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::Hub => names::HUB,
            Self::Web => names::WEB,
            Self::Registry => names::OCI,
            Self::Bucket(Cloud::S3) => names::S3,
            Self::Bucket(Cloud::Gcs) => names::GCS,
            Self::Bucket(Cloud::Azure) => names::AZURE,
            Self::Writer => &[],
        }
    }
}

/// `Debug` shows no value.
#[derive(Clone, Default)]
pub struct Credentials {
    values: BTreeMap<String, String>,
    renew: Option<Renew>,
}

impl Credentials {
    /// Keeps the names that some origin reads. Values are trimmed: files and Secrets often end in a newline.
    pub fn new(entries: impl IntoIterator<Item = (String, String)>) -> Self {
        let trim = |value: &str| {
            value
                .trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
                .to_owned()
        };
        let given: BTreeMap<_, _> = entries
            .into_iter()
            .map(|(name, value)| (name, trim(&value)))
            .collect();
        let value = |name: &'static str| {
            let aliases = ALIASES
                .iter()
                .filter(|(_, meant)| *meant == name)
                .map(|(alias, _)| *alias);
            let value = [name]
                .into_iter()
                .chain(aliases)
                .filter_map(|name| given.get(name))
                .find(|it| !it.is_empty())?;
            Some((name.to_owned(), value.clone()))
        };
        Self {
            values: names::all().filter_map(value).collect(),
            renew: None,
        }
    }

    /// From a tenant's Secret, with KServe's annotations. It cannot opt in to the node's own identity.
    pub fn of_tenant(
        data: BTreeMap<String, Vec<u8>>,
        annotations: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let is_read = |name: &str| {
            names::all().any(|it| it == name) || ALIASES.iter().any(|(alias, _)| *alias == name)
        };
        let decode = |(name, value): (String, Vec<u8>)| {
            let text = if name == CA {
                Ok(pem_text(&value))
            } else {
                decoded_text(&value)
            };
            let text = text.map_err(|error| error.about(format!("the key {name}")))?;
            Ok((name, text))
        };
        let data = data
            .into_iter()
            .filter(|(name, _)| is_read(name) && name != INSTANCE_IDENTITY)
            .map(decode);
        let data: Vec<_> = data.collect::<Result<_>>()?;
        let settings = annotations
            .clone()
            .into_iter()
            .filter(|(name, _)| name.starts_with(names::KSERVE));
        Ok(Self::new(data.into_iter().chain(settings)))
    }

    /// Where both have a name, `other` counts.
    pub fn and(mut self, other: Self) -> Self {
        self.values.extend(other.values);
        self
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        self.and(Self::new([(name.into(), value.into())]))
    }

    /// Without what that kind of source has no use for.
    pub fn for_service(mut self, service: impl Into<Service>) -> Self {
        let wanted = service.into().names();
        self.values.retain(|name, _| {
            wanted.contains(&name.as_str()) || [CA, INSTANCE_IDENTITY].contains(&name.as_str())
        });
        self
    }

    /// `renew` is called when a key runs out or is refused, which can be in the middle of a download.
    pub fn renewed_by(
        self,
        renew: impl Fn() -> BoxFuture<'static, Result<Self>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            renew: Some(Arc::new(renew)),
            ..self
        }
    }

    pub async fn renewed(&self) -> Result<Self> {
        match &self.renew {
            Some(renew) => renew().await,
            None => Ok(self.clone()),
        }
    }

    pub fn expose(&self) -> &BTreeMap<String, String> {
        &self.values
    }

    /// Changes when any value does, except for identity tokens, which always do.
    pub fn fingerprint(&self) -> Digest {
        let lasting = self
            .values
            .iter()
            .filter(|(name, _)| !names::IDENTITY_TOKENS.contains(&name.as_str()));
        Digest::of_fields(lasting.flat_map(|(name, value)| [name, value]))
    }

    pub(crate) fn secrets(&self) -> Vec<String> {
        names::SECRETS
            .iter()
            .filter_map(|name| self.values.get(*name).cloned())
            .collect()
    }

    /// Each is assumed with the key of the one before.
    pub(crate) fn roles_to_assume(&self) -> Result<Vec<Role>> {
        let roles =
            serde_json::from_str::<Vec<Role>>(self.get(ROLES_TO_ASSUME).unwrap_or("[]")).ok();
        roles
            .filter(|roles| roles.len() <= profile::MAX_ROLES)
            .ok_or_else(|| {
                Error::invalid_credentials(format!(
                    r#"{ROLES_TO_ASSUME} is malformed; list up to 8 roles, like [{{"arn": "…"}}]"#
                ))
            })
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// A value that goes into a header.
    pub(crate) fn word(&self, name: &str) -> Result<Option<&str>> {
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
        let parse = |text: &str| match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            _ => Err(Error::invalid_credentials(format!(
                "{name} is neither true nor false; write one of them"
            ))),
        };
        self.get(name).map(parse).transpose()
    }

    /// A bare host gets `scheme`. The result has no password, query or final slash.
    pub(crate) fn endpoint(&self, name: &str, scheme: &str) -> Result<Option<Url>> {
        let parse = |text: &str| {
            let text = if text.contains("://") {
                text.into()
            } else {
                format!("{scheme}://{text}")
            };
            let is_plain = |url: &Url| {
                matches!(url.scheme(), "http" | "https")
                    && url.password().is_none()
                    && url.query().is_none()
            };
            let url = Url::parse(text.trim_end_matches('/')).ok().filter(is_plain);
            url.ok_or_else(|| {
                Error::invalid_credentials(format!(
                    "{name} is not an endpoint; write it like https://host:9000"
                ))
            })
        };
        self.get(name).map(parse).transpose()
    }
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
