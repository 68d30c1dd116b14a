//! Keeps one model's routes current. They live only in memory, and a new leader computes them from
//! the nodes' reports.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use modelcache_manifest::PinId;

use super::{entry::ModelEntry, models::Models};
use crate::{
    model::Rollout,
    policy::{
        member::Member,
        routes::{Routes, routes, should_wait_for_nodes},
    },
};

/// How long the first node to start on a revision waits for the others, so that reading the origin
/// is spread over all of them.
const GATHERING_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Router {
    /// When a node was first seen to fetch each revision that is being fetched now.
    started_at: HashMap<PinId, Instant>,
}

impl Router {
    /// Returns whether some node is still waiting for its route.
    pub fn update(
        &mut self,
        models: &Models,
        entry: &ModelEntry,
        rollout: &Rollout,
        members: &[Member],
    ) -> bool {
        self.started_at
            .retain(|pin, _| is_being_fetched(*pin, members));
        let previous = entry.routes();
        let no_routes = Routes::new();
        let mut current = HashMap::new();
        let mut is_waiting = false;
        for revision in rollout.all_revisions() {
            if !is_being_fetched(revision.pin, members) {
                continue;
            }
            let is_early = self
                .started_at
                .entry(revision.pin)
                .or_insert_with(Instant::now)
                .elapsed()
                < GATHERING_TIME;
            let earlier = previous.get(&revision.pin);
            if earlier.is_none() && should_wait_for_nodes(revision, members, is_early) {
                is_waiting = true;
            } else {
                current.insert(
                    revision.pin,
                    routes(revision, members, earlier.unwrap_or(&no_routes)),
                );
            }
        }

        if current != *previous {
            entry.set_routes(current);
            models.routes_changed.send_replace(());
        }
        is_waiting
    }
}

fn is_being_fetched(pin: PinId, members: &[Member]) -> bool {
    let connected = members.iter().filter(|member| member.is_connected);
    connected
        .filter_map(|member| member.replica(pin))
        .any(|replica| replica.fetch.is_some())
}
