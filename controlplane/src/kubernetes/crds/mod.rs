//! The resources of `modelcache.dev/v1alpha1`. Their doc comments are what `kubectl explain` shows.
//!
//! The types are lenient on purpose: one object that failed to parse would end the watch of all.

pub mod common;
pub mod group;
pub mod model;
pub mod node;
pub mod rollout;
pub mod writer;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::CustomResourceExt;

pub fn definitions() -> [CustomResourceDefinition; 5] {
    let model = model::CachedModel::crd();
    let mut cluster_model = model::ClusterCachedModel::crd();
    cluster_model.spec.versions[0]
        .additional_printer_columns
        .clone_from(&model.spec.versions[0].additional_printer_columns);
    let mut all = [
        group::CacheNodeGroup::crd(),
        model,
        cluster_model,
        node::CacheNode::crd(),
        writer::CacheWriter::crd(),
    ];
    let schemas = all
        .iter_mut()
        .flat_map(|crd| &mut crd.spec.versions)
        .filter_map(|it| it.schema.as_mut());
    for status in schemas.filter_map(|it| {
        it.open_api_v3_schema
            .as_mut()?
            .properties
            .as_mut()?
            .get_mut("status")
    }) {
        // Else kstatus, and so Helm and Flux, would take an object that we have not seen yet for ready.
        status.default = Some(JSON(serde_json::json!({ "observedGeneration": -1 })));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_charts_definitions_are_those_of_the_types() {
        for crd in definitions() {
            let path = format!(
                "{}/../charts/modelcache/crds/{}.yaml",
                env!("CARGO_MANIFEST_DIR"),
                crd.spec.names.plural
            );
            let yaml = serde_saphyr::to_string(&crd).unwrap();
            let generated =
                format!("# Generated from controlplane/src/kubernetes/crds. Do not edit.\n{yaml}");
            if std::env::var_os("UPDATE_CRDS").is_some() {
                std::fs::write(&path, &generated).unwrap();
            }
            assert!(
                std::fs::read_to_string(&path).unwrap() == generated,
                "{path} is stale; run UPDATE_CRDS=1 tests/run charts"
            );
        }
    }
}
