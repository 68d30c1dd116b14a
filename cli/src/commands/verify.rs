use std::process::ExitCode;

use modelcache_daemon::{
    Cache, Pull,
    offline::{self, Verified},
};
use modelcache_manifest::{Error, Reason, Result, human};
use modelcache_origin::Credentials;
use modelcache_proto::v1::{VerifiedModel, VerifyRequest, VerifyResponse};
use modelcache_store::Store;
use modelcache_transfer::{Limits, Progress};
use serde_json::json;

use super::{
    control_plane, exit,
    ls::or_dash,
    target::{Target, gather},
};
use crate::{
    args::{OriginRules, Output, Verify},
    console,
};

pub async fn run(
    Verify {
        model,
        namespace,
        repair,
        scope,
        origins,
    }: Verify,
    output: Output,
) -> Result<ExitCode> {
    let name = model.clone().map(String::from).unwrap_or_default();
    let asked = VerifyRequest {
        node: scope.node(),
        namespace: namespace.unwrap_or_default(),
        name,
        repair,
    };
    let nodes = match scope.target().await? {
        Target::ControlPlane(remote) => {
            gather(&remote, control_plane(&remote).verify(asked), |it| {
                (&it.node, &it.error)
            })
            .await?
        }
        Target::Folder(store) => {
            vec![VerifyResponse {
                models: in_folder(store, &asked, &origins).await?,
                ..Default::default()
            }]
        }
    };
    let all = || {
        nodes
            .iter()
            .flat_map(|it| it.models.iter().map(|model| (&it.node, model)))
    };
    if let Some(name) = model.filter(|_| all().next().is_none()) {
        return Err(Error::new(
            Reason::ModelNotFound,
            format!("no copy of {name} is ready; see `modelcache ls`"),
        ));
    }
    output.report(&json!({ "nodes": nodes }), || {
        console::table(
            ["NODE", "NAMESPACE", "NAME", "REVISION", "SIZE", "RESULT"],
            all().map(row),
        );
    });
    let is_whole = all().all(|(_, it)| it.damaged_files.is_empty() || it.repaired);
    Ok(exit(is_whole && nodes.iter().all(|it| it.error.is_empty())))
}

async fn in_folder(
    store: Store,
    asked: &VerifyRequest,
    origins: &OriginRules,
) -> Result<Vec<VerifiedModel>> {
    let mut results = Vec::new();
    for Verified {
        mut result,
        model,
        record,
    } in offline::verify(&store, asked)?
    {
        if asked.repair && !result.damaged_files.is_empty() {
            let cache = &Cache::new(store.clone(), origins.connect(), Limits::default())?;
            let repairing = async {
                let request = &record.revision.request()?;
                let credentials = &Credentials::from_env(&request.source).await?;
                let pull = Pull {
                    cache,
                    request,
                    credentials,
                    progress: &Progress::default(),
                    stop: &Default::default(),
                };
                pull.repair(&model, &record).await
            };
            let failure = repairing.await.err();
            result.repaired = failure.is_none();
            result.message = failure.map(|it| it.message).unwrap_or_default();
        }
        results.push(result);
    }
    Ok(results)
}

fn row((node, it): (&String, &VerifiedModel)) -> [String; 6] {
    let files = it.damaged_files.join(", ");
    let result = match (files.as_str(), it.message.as_str()) {
        ("", _) => "Whole".into(),
        _ if it.repaired => format!("Repaired: {files}"),
        (_, "") => format!("Damaged: {files}"),
        (_, why) => format!("Damaged: {files}; not repaired: {why}"),
    };
    [
        or_dash(node),
        it.namespace.clone(),
        it.name.clone(),
        it.revision.clone(),
        human(it.bytes),
        result,
    ]
}
