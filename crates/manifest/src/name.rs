//! Names of models, namespaces, groups and nodes. They follow the rules of DNS, because they become
//! the names of folders and of Kubernetes resources.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, error::quoted};

/// A DNS label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name(Arc<str>);

/// A DNS subdomain, as Kubernetes names nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NodeName(Arc<str>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ModelKey {
    #[serde(deserialize_with = "deserialize_namespace")]
    pub namespace: Name,
    #[serde(deserialize_with = "deserialize_stored_name")]
    pub name: Name,
}

const MAX_LABEL_BYTES: usize = 63;
const MAX_SUBDOMAIN_BYTES: usize = 253;

/// The placeholder namespace of cluster-wide models. No real namespace can have this name.
const CLUSTER: &str = "_cluster";

/// It comes before a CompileCache's name in its key. No model and no claim can have such a name, so
/// no pod can mount the archive.
const COMPILE_CACHE_MARK: char = '_';

fn parse_stored_name(text: &str) -> Result<Name> {
    match text.strip_prefix(COMPILE_CACHE_MARK) {
        Some(name) => Ok(marked(&name.parse()?)),
        None => text.parse(),
    }
}

fn marked(name: &Name) -> Name {
    Name(format!("{COMPILE_CACHE_MARK}{name}").into())
}

fn deserialize_stored_name<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Name, D::Error> {
    let text = String::deserialize(deserializer)?;
    parse_stored_name(&text).map_err(serde::de::Error::custom)
}

/// Deserialises a namespace, which unlike other names may be [`CLUSTER`].
fn deserialize_namespace<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Name, D::Error> {
    let text = String::deserialize(deserializer)?;
    Name::namespace(&text).map_err(serde::de::Error::custom)
}

/// Whether `text` has the form of a DNS label. Its length is not checked.
fn has_label_form(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.len() <= MAX_LABEL_BYTES && has_label_form(text) {
            return Ok(Self(text.into()));
        }
        Err(Error::invalid(format!(
            "{} is not a valid name; use 1 to 63 lower-case letters, digits and inner hyphens",
            quoted(text)
        )))
    }
}

impl FromStr for NodeName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.len() <= MAX_SUBDOMAIN_BYTES && text.split('.').all(has_label_form) {
            return Ok(Self(text.into()));
        }
        Err(Error::invalid(format!(
            "{} is not a valid node name; \
             use 1 to 253 lower-case letters, digits, and inner hyphens or dots",
            quoted(text)
        )))
    }
}

impl Name {
    /// Builds a name that reads like `text`, truncated to fit. It ends in `suffix`, which tells it
    /// from similar names and must itself be a DNS label.
    pub fn slug(text: &str, suffix: &str) -> Self {
        let words: Vec<_> = text
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        let mut stem = words.join("-").to_ascii_lowercase();
        // One byte is left for the hyphen before the suffix.
        stem.truncate(MAX_LABEL_BYTES - 1 - suffix.len());

        let name = format!("{}-{suffix}", stem.trim_end_matches('-'));
        Self(name.trim_start_matches('-').into())
    }

    /// Parses the name of a namespace. Empty text means `default`.
    pub fn namespace(text: &str) -> Result<Self> {
        match text.trim() {
            "" => Ok(Self("default".into())),
            CLUSTER => Ok(Self(CLUSTER.into())),
            text => text
                .parse()
                .map_err(|error: Error| error.about("namespace")),
        }
    }
}

impl ModelKey {
    pub fn parse(namespace: &str, name: &str) -> Result<Self> {
        Ok(Self {
            namespace: Name::namespace(namespace)?,
            name: name.parse()?,
        })
    }

    /// Like [`Self::parse`], for a key that modelcache itself has written. That may be a compile
    /// cache's.
    pub fn parse_stored(namespace: &str, name: &str) -> Result<Self> {
        Ok(Self {
            namespace: Name::namespace(namespace)?,
            name: parse_stored_name(name)?,
        })
    }

    /// Returns the key under which the archive of a CompileCache is stored.
    pub fn of_compile_cache(namespace: &str, name: &str) -> Result<Self> {
        Ok(Self {
            namespace: namespace.parse()?,
            name: marked(&name.parse()?),
        })
    }

    /// Undoes [`Self::of_compile_cache`]. It is `None` for a model.
    pub fn compile_cache_name(&self) -> Option<&str> {
        self.name.as_str().strip_prefix(COMPILE_CACHE_MARK)
    }

    pub fn is_compile_cache(&self) -> bool {
        self.compile_cache_name().is_some()
    }

    /// Returns the key of a cluster-wide model.
    pub fn of_cluster(name: Name) -> Self {
        Self {
            namespace: Name(CLUSTER.into()),
            name,
        }
    }

    pub fn is_cluster_wide(&self) -> bool {
        self.namespace.as_str() == CLUSTER
    }

    /// Returns the name of the claim through which the pods of a group mount the model.
    pub fn claim_name(&self, group: &Name) -> String {
        format!("{}.{group}", self.name)
    }
}

impl fmt::Display for ModelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Implements the string conversions, `as_str` and `Display` for a type of name.
macro_rules! name_type {
    ($type:ty) => {
        crate::text_type!($type);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}
name_type!(Name);
name_type!(NodeName);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_that_could_leave_a_folder_are_refused() {
        for text in ["", "..", "a/b", "A", "-a", "a-", "a.b", &"a".repeat(64)] {
            assert!(text.parse::<Name>().is_err(), "{text:?}");
        }
        for text in ["", "..", "a/b", "a..b", &"a".repeat(254)] {
            assert!(text.parse::<NodeName>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn the_key_of_a_compile_cache_can_be_stored_but_not_given() {
        let key = ModelKey::of_compile_cache("team", "compile-1").unwrap();
        let json = serde_json::to_string(&key).unwrap();
        assert_eq!(serde_json::from_str::<ModelKey>(&json).unwrap(), key);
        assert!(ModelKey::parse("team", key.name.as_str()).is_err());
        assert!(ModelKey::parse_stored("team", "_../x").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_makes_a_valid_slug(text in ".{0,200}") {
            let slug = Name::slug(&text, "0123abcd");
            prop_assert_eq!(slug.as_str().parse::<Name>().unwrap(), slug);
        }
    }
}
