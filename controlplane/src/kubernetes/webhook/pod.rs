//! What is added to a pod's spec. It is edited as JSON, so fields of newer Kubernetes pass through. No I/O.

use modelcache_manifest::{Digest, Error, Name, Result, quoted};
use serde_json::{Value, json};

use super::{
    annotations::{Annotations, CONTAINERS, ModelAnnotation},
    select::Mount,
};
use crate::kubernetes::names::{WAIT_CONTAINER, warm_label};

const CLAIMS: &str = "/modelcache/claims";
const HUB_CACHE: &str = "/modelcache/hub";
const HUB_VOLUME: &str = "modelcache-hub";
const MAX_MOUNTS: usize = 4096;

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Creates the list if need be.
fn list(place: &mut Value) -> &mut Vec<Value> {
    if !place.is_array() {
        *place = json!([]);
    }
    place.as_array_mut().expect("it has just been made one")
}

/// Returns the item that has the same `key`, which is `item` if there was none.
fn ensure<'a>(place: &'a mut Value, key: &str, item: Value) -> &'a mut Value {
    let list = list(place);
    let index = list
        .iter()
        .position(|other| other[key] == item[key])
        .unwrap_or(list.len());
    list.extend((index == list.len()).then_some(item));
    &mut list[index]
}

/// What an earlier pass gave this model, as in a pod that is restored from a backup.
pub fn pinned<'a>(spec: &'a Value, wish: &ModelAnnotation) -> Option<&'a str> {
    let waiter = items(&spec["initContainers"])
        .iter()
        .find(|it| it["name"] == WAIT_CONTAINER)?;
    let before = format!("{CLAIMS}/{}/", wish.name);
    let after = format!(":{}", wish.path);
    items(&waiter["args"])
        .iter()
        .find_map(|arg| arg.as_str()?.strip_prefix(&before)?.strip_suffix(&after))
}

/// Two volumes that name one claim hang the pod, so one that is there is used.
fn volume_for(spec: &mut Value, mount: &Mount) -> Value {
    let name = Name::slug(
        &format!("modelcache-{}", mount.name),
        &Digest::of(&mount.claim).prefix(6),
    );
    let present = items(&spec["volumes"])
        .iter()
        .find(|it| it["persistentVolumeClaim"]["claimName"] == mount.claim);
    present.map(|volume| volume["name"].clone()).unwrap_or_else(|| {
        list(&mut spec["volumes"])
            .push(json!({ "name": name, "persistentVolumeClaim": { "claimName": mount.claim, "readOnly": true } }));
        json!(name)
    })
}

fn add_mount(container: &mut Value, mount: Value) -> Result<()> {
    let name = container["name"].clone();
    let present = ensure(&mut container["volumeMounts"], "mountPath", mount.clone());
    if present["name"] != mount["name"] {
        let remedy = "mount the model elsewhere, like name:/path, or leave that container out";
        return Err(Error::invalid(format!(
            "the container {name} has the volume {} at {} already; {remedy}",
            present["name"], mount["mountPath"]
        )));
    }
    *present = mount;
    Ok(())
}

/// A container that sets its own cache is left alone.
fn point_at_hub_cache(container: &mut Value) -> Result<()> {
    if ensure(
        &mut container["env"],
        "name",
        json!({ "name": "HF_HUB_CACHE", "value": HUB_CACHE }),
    )["value"]
        != HUB_CACHE
    {
        return Ok(());
    }
    ensure(
        &mut container["env"],
        "name",
        json!({ "name": "HF_HUB_OFFLINE", "value": "1" }),
    );
    add_mount(
        container,
        json!({ "name": HUB_VOLUME, "mountPath": HUB_CACHE, "readOnly": true }),
    )
}

