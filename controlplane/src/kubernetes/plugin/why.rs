//! Gathers what the caller may read about a pod and its models. A tenant may read neither the
//! node's record nor a cluster-wide model, so the pod's own status, events and log stand in for
//! those.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{Event, PersistentVolumeClaim, Pod},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, LogParams},
};
use modelcache_manifest::{CURRENT, Collection, Error, ModelKey, Name, Reason, Result};
use serde::Serialize;

use super::{
    compile_caches::{self, CompileExplanation},
    namespace, pod_state,
    verdict::{Explanation, ModelFacts, MountFacts, NodeFacts, PodFacts},
};
use crate::kubernetes::{
    api,
    cluster::{object::node_of, slim_pod::SlimPod},
    crds::{
        model::{CachedModel, ClusterCachedModel},
        node::CacheNode,
    },
    names::{self, WAIT_CONTAINER},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodExplanation {
    pub models: Vec<Explanation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compile_cache: Option<CompileExplanation>,
}

pub async fn explain(client: &Client, namespace: &str, name: &str) -> Result<PodExplanation> {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let Some(pod) = api::call("read the pod", pods.get_opt(name)).await? else {
        let message = format!("there is no pod {namespace}/{name}; check its name and --namespace");
        return Err(Error::new(Reason::ModelNotFound, message));
    };
    let compile_cache = compile_caches::explain(&pod);
    let models = explain_pod(client, pod).await?;
    if models.is_empty() && compile_cache.is_none() {
        let message = format!(
            "the pod {name} mounts no model; give it the label modelcache.dev/inject=true and the \
             annotation modelcache.dev/models, and make it anew"
        );
        return Err(Error::new(Reason::ModelNotFound, message));
    }
    Ok(PodExplanation {
        models,
        compile_cache,
    })
}

pub fn slim(pod: &Pod) -> SlimPod {
    serde_json::from_value(serde_json::json!(pod)).expect("a pod has a slim pod's fields")
}

pub async fn explain_pod(client: &Client, pod: Pod) -> Result<Vec<Explanation>> {
    let namespace = pod.namespace().unwrap_or_default();
    let slim_pod = slim(&pod);
    let facts = PodFacts {
        node: read_node(client, &pod).await?,
        last_warning: read_last_warning(client, &pod).await?,
        last_log_line: read_last_log_line(client, &pod).await,
        pod,
        now: Timestamp::now(),
    };

    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &namespace);
    let mut explanations = Vec::new();
    for (claim_name, volume) in slim_pod.claims() {
        let Some((name, group)) = names::parse_model_claim(&claim_name) else {
            continue;
        };
        let (key, mut model) = read_model(client, &namespace, name).await?;
        if matches!(model, ModelFacts::Missing) && Collection::of_claim_owner(&key.name).is_some() {
            model = ModelFacts::Collection;
        }
        let claim = api::call("read the claim", claims.get_opt(&claim_name)).await?;
        let mounted: BTreeSet<_> = slim_pod
            .names_mounted(volume)
            .map(|name| name.unwrap_or(CURRENT))
            .collect();
        for mounted_as in mounted {
            let mount = MountFacts {
                pod: &facts,
                key: &key,
                model: &model,
                group: &group,
                claim_name: &claim_name,
                claim: claim.as_ref(),
                mounted_as,
            };
            explanations.push(mount.explain());
        }
    }
    Ok(explanations)
}

async fn read_node(client: &Client, pod: &Pod) -> Result<NodeFacts> {
    let Some(name) = node_of(pod) else {
        return Ok(NodeFacts::InNoGroup);
    };
    let nodes = Api::<CacheNode>::all(client.clone());
    Ok(
        match api::call_if_allowed("read the node's record", nodes.get_opt(name)).await? {
            None => NodeFacts::Hidden,
            Some(None) => NodeFacts::InNoGroup,
            Some(Some(node)) => NodeFacts::Whole(node.status.unwrap_or_default()),
        },
    )
}

/// The scheduler's warnings are left out, since the pod's status has the latest of those. So is
/// a compile cache's, which never holds up a pod.
async fn read_last_warning(client: &Client, pod: &Pod) -> Result<Option<(String, String)>> {
    let events = Api::<Event>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let uid = pod.uid().unwrap_or_default();
    let params = ListParams::default().fields(&format!(
        "involvedObject.uid={uid},type=Warning,reason!=FailedScheduling,reason!=CompileCacheFailed"
    ));
    let listed = api::call_if_allowed("list the pod's events", events.list(&params)).await?;
    let last = listed
        .into_iter()
        .flatten()
        .max_by_key(|event| event.last_timestamp.clone().or(event.creation_timestamp()));
    Ok(last.and_then(|event| event.reason.zip(event.message)))
}

/// The log is on the node, which may be out of reach. The explanation then does without it.
async fn read_last_log_line(client: &Client, pod: &Pod) -> Option<String> {
    if !pod_state::is_waiting_for_models(pod) {
        return None;
    }
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace()?);
    let params = LogParams {
        container: Some(WAIT_CONTAINER.into()),
        tail_lines: Some(1),
        ..LogParams::default()
    };
    let log = api::with_timeout(pods.logs(&pod.name_any(), &params))
        .await
        .ok()?;
    Some(log[log.find("waiting for")?..].trim().into())
}

/// Reads the namespace's own CachedModel, or else the ClusterCachedModel of that name.
async fn read_model(
    client: &Client,
    namespace: &str,
    name: Name,
) -> Result<(ModelKey, ModelFacts)> {
    let models = Api::<CachedModel>::namespaced(client.clone(), namespace);
    if let Some(model) = api::call("read the model", models.get_opt(name.as_str())).await? {
        let key = ModelKey::parse(namespace, name.as_str())?;
        return Ok((key, ModelFacts::Whole(model.any().stored_status().into())));
    }

    let cluster_models = Api::<ClusterCachedModel>::all(client.clone());
    let facts = match api::call_if_allowed("read the model", cluster_models.get_opt(name.as_str()))
        .await?
    {
        Some(model) => model.map(|model| ModelFacts::Whole(model.any().stored_status().into())),
        None => {
            let mut shared = namespace::catalog(client, namespace)
                .await?
                .shared_models
                .into_iter();
            let model = shared.find(|model| model.name == name.as_str());
            model.map(|model| ModelFacts::Shared {
                revision: model.revision,
            })
        }
    };
    Ok((
        ModelKey::of_cluster(name),
        facts.unwrap_or(ModelFacts::Missing),
    ))
}
