//! Reads the models and groups of one namespace from that namespace's own objects.

use kube::{Api, Client, api::ListParams};
use modelcache_manifest::{ModelKey, Result};
use modelcache_proto::v1;

use crate::{
    kubernetes::{
        api,
        crds::{
            catalog::{ModelCatalog, ModelCatalogSpec, SharedModel},
            model::{AnyModel, CachedModel},
        },
        names::PRODUCT,
    },
    service::render,
};

/// A namespace that may use no group has no catalog.
pub async fn catalog(client: &Client, namespace: &str) -> Result<ModelCatalogSpec> {
    let catalogs = Api::<ModelCatalog>::namespaced(client.clone(), namespace);
    let catalog = api::call("read the namespace's catalog", catalogs.get_opt(PRODUCT)).await?;
    Ok(catalog.map(|catalog| catalog.spec).unwrap_or_default())
}

/// The namespace's own models, followed by the shared ones that it may use.
pub async fn models(client: &Client, namespace: &str) -> Result<Vec<v1::Model>> {
    let models = Api::<CachedModel>::namespaced(client.clone(), namespace);
    let own = api::call("list the models", models.list(&ListParams::default())).await?;
    let shared = catalog(client, namespace).await?.shared_models;
    let own = own.iter().filter_map(|model| describe(model.any()));
    Ok(own
        .chain(shared.into_iter().filter_map(describe_shared))
        .collect())
}

pub fn describe(object: AnyModel) -> Option<v1::Model> {
    let model = object.model().ok()?;
    Some(render::model_with_status(
        &model,
        &object.current_status(&model),
    ))
}

/// It has no counts of nodes, since the catalog has none.
fn describe_shared(shared: SharedModel) -> Option<v1::Model> {
    let condition = |kind: &str, is_true: bool, reason: &str, message: &str| v1::Condition {
        r#type: kind.into(),
        status: if is_true { "True" } else { "False" }.into(),
        reason: reason.into(),
        message: message.into(),
        ..v1::Condition::default()
    };
    let mut conditions = vec![if shared.is_ready {
        condition("Ready", true, "Shared", "it is shared with this namespace")
    } else {
        condition(
            "Ready",
            false,
            "Shared",
            "the shared model is not on all of its nodes yet",
        )
    }];
    conditions.extend(shared.stalled_with.map(|reason| {
        condition(
            "Stalled",
            true,
            &reason,
            "the shared model is stalled; ask an admin",
        )
    }));

    Some(v1::Model {
        namespace: ModelKey::of_cluster(shared.name.parse().ok()?)
            .namespace
            .to_string(),
        name: shared.name,
        generation: 0,
        spec: Some(v1::ModelSpec {
            source: shared.source,
            node_groups: shared.node_groups,
            ..v1::ModelSpec::default()
        }),
        status: Some(v1::ModelStatus {
            revision: shared.revision,
            size_bytes: shared.size_bytes.unsigned_abs(),
            conditions,
            ..v1::ModelStatus::default()
        }),
    })
}
