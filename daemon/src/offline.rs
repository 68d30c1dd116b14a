//! Answers from a cache folder alone, for when no daemon runs. Every call blocks.

use modelcache_manifest::{Match, Result};
use modelcache_proto::v1::{LookupRequest, LookupResponse, NodeModel};

use crate::{
    question::{Question, Subject, miss},
    store::{Record, Shelf, Store},
};

/// With no namespace given, any will do: whoever can run this can read the whole folder.
fn records(store: &Store, namespace: &str) -> Result<Vec<(Shelf, Record)>> {
    let mut records = store.records()?;
    records.retain(|(shelf, _)| namespace.is_empty() || shelf.namespace() == namespace);
    Ok(records)
}

pub fn lookup(store: &Store, asked: &LookupRequest) -> Result<LookupResponse> {
    let question = Question::parse(asked)?;
    let records = records(store, asked.namespace.trim())?;
    let is_meant = |(shelf, record): &&(Shelf, Record)| {
        let is_current = || store.current(shelf) == Some(record.name());
        match &question.subject {
            Subject::Name(name) => name == shelf.name() && is_current(),
            Subject::Source(request) => {
                request.matches(&record.revision.identity, record.revision.commit.as_deref()) == Match::Exact
                    && (request.is_immutable() || is_current())
            }
        }
    };
    let meant: Vec<_> = records.iter().filter(is_meant).collect();
    if let Some((shelf, record)) = meant.iter().find(|(shelf, record)| store.is_whole(shelf, record)) {
        return Ok(hit(store, shelf, record));
    }
    if !meant.is_empty() {
        return Ok(miss("Damaged", format!("a file of {question} is missing or changed; pull it again")));
    }
    let held = records.iter().map(|(_, record)| (&record.revision.identity, record.revision.commit.as_deref()));
    let absent = || miss("NotCached", format!("{question} is not in {}; pull it first", store.root().display()));
    Ok(question.other_selection(held).unwrap_or_else(absent))
}

pub fn list(store: &Store, namespace: &str) -> Result<Vec<NodeModel>> {
    let describe = |(shelf, record): (Shelf, Record)| {
        let (is_whole, identity) = (store.is_whole(&shelf, &record), &record.revision.identity);
        let LookupResponse { namespace, name, revision, commit, path, bytes_total, .. } = hit(store, &shelf, &record);
        let model = NodeModel {
            source: identity.source.clone(),
            include: identity.selection.include(),
            exclude: identity.selection.exclude(),
            namespace,
            name,
            revision,
            commit,
            bytes_total,
            ..NodeModel::default()
        };
        if is_whole {
            return NodeModel { state: "Ready".into(), bytes_done: bytes_total, path, ..model };
        }
        let message = "a file is missing or changed; pull it again".into();
        NodeModel { state: "Failed".into(), reason: "Damaged".into(), message, ..model }
    };
    Ok(records(store, namespace)?.into_iter().map(describe).collect())
}

/// The answer for a revision that was found whole.
pub fn hit(store: &Store, shelf: &Shelf, record: &Record) -> LookupResponse {
    LookupResponse {
        hit: true,
        revision: record.name(),
        path: store.folder(shelf, record).display().to_string(),
        sub_path: record.name(),
        namespace: shelf.namespace().into(),
        name: shelf.name().to_string(),
        commit: record.revision.commit.clone().unwrap_or_default(),
        bytes_done: record.revision.bytes,
        bytes_total: record.revision.bytes,
        ..LookupResponse::default()
    }
}
