//! Which namespaces a ModelPolicy selects.

use std::{collections::BTreeMap, sync::Arc};

use kube::core::{Selector, SelectorExt};
use modelcache_manifest::Policy;

use super::placement::AppliedPolicy;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone)]
pub struct ScopedPolicy {
    pub policy: Arc<Policy>,
    pub namespaces: Selector,
}

impl ScopedPolicy {
    /// `None` stands for a namespace that is not known, which every policy selects.
    pub fn selects(&self, labels: Option<&Labels>) -> bool {
        labels.is_none_or(|labels| self.namespaces.matches(labels))
    }
}

/// The policies of a model that belongs to one namespace.
pub fn applied_in(policies: &[ScopedPolicy], labels: Option<&Labels>) -> Vec<AppliedPolicy> {
    let selecting = policies.iter().filter(|scoped| scoped.selects(labels));
    let apply = |scoped: &ScopedPolicy| AppliedPolicy {
        policy: scoped.policy.clone(),
        namespaces: Default::default(),
    };
    selecting.map(apply).collect()
}

/// Without Kubernetes, a namespace has only the label that Kubernetes gives to each.
pub fn labels_by_name(namespace: &str) -> Labels {
    Labels::from([("kubernetes.io/metadata.name".into(), namespace.into())])
}
