//! A secondary index: for each term, the sorted keys of the things that have it.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
};

pub struct Index<Term, Key>(BTreeMap<Term, BTreeSet<Key>>);

impl<Term, Key> Default for Index<Term, Key> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Term: Ord, Key: Ord> Index<Term, Key> {
    pub fn insert(&mut self, term: Term, key: Key) {
        self.0.entry(term).or_default().insert(key);
    }

    /// A term goes with its last key, so the index never grows with what has been.
    pub fn remove(&mut self, term: &Term, key: &Key) {
        if let Some(keys) = self.0.get_mut(term) {
            keys.remove(key);
            if keys.is_empty() {
                self.0.remove(term);
            }
        }
    }

    pub fn get<'a, Query>(
        &'a self,
        term: &Query,
    ) -> impl Iterator<Item = &'a Key> + use<'a, Query, Term, Key>
    where
        Term: Borrow<Query>,
        Query: Ord + ?Sized,
    {
        self.0.get(term).into_iter().flatten()
    }

    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.0.keys()
    }
}
