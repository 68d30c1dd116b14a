//! What a stack of archives holds. Nothing in an archive is ever created under its own name, so no path or link can
//! lead anywhere on the node. No I/O.

use std::collections::{BTreeMap, HashSet};

use modelcache_manifest::{Error, Reason, Result};

const MAX_ENTRIES: usize = 1_000_000;
const MAX_NAME_BYTES: usize = 64 << 20;
/// As on Linux.
const MAX_LINK_HOPS: usize = 40;
/// Twice what a model's path may have.
const MAX_DEPTH: usize = 64;
/// Links to folders multiply, so the lookups for all of them together have a limit.
const MAX_LOOKUPS: usize = 10 * MAX_ENTRIES;

pub const DANGLING: &str = "a link to no file of the archive";
/// Runtimes differ in whether such entries go through the link, or replace it.
pub const WRITTEN_THROUGH: &str = "a link that other entries lie below";

/// A layer's index, and an entry's within it.
pub type Place = (usize, usize);
/// Where a file's bytes are, or what the entry is instead of a file.
pub type Content = std::result::Result<Place, &'static str>;

#[derive(Clone, PartialEq)]
pub enum Node {
    File(Place),
    /// With its target as it is written.
    Link(String),
    /// With what it is.
    Other(&'static str),
}

#[derive(Default)]
pub struct Tree {
    /// Each with its layer.
    nodes: BTreeMap<String, (usize, Node)>,
    size: Size,
    /// The folders that a layer has emptied of lower entries, so that none is searched twice.
    emptied: HashSet<(usize, String)>,
}

/// What a later layer has taken the place of.
pub struct Replaced {
    pub path: String,
    pub layer: usize,
    pub node: Node,
}

#[derive(Default)]
struct Size {
    entries: usize,
    name_bytes: usize,
}

fn too_large() -> Error {
    let message = "the archives have more than 1,000,000 entries or 64 MiB of names, with what their links lead to, \
        which is the limit; pack fewer";
    Error::new(Reason::TooManyFiles, message)
}

impl Size {
    fn add(&mut self, name_bytes: usize) -> Result<()> {
        self.entries += 1;
        self.name_bytes += name_bytes;
        if self.entries > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            Err(too_large())
        } else {
            Ok(())
        }
    }
}

/// `name` below `folder`, without empty and `.` parts. `None` if it has `..`.
pub fn join(folder: &str, name: &str) -> Option<String> {
    let parts: Vec<_> = folder
        .split('/')
        .chain(name.split('/'))
        .filter(|part| !["", "."].contains(part))
        .collect();
    (!parts.contains(&"..")).then(|| parts.join("/"))
}

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The rest of `path`, if it is `folder` or lies below it. The empty folder is the root.
pub fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    match path.strip_prefix(folder)? {
        rest if folder.is_empty() || rest.is_empty() => Some(rest),
        rest => rest.strip_prefix('/'),
    }
}

impl Tree {
    /// It takes the place of what lower layers have at its path, below it, and where it needs a folder.
    pub fn put(&mut self, layer: usize, path: String, node: Node) -> Result<Vec<Replaced>> {
        self.size.add(
            path.len()
                + if let Node::Link(target) = &node {
                    target.len()
                } else {
                    0
                },
        )?;
        let mut replaced = self.hide(layer, &path);
        for (end, _) in path.match_indices('/').take(MAX_DEPTH) {
            replaced.extend(self.remove_if_lower(layer, &path[..end]));
        }
        self.nodes.insert(path, (layer, node));
        Ok(replaced)
    }

    /// Takes away what lower layers have at and below `path`.
    pub fn hide(&mut self, layer: usize, path: &str) -> Vec<Replaced> {
        let mut paths = vec![path.to_owned()];
        if self.has_entries_below(path) && self.emptied.insert((layer, path.into())) {
            paths.extend(
                self.inside(path)
                    .filter(|(_, (from, _))| *from < layer)
                    .map(|(path, _)| path.clone()),
            );
        }
        paths
            .iter()
            .filter_map(|path| self.remove_if_lower(layer, path))
            .collect()
    }

