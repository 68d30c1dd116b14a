//! What the daemons' Hub endpoints share, so that the cluster asks the Hub once.
//!
//! The control plane asks the Hub only what needs no token, since it is never sent a caller's. It
//! also knows which nodes have a file: from `directory`, and for models from `declared`.
//!
//! A new leader starts with nothing. Daemons keep their own answers, and report their files again.

mod declared;
mod directory;

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_manifest::{Digest, Error, FetchKey, Name, NodeName, Peer, Reason, Result, Supply};
use modelcache_origin::mirror::{Answer, Dated, Memo, Query, Repo, Terms, Upstream};
use tokio::sync::Semaphore;

use self::{
    declared::DeclaredFiles,
    directory::{Directory, Holder},
};
use super::{Engine, nodes::Node};
use crate::policy::hub_files;

/// It is shorter than a daemon's own patience.
const PATIENCE: Duration = Duration::from_secs(2);
/// Of the nodes that download one file, this many are known to later ones.
const MAX_DOWNLOADERS: usize = 64;
/// The encoded answers that are on their way to daemons may take this much memory.
const MAX_SENT_BYTES: usize = 128 << 20;

pub struct HubService {
    pub upstream: Upstream,
    /// It has a permit for each byte of [`MAX_SENT_BYTES`].
    pub sending: Arc<Semaphore>,
    memo: Memo,
    directory: Mutex<Directory>,
    declared: DeclaredFiles,
    /// It signs the grants.
    secret: Digest,
}

/// A file that a node's endpoint needs.
pub struct WantedFile {
    pub key: FetchKey,
    pub repo: Repo,
    pub commit: String,
    pub path: String,
    pub is_public: bool,
    pub is_downloading: bool,
    pub unusable_peers: BTreeSet<String>,
}

pub struct Location {
    pub supply: Supply,
    pub grant: Digest,
}

impl HubService {
    pub fn new(upstream: Upstream) -> Self {
        Self {
            upstream,
            sending: Semaphore::new(MAX_SENT_BYTES).into(),
            memo: Memo::default(),
            directory: Mutex::default(),
            declared: DeclaredFiles::default(),
            secret: Digest::of(super::uploads::new_secret()),
        }
    }

    pub async fn ask(&self, query: &Query, max_age: Duration) -> Result<Dated> {
        self.ask_on_terms(query, max_age, false).await
    }

    /// With `has_fallback`, it does not wait long for the Hub.
    async fn ask_on_terms(
        &self,
        query: &Query,
        max_age: Duration,
        has_fallback: bool,
    ) -> Result<Dated> {
        let terms = Terms {
            max_age,
            max_stale: Duration::MAX,
            patience: PATIENCE,
            has_fallback,
        };
        let upstream = self.upstream.clone();
        let asked = query.clone();
        let fetch = async move { upstream.ask(&asked, None).await.map(Dated::now) };
        self.memo.get(query, None, terms, fetch).await
    }

    /// Whether the Hub lists the file in a public repository.
    async fn is_public(&self, file: &WantedFile) -> bool {
        let ask = async |query: Query| self.ask_on_terms(&query, Duration::MAX, true).await.ok();
        let description = ask(file.repo.info(&file.commit)).await;
        let listing = match description.as_ref().map(|dated| &*dated.answer) {
            Some(Answer::Info(info)) if info.is_public => file.repo.listing_with(info, &file.path),
            _ => return false,
        };
        let listing = ask(listing).await;
        let Some(Answer::Tree(tree)) = listing.as_ref().map(|dated| &*dated.answer) else {
            return false;
        };
        let pinned = tree.find(&file.path).and_then(|entry| entry.pinned().ok());
        pinned.is_some_and(|pinned| self.upstream.fetch_key(&pinned) == file.key)
    }

