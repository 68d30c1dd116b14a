//! Holds a pull to its signers and policies.

use modelcache_manifest::{Approval, Error, Evidence, Pin, Result};
use modelcache_origin::Review;
use modelcache_store::{ModelId, Store, model::Record};

use super::{Found, Pull};
use crate::approval;

/// An approval, and the violations of the policies that only warn.
pub(super) type Approved = (Approval, Vec<Error>);

impl Pull<'_> {
    pub(super) fn review(&self) -> Review {
        Review::new(self.policies, self.request.source.to_string())
    }

    /// Judges a listing, and returns its pin with the signed digests.
    pub(super) async fn approve_listing(&self, pin: Pin) -> Result<Pin> {
        let origins = &self.cache.origins;
        Ok(origins
            .approve(&self.review(), pin, self.credentials)
            .await?
            .0)
    }

    /// Judges a revision whose files are all stored.
    pub(super) async fn approve_files(&self, pin: &Pin, record: &Record) -> Result<Approved> {
        if self.policies.is_empty() {
            return Ok(Approved::default());
        }
        let files = record.files().to_vec();
        let read = move |store: &Store| approval::contents(store, &files);
        let mut evidence = Evidence::from(self.cache.with_store(read).await?);
        evidence.contents.take_if(|_| !pin.has_hidden_contents());
        let pin = pin.clone().with_evidence(evidence);
        let review = self.review();
        let approval = review.judge(&pin, Some(&record.seal)).await?;
        Ok((approval, review.warnings(&pin, Some(&record.seal)).await))
    }

    /// Judges an earlier pull by the signatures that were saved with it. Returns `None` if those do
    /// not suffice.
    pub(super) async fn approve_earlier(&self, found: Found) -> Option<Found> {
        if self.policies.is_empty() {
            return Some(found);
        }
        let pin = self.saved_pin(&found.model, &found.record).await?;
        let approval = self.approve_files(&pin, &found.record).await.ok()?;
        Some(Found { approval, ..found })
    }

    /// Adds the pin's signatures to the saved ones, for later pulls and for exports.
    pub(super) async fn save_signatures(&self, pin: &Pin, model: &ModelId, record: &Record) {
        let (model, record) = (model.clone(), record.clone());
        let pin = match self.saved_pin(&model, &record).await {
            Some(saved) => saved.with_evidence(pin.evidence().clone()),
            None => pin.clone(),
        };
        let save = move |store: &Store| store.revision(&model, &record).save_pin(&pin);
        if let Err(error) = self.cache.with_store(save).await {
            tracing::warn!("its signature is not saved: {error}");
        }
    }

    async fn saved_pin(&self, model: &ModelId, record: &Record) -> Option<Pin> {
        let (model, record) = (model.clone(), record.clone());
        let read = move |store: &Store| store.revision(&model, &record).pin();
        self.cache.with_store(read).await.ok()?
    }
}
