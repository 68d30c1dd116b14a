//! Runs the two directions of one daemon's stream. The control plane sends assignments, routes and
//! admin operations, and the daemon sends reports.

use std::time::Duration;

use modelcache_manifest::{Digest, Name, NodeName, quoted};
use modelcache_proto::{Skipped, fleet};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use crate::engine::{Engine, change_log::Cursor, nodes::Session};

/// Sends the node's assignments and routes, at first and after each change, and forwards admin
/// operations. Returns `None` when the daemon has gone.
pub async fn send_changes(
    engine: &Engine,
    node: &NodeName,
    group: &Name,
    mut admin_ops: mpsc::Receiver<fleet::Errand>,
    responses: &mpsc::Sender<Result<fleet::ConnectResponse, Status>>,
) -> Option<()> {
    let mut assignments = engine.models.assignments_changed.subscribe();
    let mut routes = engine.models.routes_changed.subscribe();
    assignments.mark_changed();
    routes.mark_changed();

    // Only a digest of the last message of each kind is kept, since the messages of all nodes would
    // take most of the control plane's memory.
    let mut last_assignments: Option<Digest> = None;
    let mut last_directions: Option<Digest> = None;
    let mut has_just_assigned = false;
    let mut cursor = Cursor::default();
    loop {
        // Assignments go first, so that a daemon knows each revision that a route names. But routes
        // get a turn after each assignment, so that a run of assignments cannot delay them forever.
        let is_routes_turn = has_just_assigned && routes.has_changed().unwrap_or(false);
        has_just_assigned = false;

        let (message, last_digest) = tokio::select! {
            biased;
            _ = assignments.changed(), if !is_routes_turn => {
                has_just_assigned = true;
                let message = assignments_message(engine, node, group, &mut cursor);
                (message, &mut last_assignments)
            }
            Some(admin_op) = admin_ops.recv() => {
                let message = fleet::ConnectResponse {
                    errand: Some(admin_op),
                    ..Default::default()
                };
                responses.send(Ok(message)).await.ok()?;
                continue;
            }
            _ = routes.changed() => (directions_message(engine, node), &mut last_directions),
        };

        let digest = Digest::of(prost::Message::encode_to_vec(&message));
        if *last_digest != Some(digest) {
            *last_digest = Some(digest);
            responses.send(Ok(message)).await.ok()?;
        }
        tokio::time::sleep(engine.nodes.min_interval()).await;
    }
}

/// Builds a message with the assignments that have changed since the cursor, or with all of them if
/// a partial message is not enough. Moves the cursor to the end.
fn assignments_message(
    engine: &Engine,
    node: &NodeName,
    group: &Name,
    cursor: &mut Cursor,
) -> fleet::ConnectResponse {
    let credentials_version = engine.credentials_version();
    let in_use = engine.in_use(node).map(Into::into);
    let changed = engine.models.assignments_changed.borrow().changes(cursor);
    let desired = engine.desired(node, group, changed.as_deref());
    let message: fleet::ConnectResponse = (&desired).into();
    fleet::ConnectResponse {
        passport_version: credentials_version,
        in_use,
        is_partial: changed.is_some(),
        ..message
    }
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
    node: &NodeName,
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
            engine.models.routes_changed.send_replace(());
        }

        let is_partial = report.is_partial;
        let mut skipped = Skipped::default();
        session.report(report.report(&mut skipped), is_partial);
        engine.note_skipped(node, skipped);
    }
    Err(Status::cancelled("the daemon ended its stream"))
}
