//! Passes an admin's request to a daemon, and its answer back.

use std::{collections::HashMap, sync::Mutex};

use modelcache_manifest::{Error, NodeName, Reason, Result};
use modelcache_proto::fleet::{Errand, errand::Task, finish_errand_request::Outcome};
use tokio::sync::oneshot;

use super::Engine;

#[derive(Default)]
pub struct Errands(Mutex<HashMap<String, Open>>);

struct Open {
    node: NodeName,
    is_diagnosis: bool,
    sender: oneshot::Sender<Outcome>,
}

impl Engine {
    /// It takes as long as the daemon does, and fails when that disconnects.
    pub async fn send_on_errand(&self, node: &NodeName, task: Task) -> Result<Outcome> {
        let away = || {
            Error::new(
                Reason::ControlPlaneUnavailable,
                "its daemon is not connected; see the node's conditions",
            )
        };
        let to_daemon = self
            .node(node)
            .and_then(|node| node.errands)
            .ok_or_else(away)?;
        // Only the daemon that is asked learns the id, so no other can answer.
        let id = format!("{:032x}", fastrand::u128(..));
        let (sender, outcome) = oneshot::channel();
        {
            let mut open = self.errands.0.lock().unwrap();
            open.retain(|_, it| !it.sender.is_closed());
            open.insert(
                id.clone(),
                Open {
                    node: node.clone(),
                    is_diagnosis: matches!(task, Task::Diagnose(_)),
                    sender,
                },
            );
        }
        to_daemon
            .send(Errand {
                id,
                task: Some(task),
            })
            .await
            .map_err(|_| away())?;
        tokio::select! {
            Ok(outcome) = outcome => if let Outcome::Problem(error) = outcome { Err(error.into()) } else { Ok(outcome) },
            () = to_daemon.closed() => Err(away()),
        }
    }

    /// An admin has asked the node to try its origins, among other things.
    pub(super) fn is_diagnosing(&self, node: &NodeName) -> bool {
        self.errands
            .0
            .lock()
            .unwrap()
            .values()
            .any(|it| it.is_diagnosis && it.node == *node && !it.sender.is_closed())
    }

    pub fn finish_errand(&self, id: &str, outcome: Outcome) {
        if let Some(Open { sender, .. }) = self.errands.0.lock().unwrap().remove(id) {
            let _ = sender.send(outcome);
        }
    }
}
