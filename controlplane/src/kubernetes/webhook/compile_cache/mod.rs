//! The webhook that gives a pod a compile cache. It runs after the one that gives it its models.
//!
//! It refuses no pod. One that it cannot serve is admitted unchanged, with a warning.

mod containers;
mod pod;
mod resources;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ConfigMap, LimitRange};
use kube::{Api, Client, api::ListParams};
use modelcache_manifest::{Error, NodeName, Result};
use serde_json::{Value, json};

pub use self::pod::{is_ours, remove_containers};
use self::{containers::Surroundings, pod::VOLUMES};
use super::{
    json::items,
    patch,
    pod::check_shape,
    review::{Admission, Request},
};
use crate::kubernetes::{
    api,
    compile_cache::pod::label_of,
    names::{BACKUP_EXCLUDES, SAFE_TO_EVICT, compile_cache::ANNOTATION},
    settings::Settings,
};

/// The most ConfigMaps of a container's `envFrom` that are read.
const MAX_CONFIG_MAPS: usize = 16;
const MAX_LABEL_BYTES: usize = 256;

pub async fn admit(client: &Client, settings: &Settings, ca: &str, request: &Request) -> Admission {
    match build_patch(client, settings, ca, request).await {
        Ok(patch) => Admission {
            patch,
            warnings: Vec::new(),
        },
        Err(error) => Admission {
            patch: Vec::new(),
            warnings: vec![format!("the pod gets no compile cache: {error}")],
        },
    }
}

async fn build_patch(
    client: &Client,
    settings: &Settings,
    ca: &str,
    request: &Request,
) -> Result<Vec<Value>> {
    let spec = &request.object["spec"];
    let metadata = &request.object["metadata"];
    let annotation = metadata["annotations"][ANNOTATION].as_str();
    let Some(label) = annotation.and_then(label_of) else {
        return Ok(Vec::new());
    };
    if label.len() > MAX_LABEL_BYTES {
        return Err(Error::invalid(format!(
            "{ANNOTATION} is too long; use up to {MAX_LABEL_BYTES} characters"
        )));
    }
    check_shape(spec)?;

    let server = pod::choose_server(metadata, spec)?;
    let namespace = request.namespace.as_str();
    let ranges = Api::<LimitRange>::namespaced(client.clone(), namespace);
    let params = ListParams::default();
    let (ranges, taken_variables) = tokio::try_join!(
        api::call("list the LimitRanges", ranges.list(&params)),
        variables_from_config_maps(client, namespace, server),
    )?;
    let surroundings = Surroundings {
        settings,
        ca,
        limit_ranges: &ranges.items,
    };
    let new_spec = pod::inject(spec, &server["name"], &taken_variables, &surroundings)?;

    let mut operations = patch::of_spec(spec, &new_spec);
    for annotation in [BACKUP_EXCLUDES, SAFE_TO_EVICT] {
        operations.push(patch::extend_list(metadata, annotation, &VOLUMES));
    }
    // The control plane watches only the pods that have this label.
    let mut labels = metadata["labels"].as_object().cloned().unwrap_or_default();
    labels.insert(ANNOTATION.into(), json!("true"));
    operations.push(json!({ "op": "add", "path": "/metadata/labels", "value": labels }));
    Ok(operations)
}

/// Those of our variables that the container takes from ConfigMaps. Ours would override them.
async fn variables_from_config_maps(
    client: &Client,
    namespace: &str,
    container: &Value,
) -> Result<BTreeSet<String>> {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let mut names = BTreeSet::new();
    for source in items(&container["envFrom"]).iter().take(MAX_CONFIG_MAPS) {
        // The name goes into a URL. It follows the same rule as that of a node.
        let name = source["configMapRef"]["name"].as_str().unwrap_or_default();
        let Ok(name) = name.parse::<NodeName>() else {
            continue;
        };
        let reading = config_maps.get_opt(name.as_str());
        let data = api::call("read a ConfigMap", reading).await?;
        let data = data.and_then(|config_map| config_map.data);
        let prefix = source["prefix"].as_str().unwrap_or_default();
        let keys = data.unwrap_or_default().into_keys();
        let variables = keys.map(|key| format!("{prefix}{key}"));
        names.extend(variables.filter(|name| pod::is_our_variable(name)));
    }
    Ok(names)
}
