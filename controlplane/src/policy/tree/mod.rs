//! Plans the tree along which one share of a revision travels. Nodes are identified by their index.
//!
//! One node reads the origin, unless some node has the complete revision. The other nodes form
//! chains, so that each sends what it receives only once. The chains branch only as much as is
//! needed to keep them short.

use std::{cmp::Reverse, collections::HashMap};

pub const MAX_CHILDREN: usize = 2;
const MAX_PARENTS: usize = 8;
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
    /// Whether the node should leave the origin to another. If it has the complete revision, it is
    /// too slow to be the only source.
    pub is_poor_reader: bool,
    pub is_poor_parent: bool,
    /// Whether the node receives so fast that its child would gain nothing from sharing its parent.
    pub keeps_pace: bool,
    /// A higher rank makes a better next reader of the origin.
    pub reader_rank: i64,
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

/// How a share's size shapes its tree.
#[derive(Clone, Copy)]
pub struct Shape {
    /// A node that trails another by more than this many bytes is far behind it.
    pub max_lag: u64,
    /// Giving a parent a second child costs as much as this many additional hops.
    pub hops_per_branch: usize,
}

impl Shape {
    /// A hop delays a share by about two pieces, while a branch halves its rate on a full link. So
    /// a larger share gets longer chains.
    pub fn for_share(bytes: u64) -> Self {
        Self {
            max_lag: (bytes / 4).max(32 << 20),
            hops_per_branch: (bytes / (8 << 20)).clamp(8, 64) as usize,
        }
    }
}

/// Returns the edge of each node.
///
/// A node keeps its previous edge unless its parent has gone, has failed the node or has fallen
/// behind, or the origin is no longer needed. The result has no cycle, since a node is only ever
/// attached to one that is attached already.
pub fn plan(nodes: &[Vertex], shape: Shape) -> Vec<Edge> {
    let mut planner = Planner::new(nodes, shape);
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

/// Returns each node's parents beyond the first.
///
/// A complete node with no children has bandwidth to spare. It also serves one node of its zone
/// that reads from a complete node. Nodes further down a chain could not use it as well, since
/// they would all ask it for the same pieces.
pub fn extra_parents(nodes: &[Vertex], edges: &[Edge]) -> Vec<Vec<usize>> {
    let mut is_idle: Vec<_> = nodes
        .iter()
        .map(|node| node.is_complete && !node.is_poor_parent)
        .collect();
    let mut heads_by_zone = HashMap::<_, Vec<_>>::new();
    for (index, edge) in edges.iter().enumerate() {
        if let Some(parent) = edge.parent().filter(|parent| nodes[*parent].is_complete) {
            is_idle[parent] = false;
            heads_by_zone
                .entry(nodes[index].zone)
                .or_default()
                .push(index);
        }
    }

    let mut extra = vec![Vec::new(); nodes.len()];
    for idle in (0..nodes.len()).filter(|index| is_idle[*index]) {
        let heads = heads_by_zone.get(nodes[idle].zone).into_iter().flatten();
        let neediest = heads
            .filter(|head| !nodes[**head].unusable.contains(&idle))
            .min_by_key(|head| extra[**head].len());
        if let Some(&head) = neediest.filter(|head| extra[**head].len() + 1 < MAX_PARENTS) {
            extra[head].push(idle);
        }
    }
    extra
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
    // A node that is known to be fast is worth its lag only in the place of a slow one.
    let is_replacing = nodes
        .iter()
        .any(|node| node.previous == Some(Edge::Origin) && node.is_poor_reader);
    let highest_rank = i64::from(is_replacing);
    let fetching = (0..nodes.len()).filter(|index| !nodes[*index].is_complete);
    fetching.max_by_key(|index| {
        let node = &nodes[*index];
        let reads_origin_already = node.previous == Some(Edge::Origin);
        // Among nodes that report equal progress, the one whose parent has gone is in fact ahead,
        // since the others read through it.
        let has_no_parent = node.previous_parent().is_none();
        (
            !node.is_poor_reader,
            reads_origin_already,
            node.reader_rank.min(highest_rank),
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
    shape: Shape,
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
    fn new(nodes: &'a [Vertex<'a>], shape: Shape) -> Self {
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
            shape,
            most_bytes_done,
            edges: vec![None; count],
            depths: vec![0; count],
            child_counts: vec![0; count],
            previous_children,
        }
    }

    /// Attaches the nodes that have the complete revision. If none of those is fit to be the only
    /// source, it also attaches one node that reads the origin.
    fn attach_roots(&mut self) {
        let nodes = self.nodes;
        if !nodes
            .iter()
            .any(|node| node.is_complete && !node.is_poor_reader)
            && let Some(reader) = choose_origin_reader(nodes)
        {
            self.attach(reader, Edge::Origin);
        }
        for (index, node) in nodes.iter().enumerate() {
            if node.is_complete {
                self.attach(index, Edge::Complete);
            }
        }
    }

    fn is_slow_for(&self, index: usize, parent: usize) -> bool {
        self.nodes[parent].is_poor_parent || self.nodes[index].slow.contains(&parent)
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
        node.bytes_done.saturating_add(self.shape.max_lag) < other_bytes_done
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
            is_slow: self.is_slow_for(index, parent),
            is_full: self.child_counts[parent] >= MAX_CHILDREN,
            is_far_behind: self.is_far_behind(parent, index),
            is_in_other_zone: node.zone != parent_node.zone,
            hops: self.depths[parent] + self.shape.hops_per_branch * self.child_counts[parent],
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
        let sends_slowly = self.is_slow_for(index, parent);
        let receives_slowly = !self.nodes[parent].keeps_pace
            && self
                .parent_of(parent)
                .is_some_and(|grandparent| self.is_far_behind(parent, grandparent));
        if !sends_slowly && !receives_slowly {
            return;
        }

        let is_in_zone = |other: usize| self.nodes[other].zone == node.zone;
        let is_better = |other: usize| {
            let leaves_zone = is_in_zone(parent) && !is_in_zone(other);
            (self.child_counts[other] < MAX_CHILDREN || self.nodes[parent].is_poor_parent)
                && !self.is_slow_for(index, other)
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
            self.depths[index] = self.depths[new_parent] + 1;
        }
    }
}

#[cfg(test)]
mod tests;
