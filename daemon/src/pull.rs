//! Fetches one source into a cache folder, with no daemon and no control plane.

use std::{path::PathBuf, time::Duration};

use modelcache_manifest::{Error, Match, Pin, Reason, Request, Result, Revision, Seal, Warning};
use modelcache_origin::{Credentials, Resolved};
use tokio_util::sync::CancellationToken;

use crate::{
    blocking,
    store::{Record, Shelf, Store},
    transfer::{Fetched, Order, Progress, Transfers},
};

/// How often a source that changes during the download is taken up anew.
const MAX_CHANGES: u32 = 2;

/// With an earlier copy to fall back on, the origin gets no longer than this to say whether there is a newer one.
const WAIT_WITH_A_COPY: Duration = Duration::from_secs(10);

pub struct Pulled {
    pub folder: PathBuf,
    pub record: Record,
    /// They have been logged.
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Copy)]
pub struct Pull<'a> {
    pub transfers: &'a Transfers,
    pub request: &'a Request,
    pub credentials: &'a Credentials,
    pub progress: &'a Progress,
    pub stop: &'a CancellationToken,
}

impl Pull<'_> {
    pub async fn run(&self) -> Result<Pulled> {
        self.request.warning().inspect(|warning| tracing::warn!("{warning}"));
        let pulled = self.find_or_fetch().await?;
        let (mut pulled, of_files) = blocking(move || {
            let of_files = pulled.record.warnings(&pulled.folder);
            (pulled, of_files)
        })
        .await;
        for warning in of_files {
            if !pulled.warnings.contains(&warning) {
                tracing::warn!("{warning}");
                pulled.warnings.push(warning);
            }
        }
        pulled.warnings.extend(self.request.warning());
        Ok(pulled)
    }

    async fn find_or_fetch(&self) -> Result<Pulled> {
        let is_immutable = self.request.is_immutable();
        let mut earlier = match self.last_pulled().await {
            Some(pulled) if is_immutable && !pulled.record.revision.may_be_misread() => return Ok(pulled),
            earlier => earlier,
        };
        let mut changes = 0;
        loop {
            let resolved = match (self.resolve(earlier.is_some()).await, earlier.take()) {
                (Err(error), Some(pulled)) if error.reason.is_transient() || is_immutable => {
                    tracing::warn!("using the copy that was pulled before, which may be out of date: {error}");
                    return Ok(pulled);
                }
                (outcome, _) => outcome?,
            };
            resolved.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            match self.fetch(&resolved).await.map_err(|error| error.about(&self.request.source)) {
                Err(error) if error.reason == Reason::SourceChanged && changes < MAX_CHANGES => {
                    tracing::warn!("{} changed during the download; starting again", self.request.source);
                    changes += 1;
                }
                outcome => return Ok(Pulled { warnings: resolved.warnings, ..outcome? }),
            }
        }
    }

    fn shelf(&self) -> (Store, Shelf) {
        (self.transfers.store.clone(), Shelf::Pulled(self.request.default_name()))
    }

    async fn resolve(&self, has_copy: bool) -> Result<Resolved> {
        let resolving = self.transfers.origins.resolve(self.request, self.credentials);
        let resolving = tokio::time::timeout(if has_copy { WAIT_WITH_A_COPY } else { Duration::MAX }, resolving);
        let late = |_| Err(Error::new(Reason::OriginUnavailable, "the origin is slow to answer, or limits our rate"));
        self.stop.run_until_cancelled(resolving).await.ok_or_else(crate::transfer::stopped)?.unwrap_or_else(late)
    }

    /// A commit may also have been pulled under the name of a branch.
    async fn last_pulled(&self) -> Option<Pulled> {
        let (store, shelf) = self.shelf();
        let request = self.request.clone();
        blocking(move || {
            let fits = |it: &Revision| request.matches(&it.identity, it.commit.as_deref()) == Match::Exact;
            let own = store.current(&shelf).and_then(|current| whole(&store, &shelf, &current));
            own.filter(|pulled| fits(&pulled.record.revision)).or_else(|| {
                let others = request.is_immutable().then(|| store.records().ok())??.into_iter();
                let mut pulled =
                    others.filter(|(shelf, record)| matches!(shelf, Shelf::Pulled(_)) && fits(&record.revision));
                pulled.find_map(|(shelf, record)| whole(&store, &shelf, &record.name()))
            })
        })
        .await
    }

    async fn fetch(&self, Resolved { request, pin, warnings }: &Resolved) -> Result<Pulled> {
        let (store, shelf) = self.shelf();
        let id = pin.id();
        let found = blocking(move || whole(&store, &shelf, &id.revision())).await;
        let pulled = match found.filter(|pulled| pulled.record.revision.pin == id) {
            // One that may be misread has its layers stored still. They are unpacked again, by today's rules.
            Some(pulled) if !pulled.record.revision.may_be_misread() => pulled,
            _ => self.download(pin, self.shelf().1, Revision::new(request, pin), None, warnings).await?,
        };
        let (store, shelf) = self.shelf();
        blocking(move || store.set_current(&shelf, &id.revision())).await?;
        Ok(pulled)
    }

    async fn download(
        &self,
        pin: &Pin,
        shelf: Shelf,
        revision: Revision,
        seal: Option<&Seal>,
        warnings: &[Warning],
    ) -> Result<Pulled> {
        let Self { credentials, progress, stop, .. } = *self;
        let store = self.transfers.store.clone();
        let remains = &store.remains(&shelf, &pin.id().revision());
        let origin_files = &self.transfers.origins.files(pin, credentials);
        let order = Order { pin, seal, origin_files, supplier: None, remains, progress, stop };
        let fetched = Fetched { warnings: warnings.into(), ..self.transfers.fetch(order.clone()).await? };
        let record = self.transfers.publish(fetched, (shelf.clone(), revision), order).await?;
        Ok(Pulled { folder: store.folder(&shelf, &record), record, warnings: Vec::new() })
    }

    /// Fetches the damaged pieces of a revision whose source the request names.
    pub async fn repair(&self, shelf: Shelf, record: &Record) -> Result<()> {
        let pin = self.resolve(false).await?.pin;
        if pin.id() != record.revision.pin {
            return Err(Error::new(Reason::SourceChanged, "its source has other files by now; pull it again"));
        }
        self.download(&pin, shelf, record.revision.clone(), Some(&record.seal), &record.warnings).await.map(drop)
    }
}

fn whole(store: &Store, shelf: &Shelf, revision: &str) -> Option<Pulled> {
    let record = store.record(shelf, revision).filter(|record| store.is_whole(shelf, record))?;
    Some(Pulled { folder: store.folder(shelf, &record), record, warnings: Vec::new() })
}
