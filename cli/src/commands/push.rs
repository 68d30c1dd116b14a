//! Runs `push`, which sends a folder as a model's next revision, and `read-volume`, which does the
//! same in the Job of a `pvc://` source.

use std::{path::Path, sync::Arc};

use modelcache_manifest::{Error, ModelKey, Reason, Result, Selection, Source};
use modelcache_origin::local::Folder;
use modelcache_proto::v1::ModelSpec;
use tokio::task::block_in_place;

use crate::{
    args::{Output, PatternArgs, PushArgs, ReadVolumeArgs},
    console,
    upload::{Upload, destination::Destination, hash},
};

pub async fn run(args: PushArgs, output: Output) -> Result<()> {
    let folder = list(&args.folder, &args.files)?;
    let destination = args.destination.connect().await?;
    let key = destination.key(&args.name);

    match destination.spec_of(&key).await? {
        Some(spec) if matches!(spec.source.parse(), Ok(Source::Push(_))) => {
            destination.update(&key, spec).await?
        }
        Some(spec) => {
            return Err(Error::invalid(format!(
                "the source of {key} is {}; give another --name, or change that to push://{}",
                spec.source, key.name
            )));
        }
        None => {
            let source = Source::Push(args.name.clone()).to_string();
            destination
                .create(
                    &key,
                    ModelSpec {
                        source,
                        ..ModelSpec::default()
                    },
                )
                .await?;
        }
    }

    send(&folder, &key, &destination, output).await
}

pub async fn read_volume(args: ReadVolumeArgs, output: Output) -> Result<()> {
    let path = args
        .path
        .as_ref()
        .map_or(args.volume.clone(), |path| args.volume.join(path));
    if path
        .canonicalize()
        .is_ok_and(|target| !target.starts_with(&args.volume))
    {
        let message = "the source's path is a link that leaves the volume; name its target";
        return Err(Error::new(Reason::UnsafePath, message));
    }

    let folder = list(&path, &args.files)?;
    let destination = args.destination.connect().await?;
    send(&folder, &destination.key(&args.name), &destination, output).await
}

fn list(path: &Path, patterns: &PatternArgs) -> Result<Folder> {
    let folder = Folder::list(path, &Selection::new(&patterns.include, &patterns.exclude)?)?;
    for name in &folder.left_out {
        tracing::info!("{name} is left out, since it is no part of a model");
    }
    for warning in &folder.warnings {
        tracing::warn!("{warning}");
    }

    Ok(folder)
}

async fn send(
    folder: &Folder,
    model: &ModelKey,
    destination: &Destination<'_>,
    output: Output,
) -> Result<()> {
    let upload = Upload {
        model,
        offer: &block_in_place(|| hash::offer(folder))?,
        content: Arc::new(Vec::from_iter(folder.files.values().cloned())),
        check_unchanged: &|| folder.check_unchanged(),
    };

    // The daemon may see a changed file first, as a wrong digest.
    let explain = |error: Error| match error.reason {
        Reason::DigestMismatch => folder.check_unchanged().err().unwrap_or(error),
        _ => error,
    };
    let uploaded = upload.run(destination).await.map_err(explain)?;
    output.report(&uploaded, || console::print(&uploaded));
    Ok(())
}
