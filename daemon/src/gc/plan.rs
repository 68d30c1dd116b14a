//! Decides an eviction: what a node must keep, and which of the rest goes first. No I/O.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::SystemTime,
};

use modelcache_manifest::{Desired, Digest, FetchKey, InUse};
use modelcache_store::{
    ModelId,
    blob::Leased,
    model::{FileInfo, Inventory, Published, StoredRevision},
    space::Footprint,
};

use super::mounts::is_in_use;

/// An eviction for a download may free up to this share of the cache, even if less is needed.
const BATCH_PERCENT: u64 = 1;

/// Why a stored revision stays, or that it need not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    InUse,
    Assigned,
    /// It has been replaced, and goes only if nothing else makes enough room.
    Kept,
    /// It is of an assigned model, but this node was not chosen to hold it.
    Spare,
    Orphaned,
}

impl Usage {
    /// These names are public.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InUse => "InUse",
            Self::Assigned => "Assigned",
            Self::Kept => "Kept",
            Self::Spare => "Spare",
            Self::Orphaned => "Orphaned",
        }
    }
}

/// Everything that keeps files from eviction.
pub struct GcRoots {
    pub desired: Arc<Desired>,
    /// What pods mount. If that is unknown, every folder counts as mounted.
    pub in_use: Option<InUse>,
    /// What downloads are using.
    pub leased: Leased,
    /// Unless this is set, the latest pull of each source counts as assigned.
    pub drops_pulled: bool,
    /// If this is set, an assigned compile cache counts as a kept revision.
    pub drops_compile_caches: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub revisions: Vec<StoredRevision>,
    pub blobs: Vec<Digest>,
    pub partials: Vec<FetchKey>,
    /// The length of those files.
    pub bytes: u64,
    /// All that it was planned to free, with the bookkeeping.
    pub footprint: Footprint,
    /// The part of `bytes` that belongs to no revision.
    pub unreferenced_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Pressure {
    Low,
    /// The cache is full, so kept revisions may go.
    Full,
}

enum Candidate<'a> {
    Revision(&'a StoredRevision),
    /// A blob that belongs to no revision.
    Blob(Digest),
    Partial(FetchKey),
}

impl Candidate<'_> {
    /// The most that its eviction can free.
    fn most_bytes(&self, inventory: &Inventory, needed_blobs: &HashSet<&Digest>) -> u64 {
        let of_file = |file: &FileInfo| Footprint::of_file(file.bytes).bytes;
        match self {
            Self::Blob(blob) => of_file(&inventory.blobs[blob]),
            Self::Partial(key) => of_file(&inventory.partials[key]),
            Self::Revision(stored) => {
                let blobs = stored
                    .blobs
                    .iter()
                    .filter(|blob| !needed_blobs.contains(blob));
                let files = blobs.filter_map(|blob| inventory.blobs.get(blob));
                stored.footprint.bytes + files.map(of_file).sum::<u64>()
            }
        }
    }
}

impl GcRoots {
    /// Makes roots with no leases.
    pub fn new(desired: Arc<Desired>, in_use: Option<InUse>) -> Self {
        Self {
            desired,
            in_use,
            leased: Leased::default(),
            drops_pulled: false,
            drops_compile_caches: false,
        }
    }

    pub fn usage(&self, stored: &StoredRevision) -> Usage {
        let may_be_mounted = |published| {
            self.in_use
                .as_ref()
                .is_none_or(|in_use| is_in_use(published, in_use))
        };
        if stored.is_held || stored.published.as_ref().is_some_and(may_be_mounted) {
            return Usage::InUse;
        }

        let is_current = stored.published.as_ref().is_some_and(Published::is_current);
        let key = match &stored.model {
            ModelId::Assigned(key) => key,
            ModelId::Pulled(_) if is_current && !self.drops_pulled => return Usage::Assigned,
            ModelId::Pulled(_) => return Usage::Orphaned,
        };
        let Some(model) = self.desired.model(key) else {
            return Usage::Orphaned;
        };

        // The current folder of an unresolved model stays, since it may well be that model's.
        let is_unresolved = model.revisions.is_empty();
        let is_assigned = (is_unresolved && is_current)
            || model.protected.contains(&stored.name)
            || model.needs.keys().any(|pin| pin.revision() == stored.name);
        if is_assigned && self.drops_compile_caches && key.is_compile_cache() {
            Usage::Kept
        } else if is_assigned {
            Usage::Assigned
        } else if model.kept.contains(&stored.name) {
            Usage::Kept
        } else if model
            .all_revisions()
            .any(|revision| revision.pin.revision() == stored.name)
        {
            Usage::Spare
        } else {
            Usage::Orphaned
        }
    }

