//! What a node must keep, and what goes first of the rest. No I/O.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime},
};

use modelcache_manifest::{CURRENT, Desired, Digest, InUse, Mounts};
use modelcache_proto::v1::{CollectGarbageResponse, NodeModel};

use crate::store::{Inventory, Loose, Published, Shelf, Shelved};

/// A pod's date is by the API server's clock, and a folder's by this node's.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// The names are public.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    InUse,
    Assigned,
    /// Of a model that this node need not hold.
    Spare,
    Orphaned,
}

/// Who has a say in what stays.
#[derive(Clone)]
pub struct Holds {
    pub desired: Desired,
    /// `None` if it is not known. Every folder then counts as mounted.
    pub in_use: Option<InUse>,
    /// The fetch keys of downloads under way, and the stored files that those have led to.
    pub booked: HashSet<Digest>,
    /// When the oldest of them began. A loose file that is younger may be one of theirs.
    pub busy_since: Option<SystemTime>,
    /// If not, what `pull` last gave for each source counts as assigned.
    pub drops_pulled: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub revisions: Vec<Shelved>,
    pub blobs: Vec<Digest>,
    pub partials: Vec<Digest>,
    pub bytes: u64,
    /// Of `bytes`, what belongs to no revision.
    pub loose_bytes: u64,
}

/// A pod on `current` holds every revision that was current on its node during its life.
pub fn is_mounted(published: &Published, mounts: &Mounts) -> bool {
    let was_current_since = |seconds| {
        published.is_current()
            || published.last_current + CLOCK_SKEW >= SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    };
    published.links.iter().chain([&published.revision]).any(|name| mounts.names.contains(name))
        || mounts.current_since.is_some_and(was_current_since)
}

pub fn is_in_use(published: &Published, in_use: &InUse) -> bool {
    matches!(&published.shelf, Shelf::Assigned(key) if in_use.get(key).is_some_and(|it| is_mounted(published, it)))
}

impl Published {
    pub fn is_current(&self) -> bool {
        self.links.iter().any(|link| link == CURRENT)
    }
}

impl Holds {
    /// With no download under way.
    pub fn new(desired: Desired, in_use: Option<InUse>) -> Self {
        Self { desired, in_use, booked: HashSet::new(), busy_since: None, drops_pulled: false }
    }

    pub fn usage(&self, it: &Shelved) -> Usage {
        let may_be_mounted = |published| self.in_use.as_ref().is_none_or(|in_use| is_in_use(published, in_use));
        if it.is_locked || it.published.as_ref().is_some_and(may_be_mounted) {
            return Usage::InUse;
        }
        let is_current = it.published.as_ref().is_some_and(Published::is_current);
        let Shelf::Assigned(key) = &it.shelf else {
            return if is_current && !self.drops_pulled { Usage::Assigned } else { Usage::Orphaned };
        };
        match self.desired.models.iter().find(|model| model.key == *key) {
            // Until it is resolved, nothing says that these are not its files.
            Some(model) if model.revisions.is_empty() && is_current => Usage::Assigned,
            Some(model) if model.needs.keys().any(|pin| pin.revision() == it.name) => Usage::Assigned,
            Some(model) if model.all_revisions().any(|revision| revision.pin.revision() == it.name) => Usage::Spare,
            _ => Usage::Orphaned,
        }
    }

    pub fn keeps(&self, it: &Shelved) -> bool {
        matches!(self.usage(it), Usage::InUse | Usage::Assigned)
    }

    fn is_free(&self, name: &Digest, file: &Loose) -> bool {
        !self.booked.contains(name) && self.busy_since.is_none_or(|since| file.changed_at < since)
    }

