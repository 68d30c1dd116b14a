//! Fetches one source into a cache folder, with no daemon and no control plane.

mod approval;
mod sources;

use std::{path::PathBuf, sync::Arc, time::Duration};

use modelcache_manifest::{
    Error, Match, Pin, Policy, Reason, Request, Result, Revision, Scope, Seal, Warning,
};
use modelcache_origin::{Credentials, Resolved, local::export::Packed};
use modelcache_store::{ModelId, Store, blob::Acquired, model::Record};
use modelcache_transfer::{OriginSource, Progress};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span};

pub use self::sources::TakeFrom;
use self::{approval::Approved, sources::DirectOrigin};
use crate::{
    cache::{Cache, fetch::RevisionFetch, publish::Unassembled},
    upload::sender::{LocalSender, SentFiles},
};

/// How often a pull starts again because its source has changed during the download.
const MAX_SOURCE_CHANGES: u32 = 2;

/// How long the origin gets to resolve the source, if an earlier pull can be used instead.
const RESOLVE_TIMEOUT_WITH_FALLBACK: Duration = Duration::from_secs(10);

pub struct Pull<'a> {
    pub cache: &'a Cache,
    pub request: &'a Request,
    pub credentials: &'a Credentials,
    pub progress: &'a Progress,
    pub stop: &'a CancellationToken,
    pub take_from: Option<Arc<TakeFrom>>,
    /// Each must hold, unless it only warns.
    pub policies: &'a [Policy],
}

pub struct Pulled {
    pub model: ModelId,
    pub folder: PathBuf,
    pub record: Record,
    /// These have been logged already.
    pub warnings: Vec<Warning>,
    pub signers: Vec<String>,
}

/// An intact revision, and the model whose folder it is in.
pub(crate) struct Found {
    pub model: ModelId,
    pub record: Record,
    /// The warnings of resolving the source, if that was done.
    warnings: Vec<Warning>,
    approval: Approved,
}

