//! Builds the conditions of models, groups and nodes.

use std::time::SystemTime;

use modelcache_manifest::Error;

use crate::model::Condition;

/// How many names a message lists.
const MAX_NAMES: usize = 3;

/// A condition's reason and message.
#[derive(Clone, Debug)]
pub struct Cause {
    pub reason: String,
    pub message: String,
}

impl Cause {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            message: message.into(),
        }
    }
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        Self::new(error.reason.as_str(), &error.message)
    }
}

/// Collects an object's conditions. Each keeps its time for as long as its truth stays the same.
pub struct Conditions<'a> {
    previous: &'a [Condition],
    now: SystemTime,
    conditions: Vec<Condition>,
}

impl<'a> Conditions<'a> {
    pub fn new(previous: &'a [Condition], now: SystemTime) -> Self {
        Self {
            previous,
            now,
            conditions: Vec::new(),
        }
    }

    pub fn add(mut self, type_: &str, is_true: bool, cause: Cause) -> Self {
        let unchanged = self
            .previous
            .iter()
            .find(|old| old.type_ == type_ && old.is_true == is_true);
        let last_transition_time = match unchanged {
            Some(old) => old.last_transition_time.clone(),
            None => humantime::format_rfc3339_seconds(self.now).to_string(),
        };
        self.conditions.push(Condition {
            type_: type_.into(),
            is_true,
            reason: cause.reason,
            message: cause.message,
            last_transition_time,
        });
        self
    }

    /// Adds a condition that is true only while something is out of the ordinary.
    pub fn add_abnormal(self, type_: &str, cause: Option<Cause>) -> Self {
        match cause {
            Some(cause) => self.add(type_, true, cause),
            None => self.add(type_, false, Cause::new("AsExpected", "")),
        }
    }

    pub fn finish(self) -> Vec<Condition> {
        self.conditions
    }
}

/// Lists a few of the names and counts the rest, so that a message stays short on a thousand nodes.
pub fn name_some<T: ToString>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let listed: Vec<_> = names
        .by_ref()
        .take(MAX_NAMES)
        .map(|name| name.to_string())
        .collect();
    let listed = listed.join(", ");
    match names.count() {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}

pub fn origin_fallback(nodes: &str) -> Cause {
    let remedy = "let the daemons reach each other's port; their logs name the peers that failed";
    Cause::new(
        "NoUsablePeer",
        format!("{nodes} read the origin for want of a usable peer; {remedy}"),
    )
}
