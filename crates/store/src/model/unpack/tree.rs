//! Models in memory the filesystem that a stack of archives would unpack to. This module does no
//! I/O.
//!
//! No entry of an archive is ever created on disk under its own name, and links are followed only
//! within the [`Tree`]. So no path or link in an archive can reach anything on the node.
//!
//! tests/fuzz/parsers.rs includes this file by its path, so it cannot use the rest of the crate.

use std::collections::{BTreeMap, HashSet};

use modelcache_manifest::{Error, Reason, Result};

const MAX_ENTRIES: usize = 1_000_000;
/// The limit on the length of all paths and link targets together.
const MAX_NAME_BYTES: usize = 64 << 20;
/// The most links that one path may lead through. Linux has the same limit.
const MAX_LINK_HOPS: usize = 40;
/// The most components of a path that are examined. It is twice what a model's path may have.
const MAX_DEPTH: usize = 64;
/// The limit on the path components that are looked up for all links together. It is needed because
/// links to folders multiply the number of paths.
const MAX_LOOKUPS: usize = 10 * MAX_ENTRIES;

pub const DANGLING_LINK: &str = "a link to no file of the archive";
/// Such a link is refused because container runtimes disagree about it. Some write the entries
/// through the link, and others replace the link.
pub const LINK_WITH_ENTRIES_BELOW: &str = "a link that other entries lie below";

/// Identifies one entry of one archive.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId {
    /// The archive's position in the stack. The lowest layer is 0.
    pub layer: usize,
    /// The entry's position in the archive.
    pub number: usize,
}

/// The entry that holds a file's bytes, or a description of what is there instead of a file.
pub type Content = std::result::Result<EntryId, &'static str>;

/// A name in the model, and what it leads to once links are followed.
pub struct ModelFile {
    /// The path relative to the model's root.
    pub name: String,
    pub content: Content,
}

/// What is at a path. Folders have no nodes: a folder exists if some path lies below it.
#[derive(Clone, PartialEq)]
pub enum Node {
    File(EntryId),
    /// A symlink, with its target as the archive gives it.
    Link(String),
    /// Any other entry, with a description for messages.
    Unsupported(&'static str),
}

impl Node {
    pub fn is_link(&self) -> bool {
        matches!(self, Self::Link(_))
    }
}

/// A node, and the layer that added it.
struct LayerNode {
    layer: usize,
    node: Node,
}

/// A node that a higher layer has replaced.
pub struct Replaced {
    pub path: String,
    /// The layer that had added the node.
    pub layer: usize,
    pub node: Node,
}

/// Counts entries and the bytes of their names against the limits.
#[derive(Default)]
struct SizeCounter {
    entries: usize,
    name_bytes: usize,
}

impl SizeCounter {
    fn add_entry(&mut self, name_bytes: usize) -> Result<()> {
        self.entries += 1;
        self.name_bytes += name_bytes;
        if self.entries > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            return Err(too_large());
        }
        Ok(())
    }
}

fn too_large() -> Error {
    let message = "the archives have more than 1,000,000 entries or 64 MiB of names, \
                   with what their links lead to, which is the limit; pack fewer";
    Error::new(Reason::TooManyFiles, message)
}

/// Returns the components of a path, without empty ones and `.`.
fn components(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|part| !["", "."].contains(part))
}

/// Joins two paths, and drops empty components and `.`. Returns `None` if either contains `..`.
pub fn join(folder: &str, name: &str) -> Option<String> {
    let parts: Vec<_> = components(folder).chain(components(name)).collect();
    if parts.contains(&"..") {
        return None;
    }
    Some(parts.join("/"))
}

/// Splits a path into its folder and its base name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// Returns `path` relative to `folder`, if it is that folder or lies below it. An empty `folder` is
/// the root.
pub fn relative_to<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder)?;
    if folder.is_empty() || rest.is_empty() {
        return Some(rest);
    }
    rest.strip_prefix('/')
}

