//! What admins ask of a node, through the control plane.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use modelcache_manifest::{Error, Name, Peer, Reason, Result};
use modelcache_proto::{
    fleet::{self, errand::Task, finish_errand_request::Outcome},
    v1::{Check, DiagnoseResponse, ListStorageResponse, VerifyResponse},
};

use super::{Node, access::OriginAccess, copy::Copy, evict::Goal};
use crate::{
    peers::{PeerFile, Setback},
    transfer::OriginFiles,
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const ORIGINS_CHECKED: usize = 16;

async fn check(name: &str, checking: impl Future<Output = Result<String>>, subject: String) -> Check {
    let late = |_| Err(Error::new(Reason::TimedOut, "it does not answer; check the way to it"));
    Check::new(
        name,
        tokio::time::timeout(CHECK_TIMEOUT, checking).await.unwrap_or_else(late).map_err(|it| it.about(subject)),
    )
}

impl Node {
    pub(super) async fn run_errand(self: Arc<Self>, errand: fleet::Errand) {
        let outcome = match errand.task {
            Some(Task::List(asked)) => self.list_storage(&asked.namespace).await.map(Outcome::Listed),
            Some(Task::Verify(asked)) => {
                Ok(Outcome::Verified(VerifyResponse { models: self.verify(asked).await, ..Default::default() }))
            }
            Some(Task::Collect(asked)) => {
                self.evict(Goal::Everything { is_dry_run: asked.dry_run }).await.map(Outcome::Collected)
            }
            Some(Task::Diagnose(asked)) => {
                Ok(Outcome::Diagnosed(DiagnoseResponse { checks: self.diagnose(asked).await, ..Default::default() }))
            }
            None => Err(Error::invalid("its daemon is too old for this; upgrade it")),
        };
        let outcome = outcome.unwrap_or_else(|error| Outcome::Problem((&error).into()));
        if let Err(error) = self.fleet.finish_errand(errand.id, outcome).await {
            tracing::warn!("an admin's request goes unanswered: {error}");
        }
    }

    pub(super) async fn list_storage(self: &Arc<Self>, namespace: &str) -> Result<ListStorageResponse> {
        let only = (!namespace.is_empty()).then(|| Name::namespace(namespace)).transpose()?;
        let (mut models, node, namespace) = (self.list(only.as_ref()).await, self.clone(), namespace.to_owned());
        self.with_store(move |store| {
            node.holds(store, node.mounted()).account_for(&mut models, &store.inventory()?, &namespace);
            let capacity = store.capacity()?;
            Ok(ListStorageResponse {
                models,
                cached_bytes: capacity.cached_bytes,
                free_bytes: capacity.free_bytes,
                ..Default::default()
            })
        })
        .await
    }

    async fn diagnose(&self, asked: fleet::Diagnosis) -> Vec<Check> {
        let (view, is_in_cluster) = (self.view(), self.is_in_cluster);
        // One model for each namespace and each host or bucket, since those share their credentials as a rule.
        let read = view.copies().filter(|(revision, _)| revision.files > 0).map(|(revision, copy)| {
            ((&copy.key.namespace, revision.identity.source.split('/').take(3).collect::<Vec<_>>()), copy)
        });
        let read: Vec<_> = read.collect::<BTreeMap<_, _>>().into_values().take(ORIGINS_CHECKED).collect();
        let origins: Vec<_> =
            read.into_iter().map(|copy| check("origin", self.try_origin(copy), copy.key.to_string())).collect();
        let peers: Vec<_> = asked
            .peers
            .iter()
            .map(|peer| check("peers", self.try_peer(peer), format!("the peer {}", peer.node)))
            .collect();
        let (own, origins, peers) = tokio::join!(
            self.with_store(move |store| store.diagnose(is_in_cluster)),
            join_all(origins),
            join_all(peers)
        );
        [own, origins, peers].concat()
    }

    async fn try_origin(&self, copy: &Copy) -> Result<String> {
        let pin = self.fleet.pin(copy).await?;
        if let Some(file) = pin.files().iter().find(|file| file.size != Some(0)) {
            let source = OriginAccess::new(self, copy, &pin, false).source(file).await?;
            source.open(file.size.map(|_| 0..1)).await?;
            return Ok(format!("it can read {}", pin.origin()));
        }
        Ok(format!("{} needs no origin", copy.key))
    }

    async fn try_peer(&self, peer: &fleet::Peer) -> Result<String> {
        let (peer, trust) = (Peer { node: peer.node.parse()?, address: peer.address.clone() }, self.peer_trust()?);
        let why = match async { PeerFile::connect(&peer, &trust, &self.name).await?.ping().await }.await {
            Ok(()) => return Ok(format!("it reaches {}", peer.node)),
            Err(Setback::Unreachable(why)) => why,
            Err(other) => format!("{other:?}"),
        };
        let message = format!("{} cannot be reached ({why}); let the daemons reach each other's port", peer.address);
        Err(Error::new(Reason::OriginUnavailable, message))
    }
}