    /// A folder's own entry takes the place of a lower layer's link.
    pub fn put_folder(&mut self, layer: usize, path: &str) -> Option<Replaced> {
        self.get(path)
            .filter(|node| matches!(node, Node::Link(_)))?;
        self.remove_if_lower(layer, path)
    }

    pub fn has_entries_below(&self, path: &str) -> bool {
        self.inside(path).next().is_some()
    }

    fn remove_if_lower(&mut self, layer: usize, path: &str) -> Option<Replaced> {
        self.nodes.get(path).filter(|(from, _)| *from < layer)?;
        self.nodes
            .remove_entry(path)
            .map(|(path, (layer, node))| Replaced { path, layer, node })
    }

    fn inside(&self, folder: &str) -> impl Iterator<Item = (&String, &(usize, Node))> + use<'_> {
        let start = if folder.is_empty() {
            String::new()
        } else {
            format!("{folder}/")
        };
        self.nodes
            .range(start.clone()..)
            .take_while(move |(path, _)| path.starts_with(&start))
    }

    pub fn get(&self, path: &str) -> Option<&Node> {
        self.nodes.get(path).map(|(_, node)| node)
    }

    /// Every file of the model, by its name there. A link counts as the file or the folder that it leads to.
    ///
    /// `root_of` gives the folder of a layer that is the model. `follows` says whether a link of this name may bring a
    /// folder.
    pub fn files<'a>(
        &self,
        root_of: impl Fn(usize) -> &'a str,
        follows: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<(String, Content)>> {
        let mut walk = Walk {
            tree: self,
            follows,
            files: Vec::new(),
            links: Vec::new(),
            size: Size::default(),
            lookups: 0,
        };
        for (path, (layer, node)) in &self.nodes {
            if let Some(name) = below(root_of(*layer), path) {
                walk.visit(name.into(), path, node)?;
            }
        }
        // The root itself may be a link to a folder, but is never a file of the model.
        walk.files.retain(|(name, _)| !name.is_empty());
        Ok(walk.files)
    }
}

