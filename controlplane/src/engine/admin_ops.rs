//! Passes an admin's request to a daemon, and its answer back. The protocol calls these errands.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use modelcache_manifest::{Error, NodeName, Reason, Result};
use modelcache_proto::fleet::{Errand, errand::Task, finish_errand_request::Outcome};
use tokio::sync::oneshot;

use super::nodes::Nodes;

pub struct AdminOps {
    nodes: Arc<Nodes>,
    /// They are keyed by id.
    pending: Mutex<HashMap<String, Pending>>,
}

struct Pending {
    node: NodeName,
    is_diagnosis: bool,
    /// It is closed once the admin has stopped waiting.
    reply: oneshot::Sender<Outcome>,
}

fn not_connected() -> Error {
    Error::new(
        Reason::ControlPlaneUnavailable,
        "its daemon is not connected; see the node's conditions",
    )
}

impl AdminOps {
    pub(super) fn new(nodes: Arc<Nodes>) -> Self {
        Self {
            nodes,
            pending: Mutex::default(),
        }
    }

    /// Waits for as long as the daemon takes, and fails if that disconnects.
    pub async fn run(&self, node: &NodeName, task: Task) -> Result<Outcome> {
        let to_daemon = self
            .nodes
            .get(node)
            .and_then(|node| node.admin_ops)
            .ok_or_else(not_connected)?;
        // Only the daemon that is asked learns the id, so no other can answer.
        let id = format!("{:032x}", fastrand::u128(..));
        let (reply, outcome) = oneshot::channel();
        {
            let mut pending = self.pending.lock().unwrap();
            pending.retain(|_, op| !op.reply.is_closed());
            let is_diagnosis = matches!(task, Task::Diagnose(_));
            pending.insert(
                id.clone(),
                Pending {
                    node: node.clone(),
                    is_diagnosis,
                    reply,
                },
            );
        }

        to_daemon
            .send(Box::new(Errand {
                id,
                task: Some(task),
            }))
            .await
            .map_err(|_| not_connected())?;
        let outcome = tokio::select! {
            Ok(outcome) = outcome => outcome,
            () = to_daemon.closed() => return Err(not_connected()),
        };
        match outcome {
            Outcome::Problem(error) => Err(error.into()),
            outcome => Ok(outcome),
        }
    }

    pub fn finish(&self, id: &str, outcome: Outcome) {
        if let Some(op) = self.pending.lock().unwrap().remove(id) {
            let _ = op.reply.send(outcome);
        }
    }

    /// Whether an admin waits for the node's diagnosis, which includes trying its origins.
    pub(super) fn is_diagnosing(&self, node: &NodeName) -> bool {
        self.pending
            .lock()
            .unwrap()
            .values()
            .any(|op| op.is_diagnosis && op.node == *node && !op.reply.is_closed())
    }
}
