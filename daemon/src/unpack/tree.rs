//! What a stack of tar layers holds. Nothing in an archive is ever created under its own name, so no path or link can
//! lead anywhere on the node. No I/O.

use std::collections::BTreeMap;

use modelcache_manifest::{Problem, Reason, Result, quoted};

const MAX_ENTRIES: usize = 1_000_000;
const MAX_NAME_BYTES: usize = 64 << 20;
const MAX_LINK_HOPS: usize = 16;

/// A layer's index, and an entry's within it.
pub type Place = (usize, usize);

#[derive(Clone)]
pub enum Node {
    File(Place),
    /// `None` if it points above the archive's root.
    Link(Option<String>),
    Special,
}

#[derive(Default)]
pub struct Tree {
    /// Each with its layer.
    nodes: BTreeMap<String, (usize, Node)>,
    name_bytes: usize,
}

pub fn refused(what: String) -> Problem {
    Problem::new(
        Reason::UnsafeArchive,
        format!("{what}; nothing was published; exclude it, or build the artifact anew"),
    )
}

/// `name` as seen from `folder`. `None` if that is above the root.
pub fn join(folder: &str, name: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in (if name.starts_with('/') { "" } else { folder }).split('/').chain(name.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()?),
            part => parts.push(part),
        }
    }
    Some(parts.join("/"))
}

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

impl Tree {
    pub fn put(&mut self, layer: usize, path: String, node: Node) -> Result<()> {
        self.hide(layer, &path);
        self.name_bytes += path.len() + if let Node::Link(Some(target)) = &node { target.len() } else { 0 };
        self.nodes.insert(path, (layer, node));
        if self.nodes.len() > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            return Err(Problem::new(
                Reason::TooManyFiles,
                "the layers have more than 1,000,000 entries or 64 MiB of names, which is the limit; pack fewer",
            ));
        }
        Ok(())
    }

    /// Takes away what lower layers have at and below `path`.
    pub fn hide(&mut self, layer: usize, path: &str) {
        let folder = if path.is_empty() { String::new() } else { format!("{path}/") };
        let below = self.nodes.range(folder.clone()..).take_while(|(other, _)| other.starts_with(&folder));
        let lower = below.chain(self.nodes.get_key_value(path)).filter(|(_, (from, _))| *from < layer);
        for path in lower.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            self.nodes.remove(&path);
        }
    }

    /// Each path, with its layer.
    pub fn paths(&self) -> impl Iterator<Item = (&str, usize)> {
        self.nodes.iter().map(|(path, (layer, _))| (path.as_str(), *layer))
    }

    pub fn get(&self, path: &str) -> Option<&Node> {
        self.nodes.get(path).map(|(_, node)| node)
    }

    /// Where the content of `path` is. A link counts as the file that it names.
    pub fn content(&self, path: &str) -> Result<Place> {
        let mut node = self.get(path);
        for _ in 0..MAX_LINK_HOPS {
            match node {
                Some(Node::File(place)) => return Ok(*place),
                Some(Node::Link(Some(target))) => node = self.get(target),
                Some(Node::Special) => return Err(refused(format!("{} is a device or a pipe", quoted(path)))),
                Some(Node::Link(None)) | None => break,
            }
        }
        Err(refused(format!("{} is a link to no file of the archive", quoted(path))))
    }
}