    pub fn keeps(&self, stored: &StoredRevision) -> bool {
        matches!(self.usage(stored), Usage::InUse | Usage::Assigned)
    }

    /// Takes the least recently used first, until `wanted` is free or nothing more may go. With
    /// [`Footprint::EVERYTHING`] it takes all that may go, even revisions that free no blob.
    ///
    /// Age alone decides. Spare and orphaned revisions, blobs of no revision and partial files are
    /// all in one list. Kept revisions stay.
    pub fn plan(&self, inventory: &Inventory, wanted: Footprint) -> Plan {
        self.plan_batch(inventory, wanted, 0, Pressure::Low)
    }

    /// Like [`Self::plan`], for a cache that is beyond its budget. Kept revisions go last.
    pub fn plan_excess(&self, inventory: &Inventory, excess: Footprint) -> Plan {
        self.plan_batch(inventory, excess, 0, Pressure::Full)
    }

    /// Plans room for a download. The plan is empty if the shortfall cannot be covered.
    ///
    /// Each eviction reads every record. So small copies go in batches, or a full cache would be
    /// read once for each small download.
    pub fn plan_room(&self, inventory: &Inventory, shortfall: Footprint) -> Plan {
        self.plan_all_or_nothing(inventory, shortfall, Pressure::Full)
    }

    /// Like [`Self::plan_room`], but kept revisions stay.
    pub fn plan_spare_room(&self, inventory: &Inventory, shortfall: Footprint) -> Plan {
        self.plan_all_or_nothing(inventory, shortfall, Pressure::Low)
    }

    fn plan_all_or_nothing(
        &self,
        inventory: &Inventory,
        shortfall: Footprint,
        pressure: Pressure,
    ) -> Plan {
        let batch_bytes = inventory.footprint().bytes / 100 * BATCH_PERCENT;
        let plan = self.plan_batch(inventory, shortfall, batch_bytes, pressure);
        if shortfall.is_zero() || !plan.footprint.covers(shortfall) {
            return Plan::default();
        }
        plan
    }

    /// Once `wanted` is free, it takes more only while the whole stays under `batch_bytes`.
    fn plan_batch(
        &self,
        inventory: &Inventory,
        wanted: Footprint,
        batch_bytes: u64,
        pressure: Pressure,
    ) -> Plan {
        let is_kept = |stored: &StoredRevision| self.usage(stored) == Usage::Kept;
        let (staying, evictable): (Vec<_>, Vec<_>) =
            inventory.revisions.iter().partition(|stored| {
                self.keeps(stored) || (pressure == Pressure::Low && is_kept(stored))
            });
        let needed_blobs: HashSet<_> = staying
            .iter()
            .flat_map(|stored| &stored.blobs)
            .chain(&self.leased.blobs)
            .collect();
        let mut references = HashMap::<Digest, usize>::new();
        for blob in inventory.revisions.iter().flat_map(|stored| &stored.blobs) {
            *references.entry(*blob).or_default() += 1;
        }

        let mut candidates = self.unreferenced_files(inventory, &references);
        for stored in evictable {
            if wanted.inodes > 0 || stored.blobs.iter().any(|blob| !needed_blobs.contains(blob)) {
                candidates.push((stored.last_used, Candidate::Revision(stored)));
            }
        }
        let goes_last = |candidate: &Candidate| match candidate {
            Candidate::Revision(stored) => is_kept(stored),
            _ => false,
        };
        candidates.sort_by_cached_key(|(last_used, candidate)| (goes_last(candidate), *last_used));

        let mut plan = Plan::default();
        for (_, candidate) in candidates {
            let bytes_with_it =
                plan.footprint.bytes + candidate.most_bytes(inventory, &needed_blobs);
            if plan.footprint.covers(wanted)
                && (bytes_with_it >= batch_bytes || goes_last(&candidate))
            {
                break;
            }
            match candidate {
                Candidate::Blob(blob) => {
                    plan.blobs.push(blob);
                    plan.add_unreferenced(&inventory.blobs[&blob]);
                }
                Candidate::Partial(key) => {
                    plan.partials.push(key);
                    plan.add_unreferenced(&inventory.partials[&key]);
                }
                Candidate::Revision(stored) => {
                    plan.revisions.push(stored.clone());
                    plan.footprint += stored.footprint;
                    for blob in stored
                        .blobs
                        .iter()
                        .filter(|blob| !needed_blobs.contains(blob))
                    {
                        let count = references.entry(*blob).or_default();
                        *count -= 1;
                        if *count == 0 {
                            plan.blobs.push(*blob);
                            if let Some(file) = inventory.blobs.get(blob) {
                                plan.add_file(file);
                            }
                        }
                    }
                }
            }
        }
        plan
    }

