//! Describes a cache folder's revisions for an export, or for an import from that folder. Every
//! call blocks.

use std::fs::File;

use modelcache_manifest::{Error, Evidence, Offer, Original, Pin, Reason, Result, SealedFile};
use modelcache_origin::local::{
    LocalFile,
    export::{Exported, Layer, Model, Packed},
};
use modelcache_store::{
    ModelId, Store,
    model::{Integrity, Record},
};

use crate::approval;

fn describe(store: &Store, model: &ModelId, record: &Record) -> Result<Exported> {
    let pin = store.revision(model, record).pin()?;
    let archives = pin.as_ref().and_then(Pin::archives).cloned();
    if record.unpacked.is_some() && archives.is_none() {
        let message = format!(
            "the cache does not say how {model} was unpacked; pull it into an empty folder, and \
             use that"
        );
        return Err(Error::new(Reason::ManifestLost, message));
    }

    let assignment = match model {
        ModelId::Assigned(key) => store
            .read_assignments()?
            .and_then(|desired| desired.model(key).cloned()),
        ModelId::Pulled(_) => None,
    };
    let evidence = pin.as_ref().map(|pin| pin.evidence().untrusted());
    let evidence = evidence.unwrap_or_default();
    Ok(Exported {
        name: model.name().clone(),
        offer: Offer {
            seal: record.seal.clone(),
            original: Some(Original::new(&record.revision, archives)),
            evidence: signature_among(store, model, record)?.after(&evidence),
        },
        pin,
        hub_name: assignment.as_ref().and_then(|model| model.hub_name.clone()),
        collection: assignment.and_then(|model| model.collection),
    })
}

/// A folder that was carried here may have only its revisions, and no blobs.
fn signature_among(store: &Store, model: &ModelId, record: &Record) -> Result<Evidence> {
    let folder = store.revision(model, record).path();
    approval::signature_among(record.files(), |file| folder.join(&file.path))
}

/// Where a sealed file is: in the revision's folder, unless it is an archive that was unpacked.
fn sealed_file(
    store: &Store,
    model: &ModelId,
    record: &Record,
    file: &SealedFile,
) -> Result<LocalFile> {
    let path = match record.unpacked {
        Some(_) => store.blobs().path(file.sha256),
        None => store.revision(model, record).path().join(&file.path),
    };
    LocalFile::at(&path)
}

pub(crate) fn pack(store: &Store, model: &ModelId, record: &Record) -> Result<Packed> {
    let files = record
        .seal
        .files
        .iter()
        .map(|file| sealed_file(store, model, record, file));
    Ok(Packed {
        files: files.collect::<Result<_>>()?,
        exported: describe(store, model, record)?,
    })
}

/// The current revision of each model. Nothing is written to the folder.
pub fn current_revisions(store: &Store) -> Result<Vec<Packed>> {
    let mut records = store.models().records()?;
    records.retain(|(model, record)| store.model(model).current() == Some(record.name()));
    records
        .iter()
        .map(|(model, record)| pack(store, model, record))
        .collect()
}

/// The revision stays in the cache for as long as the returned lock is held.
pub fn for_export(store: &Store, model: &ModelId, record: &Record) -> Result<(Model, File)> {
    let revision = store.revision(model, record);
    let lock = revision.lock_shared()?;
    if revision.inspect()? != Integrity::Intact {
        let message =
            format!("a file of {model} is missing or changed; run `modelcache verify --repair`");
        return Err(Error::new(Reason::DigestMismatch, message));
    }

    let layer = |file: &SealedFile, content| Layer {
        path: file.path.clone(),
        sha256: file.sha256,
        content,
    };
    let mut files = Vec::new();
    for file in record.files() {
        files.push(layer(
            file,
            LocalFile::at(&revision.path().join(&file.path))?,
        ));
    }
    let mut archives = Vec::new();
    for file in record
        .seal
        .files
        .iter()
        .filter(|_| record.unpacked.is_some())
    {
        archives.push(layer(file, sealed_file(store, model, record, file)?));
    }

    Ok((
        Model {
            exported: describe(store, model, record)?,
            files,
            archives,
        },
        lock,
    ))
}
