//! Answers from a cache folder alone, for when no daemon runs. Every call blocks.

use modelcache_manifest::{Error, Match, Reason, Result};
use modelcache_proto::v1::{
    CollectGarbageResponse, ListResponse, LookupRequest, LookupResponse, NodeModel, VerifiedModel, VerifyRequest,
};

use crate::{
    eviction::Holds,
    question::{Question, Subject, miss},
    store::{Flaw, Record, Shelf, Store},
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

pub fn list(store: &Store, namespace: &str) -> Result<ListResponse> {
    let describe = |(shelf, record): (Shelf, Record)| {
        let is_whole = store.is_whole(&shelf, &record);
        let identity = &record.revision.identity;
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
    let mut models = records(store, namespace)?.into_iter().map(describe).collect();
    let capacity = store.capacity().unwrap_or_default();
    holds(store).account_for(&mut models, &store.inventory()?, namespace);
    Ok(ListResponse {
        models,
        cached_bytes: capacity.cached_bytes,
        free_bytes: capacity.free_bytes,
        ..Default::default()
    })
}

fn holds(store: &Store) -> Holds {
    Holds::new(store.desired().unwrap_or_default(), Some(Default::default()))
}

/// `everything` also takes what `pull` last gave for each source.
pub fn collect_garbage(store: &Store, is_dry_run: bool, everything: bool) -> Result<CollectGarbageResponse> {
    if store.passport::<serde_json::Value>().is_some() {
        let message = "pods may be using this folder, and only the control plane knows; run `kubectl modelcache gc`";
        return Err(Error::new(Reason::CacheUnusable, message));
    }
    if !store.has_format()? {
        return Ok(Default::default());
    }
    let locks = (!is_dry_run).then(|| store.lock_out_others()).transpose()?;
    let holds = Holds { drops_pulled: everything, ..holds(store) };
    let inventory = store.inventory()?;
    let mut plan = holds.plan(&inventory, u64::MAX);
    if let Some((_daemon, eviction)) = locks {
        let withdrawn = eviction.withdraw(plan.folders());
        eviction.carry_out(&mut plan, withdrawn, &inventory, &holds)?;
    }
    Ok(holds.report(&plan, &inventory))
}

pub(crate) fn all_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(16)
}

pub(crate) fn is_asked(asked: &VerifyRequest, shelf: &Shelf) -> bool {
    ["", shelf.namespace()].contains(&asked.namespace.as_str())
        && ["", shelf.name().as_str()].contains(&asked.name.as_str())
}

pub(crate) fn verdict(shelf: &Shelf, record: &Record, flaws: &[Flaw]) -> VerifiedModel {
    VerifiedModel {
        namespace: shelf.namespace().into(),
        name: shelf.name().to_string(),
        revision: record.name(),
        bytes: record.files().iter().map(|file| file.size).sum(),
        damaged_files: flaws.iter().map(|flaw| flaw.path.to_string()).collect(),
        ..VerifiedModel::default()
    }
}

/// What is damaged is a miss from then on.
pub fn verify(store: &Store, asked: &VerifyRequest) -> Result<Vec<(VerifiedModel, Shelf, Record)>> {
    let check = |(shelf, record): (Shelf, Record)| {
        let flaws = store.find_flaws(&shelf, &record, (all_cores(), &|_| ()));
        let failure = flaws.iter().try_for_each(|flaw| store.condemn(&shelf, &record, flaw)).err();
        let message = failure.map(|error| error.message).unwrap_or_default();
        (VerifiedModel { message, ..verdict(&shelf, &record, &flaws) }, shelf, record)
    };
    Ok(store.records()?.into_iter().filter(|(shelf, _)| is_asked(asked, shelf)).map(check).collect())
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