/// The merged content of the layers. Add the layers in order, starting with the lowest.
#[derive(Default)]
pub struct Tree {
    nodes: BTreeMap<String, LayerNode>,
    size: SizeCounter,
    /// Each folder from which a layer has removed the nodes of lower layers, with that layer. This
    /// keeps a layer from searching the same folder twice.
    emptied: HashSet<(usize, String)>,
}

impl Tree {
    pub fn get(&self, path: &str) -> Option<&Node> {
        self.nodes.get(path).map(|found| &found.node)
    }

    pub fn has_entries_below(&self, path: &str) -> bool {
        self.nodes_below(path).next().is_some()
    }

    /// Adds a node, and returns the nodes of lower layers that it replaces. Those are the nodes at
    /// its path, below its path, and at each of its parent folders.
    pub fn insert(&mut self, layer: usize, path: String, node: Node) -> Result<Vec<Replaced>> {
        let target_bytes = match &node {
            Node::Link(target) => target.len(),
            _ => 0,
        };
        self.size.add_entry(path.len() + target_bytes)?;

        let mut replaced = self.remove_lower(layer, &path);
        for (slash, _) in path.match_indices('/').take(MAX_DEPTH) {
            let parent = &path[..slash];
            replaced.extend(self.remove_one_if_lower(layer, parent));
        }
        self.nodes.insert(path, LayerNode { layer, node });
        Ok(replaced)
    }

    /// Counts an entry that adds no node, such as a folder or a whiteout.
    pub fn count_entry(&mut self, path: &str) -> Result<()> {
        self.size.add_entry(path.len())
    }

    /// Applies a folder's own entry, which replaces a lower layer's link at the same path.
    pub fn insert_folder(&mut self, layer: usize, path: &str) -> Option<Replaced> {
        if !self.get(path)?.is_link() {
            return None;
        }
        self.remove_one_if_lower(layer, path)
    }

    /// Removes and returns the nodes that lower layers have at `path` and below it.
    pub fn remove_lower(&mut self, layer: usize, path: &str) -> Vec<Replaced> {
        let mut paths = vec![path.to_owned()];
        if self.has_entries_below(path) {
            let is_first_search = self.emptied.insert((layer, path.into()));
            if is_first_search {
                let lower_paths = self
                    .nodes_below(path)
                    .filter(|(_, found)| found.layer < layer)
                    .map(|(path, _)| path.clone());
                paths.extend(lower_paths);
            }
        }

        let mut removed = Vec::new();
        for path in &paths {
            removed.extend(self.remove_one_if_lower(layer, path));
        }
        removed
    }

    fn remove_one_if_lower(&mut self, layer: usize, path: &str) -> Option<Replaced> {
        if self.nodes.get(path)?.layer >= layer {
            return None;
        }
        let (path, removed) = self.nodes.remove_entry(path)?;
        Some(Replaced {
            path,
            layer: removed.layer,
            node: removed.node,
        })
    }

    fn nodes_below(&self, folder: &str) -> impl Iterator<Item = (&String, &LayerNode)> + use<'_> {
        let prefix = if folder.is_empty() {
            String::new()
        } else {
            format!("{folder}/")
        };
        self.nodes
            .range(prefix.clone()..)
            .take_while(move |(path, _)| path.starts_with(&prefix))
    }

    /// Lists every file of the model. A link counts as the file or the folder that it leads to.
    ///
    /// `root_of` returns the folder of a layer that holds the model. `follows_folder_link` is given
    /// the name of a link to a folder, and returns whether to list that folder's files.
    pub fn files<'a>(
        &self,
        root_of: impl Fn(usize) -> &'a str,
        follows_folder_link: &dyn Fn(&str) -> Result<bool>,
    ) -> Result<Vec<ModelFile>> {
        let mut walk = Walk {
            tree: self,
            follows_folder_link,
            files: Vec::new(),
            link_stack: Vec::new(),
            size: SizeCounter::default(),
            lookups: 0,
        };
        for (path, LayerNode { layer, node }) in &self.nodes {
            if let Some(name) = relative_to(root_of(*layer), path) {
                walk.visit(name.into(), path, node)?;
            }
        }

        // The root itself may be a link to a folder, but it is never a file of the model.
        walk.files.retain(|file| !file.name.is_empty());
        Ok(walk.files)
    }
}

