//! Who reads one share of a revision from whom. Nodes are named by their index.
//!
//! One node reads the origin, unless some node has the revision whole. The others form chains, so that each sends what
//! it receives once, and the chains branch only as far as it takes to keep them short.

use std::cmp::Reverse;

pub const MAX_CHILDREN: usize = 2;
/// A second child costs as much as this many more hops.
const HOPS_PER_BRANCH: usize = 8;
/// A node that this many peers have failed is itself cut off, and trying the rest would only take time.
const MAX_UNUSABLE: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Vertex<'a> {
    pub zone: &'a str,
    pub is_whole: bool,
    pub bytes_done: u64,
    /// Peers that it cannot reach, or that gave it wrong bytes.
    pub unusable: Vec<usize>,
    /// Peers that it takes only if there is no other.
    pub slow: Vec<usize>,
    /// Breaks ties, differently for each share.
    pub luck: u64,
    /// How many other shares it reads from the origin.
    pub origin_load: usize,
    /// Its edge in the last plan, if that still leads somewhere.
    pub previous: Option<Edge>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// It has the share.
    None,
    Origin,
    Fallback,
    Parent(usize),
}

struct Planner<'a> {
    nodes: &'a [Vertex<'a>],
    /// A parent this far behind another holds its children up.
    lag: u64,
    foremost: u64,
    edges: Vec<Option<Edge>>,
    depths: Vec<usize>,
    children: Vec<usize>,
    /// Who would like to stay with each node.
    followers: Vec<Vec<usize>>,
}

/// An edge changes only for a reason: its parent has gone, failed the node or fallen behind, or the origin is no longer
/// needed. A node is only ever attached to one that is attached already, so there is no cycle.
pub fn plan(nodes: &[Vertex], lag: u64) -> Vec<Edge> {
    let count = nodes.len();
    let mut followers = vec![Vec::new(); count];
    for (index, node) in nodes.iter().enumerate().filter(|(_, node)| !node.is_whole) {
        if let Some(Edge::Parent(parent)) = node.previous
            && !node.unusable.contains(&parent)
        {
            followers[parent].push(index);
        }
    }
    let foremost = nodes
        .iter()
        .filter(|node| !node.is_whole)
        .map(|node| node.bytes_done)
        .max()
        .unwrap_or(0);
    let mut it = Planner {
        nodes,
        lag,
        foremost,
        edges: vec![None; count],
        depths: vec![0; count],
        children: vec![0; count],
        followers,
    };

    (0..count)
        .filter(|index| nodes[*index].is_whole)
        .for_each(|index| it.attach(index, Edge::None));
    if it.edges.iter().all(Option::is_none) {
        let merit = |index: &usize| {
            let Vertex {
                previous,
                bytes_done,
                origin_load,
                luck,
                ..
            } = nodes[*index];
            // Of equals, the one whose parent has gone is really ahead, since the others read through it.
            (
                previous == Some(Edge::Origin),
                bytes_done,
                !matches!(previous, Some(Edge::Parent(_))),
                Reverse(origin_load),
                luck,
            )
        };
        (0..count)
            .max_by_key(merit)
            .into_iter()
            .for_each(|reader| it.attach(reader, Edge::Origin));
    }

    // The heads of what is left come first, and bring their followers along.
    let mut waiting: Vec<_> = (0..count).collect();
    let is_follower = |index: usize| matches!(nodes[index].previous, Some(Edge::Parent(p)) if !nodes[index].unusable.contains(&p));
    waiting.sort_by_key(|index| {
        (
            is_follower(*index),
            Reverse(nodes[*index].bytes_done),
            nodes[*index].luck,
        )
    });
    for &index in &waiting {
        if it.edges[index].is_none() {
            let edge = it.best_parent(index).map_or(Edge::Fallback, Edge::Parent);
            it.attach(index, edge);
        }
    }
    waiting.into_iter().for_each(|index| it.improve(index));
    it.edges.into_iter().flatten().collect()
}

