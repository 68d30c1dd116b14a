//! The custom resources of `modelcache.dev/v1alpha1`.
//!
//! The doc comments of their types and fields are what `kubectl explain` shows. It keeps line
//! breaks and adds its own to long lines, so those comments are wrapped at 76 characters of text.
//!
//! The types are lenient on purpose, because one object that failed to parse would end the watch of
//! all objects of its kind.

pub mod catalog;
pub mod common;
pub mod compile_cache;
pub mod former;
pub mod group;
pub mod model;
pub mod model_status;
pub mod node;
pub mod policy;
pub mod rollout;
pub mod writer;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionVersion, JSON, JSONSchemaProps,
};
use kube::CustomResourceExt;

/// Returns the CRDs of all our resources.
pub fn definitions() -> [CustomResourceDefinition; 9] {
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
        former::FormerCache::crd(),
        catalog::ModelCatalog::crd(),
        compile_cache::CompileCache::crd(),
        policy::ModelPolicy::crd(),
    ];
    let versions = all.iter_mut().flat_map(|crd| &mut crd.spec.versions);
    for status in versions.filter_map(status_schema) {
        // Without this default, kstatus would consider an object ready before we have seen it. Helm
        // and Flux rely on kstatus.
        status.default = Some(JSON(serde_json::json!({ "observedGeneration": -1 })));
    }
    all
}

fn status_schema(version: &mut CustomResourceDefinitionVersion) -> Option<&mut JSONSchemaProps> {
    let schema = version.schema.as_mut()?.open_api_v3_schema.as_mut()?;
    schema.properties.as_mut()?.get_mut("status")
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
