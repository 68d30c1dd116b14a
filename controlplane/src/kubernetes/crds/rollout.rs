//! A model's `status.rollout`, as it is stored.
//!
//! It stays text when the object is read, so that a rollout that does not parse affects only its
//! own model.

use serde::{Deserialize, Serialize};

use crate::model::Rollout;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct StoredRollout {
    json: String,
    /// The name of the serving revision, or the reason why the text does not parse. It is cached,
    /// since every reconcile pass needs it.
    serving: Result<Option<String>, String>,
}

impl StoredRollout {
    pub fn new(rollout: &Rollout) -> Self {
        let json = serde_json::to_string(rollout).expect("a rollout is plain data");
        Self {
            json,
            serving: Ok(serving_revision(rollout)),
        }
    }

    /// Returns why the rollout cannot be used, or `None` if it can. `revision` is the serving
    /// revision that the status names. A rollout that does not serve that revision has parsed, but
    /// has been misread.
    pub fn why_unusable(&self, revision: Option<&String>) -> Option<String> {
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

    /// Whether the text contains `id`, which is the id of a writer's run, a pin, or a prefix of a
    /// pin.
    pub fn mentions(&self, id: &str) -> bool {
        self.json.contains(id)
    }
}

fn serving_revision(rollout: &Rollout) -> Option<String> {
    rollout
        .serving
        .as_ref()
        .map(|serving| serving.pin.revision())
}

impl From<String> for StoredRollout {
    fn from(json: String) -> Self {
        let serving = serde_json::from_str(&json)
            .map(|rollout| serving_revision(&rollout))
            .map_err(|error| error.to_string());
        Self { json, serving }
    }
}

impl From<StoredRollout> for String {
    fn from(stored: StoredRollout) -> Self {
        stored.json
    }
}
