//! Reads pods from the API server, for the decisions that a lagging watch must not make.

use kube::{Api, Client, api::ListParams};
use modelcache_manifest::{NodeName, Result};

use super::{lean::Lean, slim_pod::SlimPod};
use crate::kubernetes::api;

/// One page holds all pods of a node.
const NODE_PAGE_SIZE: u32 = 500;
/// The API server counts a large page as many calls, and makes our other calls wait for it.
const NAMESPACE_PAGE_SIZE: u32 = 100;

pub async fn on_node(client: &Client, node: &NodeName) -> Result<Vec<SlimPod>> {
    let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
    list(Api::all(client.clone()), params.limit(NODE_PAGE_SIZE)).await
}

pub async fn in_namespace(client: &Client, namespace: &str) -> Result<Vec<SlimPod>> {
    list(
        Api::namespaced(client.clone(), namespace),
        ListParams::default().limit(NAMESPACE_PAGE_SIZE),
    )
    .await
}

/// Lists the pods that may mount a model. The request has no `resourceVersion`, so the answer has
/// every pod that was stored before the call.
async fn list(pods: Api<Lean<SlimPod>>, params: ListParams) -> Result<Vec<SlimPod>> {
    let mut found = Vec::new();
    let mut pages = api::Pages::new(pods, params);
    while let Some(page) = pages.next_page().await? {
        for Lean(pod) in page {
            if !pod.has_ended() && pod.claims().next().is_some() {
                found.push(pod);
            }
        }
    }
    Ok(found)
}
