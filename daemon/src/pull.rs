//! Fetches one source into a cache folder, with no daemon and no control plane.

use std::path::PathBuf;

use modelcache_manifest::{Pin, Reason, Request, Result, Revision};
use modelcache_origin::Credentials;
use tokio_util::sync::CancellationToken;

use crate::{
    blocking,
    store::{Record, Shelf, Store},
    transfer::{Order, Progress, Transfers},
};

/// How often a source that changes during the download is taken up anew.
const MAX_CHANGES: u32 = 2;

pub struct Pulled {
    pub folder: PathBuf,
    pub record: Record,
}

pub struct Pull<'a> {
    pub transfers: &'a Transfers,
    pub request: &'a Request,
    pub credentials: &'a Credentials,
    pub progress: &'a Progress,
    pub stop: &'a CancellationToken,
}

impl Pull<'_> {
    pub async fn run(&self) -> Result<Pulled> {
        if self.request.is_immutable()
            && let Some(pulled) = self.last_pulled().await
        {
            return Ok(pulled);
        }
        let mut changes = 0;
        loop {
            let resolving = self.transfers.origins.resolve(self.request, self.credentials);
            let resolved = match self.stop.run_until_cancelled(resolving).await.ok_or_else(crate::transfer::stopped)? {
                Ok(resolved) => resolved,
                Err(problem) if problem.reason.is_transient() => {
                    let pulled = self.last_pulled().await.ok_or_else(|| problem.clone())?;
                    tracing::warn!("using the copy that was pulled before, which may be out of date: {problem}");
                    return Ok(pulled);
                }
                Err(problem) => return Err(problem),
            };
            resolved.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            match self.fetch(&resolved.pin).await.map_err(|problem| problem.about(&self.request.source)) {
                Err(problem) if problem.reason == Reason::SourceChanged && changes < MAX_CHANGES => {
                    tracing::warn!("{} changed during the download; starting again", self.request.source);
                    changes += 1;
                }
                outcome => return outcome,
            }
        }
    }

    fn shelf(&self) -> (Store, Shelf) {
        (self.transfers.store.clone(), Shelf::Pulled(self.request.default_name()))
    }

    async fn last_pulled(&self) -> Option<Pulled> {
        let (store, shelf) = self.shelf();
        let identity = self.request.identity();
        let pulled = blocking(move || whole(&store, &shelf, &store.current(&shelf)?)).await;
        pulled.filter(|pulled| pulled.record.revision.identity == identity)
    }

    async fn fetch(&self, pin: &Pin) -> Result<Pulled> {
        let ((store, shelf), id) = (self.shelf(), pin.id());
        let found = blocking(move || whole(&store, &shelf, &id.revision())).await;
        let pulled = match found.filter(|pulled| pulled.record.revision.pin == id) {
            Some(pulled) => pulled,
            None => self.download(pin).await?,
        };
        let (store, shelf) = self.shelf();
        blocking(move || store.set_current(&shelf, &id.revision())).await?;
        Ok(pulled)
    }

    async fn download(&self, pin: &Pin) -> Result<Pulled> {
        let Self { credentials, progress, stop, .. } = *self;
        let fetched = self.transfers.fetch(Order { pin, seal: None, credentials, progress, stop }).await?;
        let record = Record::new(Revision::new(self.request, pin), pin, fetched.seal);
        let (store, shelf) = self.shelf();
        blocking(move || Ok(Pulled { folder: store.publish(&fetched.activity, &shelf, &record)?, record })).await
    }
}

fn whole(store: &Store, shelf: &Shelf, revision: &str) -> Option<Pulled> {
    let record = store.record(shelf, revision).filter(|record| store.is_whole(shelf, record))?;
    Some(Pulled { folder: store.folder(shelf, &record), record })
}
