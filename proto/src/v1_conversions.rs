//! Helpers for the messages of the public API, and their conversions to and from the domain types.

use modelcache_manifest::{Identity, ModelKey, ReplicaReport, Request, Result, Revision};

use crate::v1::{
    Check, Condition, EnsureRequest, EnsureResponse, LookupRequest, LookupResponse, Model,
    ModelSpec, NodeModel,
};

impl ModelSpec {
    #[doc(hidden)]
    pub fn request(&self) -> Result<Request> {
        let request = Request::parse(&self.source, &self.include, &self.exclude, &self.sha256)?;
        Ok(request.with_unpack(self.unpack))
    }

    #[doc(hidden)]
    pub fn for_request(request: &Request, node_groups: Vec<String>) -> Self {
        Self {
            source: request.source.expose(),
            node_groups,
            include: request.include(),
            exclude: request.selection.exclude(),
            sha256: request.sha256.map(String::from).unwrap_or_default(),
            unpack: request.unpack,
            ..Self::default()
        }
    }
}

impl Model {
    /// Returns the condition of this type, such as `Ready`.
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|condition| condition.r#type == kind)
    }
}

impl Condition {
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

impl Check {
    /// Builds a check that has passed or failed. `outcome` holds what was found, or else what is
    /// wrong and the remedy.
    #[doc(hidden)]
    pub fn new(name: &str, outcome: Result<impl ToString, impl ToString>) -> Self {
        let (result, message) = match outcome {
            Ok(finding) => ("Passed", finding.to_string()),
            Err(error) => ("Failed", error.to_string()),
        };
        Self {
            name: name.into(),
            result: result.into(),
            message,
        }
    }

    #[doc(hidden)]
    pub fn warning(name: &str, message: impl ToString) -> Self {
        Self {
            name: name.into(),
            result: "Warning".into(),
            message: message.to_string(),
        }
    }
}

impl NodeModel {
    #[doc(hidden)]
    pub fn unresolved(key: &ModelKey, identity: &Identity) -> Self {
        Self {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            source: identity.source.clone(),
            include: identity.selection.include(),
            exclude: identity.selection.exclude(),
            unpack: identity.unpack,
            state: "Resolving".into(),
            ..Self::default()
        }
    }

    #[doc(hidden)]
    pub fn new(revision: &Revision, replica: &ReplicaReport) -> Self {
        let error = replica.state.error();
        Self {
            revision: revision.pin.revision(),
            commit: revision.commit.clone().unwrap_or_default(),
            state: replica.state.as_str().into(),
            reason: error
                .map(|error| error.reason.to_string())
                .unwrap_or_default(),
            message: error.map(|error| error.message.clone()).unwrap_or_default(),
            bytes_done: replica.bytes_done,
            bytes_total: replica.bytes_total,
            origin_bytes: replica.traffic.origin_bytes,
            peer_bytes: replica.traffic.peer_bytes,
            ..Self::unresolved(&replica.key, &revision.identity)
        }
    }
}

/// Implements `From` between two messages that have exactly the same fields.
macro_rules! same_fields {
    ($from:ident => $to:ident: $($field:ident),*) => {
        impl From<$from> for $to {
            fn from($from { $($field),* }: $from) -> Self {
                Self { $($field),* }
            }
        }
    };
}
same_fields!(EnsureRequest => LookupRequest:
    source, name, namespace, include, exclude, sha256, unpack);
same_fields!(LookupResponse => EnsureResponse:
    hit, reason, revision, path, claim_name, sub_path, message, namespace, name, commit,
    bytes_done, bytes_total, node);
