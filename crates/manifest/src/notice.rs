//! What a daemon leaves in a model's folder for pods that wait, so that they need no network. Images of earlier
//! releases read it, so fields may only be added.

use serde::{Deserialize, Serialize};

/// Plain lines that say what is under way or wrong. It is absent when nothing is.
pub const PROGRESS: &str = "progress.txt";

/// Stands beside a revision's folder while new pods may use it.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub source: String,
    pub commit: Option<String>,
}

pub fn file_name(revision: &str) -> String {
    format!("{revision}.json")
}