fn waiter(spec: &Value, mounts: &[(Value, &Mount)], has_hub_cache: bool, image: &str) -> Value {
    let mut args = vec!["await-mounts".to_owned()];
    let mut volume_mounts = json!([]);
    if has_hub_cache {
        args.push(format!("--hub-cache={HUB_CACHE}"));
        list(&mut volume_mounts).push(json!({ "name": HUB_VOLUME, "mountPath": HUB_CACHE }));
    }
    for (
        volume,
        Mount {
            name,
            sub_path,
            path,
            ..
        },
    ) in mounts
    {
        args.push(format!("{CLAIMS}/{name}/{sub_path}:{path}"));
        ensure(
            &mut volume_mounts,
            "mountPath",
            json!({ "name": volume, "mountPath": format!("{CLAIMS}/{name}"), "readOnly": true }),
        );
    }
    // The same as requests and as limits, so that a Guaranteed pod stays one.
    let resources = json!({ "cpu": "100m", "memory": "64Mi" });
    let mut waiter = json!({
        "name": WAIT_CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": args,
        "resources": { "requests": resources, "limits": resources },
        "volumeMounts": volume_mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        },
    });
    // Else the pod's user stands, which a platform may have assigned.
    if spec["securityContext"]["runAsUser"] == 0 {
        waiter["securityContext"]["runAsUser"] =
            json!(crate::kubernetes::objects::daemon_settings::USER);
    }
    waiter
}

pub fn inject(
    spec: &Value,
    annotations: &Annotations,
    mounts: &[Mount],
    image: &str,
) -> Result<Value> {
    let mut spec = spec.clone();
    let mounts: Vec<_> = mounts
        .iter()
        .map(|mount| (volume_for(&mut spec, mount), mount))
        .collect();
    let has_hub_cache =
        annotations.has_hub_cache && mounts.iter().any(|(_, mount)| mount.is_of_hub);
    if has_hub_cache {
        // In memory, since autoscalers keep a node that has a pod with local storage.
        ensure(
            &mut spec["volumes"],
            "name",
            json!({ "name": HUB_VOLUME, "emptyDir": { "medium": "Memory", "sizeLimit": "8Mi" } }),
        );
    }

    list(&mut spec["initContainers"]).retain(|it| it["name"] != WAIT_CONTAINER);
    let names: Vec<_> = ["initContainers", "containers"]
        .iter()
        .flat_map(|kind| items(&spec[kind]))
        .filter_map(|it| it["name"].as_str())
        .collect();
    if (items(&spec["initContainers"]).len() + items(&spec["containers"]).len()) * mounts.len()
        > MAX_MOUNTS
    {
        let message = format!(
            "the pod's containers times its models are more than {MAX_MOUNTS}; split the pod"
        );
        return Err(Error::invalid(message));
    }
    if let Some(unknown) = annotations
        .containers
        .iter()
        .find(|name| !names.contains(&name.as_str()))
    {
        return Err(Error::invalid(format!(
            "{CONTAINERS}: the pod has no container {}; name some of {}",
            quoted(unknown),
            names.join(", ")
        )));
    }
    for kind in ["initContainers", "containers"] {
        let is_chosen = |it: &&mut Value| {
            annotations
                .containers
                .iter()
                .any(|name| it["name"] == *name)
                || (annotations.containers.is_empty() && kind == "containers")
        };
        for container in list(&mut spec[kind]).iter_mut().filter(is_chosen) {
            for (volume, mount) in &mounts {
                add_mount(
                    container,
                    json!({ "name": volume, "mountPath": mount.path, "subPath": mount.sub_path, "readOnly": true }),
                )?;
            }
            has_hub_cache
                .then(|| point_at_hub_cache(container))
                .transpose()?;
        }
    }
    let waiter = waiter(&spec, &mounts, has_hub_cache, image);
    list(&mut spec["initContainers"]).insert(0, waiter);

    for revision in mounts
        .iter()
        .filter_map(|(_, mount)| mount.revision.as_ref())
    {
        let preference =
            json!({ "matchExpressions": [{ "key": warm_label(revision), "operator": "Exists" }] });
        let preferred = &mut spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        ensure(
            preferred,
            "preference",
            json!({ "weight": 100, "preference": preference }),
        );
    }
    Ok(spec)
}
