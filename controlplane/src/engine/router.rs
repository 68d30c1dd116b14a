//! Keeps one model's routes current. They live in memory alone: a new leader makes them anew from the nodes' reports.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{ModelKey, NodeName, PinId, Route};

use super::{Engine, Entry};
use crate::{
    decide::{
        Member,
        routes::{Routes, is_gathering, routes},
    },
    model::Rollout,
};

/// How long the first node of a cold fleet waits for the others, so that the origin's files are spread over them all.
const GATHERING_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Router {
    first_asked: HashMap<PinId, Instant>,
}

impl Router {
    /// Returns whether some node is still waiting for its route.
    pub fn update(
        &mut self,
        engine: &Engine,
        entry: &Entry,
        rollout: &Rollout,
        members: &[Member],
    ) -> bool {
        let is_fetched = |pin| {
            members
                .iter()
                .any(|it| it.is_connected && it.copy(pin).is_some_and(|copy| copy.fetch.is_some()))
        };
        self.first_asked.retain(|pin, _| is_fetched(*pin));
        let earlier = entry.routes.lock().unwrap().clone();
        let none = Routes::new();
        let mut now = HashMap::new();
        let mut is_waiting = false;
        for revision in rollout
            .all_revisions()
            .filter(|revision| is_fetched(revision.pin))
        {
            let is_early = self
                .first_asked
                .entry(revision.pin)
                .or_insert_with(Instant::now)
                .elapsed()
                < GATHERING_TIME;
            match earlier.get(&revision.pin) {
                None if is_gathering(revision, members, is_early) => is_waiting = true,
                previous => now.extend([(
                    revision.pin,
                    routes(revision, members, previous.unwrap_or(&none)),
                )]),
            }
        }
        if now != *earlier {
            *entry.routes.lock().unwrap() = Arc::new(now);
            engine.routes_changed.send_replace(());
        }
        is_waiting
    }
}

impl Engine {
    pub fn routes_of(&self, node: &NodeName) -> Vec<(ModelKey, PinId, Route)> {
        let mut found = Vec::new();
        for (key, entry) in self.models.lock().unwrap().iter() {
            let routes = entry.routes.lock().unwrap();
            found.extend(
                routes.iter().filter_map(|(pin, routes)| {
                    Some((key.clone(), *pin, routes.get(node)?.clone()))
                }),
            );
        }
        found
    }
}
