//! The two directions of one daemon's stream.

use std::time::Duration;

use modelcache_manifest::{Digest, Name, NodeName, quoted};
use modelcache_proto::{Skipped, fleet};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use crate::engine::{Engine, change_log::Cursor, nodes::Session};

pub async fn send_changes(
    engine: &Engine,
    node: &NodeName,
    group: &Name,
    mut errands: mpsc::Receiver<fleet::Errand>,
    desires: &mpsc::Sender<Result<fleet::ConnectResponse, Status>>,
) -> Option<()> {
    let mut assignments = engine.models.assignments_changed.subscribe();
    let mut routes = engine.models.routes_changed.subscribe();
    assignments.mark_changed();
    routes.mark_changed();
    let mut last_desired = None;
    let mut last_directions = None;
    let mut has_just_assigned = false;
    let mut cursor = Cursor::default();
    loop {
        // Else a stream of assignments would keep the routes back.
        let is_routes_turn =
            std::mem::take(&mut has_just_assigned) && routes.has_changed().unwrap_or(false);
        // Assignments go first, so that a daemon knows each revision that a route names.
        let (message, last) = tokio::select! {
            biased;
            _ = assignments.changed(), if !is_routes_turn => {
                has_just_assigned = true;
                let credentials_version = engine.credentials_version(); let in_use = engine.in_use(node).map(Into::into);
                let changed = engine.models.assignments_changed.borrow().changes(&mut cursor);
                let desired = (&engine.desired(node, group, changed.as_deref())).into();
                (fleet::ConnectResponse { passport_version: credentials_version, in_use, is_partial: changed.is_some(), ..desired }, &mut last_desired)
            }
            Some(errand) = errands.recv() => {
                desires.send(Ok(fleet::ConnectResponse { errand: Some(errand), ..Default::default() })).await.ok()?;
                continue;
            }
            _ = routes.changed() => (directions(engine, node), &mut last_directions),
        };
        // A copy of each node's last message would be most of our memory.
        let digest = Some(Digest::of(prost::Message::encode_to_vec(&message)));
        if std::mem::replace(last, digest) != digest {
            desires.send(Ok(message)).await.ok()?;
        }
        tokio::time::sleep(engine.nodes.min_interval()).await;
    }
}

fn directions(engine: &Engine, node: &NodeName) -> fleet::ConnectResponse {
    let routes = engine
        .models
        .routes_of(node)
        .iter()
        .map(|(key, pin, route)| fleet::Route::new(key, *pin, route))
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

/// Ends when the daemon's side of the stream does.
pub async fn take_reports(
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
