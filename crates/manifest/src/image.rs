//! Sources in OCI registries: artifacts and container images.

use std::fmt;

use crate::{Digest, Error, Result};

const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageSource {
    /// The registry's host, with an optional port.
    pub registry: String,
    pub repository: String,
    pub reference: Reference,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    Tag(String),
    Digest(Digest),
}

impl ImageSource {
    /// Parses `registry/repository[:tag][@sha256:digest]`, with Docker's defaults.
    pub(crate) fn new(text: &str) -> Result<Self> {
        let text = text.trim_end_matches('/');
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(digest)),
            None => (text, None),
        };
        // A colon that is followed by a slash belongs to the registry's port.
        let (name, tag) = name
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .unwrap_or((name, "latest"));
        let (registry, repository) = name
            .split_once('/')
            .filter(|(host, _)| host.contains(['.', ':']) || *host == "localhost")
            .unwrap_or((DOCKER_HUB, name));

        if !is_valid_registry(registry) {
            return Err(malformed("registry"));
        }
        if !repository.split('/').all(is_valid_repository_part) {
            return Err(malformed("name, which must be in lower case,"));
        }
        let reference = parse_reference(tag, digest)?;

        let registry = Self::registry_named(registry);
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        let prefix = if is_official { "library/" } else { "" };
        Ok(Self {
            repository: format!("{prefix}{repository}"),
            registry,
            reference,
        })
    }

    /// Returns the canonical name of a registry's host. Docker Hub has three names.
    pub fn registry_named(host: &str) -> String {
        match host.to_ascii_lowercase().as_str() {
            "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
            host => host.into(),
        }
    }
}

/// A digest takes precedence, and the tag is then ignored.
fn parse_reference(tag: &str, digest: Option<&str>) -> Result<Reference> {
    if let Some(digest) = digest {
        let digest: Digest = digest
            .strip_prefix("sha256:")
            .and_then(|digits| digits.parse().ok())
            .ok_or_else(|| malformed("digest"))?;
        return Ok(Reference::Digest(digest));
    }
    if !is_alphanumeric_or(tag, b"._-") || tag.starts_with('.') {
        return Err(malformed("tag"));
    }
    Ok(Reference::Tag(tag.into()))
}

fn is_valid_registry(registry: &str) -> bool {
    is_alphanumeric_or(registry, b".-:[]")
        && url::Url::parse(&format!("https://{registry}")).is_ok()
}

fn is_valid_repository_part(part: &str) -> bool {
    is_alphanumeric_or(part, b"._-") && !part.starts_with('.') && part == part.to_ascii_lowercase()
}

/// Whether `text` is not empty, and has only ASCII letters, digits and the given `punctuation`.
fn is_alphanumeric_or(text: &str, punctuation: &[u8]) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

/// The message does not quote the input, because it may hold a password.
fn malformed(part: &str) -> Error {
    Error::invalid(format!(
        "the image's {part} is malformed; write it like oci://ghcr.io/owner/model:tag"
    ))
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => f.write_str(tag),
            Self::Digest(digest) => write!(f, "sha256:{digest}"),
        }
    }
}

impl fmt::Display for ImageSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = match self.reference {
            Reference::Tag(_) => ':',
            Reference::Digest(_) => '@',
        };
        write!(
            f,
            "oci://{}/{}{separator}{}",
            self.registry, self.repository, self.reference
        )
    }
}
