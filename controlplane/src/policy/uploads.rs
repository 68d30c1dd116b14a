//! Decisions about uploaded revisions. Those have no origin, so their copies are all there is.

use std::collections::BTreeSet;

use modelcache_manifest::{
    Digest, Error, Match, ModelKey, Name, NodeName, PinId, Reason, Request, Result, Revision,
    Source,
};

use super::{condition::name_some, member::Member, placement::Placement};
use crate::model::{Model, Rollout, Spec};

/// With this many copies, a revision survives the loss of any one node.
const SAFE_COPIES: usize = 2;

/// Chooses the node that receives an upload.
///
/// A node that has the last revision lacks only what has changed. The choice is otherwise the same
/// each time, so that an interrupted upload finds what it has sent.
pub fn receiver<'a>(
    model: &ModelKey,
    rollout: &Rollout,
    members: &'a [Member],
    has_room: impl Fn(&Member) -> bool,
) -> Option<&'a Member> {
    members
        .iter()
        .filter(|member| member.is_connected)
        .max_by_key(|member| {
            let has = |revision: &Revision| member.has(revision.pin);
            (
                !member.is_cordoned,
                rollout.revisions().any(has),
                has_room(member),
                Digest::of_fields([&model.to_string(), member.name.as_str()]),
            )
        })
}

/// How many nodes of each group hold a model that asks for `copies`. A group in which no node can
/// hold it adds nothing to its safety.
pub fn copies_per_group(
    copies: u32,
    rollout: &Rollout,
    members: &[Member],
    can_hold: impl Fn(&Member) -> bool,
) -> u32 {
    if live_uploads(rollout).next().is_none() {
        return copies;
    }

    let able = members.iter().filter(|member| can_hold(member));
    let groups: BTreeSet<_> = able.map(|member| &member.group).collect();
    copies.max(SAFE_COPIES.div_ceil(groups.len().max(1)) as u32)
}

/// The uploaded revisions that serve somewhere, or are about to.
fn live_uploads(rollout: &Rollout) -> impl Iterator<Item = &Revision> {
    let in_groups = rollout
        .by_group
        .values()
        .filter_map(|pin| rollout.revision(*pin));
    rollout
        .revisions()
        .chain(in_groups)
        .filter(|revision| revision.is_uploaded)
}

/// The last upload, while `spec.revision` names another. The model returns to it afterwards.
pub fn awaiting_return(rollout: &Rollout) -> Option<PinId> {
    rollout
        .last_upload
        .filter(|_| rollout.resolved_version.is_some())
}

fn holders_with<'a>(
    revision: &Revision,
    members: &'a [Member],
) -> impl Iterator<Item = &'a Member> + use<'a> {
    let pin = revision.pin;
    members
        .iter()
        .filter(move |member| member.is_wanted && member.is_connected && member.has(pin))
}

/// The names of the revisions that no node may evict.
///
/// A spare copy of a live revision may go once enough holders have it. Nodes do not report their
/// replaced revisions, so all copies of those stay for as long as the model keeps them.
pub fn protected(spec: &Spec, rollout: &Rollout, members: &[Member]) -> Vec<String> {
    let is_scarce = |revision: &&Revision| {
        spec.copies.is_none() || holders_with(revision, members).count() < SAFE_COPIES
    };
    let put_aside = awaiting_return(rollout).and_then(|pin| rollout.revision(pin));
    let replaced = rollout
        .kept(spec)
        .chain(put_aside)
        .filter(|revision| revision.is_uploaded);
    let names: BTreeSet<_> = live_uploads(rollout)
        .filter(is_scarce)
        .chain(replaced)
        .map(|revision| revision.pin.revision())
        .collect();
    names.into_iter().collect()
}

/// Decides [`Rollout::keeping_groups`].
pub fn keeping_groups(
    rollout: &Rollout,
    placement: &Placement,
    members: &[Member],
) -> BTreeSet<Name> {
    if live_uploads(rollout).next().is_none() {
        return BTreeSet::new();
    }

    let is_safe = live_uploads(rollout)
        .all(|revision| holders_with(revision, members).count() >= SAFE_COPIES);
    let groups = placement.groups.keys();
    groups
        .filter(|group| !is_safe || !placement.former_groups.contains(group))
        .cloned()
        .collect()
}

