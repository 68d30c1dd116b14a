//! Runs `export`, which writes models of a cache folder to one file.

use std::{
    fs::{self, File},
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::Path,
};

use modelcache_daemon::{carry, offline};
use modelcache_manifest::{Error, Reason, Result, human};
use modelcache_origin::local::export::{self, Model};
use modelcache_store::{ModelId, Store, model::Record};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{pull, report::revision_summary};
use crate::{
    args::{ExportArgs, Output},
    console,
    meter::Meter,
};

pub async fn run(args: ExportArgs, output: Output, stop: CancellationToken) -> Result<()> {
    let is_to_stdout = args.to == Path::new("-");
    if is_to_stdout && io::stdout().is_terminal() {
        return Err(Error::invalid(
            "the export would go to a terminal; redirect it, or give a file",
        ));
    }

    let store = args.cache.open_store()?;
    let mut models: Vec<Model> = Vec::new();
    let mut locks = Vec::new();
    let mut reports = Vec::new();
    for wanted in &args.models {
        let (id, record) = find_or_pull(&args, &store, wanted, &stop).await?;
        if models.iter().any(|model| model.exported.name == *id.name()) {
            return Err(Error::invalid(format!(
                "two of the models are named {}; export each to a file of its own",
                id.name()
            )));
        }

        let (model, lock) = carry::for_export(&store, &id, &record)?;
        let mut report = revision_summary(&record.revision, &[]);
        report["name"] = json!(id.name());
        reports.push(report);
        models.push(model);
        locks.push(lock);
    }

    tokio::task::block_in_place(|| {
        if is_to_stdout {
            let stdout = io::stdout().as_fd().try_clone_to_owned();
            write(
                &models,
                &mut stdout
                    .map_err(|error| cannot_write(&args.to, error))?
                    .into(),
                &stop,
            )
        } else {
            write_file(&models, &args.to, &stop)
        }
    })?;

    for model in &models {
        tracing::info!(
            "exported {}, {}",
            model.exported.name,
            human(model.exported.offer.seal.bytes())
        );
    }
    if !is_to_stdout {
        output.report(&json!({ "path": args.to, "models": reports }), || {
            console::print(args.to.display())
        });
    }
    Ok(())
}

async fn find_or_pull(
    args: &ExportArgs,
    store: &Store,
    wanted: &str,
    stop: &CancellationToken,
) -> Result<(ModelId, Record)> {
    let lookup = args
        .filter
        .lookup_request(wanted, args.namespace.as_deref())?;
    // Only a pull fetches a signature, and saves it.
    let policies = args.approval.policies()?;
    if !policies.is_empty() && lookup.source.is_empty() {
        return Err(Error::invalid(format!(
            "a signature is checked at the model's source; give that in place of {wanted}"
        )));
    }
    if policies.is_empty()
        && let Some(found) = offline::find(store, &lookup)?
    {
        return Ok(found);
    }
    if lookup.source.is_empty() {
        let message = format!(
            "{} has no model {wanted}; see `modelcache ls`, or give its source",
            store.root().display()
        );
        return Err(Error::new(Reason::ModelNotFound, message));
    }

    let request = args.filter.request(wanted)?;
    let pulled = pull::fetch(&args.cache, &request, &policies, None, stop)
        .await?
        .pulled;
    Ok((pulled.model, pulled.record))
}

fn cannot_write(path: &Path, error: io::Error) -> Error {
    let message = format!(
        "cannot write {}: {error}; check its folder and disk, or give another --to",
        path.display()
    );
    Error::new(Reason::CacheUnusable, message)
}

/// The file gets its name only once it is whole and on the disk.
fn write_file(models: &[Model], path: &Path, stop: &CancellationToken) -> Result<()> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Error::invalid(format!(
            "{} is no regular file; give a file's name, or -",
            path.display()
        )));
    }

    let scratch = path.with_added_extension(format!("{}.partial", std::process::id()));
    let failed = |error| cannot_write(path, error);
    let mut file = File::create_new(&scratch).map_err(failed)?;
    let outcome = write(models, &mut file, stop).and_then(|()| {
        file.sync_all()
            .and_then(|()| fs::rename(&scratch, path))
            .map_err(failed)
    });
    if outcome.is_err() {
        let _ = fs::remove_file(&scratch);
    }
    outcome
}

fn write(models: &[Model], file: &mut File, stop: &CancellationToken) -> Result<()> {
    let layers = models
        .iter()
        .flat_map(|model| model.files.iter().chain(&model.archives));
    let total = layers.map(|layer| layer.content.size()).sum();
    let mut meter = Meter::new("exporting");
    let mut done = 0;
    export::write(models, file, &mut |bytes| {
        done += bytes;
        meter.show(done, total, done);
        if stop.is_cancelled() {
            Err(Error::new(Reason::Internal, "the export was stopped"))
        } else {
            Ok(())
        }
    })
}
