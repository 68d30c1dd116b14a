//! Runs `import`, which takes an export into a cache folder, a fleet or a namespace.

use std::{path::Path, sync::Arc};

use modelcache_daemon::{Pull, carry};
use modelcache_manifest::{Error, ModelKey, Original, Reason, Request, Result};
use modelcache_origin::{
    Credentials,
    local::export::{self, Exported, Packed},
};
use modelcache_proto::v1::ModelSpec;
use modelcache_store::{Store, space::Budget};
use modelcache_transfer::Progress;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{pull::show_progress, report::revision_summary, target::local_control_plane};
use crate::{
    args::{ImportArgs, Output},
    console,
    meter::Meter,
    upload::{Upload, destination::Destination},
};

pub async fn run(args: ImportArgs, output: Output) -> Result<()> {
    let models = read(&args.file)?;
    check_unambiguous(&models)?;
    if args.name.is_some() && models.len() > 1 {
        return Err(Error::invalid(format!(
            "--name is for one model, but there are {}; drop it",
            models.len()
        )));
    }

    let destination = if is_for_a_fleet(&args).await? {
        Some(args.destination.connect().await?)
    } else {
        None
    };
    let mut reports = Vec::new();
    for packed in models {
        let imported = match &destination {
            Some(destination) => import_into_fleet(&args, packed, destination).await?,
            None => vec![import_into_folder(&args, packed).await?],
        };
        for Imported { line, report } in imported {
            if output == Output::Text {
                console::print(line);
            }
            reports.push(report);
        }
    }

    output.report(&json!({ "models": reports }), || ());
    Ok(())
}

struct Imported {
    line: String,
    report: Value,
}

fn read(path: &Path) -> Result<Vec<Packed>> {
    if !path.join("format").is_file() {
        return export::read(path);
    }

    let models = carry::current_revisions(&Store::open(path, Budget::UNLIMITED)?)?;
    if models.is_empty() {
        let message = format!(
            "the cache folder {} has no model; pull one into it",
            path.display()
        );
        return Err(Error::new(Reason::ModelNotFound, message));
    }
    Ok(models)
}

/// Two revisions of one source would go to the same model, and the last would win.
fn check_unambiguous(models: &[Packed]) -> Result<()> {
    for (index, Packed { exported, .. }) in models.iter().enumerate() {
        let identity = &original_of(exported).identity;
        let conflicts = |other: &Packed| {
            original_of(&other.exported).identity == *identity
                && other.exported.offer.seal != exported.offer.seal
        };
        if models[..index].iter().any(conflicts) {
            return Err(Error::invalid(format!(
                "it has two different revisions of {identity}; export the one that you want, and \
                 import that"
            )));
        }
    }

    Ok(())
}

/// With no flag, the import goes to a control plane on this machine, or else to the default folder.
async fn is_for_a_fleet(args: &ImportArgs) -> Result<bool> {
    let is_explicit = args.destination.is_explicit() || args.name.is_some();
    match &args.cache.cache_dir {
        Some(_) if is_explicit => Err(Error::invalid(
            "--cache-dir imports into a folder, and another flag is for a fleet; drop one of them",
        )),
        Some(_) => Ok(false),
        None => Ok(is_explicit
            || local_control_plane(&args.destination.client)
                .await?
                .is_some()),
    }
}

fn original_of(exported: &Exported) -> &Original {
    exported
        .offer
        .original
        .as_ref()
        .expect("an export says what it is of")
}

async fn import_into_folder(args: &ImportArgs, packed: Packed) -> Result<Imported> {
    let request = original_of(&packed.exported).identity.request()?;
    let cache = args
        .cache
        .build_for_command(args.cache.open_store()?, args.cache.origins.build())?;
    let progress = Progress::default();
    let pull = Pull {
        cache: &cache,
        request: &request,
        credentials: &Credentials::default(),
        progress: &progress,
        stop: &CancellationToken::new(),
        take_from: None,
        policies: &[],
    };

    let pulled = tokio::select! {
        outcome = pull.import(packed) => outcome.map_err(|error| error.about(&request.source))?,
        never = show_progress(Meter::new(request.source.short_name()), &progress) => match never {},
    };
    let mut report = revision_summary(&pulled.record.revision, &pulled.warnings);
    report["path"] = json!(pulled.folder);
    Ok(Imported {
        line: pulled.folder.display().to_string(),
        report,
    })
}

async fn import_into_fleet(
    args: &ImportArgs,
    packed: Packed,
    destination: &Destination<'_>,
) -> Result<Vec<Imported>> {
    let mut imported = Vec::new();
    for model in prepare_models(args, &packed.exported, destination).await? {
        let upload = Upload {
            model: &model,
            offer: &packed.exported.offer,
            content: Arc::new(packed.files.clone()),
            check_unchanged: &|| Ok(()),
        };
        let uploaded = upload.run(destination).await?;
        imported.push(Imported {
            line: uploaded.to_string(),
            report: json!(uploaded),
        });
    }

    Ok(imported)
}

/// Returns the models that ask for the export's source. If none does, one is created.
async fn prepare_models(
    args: &ImportArgs,
    exported: &Exported,
    destination: &Destination<'_>,
) -> Result<Vec<ModelKey>> {
    let original = original_of(exported);
    let key = destination.key(args.name.as_ref().unwrap_or(&exported.name));
    let mut keys = Vec::new();
    let mut is_name_taken = false;
    for model in destination.models_beside(&key).await? {
        let has_name = model.name == key.name.as_str();
        let spec = model.spec.unwrap_or_default();
        is_name_taken |= has_name;
        if (has_name || args.name.is_none()) && asks_for(&spec, original) {
            let key = destination.key(&model.name.parse()?);
            destination.update(&key, spec).await?;
            keys.push(key);
        }
    }
    if !keys.is_empty() {
        return Ok(keys);
    }
    if is_name_taken {
        return Err(Error::invalid(format!(
            "{key} exists, and does not ask for {}; give another --name",
            original.identity
        )));
    }

    let spec = ModelSpec {
        hub_name: exported
            .hub_name
            .clone()
            .map(String::from)
            .unwrap_or_default(),
        collection: exported
            .collection
            .clone()
            .map(String::from)
            .unwrap_or_default(),
        ..ModelSpec::for_request(&original.identity.request()?, Vec::new())
    };
    destination.create(&key, spec).await?;
    Ok(vec![key])
}

fn asks_for(spec: &ModelSpec, original: &Original) -> bool {
    let request = Request::parse(&spec.source, &spec.include, &spec.exclude, &spec.sha256);
    let version = spec.revision.trim().to_ascii_lowercase();
    let is_held_elsewhere = !original
        .commit
        .as_deref()
        .unwrap_or_default()
        .starts_with(&version);
    spec.writer.is_empty()
        && !is_held_elsewhere
        && request.is_ok_and(|request| original.answers(&request.with_unpack(spec.unpack)))
}
