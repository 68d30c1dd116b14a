//! Runs `plan`, which shows what a source resolves to without downloading its weights.

use modelcache_manifest::{
    Approval, Error, Pin, PinnedFile, Policy, Result, Revision, Warning, WarningReason, human,
};
use modelcache_origin::{Credentials, Origins, Resolved, Review, Signatures, chosen_endpoint};
use serde_json::{Value, json};

use super::report::{describe_checksums, revision_summary};
use crate::{
    args::{Output, PlanArgs},
    console, wiring,
};

pub async fn run(args: PlanArgs, output: Output) -> Result<()> {
    let request = args.filter.request(&args.uri)?;
    let mut policies = args.approval.policies()?;
    let of_cluster = policies_of_cluster(&args).await?;
    let is_for_a_cluster = !of_cluster.is_empty();
    policies.extend(of_cluster);
    let mut review = Review::new(&policies, request.source.to_string());
    review.judge_source()?;

    let origins = args.origins.build();
    let credentials = Credentials::from_env(&request.source).await?;
    let Resolved {
        request,
        pin,
        warnings: resolve_warnings,
    } = origins
        .resolve_with(&request, &credentials, review.signatures())
        .await?;

    // In a cluster, any endpoint but the Hub's mirror would come from a tenant's Secret.
    if is_for_a_cluster {
        let defaults = Credentials::of_hub(&wiring::hub_endpoint().unwrap_or_default());
        review.address = chosen_endpoint(&pin, &defaults);
    }
    let judging = judge(&review, &origins, pin, &credentials);
    let (pin, approval, violations) = judging.await.map_err(|it| it.about(&request.source))?;

    let file_warnings = origins.preview(&pin, &credentials).await?;
    let all_warnings = file_warnings
        .into_iter()
        .chain(resolve_warnings)
        .chain(request.warning())
        .chain(approval.is_provisional.then(undecided));
    let warnings = Warning::condense(all_warnings);

    let revision = Revision::new(&request, &pin).approved(&approval);
    let mut report = revision_summary(&revision, &warnings);
    report["files"] = pin.files().iter().map(file_json).collect();
    report["signers"] = json!(approval.signers);
    report["violations"] = json!(violations);
    output.report(&report, || {
        console::table(["SIZE", "FILE"], pin.files().iter().map(file_row));
        print_summary(&revision, &approval.signers);
    });

    for warning in &warnings {
        tracing::warn!("{warning}");
    }
    for violation in &violations {
        tracing::warn!(reason = %violation.reason, "{violation}; the policy only warns");
    }
    Ok(())
}

/// The plugin can plan without a cluster too.
async fn policies_of_cluster(args: &PlanArgs) -> Result<Vec<Policy>> {
    if !args.kube.is_requested() {
        if args.namespace.is_some() {
            tracing::warn!("the namespace's policies are not checked; add --kube for that");
        }
        return Ok(Vec::new());
    }
    let read = async {
        let cluster = args.kube.connect().await?;
        let namespace = args
            .namespace
            .as_ref()
            .map_or(cluster.namespace(), |it| it.as_str());
        cluster.policies_of(namespace).await
    };
    match read.await {
        Err(error) if !args.kube.kube && args.namespace.is_none() => {
            tracing::warn!("the cluster's policies are not checked: {error}");
            Ok(Vec::new())
        }
        outcome => outcome,
    }
}

/// Returns the pin with its signed digests, and what the policies that only warn have found.
///
/// Small files are read, since a pull would see a change in one only while it downloads.
async fn judge(
    review: &Review,
    origins: &Origins,
    pin: Pin,
    credentials: &Credentials,
) -> Result<(Pin, Approval, Vec<Error>)> {
    let hashing = origins.hash_small_files(pin.clone(), credentials);
    let hashed = match review.signatures() {
        Signatures::Skip => pin.clone(),
        Signatures::Read => hashing.await?,
        Signatures::Try => hashing.await.unwrap_or_else(|_| pin.clone()),
    };
    review.judge(&hashed, None).await?;
    let violations = review.warnings(&hashed, None).await;
    let approval = review.judge(&pin, None).await?;
    Ok((
        pin.with_signed_digests(&approval.digests),
        approval,
        violations,
    ))
}

fn undecided() -> Warning {
    let message = "it may yet be refused, since what its archives hold is not known before a pull";
    Warning::new(WarningReason::NotChecked, message)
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

fn print_summary(revision: &Revision, signers: &[String]) {
    console::print(format!("\nsource    {}", revision.identity));
    if let Some(commit) = &revision.commit {
        console::print(format!("commit    {commit}"));
    }
    let name = revision.pin.revision();
    console::print(format!("revision  {name} ({})", revision.verification));
    if !signers.is_empty() {
        console::print(format!("signer    {}", signers.join(", ")));
    }
    console::print(format!("checked   {}", describe_checksums(revision)));
    console::print(format!("files     {}", revision.files));
    let size = human(revision.bytes);
    console::print(format!("bytes     {} ({size})", revision.bytes));
}
