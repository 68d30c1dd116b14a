//! Gives a model the commit that `pull` has left in this cache folder, when its origin is out of
//! reach. Only a control plane without Kubernetes asks for that, since it has no tenants.

use modelcache_manifest::{Error, Identity, Offer, Reason, Request, Result, Scope};
use modelcache_origin::local::export::Packed;
use modelcache_proto::fleet::TakeUp;
use modelcache_store::{ModelId, Store, model::Record};
use modelcache_transfer::Progress;
use tokio_util::sync::CancellationToken;

use super::{
    receiver::{Incoming, Receiver},
    sender::LocalSender,
};
use crate::{carry, pull::last_pulled};

impl Receiver {
    pub async fn take_up(&self, task: TakeUp) -> Result<Offer> {
        let model = task.model.unwrap_or_default().parse()?;
        let identity = Identity::try_from(task.identity.unwrap_or_default())?;
        let request = identity.request()?;
        let (pulled, record, packed) = self
            .cache
            .with_store(move |store| find(store, &request))
            .await?;
        let incoming = Incoming::new(
            &model,
            identity,
            Scope(task.scope.parse()?),
            packed.exported.offer,
        )?;

        // This finds the files in place, so that they need no second copy.
        let pin = incoming.pin.clone();
        self.cache
            .with_store(move |store| store.revision(&pulled, &record).recover_files(&pin))
            .await?;

        let (progress, stop) = (Progress::default(), CancellationToken::new());
        let received = self
            .receive(&incoming, LocalSender::new(packed.files), &progress, &stop)
            .await?;
        received.publish().await?;
        tracing::info!(%model, "took up revision {} from the cache folder", incoming.id.revision());
        Ok(incoming.offer)
    }
}

fn find(store: &Store, request: &Request) -> Result<(ModelId, Record, Packed)> {
    let Some(found) = last_pulled(store, request) else {
        return Err(Error::new(
            Reason::ModelNotFound,
            "the cache folder does not have it",
        ));
    };

    let packed = carry::pack(store, &found.model, &found.record)?;
    Ok((found.model, found.record, packed))
}