/// The state of one call of [`Tree::files`].
struct Walk<'a> {
    tree: &'a Tree,
    follows_folder_link: &'a dyn Fn(&str) -> Result<bool>,
    files: Vec<ModelFile>,
    /// The paths of the links that have led to the folder that is being visited.
    link_stack: Vec<&'a str>,
    size: SizeCounter,
    lookups: usize,
}

/// What a link leads to.
enum Destination {
    File(EntryId),
    /// A folder, with its path in the tree.
    Folder(String),
    /// Nothing that can be used, with a description for messages.
    Unsupported(&'static str),
}

impl<'a> Walk<'a> {
    /// Lists the node at `path` in the tree under `name`, which is its name in the model.
    fn visit(&mut self, name: String, path: &'a str, node: &Node) -> Result<()> {
        self.size.add_entry(name.len())?;

        let content = match node {
            Node::File(entry) => Ok(*entry),
            Node::Unsupported(what) => Err(*what),
            Node::Link(target) => match self.follow_link(path, target)? {
                Destination::File(entry) => Ok(entry),
                Destination::Unsupported(what) => Err(what),
                Destination::Folder(folder) => return self.visit_folder(name, path, &folder),
            },
        };
        self.files.push(ModelFile { name, content });
        Ok(())
    }

    fn follow_link(&mut self, path: &'a str, target: &str) -> Result<Destination> {
        if self.tree.has_entries_below(path) {
            return Ok(Destination::Unsupported(LINK_WITH_ENTRIES_BELOW));
        }
        if self.has_dot_dot_after_link(path, target) {
            return Ok(Destination::Unsupported(
                "a link with .. after another link",
            ));
        }
        let Some(real_path) = self.resolve(path)? else {
            return Ok(Destination::Unsupported(DANGLING_LINK));
        };

        Ok(match self.tree.get(&real_path) {
            Some(Node::File(entry)) => Destination::File(*entry),
            Some(Node::Unsupported(what)) => Destination::Unsupported(what),
            None if self.tree.has_entries_below(&real_path) => Destination::Folder(real_path),
            _ => Destination::Unsupported(DANGLING_LINK),
        })
    }

    /// Lists the files of `folder` below `name`, which is the name in the model of a link to it.
    fn visit_folder(&mut self, name: String, link: &'a str, folder: &str) -> Result<()> {
        self.link_stack.push(link);
        let is_cycle = self.link_stack.len() > MAX_LINK_HOPS
            || self
                .link_stack
                .iter()
                .any(|link| relative_to(folder, link).is_some());

        if is_cycle {
            let content = Err("a link to a folder that it is in");
            self.files.push(ModelFile { name, content });
        } else if name.is_empty() || (self.follows_folder_link)(&name)? {
            let tree = self.tree;
            for (path, found) in tree.nodes_below(folder) {
                let relative_path = relative_to(folder, path).unwrap_or_default();
                let inner_name = join(&name, relative_path).unwrap_or_default();
                self.visit(inner_name, path, &found.node)?;
            }
        } else {
            let content = Err("a link to a folder");
            self.files.push(ModelFile { name, content });
        }

        self.link_stack.pop();
        Ok(())
    }

