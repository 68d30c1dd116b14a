//! Forwards an operator's call to the daemons, each of which answers for its own node.

use futures::{StreamExt, stream::BoxStream};
use modelcache_manifest::{Error, NodeName, quoted};
use modelcache_proto::{
    fleet::{self, errand::Task, finish_errand_request::Outcome},
    status::from_error,
    v1,
};
use tonic::{Response, Status};

use super::{RpcResult, Service};
use crate::engine::{Engine, nodes::Node, unknown::state_lost};

/// How many daemons work on one call at the same time.
const NODES_AT_ONCE: usize = 256;
/// How many peers each node tries to reach during a diagnosis.
const PEERS_CHECKED: usize = 3;

/// A stream with one response for each node, in the order in which the nodes finish.
pub type NodeResponses<T> = BoxStream<'static, Result<T, Status>>;
type NodeList = [(NodeName, Node)];

/// A response that describes one node, and that carries an error message if that node failed.
pub trait NodeResponse: Send + 'static {
    fn new(node: NodeName, outcome: Result<Outcome, Error>) -> Self;
}

macro_rules! impl_node_response {
    ($response:ident, $variant:ident) => {
        impl NodeResponse for v1::$response {
            fn new(node: NodeName, outcome: Result<Outcome, Error>) -> Self {
                let node = node.into();
                let error = match outcome {
                    Ok(Outcome::$variant(response)) => return Self { node, ..response },
                    Ok(_) => "its daemon answered something else".to_owned(),
                    Err(error) => error.message,
                };
                Self {
                    node,
                    error,
                    ..Self::default()
                }
            }
        }
    };
}

impl_node_response!(ListStorageResponse, Listed);
impl_node_response!(VerifyResponse, Verified);
impl_node_response!(CollectGarbageResponse, Collected);
impl_node_response!(DiagnoseResponse, Diagnosed);

/// Builds the diagnosis for the node at `index`. Each node checks the next few connected nodes in
/// the list, so that every connected node is checked by some other.
pub fn diagnosis_task(index: usize, nodes: &NodeList) -> Task {
    let peers = nodes[index + 1..]
        .iter()
        .chain(&nodes[..index])
        .filter(|(_, node)| node.silent_since.is_none())
        .take(PEERS_CHECKED)
        .map(|(name, node)| fleet::Peer {
            node: name.to_string(),
            address: node.greeting.address.clone(),
        })
        .collect();
    Task::Diagnose(fleet::Diagnosis { peers })
}

/// Adds a failed check, if the node has copies that the control plane's state does not know.
pub fn check_state(engine: &Engine, mut response: v1::DiagnoseResponse) -> v1::DiagnoseResponse {
    let copies = response
        .node
        .parse()
        .map(|node| engine.unknown_copies.of(&node));
    if let Some(copies) = copies.ok().filter(|copies| !copies.is_empty()) {
        let outcome = Err::<&str, _>(state_lost(copies.keys()));
        response.checks.push(v1::Check::new("state", outcome));
    }
    response
}

impl Service {
    /// Runs a task on the node named `only_node`, or on every live node if that name is empty.
    /// `task_for` gets a node's index and the list of all nodes.
    pub(super) fn ask_nodes<T: NodeResponse>(
        &self,
        only_node: &str,
        task_for: impl Fn(usize, &NodeList) -> Task,
    ) -> RpcResult<NodeResponses<T>> {
        let only_node = only_node.trim();
        let nodes = self.engine.nodes.all();
        let mut tasks = Vec::new();
        for (index, (name, node)) in nodes.iter().enumerate() {
            if name.as_str() == only_node || (only_node.is_empty() && node.membership.is_live) {
                tasks.push((name.clone(), task_for(index, &nodes)));
            }
        }
        if tasks.is_empty() && !only_node.is_empty() {
            let message = format!("no group has a node {}; list the nodes", quoted(only_node));
            return Err(from_error(Error::invalid(message)));
        }

        let engine = self.engine.clone();
        let calls = futures::stream::iter(tasks).map(move |(node, task)| {
            let engine = engine.clone();
            async move {
                let outcome = engine.admin_ops.run(&node, task).await;
                Ok(T::new(node, outcome))
            }
        });
        Ok(Response::new(calls.buffer_unordered(NODES_AT_ONCE).boxed()))
    }
}
