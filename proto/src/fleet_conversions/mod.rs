//! Converts between the messages of the internal Fleet service and the domain types.
//!
//! What arrives over the wire is validated like any other input, because names become folders. One
//! stream carries the models of many tenants, so a bad item never fails its message: it is skipped,
//! and reported through [`Skipped`]. The module holds no state.
//!
//! - `assignment`: the desired state that the control plane sends, and what pods mount.
//! - `route`: the routes that it sends, and pauses of origins.
//! - `report`: the report that a daemon sends.
//!
//! This file has the messages and helpers that those share.

mod assignment;
mod report;
mod route;

use std::{fmt::Display, str::FromStr};

use modelcache_manifest::{Error, ModelKey, PinId, Reason, Result};

use crate::fleet;

/// The errors of the items that were skipped in a message.
#[derive(Debug, Default)]
pub struct Skipped(pub Vec<Error>);

impl Skipped {
    /// Returns the parsed value, or records the error under the name `item` and returns `None`.
    pub fn ok_or_record<T>(&mut self, item: impl Display, parsed: Result<T>) -> Option<T> {
        match parsed {
            Ok(value) => Some(value),
            Err(error) => {
                self.0.push(error.about(item));
                None
            }
        }
    }
}

/// Converts every item, and fails at the first bad one.
fn convert_all<A, B, C>(items: Vec<A>) -> Result<C>
where
    B: TryFrom<A, Error = Error>,
    C: FromIterator<B> + IntoIterator<Item = B>,
{
    items.into_iter().map(B::try_from).collect()
}

/// Parses a string field in which empty text means "not set".
fn parse_optional<T: FromStr<Err = Error>>(text: &str) -> Result<Option<T>> {
    if text.is_empty() {
        return Ok(None);
    }
    text.parse().map(Some)
}

impl From<&ModelKey> for fleet::ModelRef {
    fn from(key: &ModelKey) -> Self {
        Self {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
        }
    }
}

impl fleet::ModelRef {
    pub fn parse(&self) -> Result<ModelKey> {
        ModelKey::parse_stored(&self.namespace, &self.name)
    }
}

impl fleet::RevisionRef {
    pub fn new(key: &ModelKey, pin: PinId) -> Self {
        Self {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            pin: pin.to_string(),
        }
    }

    pub fn parse(reference: Option<Self>) -> Result<(ModelKey, PinId)> {
        let reference = reference.unwrap_or_default();
        let key = ModelKey::parse_stored(&reference.namespace, &reference.name)?;
        let pin = reference.pin.parse()?;
        Ok((key, pin))
    }
}

impl From<&Error> for fleet::Problem {
    fn from(error: &Error) -> Self {
        Self {
            reason: error.reason.to_string(),
            message: error.message.clone(),
            concerns_credentials: error.concerns_credentials,
        }
    }
}

impl From<fleet::Problem> for Error {
    fn from(problem: fleet::Problem) -> Self {
        let mut error = Self::new(Reason::named(&problem.reason), problem.message);
        // The field can only add to what the reason implies, because release 0.1.0 does not set it.
        error.concerns_credentials |= problem.concerns_credentials;
        error
    }
}
