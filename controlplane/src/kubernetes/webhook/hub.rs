//! The webhook that points a pod's Hugging Face clients at its node's Hub endpoint.
//!
//! It refuses no pod. One that it cannot serve is admitted unchanged, with a warning.

use modelcache_manifest::{Error, Result};
use serde_json::{Value, json};

use super::{
    annotations::{self, HUB},
    compile_cache, init_containers,
    json::{find_or_push, items},
    patch,
    pod::check_shape,
    review::{Admission, Request},
};
use crate::kubernetes::{
    names::{BACKUP_EXCLUDES, HUB_PORT, SAFE_TO_EVICT},
    settings::Settings,
};

const VOLUME: &str = "modelcache-hub-downloads";
const CACHE_PATH: &str = "/modelcache/hub-downloads";
/// A container that sets one of these has chosen where its downloads go.
const CACHE_VARIABLES: [&str; 3] = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"];

pub fn admit(settings: &Settings, request: &Request) -> Admission {
    edit(settings, &request.object).unwrap_or_else(|error| Admission {
        patch: Vec::new(),
        warnings: vec![format!("the pod does not use the Hub endpoint: {error}")],
    })
}

fn edit(settings: &Settings, pod: &Value) -> Result<Admission> {
    let metadata = &pod["metadata"];
    if annotations::parse_flag(&metadata["annotations"], HUB)? != Some(true) {
        return Ok(Admission::default());
    }
    if settings.daemon.hub_endpoint.is_none() {
        return Err(Error::invalid(
            "it is off; an admin can set the chart's hubEndpoint.enabled",
        ));
    }
    let spec = &pod["spec"];
    check_shape(spec)?;

    let url = format!(
        "http://modelcache-node.{}.svc:{HUB_PORT}",
        settings.namespace
    );
    let named = annotations::containers_in(&metadata["annotations"])?;
    let mut new_spec = spec.clone();
    let mut warnings = Vec::new();
    let mut needs_volume = false;
    for field in ["initContainers", "containers"] {
        let containers = new_spec.get_mut(field).and_then(Value::as_array_mut);
        for container in containers.into_iter().flatten() {
            if !is_client(container, &named) {
                continue;
            }
            if set_unless_given(container, "HF_ENDPOINT", &url) {
                // A client's cache may hold a listing from the Hub itself, which offers Xet.
                set_unless_given(container, "HF_HUB_DISABLE_XET", "1");
                needs_volume |= give_cache(container);
            } else {
                let name = &container["name"];
                warnings.push(format!("the container {name} keeps its own HF_ENDPOINT"));
            }
        }
    }

    let mut patch = Vec::new();
    if needs_volume {
        let volume = json!({ "name": VOLUME, "emptyDir": {} });
        find_or_push(&mut new_spec["volumes"], "name", volume);
        let lists = [BACKUP_EXCLUDES, SAFE_TO_EVICT];
        patch.extend(lists.map(|list| patch::extend_list(metadata, list, &[VOLUME])));
    }
    patch.extend(patch::of_spec(spec, &new_spec));
    Ok(Admission { patch, warnings })
}

/// Init containers count too, since they often do the download.
fn is_client(container: &Value, named: &[String]) -> bool {
    let is_named = named.is_empty() || named.iter().any(|name| container["name"] == *name);
    is_named && !init_containers::is_ours(container) && !compile_cache::is_ours(container)
}

/// Returns whether the variable has this value afterwards.
fn set_unless_given(container: &mut Value, name: &str, value: &str) -> bool {
    let variable = json!({ "name": name, "value": value });
    find_or_push(&mut container["env"], "name", variable)["value"] == value
}

/// Returns whether the container uses our volume.
fn give_cache(container: &mut Value) -> bool {
    let chooses_cache = |variable: &Value| {
        CACHE_VARIABLES.iter().any(|name| variable["name"] == *name)
            && variable["value"] != CACHE_PATH
    };
    if items(&container["env"]).iter().any(chooses_cache) {
        return false;
    }
    set_unless_given(container, CACHE_VARIABLES[0], CACHE_PATH);
    let mount = json!({ "name": VOLUME, "mountPath": CACHE_PATH });
    find_or_push(&mut container["volumeMounts"], "mountPath", mount)["name"] == VOLUME
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::{settings::HubEndpointSettings, testing::TestCluster};

    fn settings() -> Settings {
        TestCluster::new().settings
    }

    fn enabled() -> Settings {
        let mut settings = settings();
        settings.daemon.hub_endpoint = Some(HubEndpointSettings::default());
        settings
    }

    fn pod(annotation: &str, spec: Value) -> Value {
        json!({ "metadata": { "annotations": { HUB: annotation } }, "spec": spec })
    }

    fn patched(pod: &Value) -> (Value, Vec<String>) {
        let admission = edit(&enabled(), pod).unwrap();
        let mut pod = pod.clone();
        for operation in &admission.patch {
            if let Some(field) = operation["path"].as_str().unwrap().strip_prefix("/spec/") {
                pod["spec"][field] = operation["value"].clone();
            }
        }
        (pod, admission.warnings)
    }

    #[test]
    fn a_container_keeps_the_endpoint_and_the_cache_that_it_has_chosen() {
        let with = |name: &str, variable: &str| {
            let variable = json!({ "name": variable, "value": "own" });
            json!({ "name": name, "env": [variable] })
        };
        let spec = json!({
            "initContainers": [{ "name": "modelcache-wait" }, { "name": "download" }],
            "containers": [with("home", "HF_HOME"), with("mirror", "HF_ENDPOINT")],
        });
        let (once, warnings) = patched(&pod(" True", spec));

        let variables = |field: &str, index: usize| {
            let variables = items(&once["spec"][field][index]["env"]).iter();
            Vec::from_iter(variables.map(|variable| variable["name"].as_str().unwrap())).join(" ")
        };
        assert_eq!(variables("initContainers", 0), "");
        assert_eq!(
            variables("initContainers", 1),
            "HF_ENDPOINT HF_HUB_DISABLE_XET HF_HUB_CACHE"
        );
        assert_eq!(
            variables("containers", 0),
            "HF_HOME HF_ENDPOINT HF_HUB_DISABLE_XET"
        );
        assert_eq!(variables("containers", 1), "HF_ENDPOINT");
        assert_eq!(
            warnings,
            [r#"the container "mirror" keeps its own HF_ENDPOINT"#]
        );
        assert_eq!(patched(&once).0, once);
    }

    #[test]
    fn a_pod_that_cannot_be_served_is_told_why() {
        let spec = || json!({ "containers": [{ "name": "app" }] });
        let cause = |settings, annotation| edit(&settings, &pod(annotation, spec())).err();
        assert!(
            cause(settings(), "true")
                .unwrap()
                .message
                .contains("hubEndpoint.enabled")
        );
        assert!(
            cause(enabled(), "yes")
                .unwrap()
                .message
                .contains(r#"write "true""#)
        );
        assert_eq!(patched(&pod("false", spec())).0["spec"], spec());
    }
}
