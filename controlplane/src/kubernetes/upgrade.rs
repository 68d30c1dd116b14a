//! Helm never upgrades the definitions in a chart's `crds/`, so a hook does.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, ResourceExt, api::Patch};
use modelcache_manifest::Result;

use super::{api, crds};

pub async fn apply_definitions() -> Result<()> {
    let definitions = Api::<CustomResourceDefinition>::all(api::connect().await?);
    for crd in crds::definitions() {
        let name = crd.name_any();
        api::call(
            format!("apply {name}"),
            definitions.patch(&name, &api::applying(), &Patch::Apply(&crd)),
        )
        .await?;
        tracing::info!("applied {name}");
    }
    Ok(())
}
