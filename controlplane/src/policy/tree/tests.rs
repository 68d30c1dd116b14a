//! Trees for generated fleets, and for the cases that each rule is about.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;

const LAG: u64 = 100;
const SHAPE: Shape = Shape {
    max_lag: LAG,
    hops_per_branch: 8,
};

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
        let edges = plan(&nodes, SHAPE);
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
        let edges = plan(&nodes, SHAPE);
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
        let before = plan(&nodes, SHAPE);
        set_previous_plan(&mut nodes, &before);
        nodes.push(Vertex { tie_breaker, ..Vertex::default() });
        prop_assert_eq!(&plan(&nodes, SHAPE)[..before.len()], &before[..]);
    }

    #[test]
    fn removing_a_node_moves_only_its_children_and_a_new_reader(mut nodes in healthy_nodes()) {
        let before = plan(&nodes, SHAPE);
        let gone = nodes.len() - 1;
        set_previous_plan(&mut nodes, &before);
        nodes.pop();
        for node in &mut nodes {
            if node.previous == Some(Edge::Parent(gone)) {
                node.previous = None;
            }
        }
        for (old, new) in before.iter().zip(plan(&nodes, SHAPE)) {
            prop_assert!(*old == new || *old == Edge::Parent(gone) || new == Edge::Origin);
        }
    }
}

#[test]
fn a_few_nodes_form_one_chain_and_a_thousand_a_shallow_tree() {
    assert_eq!(
        depths(&plan(&cold_nodes(8), SHAPE)).into_iter().max(),
        Some(7)
    );
    assert!(depths(&plan(&cold_nodes(1000), SHAPE)).into_iter().max() < Some(50));
}

#[test]
fn the_most_advanced_node_replaces_a_lost_origin_reader() {
    let mut nodes = cold_nodes(3);
    nodes[0].bytes_done = 5;
    nodes[1].bytes_done = 9;
    nodes[2].bytes_done = 7;
    assert_eq!(plan(&nodes, SHAPE)[1], Edge::Origin);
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
        plan(&nodes, SHAPE),
        [Edge::Origin, Edge::Parent(0), Edge::Parent(0)]
    );

    nodes[2].slow.clear();
    nodes[1].slow.clear();
    assert_eq!(plan(&nodes, SHAPE)[2], Edge::Parent(1));
    nodes[0].bytes_done = 2 * LAG;
    assert_eq!(plan(&nodes, SHAPE)[2], Edge::Parent(0));
    nodes[1].keeps_pace = true;
    assert_eq!(plan(&nodes, SHAPE)[2], Edge::Parent(1));
}

#[test]
fn idle_complete_nodes_of_a_zone_share_the_sending_to_the_heads_of_its_chains() {
    let mut nodes = cold_nodes(7);
    for node in &mut nodes[..5] {
        node.is_complete = true;
    }
    nodes[3].zone = "far";
    nodes[4].is_poor_parent = true;
    let mut edges = vec![Edge::Complete; 5];
    edges.extend([Edge::Parent(0), Edge::Parent(5)]);
    assert_eq!(extra_parents(&nodes, &edges)[5..], [vec![1, 2], vec![]]);

    nodes[5].unusable = vec![2];
    assert_eq!(extra_parents(&nodes, &edges)[5], [1]);
}
