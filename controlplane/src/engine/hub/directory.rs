//! Which nodes' endpoints have a file, or are downloading it. It is bounded, and may be out of
//! date.

use lru::LruCache;
use modelcache_manifest::{FetchKey, Name, NodeName};

use crate::engine::nodes::Node;

/// Over all files. Beyond that, the files that were asked for least recently are forgotten.
const MAX_HOLDERS: usize = 200_000;
/// Of a group's nodes that have one file, the latest are remembered.
const MAX_STORED_IN_A_GROUP: usize = 16;

pub struct Holder {
    pub node: NodeName,
    /// The run of the daemon that said so. A later one reports its files again.
    pub instance: String,
    pub is_stored: bool,
    group: Name,
}

pub struct Directory {
    /// Each file's holders are in the order in which they came.
    files: LruCache<FetchKey, Vec<Holder>>,
    holders: usize,
}

impl Holder {
    pub fn new(name: &NodeName, node: &Node, is_stored: bool) -> Self {
        Self {
            node: name.clone(),
            instance: node.greeting.instance.clone(),
            group: node.membership.group.clone(),
            is_stored,
        }
    }
}

impl Default for Directory {
    fn default() -> Self {
        Self {
            files: LruCache::unbounded(),
            holders: 0,
        }
    }
}

impl Directory {
    pub fn holders(&mut self, key: FetchKey) -> &[Holder] {
        self.files.get(&key).map_or(&[], Vec::as_slice)
    }

    /// A node that is still downloading keeps its place.
    pub fn put(&mut self, key: FetchKey, holder: Holder) {
        self.change(key, |holders| {
            let known = holders.iter().position(|other| other.node == holder.node);
            match known {
                Some(index) if !holders[index].is_stored && !holder.is_stored => {
                    holders[index] = holder;
                    return;
                }
                Some(index) => drop(holders.remove(index)),
                None => {}
            }

            let is_alike = |other: &Holder| other.is_stored && other.group == holder.group;
            if holders.iter().filter(|other| is_alike(other)).count() >= MAX_STORED_IN_A_GROUP
                && let Some(oldest) = holders.iter().position(is_alike)
            {
                holders.remove(oldest);
            }
            holders.push(holder);
        });
    }

    pub fn remove(&mut self, key: FetchKey, node: &NodeName) {
        self.change(key, |holders| holders.retain(|holder| holder.node != *node));
    }

    fn change(&mut self, key: FetchKey, change: impl FnOnce(&mut Vec<Holder>)) {
        let mut holders = self.files.pop(&key).unwrap_or_default();
        self.holders -= holders.len();
        change(&mut holders);
        self.holders += holders.len();
        if !holders.is_empty() {
            self.files.put(key, holders);
        }
        while self.holders > MAX_HOLDERS
            && let Some((_, forgotten)) = self.files.pop_lru()
        {
            self.holders -= forgotten.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::Digest;

    use super::*;

    #[test]
    fn a_downloader_keeps_its_place_and_each_group_keeps_its_latest_copies() {
        let key = FetchKey(Digest::of("file"));
        let mut directory = Directory::default();
        let mut put = |node: &str, group: &str, is_stored| {
            let holder = Holder {
                node: node.parse().unwrap(),
                instance: String::new(),
                group: group.parse().unwrap(),
                is_stored,
            };
            directory.put(key, holder);
        };
        put("first", "g", false);
        put("second", "g", false);
        put("first", "g", false);
        put("alone", "other", true);
        (0..20).for_each(|number| put(&format!("n{number}"), "g", true));

        let nodes: Vec<_> = directory
            .holders(key)
            .iter()
            .map(|it| it.node.to_string())
            .collect();
        assert_eq!(nodes[..4], ["first", "second", "alone", "n4"]);
        assert_eq!((nodes.len(), directory.holders), (19, 19));
    }
}