    /// The blobs and partial files that belong to no revision and no lease, with their dates.
    fn unreferenced_files<'a>(
        &self,
        inventory: &Inventory,
        references: &HashMap<Digest, usize>,
    ) -> Vec<(SystemTime, Candidate<'a>)> {
        let predates_leases = |file: &FileInfo| {
            self.leased
                .since
                .is_none_or(|since| file.changed_at < since)
        };
        let of_endpoint = inventory.endpoint_files.iter();
        let last_uses: HashMap<_, _> = of_endpoint
            .filter_map(|file| Some((file.blob?, file.last_used)))
            .collect();
        let mut candidates = Vec::new();
        for (blob, file) in &inventory.blobs {
            if references.contains_key(blob) || self.leased.blobs.contains(blob) {
                continue;
            }
            if let Some(last_used) = last_uses.get(blob) {
                candidates.push((*last_used, Candidate::Blob(*blob)));
            } else if predates_leases(file) {
                candidates.push((file.changed_at, Candidate::Blob(*blob)));
            }
        }
        for (key, file) in &inventory.partials {
            if !self.leased.keys.contains(key) && predates_leases(file) {
                candidates.push((file.changed_at, Candidate::Partial(*key)));
            }
        }
        candidates
    }
}

impl Plan {
    fn add_file(&mut self, file: &FileInfo) {
        self.bytes += file.bytes;
        self.footprint += Footprint::of_file(file.bytes);
    }

    fn add_unreferenced(&mut self, file: &FileInfo) {
        self.add_file(file);
        self.unreferenced_bytes += file.bytes;
    }

    pub fn is_empty(&self) -> bool {
        self.revisions.is_empty() && self.blobs.is_empty() && self.partials.is_empty()
    }

    /// The folders that the plan removes.
    pub fn folders(&self) -> impl Iterator<Item = &Published> {
        self.revisions
            .iter()
            .filter_map(|stored| stored.published.as_ref())
    }

    /// Takes a revision out of the plan, with its blobs.
    pub fn keep_revision(&mut self, stored: &StoredRevision, inventory: &Inventory) {
        self.revisions
            .retain(|other| other.model != stored.model || other.name != stored.name);
        self.keep_blobs(&stored.blobs, inventory);
    }

    /// Takes partial files out of the plan.
    pub fn keep_partials(&mut self, keys: &[FetchKey], inventory: &Inventory) {
        let keys: HashSet<_> = keys.iter().collect();
        for key in self.partials.extract_if(.., |key| keys.contains(key)) {
            let bytes = inventory.partials[&key].bytes;
            self.bytes -= bytes;
            self.unreferenced_bytes = self.unreferenced_bytes.saturating_sub(bytes);
        }
    }

