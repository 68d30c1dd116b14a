//! The calls that each daemon answers for its own node.

use futures::{StreamExt, stream::BoxStream};
use modelcache_manifest::{Error, NodeName, quoted};
use modelcache_proto::{
    fleet::{self, errand::Task, finish_errand_request::Outcome},
    status::from_error,
    v1,
};
use tonic::{Response, Status};

use super::Service;
use crate::engine::nodes::Node;

const NODES_AT_ONCE: usize = 256;
const PEERS_CHECKED: usize = 3;

pub type Answers<T> = BoxStream<'static, Result<T, Status>>;
type Nodes = [(NodeName, Node)];

pub trait OfNode: Send + 'static {
    fn new(node: NodeName, outcome: Result<Outcome, Error>) -> Self;
}

macro_rules! of_node {
    ($($variant:ident: $response:ident),*) => {$(
        impl OfNode for v1::$response {
            fn new(node: NodeName, outcome: Result<Outcome, Error>) -> Self {
                let node = node.into();
                match outcome {
                    Ok(Outcome::$variant(response)) => Self { node, ..response },
                    other => {
                        let error = other.map_or_else(|it| it.message, |_| "its daemon answered something else".into());
                        Self { node, error, ..Self::default() }
                    }
                }
            }
        }
    )*};
}

of_node!(Listed: ListStorageResponse, Verified: VerifyResponse, Collected: CollectGarbageResponse, Diagnosed: DiagnoseResponse);

/// Each node tries the next few, so that every node is tried by some.
pub fn diagnosis(index: usize, nodes: &Nodes) -> Task {
    let others = nodes[index + 1..]
        .iter()
        .chain(&nodes[..index])
        .filter(|(_, node)| node.silent_since.is_none());
    let peers = others.map(|(name, node)| fleet::Peer {
        node: name.to_string(),
        address: node.greeting.address.clone(),
    });
    Task::Diagnose(fleet::Diagnosis {
        peers: peers.take(PEERS_CHECKED).collect(),
    })
}

impl Service {
    /// An empty `only` means every live node.
    pub(super) fn ask_nodes<T: OfNode>(
        &self,
        only: &str,
        task: impl Fn(usize, &Nodes) -> Task,
    ) -> Result<Response<Answers<T>>, Status> {
        let nodes = self.engine.nodes.all();
        let only = only.trim();
        let is_asked = |(name, node): &(NodeName, Node)| {
            name.as_str() == only || (only.is_empty() && node.membership.is_live)
        };
        let asked = (0..nodes.len()).filter(|index| is_asked(&nodes[*index]));
        let tasks: Vec<_> = asked
            .map(|index| (nodes[index].0.clone(), task(index, &nodes)))
            .collect();
        if tasks.is_empty() && !only.is_empty() {
            return Err(from_error(Error::invalid(format!(
                "no group has a node {}; list the nodes",
                quoted(only)
            ))));
        }
        let engine = self.engine.clone();
        let answers = futures::stream::iter(tasks).map(move |(node, task)| {
            let engine = engine.clone();
            async move {
                Ok(T::new(
                    node.clone(),
                    engine.admin_ops.run(&node, task).await,
                ))
            }
        });
        Ok(Response::new(
            answers.buffer_unordered(NODES_AT_ONCE).boxed(),
        ))
    }
}