impl Planner<'_> {
    /// Attaches a node, and with it all that followed it.
    fn attach(&mut self, index: usize, edge: Edge) {
        let mut pending = vec![(index, edge)];
        while let Some((index, edge)) = pending.pop() {
            if self.edges[index].is_some() {
                continue;
            }
            self.edges[index] = Some(edge);
            if let Edge::Parent(parent) = edge {
                self.depths[index] = self.depths[parent] + 1;
                self.children[parent] += 1;
            }
            pending.extend(
                self.followers[index]
                    .iter()
                    .map(|follower| (*follower, Edge::Parent(index))),
            );
        }
    }

    /// A whole node is no measure of speed, so the foremost of those that still fetch stands in for it.
    fn is_far_behind(&self, index: usize, other: usize) -> bool {
        let pace = if self.nodes[other].is_whole {
            self.foremost
        } else {
            self.nodes[other].bytes_done
        };
        !self.nodes[index].is_whole && self.nodes[index].bytes_done.saturating_add(self.lag) < pace
    }

    fn candidates(&self, index: usize) -> impl Iterator<Item = usize> {
        let unusable = &self.nodes[index].unusable;
        (0..self.nodes.len()).filter(move |other| {
            *other != index && self.edges[*other].is_some() && !unusable.contains(other)
        })
    }

    fn cost(&self, index: usize, parent: usize) -> impl Ord + use<> {
        let node = &self.nodes[index];
        let other = &self.nodes[parent];
        (
            node.slow.contains(&parent),
            self.children[parent] >= MAX_CHILDREN,
            self.is_far_behind(parent, index),
            node.zone != other.zone,
            self.depths[parent] + HOPS_PER_BRANCH * self.children[parent],
            other.luck,
        )
    }

    fn best_parent(&self, index: usize) -> Option<usize> {
        let is_cut_off = self.nodes[index].unusable.len() >= MAX_UNUSABLE;
        self.candidates(index)
            .filter(|_| !is_cut_off)
            .min_by_key(|parent| self.cost(index, *parent))
    }

    fn reads_through(&self, mut index: usize, ancestor: usize) -> bool {
        while let (Some(Edge::Parent(parent)), true) = (self.edges[index], index != ancestor) {
            index = parent;
        }
        index == ancestor
    }

    /// Moves a node off a parent that sends slowly, or that gets its own bytes slowly.
    fn improve(&mut self, index: usize) {
        let Some(Edge::Parent(parent)) = self.edges[index] else {
            return;
        };
        let sends_slowly = self.nodes[index].slow.contains(&parent);
        let lags = matches!(self.edges[parent], Some(Edge::Parent(above)) if self.is_far_behind(parent, above));
        if !sends_slowly && !lags {
            return;
        }
        let is_near = |other: usize| self.nodes[other].zone == self.nodes[index].zone;
        let leaves_zone = |other| is_near(parent) && !is_near(other);
        let is_better = |other: &usize| {
            self.children[*other] < MAX_CHILDREN
                && !self.nodes[index].slow.contains(other)
                && (sends_slowly || (self.is_far_behind(parent, *other) && !leaves_zone(*other)))
                && !self.reads_through(*other, index)
        };
        if let Some(better) = self
            .candidates(index)
            .filter(is_better)
            .min_by_key(|other| self.cost(index, *other))
        {
            self.children[parent] -= 1;
            self.children[better] += 1;
            self.edges[index] = Some(Edge::Parent(better));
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

    fn cold(count: usize) -> Vec<Vertex<'static>> {
        (0..count as u64)
            .map(|luck| Vertex {
                luck,
                ..Vertex::default()
            })
            .collect()
    }

    /// The hops from each node to its source. It panics on a cycle.
    fn depths(edges: &[Edge]) -> Vec<usize> {
        let up = |index: &usize| {
            if let Edge::Parent(parent) = edges[*index] {
                Some(parent)
            } else {
                None
            }
        };
        let depth = |index| {
            std::iter::successors(up(&index), up)
                .take(edges.len() + 1)
                .count()
        };
        (0..edges.len())
            .map(depth)
            .inspect(|depth| assert!(*depth < edges.len(), "a cycle in {edges:?}"))
            .collect()
    }

    fn remember(nodes: &mut [Vertex], edges: &[Edge]) {
        nodes
            .iter_mut()
            .zip(edges)
            .for_each(|(node, edge)| node.previous = Some(*edge));
    }

    fn healthy() -> impl Strategy<Value = Vec<Vertex<'static>>> {
        let node = (
            prop::sample::select(vec!["a", "b", "c"]),
            prop::bool::weighted(0.05),
            0..LAG,
            any::<u64>(),
        );
        let vertex = |(zone, is_whole, bytes_done, luck)| Vertex {
            zone,
            is_whole,
            bytes_done: if is_whole { u64::MAX } else { bytes_done },
            luck,
            ..Vertex::default()
        };
        prop::collection::vec(node.prop_map(vertex), 2..40)
    }

    /// With any complaints, and any earlier plan, cycles included.
    fn troubled() -> impl Strategy<Value = Vec<Vertex<'static>>> {
        let peers = || prop::collection::vec(0..12usize, 0..3);
        let edge = prop_oneof![1 => Just(Edge::Origin), 1 => Just(Edge::Fallback), 6 => (0..12usize).prop_map(Edge::Parent)];
        let node = (
            prop::bool::weighted(0.05),
            0..5 * LAG,
            peers(),
            peers(),
            any::<u64>(),
            prop::option::of(edge),
        );
        let vertex = |(is_whole, bytes_done, unusable, slow, luck, previous)| Vertex {
            is_whole,
            bytes_done,
            unusable,
            slow,
            luck,
            previous,
            ..Vertex::default()
        };
        prop::collection::vec(node.prop_map(vertex), 12)
    }

    proptest! {
        #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(7070), failure_persistence: None, ..Config::default() })]

        #[test]
        fn whatever_came_before_every_node_is_reached_with_no_cycle(nodes in troubled()) {
            let edges = plan(&nodes, LAG);
            prop_assert_eq!(depths(&edges).len(), nodes.len());
            let readers = edges.iter().filter(|edge| **edge == Edge::Origin).count();
            prop_assert_eq!(readers, usize::from(!nodes.iter().any(|node| node.is_whole)));
            for (node, edge) in nodes.iter().zip(edges) {
                prop_assert_eq!(edge == Edge::None, node.is_whole);
                prop_assert!(!matches!(edge, Edge::Parent(parent) if node.unusable.contains(&parent)));
                prop_assert!(edge != Edge::Fallback || !node.unusable.is_empty());
            }
        }

        #[test]
        fn a_fresh_plan_is_narrow_and_enters_each_zone_once(nodes in healthy()) {
            let edges = plan(&nodes, LAG);
            for index in 0..nodes.len() {
                prop_assert!(edges.iter().filter(|edge| **edge == Edge::Parent(index)).count() <= MAX_CHILDREN);
            }
            for zone in ["a", "b", "c"] {
                let enters = |(node, edge): &(&Vertex, &Edge)| node.zone == zone && matches!(edge, Edge::Parent(it) if nodes[*it].zone != zone);
                // Twice only where both other zones have taken the slots of this one's last node.
                prop_assert!(nodes.iter().zip(&edges).filter(enters).count() <= 2);
            }
        }

        #[test]
        fn a_node_that_comes_changes_no_edge(mut nodes in healthy(), luck: u64) {
            let before = plan(&nodes, LAG);
            remember(&mut nodes, &before);
            nodes.push(Vertex { luck, ..Vertex::default() });
            prop_assert_eq!(&plan(&nodes, LAG)[..before.len()], &before[..]);
        }

        #[test]
        fn a_node_that_goes_moves_only_its_children_and_a_new_reader(mut nodes in healthy()) {
            let before = plan(&nodes, LAG); let gone = nodes.len() - 1;
            remember(&mut nodes, &before);
            nodes.pop();
            nodes.iter_mut().for_each(|node| node.previous = node.previous.filter(|edge| *edge != Edge::Parent(gone)));
            for (old, new) in before.iter().zip(plan(&nodes, LAG)) {
                prop_assert!(*old == new || *old == Edge::Parent(gone) || new == Edge::Origin);
            }
        }
    }

    #[test]
    fn a_few_nodes_form_one_chain_and_a_thousand_a_shallow_tree() {
        assert_eq!(depths(&plan(&cold(8), LAG)).into_iter().max(), Some(7));
        assert!(depths(&plan(&cold(1000), LAG)).into_iter().max() < Some(50));
    }

    #[test]
    fn when_the_reader_dies_the_most_advanced_goes_on() {
        let mut nodes = cold(3);
        nodes[0].bytes_done = 5;
        nodes[1].bytes_done = 9;
        nodes[2].bytes_done = 7;
        assert_eq!(plan(&nodes, LAG)[1], Edge::Origin);
    }

    #[test]
    fn a_slow_parent_is_left_for_another_but_never_for_the_origin() {
        let mut nodes = cold(3);
        remember(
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
