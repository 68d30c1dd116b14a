//! Builds the answers to lookups.

use modelcache_manifest::{Assignment, Error};
use modelcache_proto::v1::LookupResponse;
use modelcache_store::{ModelId, Store, model::Record};

/// The answer for a revision that was found intact.
pub fn hit(store: &Store, model: &ModelId, record: &Record) -> LookupResponse {
    LookupResponse {
        hit: true,
        revision: record.name(),
        path: store.revision(model, record).path().display().to_string(),
        sub_path: record.name(),
        namespace: model.namespace().into(),
        name: model.name().to_string(),
        commit: record.revision.commit.clone().unwrap_or_default(),
        bytes_done: record.revision.bytes,
        bytes_total: record.revision.bytes,
        ..LookupResponse::default()
    }
}

pub fn miss(reason: &str, message: impl Into<String>) -> LookupResponse {
    LookupResponse {
        reason: reason.into(),
        message: message.into(),
        ..LookupResponse::default()
    }
}

/// The answer for a model whose spec has no revision yet.
pub fn unresolved(model: &Assignment) -> LookupResponse {
    match &model.error {
        Some(error) => failed(model, error),
        None => {
            let message = format!("{} is being resolved; wait for it", model.identity);
            about(model, miss("Resolving", message))
        }
    }
}

pub fn failed(model: &Assignment, error: &Error) -> LookupResponse {
    about(model, miss(error.reason.as_str(), &error.message))
}

fn about(model: &Assignment, answer: LookupResponse) -> LookupResponse {
    LookupResponse {
        namespace: model.key.namespace.to_string(),
        name: model.key.name.to_string(),
        ..answer
    }
}