    /// Whether the target of the link at `path` has `..` directly after another link. That is
    /// ambiguous: release 0.1.0 took `link/..` to be the folder that holds the link, but the kernel
    /// takes it to be the parent of the link's target.
    fn has_dot_dot_after_link(&mut self, path: &str, target: &str) -> bool {
        let (link_folder, _) = split(path);
        let start = if target.starts_with('/') {
            ""
        } else {
            link_folder
        };
        let mut parts: Vec<_> = start.split_terminator('/').collect();

        let up_to_last_dot_dot = target.rfind("..").map_or("", |last| &target[..last + 2]);
        for part in components(up_to_last_dot_dot) {
            self.lookups += 1;
            if part != ".." {
                parts.push(part);
                continue;
            }
            if parts.len() <= MAX_DEPTH
                && self.tree.get(&parts.join("/")).is_some_and(Node::is_link)
            {
                return true;
            }
            parts.pop();
        }
        false
    }

    /// Resolves every link in `path`, as the kernel would. Returns `None` if the path leaves the
    /// root, or if it exceeds the limit on links or on depth.
    fn resolve(&mut self, path: &'a str) -> Result<Option<String>> {
        let mut resolved: Vec<&str> = Vec::new();
        // This is a stack, so the next component is the last element.
        let mut pending: Vec<_> = path.split('/').rev().collect();
        let mut hops = 0;

        while let Some(part) = pending.pop() {
            self.lookups += 1;
            if self.lookups > MAX_LOOKUPS {
                return Err(too_large());
            }
            if hops > MAX_LINK_HOPS || resolved.len() > MAX_DEPTH {
                return Ok(None);
            }

            match part {
                "" | "." => continue,
                ".." if resolved.is_empty() => return Ok(None),
                ".." => {
                    resolved.pop();
                    continue;
                }
                _ => resolved.push(part),
            }

            if let Some(Node::Link(target)) = self.tree.get(&resolved.join("/")) {
                hops += 1;
                if target.starts_with('/') {
                    resolved.clear();
                } else {
                    resolved.pop();
                }
                pending.extend(target.split('/').rev());
            }
        }
        Ok(Some(resolved.join("/")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lists the model in the folder `m`. In `layers`, `|` separates the layers and `name>target`
    /// is a link. Each result is a name, with its entry's number or the reason why it is no file.
    fn files(layers: &str) -> Result<Vec<String>> {
        let mut tree = Tree::default();
        for (layer, entries) in layers.split('|').enumerate() {
            for (number, entry) in entries.split_whitespace().enumerate() {
                let (path, node) = match entry.split_once('>') {
                    Some((path, target)) => (path, Node::Link(target.into())),
                    None => (entry, Node::File(EntryId { layer, number })),
                };
                tree.insert(layer, path.into(), node)?;
            }
        }

        let describe = |file: ModelFile| match file.content {
            Ok(entry) => format!("{}={}", file.name, entry.number),
            Err(what) => format!("{}={what}", file.name),
        };
        let files = tree.files(|_| "m", &|_| Ok(true))?;
        Ok(files.into_iter().map(describe).collect())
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
    fn links_that_form_a_cycle_or_leave_the_root_are_reported() {
        assert_eq!(
            files("m/w m/all>.").unwrap(),
            ["all=a link to a folder that it is in", "w=0"]
        );
        assert_eq!(
            files("a/l>../b b/l>../a m/s>/a").unwrap(),
            ["s/l/l=a link to a folder that it is in"]
        );
        assert_eq!(
            files("w m/w>../../w").unwrap(),
            [format!("w={DANGLING_LINK}")]
        );
    }

    #[test]
    fn links_that_multiply_meet_the_limit() {
        // Each folder has two links to the next one, so every level doubles the number of paths.
        let long_name = "x".repeat(200);
        let doubling: String = (0..30)
            .map(|level| {
                let next = level + 1;
                format!("{level}/{long_name}a>/{next} {level}/{long_name}b>/{next} ")
            })
            .collect();

        let error = files(&format!("{doubling} 30/w m>0")).unwrap_err();
        assert_eq!(error.reason, Reason::TooManyFiles);
    }
}