    /// Takes blobs out of the plan.
    pub fn keep_blobs(&mut self, blobs: &[Digest], inventory: &Inventory) {
        let blobs: HashSet<_> = blobs.iter().collect();
        let kept: Vec<_> = self
            .blobs
            .extract_if(.., |blob| blobs.contains(blob))
            .collect();
        self.bytes -= inventory.bytes_of(&kept);
        self.unreferenced_bytes = self.unreferenced_bytes.min(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, time::Duration};

    use modelcache_manifest::{Assignment, Identity, ModelKey};
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// What this many blobs of ten bytes take.
    fn blobs(count: usize) -> Footprint {
        let bytes = Footprint::of_file(10).bytes * count as u64;
        Footprint { bytes, inodes: 0 }
    }

    fn no_roots() -> GcRoots {
        GcRoots::new(Arc::default(), Some(InUse::new()))
    }

    /// Makes a revision for each name, with a blob of ten bytes for each letter. Earlier revisions
    /// were used earlier, and one with a `-` is in use.
    fn cache(names: &[&str]) -> Inventory {
        let mut inventory = Inventory::default();
        for (index, name) in names.iter().enumerate().rev() {
            let blobs: BTreeSet<_> = name.matches(char::is_alphabetic).map(Digest::of).collect();
            for blob in &blobs {
                inventory.blobs.insert(
                    *blob,
                    FileInfo {
                        bytes: 10,
                        changed_at: at(0),
                    },
                );
            }
            inventory.revisions.push(StoredRevision {
                model: ModelId::Assigned(ModelKey::parse("", &format!("m{index}")).unwrap()),
                name: name.to_string(),
                revision: None,
                published: None,
                blobs: blobs.into_iter().collect(),
                footprint: Footprint::default(),
                last_used: at(index as u64),
                is_held: name.contains('-'),
            });
        }
        inventory
    }

    #[test]
    fn the_oldest_goes_first_and_a_shared_file_is_free_only_with_its_last_user() {
        let inodes = Footprint {
            bytes: 0,
            inodes: 3,
        };
        let table: [(&[&str], Footprint, &str, u64); 5] = [
            (&["a-", "b", "c", "d"], blobs(2), "b c", 20),
            (&["a-", "b", "c", "d"], inodes, "b c", 20),
            (&["ab", "bc", "d"], blobs(2), "ab bc", 30),
            (&["a", "b", "a-"], blobs(9), "b", 10),
            (&["a", "b", "a-"], Footprint::EVERYTHING, "a b", 10),
        ];
        for (names, wanted, evicted, freed_bytes) in table {
            let plan = no_roots().plan(&cache(names), wanted);
            let planned: Vec<_> = plan
                .revisions
                .iter()
                .map(|stored| stored.name.as_str())
                .collect();
            assert_eq!(planned.join(" "), evicted);
            assert_eq!(plan.bytes, freed_bytes);
        }
    }

    #[test]
    fn small_copies_go_in_a_batch_but_a_large_one_only_when_it_is_needed() {
        let mut inventory = cache(&["a", "b", "c", "d", "e", "f", "z-"]);
        let mut evicted = |resized: &str, bytes: u64, shortfall: Footprint| {
            inventory.blobs.get_mut(&Digest::of(resized)).unwrap().bytes = bytes;
            let plan = no_roots().plan_room(&inventory, shortfall);
            let names = plan.revisions.iter().map(|stored| stored.name.as_str());
            names.collect::<String>()
        };
        assert_eq!(evicted("z", 10, blobs(1)), "a");
        assert_eq!(evicted("z", blobs(450).bytes, blobs(1)), "abcd");
        assert_eq!(evicted("z", blobs(450).bytes, blobs(0)), "");
        assert_eq!(evicted("z", blobs(450).bytes, blobs(7)), "");
        assert_eq!(evicted("c", blobs(9).bytes, blobs(1)), "ab");
        assert_eq!(evicted("c", blobs(9).bytes, blobs(3)), "abc");
    }

    #[test]
    fn no_folder_goes_while_it_is_unknown_what_pods_mount() {
        let mut inventory = cache(&["a"]);
        let stored = &mut inventory.revisions[0];
        stored.published = Some(Published {
            model: stored.model.clone(),
            revision: stored.name.clone(),
            folder: Default::default(),
            links: Vec::new(),
            last_current: at(0),
        });
        assert_eq!(no_roots().plan(&inventory, Footprint::EVERYTHING).bytes, 10);
        assert_eq!(
            GcRoots::new(Arc::default(), None)
                .plan(&inventory, Footprint::EVERYTHING)
                .bytes,
            0
        );
    }

    #[test]
    fn a_download_keeps_what_it_has_leased_and_what_has_changed_since_it_began() {
        let key = |name| FetchKey(Digest::of(name));
        let mut inventory = cache(&["ab"]);
        for (name, seconds) in [("abandoned", 5), ("leased", 5), ("young", 50)] {
            let file = FileInfo {
                bytes: 1,
                changed_at: at(seconds),
            };
            inventory.blobs.insert(Digest::of(name), file);
            inventory.partials.insert(key(name), file);
        }
        let leased = Leased {
            keys: [key("leased")].into(),
            blobs: ["a", "leased"].map(Digest::of).into(),
            since: Some(at(20)),
        };

        let mut plan = GcRoots {
            leased,
            ..no_roots()
        }
        .plan(&inventory, Footprint::EVERYTHING);
        assert_eq!(plan.blobs, ["b", "abandoned"].map(Digest::of));
        assert_eq!(plan.partials, [key("abandoned")]);
        assert_eq!(plan.bytes, 12);

        // A partial file that another process has locked frees nothing.
        plan.keep_partials(&[key("abandoned")], &inventory);
        assert_eq!(plan.bytes, 11);
        assert_eq!(plan.unreferenced_bytes, 1);
    }

    #[test]
    fn a_revision_that_stays_after_all_keeps_the_blobs_that_it_shares() {
        let inventory = cache(&["ab", "bc"]);
        let mut plan = no_roots().plan(&inventory, Footprint::EVERYTHING);
        plan.keep_revision(&plan.revisions[0].clone(), &inventory);
        assert_eq!(plan.revisions[0].name, "bc");
        assert_eq!(plan.blobs, [Digest::of("c")]);
        assert_eq!(plan.bytes, 10);
    }

    proptest! {
        #![proptest_config(Config {
            cases: 500,
            rng_seed: RngSeed::Fixed(7070),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn no_revision_that_stays_loses_a_file(
            names in prop::collection::vec("[a-f]{0,3}-?", 0..8),
            wanted in 0..7usize,
        ) {
            let inventory = cache(&names.iter().map(String::as_str).collect::<Vec<_>>());
            let plan = no_roots().plan(&inventory, blobs(wanted));
            for stored in &inventory.revisions {
                if plan.revisions.iter().any(|evicted| evicted.model == stored.model) {
                    prop_assert!(!stored.is_held);
                } else {
                    prop_assert!(stored.blobs.iter().all(|blob| !plan.blobs.contains(blob)));
                }
            }
            prop_assert_eq!(plan.bytes, 10 * plan.blobs.len() as u64);
            let most = no_roots().plan(&inventory, Footprint::EVERYTHING).blobs.len();
            prop_assert!(plan.blobs.len() >= wanted.min(most));
        }
    }

    #[test]
    fn a_kept_revision_goes_last_and_only_for_room() {
        let inventory = cache(&["a", "b"]);
        let mut model = Assignment::new(ModelKey::parse("", "m0").unwrap(), Identity::malformed());
        model.kept = vec!["a".into()];
        let roots = GcRoots::new(
            Arc::new(Desired {
                epoch: 0,
                models: vec![model],
            }),
            Some(InUse::new()),
        );
        let names =
            |plan: Plan| String::from_iter(plan.revisions.into_iter().map(|stored| stored.name));
        assert_eq!(names(roots.plan(&inventory, Footprint::EVERYTHING)), "b");
        assert_eq!(names(roots.plan_room(&inventory, blobs(1))), "b");
        assert_eq!(names(roots.plan_room(&inventory, blobs(2))), "ba");
        assert_eq!(names(roots.plan_excess(&inventory, blobs(2))), "ba");
    }
}
