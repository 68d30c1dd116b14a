//! Collections: folders that several models of a namespace share, and that pods mount as one.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, ModelKey, Name, Result, quoted};

const CLAIM_PREFIX: &str = "collection-";

/// The name of a collection. It is short enough to follow [`CLAIM_PREFIX`] in a DNS label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Collection(Name);

crate::text_type!(Collection);

impl Collection {
    /// Where a cache folder has its collections, each as `<namespace>/<collection>`.
    pub const FOLDER: &str = "views/collections";

    /// The name that takes a model's place in the collection's claims. So all that holds for a
    /// model's claim, such as being read-only, holds for those.
    pub fn claim_owner(&self) -> &Name {
        &self.0
    }

    /// Undoes [`Self::claim_owner`].
    pub fn of_claim_owner(name: &Name) -> Option<Self> {
        name.as_str().strip_prefix(CLAIM_PREFIX)?.parse().ok()
    }

    pub fn key_in(&self, namespace: &Name) -> ModelKey {
        ModelKey {
            namespace: namespace.clone(),
            name: self.0.clone(),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0.as_str()[CLAIM_PREFIX.len()..]
    }
}

impl FromStr for Collection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name: Name = text.parse()?;
        format!("{CLAIM_PREFIX}{name}")
            .parse()
            .map(Self)
            .map_err(|_| {
                Error::invalid(format!(
                    "{} is too long for a collection; use up to 52 characters",
                    quoted(text)
                ))
            })
    }
}

impl fmt::Display for Collection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
