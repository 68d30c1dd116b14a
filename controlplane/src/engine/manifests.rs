//! Pins and seals, read from storage once however many daemons ask.

use std::sync::Arc;

use modelcache_manifest::{Error, Pin, PinId, Reason, Result, Revision, Seal, SealId, Source};
use modelcache_origin::Credentials;
use serde::de::DeserializeOwned;

use super::{Engine, Entry};
use crate::{backend::Manifest, decide::rollout::Sealed, model::Model};

fn parse<T: DeserializeOwned>(content: &[u8]) -> Result<T> {
    serde_json::from_slice(content).map_err(|error| {
        Error::new(
            Reason::Internal,
            format!(
                "a stored manifest is damaged ({error}); remove the model, and assign it again"
            ),
        )
    })
}

impl Engine {
    pub async fn manifest(&self, entry: &Entry, manifest: Manifest) -> Result<Arc<[u8]>> {
        let mut cached = entry.manifests.lock().await;
        if let Some(content) = cached.get(&manifest) {
            return Ok(content.clone());
        }
        let content: Arc<[u8]> = match (
            self.storage
                .read_manifest(&entry.shown().model, manifest)
                .await,
            manifest,
        ) {
            (Err(lost), Manifest::Pin(pin)) if lost.reason == Reason::ManifestLost => {
                self.pin_again(entry, pin).await?.ok_or(lost)?
            }
            (read, _) => read?,
        }
        .into();
        cached.insert(manifest, content.clone());
        Ok(content)
    }

    /// Returns the pin that stands. An earlier one of this revision may have other checksums or versions. It stays once
    /// a seal has been checked against it.
    pub(super) async fn store_pin(&self, model: &Model, pin: Pin) -> Result<Pin> {
        let id = pin.id();
        let content = serde_json::to_vec(&pin).expect("a pin is plain data");
        let stored = self
            .storage
            .create_manifest(model, Manifest::Pin(id), content.clone())
            .await?;
        if stored == content {
            return Ok(pin);
        }
        let entry = self.entry(&model.key)?;
        // No seal is committed meanwhile.
        let mut cached = entry.manifests.lock().await;
        let has_had_seal = entry
            .shown()
            .status
            .rollout
            .revision(id)
            .is_some_and(|known| known.seal.is_some());
        match self.storage.read_manifest(model, Manifest::Seal(id)).await {
            Err(error) if error.reason != Reason::ManifestLost => return Err(error),
            Err(_) if !has_had_seal => {}
            _ => return Ok(parse(&stored).unwrap_or(pin)),
        }
        cached.remove(&Manifest::Pin(id));
        self.storage.remove_manifests(model, id).await?;
        self.storage
            .create_manifest(model, Manifest::Pin(id), content)
            .await
            .map(|_| pin)
    }

    /// Asks the origin about the recorded commit. The answer counts only if it is the very pin that was lost.
    async fn pin_again(&self, entry: &Entry, pin: PinId) -> Result<Option<Vec<u8>>> {
        let shown = entry.shown();
        let revision = shown
            .status
            .rollout
            .revision(pin)
            .filter(|_| shown.model.spec.writer.is_none());
        let Some(mut request) = revision.and_then(|it| it.request().ok()) else {
            return Ok(None);
        };
        if matches!(request.source, Source::Http(_)) {
            // Only the spec has a URL's secrets.
            request.source = shown.model.spec.request()?.source;
        }
        let found = self
            .origins
            .resolve(&request, &self.credentials(entry).await?)
            .await?
            .pin;
        if found.id() != pin {
            return Ok(None);
        }
        let content = serde_json::to_vec(&found).expect("a pin is plain data");
        self.storage
            .create_manifest(&shown.model, Manifest::Pin(pin), content)
            .await
            .map(Some)
    }

    /// Returns the id of the seal that stands, which is the first that was offered.
    pub async fn commit_seal(&self, entry: &Entry, pin: PinId, offered: &Seal) -> Result<SealId> {
        let standing = || {
            let stored = entry
                .shown()
                .status
                .rollout
                .revision(pin)
                .and_then(|revision| revision.seal);
            stored.or_else(|| {
                entry
                    .inputs
                    .lock()
                    .unwrap()
                    .seals
                    .get(&pin)
                    .map(|sealed| sealed.id)
            })
        };
        if let Some(standing) = standing() {
            return Ok(standing);
        }
        offered.check_against(&parse::<Pin>(
            &self.manifest(entry, Manifest::Pin(pin)).await?,
        )?)?;
        let mut cached = entry.manifests.lock().await;
        if let Some(standing) = standing() {
            return Ok(standing);
        }
        let content = serde_json::to_vec(offered).expect("a seal is plain data");
        let first = self
            .storage
            .create_manifest(&entry.shown().model, Manifest::Seal(pin), content)
            .await?;
        let seal = parse::<Seal>(&first)?;
        let sealed = Sealed {
            id: seal.id(),
            bytes: seal.bytes(),
            files: seal.files.len() as u32,
        };
        cached.insert(Manifest::Seal(pin), first.into());
        entry.tell(|inputs| inputs.seals.extend([(pin, sealed)]));
        Ok(sealed.id)
    }

    /// The pin of a URL that has a password or a query. Those grant access, as credentials do.
    pub async fn pin_with_secret(&self, entry: &Entry, pin: PinId) -> Result<Option<Pin>> {
        let is_url = |it: &Revision| {
            it.files == 1 && matches!(it.identity.source.parse(), Ok(Source::Http(_)))
        };
        if !entry
            .shown()
            .status
            .rollout
            .revision(pin)
            .is_some_and(is_url)
        {
            return Ok(None);
        }
        let pin: Pin = parse(&self.manifest(entry, Manifest::Pin(pin)).await?)?;
        Ok(pin.secret_url().is_some().then_some(pin))
    }

    pub async fn credentials(&self, entry: &Entry) -> Result<Credentials> {
        self.storage.credentials(&entry.shown().model).await
    }

    pub(super) async fn forget_manifests(&self, entry: &Entry, pin: PinId) {
        entry
            .manifests
            .lock()
            .await
            .retain(|manifest, _| manifest.pin() != pin);
        entry.inputs.lock().unwrap().seals.remove(&pin);
        if let Err(error) = self
            .storage
            .remove_manifests(&entry.shown().model, pin)
            .await
        {
            tracing::warn!("an unused manifest stays behind: {error}");
        }
    }
}
