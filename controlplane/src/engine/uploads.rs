//! Grants the right to upload, and makes what a daemon has received a model's target revision.
//!
//! Grants live in memory. After a change of leader, a caller gets a new one and sends nothing
//! twice.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use modelcache_manifest::{
    Digest, Error, NodeName, Offer, Pin, Reason, Request, Result, Revision, Scope, compile_cache,
};

use super::{
    Engine,
    entry::{ModelEntry, ModelSnapshot, Uploaded},
};
use crate::policy::{member::Member, rollout::Resolution, uploads};

/// A further grant for the same model takes the place of the oldest.
const MAX_GRANTS: usize = 16;
const STORE_WAIT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Grants(VecDeque<Grant>);

struct Grant {
    secret_hash: Digest,
    node: NodeName,
    /// The model's resolution key. The grant is void once the spec asks for other files.
    key: Option<Digest>,
    issued_at: Instant,
    stage: Stage,
    /// The size of the upload, if the node had room for it.
    fitting_bytes: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Issued,
    Open,
}

impl Stage {
    /// How long after its issue a grant is good in this stage.
    fn lifetime(self) -> Duration {
        match self {
            Self::Issued => Duration::from_secs(120),
            Self::Open => Duration::from_secs(7 * 24 * 3600),
        }
    }
}

impl Grants {
    /// What an interrupted upload has sent takes up room, but is not needed a second time.
    fn has_room(&self, member: &Member, bytes: u64) -> bool {
        let had_room =
            |grant: &Grant| grant.node == member.name && grant.fitting_bytes == Some(bytes);
        member.free_bytes.is_none_or(|free| free > bytes) || self.0.iter().any(had_room)
    }
}

/// What a daemon shows of a grant.
pub struct Bearer<'a> {
    pub secret: &'a str,
    /// It is `None` for a daemon that may speak for any node.
    pub node: Option<NodeName>,
}

/// An offer that fits its model.
pub(super) struct Accepted {
    pub request: Request,
    pub pin: Pin,
}

/// It is transient, so that an honest caller asks for a new grant.
pub fn no_grant() -> Error {
    let message = "the grant for this upload is unknown, used or out of date; upload again";
    Error::new(Reason::ControlPlaneUnavailable, message)
}

/// A random value that cannot be guessed.
pub fn new_secret() -> String {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    Digest(random.expect("the system has random numbers").expose()).to_string()
}

impl ModelSnapshot {
    /// A compile cache has a scope of its own, so that another ServiceAccount of its namespace
    /// cannot get the archive by offering its digest.
    pub fn upload_scope(&self) -> Scope {
        let key = &self.model.key;
        if key.is_compile_cache() {
            return Scope::new(&key.to_string(), &self.model.uid);
        }
        Scope::new(key.namespace.as_str(), &self.placement.tenant)
    }

    pub(super) fn accept(&self, offer: &Offer) -> Result<Accepted> {
        let request = self.upload_request()?;
        offer.check_against(&request)?;
        if self.model.key.is_compile_cache() {
            compile_cache::check_offer(offer)?;
        }
        let pin = offer.pin(self.upload_scope(), &request.identity())?;
        uploads::check_would_serve(&self.model, &Revision::new(&request, &pin))?;
        Ok(Accepted { request, pin })
    }

    fn upload_request(&self) -> Result<Request> {
        self.check_readable()?;
        if self.model.spec.writer.is_some() {
            return Err(Error::invalid(
                "a writer makes its files; drop the writer, or give another --name",
            ));
        }

        if self.model.key.is_compile_cache() && self.status.rollout.target().is_some() {
            let message = "another pod has uploaded its archive first";
            return Err(Error::new(Reason::SourceChanged, message));
        }

        self.model.spec.request()
    }
}

impl ModelEntry {
    /// Opens a grant that is in this stage, and returns the node that it is for.
    fn redeem(&self, bearer: &Bearer, stage: Stage) -> Result<NodeName> {
        let key = self.snapshot().model.resolution_key();
        let secret_hash = Digest::of(bearer.secret);
        let mut grants = self.grants.lock().unwrap();
        let found = grants.0.iter_mut().find(|grant| {
            grant.secret_hash == secret_hash
                && bearer.node.as_ref().is_none_or(|node| *node == grant.node)
                && grant.key == key
                && grant.stage == stage
                && grant.issued_at.elapsed() < stage.lifetime()
        });

        let grant = found.ok_or_else(no_grant)?;
        grant.stage = Stage::Open;
        Ok(grant.node.clone())
    }

    pub fn open_upload(&self, bearer: &Bearer) -> Result<()> {
        self.redeem(bearer, Stage::Issued).map(drop)
    }

    pub fn check_upload_is_open(&self, bearer: &Bearer) -> Result<()> {
        self.redeem(bearer, Stage::Open).map(drop)
    }
}

