//! Runs `inventory`, which lists the pods that have each revision, and what is known of that.

use std::time::SystemTime;

use modelcache_controlplane::kubernetes::plugin::{Inventory, UsedRevision, UsingPod};
use modelcache_manifest::{Result, SealedFile};
use serde_json::{Value, json};

use super::report::or_dash;
use crate::{
    args::{InventoryArgs, Output},
    console,
};

pub async fn run(args: InventoryArgs, output: Output) -> Result<()> {
    let cluster = args.kube.connect().await?;
    let namespace = args
        .namespace
        .as_ref()
        .map_or(cluster.namespace(), |it| it.as_str());
    let namespace = Some(namespace).filter(|_| !args.all_namespaces);
    let inventory = cluster.inventory(namespace).await?;

    if args.cyclonedx {
        console::print(format!("{:#}", cyclonedx(&inventory, SystemTime::now())));
        return Ok(());
    }
    output.report(&inventory, || {
        let header = [
            "NAMESPACE",
            "POD",
            "MODEL",
            "REVISION",
            "SOURCE",
            "COMMIT",
            "SIGNER",
            "VIOLATION",
        ];
        let mut rows = Vec::from_iter(uses(&inventory).map(|(pod, used)| row(pod, used)));
        rows.sort();
        console::table(header, rows);
    });
    Ok(())
}

fn uses(inventory: &Inventory) -> impl Iterator<Item = (&UsingPod, &UsedRevision)> {
    let revisions = inventory.revisions.iter();
    revisions.flat_map(|used| used.pods.iter().map(move |pod| (pod, used)))
}

fn row(pod: &UsingPod, used: &UsedRevision) -> [String; 8] {
    let commit = used.commit.as_ref().and_then(|commit| commit.get(..12));
    let reasons = Vec::from_iter(used.violations.iter().map(|it| it.reason.as_str()));
    [
        pod.namespace.clone(),
        pod.name.clone(),
        used.model.clone(),
        used.revision.clone(),
        or_dash(used.source.as_deref().unwrap_or_default()),
        or_dash(commit.unwrap_or_default()),
        or_dash(&Vec::from_iter(used.signers.iter().cloned()).join(",")),
        or_dash(&reasons.join(",")),
    ]
}

/// Each pod is an application that depends on models, and each model has its files as parts.
fn cyclonedx(inventory: &Inventory, now: SystemTime) -> Value {
    let mut pods = std::collections::BTreeMap::<_, (_, Vec<_>)>::new();
    for (pod, used) in uses(inventory) {
        let reference = format!("pod/{}/{}", pod.namespace, pod.name);
        let (_, models) = pods.entry(reference).or_insert((pod, Vec::new()));
        models.push(reference_to(used));
    }
    let of_pods = pods.iter().map(|(reference, (pod, _))| {
        json!({
            "type": "application",
            "bom-ref": reference,
            "group": pod.namespace,
            "name": pod.name,
            "properties": properties([("node", pod.node.as_ref()), ("phase", Some(&pod.phase))]),
        })
    });
    let dependencies = pods.iter();
    let dependencies =
        dependencies.map(|(pod, (_, models))| json!({ "ref": pod, "dependsOn": models }));
    let tool = json!({
        "type": "application",
        "name": "modelcache",
        "version": env!("CARGO_PKG_VERSION"),
    });
    json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "timestamp": humantime::format_rfc3339_seconds(now).to_string(),
            "tools": { "components": [tool] },
        },
        "components": Vec::from_iter(inventory.revisions.iter().map(model).chain(of_pods)),
        "dependencies": Vec::from_iter(dependencies),
    })
}

fn reference_to(used: &UsedRevision) -> String {
    match &used.namespace {
        Some(namespace) => format!("cachedmodel/{namespace}/{}@{}", used.model, used.revision),
        None => format!("clustercachedmodel/{}@{}", used.model, used.revision),
    }
}

fn model(used: &UsedRevision) -> Value {
    let file = |file: &SealedFile| {
        let hash = json!({ "alg": "SHA-256", "content": file.sha256 });
        json!({ "type": "file", "name": file.path, "hashes": [hash] })
    };
    let uploaded = used.is_uploaded.then(|| "true".to_owned());
    let facts = [
        ("namespace", used.namespace.as_ref()),
        ("source", used.source.as_ref()),
        ("commit", used.commit.as_ref()),
        ("uploaded", uploaded.as_ref()),
        ("verification", used.verification.as_ref()),
        ("seal", used.seal.as_ref()),
    ];
    let signers = used.signers.iter().map(|signer| ("signer", Some(signer)));
    let violations = used
        .violations
        .iter()
        .map(|it| ("violation", Some(&it.message)));
    json!({
        "type": "machine-learning-model",
        "bom-ref": reference_to(used),
        "name": used.model,
        "version": used.revision,
        "properties": properties(facts.into_iter().chain(signers).chain(violations)),
        "components": Vec::from_iter(used.files.iter().flatten().map(file)),
    })
}

fn properties<'a>(all: impl IntoIterator<Item = (&'a str, Option<&'a String>)>) -> Vec<Value> {
    let property = |(name, value): (&str, Option<&String>)| {
        Some(json!({ "name": format!("modelcache:{name}"), "value": value? }))
    };
    all.into_iter().filter_map(property).collect()
}
