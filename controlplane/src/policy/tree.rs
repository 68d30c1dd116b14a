//! Plans the tree along which one share of a revision travels. Nodes are identified by their index.
//!
//! One node reads the origin, unless some node has the complete revision. The other nodes form
//! chains, so that each sends what it receives only once. The chains branch only as much as is
//! needed to keep them short.

use std::cmp::Reverse;

pub const MAX_CHILDREN: usize = 2;
/// Giving a parent a second child costs as much as this many additional hops.
const HOPS_PER_BRANCH: usize = 8;
/// A node that cannot use this many peers counts as cut off, since trying the remaining peers would
/// only waste time.
const MAX_UNUSABLE: usize = 3;

/// A node, as the planner of one share sees it.
#[derive(Clone, Debug, Default)]
pub struct Vertex<'a> {
    pub zone: &'a str,
    /// Whether the node has the complete revision.
    pub is_complete: bool,
    pub bytes_done: u64,
    /// The peers that the node cannot reach, or that sent it wrong bytes.
    pub unusable: Vec<usize>,
    /// The peers that the node uses only if there is no other.
    pub slow: Vec<usize>,
    /// A number that decides between equal nodes. It is different for each share.
    pub tie_breaker: u64,
    /// How many other shares the node reads from the origin.
    pub origin_load: usize,
    /// The node's edge in the previous plan, unless that edge led to a node that has gone.
    pub previous: Option<Edge>,
}

impl Vertex<'_> {
    fn previous_parent(&self) -> Option<usize> {
        self.previous?.parent()
    }

    fn usable_previous_parent(&self) -> Option<usize> {
        self.previous_parent()
            .filter(|parent| !self.unusable.contains(parent))
    }
}

/// Where a node reads the share from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// The node has the share already.
    Complete,
    /// The node is the one that is chosen to read the origin.
    Origin,
    /// The node reads the origin because it can use no peer.
    Fallback,
    Parent(usize),
}

impl Edge {
    pub fn parent(self) -> Option<usize> {
        match self {
            Self::Parent(parent) => Some(parent),
            Self::Complete | Self::Origin | Self::Fallback => None,
        }
    }
}

/// Returns the edge of each node. A node counts as far behind another if it trails by more than
/// `max_lag` bytes.
///
/// A node keeps its previous edge unless its parent has gone, has failed the node or has fallen
/// behind, or the origin is no longer needed. The result has no cycle, since a node is only ever
/// attached to one that is attached already.
pub fn plan(nodes: &[Vertex], max_lag: u64) -> Vec<Edge> {
    let mut planner = Planner::new(nodes, max_lag);
    planner.attach_roots();

    let order = attachment_order(nodes);
    for &index in &order {
        if planner.edges[index].is_none() {
            let edge = match planner.best_parent(index) {
                Some(parent) => Edge::Parent(parent),
                None => Edge::Fallback,
            };
            planner.attach(index, edge);
        }
    }
    for &index in &order {
        planner.replace_slow_parent(index);
    }
    planner.edges.into_iter().flatten().collect()
}

/// Puts the nodes without a usable previous parent first. Each of those heads a subtree of the
/// previous plan, and attaching it attaches that whole subtree.
fn attachment_order(nodes: &[Vertex]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|index| {
        let node = &nodes[*index];
        let has_parent = node.usable_previous_parent().is_some();
        (has_parent, Reverse(node.bytes_done), node.tie_breaker)
    });
    order
}

fn choose_origin_reader(nodes: &[Vertex]) -> Option<usize> {
    (0..nodes.len()).max_by_key(|index| {
        let node = &nodes[*index];
        let reads_origin_already = node.previous == Some(Edge::Origin);
        // Among nodes that report equal progress, the one whose parent has gone is in fact ahead,
        // since the others read through it.
        let has_no_parent = node.previous_parent().is_none();
        (
            reads_origin_already,
            node.bytes_done,
            has_no_parent,
            Reverse(node.origin_load),
            node.tie_breaker,
        )
    })
}

/// The cost of reading from a parent. The fields are compared in order, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ParentCost {
    is_slow: bool,
    is_full: bool,
    is_far_behind: bool,
    is_in_other_zone: bool,
    /// The parent's depth, plus a penalty for each child that it has.
    hops: usize,
    tie_breaker: u64,
}