impl Pull<'_> {
    pub async fn run(&self) -> Result<Pulled> {
        self.pull_and_check()
            .instrument(error_span!("pull", model = %self.model()))
            .await
    }

    async fn pull_and_check(&self) -> Result<Pulled> {
        if let Some(warning) = self.request.warning() {
            tracing::warn!("{warning}");
        }
        self.review().judge_source()?;
        let found = self.find_or_fetch().await?;
        let mut pulled = self
            .cache
            .with_store(|store| check_files(store, found))
            .await;
        pulled.warnings.extend(self.request.warning());
        Ok(pulled)
    }

    /// Stores an exported revision as the latest pull of its source, which the request must name.
    pub async fn import(&self, packed: Packed) -> Result<Pulled> {
        let model = self.model();
        let offer = packed.exported.offer;
        offer.check_against(self.request)?;
        let pin = Arc::new(offer.pin(Scope::new(model.namespace(), ""), &self.request.identity())?);
        let origin = Arc::new(SentFiles::new(pin.clone(), LocalSender::new(packed.files)));
        let revision = Revision::new(self.request, &pin);
        let (record, approval) = self
            .download(origin, &model, &pin, revision, Some(&offer.seal), &[])
            .await?;

        let finish = move |store: &Store| {
            store.model(&model).set_current(&record.name())?;
            Ok(check_files(
                store,
                Found {
                    model,
                    record,
                    warnings: Vec::new(),
                    approval,
                },
            ))
        };
        self.cache.with_store(finish).await
    }

    /// Fetches the damaged pieces of a revision whose source the request names.
    pub async fn repair(&self, model: &ModelId, record: &Record) -> Result<()> {
        let pin = self.resolve(Duration::MAX).await?.pin;
        if pin.id() != record.revision.pin {
            return Err(Error::new(
                Reason::SourceChanged,
                "its source has other files by now; pull it again",
            ));
        }
        let download = self.download(
            self.origin_of(&pin),
            model,
            &pin,
            record.revision.clone(),
            Some(&record.seal),
            &record.warnings,
        );
        download.instrument(error_span!("repair", %model)).await?;
        Ok(())
    }

    fn model(&self) -> ModelId {
        ModelId::Pulled(self.request.default_name())
    }

    async fn find_or_fetch(&self) -> Result<Found> {
        let is_immutable = self.request.is_immutable();
        let request = self.request.clone();
        let earlier = self
            .cache
            .with_store(move |store| last_pulled(store, &request))
            .await;
        let earlier = match earlier {
            Some(found) => self.approve_earlier(found).await,
            None => None,
        };

        let mut resolved = match earlier {
            None => self.resolve(Duration::MAX).await?,
            Some(found) if is_immutable && !found.record.revision.may_be_misread() => {
                return Ok(found);
            }
            Some(found) => match self.resolve(RESOLVE_TIMEOUT_WITH_FALLBACK).await {
                Err(error)
                    if error.reason.is_transient()
                        || is_immutable
                        || found.record.revision.is_uploaded =>
                {
                    tracing::warn!(
                        "using the copy that was pulled before, which may be out of date: {error}"
                    );
                    return Ok(found);
                }
                outcome => outcome?,
            },
        };

        let source = &self.request.source;
        let mut source_changes = 0;
        loop {
            for warning in &resolved.warnings {
                tracing::warn!("{warning}");
            }
            match self.fetch(resolved).await {
                Err(error)
                    if error.reason == Reason::SourceChanged
                        && source_changes < MAX_SOURCE_CHANGES =>
                {
                    tracing::warn!("{source} changed during the download; starting again");
                    source_changes += 1;
                    resolved = self.resolve(Duration::MAX).await?;
                }
                outcome => return outcome.map_err(|error| error.about(source)),
            }
        }
    }

    async fn resolve(&self, timeout: Duration) -> Result<Resolved> {
        let resolving = tokio::time::timeout(
            timeout,
            self.cache.origins.resolve_with(
                self.request,
                self.credentials,
                self.review().signatures(),
            ),
        );
        match self.stop.run_until_cancelled(resolving).await {
            Some(Ok(outcome)) => outcome,
            Some(Err(_)) => Err(Error::new(
                Reason::OriginUnavailable,
                "the origin is slow to answer, or limits our rate",
            )),
            None => Err(Error::stopped()),
        }
    }

    /// Makes the resolved revision the model's current one, and downloads it if need be.
    async fn fetch(&self, resolved: Resolved) -> Result<Found> {
        let Resolved {
            request,
            pin,
            warnings,
        } = resolved;
        let approving = self.stop.run_until_cancelled(self.approve_listing(pin));
        let pin = approving.await.ok_or_else(Error::stopped)??;
        let id = pin.id();
        let model = self.model();
        let found = self
            .cache
            .with_store(move |store| find_intact(store, model, &id.revision()))
            .await;
        let (record, approval) = match found.map(|found| found.record) {
            Some(record) if record.revision.pin == id && !record.revision.may_be_misread() => {
                let approval = self.approve_files(&pin, &record).await?;
                if !pin.evidence().is_empty() {
                    self.save_signatures(&pin, &self.model(), &record).await;
                }
                (record, approval)
            }
            // A revision that may be misread still has its layers stored. They are unpacked again.
            _ => {
                self.download(
                    self.origin_of(&pin),
                    &self.model(),
                    &pin,
                    Revision::new(&request, &pin),
                    None,
                    &warnings,
                )
                .await?
            }
        };

        let model = self.model();
        self.cache
            .with_store(move |store| store.model(&model).set_current(&id.revision()))
            .await?;
        Ok(Found {
            model: self.model(),
            record,
            warnings,
            approval,
        })
    }

    fn origin_of(&self, pin: &Pin) -> Arc<DirectOrigin> {
        Arc::new(DirectOrigin {
            origin: pin.origin().clone(),
            files: self.cache.origins.files(pin, self.credentials),
            take_from: self.take_from.clone(),
        })
    }

    async fn download(
        &self,
        origin: Arc<dyn OriginSource>,
        model: &ModelId,
        pin: &Pin,
        revision: Revision,
        seal: Option<&Seal>,
        warnings: &[Warning],
    ) -> Result<(Record, Approved)> {
        let acquired = Arc::<Acquired>::default();
        let fetch = RevisionFetch {
            cache: self.cache,
            model: model.clone(),
            pin: Arc::new(pin.clone()),
            origin,
            peers: None,
            progress: self.progress,
            priority: watch::Sender::default().subscribe(),
            lease: Arc::new(self.cache.store().blobs().lease_with(acquired.clone())),
            stop: self.stop,
        };
        let fetched = fetch.fetch_files(seal).await?;
        let (error, needs) = match fetch.assemble(fetched, revision, warnings.into()).await {
            Ok(assembled) => match self.approve_files(pin, &assembled.record).await {
                Ok(approval) => {
                    let record = fetch.publish(assembled).await?;
                    return Ok((fetch.save_pin(record).await, approval));
                }
                Err(error) => (error, None),
            },
            Err(Unassembled::Failed(error)) => return Err(error),
            Err(Unassembled::Refused(error)) => (error, None),
            Err(Unassembled::NoRoom(error, needs)) => (error, Some(needs)),
        };

        drop(fetch);
        let explain_and_discard = move |store: &Store| {
            let lack = needs.and_then(|needs| store.space().check(&needs).err());
            store.blobs().discard(&acquired, [])?;
            Err(lack.unwrap_or(error))
        };
        self.cache.with_store(explain_and_discard).await
    }
}

fn find_intact(store: &Store, model: ModelId, revision: &str) -> Option<Found> {
    let record = store.model(&model).record(revision).ok()??;
    if store.revision(&model, &record).is_intact() != Ok(true) {
        return None;
    }
    Some(Found {
        model,
        record,
        warnings: Vec::new(),
        approval: Approved::default(),
    })
}

/// Finds what the last pull of this request gave.
pub(crate) fn last_pulled(store: &Store, request: &Request) -> Option<Found> {
    let fits = |record: &Record| {
        request.matches(&record.revision.identity, record.revision.commit.as_deref())
            == Match::Exact
    };
    let model = ModelId::Pulled(request.default_name());
    if let Some(current) = store.model(&model).current()
        && let Some(found) = find_intact(store, model, &current)
        && fits(&found.record)
    {
        return Some(found);
    }
    if !request.is_immutable() {
        return None;
    }

    // A commit may also have been pulled under the name of a branch.
    let records = store.models().records().ok()?.into_iter();
    records
        .filter(|(model, record)| matches!(model, ModelId::Pulled(_)) && fits(record))
        .find_map(|(model, record)| find_intact(store, model, &record.name()))
}

/// Adds the warnings that the files themselves show, and logs the new ones.
fn check_files(store: &Store, found: Found) -> Pulled {
    let Found {
        model,
        mut record,
        mut warnings,
        approval: (approval, violations),
    } = found;
    for violation in violations {
        tracing::warn!(reason = %violation.reason, "{violation}; the policy only warns");
    }
    record.revision = record.revision.approved(&approval);
    let revision = store.revision(&model, &record);
    for warning in revision.warnings() {
        if !warnings.contains(&warning) {
            tracing::warn!("{warning}");
            warnings.push(warning);
        }
    }
    Pulled {
        folder: revision.path(),
        model,
        record,
        warnings,
        signers: approval.signers,
    }
}
