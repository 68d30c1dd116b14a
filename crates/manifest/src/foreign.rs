//! A source that only a writer understands.

use std::fmt;

use crate::{Digest, Error, Result, uri::is_fingerprint};

/// A URI of any scheme, kept exactly as it was written. `Display` hides its user and query, as it
/// does for an HTTP URL.
#[derive(Clone, PartialEq, Eq)]
pub struct ForeignSource(String);

impl ForeignSource {
    pub(crate) fn new(text: &str) -> Result<Self> {
        match text.split_once("://") {
            Some((scheme, rest))
                if is_scheme(scheme) && !rest.is_empty() && !rest.contains(char::is_control) =>
            {
                Ok(Self(text.into()))
            }
            _ => Err(Error::invalid(
                "a writer's source is a URI; write it like scheme://place",
            )),
        }
    }

    /// Returns the URI including its secrets.
    pub(crate) fn expose(&self) -> &str {
        &self.0
    }

    pub(crate) fn without_query(&self) -> &str {
        self.0.split('?').next().unwrap_or_default()
    }
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

impl fmt::Display for ForeignSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, rest) = self.without_query().split_once("://").unwrap_or_default();
        let authority = rest.split('/').next().unwrap_or_default();
        let host_start = authority.rfind('@').map_or(0, |at| at + 1);
        write!(f, "{scheme}://{}", &rest[host_start..])?;

        match self.0.split_once('?') {
            Some((_, query)) if is_fingerprint(query) => write!(f, "?{query}"),
            Some((_, query)) => write!(f, "?hidden-{}", Digest::of(query).prefix(16)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Source;

    #[test]
    fn a_foreign_source_is_passed_on_as_written_and_shown_without_secrets() {
        let written = "vault://me:SECRET@host/a b@v1?sig=SECRET";
        let source = Source::of_any_scheme(written).unwrap();
        assert_eq!(source.expose(), written);

        let shown = source.to_string();
        assert!(shown.starts_with("vault://host/a b@v1?hidden-"), "{source}");
        assert_eq!(Source::of_any_scheme(&shown).unwrap().to_string(), shown);

        for text in ["", "--flag", "-x://y", "vault://", "vault://a\nb"] {
            assert!(Source::of_any_scheme(text).is_err(), "{text:?}");
        }
    }
}
