//! What the policies have found in one revision. It is stored, so fields may only be added.

use modelcache_manifest::{Digest, Error};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    /// One for each policy.
    pub findings: Vec<Finding>,
    /// Whether the revision's contents were still unknown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_provisional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub policy: String,
    /// A hash of the rules and the facts that were judged. The finding is out of date once that has
    /// changed.
    pub inputs: Digest,
    pub is_enforced: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub violation: Option<Error>,
}

impl Verdict {
    pub fn is_violated(&self) -> bool {
        self.findings.iter().any(|it| it.violation.is_some())
    }

    /// The violations of enforced policies, each with its policy's name.
    pub fn prohibitions(&self) -> impl Iterator<Item = (&str, &Error)> {
        let enforced = self.findings.iter().filter(|finding| finding.is_enforced);
        enforced.filter_map(|it| Some((it.policy.as_str(), it.violation.as_ref()?)))
    }

    /// The signers that enforced policies have found, each once.
    pub fn signers(&self) -> Vec<String> {
        let enforced = self.findings.iter().filter(|finding| finding.is_enforced);
        let mut signers = Vec::from_iter(enforced.filter_map(|finding| finding.signer.clone()));
        signers.sort();
        signers.dedup();
        signers
    }
}
