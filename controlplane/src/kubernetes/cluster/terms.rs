//! The terms by which each kind of object is indexed. No I/O.

use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{
        ConfigMap, Event, LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod,
    },
    storage::v1::StorageClass,
};
use kube::{ResourceExt, core::PartialObjectMeta};
use modelcache_manifest::ModelKey;

use super::{
    object::{claims_of, is_cordoned, label, model_of, node_of, node_of_job},
    slim::SlimCacheNode,
    slim_pod::SlimPod,
};
use crate::kubernetes::{
    compile_cache::pod::CompilePod,
    crds::{
        catalog::ModelCatalog,
        compile_cache::CompileCache,
        former::FormerCache,
        group::CacheNodeGroup,
        model::{CachedModel, CachedModelSpec, ClusterCachedModel},
        policy::ModelPolicy,
        writer::CacheWriter,
    },
    names::{self, COMPONENT, GROUP, JOB_NAME, component},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Term {
    /// The object belongs to the group, or is a model that names it. It is the first variant, so
    /// that a store finds all its groups without looking at other terms.
    Group(String),
    Namespace(String),
    /// A pod or a Job that is on the node.
    Node(String),
    /// A pod of the Job.
    Job(String),
    /// A volume or a manifest of the model, or a claim that is named like one of its claims.
    Model(ModelKey),
    /// A CompileCache whose key has a model of this name.
    ModelName(String),
    /// A CompileCache whose key has this revision.
    Revision(String),
    /// A member of the collection whose claims are named after this key.
    Collection(ModelKey),
    /// A pod whose claim would be bound to the model's volume of this name.
    Volume(String),
    /// A pod that has no node, and mounts the claim.
    Awaits(ClaimId),
    /// A pod that could write to a claim that is named like a model's.
    Writable,
    /// The volume of a writer's run, or a model that has a writer.
    OfWriter,
    Cordoned,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimId {
    pub namespace: String,
    pub name: String,
}

impl ClaimId {
    /// A claim in the namespace of `object`.
    pub fn beside(object: &impl ResourceExt, name: impl Into<String>) -> Self {
        Self {
            namespace: object.namespace().unwrap_or_default(),
            name: name.into(),
        }
    }
}

pub trait Indexed {
    /// The same object must always give the same terms.
    fn terms(&self) -> Vec<Term> {
        Vec::new()
    }
}

fn group_term(object: &impl ResourceExt) -> Vec<Term> {
    Vec::from_iter(label(object, GROUP).map(|group| Term::Group(group.into())))
}

impl Indexed for PartialObjectMeta<ConfigMap> {
    fn terms(&self) -> Vec<Term> {
        Vec::from_iter(model_of(self).map(Term::Model))
    }
}

impl Indexed for CachedModel {
    fn terms(&self) -> Vec<Term> {
        let mut terms = spec_terms(&self.spec);
        terms.extend(self.namespace().map(Term::Namespace));
        terms.extend(self.collection_key().map(Term::Collection));
        terms
    }
}

impl Indexed for ClusterCachedModel {
    fn terms(&self) -> Vec<Term> {
        spec_terms(&self.spec.model)
    }
}

fn spec_terms(spec: &CachedModelSpec) -> Vec<Term> {
    let groups = spec.node_groups.iter();
    let mut terms: Vec<_> = groups
        .map(|group| Term::Group(group.trim().into()))
        .collect();
    if !spec.writer.is_empty() {
        terms.push(Term::OfWriter);
    }
    terms
}

impl Indexed for Node {
    fn terms(&self) -> Vec<Term> {
        Vec::from_iter(is_cordoned(self).then_some(Term::Cordoned))
    }
}

impl Indexed for PersistentVolume {
    fn terms(&self) -> Vec<Term> {
        let mut terms = group_term(self);
        terms.extend(model_of(self).map(Term::Model));
        if label(self, COMPONENT) == Some(component::WRITER) {
            terms.push(Term::OfWriter);
        }
        terms
    }
}

impl Indexed for PersistentVolumeClaim {
    fn terms(&self) -> Vec<Term> {
        let namespace = self.namespace().unwrap_or_default();
        let models = names::models_of_claim(&namespace, &self.name_any());
        let mut terms = group_term(self);
        terms.extend(models.into_iter().map(Term::Model));
        terms.push(Term::Namespace(namespace));
        terms
    }
}

impl Indexed for DaemonSet {
    fn terms(&self) -> Vec<Term> {
        group_term(self)
    }
}

impl Indexed for Job {
    fn terms(&self) -> Vec<Term> {
        let mut terms = group_term(self);
        terms.extend(node_of_job(self).map(|node| Term::Node(node.into())));
        terms
    }
}

impl Indexed for Pod {
    fn terms(&self) -> Vec<Term> {
        let mut terms = group_term(self);
        terms.extend(label(self, JOB_NAME).map(|job| Term::Job(job.into())));
        match node_of(self) {
            Some(node) => terms.push(Term::Node(node.into())),
            None => terms
                .extend(claims_of(self).map(|claim| Term::Awaits(ClaimId::beside(self, claim)))),
        }
        terms
    }
}

impl Indexed for SlimPod {
    fn terms(&self) -> Vec<Term> {
        let namespace = self.namespace().unwrap_or_default();
        let mut terms = Vec::from_iter(self.node().map(|node| Term::Node(node.into())));
        for (claim, _) in self.claims() {
            terms.push(Term::Volume(names::model_volume(&namespace, &claim)));
            if self.node().is_none() {
                terms.push(Term::Awaits(ClaimId::beside(self, claim)));
            }
        }
        if !self.has_ended() && !self.writable_claims().is_empty() {
            terms.push(Term::Writable);
        }
        terms
    }
}

impl Indexed for FormerCache {
    fn terms(&self) -> Vec<Term> {
        vec![Term::Node(self.spec.node.clone())]
    }
}

impl Indexed for CompileCache {
    fn terms(&self) -> Vec<Term> {
        let mut terms = Vec::from_iter(self.namespace().map(Term::Namespace));
        for (name, revision) in self.spec.key.revisions() {
            terms.push(Term::ModelName(name.into()));
            terms.push(Term::Revision(revision.into()));
        }
        terms
    }
}

impl Indexed for CompilePod {
    fn terms(&self) -> Vec<Term> {
        Vec::from_iter(self.mounts.node().map(|node| Term::Node(node.into())))
    }
}

impl Indexed for LimitRange {
    fn terms(&self) -> Vec<Term> {
        Vec::from_iter(self.namespace().map(Term::Namespace))
    }
}

impl Indexed for CacheNodeGroup {}
impl Indexed for ModelCatalog {}
impl Indexed for ModelPolicy {}
impl Indexed for CacheWriter {}
impl Indexed for ConfigMap {}
impl Indexed for Event {}
impl Indexed for MutatingWebhookConfiguration {}
impl Indexed for PartialObjectMeta<Namespace> {}
impl Indexed for SlimCacheNode {}
impl Indexed for StorageClass {}