/// Adds the groups that the spec no longer names, but that still keep the model's uploads.
pub fn with_former_groups(mut placement: Placement, model: &Model, rollout: &Rollout) -> Placement {
    let named = model.spec.groups().unwrap_or_default();
    for group in rollout.keeping_groups.difference(&named) {
        placement.groups.insert(group.clone(), BTreeSet::new());
        placement.former_groups.insert(group.clone());
    }

    placement
}

/// A node that is only restarting still counts as having its copy.
fn is_gone(member: &Member) -> bool {
    !member.is_connected && member.is_sick
}

fn nodes_with(pin: PinId, members: &[Member]) -> Vec<&NodeName> {
    let having = members
        .iter()
        .filter(|member| !is_gone(member) && member.has(pin));
    having.map(|member| &member.name).collect()
}

/// Whether a node that lacks the revision may be about to report it.
fn may_come(pin: PinId, members: &[Member]) -> bool {
    members
        .iter()
        .filter(|member| !is_gone(member) && !member.has(pin))
        .any(|member| {
            let is_unheard = !member.is_connected && member.replicas.is_empty();
            is_unheard || (member.is_connected && member.is_wanted && member.failure(pin).is_none())
        })
}

/// Says what to do if no node has the revision any more.
pub fn loss(revision: &Revision, members: &[Member]) -> Option<Error> {
    let pin = revision.pin;
    if !revision.is_uploaded || !nodes_with(pin, members).is_empty() || may_come(pin, members) {
        return None;
    }

    let mut remedy = match revision.identity.source.parse() {
        Ok(Source::Push(_)) => "push it again".to_owned(),
        Ok(Source::Volume(_)) => "refresh the model, to read the volume again".into(),
        _ => "import it again, or refresh the model if its source is in reach".into(),
    };
    let silent = name_some(
        members
            .iter()
            .filter(|member| member.has(pin))
            .map(|member| &member.name),
    );
    if !silent.is_empty() {
        remedy += &format!(", or bring back {silent}");
    }

    let message = format!(
        "no node has revision {} any more, and it was uploaded; {remedy}",
        pin.revision()
    );
    Some(Error::new(Reason::UploadLost, message))
}

/// Warns of a live revision that has one copy, and no second on its way.
pub fn risk(rollout: &Rollout, members: &[Member]) -> Option<Error> {
    live_uploads(rollout).find_map(|revision| {
        let [node] = nodes_with(revision.pin, members)[..] else {
            return loss(revision, members);
        };
        if may_come(revision.pin, members) {
            return None;
        }

        let message = format!(
            "only {node} has revision {}, which has no origin; add a node to its groups or mend \
             one, and keep the files until then",
            revision.pin.revision()
        );
        Some(Error::new(Reason::SingleCopy, message))
    })
}

/// Whether another model's import may answer for this one. A model that has its source from the
/// origin takes none unless its spec names a revision, since the import may be older.
pub fn may_take_an_import(model: &Model, request: &Request, rollout: &Rollout) -> bool {
    let is_from_origin = |target: &Revision| {
        !target.is_uploaded
            && request.matches(&target.identity, target.commit.as_deref()) == Match::Exact
    };
    let names_a_revision = matches!(model.spec.wanted_version(), Ok(Some(_)));
    !request.source.is_sent_by_a_caller()
        && (names_a_revision || !rollout.target().is_some_and(is_from_origin))
}

