//! Parses source URIs in the forms that people type and paste, and prints one canonical form.

use std::{fmt, str::FromStr};

use url::Url;

use crate::{
    BucketSource, Cloud, Digest, Error, ForeignSource, HubSource, ImageSource, Name, Reference,
    RelPath, Result, VolumeSource,
    error::quoted,
    is_commit,
    uri::{FORMS, decode, is_fingerprint, redact},
};

const MAX_URI_BYTES: usize = 8192;

/// Where a model comes from.
///
/// `Display` and `Debug` never show a URL's password, nor its query, which may hold a signature.
#[derive(Clone, PartialEq, Eq)]
pub enum Source {
    Hub(HubSource),
    Http(Url),
    Bucket(BucketSource),
    Image(ImageSource),
    Foreign(ForeignSource),
    /// What `modelcache push` has sent.
    Push(Name),
    Volume(VolumeSource),
}

impl Source {
    /// Parses a source of any scheme, because a writer may understand URIs that modelcache does
    /// not.
    pub fn of_any_scheme(text: &str) -> Result<Self> {
        match text.parse() {
            Ok(Self::Push(_) | Self::Volume(_)) | Err(_) if text.len() <= MAX_URI_BYTES => {
                ForeignSource::new(text.trim()).map(Self::Foreign)
            }
            parsed => parsed,
        }
    }

    /// Returns the URI including its secrets. It parses back to `self`.
    pub fn expose(&self) -> String {
        match self {
            Self::Http(url) => url.to_string(),
            Self::Foreign(source) => source.expose().into(),
            _ => self.to_string(),
        }
    }

    /// Refuses a URL whose query is the fingerprint that `Display` shows. Such a source can be
    /// looked up, but it lacks the query that a fetch needs.
    pub fn check_not_redacted(&self) -> Result<()> {
        match self {
            Self::Http(url) if url.query().is_some_and(is_fingerprint) => Err(Error::invalid(
                "the URL's query is the stand-in that modelcache shows; give the real URL",
            )),
            _ => Ok(()),
        }
    }

    /// Returns the same source, fixed to one Hub commit or one OCI manifest. Returns `None` for a
    /// source that has neither.
    pub fn at_commit(&self, commit: &str) -> Option<Self> {
        match self {
            Self::Hub(hub) => Some(Self::Hub(HubSource {
                revision: commit.into(),
                ..hub.clone()
            })),
            Self::Image(image) => Some(Self::Image(ImageSource {
                reference: Reference::Digest(commit.parse().ok()?),
                ..image.clone()
            })),
            Self::Http(_)
            | Self::Bucket(_)
            | Self::Foreign(_)
            | Self::Push(_)
            | Self::Volume(_) => None,
        }
    }

    /// Whether the source is fixed to one Hub commit or one OCI manifest.
    pub fn names_a_commit(&self) -> bool {
        match self {
            Self::Hub(hub) => is_commit(&hub.revision),
            Self::Image(image) => matches!(image.reference, Reference::Digest(_)),
            Self::Http(_)
            | Self::Bucket(_)
            | Self::Foreign(_)
            | Self::Push(_)
            | Self::Volume(_) => false,
        }
    }

    /// Returns the last segment of the repository's name or of the URL's path.
    pub fn short_name(&self) -> &str {
        let path = match self {
            Self::Hub(hub) => &hub.repo,
            Self::Http(url) => url.path(),
            Self::Bucket(source) => source
                .key
                .as_ref()
                .map_or(&*source.bucket.name, RelPath::as_str),
            Self::Image(image) => &image.repository,
            Self::Push(name) => name.as_str(),
            Self::Volume(volume) => volume.path.as_ref().map_or(&*volume.claim, RelPath::as_str),
            Self::Foreign(source) => after_last(source.without_query(), '@'),
        };
        after_last(path, '/')
    }

    /// Returns the last segment of a URL's path as a file name.
    pub fn file_name(url: &Url) -> Result<RelPath> {
        let path = url.path().trim_end_matches('/');
        let segment = decode(after_last(path, '/'))?;

        // The decoded segment is split again, because some servers take an entire path as one
        // escaped segment.
        let name = after_last(&segment, '/');
        if name.is_empty() {
            return Err(Error::invalid(format!(
                "{} names no file; give the URL of one file",
                redact(url)
            )));
        }
        name.parse()
    }
}

/// Returns what follows the last `separator`, or all of `text` if it has none.
fn after_last(text: &str, separator: char) -> &str {
    text.rsplit(separator).next().unwrap_or(text)
}

fn is_hub_site(host: &str) -> bool {
    matches!(host, "huggingface.co" | "www.huggingface.co" | "hf.co")
}

