//! Runs `why`, which says whether a pod found its models and its kernels, and why not.

use std::{process::ExitCode, time::Duration};

use modelcache_controlplane::kubernetes::plugin::{CompileExplanation, Explanation, Outcome};
use modelcache_manifest::{Error, NodeName, Result, quoted};

use super::report::{exit_code, or_dash};
use crate::{
    args::{Output, WhyArgs},
    console,
};

pub async fn run(args: WhyArgs, output: Output) -> Result<ExitCode> {
    let pod_name = parse_pod_name(&args.pod)?;
    let cluster = args.kube.connect().await?;
    let namespace = match &args.namespace {
        Some(namespace) => namespace.as_str(),
        None => cluster.namespace(),
    };
    let pod = cluster.explain(namespace, pod_name.as_str()).await?;

    output.report(&pod, || {
        let header = ["MODEL", "REVISION", "NODE", "RESULT", "WAITED", "CAUSE"];
        console::table(
            header,
            pod.models
                .iter()
                .map(row)
                .chain(pod.compile_cache.iter().map(compile_row)),
        );
    });
    let of_models = pod.models.iter().map(|model| model.result);
    let has_failure = of_models
        .chain(pod.compile_cache.map(|cache| cache.result))
        .any(|result| matches!(result, Outcome::Miss | Outcome::Blocked));
    Ok(exit_code(!has_failure))
}

/// Parses a pod's name, with or without a prefix such as `pod/`. The result is a [`NodeName`],
/// since the names of pods and nodes follow the same rule.
fn parse_pod_name(text: &str) -> Result<NodeName> {
    let name = ["pod/", "pods/", "po/"]
        .iter()
        .find_map(|prefix| text.strip_prefix(prefix))
        .unwrap_or(text);
    name.parse::<NodeName>().map_err(|_| {
        Error::invalid(format!(
            "{} does not name a pod; write pod/NAME",
            quoted(text)
        ))
    })
}

fn compile_row(explanation: &CompileExplanation) -> [String; 6] {
    let waited = Duration::from_millis(explanation.waited_milliseconds);
    [
        "(compile cache)".into(),
        or_dash(""),
        or_dash(""),
        format!("{:?}", explanation.result),
        humantime::format_duration(waited).to_string(),
        explanation.cause.clone(),
    ]
}

fn row(explanation: &Explanation) -> [String; 6] {
    let waited = Duration::from_secs(explanation.waited_seconds);
    [
        explanation.model.clone(),
        or_dash(&explanation.revision),
        or_dash(&explanation.node),
        format!("{:?}", explanation.result),
        humantime::format_duration(waited).to_string(),
        explanation.cause.clone(),
    ]
}