    /// The least recently used first, until `bytes` are free or nothing more can go. `u64::MAX` takes all that may.
    pub fn plan(&self, inventory: &Inventory, bytes: u64) -> Plan {
        enum Candidate<'a> {
            Revision(&'a Shelved),
            Blob(Digest),
            Partial(Digest),
        }
        let mut users = HashMap::<Digest, usize>::new();
        inventory.revisions.iter().flat_map(|it| &it.files).for_each(|file| *users.entry(*file).or_default() += 1);
        let (kept, others): (Vec<_>, Vec<_>) = inventory.revisions.iter().partition(|it| self.keeps(it));
        let pinned: HashSet<_> = kept.iter().flat_map(|it| &it.files).chain(&self.booked).collect();

        let frees_something = |it: &&Shelved| bytes == u64::MAX || it.files.iter().any(|file| !pinned.contains(file));
        let revisions = others.into_iter().filter(frees_something).map(|it| (it.last_used, Candidate::Revision(it)));
        let loose = inventory.blobs.iter().filter(|(name, it)| !users.contains_key(name) && self.is_free(name, it));
        let partials = inventory.partials.iter().filter(|(key, it)| self.is_free(key, it));
        let mut candidates: Vec<_> = revisions.collect();
        candidates.extend(loose.map(|(name, it)| (it.changed_at, Candidate::Blob(*name))));
        candidates.extend(partials.map(|(key, it)| (it.changed_at, Candidate::Partial(*key))));
        candidates.sort_by_key(|(at, _)| *at);

        let mut plan = Plan::default();
        for (_, candidate) in candidates {
            let (list, name, freed) = match candidate {
                _ if plan.bytes >= bytes => break,
                Candidate::Blob(name) => (&mut plan.blobs, name, inventory.blobs[&name].bytes),
                Candidate::Partial(key) => (&mut plan.partials, key, inventory.partials[&key].bytes),
                Candidate::Revision(it) => {
                    for file in it.files.iter().filter(|file| !pinned.contains(file)) {
                        if *users.entry(*file).and_modify(|count| *count -= 1).or_default() == 0 {
                            plan.blobs.push(*file);
                            plan.bytes += inventory.blobs.get(file).map_or(0, |blob| blob.bytes);
                        }
                    }
                    plan.revisions.push(it.clone());
                    continue;
                }
            };
            list.push(name);
            plan.bytes = plan.bytes + freed;
            plan.loose_bytes = plan.loose_bytes + freed;
        }
        plan
    }

    pub fn describe(&self, it: &Shelved, inventory: &Inventory) -> NodeModel {
        let identity = it.revision.as_ref().map(|it| &it.identity);
        let bytes = inventory.bytes_of(it);
        NodeModel {
            namespace: it.shelf.namespace().into(),
            name: it.shelf.name().to_string(),
            source: identity.map(|it| it.source.clone()).unwrap_or_default(),
            include: identity.map(|it| it.selection.include()).unwrap_or_default(),
            exclude: identity.map(|it| it.selection.exclude()).unwrap_or_default(),
            revision: it.name.clone(),
            commit: it.revision.as_ref().and_then(|it| it.commit.clone()).unwrap_or_default(),
            bytes_done: bytes,
            bytes_total: bytes,
            usage: format!("{:?}", self.usage(it)),
            last_used: humantime::format_rfc3339_seconds(it.last_used.min(SystemTime::now())).to_string(),
            ..NodeModel::default()
        }
    }

    /// Gives each of `listed` its usage, and adds all else that the disk holds.
    pub fn account_for(&self, listed: &mut Vec<NodeModel>, inventory: &Inventory, namespace: &str) {
        let id = |it: &NodeModel| (it.namespace.clone(), it.name.clone(), it.revision.clone());
        let stored = inventory.revisions.iter().map(|it| self.describe(it, inventory));
        let mut stored: std::collections::BTreeMap<_, _> = stored.map(|it| (id(&it), it)).collect();
        listed.retain(|it| it.state != "Standby");
        for it in listed.iter_mut() {
            (it.usage, it.last_used) =
                stored.remove(&id(it)).map_or(("Partial".into(), String::new()), |it| (it.usage, it.last_used));
        }
        listed.extend(stored.into_values().filter(|it| namespace.is_empty() || it.namespace == namespace));
        listed.extend(leftovers(self.plan(inventory, u64::MAX).loose_bytes).filter(|_| namespace.is_empty()));
    }

    pub fn report(&self, plan: &Plan, inventory: &Inventory) -> CollectGarbageResponse {
        let removed = plan.revisions.iter().map(|it| self.describe(it, inventory)).chain(leftovers(plan.loose_bytes));
        CollectGarbageResponse { removed: removed.collect(), freed_bytes: plan.bytes, ..Default::default() }
    }
}

fn leftovers(bytes: u64) -> Option<NodeModel> {
    (bytes > 0).then(|| NodeModel {
        usage: "Partial".into(),
        bytes_done: bytes,
        bytes_total: bytes,
        ..NodeModel::default()
    })
}

impl Plan {
    /// The folders that it takes away.
    pub fn folders(&self) -> impl Iterator<Item = &Published> {
        self.revisions.iter().filter_map(|it| it.published.as_ref())
    }

