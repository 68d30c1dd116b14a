use modelcache_manifest::{PinnedFile, Result, Revision, Warning, human};
use modelcache_origin::{Credentials, Resolved};
use serde_json::json;

use crate::{
    args::{Output, Plan},
    console,
};

pub async fn run(args: Plan, output: Output) -> Result<()> {
    let request = args.filter.request(&args.uri)?;
    let origins = args.origins.connect();
    let credentials = Credentials::from_env(&request.source).await?;
    let Resolved {
        request,
        pin,
        warnings,
    } = origins.resolve(&request, &credentials).await?;
    let of_files = origins.preview(&pin, &credentials).await?;
    let warnings = Warning::condense(
        of_files
            .into_iter()
            .chain(warnings)
            .chain(request.warning()),
    );
    let revision = Revision::new(&request, &pin);

    let file = |file: &PinnedFile| json!({ "path": file.path, "size": file.size, "sha256": file.sha256() });
    let mut report = super::summary(&revision, &warnings);
    report["files"] = pin.files().iter().map(file).collect();
    output.report(&report, || {
        let size = |file: &PinnedFile| file.size.map_or("unknown".into(), human);
        console::table(
            ["SIZE", "FILE"],
            pin.files()
                .iter()
                .map(|file| [size(file), file.path.to_string()]),
        );
        console::print(format!("\nsource    {}", revision.identity));
        if let Some(commit) = &revision.commit {
            console::print(format!("commit    {commit}"));
        }
        console::print(format!(
            "revision  {} ({})",
            revision.pin.revision(),
            revision.verification
        ));
        console::print(format!("checked   {}", super::checksums(&revision)));
        console::print(format!("files     {}", revision.files));
        console::print(format!(
            "bytes     {} ({})",
            revision.bytes,
            human(revision.bytes)
        ));
    });
    warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    Ok(())
}
