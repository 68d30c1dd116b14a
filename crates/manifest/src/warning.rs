//! What is said about a model that is published all the same.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::quoted;

const NAMES_SHOWN: usize = 3;
const MAX_WARNINGS_FOR_A_REASON: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub reason: WarningReason,
    pub message: String,
}

/// The gravest comes first. These names are public: they are the reasons of the condition `Warning`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WarningReason {
    LfsPointer,
    MissingFiles,
    BrokenFile,
    NotChecked,
    UnnamedLayer,
    UnmatchedPattern,
    /// Nothing is wrong, so it raises no condition. A reason that only a newer release knows reads as this.
    #[serde(other)]
    Advice,
}

impl WarningReason {
    /// Those that raise the condition.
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

    /// Each once, the gravest first, and few for each reason, since they are stored in a model's status.
    pub fn condense(warnings: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut kept: Vec<Self> = Vec::new();
        for warning in warnings {
            let alike = kept.iter().filter(|it| it.reason == warning.reason).count();
            if alike < MAX_WARNINGS_FOR_A_REASON && !kept.contains(&warning) {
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

/// The first few names, quoted, and how many more there are.
pub fn some_quoted<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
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
