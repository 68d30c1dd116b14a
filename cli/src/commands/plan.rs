//! Runs `plan`, which shows what a source resolves to without downloading its weights.

use modelcache_manifest::{PinnedFile, Result, Revision, Warning, human};
use modelcache_origin::{Credentials, Resolved};
use serde_json::{Value, json};

use super::report::{describe_checksums, revision_summary};
use crate::{
    args::{Output, PlanArgs},
    console,
};

pub async fn run(args: PlanArgs, output: Output) -> Result<()> {
    let request = args.filter.request(&args.uri)?;
    let origins = args.origins.build();
    let credentials = Credentials::from_env(&request.source).await?;
    let Resolved {
        request,
        pin,
        warnings: resolve_warnings,
    } = origins.resolve(&request, &credentials).await?;

    let file_warnings = origins.preview(&pin, &credentials).await?;
    let all_warnings = file_warnings
        .into_iter()
        .chain(resolve_warnings)
        .chain(request.warning());
    let warnings = Warning::condense(all_warnings);

    let revision = Revision::new(&request, &pin);
    let mut report = revision_summary(&revision, &warnings);
    report["files"] = pin.files().iter().map(file_json).collect();
    output.report(&report, || {
        console::table(["SIZE", "FILE"], pin.files().iter().map(file_row));
        print_summary(&revision);
    });

    for warning in &warnings {
        tracing::warn!("{warning}");
    }
    Ok(())
}

fn file_json(file: &PinnedFile) -> Value {
    json!({ "path": file.path, "size": file.size, "sha256": file.sha256() })
}

fn file_row(file: &PinnedFile) -> [String; 2] {
    let size = match file.size {
        Some(bytes) => human(bytes),
        None => "unknown".to_owned(),
    };
    [size, file.path.to_string()]
}

fn print_summary(revision: &Revision) {
    console::print(format!("\nsource    {}", revision.identity));
    if let Some(commit) = &revision.commit {
        console::print(format!("commit    {commit}"));
    }
    let name = revision.pin.revision();
    console::print(format!("revision  {name} ({})", revision.verification));
    console::print(format!("checked   {}", describe_checksums(revision)));
    console::print(format!("files     {}", revision.files));
    let size = human(revision.bytes);
    console::print(format!("bytes     {} ({size})", revision.bytes));
}
