//! Warnings about a model. A warning never keeps the model from being published.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::quoted;

const NAMES_SHOWN: usize = 3;
const MAX_WARNINGS_PER_REASON: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub reason: WarningReason,
    pub message: String,
}

/// The kind of a [`Warning`], with the most severe first. The variants' names are public API,
/// because they are the reasons of the condition `Warning`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WarningReason {
    LfsPointer,
    MissingFiles,
    BrokenFile,
    NotChecked,
    UnnamedLayer,
    UnmatchedPattern,
    /// Advice raises no condition, because nothing is wrong. A reason that only a newer release
    /// knows is also parsed as this.
    #[serde(other)]
    Advice,
}

impl WarningReason {
    /// The reasons that raise the condition `Warning`, which are all but `Advice`.
    pub const ALL: [Self; 6] = [
        Self::LfsPointer,
        Self::MissingFiles,
        Self::BrokenFile,
        Self::NotChecked,
        Self::UnnamedLayer,
        Self::UnmatchedPattern,
    ];

    pub fn named(name: &str) -> Self {
        Self::ALL
            .into_iter()
            .find(|reason| reason.to_string() == name)
            .unwrap_or(Self::Advice)
    }
}

impl fmt::Display for WarningReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Warning {
    pub fn new(reason: WarningReason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
        }
    }

    /// Removes duplicates, keeps only a few warnings for each reason, and puts the most severe
    /// first. The list must stay short, because it is stored in a model's status.
    pub fn condense(warnings: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut kept: Vec<Self> = Vec::new();
        for warning in warnings {
            let with_same_reason = kept
                .iter()
                .filter(|other| other.reason == warning.reason)
                .count();
            if with_same_reason < MAX_WARNINGS_PER_REASON && !kept.contains(&warning) {
                kept.push(warning);
            }
        }
        kept.sort_by_key(|warning| warning.reason);
        kept
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Quotes the first few names, and says how many more there are.
pub fn quoted_list<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names
        .by_ref()
        .take(NAMES_SHOWN)
        .map(|name| quoted(name.as_ref()))
        .collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