fn parse_url(text: &str) -> Result<Source> {
    // The message does not quote the input, because it may hold a signature.
    let mut url = Url::parse(text)
        .map_err(|error| Error::invalid(format!("the URL is malformed: {error}; {FORMS}")))?;
    if url.host_str().is_some_and(is_hub_site) {
        return HubSource::from_page(&url).map(Source::Hub);
    }
    if let Some(source) = BucketSource::from_azure_url(&url) {
        return source.map(Source::Bucket);
    }

    url.set_fragment(None);
    // The path must name a file. It may be empty only if there is a query, because the server may
    // then still name the file.
    if url.query().is_none() || !url.path().trim_matches('/').is_empty() {
        Source::file_name(&url)?;
    }
    let path = url.path().trim_end_matches('/').to_owned();
    url.set_path(&path);
    Ok(Source::Http(url))
}

/// Parses `owner/model`, or a Hub URL that lacks its `https://`.
fn parse_without_scheme(text: &str) -> Result<Source> {
    match text.split_once('/') {
        Some((host, _)) if is_hub_site(host) => parse_url(&format!("https://{text}")),
        Some((owner, _)) if !owner.is_empty() && !owner.contains(['.', '~', ':']) => {
            HubSource::from_short(text).map(Source::Hub)
        }
        _ => {
            // The message leaves out the user and the query, because they may be secret.
            let without_query = text.split('?').next().unwrap_or_default();
            let shown = after_last(without_query, '@');
            Err(Error::invalid(format!(
                "{} is not a source; {FORMS}",
                quoted(shown)
            )))
        }
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // Pasted text may carry a byte-order mark or a zero-width space.
        let text =
            text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'));
        if text.len() > MAX_URI_BYTES {
            return Err(Error::invalid(format!(
                "the source is longer than {MAX_URI_BYTES} bytes; {FORMS}"
            )));
        }

        let Some((scheme, rest)) = text.split_once("://") else {
            return parse_without_scheme(text);
        };
        match scheme.to_ascii_lowercase().as_str() {
            "hf" if rest.split('/').next().is_some_and(is_hub_site) => {
                parse_url(&format!("https://{rest}"))
            }
            "hf" => HubSource::from_short(rest).map(Self::Hub),
            "http" | "https" => parse_url(text),
            "s3" => BucketSource::new(Cloud::S3, None, rest).map(Self::Bucket),
            "gs" => BucketSource::new(Cloud::Gcs, None, rest).map(Self::Bucket),
            "az" => BucketSource::new(Cloud::Azure, None, rest).map(Self::Bucket),
            "oci" => ImageSource::new(rest).map(Self::Image),
            "push" => rest.trim_end_matches('/').parse().map(Self::Push),
            "pvc" => rest.parse().map(Self::Volume),
            "file" => Err(Error::invalid(
                "the scheme \"file\" is not supported; send the folder with `modelcache push`",
            )),
            _ => Err(Error::invalid(format!(
                "the scheme {} is not supported; {FORMS}, or in Kubernetes name a writer",
                quoted(scheme)
            ))),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub(source) => source.fmt(f),
            Self::Bucket(source) => source.fmt(f),
            Self::Image(source) => source.fmt(f),
            Self::Foreign(source) => source.fmt(f),
            Self::Push(name) => write!(f, "push://{name}"),
            Self::Volume(source) => source.fmt(f),
            // A fingerprint replaces the query, because the query may tell two files apart.
            Self::Http(url) => match url.query() {
                Some(query) if is_fingerprint(query) => write!(f, "{}?{query}", redact(url)),
                Some(query) => write!(f, "{}?hidden-{}", redact(url), Digest::of(query).prefix(16)),
                None => f.write_str(&redact(url)),
            },
        }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_people_type_has_one_canonical_form() {
        for (typed, canonical) in [
            ("Qwen/Qwen3-0.6B", "hf://Qwen/Qwen3-0.6B"),
            ("\u{feff} HF://o/m/ \r\n", "hf://o/m"),
            ("hf://o/m@main", "hf://o/m"),
            ("hf://o/m/@v1/", "hf://o/m@v1"),
            ("o/m:v1", "hf://o/m@v1"),
            ("hf://gpt2", "hf://gpt2"),
            ("hf://o/m@refs%2Fpr%2F1", "hf://o/m@refs/pr/1"),
            ("hf://o/m/onnx/a b.onnx@v1", "hf://o/m/onnx/a%20b.onnx@v1"),
            ("hf://models/o/m", "hf://o/m"),
            ("hf://models/o/m@main/sub/w.bin", "hf://o/m/sub/w.bin"),
            ("hf://o/m@refs/pr/1/w.bin", "hf://o/m/w.bin@refs/pr/1"),
            ("hf://o/m@a%2Fb/w.bin", "hf://o/m/w.bin@a/b"),
            ("hf://o/m@v1/a b.bin", "hf://o/m/a%20b.bin@v1"),
            ("hf://o/m@feature/x", "hf://o/m@feature/x"),
            ("hf://o/m@main%2Fx", "hf://o/m@main%2Fx"),
            ("hf://models/models/m/w.bin", "hf://models/models/m/w.bin"),
            (
                "https://huggingface.co/models/o/m/blame/v1/a.json",
                "hf://o/m/a.json@v1",
            ),
            ("hf.co/o/m", "hf://o/m"),
            ("https://huggingface.co/o/m.git", "hf://o/m"),
            ("https://huggingface.co/o/m/?library=vllm#usage", "hf://o/m"),
            ("https://huggingface.co/o/m/tree/main", "hf://o/m"),
            ("https://huggingface.co/o/tree/tree/v1", "hf://o/tree@v1"),
            ("https://huggingface.co/gpt2/tree/v1", "hf://gpt2@v1"),
            (
                "https://huggingface.co/o/m/tree/refs%2Fpr%2F1/onnx",
                "hf://o/m/onnx@refs/pr/1",
            ),
            (
                "https://huggingface.co/o/m/blob/refs/pr/1/a.gguf",
                "hf://o/m/a.gguf@refs/pr/1",
            ),
            (
                "https://huggingface.co/o/m/resolve/main/a.gguf?download=true",
                "hf://o/m/a.gguf",
            ),
            ("S3://b/a+b%20c?/ ", "s3://b/a+b%20c?"),
            ("gs://b/", "gs://b"),
            (
                "https://acct.blob.core.windows.net/c/a%20b/",
                "https://acct.blob.core.windows.net/c/a%20b",
            ),
            ("oci://alpine", "oci://docker.io/library/alpine:latest"),
            ("oci://Reg.io:5000/a/b", "oci://reg.io:5000/a/b:latest"),
            (
                &format!("oci://localhost/m:v1@sha256:{}", "A".repeat(64)),
                &format!("oci://localhost/m@sha256:{}", "a".repeat(64)),
            ),
            (" HTTPS://Host:443/a/b.gguf/#x ", "https://host/a/b.gguf"),
        ] {
            assert_eq!(
                typed.parse::<Source>().unwrap().to_string(),
                canonical,
                "{typed:?}"
            );
        }
    }

    #[test]
    fn mistakes_name_their_cause() {
        for (typed, cause) in [
            ("ftp://host/file", "scheme \"ftp\""),
            ("", "not a source"),
            ("qwen", "not a source"),
            ("./models/qwen", "not a source"),
            ("/data/qwen", "not a source"),
            ("hf://", "not a repository"),
            ("hf://../x", "not a repository"),
            ("hf://o/m@", "not a revision"),
            ("hf://o/m@..", "not a revision"),
            ("hf://o/m/../../x", "not safe"),
            (
                "https://huggingface.co/datasets/o",
                "datasets are not supported",
            ),
            ("hf://buckets/o/b", "buckets are not supported"),
            (
                "https://huggingface.co/o/m/discussions/4",
                "not the page of a model",
            ),
            ("s3://key:secret@b/m", "bucket's name is malformed"),
            ("s3://b/a/../m", "not safe"),
            ("oci://ghcr.io/Owner/m", "lower case"),
            ("oci://ghcr.io/o/m@sha256:abc", "digest"),
            ("https://host/", "names no file"),
            ("https://host/%2e%2e%2f..", "not safe"),
        ] {
            let message = typed.parse::<Source>().unwrap_err().message;
            assert!(message.contains(cause), "{typed:?}: {message}");
        }
    }

    #[test]
    fn secrets_stay_hidden_yet_queries_stay_distinct() {
        let shown = |text: &str| format!("{:?}", text.parse::<Source>());
        for text in [
            "https://me:SECRET@host/f?sig=SECRET",
            "https://host:x/f?SECRET",
            "host.example/f?SECRET",
        ] {
            assert!(!shown(text).contains("SECRET"), "{}", shown(text));
        }
        assert_ne!(shown("https://host/f?id=1"), shown("https://host/f?id=2"));
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 5000, ..crate::seeded() })]

        #[test]
        fn whatever_parses_reads_back_the_same(
            text in r"(hf://|https://hf\.co/|https://h/|)(models/){0,2}[ab]{1,2}(/[ab]|[/@:. é?#]|%2F|%40|%25|%20|/tree/|main|refs/pr/){0,7}"
        ) {
            if let Ok(source) = text.parse::<Source>() {
                prop_assert_eq!(source.expose().parse::<Source>(), Ok(source));
            }
        }

        #[test]
        fn padding_and_spelling_do_not_change_a_source(
            repo in "[a-zA-Z0-9][a-z0-9_-]{0,4}/[a-zA-Z0-9][a-z0-9._-]{0,8}",
            prefix in r"(|hf://|https://huggingface\.co/)",
            before in "[ \t]{0,2}",
            after in "/?[ \r\n]{0,2}",
        ) {
            let source: Source = format!("{before}{prefix}{repo}{after}").parse().unwrap();
            prop_assert_eq!(source.to_string(), format!("hf://{repo}"));
        }
    }
}