    /// A file that is not public comes only from the node's own group. The control plane cannot
    /// check a caller's token, and must not let one node read what only another group has.
    pub async fn locate(
        &self,
        engine: &Engine,
        name: &NodeName,
        file: &WantedFile,
    ) -> Result<Location> {
        let node = member(engine, name)?;
        let is_public = file.is_public && self.is_public(file).await;
        let group = (!is_public).then_some(&node.membership.group);
        let declared = self.declared.holders(engine, file).await;

        let usable = |other: &NodeName, instance: Option<&str>| {
            let found = engine.nodes.get(other)?;
            let is_usable = other != name
                && found.silent_since.is_none()
                && instance.is_none_or(|instance| instance == found.greeting.instance)
                && group.is_none_or(|group| *group == found.membership.group)
                && !file.unusable_peers.contains(other.as_str());
            let peer = Peer {
                node: other.clone(),
                address: found.greeting.address.clone(),
            };
            is_usable.then_some((peer, found.zone() != node.zone()))
        };
        let mut stored: Vec<_> = declared
            .iter()
            .filter_map(|other| usable(other, None))
            .collect();
        let mut earlier = Vec::new();

        let mut directory = self.directory.lock().unwrap();
        let mut is_past_own = !file.is_downloading;
        for holder in directory.holders(file.key) {
            is_past_own |= holder.node == *name && !holder.is_stored;
            match usable(&holder.node, Some(&holder.instance)) {
                Some(found) if holder.is_stored => stored.push(found),
                Some((peer, _)) if !is_past_own => earlier.push(peer),
                _ => {}
            }
        }
        let mut position = earlier.len();
        if position >= MAX_DOWNLOADERS {
            position = fastrand::usize(position..=2 * position);
        } else if file.is_downloading {
            directory.put(file.key, Holder::new(name, &node, false));
        }
        drop(directory);

        Ok(Location {
            supply: hub_files::supply(&nearest_first(stored, name), &earlier, position),
            grant: self.grant(file.key, name, group),
        })
    }

    pub fn report(
        &self,
        engine: &Engine,
        name: &NodeName,
        stored: &[FetchKey],
        gone: &[FetchKey],
    ) -> Result<()> {
        let node = member(engine, name)?;
        let mut directory = self.directory.lock().unwrap();
        for key in gone {
            directory.remove(*key, name);
        }
        for key in stored {
            directory.put(*key, Holder::new(name, &node, true));
        }
        Ok(())
    }

    /// Checks the grant that `reader` has shown to `lender`.
    pub fn check_grant(
        &self,
        engine: &Engine,
        lender: &NodeName,
        reader: &NodeName,
        key: FetchKey,
        shown: Digest,
    ) -> Result<()> {
        let group = member(engine, lender)?.membership.group;
        // Hashes are compared, so that timing reveals nothing of the right grant.
        let matches = |group| Digest::of(self.grant(key, reader, group).0) == Digest::of(shown.0);
        if matches(None) || matches(Some(&group)) {
            return Ok(());
        }
        let message = format!("this leader has not let {reader} read that file here");
        Err(Error::new(Reason::AccessDenied, message))
    }

    /// `group` limits the grant to that group's nodes.
    fn grant(&self, key: FetchKey, reader: &NodeName, group: Option<&Name>) -> Digest {
        let group = group.map_or("", Name::as_str);
        let fields = [
            &key.0.0,
            reader.as_str().as_bytes(),
            group.as_bytes(),
            &self.secret.0,
        ];
        Digest::of_fields(fields)
    }
}

fn member(engine: &Engine, name: &NodeName) -> Result<Node> {
    let node = engine.nodes.get(name);
    node.ok_or_else(|| Error::invalid(format!("node {name} is in no group")))
}

/// Each peer comes with whether it is in another zone. The order within a zone differs between
/// readers, to spread the load.
fn nearest_first(mut peers: Vec<(Peer, bool)>, reader: &NodeName) -> Vec<Peer> {
    peers.sort_by_cached_key(|(peer, is_far)| {
        (
            *is_far,
            Digest::of_fields([peer.node.as_str(), reader.as_str()]),
        )
    });
    peers.dedup();
    peers.into_iter().map(|(peer, _)| peer).collect()
}
