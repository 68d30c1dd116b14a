//! `status.rollout`, which stays text so that one that does not parse fails nothing but its own model.

use serde::{Deserialize, Serialize};

use crate::model::Rollout;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct StoredRollout {
    json: String,
    /// The serving revision's name, or why the text does not parse. It is kept since each pass asks.
    serving: Result<Option<String>, String>,
}

impl StoredRollout {
    pub fn new(rollout: &Rollout) -> Self {
        let json = serde_json::to_string(rollout).expect("a rollout is plain data");
        Self {
            json,
            serving: Ok(serving(rollout)),
        }
    }

    /// `revision` is the one that the status names. A rollout without it has parsed, but not as it was meant.
    pub fn flaw(&self, revision: Option<&String>) -> Option<String> {
        match (&self.serving, revision) {
            (Err(cause), _) => Some(cause.clone()),
            (Ok(serving), Some(revision)) if serving.as_ref() != Some(revision) => {
                Some(format!("it lacks the revision {revision}"))
            }
            (Ok(_), _) => None,
        }
    }

    pub fn parse(&self) -> Option<Rollout> {
        serde_json::from_str(&self.json).ok()
    }

    /// `id` is that of a run, or a pin or its start.
    pub fn mentions(&self, id: &str) -> bool {
        self.json.contains(id)
    }
}

fn serving(rollout: &Rollout) -> Option<String> {
    rollout.serving.as_ref().map(|it| it.pin.revision())
}

impl From<String> for StoredRollout {
    fn from(json: String) -> Self {
        let serving = serde_json::from_str(&json)
            .map(|rollout| serving(&rollout))
            .map_err(|error| error.to_string());
        Self { json, serving }
    }
}

impl From<StoredRollout> for String {
    fn from(stored: StoredRollout) -> Self {
        stored.json
    }
}
