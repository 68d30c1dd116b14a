//! Gives our containers their CPU and memory, within the namespace's LimitRanges.

use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem};
use modelcache_manifest::{Error, Result};
use serde_json::{Value, json};

use crate::kubernetes::{names::compile_cache::SAVE_CONTAINER, quantity, webhook::json::items};

/// What the saving container requests. Its limits are the same, so a Guaranteed pod stays one.
const SAVING: [(&str, &str); 2] = [("cpu", "100m"), ("memory", "128Mi")];

/// An init container with the server's CPU and memory adds nothing to the pod's quota.
pub fn like(server: &Value) -> Value {
    let mut resources = json!({});
    for kind in ["requests", "limits"] {
        for name in ["cpu", "memory"] {
            if let Some(amount) = server["resources"][kind].get(name) {
                resources[kind][name] = amount.clone();
            }
        }
    }
    resources
}

/// Each amount is raised to the namespace's minimum for a container. There are none in a pod that
/// has resources as a whole, since a further request could exceed those.
pub fn for_saving(spec: &Value, ranges: &[LimitRange]) -> Option<Value> {
    if spec.get("resources").is_some() {
        return None;
    }
    let mut amounts = json!({});
    for (name, default) in SAVING {
        let minimums = limits_on("Container", ranges)
            .filter_map(|limit| Some(limit.min.as_ref()?.get(name)?.0.as_str()));
        let largest = minimums
            .chain([default])
            .max_by(|a, b| size(a).total_cmp(&size(b)));
        amounts[name] = json!(largest);
    }
    Some(json!({ "requests": amounts, "limits": amounts }))
}

/// Fails if the pod, with the saving container, passes the namespace's maximum for a pod.
pub fn check_fits(spec: &Value, ranges: &[LimitRange]) -> Result<()> {
    let init_containers = items(&spec["initContainers"]).iter();
    let sidecars = init_containers.filter(|container| container["restartPolicy"] == "Always");
    let lasting: Vec<_> = items(&spec["containers"]).iter().chain(sidecars).collect();

    for (name, _) in SAVING {
        let limits = lasting
            .iter()
            .filter_map(|it| it["resources"]["limits"][name].as_str());
        let total: f64 = limits.map(size).sum();
        let mut maximums = limits_on("Pod", ranges).filter_map(|it| it.max.as_ref()?.get(name));
        if let Some(maximum) = maximums.find(|maximum| total > size(&maximum.0)) {
            return Err(Error::invalid(format!(
                "with {SAVE_CONTAINER} its {name} would pass a LimitRange's {}; lower its limits",
                maximum.0
            )));
        }
    }
    Ok(())
}

fn limits_on<'a>(kind: &str, ranges: &'a [LimitRange]) -> impl Iterator<Item = &'a LimitRangeItem> {
    let specs = ranges.iter().flat_map(|range| &range.spec);
    let limits = specs.flat_map(|spec| &spec.limits);
    limits.filter(move |limit| limit.type_ == kind)
}

fn size(text: &str) -> f64 {
    quantity::parse(text).unwrap_or_default()
}
