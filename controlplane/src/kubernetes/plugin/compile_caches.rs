//! Describes compile caches for `ls`, and a pod's use of one for `why`.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::ListParams};
use modelcache_manifest::{Result, compile_cache::Restored};
use serde::Serialize;

use super::{pod_state, verdict::Outcome};
use crate::kubernetes::{
    api,
    compile_cache::pod::{Restore, label_of},
    crds::compile_cache::{CompileCache, CompileKey},
    names::compile_cache::{ANNOTATION, RESTORE_CONTAINER},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedCompileCache {
    pub namespace: String,
    pub name: String,
    pub image: String,
    pub key: CompileKey,
    /// It is `None` until a pod has uploaded the archive.
    pub size_bytes: Option<u64>,
    pub nodes: String,
    pub last_used: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CompileExplanation {
    /// It is empty if the pod's key was not complete.
    pub name: String,
    pub result: Outcome,
    pub cause: String,
    pub waited_milliseconds: u64,
}

/// There are none for a user who may not list them, or in a release without this kind.
pub async fn list(client: &Client, namespace: Option<&str>) -> Result<Vec<ListedCompileCache>> {
    let caches = match namespace {
        Some(namespace) => Api::<CompileCache>::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    match api::with_timeout(caches.list(&ListParams::default())).await {
        Ok(listed) => Ok(listed.into_iter().map(describe).collect()),
        Err(error) if matches!(api::status_code(&error), Some(403 | 404)) => Ok(Vec::new()),
        Err(error) => Err(api::describe("list the compile caches", &error)),
    }
}

fn describe(cache: CompileCache) -> ListedCompileCache {
    ListedCompileCache {
        namespace: cache.namespace().unwrap_or_default(),
        name: cache.name_any(),
        size_bytes: cache.size_bytes(),
        last_used: cache.last_used().to_string(),
        nodes: cache.status.and_then(|it| it.nodes).unwrap_or_default(),
        image: cache.spec.image,
        key: cache.spec.key,
    }
}

/// It is `None` for a pod that asks for no compile cache.
pub fn explain(pod: &Pod) -> Option<CompileExplanation> {
    label_of(pod.annotations().get(ANNOTATION)?)?;
    let without_report = |result, cause: &str| CompileExplanation {
        name: String::new(),
        result,
        cause: cause.into(),
        waited_milliseconds: 0,
    };

    let mut containers = pod
        .spec
        .iter()
        .flat_map(|spec| &spec.init_containers)
        .flatten();
    if !containers.any(|container| container.name == RESTORE_CONTAINER) {
        let cause = "the webhook did not add it; check that the control plane runs, and create the \
                     pod again to see any warning";
        return Some(without_report(Outcome::Miss, cause));
    }
    let mut statuses = pod_state::init_containers(pod);
    let status = statuses.find(|container| container.name == RESTORE_CONTAINER);
    let Some(Restore { report, .. }) = status.and_then(Restore::of) else {
        return Some(match pod_state::failure(pod) {
            Some(failure) => without_report(Outcome::Blocked, &failure),
            None => without_report(Outcome::Unknown, "the pod has not looked for it yet"),
        });
    };

    Some(CompileExplanation {
        name: report.name,
        result: match report.result {
            Restored::Hit => Outcome::Hit,
            Restored::Miss | Restored::Failed => Outcome::Miss,
        },
        // The pod has written this, and it goes to a terminal.
        cause: report.message.replace(char::is_control, " "),
        waited_milliseconds: report.milliseconds,
    })
}