struct Walk<'a> {
    tree: &'a Tree,
    follows: &'a dyn Fn(&str) -> bool,
    files: Vec<(String, Content)>,
    /// The paths of the links that have led here.
    links: Vec<&'a str>,
    size: Size,
    lookups: usize,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, name: String, path: &'a str, node: &Node) -> Result<()> {
        self.size.add(name.len())?;
        let content = match node {
            Node::File(place) => Ok(*place),
            Node::Other(what) => Err(*what),
            Node::Link(_) if self.tree.has_entries_below(path) => Err(WRITTEN_THROUGH),
            Node::Link(target) if self.climbs_out_of_link(path, target) => {
                Err("a link with .. after another link")
            }
            Node::Link(_) => match self
                .resolve(path)?
                .map(|target| (self.tree.get(&target), target))
            {
                Some((Some(Node::File(place)), _)) => Ok(*place),
                Some((Some(Node::Other(what)), _)) => Err(*what),
                Some((None, folder)) if self.tree.has_entries_below(&folder) => {
                    return self.visit_folder(name, path, &folder);
                }
                _ => Err(DANGLING),
            },
        };
        self.files.push((name, content));
        Ok(())
    }

    fn visit_folder(&mut self, name: String, link: &'a str, folder: &str) -> Result<()> {
        self.links.push(link);
        let is_endless = self.links.len() > MAX_LINK_HOPS
            || self.links.iter().any(|link| below(folder, link).is_some());
        if is_endless {
            self.files
                .push((name, Err("a link to a folder that it is in")));
        } else if name.is_empty() || (self.follows)(&name) {
            let tree = self.tree;
            for (path, (_, node)) in tree.inside(folder) {
                let inner =
                    join(&name, below(folder, path).unwrap_or_default()).unwrap_or_default();
                self.visit(inner, path, node)?;
            }
        } else {
            self.files.push((name, Err("a link to a folder")));
        }
        self.links.pop();
        Ok(())
    }

    /// Release 0.1.0 took `link/..` for the folder that holds the link, and the kernel does not.
    fn climbs_out_of_link(&mut self, path: &str, target: &str) -> bool {
        let mut parts: Vec<_> = if target.starts_with('/') {
            ""
        } else {
            split(path).0
        }
        .split_terminator('/')
        .collect();
        let climbs = target.rfind("..").map_or("", |last| &target[..last + 2]);
        for part in climbs.split('/').filter(|part| !["", "."].contains(part)) {
            self.lookups += 1;
            match part {
                ".." if parts.len() <= MAX_DEPTH
                    && matches!(self.tree.get(&parts.join("/")), Some(Node::Link(_))) =>
                {
                    return true;
                }
                ".." => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        false
    }

    /// The path without links, as the kernel would find it. `None` if it leaves the root or never ends.
    fn resolve(&mut self, path: &'a str) -> Result<Option<String>> {
        let mut real = Vec::new();
        let mut ahead: Vec<_> = path.split('/').rev().collect();
        let mut hops = 0;
        while let Some(part) = ahead.pop() {
            self.lookups += 1;
            if self.lookups > MAX_LOOKUPS {
                return Err(too_large());
            }
            if hops > MAX_LINK_HOPS
                || real.len() > MAX_DEPTH
                || (part == ".." && real.pop().is_none())
            {
                return Ok(None);
            }
            if ["", ".", ".."].contains(&part) {
                continue;
            }
            real.push(part);
            if let Some(Node::Link(target)) = self.tree.get(&real.join("/")) {
                hops += 1;
                real.truncate(if target.starts_with('/') {
                    0
                } else {
                    real.len() - 1
                });
                ahead.extend(target.split('/').rev());
            }
        }
        Ok(Some(real.join("/")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Layers are apart by `|`, and a link is `name>target`. Gives each name with its entry's number, or its flaw.
    fn files(layers: &str) -> Result<Vec<String>> {
        let mut tree = Tree::default();
        for (layer, entries) in layers.split('|').enumerate() {
            for (number, entry) in entries.split_whitespace().enumerate() {
                let (path, node) = match entry.split_once('>') {
                    Some((path, target)) => (path, Node::Link(target.into())),
                    None => (entry, Node::File((layer, number))),
                };
                tree.put(layer, path.into(), node)?;
            }
        }
        let show = |(name, content): (String, Content)| {
            format!(
                "{name}={}",
                content.map_or_else(String::from, |it| it.1.to_string())
            )
        };
        Ok(tree
            .files(|_| "m", &|_| true)?
            .into_iter()
            .map(show)
            .collect())
    }

    #[test]
    fn links_are_followed_as_the_kernel_follows_them() {
        for (layers, expected) in [
            ("m/v1/w m/latest>v1", &["latest/w=0", "v1/w=0"][..]),
            ("data/x/w m>/data/x", &["w=0"]),
            ("usr/lib/w lib>usr/lib m/w>/lib/w", &["w=0"]),
            (
                "a/w w a/b/c l>a/b m/w>../l/../w",
                &["w=a link with .. after another link"],
            ),
            ("blobs/1 snap/w>../blobs/1 m/s>../snap", &["s/w=0"]),
            ("data/old m>data | m/new", &["new=0"]),
            ("mm/w m", &[]),
        ] {
            assert_eq!(files(layers).unwrap(), expected, "{layers}");
        }
    }

    #[test]
    fn links_that_never_end_are_named() {
        assert_eq!(
            files("m/w m/all>.").unwrap(),
            ["all=a link to a folder that it is in", "w=0"]
        );
        assert_eq!(
            files("a/l>../b b/l>../a m/s>/a").unwrap(),
            ["s/l/l=a link to a folder that it is in"]
        );
        assert_eq!(files("w m/w>../../w").unwrap(), [format!("w={DANGLING}")]);
    }

    #[test]
    fn links_that_multiply_meet_the_limit() {
        let doubling: String = (0..30)
            .map(|level| {
                format!(
                    "{level}/{0}a>/{1} {level}/{0}b>/{1} ",
                    "x".repeat(200),
                    level + 1
                )
            })
            .collect();
        assert_eq!(
            files(&format!("{doubling} 30/w m>0")).unwrap_err().reason,
            Reason::TooManyFiles
        );
    }
}
