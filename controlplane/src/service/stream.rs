//! Runs the two directions of one daemon's stream. The control plane sends assignments, routes and
//! admin operations, and the daemon sends reports.

use std::{collections::BTreeSet, time::Duration};

use modelcache_manifest::{Digest, ModelKey, NodeName, quoted};
use modelcache_proto::{Skipped, fleet};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use crate::engine::{
    Engine,
    nodes::{Session, min_interval},
};

/// Sends the node's assignments and routes, at first and after each change, and forwards admin
/// operations. Returns `None` when the daemon has gone.
pub async fn send_changes(
    engine: &Engine,
    session: &Session,
    takes_removals: bool,
    mut admin_ops: mpsc::Receiver<Box<fleet::Errand>>,
    responses: &mpsc::Sender<Result<Box<fleet::ConnectResponse>, Status>>,
) -> Option<()> {
    let send = async |message| responses.send(Ok(Box::new(message))).await.ok();
    // The outbox is opened first, so that it has every change that the first messages miss.
    let outbox = engine
        .outboxes
        .open(&session.node, &session.group, &session.hang_up)?;
    send(all_assignments(engine, session)).await?;

    // Only a digest of the last directions is kept, since those of all nodes can be large.
    let mut last_directions = None;
    let mut has_directions = true;
    loop {
        if has_directions {
            let message = directions_message(engine, &session.node);
            let digest = Digest::of(prost::Message::encode_to_vec(&message));
            if last_directions.replace(digest) != Some(digest) {
                send(message).await?;
            }
        }
        tokio::time::sleep(min_interval(engine.nodes.count_in(&session.group))).await;

        let pending = loop {
            tokio::select! {
                pending = outbox.next() => break pending,
                Some(admin_op) = admin_ops.recv() => send(admin_op_message(*admin_op)).await?,
            }
        };
        // Assignments go first, so that a daemon knows each revision that a route names.
        if !pending.models.is_empty() || pending.has_node_state {
            let mut message = changed_assignments(engine, session, &pending.models);
            if !message.removed.is_empty() && !takes_removals {
                message = all_assignments(engine, session);
            }
            send(message).await?;
        }
        has_directions = pending.has_directions;
    }
}

fn admin_op_message(admin_op: fleet::Errand) -> fleet::ConnectResponse {
    fleet::ConnectResponse {
        errand: Some(admin_op),
        ..Default::default()
    }
}

fn all_assignments(engine: &Engine, session: &Session) -> fleet::ConnectResponse {
    let mut models = engine.models.keys_in(&session.group);
    models.extend(engine.unknown_copies.of(&session.node).into_keys());
    fleet::ConnectResponse {
        is_partial: false,
        removed: Vec::new(),
        ..changed_assignments(engine, session, &models)
    }
}

fn changed_assignments(
    engine: &Engine,
    session: &Session,
    models: &BTreeSet<ModelKey>,
) -> fleet::ConnectResponse {
    let mut message = fleet::ConnectResponse {
        epoch: engine.epoch,
        passport_version: engine.credentials_version(),
        is_partial: true,
        ..Default::default()
    };
    for key in models {
        if key.is_compile_cache() && !session.takes_compile_caches {
            continue;
        }
        match engine.assignment(key, &session.node, &session.group) {
            Some(assignment) => message.models.push((&assignment).into()),
            None => message.removed.push(key.into()),
        }
    }
    // The mounts are read last. No daemon may hear that a model is gone before it hears who still
    // has that model mounted.
    message.in_use = engine.in_use(&session.node).map(Into::into);
    message
}

/// Builds a message with the node's routes, and the origins to which requests are paused.
fn directions_message(engine: &Engine, node: &NodeName) -> fleet::ConnectResponse {
    let routes = engine
        .models
        .routes_of(node)
        .iter()
        .map(|((key, pin), route)| fleet::Route::new(key, *pin, route))
        .collect();
    let pauses = engine
        .origins
        .pauses()
        .into_iter()
        .map(Into::into)
        .collect();
    fleet::ConnectResponse {
        directions: Some(fleet::Directions { routes, pauses }),
        ..Default::default()
    }
}

/// Passes the daemon's reports to the engine, until the daemon ends its side of the stream.
pub async fn receive_reports(
    engine: &Engine,
    session: &Session,
    mut reports: Streaming<fleet::ConnectRequest>,
) -> Result<(), Status> {
    while let Some(mut report) = reports.message().await? {
        for pause in std::mem::take(&mut report.pauses) {
            let origin = quoted(&pause.origin);
            let time = Duration::from_millis(pause.milliseconds);
            engine.origins.pause(pause.origin, time);
            tracing::warn!(
                "pausing all nodes' requests to {origin} for {time:?}, as it asked of one (429)"
            );
            engine
                .outboxes
                .post_to_all(|pending| pending.has_directions = true);
        }

        let is_partial = report.is_partial;
        let mut skipped = Skipped::default();
        session.report(report.report(&mut skipped), is_partial);
        engine.note_skipped(&session.node, skipped);
    }
    Err(Status::cancelled("the daemon ended its stream"))
}
