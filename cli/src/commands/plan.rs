use modelcache_manifest::{PinnedFile, Result, Revision, human};
use modelcache_origin::{Credentials, Resolved};
use serde_json::json;

use crate::{
    args::{Output, Plan},
    console,
};

pub async fn run(args: Plan, output: Output) -> Result<()> {
    let request = args.filter.request(&args.uri)?;
    let Resolved { pin, warnings } = args.origins.connect().resolve(&request, &Credentials::from_env()).await?;
    let revision = Revision::new(&request, &pin);

    let file = |file: &PinnedFile| json!({ "path": file.path, "size": file.size, "sha256": file.check.sha256() });
    let mut report = super::summary(&revision);
    report["files"] = pin.files().iter().map(file).collect();
    report["warnings"] = json!(warnings);
    output.report(&report, || {
        let size = |file: &PinnedFile| file.size.map_or("unknown".into(), human);
        console::table(["SIZE", "FILE"], pin.files().iter().map(|file| [size(file), file.path.to_string()]));
        console::print(format!("\nsource    {}", revision.identity));
        if let Some(commit) = &revision.commit {
            console::print(format!("commit    {commit}"));
        }
        console::print(format!("revision  {} ({})", revision.pin.revision(), revision.verification));
        console::print(format!("files     {}", revision.files));
        console::print(format!("bytes     {} ({})", revision.bytes, human(revision.bytes)));
    });
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(())
}
