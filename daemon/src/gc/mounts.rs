//! Decides whether pods have a revision's folder mounted. No I/O.

use std::time::{Duration, SystemTime};

use modelcache_manifest::{InUse, Mounts};
use modelcache_store::{ModelId, model::Published};

/// A pod is dated by the API server's clock, and a folder by this node's.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

pub fn is_in_use(published: &Published, in_use: &InUse) -> bool {
    match &published.model {
        ModelId::Assigned(key) => in_use
            .get(key)
            .is_some_and(|mounts| is_mounted(published, mounts)),
        ModelId::Pulled(_) => false,
    }
}

/// A pod that mounts `current` may have any revision that was current on its node during its life.
fn is_mounted(published: &Published, mounts: &Mounts) -> bool {
    let mut names = published.links.iter().chain([&published.revision]);
    if names.any(|name| mounts.names.contains(name)) {
        return true;
    }
    let Some(seconds) = mounts.current_since else {
        return false;
    };
    let oldest_pod_created_at = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    published.is_current() || published.last_current + CLOCK_SKEW >= oldest_pod_created_at
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::CURRENT;

    use super::*;

    #[test]
    fn a_pod_holds_what_it_names_and_on_current_all_that_was_current_in_its_life() {
        // The revision is r1, and was last current at 1000.
        let table: [(&str, u64, &[&str], bool); 7] = [
            ("r1", 5000, &[], true),
            ("commit", 5000, &["commit"], true),
            ("r2", 0, &[CURRENT], false),
            (CURRENT, 999, &[], true),
            (CURRENT, 1060, &[], true),
            (CURRENT, 1061, &[], false),
            (CURRENT, 5000, &[CURRENT], true),
        ];
        for (mounted_name, pod_created_at, links, expected) in table {
            let published = Published {
                model: ModelId::Pulled("m".parse().unwrap()),
                revision: "r1".into(),
                folder: Default::default(),
                links: links.iter().map(|link| link.to_string()).collect(),
                last_current: SystemTime::UNIX_EPOCH + Duration::from_secs(1000),
            };
            let mounts = Mounts {
                names: [mounted_name.into()].into(),
                current_since: (mounted_name == CURRENT).then_some(pod_created_at),
                ..Mounts::default()
            };
            assert_eq!(
                is_mounted(&published, &mounts),
                expected,
                "{mounted_name} at {pod_created_at}, {links:?}"
            );
        }
    }
}
