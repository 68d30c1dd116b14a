//! Reads pods as they are now, for the decisions that a lagging watch must not make.

use kube::{Api, Client, api::ListParams};
use modelcache_manifest::{NodeName, Result};

use super::{
    api,
    resources::{lean::Lean, reader::Reader},
};

const PAGE: u32 = 500;

pub async fn on_node(client: &Client, node: &NodeName) -> Result<Vec<Reader>> {
    list(
        Api::all(client.clone()),
        ListParams::default().fields(&format!("spec.nodeName={node}")),
    )
    .await
}

pub async fn in_namespace(client: &Client, namespace: &str) -> Result<Vec<Reader>> {
    list(
        Api::namespaced(client.clone(), namespace),
        ListParams::default(),
    )
    .await
}

/// Those that may mount a model. With no `resourceVersion`, the API server gives all that was stored before the call.
async fn list(pods: Api<Lean<Reader>>, params: ListParams) -> Result<Vec<Reader>> {
    let mut params = params.limit(PAGE);
    let mut found = Vec::new();
    loop {
        let page = api::call("list pods", pods.list(&params)).await?;
        found.extend(
            page.items
                .into_iter()
                .map(|it| it.0)
                .filter(|it| !it.has_ended() && it.claims().next().is_some()),
        );
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(found);
        }
    }
}
