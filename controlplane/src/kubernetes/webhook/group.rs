//! Chooses the group whose claims a pod gets.
//!
//! If its models have several in common, the pod's own choice of nodes decides. If that leaves more
//! than one, the group that has had the model the longest does. So adding a group moves no pod.

use k8s_openapi::api::core::v1::{Node, PodSpec};
use kube::{Api, Client};
use modelcache_manifest::{Error, Name, Result};

use super::{annotations::Annotations, node_terms::NodeTerm, select::ResolvedModel};
use crate::kubernetes::{
    api,
    cluster::membership::node_selector,
    crds::group::CacheNodeGroup,
    names::{GROUP, parse_model_claim},
};

/// The most queries for nodes that one group costs.
const MAX_QUERIES: usize = 4;

/// A group that exists, and is open to the pod's namespace.
pub struct Candidate {
    pub name: Name,
    pub object: CacheNodeGroup,
}

impl Candidate {
    fn terms(&self) -> Vec<NodeTerm> {
        NodeTerm::of_selector(&node_selector(&self.object))
    }

    /// The terms that a node must meet one of, to suit both the group and the pod.
    fn shared_terms(&self, pod: &[NodeTerm]) -> Vec<NodeTerm> {
        let terms = self.terms();
        let pairs = terms
            .iter()
            .flat_map(|term| pod.iter().map(|other| term.and(other)));
        pairs.filter(NodeTerm::is_possible).collect()
    }

    /// Whether one of the pod's alternatives is met only by nodes of this group.
    fn is_named_by(&self, pod: &[NodeTerm]) -> bool {
        self.terms()
            .iter()
            .any(|term| pod.iter().any(|own| own.implies(term)))
    }

    /// A group that is scaled to zero may get any node, except one that the pod names.
    async fn may_have_node_for(&self, pod: &[NodeTerm], client: &Client) -> bool {
        let counts = self.object.status.as_ref().and_then(|status| status.nodes);
        if counts.is_none_or(|counts| counts.desired == 0) {
            return !pod.iter().all(NodeTerm::names_a_node);
        }
        let nodes = Api::<Node>::all(client.clone());
        for term in self.shared_terms(pod).iter().take(MAX_QUERIES) {
            // The API server refuses a malformed selector, and then the pod as well.
            let found = api::with_timeout(nodes.list_metadata(&term.query())).await;
            if found.is_ok_and(|found| !found.items.is_empty()) {
                return true;
            }
        }
        false
    }
}

/// Returns the groups that all the models are on, and that the pod's annotation allows. There is at
/// least one, and the one that the first model has had the longest comes first.
pub fn names(annotations: &Annotations, models: &[ResolvedModel]) -> Result<Vec<Name>> {
    let mut names = common_groups(models)?;
    if let Some(requested) = &annotations.group {
        names.retain(|group| group == requested);
    }
    if !names.is_empty() {
        return Ok(names);
    }

    let facts: Vec<_> = models.iter().map(ResolvedModel::describe_groups).collect();
    let facts = facts.join(", ");
    let message = if let Some(requested) = &annotations.group {
        format!(
            "the pod asks for the group {requested}, but {facts}; fix {GROUP} or the models' \
             nodeGroups"
        )
    } else {
        format!("a pod's models need a group in common, but {facts}; add one to their nodeGroups")
    };
    Err(Error::invalid(message))
}

fn common_groups(models: &[ResolvedModel]) -> Result<Vec<Name>> {
    let Some((first, others)) = models.split_first() else {
        return Ok(Vec::new());
    };

    let by_age = &first.status.rollout.groups_by_age;
    let mut common = Vec::from_iter(first.model.spec.groups()?);
    common.sort_by_key(|group| {
        by_age
            .iter()
            .position(|known| known == group)
            .unwrap_or(usize::MAX)
    });
    for other in others {
        let groups = other.model.spec.groups()?;
        common.retain(|group| groups.contains(group));
    }
    Ok(common)
}

/// Keeps only the candidates that pass, unless none does.
fn prefer(candidates: &mut Vec<Candidate>, passes: impl Fn(&Candidate) -> bool) {
    if candidates.iter().any(&passes) {
        candidates.retain(passes);
    }
}

/// Narrows the candidates by what the pod's spec says. No I/O.
pub fn narrow(candidates: &mut Vec<Candidate>, pod: &PodSpec) {
    let volumes = pod.volumes.iter().flatten();
    let claims = volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
    let mounted: Vec<_> = claims
        .filter_map(|claim| Some(parse_model_claim(&claim.claim_name)?.1))
        .collect();
    let terms = NodeTerm::of_pod(pod);
    prefer(candidates, |group| mounted.contains(&group.name));
    prefer(candidates, |group| !group.shared_terms(&terms).is_empty());
    prefer(candidates, |group| group.is_named_by(&terms));
}

/// Returns `None` if there is no candidate. `model` is the pod's first, and `order` says why the
/// first candidate comes first.
pub async fn choose(
    client: &Client,
    mut candidates: Vec<Candidate>,
    pod: &PodSpec,
    model: &Name,
    order: &str,
    warnings: &mut Vec<String>,
) -> Option<Candidate> {
    let terms = NodeTerm::of_pod(pod);
    narrow(&mut candidates, pod);
    let is_ambiguous = candidates.len() > 1;
    let mut fitting = None;
    if is_ambiguous && !terms.iter().any(NodeTerm::is_empty) {
        for (index, candidate) in candidates.iter().enumerate() {
            if candidate.may_have_node_for(&terms, client).await {
                fitting = Some(index);
                break;
            }
        }
    }

    let chosen = candidates.into_iter().nth(fitting.unwrap_or(0))?;
    let name = &chosen.name;
    if chosen.shared_terms(&terms).is_empty() {
        warnings.push(format!(
            "{model} is cached on the group {name}, and the pod asks for other nodes, so it will \
             wait; add their group to the model's nodeGroups"
        ));
    } else if is_ambiguous && fitting.is_none() {
        warnings.push(format!(
            "the pod gets the group {name}, which {order}; for another, give it a nodeSelector \
             or the annotation {GROUP}"
        ));
    }
    Some(chosen)
}