impl Engine {
    /// Returns the grant's secret, and the node that it is for.
    pub fn grant_upload(
        &self,
        entry: &ModelEntry,
        bytes: u64,
        only_node: Option<&NodeName>,
    ) -> Result<(String, Member)> {
        let snapshot = entry.snapshot();
        snapshot.upload_request()?;
        let ModelSnapshot {
            model,
            placement,
            status,
            ..
        } = &*snapshot;

        let mut members = self.nodes.members(&model.key, placement);
        members.retain(|member| !placement.former_groups.contains(&member.group));
        if let Some(node) = only_node {
            members.retain(|member| member.name == *node);
            if members.is_empty() {
                return Err(Error::invalid(format!(
                    "{node} is no live node of its groups; give another --node"
                )));
            }
        }
        let mut grants = entry.grants.lock().unwrap();
        let has_room = |member: &Member| grants.has_room(member, bytes);
        let Some(receiver) = uploads::receiver(&model.key, &status.rollout, &members, has_room)
        else {
            let message = format!(
                "no daemon of {} is connected to receive it; check the group's name, or start a \
                 node",
                model.spec.node_groups.join(" or ")
            );
            let reason = if members.is_empty() {
                Reason::UnknownGroup
            } else {
                Reason::ControlPlaneUnavailable
            };
            return Err(placement
                .obstacle
                .clone()
                .unwrap_or(Error::new(reason, message)));
        };

        let secret = new_secret();
        let fitting_bytes = has_room(receiver).then_some(bytes);
        grants.0.push_front(Grant {
            secret_hash: Digest::of(&secret),
            node: receiver.name.clone(),
            key: model.resolution_key(),
            issued_at: Instant::now(),
            stage: Stage::Issued,
            fitting_bytes,
        });
        grants.0.truncate(MAX_GRANTS);
        Ok((secret, receiver.clone()))
    }

    pub async fn check_offer(&self, entry: &ModelEntry, offer: &Offer) -> Result<()> {
        self.sources.accept(entry, offer).await.map(drop)
    }

    /// Returns once the revision is the stored target of the model.
    pub async fn commit_upload(
        &self,
        entry: &ModelEntry,
        bearer: &Bearer<'_>,
        offer: &Offer,
    ) -> Result<()> {
        let _turn = entry.committing.lock().await;
        let snapshot = entry.snapshot();
        let receiver = entry.redeem(bearer, Stage::Open)?;
        let resolution = self.sources.store(entry, offer).await?;

        let Resolution { key, revision, .. } = resolution.clone();
        entry.deliver_upload(Uploaded {
            resolution,
            receiver,
        });
        let is_stored = |snapshot: &ModelSnapshot| {
            let rollout = &snapshot.status.rollout;
            rollout.resolved_for == Some(key)
                && rollout
                    .target()
                    .is_some_and(|target| target.pin == revision.pin)
        };
        let latest = self
            .models
            .wait_for(&snapshot.model, STORE_WAIT, is_stored)
            .await;
        if !latest.is_some_and(|latest| is_stored(&latest)) {
            let message = "the files have arrived, but the model's status does not have them yet; \
                           upload again";
            return Err(Error::new(Reason::ControlPlaneUnavailable, message));
        }

        let mut grants = entry.grants.lock().unwrap();
        let secret_hash = Digest::of(bearer.secret);
        grants.0.retain(|grant| grant.secret_hash != secret_hash);
        if offer.original.is_some() {
            // A Job that still reads the model's volume must not replace the import.
            grants.0.clear();
            drop(grants);

            // The namespace's other models may have been waiting for it.
            let others = self
                .models
                .entries_in(&snapshot.model.key.namespace)
                .into_iter();
            others
                .filter(|other| other.snapshot().assignment.error.is_some())
                .for_each(|other| other.retry_now());
        }

        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{ModelKey, PinId, ReplicaReport, ReplicaState};

    use super::*;

    #[test]
    fn a_node_still_has_room_for_the_upload_that_has_filled_it() {
        let key = ModelKey::parse("", "m").unwrap();
        let report = ReplicaReport::new(key, PinId(Digest::of("")), ReplicaState::Ready, 0, 0);
        let node = Member {
            free_bytes: Some(90),
            ..Member::reporting("a".parse().unwrap(), report)
        };
        let after_grant = |fitting_bytes| {
            Grants(VecDeque::from([Grant {
                secret_hash: Digest::of(""),
                node: node.name.clone(),
                key: None,
                issued_at: Instant::now(),
                stage: Stage::Open,
                fitting_bytes,
            }]))
        };
        assert!(after_grant(Some(100)).has_room(&node, 100));
        assert!(!after_grant(Some(100)).has_room(&node, 200));
        assert!(!after_grant(None).has_room(&node, 100));
    }
}
