//! The files that a daemon leaves in a model's folder, so that waiting pods need no network.
//!
//! Container images of earlier releases read them, so fields may only be added.

use serde::{Deserialize, Serialize};

use crate::{Assignment, HubName, Revision, Source};

/// The name of the text file that says what is in progress or has failed. The file is absent when
/// there is nothing to report.
pub const PROGRESS: &str = "progress.txt";

/// The content of a JSON file that lies beside a revision's folder while new pods may use that
/// revision.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub source: String,
    pub commit: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hub: Option<HubEntry>,
}

/// Where a revision appears in a Hub client's cache, if its model has a `hubName`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HubEntry {
    pub name: HubName,
    pub commit: String,
}

/// Returns the name of the file that holds a revision's [`Notice`].
pub fn file_name(revision: &str) -> String {
    format!("{revision}.json")
}

/// Where a container leaves a message for its pod's status.
pub const TERMINATION_LOG: &str = "/dev/termination-log";

/// The prepare Job's message, if the cache folder is on a disk of its own and not its mount point.
pub const BELOW_MOUNT_POINT: &str = "the folder is below the disk's mount point";

/// The message of the container that waits for a pod's models, as JSON.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct WaitReport {
    /// The models that were not on the node when the container started.
    pub missed: Vec<String>,
}

impl Notice {
    pub fn new(model: &Assignment, revision: &Revision) -> Self {
        let hub = model.hub_name.clone().map(|name| HubEntry {
            name,
            commit: revision.hub_commit(),
        });
        Self {
            source: revision.identity.source.clone(),
            commit: revision.commit.clone(),
            hub,
        }
    }

    /// Each name by which Hub clients find the revision, with the branch that it was asked for by.
    pub fn hub_entries(&self) -> Vec<(HubEntry, String)> {
        let mut entries = Vec::from_iter(self.hub.clone().map(|entry| (entry, "main".to_owned())));
        if let (Ok(Source::Hub(source)), Some(commit)) = (self.source.parse(), &self.commit) {
            let entry = HubEntry {
                name: (&source).into(),
                commit: commit.clone(),
            };
            entries.push((entry, source.revision));
        }

        entries
    }
}
