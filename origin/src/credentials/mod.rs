//! Endpoints and the keys that they receive, under the names of the usual variables.

mod local;
pub mod names;
mod profile;

use std::{collections::BTreeMap, fmt, sync::Arc};

use futures::future::BoxFuture;
use modelcache_manifest::{Cloud, Digest, Problem, Result, Source, decoded_text};
use url::Url;

use self::names::{ALIASES, CA, INSTANCE_IDENTITY};

type Renew = Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials>> + Send + Sync>;

/// `Debug` shows no value.
#[derive(Clone, Default)]
pub struct Credentials {
    values: BTreeMap<String, String>,
    renew: Option<Renew>,
}

impl Credentials {
    /// Keeps the names that some origin reads. Values are trimmed: files and Secrets often end in a newline.
    pub fn new(entries: impl IntoIterator<Item = (String, String)>) -> Self {
        let trim = |value: &str| value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}').to_owned();
        let given: BTreeMap<_, _> = entries.into_iter().map(|(name, value)| (name, trim(&value))).collect();
        let value = |name: &'static str| {
            let aliases = ALIASES.iter().filter(|(_, meant)| *meant == name).map(|(alias, _)| *alias);
            let value =
                [name].into_iter().chain(aliases).filter_map(|name| given.get(name)).find(|it| !it.is_empty())?;
            Some((name.to_owned(), value.clone()))
        };
        Self { values: names::all().filter_map(value).collect(), renew: None }
    }

    /// From a tenant's Secret, with KServe's annotations. It cannot opt in to the node's own identity.
    pub fn of_tenant(data: BTreeMap<String, Vec<u8>>, annotations: &BTreeMap<String, String>) -> Self {
        let settings = annotations.clone().into_iter().filter(|(name, _)| name.starts_with(names::KSERVE));
        let data = data.into_iter().map(|(name, value)| (name, decoded_text(&value)));
        Self::new(data.chain(settings).filter(|(name, _)| name != INSTANCE_IDENTITY))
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
    pub fn for_source(mut self, source: &Source) -> Self {
        let wanted = Self::names_for(source);
        self.values
            .retain(|name, _| wanted.contains(&name.as_str()) || [CA, INSTANCE_IDENTITY].contains(&name.as_str()));
        self
    }

    /// The most usual come first.
    pub fn names_for(source: &Source) -> &'static [&'static str] {
        match source {
            Source::Hub(_) => names::HUB,
            Source::Http(_) => names::WEB,
            Source::Image(_) => names::OCI,
            Source::Foreign(_) => &[],
            Source::Bucket(source) => match source.bucket.cloud {
                Cloud::S3 => names::S3,
                Cloud::Gcs => names::GCS,
                Cloud::Azure => names::AZURE,
            },
        }
    }

    /// `renew` is called when a key runs out or is refused, which can be in the middle of a download.
    pub fn renewed_by(self, renew: impl Fn() -> BoxFuture<'static, Result<Self>> + Send + Sync + 'static) -> Self {
        Self { renew: Some(Arc::new(renew)), ..self }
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
        let lasting = self.values.iter().filter(|(name, _)| !names::IDENTITY_TOKENS.contains(&name.as_str()));
        Digest::of_fields(lasting.flat_map(|(name, value)| [name, value]))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// A value that goes into a header.
    pub(crate) fn word(&self, name: &str) -> Result<Option<&str>> {
        match self.get(name) {
            Some(value) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => Err(Problem::invalid(format!(
                "{name} has spaces or other stray characters inside; give the value alone"
            ))),
            value => Ok(value),
        }
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        let parse = |text: &str| match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            _ => Err(Problem::invalid(format!("{name} is neither true nor false; write one of them"))),
        };
        self.get(name).map(parse).transpose()
    }

    /// A bare host gets `scheme`. The result has no password, query or final slash.
    pub(crate) fn endpoint(&self, name: &str, scheme: &str) -> Result<Option<Url>> {
        let parse = |text: &str| {
            let text = if text.contains("://") { text.into() } else { format!("{scheme}://{text}") };
            let is_plain = |url: &Url| {
                matches!(url.scheme(), "http" | "https") && url.password().is_none() && url.query().is_none()
            };
            let url = Url::parse(text.trim_end_matches('/')).ok().filter(is_plain);
            url.ok_or_else(|| Problem::invalid(format!("{name} is not an endpoint; write it like https://host:9000")))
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
        let data = [("awsAccessKeyID", "id\n"), ("HF_TOKEN", "t"), (INSTANCE_IDENTITY, "true"), ("other", "x")];
        let annotations = [("serving.kserve.io/s3-region", "r"), ("AWS_SECRET_ACCESS_KEY", "not data")];
        let credentials = Credentials::of_tenant(
            data.map(|(name, value)| (name.into(), value.into())).into(),
            &annotations.map(|(name, value)| (name.into(), value.into())).into(),
        );
        let kept = credentials.for_source(&"s3://b".parse().unwrap());
        assert_eq!(format!("{:?}", kept.expose()), r#"{"AWS_ACCESS_KEY_ID": "id", "AWS_REGION": "r"}"#);
    }
}
