//! Decides from which peers a node reads a file for its Hub endpoint.
//!
//! The nodes that download a file form a binary tree, in the order in which they began. A node
//! reads only from earlier ones, so no two wait for each other.

use modelcache_manifest::{Peer, PeerSet, Supply};

const MAX_PARENTS: usize = 4;
const MAX_SPARES: usize = 2;

/// `stored` are the peers that have the file, the best first. `earlier` are those that began to
/// download it before this node, and `position` is this node's number in that order.
pub fn supply(stored: &[Peer], earlier: &[Peer], position: usize) -> Supply {
    let roots = (2 * stored.len()).max(1);
    let parent = position
        .checked_sub(roots)
        .and_then(|index| earlier.get(index / 2));
    let parents = match parent {
        Some(parent) => vec![parent.clone()],
        None if stored.is_empty() => return Supply::Origin,
        None => stored.iter().take(MAX_PARENTS).cloned().collect(),
    };
    let others = stored.iter().chain(earlier);
    let spares = others.filter(|peer| !parents.contains(peer));
    Supply::Peers(PeerSet {
        spares: spares.take(MAX_SPARES).cloned().collect(),
        parents,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The parents of each of `count` nodes that begin one after another, named by their numbers.
    fn parents(stored: &[&str], count: usize) -> Vec<String> {
        let peer = |name: &str| Peer {
            node: name.parse().unwrap(),
            address: String::new(),
        };
        let stored: Vec<_> = stored.iter().map(|name| peer(name)).collect();
        let nodes: Vec<_> = (0..count).map(|index| peer(&index.to_string())).collect();
        let of = |position| match supply(&stored, &nodes[..position], position) {
            Supply::Peers(set) => set.parents.iter().map(|peer| peer.node.as_str()).collect(),
            _ => "origin".to_owned(),
        };
        (0..count).map(of).collect()
    }

    #[test]
    fn only_the_first_node_reads_the_origin_and_only_if_no_peer_has_the_file() {
        assert_eq!(parents(&[], 6), ["origin", "0", "0", "1", "1", "2"]);
        assert_eq!(parents(&["a"], 5), ["a", "a", "0", "0", "1"]);
        assert_eq!(parents(&["a", "b"], 5), ["ab", "ab", "ab", "ab", "0"]);
    }
}
