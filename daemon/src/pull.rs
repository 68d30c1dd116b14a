//! Fetches one source into a cache folder, with no daemon and no control plane.

use std::{path::PathBuf, time::Duration};

use modelcache_manifest::{Match, Pin, Problem, Reason, Request, Result, Revision};
use modelcache_origin::{Credentials, Resolved};
use tokio_util::sync::CancellationToken;

use crate::{
    blocking,
    store::{Record, Shelf, Store},
    transfer::{Order, Progress, Transfers},
};

/// How often a source that changes during the download is taken up anew.
const MAX_CHANGES: u32 = 2;

/// With an earlier copy to fall back on, the origin gets no longer than this to say whether there is a newer one.
const WAIT_WITH_A_COPY: Duration = Duration::from_secs(10);

pub struct Pulled {
    pub folder: PathBuf,
    pub record: Record,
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
        let mut earlier = match self.last_pulled().await {
            Some(pulled) if self.request.is_immutable() => return Ok(pulled),
            earlier => earlier,
        };
        let mut changes = 0;
        loop {
            let resolved = match (self.resolve(earlier.is_some()).await, earlier.take()) {
                (Err(problem), Some(pulled)) if problem.reason.is_transient() => {
                    tracing::warn!("using the copy that was pulled before, which may be out of date: {problem}");
                    return Ok(pulled);
                }
                (outcome, _) => outcome?,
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

    async fn resolve(&self, has_copy: bool) -> Result<Resolved> {
        let resolving = self.transfers.origins.resolve(self.request, self.credentials);
        let resolving = tokio::time::timeout(if has_copy { WAIT_WITH_A_COPY } else { Duration::MAX }, resolving);
        let late = |_| Err(Problem::new(Reason::OriginUnavailable, "the origin is slow to answer, or limits our rate"));
        self.stop.run_until_cancelled(resolving).await.ok_or_else(crate::transfer::stopped)?.unwrap_or_else(late)
    }

    /// A commit may also have been pulled under the name of a branch.
    async fn last_pulled(&self) -> Option<Pulled> {
        let ((store, shelf), request) = (self.shelf(), self.request.clone());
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

    async fn fetch(&self, pin: &Pin) -> Result<Pulled> {
        let ((store, shelf), id) = (self.shelf(), pin.id());
        let found = blocking(move || whole(&store, &shelf, &id.revision())).await;
        let pulled = match found.filter(|pulled| pulled.record.revision.pin == id) {
            Some(pulled) => pulled,
            None => self.download(pin, self.shelf().1, None).await?,
        };
        let (store, shelf) = self.shelf();
        blocking(move || store.set_current(&shelf, &id.revision())).await?;
        Ok(pulled)
    }

    async fn download(&self, pin: &Pin, shelf: Shelf, earlier: Option<&Record>) -> Result<Pulled> {
        let (Self { credentials, progress, stop, .. }, store) = (*self, self.transfers.store.clone());
        let (seal, remains) = (earlier.map(|it| &it.seal), &store.remains(&shelf, &pin.id().revision()));
        let origin_files = &self.transfers.origins.files(pin, credentials);
        let order = Order { pin, seal, origin_files, supplier: None, remains, progress, stop };
        let revision = earlier.map_or_else(|| Revision::new(self.request, pin), |it| it.revision.clone());
        let fetched = self.transfers.fetch(order.clone()).await?;
        let record = self.transfers.publish(fetched, (shelf.clone(), revision), order).await?;
        Ok(Pulled { folder: store.folder(&shelf, &record), record })
    }

    /// Fetches the damaged pieces of a revision whose source the request names.
    pub async fn repair(&self, shelf: Shelf, record: &Record) -> Result<()> {
        let pin = self.resolve(false).await?.pin;
        if pin.id() != record.revision.pin {
            return Err(Problem::new(Reason::SourceChanged, "its source has other files by now; pull it again"));
        }
        self.download(&pin, shelf, Some(record)).await.map(drop)
    }
}

fn whole(store: &Store, shelf: &Shelf, revision: &str) -> Option<Pulled> {
    let record = store.record(shelf, revision).filter(|record| store.is_whole(shelf, record))?;
    Some(Pulled { folder: store.folder(shelf, &record), record })
}
