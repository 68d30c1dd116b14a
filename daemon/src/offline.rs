//! Answers from a cache folder alone, for when no daemon runs. Every call blocks.

use modelcache_manifest::{Error, InUse, Match, Reason, Result};
use modelcache_proto::v1::{
    CollectGarbageResponse, ListResponse, LookupRequest, LookupResponse, NodeModel, VerifiedModel,
    VerifyRequest,
};
use modelcache_store::{
    ModelId, Store,
    blob::Effort,
    model::{Eviction, Record},
    space::Footprint,
};

pub use crate::cache::checks::check_store as diagnose;
use crate::{
    api::{
        answer,
        query::{Query, Subject},
    },
    gc::{plan::GcRoots, remove, report},
    replicas::model_dir,
    scrub::{is_selected, verified_model},
};

/// The result of verifying one revision, with what is needed to repair it.
pub struct Verified {
    pub result: VerifiedModel,
    pub model: ModelId,
    pub record: Record,
}

/// An empty namespace stands for all, since whoever can run this can read the whole folder.
fn records(store: &Store, namespace: &str) -> Result<Vec<(ModelId, Record)>> {
    let mut records = store.models().records()?;
    records.retain(|(model, _)| namespace.is_empty() || model.namespace() == namespace);
    Ok(records)
}

/// Finds the revision that a lookup would, whether or not it is intact.
pub fn find(store: &Store, request: &LookupRequest) -> Result<Option<(ModelId, Record)>> {
    let query = Query::parse(request, str::parse)?;
    let mut records = records(store, request.namespace.trim())?;
    records.retain(|(model, record)| answers(&query, store, model, record));
    if let [(first, one), others @ ..] = &records[..]
        && let Some((second, _)) = others.iter().find(|(_, other)| other.seal != one.seal)
    {
        return Err(Error::invalid(format!(
            "{query} may mean {first} or {second}; give its name and --namespace"
        )));
    }

    Ok(records.into_iter().next())
}

pub fn lookup(store: &Store, request: &LookupRequest) -> Result<LookupResponse> {
    let query = Query::parse(request, str::parse)?;
    let records = records(store, request.namespace.trim())?;

    let mut is_damaged = false;
    for (model, record) in &records {
        if !answers(&query, store, model, record) {
            continue;
        }
        if store.revision(model, record).is_intact()? {
            return Ok(answer::hit(store, model, record));
        }
        is_damaged = true;
    }
    if is_damaged {
        return Ok(answer::miss(
            "Damaged",
            format!("a file of {query} is missing or changed; pull it again"),
        ));
    }

    let revisions = records.iter().map(|(_, record)| &record.revision);
    if let Some(miss) = query.miss_for_other_selection(revisions) {
        return Ok(miss);
    }
    Ok(answer::miss(
        "NotCached",
        format!(
            "{query} is not in {}; pull it first",
            store.root().display()
        ),
    ))
}

fn answers(query: &Query, store: &Store, model: &ModelId, record: &Record) -> bool {
    let is_current = || store.model(model).current() == Some(record.name());
    match &query.subject {
        Subject::Name(name) => name == model.name() && is_current(),
        Subject::Source(request) => {
            let revision = &record.revision;
            request.matches(&revision.identity, revision.commit.as_deref()) == Match::Exact
                && (request.is_immutable() || is_current())
        }
    }
}

pub fn list(store: &Store, namespace: &str) -> Result<ListResponse> {
    let records = records(store, namespace)?;
    let mut models = records
        .iter()
        .map(|(model, record)| describe(store, model, record))
        .collect();
    report::add_usage(
        &mut models,
        &roots(store)?,
        &store.models().inventory()?,
        namespace,
    );
    let capacity = store.space().capacity().unwrap_or_default();
    Ok(ListResponse {
        models,
        cached_bytes: capacity.cached_bytes,
        free_bytes: capacity.free_bytes,
        ..Default::default()
    })
}

fn describe(store: &Store, model: &ModelId, record: &Record) -> NodeModel {
    let revision = &record.revision;
    let mut entry = NodeModel {
        namespace: model.namespace().into(),
        name: model.name().to_string(),
        source: revision.identity.source.clone(),
        include: revision.identity.selection.include(),
        exclude: revision.identity.selection.exclude(),
        revision: record.name(),
        commit: revision.commit.clone().unwrap_or_default(),
        bytes_total: revision.bytes,
        ..NodeModel::default()
    };
    let folder = store.revision(model, record);
    if folder.is_intact() == Ok(true) {
        entry.state = "Ready".into();
        entry.bytes_done = revision.bytes;
        entry.path = folder.path().display().to_string();
    } else {
        entry.state = "Failed".into();
        entry.reason = "Damaged".into();
        entry.message = "a file is missing or changed; pull it again".into();
    }
    entry
}

/// Keeps the assignments that a daemon has last saved in this folder.
fn roots(store: &Store) -> Result<GcRoots> {
    let desired = match store.read_assignments()? {
        Some(desired) => desired,
        None => model_dir::assignments_from_folders(store)?,
    };
    Ok(GcRoots::new(
        std::sync::Arc::new(desired),
        Some(InUse::new()),
    ))
}

pub struct GcOptions {
    pub is_dry_run: bool,
    /// Whether to remove the latest pull of each source too.
    pub drops_pulled: bool,
}

pub fn collect_garbage(store: &Store, options: GcOptions) -> Result<CollectGarbageResponse> {
    if store.has_credentials() {
        let message = "pods may be using this folder, and only the control plane knows; run \
                       `kubectl modelcache gc`";
        return Err(Error::new(Reason::CacheUnusable, message));
    }
    if !store.exists()? {
        return Ok(Default::default());
    }

    let eviction = if options.is_dry_run {
        None
    } else {
        Some(Eviction::begin_offline(store)?)
    };
    let roots = GcRoots {
        drops_pulled: options.drops_pulled,
        ..roots(store)?
    };
    let inventory = store.models().inventory()?;
    let mut plan = roots.plan(&inventory, Footprint::EVERYTHING);
    if let Some(eviction) = eviction {
        let withdrawn = eviction.withdraw(plan.folders());
        remove::carry_out(&eviction, &mut plan, withdrawn, &inventory)?;
    }
    Ok(report::of_plan(&plan, &roots, &inventory))
}

/// Reads every file of the selected revisions. A damaged revision is a miss from then on.
pub fn verify(store: &Store, request: &VerifyRequest) -> Result<Vec<Verified>> {
    let mut verified = Vec::new();
    for (model, record) in store.models().records()? {
        if !is_selected(request, &model) {
            continue;
        }
        let revision = store.revision(&model, &record);
        let findings = revision.find_corrupt_files(Effort::all_cores());
        let mut result = verified_model(&model, &record, &findings);
        if let Err(error) = findings
            .corrupt
            .iter()
            .try_for_each(|file| revision.quarantine(file))
        {
            result.message = error.message;
        }
        verified.push(Verified {
            result,
            model,
            record,
        });
    }
    Ok(verified)
}
