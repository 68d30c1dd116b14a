//! What one node has reported of its replicas.

use std::sync::Arc;

use modelcache_manifest::{ModelKey, ReplicaReport};

/// The reports are in one sorted list, since a large fleet has hundreds of thousands of them.
/// Clones share the list until one of them changes.
#[derive(Clone, Default)]
pub struct Replicas(Arc<Vec<ReplicaReport>>);

impl Replicas {
    /// They are sorted by model and pin.
    pub fn all(&self) -> &[ReplicaReport] {
        &self.0
    }

    pub fn of(&self, model: &ModelKey) -> &[ReplicaReport] {
        let start = self.0.partition_point(|replica| replica.key < *model);
        let rest = &self.0[start..];
        &rest[..rest.partition_point(|replica| replica.key == *model)]
    }

    /// Adds or replaces these replicas, and returns their models.
    pub fn update(&mut self, reports: Vec<ReplicaReport>) -> Vec<ModelKey> {
        let models = reports.iter().map(|report| report.key.clone()).collect();
        let known = Arc::make_mut(&mut self.0);
        let mut new = Vec::new();
        for report in reports {
            match known.binary_search_by(|other| order(other, &report)) {
                Ok(index) => known[index] = report,
                Err(_) => new.push(report),
            }
        }
        if !new.is_empty() {
            known.reserve_exact(new.len());
            known.append(&mut new);
            known.sort_by(order);
            known.dedup_by(|a, b| order(a, b).is_eq());
        }
        models
    }

    /// Replaces all replicas, and returns the models whose replicas have changed.
    pub fn replace(&mut self, reports: Vec<ReplicaReport>) -> Vec<ModelKey> {
        let previous = std::mem::take(self);
        self.update(reports);
        let either = self.all().iter().chain(previous.all());
        either
            .map(|replica| &replica.key)
            .filter(|key| self.of(key) != previous.of(key))
            .cloned()
            .collect()
    }
}

fn order(a: &ReplicaReport, b: &ReplicaReport) -> std::cmp::Ordering {
    (&a.key, a.pin).cmp(&(&b.key, b.pin))
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{Digest, NodeReport, PinId, ReplicaState};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Three models have two replicas each. A replica is absent, or has done zero or one byte.
    fn report_of(states: [Option<bool>; 6]) -> NodeReport {
        let mut report = NodeReport::default();
        for (index, state) in states.into_iter().enumerate() {
            let Some(is_done) = state else { continue };
            let key = ModelKey::parse("", &format!("m{}", index / 2)).unwrap();
            let pin = PinId(Digest([index as u8; 32]));
            report.replicas.push(ReplicaReport::new(
                key,
                pin,
                ReplicaState::Fetching,
                is_done.into(),
                1,
            ));
        }
        report
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7070),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn changes_add_up_to_the_last_report(steps: Vec<[Option<bool>; 6]>) {
            let mut replicas = Replicas::default();
            let mut sent = NodeReport::default();
            let mut states = [None; 6];
            for step in steps {
                // Only some steps drop replicas, or few reports would be partial.
                if step[0].is_none() {
                    states = [None; 6];
                }
                states = std::array::from_fn(|index| step[index].or(states[index]));
                let report = report_of(states);
                match report.changes_since(&sent) {
                    Some(changes) => {
                        prop_assert!(changes.replicas.iter().all(|new| !sent.replicas.contains(new)));
                        replicas.update(changes.replicas)
                    }
                    None => replicas.replace(report.replicas.clone()),
                };

                prop_assert_eq!(replicas.all(), &report.replicas);
                sent = report;
            }
        }
    }
}