/// Refuses a revision that the model would not serve.
pub fn check_would_serve(model: &Model, offered: &Revision) -> Result<()> {
    let name = offered.pin.revision();
    match model.spec.wanted_version()? {
        Some(version) if !offered.has_version(&version) => Err(Error::invalid(format!(
            "its spec holds it to revision {version}, and this is {name}; remove spec.revision"
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{ReplicaReport, ReplicaState, Request, Verification};

    use super::*;

    fn upload(name: &str) -> Revision {
        Revision {
            pin: PinId(Digest::of(name)),
            seal: Some(modelcache_manifest::SealId(Digest::of(name))),
            identity: Request::parse("push://m", &[], &[], "").unwrap().identity(),
            commit: None,
            bytes: 10,
            files: 1,
            verification: Verification::Verified,
            checksums: Default::default(),
            is_uploaded: true,
        }
    }

    fn serving() -> Rollout {
        Rollout {
            serving: Some(upload("v2")),
            earlier: vec![upload("v1"), upload("v0")],
            ..Rollout::default()
        }
    }

    fn key() -> ModelKey {
        ModelKey::parse("", "m").unwrap()
    }

    fn node(name: &str, state: ReplicaState) -> Member {
        Member::reporting(
            name.parse().unwrap(),
            ReplicaReport::new(key(), upload("v2").pin, state, 0, 10),
        )
    }

    fn ready(name: &str) -> Member {
        node(name, ReplicaState::Ready)
    }

    fn failed(name: &str) -> Member {
        node(
            name,
            ReplicaState::Failed(Error::new(Reason::OriginUnavailable, "")),
        )
    }

    fn gone(name: &str) -> Member {
        Member {
            is_connected: false,
            is_sick: true,
            ..ready(name)
        }
    }

    #[test]
    fn the_risk_follows_the_copies_that_are_left() {
        let restarting = Member {
            is_connected: false,
            ..ready("b")
        };
        for (members, expected) in [
            (vec![ready("a"), ready("b")], None),
            (vec![ready("a"), restarting], None),
            (vec![ready("a"), node("b", ReplicaState::Fetching)], None),
            (vec![ready("a")], Some(Reason::SingleCopy)),
            (vec![ready("a"), gone("b")], Some(Reason::SingleCopy)),
            (vec![ready("a"), failed("b")], Some(Reason::SingleCopy)),
            (vec![failed("a"), gone("b")], Some(Reason::UploadLost)),
            (vec![], Some(Reason::UploadLost)),
        ] {
            assert_eq!(
                risk(&serving(), &members).map(|error| error.reason),
                expected,
                "{members:?}"
            );
        }
    }

    #[test]
    fn a_spare_copy_stays_until_two_holders_have_it_and_a_kept_one_stays_anyway() {
        let spec = Spec {
            copies: Some(1),
            ..Spec::default()
        };
        let spare = Member {
            is_wanted: false,
            ..ready("c")
        };
        let names = |members: &[Member]| BTreeSet::from_iter(protected(&spec, &serving(), members));
        let [live, kept] = ["v2", "v1"].map(|name| upload(name).pin.revision());

        assert_eq!(
            names(&[ready("a"), failed("b"), spare.clone()]),
            [live, kept.clone()].into()
        );
        assert_eq!(names(&[ready("a"), ready("b"), spare]), [kept].into());
    }

    #[test]
    fn an_upload_has_two_holders_in_all() {
        let elsewhere = Member {
            group: "h".parse().unwrap(),
            ..ready("b")
        };
        let lost = Member {
            is_lost: true,
            ..elsewhere.clone()
        };
        let copies = |rollout: Rollout, other: Member| {
            copies_per_group(0, &rollout, &[ready("a"), other], |member| !member.is_lost)
        };
        assert_eq!(copies(serving(), ready("b")), 2);
        assert_eq!(copies(serving(), elsewhere), 1);
        assert_eq!(copies(serving(), lost), 2);
        assert_eq!(copies(Rollout::default(), ready("b")), 0);
    }

    #[test]
    fn the_receiver_has_the_last_revision_if_any_node_does() {
        for name in ["a", "b", "c"] {
            let members = ["a", "b", "c"].map(|other| {
                if other == name {
                    ready(other)
                } else {
                    failed(other)
                }
            });
            let chosen = receiver(&key(), &serving(), &members, |_| true).unwrap();
            assert_eq!(chosen.name.as_str(), name);
        }
    }
}