/// A plan in the making. Each vector has one item for each node.
struct Planner<'a> {
    nodes: &'a [Vertex<'a>],
    /// A parent that trails another node by more than this many bytes delays its children.
    max_lag: u64,
    /// The progress of the most advanced node that is still fetching.
    most_bytes_done: u64,
    /// An item is `None` until its node is attached.
    edges: Vec<Option<Edge>>,
    depths: Vec<usize>,
    child_counts: Vec<usize>,
    /// The node's children in the previous plan that can go on reading from it.
    previous_children: Vec<Vec<usize>>,
}

impl<'a> Planner<'a> {
    fn new(nodes: &'a [Vertex<'a>], max_lag: u64) -> Self {
        let count = nodes.len();
        let mut previous_children = vec![Vec::new(); count];
        let mut most_bytes_done: u64 = 0;
        for (index, node) in nodes.iter().enumerate() {
            if node.is_complete {
                continue;
            }
            most_bytes_done = most_bytes_done.max(node.bytes_done);
            if let Some(parent) = node.usable_previous_parent() {
                previous_children[parent].push(index);
            }
        }
        Self {
            nodes,
            max_lag,
            most_bytes_done,
            edges: vec![None; count],
            depths: vec![0; count],
            child_counts: vec![0; count],
            previous_children,
        }
    }

    /// Attaches the nodes that have the complete revision or, if there are none, one node that
    /// reads the origin.
    fn attach_roots(&mut self) {
        let nodes = self.nodes;
        for (index, node) in nodes.iter().enumerate() {
            if node.is_complete {
                self.attach(index, Edge::Complete);
            }
        }
        if !nodes.iter().any(|node| node.is_complete)
            && let Some(reader) = choose_origin_reader(nodes)
        {
            self.attach(reader, Edge::Origin);
        }
    }

    /// Attaches a node, together with its subtree from the previous plan.
    fn attach(&mut self, index: usize, edge: Edge) {
        let mut pending = vec![(index, edge)];
        while let Some((index, edge)) = pending.pop() {
            if self.edges[index].is_some() {
                continue;
            }
            self.edges[index] = Some(edge);
            if let Edge::Parent(parent) = edge {
                self.depths[index] = self.depths[parent] + 1;
                self.child_counts[parent] += 1;
            }
            for &child in &self.previous_children[index] {
                pending.push((child, Edge::Parent(index)));
            }
        }
    }

    fn parent_of(&self, index: usize) -> Option<usize> {
        self.edges[index]?.parent()
    }

    /// Whether the node at `index` trails `other` by more than the allowed lag.
    fn is_far_behind(&self, index: usize, other: usize) -> bool {
        let node = &self.nodes[index];
        if node.is_complete {
            return false;
        }
        // A complete node says nothing about speed, so the most advanced node that is still
        // fetching is used in its place.
        let other_bytes_done = if self.nodes[other].is_complete {
            self.most_bytes_done
        } else {
            self.nodes[other].bytes_done
        };
        node.bytes_done.saturating_add(self.max_lag) < other_bytes_done
    }

    /// The attached nodes that the node at `index` can use as its parent.
    fn candidates(&self, index: usize) -> impl Iterator<Item = usize> {
        let unusable = &self.nodes[index].unusable;
        (0..self.nodes.len()).filter(move |other| {
            *other != index && self.edges[*other].is_some() && !unusable.contains(other)
        })
    }

    fn cost(&self, index: usize, parent: usize) -> ParentCost {
        let node = &self.nodes[index];
        let parent_node = &self.nodes[parent];
        ParentCost {
            is_slow: node.slow.contains(&parent),
            is_full: self.child_counts[parent] >= MAX_CHILDREN,
            is_far_behind: self.is_far_behind(parent, index),
            is_in_other_zone: node.zone != parent_node.zone,
            hops: self.depths[parent] + HOPS_PER_BRANCH * self.child_counts[parent],
            tie_breaker: parent_node.tie_breaker,
        }
    }

    fn best_parent(&self, index: usize) -> Option<usize> {
        let is_cut_off = self.nodes[index].unusable.len() >= MAX_UNUSABLE;
        if is_cut_off {
            return None;
        }
        self.candidates(index)
            .min_by_key(|parent| self.cost(index, *parent))
    }

    /// Whether the node at `index` is `ancestor`, or is below it in the tree.
    fn reads_through(&self, index: usize, ancestor: usize) -> bool {
        std::iter::successors(Some(index), |node| self.parent_of(*node))
            .any(|node| node == ancestor)
    }

    /// Moves a node to a better parent, if its parent sends slowly or receives its own bytes
    /// slowly.
    fn replace_slow_parent(&mut self, index: usize) {
        let Some(parent) = self.parent_of(index) else {
            return;
        };
        let node = &self.nodes[index];
        let sends_slowly = node.slow.contains(&parent);
        let receives_slowly = self
            .parent_of(parent)
            .is_some_and(|grandparent| self.is_far_behind(parent, grandparent));
        if !sends_slowly && !receives_slowly {
            return;
        }

        let is_in_zone = |other: usize| self.nodes[other].zone == node.zone;
        let is_better = |other: usize| {
            let leaves_zone = is_in_zone(parent) && !is_in_zone(other);
            self.child_counts[other] < MAX_CHILDREN
                && !node.slow.contains(&other)
                && (sends_slowly || (self.is_far_behind(parent, other) && !leaves_zone))
                && !self.reads_through(other, index)
        };
        let new_parent = self
            .candidates(index)
            .filter(|other| is_better(*other))
            .min_by_key(|other| self.cost(index, *other));
        if let Some(new_parent) = new_parent {
            self.child_counts[parent] -= 1;
            self.child_counts[new_parent] += 1;
            self.edges[index] = Some(Edge::Parent(new_parent));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    const LAG: u64 = 100;

    fn cold_nodes(count: usize) -> Vec<Vertex<'static>> {
        (0..count as u64)
            .map(|tie_breaker| Vertex {
                tie_breaker,
                ..Vertex::default()
            })
            .collect()
    }

    /// Counts the hops from each node to its root. Panics if there is a cycle.
    fn depths(edges: &[Edge]) -> Vec<usize> {
        let mut depths = Vec::new();
        for edge in edges {
            let ancestors = std::iter::successors(edge.parent(), |index| edges[*index].parent());
            let depth = ancestors.take(edges.len() + 1).count();
            assert!(depth < edges.len(), "a cycle in {edges:?}");
            depths.push(depth);
        }
        depths
    }

    fn set_previous_plan(nodes: &mut [Vertex], edges: &[Edge]) {
        for (node, edge) in nodes.iter_mut().zip(edges) {
            node.previous = Some(*edge);
        }
    }

    /// Generates nodes in three zones, with no lag, no slow or unusable peers and no previous plan.
    fn healthy_nodes() -> impl Strategy<Value = Vec<Vertex<'static>>> {
        let node = (
            prop::sample::select(vec!["a", "b", "c"]),
            prop::bool::weighted(0.05),
            0..LAG,
            any::<u64>(),
        );
        let vertex = |(zone, is_complete, bytes_done, tie_breaker)| Vertex {
            zone,
            is_complete,
            bytes_done: if is_complete { u64::MAX } else { bytes_done },
            tie_breaker,
            ..Vertex::default()
        };
        prop::collection::vec(node.prop_map(vertex), 2..40)
    }

    /// Generates nodes with any slow and unusable peers, and any previous plan, even a cyclic one.
    fn arbitrary_nodes() -> impl Strategy<Value = Vec<Vertex<'static>>> {
        let peers = || prop::collection::vec(0..12usize, 0..3);
        let edge = prop_oneof![
            1 => Just(Edge::Origin),
            1 => Just(Edge::Fallback),
            6 => (0..12usize).prop_map(Edge::Parent),
        ];
        let node = (
            prop::bool::weighted(0.05),
            0..5 * LAG,
            peers(),
            peers(),
            any::<u64>(),
            prop::option::of(edge),
        );
        let vertex = |(is_complete, bytes_done, unusable, slow, tie_breaker, previous)| Vertex {
            is_complete,
            bytes_done,
            unusable,
            slow,
            tie_breaker,
            previous,
            ..Vertex::default()
        };
        prop::collection::vec(node.prop_map(vertex), 12)
    }

    proptest! {
        #![proptest_config(Config {
            cases: 1000,
            rng_seed: RngSeed::Fixed(7070),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn every_node_is_attached_without_a_cycle(nodes in arbitrary_nodes()) {
            let edges = plan(&nodes, LAG);
            prop_assert_eq!(depths(&edges).len(), nodes.len());
            let readers = edges.iter().filter(|edge| **edge == Edge::Origin).count();
            prop_assert_eq!(readers, usize::from(!nodes.iter().any(|node| node.is_complete)));
            for (node, edge) in nodes.iter().zip(edges) {
                prop_assert_eq!(edge == Edge::Complete, node.is_complete);
                let has_unusable_parent =
                    matches!(edge, Edge::Parent(parent) if node.unusable.contains(&parent));
                prop_assert!(!has_unusable_parent);
                prop_assert!(edge != Edge::Fallback || !node.unusable.is_empty());
            }
        }

        #[test]
        fn a_fresh_plan_is_narrow_and_enters_each_zone_once(nodes in healthy_nodes()) {
            let edges = plan(&nodes, LAG);
            for index in 0..nodes.len() {
                let children = edges.iter().filter(|edge| **edge == Edge::Parent(index)).count();
                prop_assert!(children <= MAX_CHILDREN);
            }
            for zone in ["a", "b", "c"] {
                let edges_into_zone = nodes
                    .iter()
                    .zip(&edges)
                    .filter(|(node, _)| node.zone == zone)
                    .filter_map(|(_, edge)| edge.parent())
                    .filter(|parent| nodes[*parent].zone != zone)
                    .count();
                // A second edge is needed only if both other zones have taken the places for
                // children at this zone's last node.
                prop_assert!(edges_into_zone <= 2);
            }
        }

        #[test]
        fn a_new_node_changes_no_edge(mut nodes in healthy_nodes(), tie_breaker: u64) {
            let before = plan(&nodes, LAG);
            set_previous_plan(&mut nodes, &before);
            nodes.push(Vertex { tie_breaker, ..Vertex::default() });
            prop_assert_eq!(&plan(&nodes, LAG)[..before.len()], &before[..]);
        }

        #[test]
        fn removing_a_node_moves_only_its_children_and_a_new_reader(mut nodes in healthy_nodes()) {
            let before = plan(&nodes, LAG);
            let gone = nodes.len() - 1;
            set_previous_plan(&mut nodes, &before);
            nodes.pop();
            for node in &mut nodes {
                if node.previous == Some(Edge::Parent(gone)) {
                    node.previous = None;
                }
            }
            for (old, new) in before.iter().zip(plan(&nodes, LAG)) {
                prop_assert!(*old == new || *old == Edge::Parent(gone) || new == Edge::Origin);
            }
        }
    }

    #[test]
    fn a_few_nodes_form_one_chain_and_a_thousand_a_shallow_tree() {
        assert_eq!(
            depths(&plan(&cold_nodes(8), LAG)).into_iter().max(),
            Some(7)
        );
        assert!(depths(&plan(&cold_nodes(1000), LAG)).into_iter().max() < Some(50));
    }

    #[test]
    fn the_most_advanced_node_replaces_a_lost_origin_reader() {
        let mut nodes = cold_nodes(3);
        nodes[0].bytes_done = 5;
        nodes[1].bytes_done = 9;
        nodes[2].bytes_done = 7;
        assert_eq!(plan(&nodes, LAG)[1], Edge::Origin);
    }

    #[test]
    fn a_slow_parent_is_left_for_another_but_never_for_the_origin() {
        let mut nodes = cold_nodes(3);
        set_previous_plan(
            &mut nodes,
            &[Edge::Origin, Edge::Parent(0), Edge::Parent(1)],
        );
        nodes[1].slow = vec![0];
        nodes[2].slow = vec![1];
        assert_eq!(
            plan(&nodes, LAG),
            [Edge::Origin, Edge::Parent(0), Edge::Parent(0)]
        );

        nodes[2].slow.clear();
        nodes[1].slow.clear();
        assert_eq!(plan(&nodes, LAG)[2], Edge::Parent(1));
        nodes[0].bytes_done = 2 * LAG;
        assert_eq!(plan(&nodes, LAG)[2], Edge::Parent(0));
    }
}