    /// Takes a revision out of the plan, with its files.
    pub fn spare(&mut self, it: &Shelved, inventory: &Inventory) {
        self.revisions.retain(|other| (&other.shelf, &other.name) != (&it.shelf, &it.name));
        let spared = self.blobs.extract_if(.., |blob| it.files.binary_search(blob).is_ok());
        self.bytes -= spared.filter_map(|blob| inventory.blobs.get(&blob)).map(|blob| blob.bytes).sum::<u64>();
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::ModelKey;
    use proptest::prelude::*;

    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn no_holds() -> Holds {
        Holds::new(Desired::default(), Some(InUse::new()))
    }

    /// Each letter of a name is a file of ten bytes. Earlier ones were used earlier, and one with a `-` is in use.
    fn cache(names: &[&str]) -> Inventory {
        let shelved = |(index, name): (usize, &&str)| Shelved {
            shelf: Shelf::Assigned(ModelKey::parse("", &format!("m{index}")).unwrap()),
            name: name.to_string(),
            revision: None,
            published: None,
            files: name
                .matches(char::is_alphabetic)
                .map(Digest::of)
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect(),
            last_used: at(index as u64),
            is_locked: name.contains('-'),
        };
        let revisions: Vec<_> = names.iter().enumerate().map(shelved).rev().collect();
        let blobs =
            revisions.iter().flat_map(|it| &it.files).map(|file| (*file, Loose { bytes: 10, changed_at: at(0) }));
        Inventory { blobs: blobs.collect(), revisions, partials: HashMap::new() }
    }

    #[test]
    fn the_oldest_goes_first_and_a_shared_file_is_free_only_with_its_last_user() {
        let evicted = |names: &[&str], bytes| {
            let plan = no_holds().plan(&cache(names), bytes);
            (plan.revisions.iter().map(|it| it.name.as_str()).collect::<Vec<_>>().join(" "), plan.bytes)
        };
        assert_eq!(evicted(&["a-", "b", "c", "d"], 15), ("b c".into(), 20));
        assert_eq!(evicted(&["ab", "bc", "d"], 20), ("ab bc".into(), 30));
        assert_eq!(evicted(&["a", "b", "a-"], 99), ("b".into(), 10));
        assert_eq!(evicted(&["a", "b", "a-"], u64::MAX), ("a b".into(), 10));
    }

    #[test]
    fn no_folder_goes_while_it_is_unknown_what_pods_mount() {
        let mut inventory = cache(&["a"]);
        let it = &mut inventory.revisions[0];
        it.published = Some(Published {
            shelf: it.shelf.clone(),
            revision: it.name.clone(),
            folder: Default::default(),
            links: Vec::new(),
            last_current: at(0),
        });
        assert_eq!(no_holds().plan(&inventory, u64::MAX).bytes, 10);
        assert_eq!(Holds::new(Desired::default(), None).plan(&inventory, u64::MAX).bytes, 0);
    }

    #[test]
    fn a_download_keeps_what_it_will_reuse_and_what_may_be_its_own() {
        let mut inventory = cache(&["ab"]);
        for (name, seconds) in [("old", 5), ("young", 50)] {
            inventory.blobs.insert(Digest::of(name), Loose { bytes: 1, changed_at: at(seconds) });
        }
        let holds = Holds { booked: [Digest::of("a")].into(), busy_since: Some(at(20)), ..no_holds() };
        assert_eq!(holds.plan(&inventory, u64::MAX).blobs, ["b", "old"].map(Digest::of));
    }

    #[test]
    fn a_pod_holds_what_it_names_and_on_current_all_that_was_current_in_its_life() {
        let holds = |name: &str, pod_made_at: u64, links: &[&str]| {
            let published = Published {
                shelf: Shelf::Pulled("m".parse().unwrap()),
                revision: "r1".into(),
                folder: Default::default(),
                links: links.iter().map(|link| link.to_string()).collect(),
                last_current: at(1000),
            };
            let current_since = (name == CURRENT).then_some(pod_made_at);
            is_mounted(&published, &Mounts { names: [name.into()].into(), current_since })
        };
        assert!(holds("r1", 5000, &[]) && holds("commit", 5000, &["commit"]) && !holds("r2", 0, &[CURRENT]));
        assert!(holds(CURRENT, 999, &[]) && holds(CURRENT, 1060, &[]) && holds(CURRENT, 5000, &[CURRENT]));
        assert!(!holds(CURRENT, 1061, &[]));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn no_revision_that_stays_loses_a_file(names in prop::collection::vec("[a-f]{0,3}-?", 0..8), bytes in 0..70u64) {
            let inventory = cache(&names.iter().map(String::as_str).collect::<Vec<_>>());
            let plan = no_holds().plan(&inventory, bytes);
            for it in &inventory.revisions {
                let goes = plan.revisions.iter().any(|gone| gone.shelf == it.shelf);
                let is_whole = it.files.iter().all(|file| !plan.blobs.contains(file));
                prop_assert!((goes && !it.is_locked) || (!goes && is_whole));
            }
            prop_assert_eq!(plan.bytes, 10 * plan.blobs.len() as u64);
            prop_assert!(plan.bytes >= bytes.min(no_holds().plan(&inventory, u64::MAX).bytes));
        }
    }
}
