//! Artifacts and images in OCI registries.

use std::fmt;

use crate::{Digest, Error, Result};

const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageSource {
    /// A host, with an optional port.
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
    /// `registry/repository[:tag][@sha256:digest]`, with Docker's defaults.
    pub(crate) fn new(text: &str) -> Result<Self> {
        // The text is not repeated: it may hold a password.
        let malformed = |part: &str| {
            Error::invalid(format!(
                "the image's {part} is malformed; write it like oci://ghcr.io/owner/model:tag"
            ))
        };
        let text = text.trim_end_matches('/');
        let (name, digest) = text
            .split_once('@')
            .map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) = name
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .unwrap_or((name, "latest"));
        let has_registry =
            |(host, _): &(&str, &str)| host.contains(['.', ':']) || *host == "localhost";
        let (registry, repository) = name
            .split_once('/')
            .filter(has_registry)
            .unwrap_or((DOCKER_HUB, name));

        let is_made_of = |text: &str, more: &[u8]| {
            !text.is_empty()
                && text
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || more.contains(&it))
        };
        if !is_made_of(registry, b".-:[]")
            || url::Url::parse(&format!("https://{registry}")).is_err()
        {
            return Err(malformed("registry"));
        }
        let is_part = |part: &str| {
            is_made_of(part, b"._-") && !part.starts_with('.') && part == part.to_ascii_lowercase()
        };
        if !repository.split('/').all(is_part) {
            return Err(malformed("name, which must be in lower case,"));
        }
        let reference = match digest {
            Some(digest) => Reference::Digest(
                digest
                    .strip_prefix("sha256:")
                    .and_then(|it| it.parse().ok())
                    .ok_or_else(|| malformed("digest"))?,
            ),
            None if is_made_of(tag, b"._-") && !tag.starts_with('.') => Reference::Tag(tag.into()),
            None => return Err(malformed("tag")),
        };
        let registry = Self::registry_named(registry);
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        Ok(Self {
            repository: format!("{}{repository}", if is_official { "library/" } else { "" }),
            registry,
            reference,
        })
    }

    /// Docker Hub goes by three names.
    pub fn registry_named(host: &str) -> String {
        match host.to_ascii_lowercase().as_str() {
            "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
            host => host.into(),
        }
    }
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
        let separator = if matches!(self.reference, Reference::Tag(_)) {
            ':'
        } else {
            '@'
        };
        write!(
            f,
            "oci://{}/{}{separator}{}",
            self.registry, self.repository, self.reference
        )
    }
}
