//! Names of models, namespaces, groups and nodes. They become folders and resource names, so they follow DNS.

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
    #[serde(deserialize_with = "stored_namespace")]
    pub namespace: Name,
    pub name: Name,
}

/// Stands for the namespace of a model of the whole cluster. No real one can have this name.
const CLUSTER: &str = "_cluster";

fn stored_namespace<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Name, D::Error> {
    Name::namespace(&String::deserialize(from)?).map_err(serde::de::Error::custom)
}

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
        if text.len() <= 63 && has_label_form(text) {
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
        if text.len() <= 253 && text.split('.').all(has_label_form) {
            return Ok(Self(text.into()));
        }
        Err(Error::invalid(format!(
            "{} is not a valid node name; use 1 to 253 lower-case letters, digits, and inner hyphens or dots",
            quoted(text)
        )))
    }
}

impl Name {
    /// A name that reads like `text`, cut to fit, and told apart from similar ones by `suffix`, which must be a label.
    pub fn slug(text: &str, suffix: &str) -> Self {
        let words: Vec<_> = text
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        let mut stem = words.join("-").to_ascii_lowercase();
        stem.truncate(62 - suffix.len());
        Self(
            format!("{}-{suffix}", stem.trim_end_matches('-'))
                .trim_start_matches('-')
                .into(),
        )
    }

    /// An empty namespace means `default`.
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

    pub fn of_cluster(name: Name) -> Self {
        Self {
            namespace: Name(CLUSTER.into()),
            name,
        }
    }

    pub fn is_of_cluster(&self) -> bool {
        self.namespace.as_str() == CLUSTER
    }

    /// The claim through which pods of a group mount the model.
    pub fn claim_name(&self, group: &Name) -> String {
        format!("{}.{group}", self.name)
    }
}

impl fmt::Display for ModelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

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

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_makes_a_valid_slug(text in ".{0,200}") {
            let slug = Name::slug(&text, "0123abcd");
            prop_assert_eq!(slug.as_str().parse::<Name>().unwrap(), slug);
        }
    }
}
