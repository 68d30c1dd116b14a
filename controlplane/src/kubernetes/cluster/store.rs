//! The watched objects of one kind, by name and by the [`Term`]s that they have. No I/O.
//!
//! kube's own store has no indexes, and holds a second copy of everything while it lists again.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Bound,
    sync::Arc,
};

use kube::{Resource, runtime::watcher::Event};

use super::terms::{Indexed, Term};
use crate::index::Index;

/// It has the form `<name> <namespace>`, so that ids sort by name.
type Id = Arc<str>;

pub struct Store<K> {
    objects: BTreeMap<Id, Arc<K>>,
    index: Index<Term, Id>,
    /// While the watch lists the objects, these are the ones that it has not listed yet.
    unlisted: HashSet<Id>,
    /// Whether the watch has listed all objects.
    pub is_synced: bool,
}

fn id(namespace: &str, name: &str) -> Id {
    format!("{name} {namespace}").into()
}

fn id_of(object: &impl Resource) -> Id {
    let metadata = object.meta();
    id(
        metadata.namespace.as_deref().unwrap_or_default(),
        metadata.name.as_deref().unwrap_or_default(),
    )
}

impl<K> Default for Store<K> {
    fn default() -> Self {
        Self {
            objects: BTreeMap::new(),
            index: Index::default(),
            unlisted: HashSet::new(),
            is_synced: false,
        }
    }
}

impl<K: Resource + Indexed> Store<K> {
    /// They are sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = &K> {
        self.objects.values().map(Arc::as_ref)
    }

    /// Like [`Self::iter`], for a caller that keeps the objects.
    pub fn shared(&self) -> impl Iterator<Item = &Arc<K>> {
        self.objects.values()
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&K> {
        Some(self.get_shared(namespace, name)?)
    }

    /// Like [`Self::get`], for a caller that keeps the object.
    pub fn get_shared(&self, namespace: &str, name: &str) -> Option<&Arc<K>> {
        self.objects.get(&id(namespace, name))
    }

    /// Finds an object in a store that cannot have two of one name.
    pub fn named(&self, name: &str) -> Option<&K> {
        self.all_named(name).next().map(Arc::as_ref)
    }

    /// The objects of this name, in every namespace.
    pub fn all_named<'a, 'b>(
        &'a self,
        name: &'b str,
    ) -> impl Iterator<Item = &'a Arc<K>> + use<'a, 'b, K> {
        let from_name = (Bound::Included(name), Bound::Unbounded);
        let objects = self
            .objects
            .range::<str, _>(from_name)
            .map(|(_, object)| object);
        objects.take_while(move |object| object.meta().name.as_deref() == Some(name))
    }

    /// The objects that have the term, sorted by name.
    pub fn with(&self, term: Term) -> impl Iterator<Item = &K> {
        self.shared_with(term).map(Arc::as_ref)
    }

    /// Like [`Self::with`], for a caller that keeps the objects.
    pub fn shared_with(&self, term: Term) -> impl Iterator<Item = &Arc<K>> {
        self.index.get(&term).map(|id| &self.objects[id])
    }

    /// The groups that any object belongs to.
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.index.terms().map_while(|term| match term {
            Term::Group(group) => Some(group.as_str()),
            _ => None,
        })
    }

    /// Applies an event of the watch. Returns the objects that it has changed, both as they were
    /// and as they are.
    pub fn apply(&mut self, event: Event<K>) -> Vec<Arc<K>> {
        match event {
            Event::Apply(object) => self.insert(object),
            Event::Delete(object) => Vec::from_iter(self.remove(&id_of(&object))),
            Event::Init => {
                self.unlisted = self.objects.keys().cloned().collect();
                Vec::new()
            }
            Event::InitApply(object) => {
                let id = id_of(&object);
                self.unlisted.remove(&id);
                let version = &object.meta().resource_version;
                let known = self.objects.get(&id);
                if known.is_some_and(|known| known.meta().resource_version == *version) {
                    return Vec::new();
                }
                self.insert(object)
            }
            Event::InitDone => {
                self.is_synced = true;
                let gone = std::mem::take(&mut self.unlisted);
                gone.iter().filter_map(|id| self.remove(id)).collect()
            }
        }
    }

    fn insert(&mut self, object: K) -> Vec<Arc<K>> {
        let id = id_of(&object);
        let previous = self.remove(&id);
        for term in object.terms() {
            self.index.insert(term, id.clone());
        }
        let object = Arc::new(object);
        self.objects.insert(id, object.clone());
        previous.into_iter().chain([object]).collect()
    }

    fn remove(&mut self, id: &Id) -> Option<Arc<K>> {
        let object = self.objects.remove(id)?;
        for term in object.terms() {
            self.index.remove(&term, id);
        }
        Some(object)
    }

    #[cfg(test)]
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use kube::ResourceExt;

    use super::*;
    use crate::kubernetes::testing::*;

    fn pod(name: &str, node: &str, version: &str) -> Pod {
        let pod = plain(&format!("own/{name}"))
            .on_node(node)
            .with(&["metadata", "resourceVersion"], version);
        serde_json::from_value(pod).unwrap()
    }

    fn names_on(store: &Store<Pod>, node: &str) -> Vec<String> {
        let pods = store.with(Term::Node(node.into()));
        pods.map(ResourceExt::name_any).collect()
    }

    #[test]
    fn the_index_follows_changes_and_a_name_is_not_taken_for_its_prefix() {
        let mut store = Store::default();
        store.apply(Event::Apply(pod("a-b", "n1", "1")));
        assert!(store.named("a").is_none());
        store.apply(Event::Apply(pod("a", "n1", "2")));
        assert_eq!(names_on(&store, "n1"), ["a", "a-b"]);

        let changed = store.apply(Event::Apply(pod("a", "n2", "3")));
        assert_eq!(changed.len(), 2);
        store.apply(Event::Delete(pod("a-b", "n1", "4")));
        assert_eq!(names_on(&store, "n1"), NOTHING);
        assert_eq!(names_on(&store, "n2"), ["a"]);
    }

    #[test]
    fn listing_again_reports_only_what_was_missed() {
        let mut store = Store::default();
        for name in ["same", "changed", "gone"] {
            store.apply(Event::Apply(pod(name, "n", "1")));
        }
        let listing = [
            Event::Init,
            Event::InitApply(pod("same", "n", "1")),
            Event::InitApply(pod("changed", "n", "2")),
            Event::InitDone,
        ];
        let reported = listing.into_iter().flat_map(|event| store.apply(event));
        let reported: Vec<_> = reported.map(|pod| pod.name_any()).collect();
        assert_eq!(reported, ["changed", "changed", "gone"]);
        assert_eq!(names_on(&store, "n"), ["changed", "same"]);
    }
}
