use std::{process::ExitCode, time::Duration};

use modelcache_controlplane::kubernetes::plugin::Explanation;
use modelcache_manifest::{Error, Name, NodeName, Result, quoted};
use serde_json::json;

use super::{exit, ls::or_dash};
use crate::{
    args::{Output, Why},
    console,
};

pub async fn run(args: Why, output: Output) -> Result<ExitCode> {
    let name = ["pod/", "pods/", "po/"]
        .iter()
        .find_map(|kind| args.pod.strip_prefix(kind))
        .unwrap_or(&args.pod);
    // Pods and nodes have the same rule for their names.
    let name: NodeName = name
        .parse()
        .map_err(|_| Error::invalid(format!("{} is no pod; write pod/NAME", quoted(&args.pod))))?;
    let cluster = args.kube.connect().await?;
    let models = cluster
        .explain(
            args.namespace
                .as_ref()
                .map_or(cluster.namespace(), Name::as_str),
            name.as_str(),
        )
        .await?;
    let row = |it: &Explanation| {
        let waited = humantime::format_duration(Duration::from_secs(it.waited_seconds)).to_string();
        [
            it.model.clone(),
            or_dash(&it.revision),
            or_dash(&it.node),
            it.result.into(),
            waited,
            it.cause.clone(),
        ]
    };
    output.report(&json!({ "models": models }), || {
        console::table(
            ["MODEL", "REVISION", "NODE", "RESULT", "WAITED", "CAUSE"],
            models.iter().map(row),
        );
    });
    Ok(exit(models.iter().all(|it| it.result != "Miss")))
}
