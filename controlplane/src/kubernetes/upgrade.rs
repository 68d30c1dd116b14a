//! Applies our CRDs. A Helm hook runs this, because Helm never upgrades a chart's `crds/`.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, ResourceExt, api::Patch};
use modelcache_manifest::Result;

use super::{api, crds};

pub async fn apply_definitions() -> Result<()> {
    let client = api::connect().await?;
    let definitions = Api::<CustomResourceDefinition>::all(client);
    let params = api::apply_params();

    for crd in crds::definitions() {
        let name = crd.name_any();
        let patch = Patch::Apply(&crd);
        api::call(
            format!("apply {name}"),
            definitions.patch(&name, &params, &patch),
        )
        .await?;
        tracing::info!("applied {name}");
    }
    Ok(())
}
