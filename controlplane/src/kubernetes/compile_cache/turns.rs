//! Which pod uploads each archive. A turn only saves work, since the first commit wins anyway.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use modelcache_manifest::ModelKey;
use modelcache_proto::fleet::PodRef;

/// How long a pod keeps its turn without asking again.
const TURN_TIME: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Turns(HashMap<ModelKey, Turn>);

pub struct Turn {
    pub pod: PodRef,
    /// The UID of the CompileCache. It is `None` while that is being created.
    pub cache_uid: Option<String>,
    pub asked_at: Instant,
}

impl Turns {
    /// Returns false if another pod has the turn. `is_there` says whether a pod still runs.
    pub fn take(&mut self, key: &ModelKey, turn: Turn, is_there: impl Fn(&PodRef) -> bool) -> bool {
        self.0.retain(|_, other| {
            turn.asked_at.duration_since(other.asked_at) < TURN_TIME && is_there(&other.pod)
        });
        let is_taken = self.0.get(key).is_some_and(|other| {
            let is_for_a_dropped_cache =
                other.cache_uid.is_some() && other.cache_uid != turn.cache_uid;
            other.pod != turn.pod && !is_for_a_dropped_cache
        });
        if !is_taken {
            self.0.insert(key.clone(), turn);
        }
        !is_taken
    }

    /// Returns whether the pod had a turn.
    pub fn end(&mut self, pod: &PodRef) -> bool {
        self.0.extract_if(|_, turn| turn.pod == *pod).count() > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_ends_with_its_time_its_pod_or_its_cache() {
        let start = Instant::now();
        let key = ModelKey::of_compile_cache("team", "c").unwrap();
        let turn = |name: &str, cache_uid: Option<&str>, seconds| Turn {
            pod: PodRef {
                name: name.into(),
                ..PodRef::default()
            },
            cache_uid: cache_uid.map(String::from),
            asked_at: start + Duration::from_secs(seconds),
        };
        let follows = |first: Turn, second: Turn, is_there: bool| {
            let mut turns = Turns::default();
            assert!(turns.take(&key, first, |_| true));
            turns.take(&key, second, |_| is_there)
        };

        assert!(!follows(turn("a", None, 0), turn("b", Some("1"), 1), true));
        assert!(!follows(
            turn("a", Some("1"), 0),
            turn("b", Some("1"), 299),
            true
        ));
        assert!(follows(
            turn("a", Some("1"), 0),
            turn("a", Some("1"), 1),
            true
        ));
        assert!(follows(
            turn("a", Some("1"), 0),
            turn("b", Some("1"), 300),
            true
        ));
        assert!(follows(
            turn("a", Some("1"), 0),
            turn("b", Some("1"), 1),
            false
        ));
        assert!(follows(turn("a", Some("1"), 0), turn("b", None, 1), true));
    }
}
