//! What the control plane wants on a node. Nothing here is secret, so daemons keep it on disk.

use serde::{Deserialize, Serialize};

use crate::{Digest, Identity, ModelKey, Pin, PinId, Problem, Request, Verification};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Desired {
    /// Grows with each new leader, so that a daemon can tell a deposed one.
    pub epoch: u64,
    pub models: Vec<Assignment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub key: ModelKey,
    /// What the spec asks for now, which may not be resolved yet.
    pub identity: Identity,
    /// The first is current; any other is being rolled out.
    pub revisions: Vec<Revision>,
    /// Why the spec is not resolved.
    pub problem: Option<Problem>,
    /// Changes with the spec or its credentials, which makes a failed fetch worth trying again at once.
    pub retry_token: String,
}

/// A small reference to a pin and its seal, which can be too large to send along.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub pin: PinId,
    pub seal: Option<Digest>,
    pub identity: Identity,
    pub commit: Option<String>,
    pub bytes: u64,
    pub files: u32,
    pub verification: Verification,
}

impl Revision {
    pub fn new(request: &Request, pin: &Pin) -> Self {
        Self {
            pin: pin.id(),
            seal: None,
            identity: request.identity(),
            commit: pin.commit().map(Into::into),
            bytes: pin.bytes(),
            files: pin.files().len() as u32,
            verification: pin.verification(),
        }
    }
}
