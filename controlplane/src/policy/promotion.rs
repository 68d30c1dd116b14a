//! Decides when the target revision begins to serve. Each group is promoted on its own.
//!
//! A group waits for all of its healthy nodes. It leaves out cordoned nodes, and as many sick ones
//! as the model's threshold allows.

use std::collections::{BTreeMap, BTreeSet};

use modelcache_manifest::{Name, PinId, Revision};

use super::{member::Member, placement::Placement, rollout::was_ever_complete, verdicts};
use crate::model::{Promotion, Rollout};

const MAX_PROMOTIONS: usize = 64;

pub struct Promoter<'a> {
    pub members: &'a [Member],
    pub placement: &'a Placement,
    /// The percentage of a group's nodes that must have the target.
    pub threshold: u32,
    /// In seconds since 1970.
    pub now: u64,
}

impl Promoter<'_> {
    pub fn promote(&self, rollout: &mut Rollout) {
        if rollout.next.is_none() && rollout.by_group.is_empty() {
            return;
        }
        let is_allowed = |target: &&Revision| {
            verdicts::may_promote(rollout, target, self.placement, self.members)
        };
        let Some(target) = rollout.target().filter(is_allowed).map(|target| target.pin) else {
            return;
        };
        // A revision that no node ever completed has no readers to protect.
        let mut serving = rollout.serving.iter();
        if rollout.by_group.is_empty()
            && !serving.any(|serving| was_ever_complete(serving, self.members))
        {
            return self.promote_everywhere(rollout, target);
        }

        let holders = self.holders_by_group();
        if holders.is_empty() {
            // The nodes of a group that is unusable or down hold only the old revision.
            let is_vacant = self.placement.obstacle.is_some() || self.placement.vacancy.is_some();
            if !(self.members.is_empty() && is_vacant) {
                self.promote_everywhere(rollout, target);
            }
            return;
        }

        let serves_target = |group: &Name| {
            rollout
                .serving_in(group)
                .is_some_and(|serving| serving.pin == target)
        };
        let is_due =
            |group: &&Name| serves_target(group) || self.has_arrived(target, &holders[*group]);
        let due: BTreeSet<_> = holders.keys().copied().filter(is_due).collect();
        if due.len() == holders.len() {
            self.promote_everywhere(rollout, target);
        } else if !due.is_empty() {
            // A group in which no node should hold the model follows the first of the others.
            let empty = self
                .placement
                .groups
                .keys()
                .filter(|group| !holders.contains_key(group));
            let groups = due
                .into_iter()
                .chain(empty)
                .filter(|group| !serves_target(group))
                .cloned()
                .collect();
            self.promote_groups(rollout, target, groups);
        }
    }

    /// The members that should hold the model.
    fn holders_by_group(&self) -> BTreeMap<&Name, Vec<&Member>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for member in self.members.iter().filter(|member| member.is_wanted) {
            groups.entry(&member.group).or_default().push(member);
        }
        groups
    }

    /// Whether enough of one group's holders have the target.
    fn has_arrived(&self, target: PinId, holders: &[&Member]) -> bool {
        let mut counted = holders.to_vec();
        if counted.iter().any(|member| !member.is_cordoned) {
            counted.retain(|member| !member.is_cordoned);
        }
        let behind: Vec<_> = counted
            .iter()
            .filter(|member| !member.has(target))
            .collect();
        let percent_allowed = 100_u32.saturating_sub(self.threshold) as usize;
        let allowed = (counted.len() * percent_allowed)
            .div_ceil(100)
            .min(counted.len() - 1);
        behind.len() <= allowed
            && behind
                .iter()
                .all(|member| member.is_sick || member.failure(target).is_some())
    }

    fn promote_groups(&self, rollout: &mut Rollout, target: PinId, groups: BTreeSet<Name>) {
        if groups.is_empty() {
            return;
        }
        for group in &groups {
            if rollout.next.is_some() {
                rollout.by_group.insert(group.clone(), target);
            } else {
                rollout.by_group.remove(group);
            }
        }
        self.record(rollout, target, groups);
    }

    fn promote_everywhere(&self, rollout: &mut Rollout, target: PinId) {
        self.record(rollout, target, BTreeSet::new());

        if let Some(next) = rollout.next.take()
            && let Some(replaced) = rollout.serving.replace(next)
        {
            rollout.earlier.insert(0, replaced);
        }
        // What served in some groups only is newer than what served in the others.
        let by_group = std::mem::take(&mut rollout.by_group);
        rollout
            .earlier
            .sort_by_key(|revision| !by_group.values().any(|pin| *pin == revision.pin));
    }

    /// Until a revision has been complete, pods mount the first link, and need no record.
    fn record(&self, rollout: &mut Rollout, pin: PinId, groups: BTreeSet<Name>) {
        if rollout.first.is_none() {
            return;
        }
        if rollout.promotions.is_empty()
            && let Some(serving) = &rollout.serving
        {
            rollout.promotions.push(Promotion {
                pin: serving.pin,
                at: 0,
                groups: BTreeSet::new(),
            });
        }
        rollout.promotions.insert(
            0,
            Promotion {
                pin,
                at: self.now,
                groups,
            },
        );
        rollout.promotions.truncate(MAX_PROMOTIONS);
    }
}
