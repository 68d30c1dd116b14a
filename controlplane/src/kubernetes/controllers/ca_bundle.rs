//! Puts our CA where clients need it: in ConfigMaps for pods, and in the webhooks' configurations.

use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::ConfigMap},
};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;

use crate::kubernetes::{
    action::Action,
    cluster::{object::label, state::ClusterState, terms::Term, view::ClusterView},
    drift,
    names::{CA, CA_KEY, MANAGED_BY, PRODUCT, WEBHOOK_PATH},
    objects::metadata::string_map,
};

/// Our own namespace gets the ConfigMap, and so does each that has a model or a model's claim.
pub fn plan_config_map(namespace: &str, view: &ClusterView, bundle: &str) -> Option<Action> {
    let cluster = view.cluster;
    let live = cluster.ca_config_maps.get(namespace, CA);
    let inside = || Term::Namespace(namespace.into());
    let is_needed = namespace == view.settings.namespace
        || cluster.models.with(inside()).next().is_some()
        || cluster.model_claims.with(inside()).next().is_some();
    if !is_needed || !cluster.has_namespace(namespace) {
        let ours = live.filter(|live| label(*live, MANAGED_BY) == Some(PRODUCT));
        return Action::delete_if_ours(ours?);
    }

    let wanted = ConfigMap {
        metadata: ObjectMeta {
            name: Some(CA.into()),
            namespace: Some(namespace.into()),
            labels: Some(string_map([(MANAGED_BY, PRODUCT)])),
            ..ObjectMeta::default()
        },
        data: Some(string_map([(CA_KEY, bundle)])),
        ..ConfigMap::default()
    };
    drift::apply(&wanted, live)
}

/// The chart owns the configurations, and may have left them out. It leaves two fields to us: the
/// CA, and the path of the webhook for labelled pods.
pub fn plan_webhooks(cluster: &ClusterState, bundle: &str) -> Vec<Action> {
    let configurations = cluster
        .webhooks
        .iter()
        .chain(cluster.compile_cache_webhooks.iter())
        .chain(cluster.hub_webhooks.iter())
        .chain(cluster.read_only_webhooks.iter());
    configurations
        .filter_map(|live| complete_configuration(live, bundle))
        .collect()
}

fn complete_configuration(live: &MutatingWebhookConfiguration, bundle: &str) -> Option<Action> {
    let mut webhooks = Vec::new();
    for webhook in live.webhooks.iter().flatten() {
        let mut client = json!({ "caBundle": ByteString(bundle.into()) });
        if live.name_any() == PRODUCT {
            // An existing path stays, since the pods of release 0.1.0 answer at no other.
            let path = webhook
                .client_config
                .service
                .as_ref()
                .and_then(|service| service.path.as_deref());
            client["service"] = json!({ "path": path.unwrap_or(WEBHOOK_PATH) });
        }
        webhooks.push(json!({ "name": webhook.name, "clientConfig": client }));
    }
    let fields = json!({ "metadata": { "name": live.name_any() }, "webhooks": webhooks });
    drift::apply_fields(fields, Some(live))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::testing::*;

    fn plan_config_maps(view: &ClusterView, bundle: &str) -> Vec<Action> {
        let plan = |namespace| plan_config_map(namespace, view, bundle);
        ["own", "team"].into_iter().filter_map(plan).collect()
    }

    fn config_map(namespace: &str) -> serde_json::Value {
        ours(&format!("{namespace}/{CA}"), "").labelled(MANAGED_BY, PRODUCT)
    }

    #[test]
    fn the_ca_leaves_a_namespace_with_its_last_model_or_claim() {
        let mut cluster = TestCluster::new();
        add(&mut cluster.objects.ca_config_maps, config_map("own"));
        add(&mut cluster.objects.ca_config_maps, config_map("team"));
        let actions = plan_config_maps(&cluster.view(), "pem");
        assert_eq!(deletions(&actions), ["ConfigMap modelcache-ca"]);
        assert_eq!(
            actions.last().unwrap().target.namespace.as_deref(),
            Some("team")
        );

        add(
            &mut cluster.objects.model_claims,
            TestCluster::model_claim(),
        );
        assert_eq!(
            deletions(&plan_config_maps(&cluster.view(), "pem")),
            NOTHING
        );
    }

    #[test]
    fn a_tenants_own_copy_of_the_ca_stays() {
        let mut cluster = TestCluster::new();
        add(
            &mut cluster.objects.ca_config_maps,
            config_map("team").copied(),
        );
        assert_eq!(
            deletions(&plan_config_maps(&cluster.view(), "pem")),
            NOTHING
        );
    }
}
