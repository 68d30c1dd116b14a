//! Stores pins and seals. Each is read from the storage once, however many daemons ask for it.

use std::sync::Arc;

use modelcache_manifest::{
    Error, Origin, Pin, PinId, Reason, Result, Revision, Seal, SealId, Source,
};
use modelcache_origin::{Credentials, Origins, Resolved};
use serde::{Serialize, de::DeserializeOwned};

use super::entry::ModelEntry;
use crate::{
    model::Model,
    policy::{
        loans::{self, LargeFiles},
        rollout::{Resolution, Sealed},
    },
    storage::{Manifest, Storage},
};

pub struct Manifests {
    storage: Arc<dyn Storage>,
    origins: Origins,
}

fn parse<T: DeserializeOwned>(content: &[u8]) -> Result<T> {
    serde_json::from_slice(content).map_err(|error| {
        let message = format!(
            "a stored manifest is damaged ({error}); remove the model, and assign it again"
        );
        Error::new(Reason::Internal, message)
    })
}

fn serialize(manifest: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(manifest).expect("a manifest is plain data")
}

impl Manifests {
    pub(super) fn new(storage: Arc<dyn Storage>, origins: Origins) -> Self {
        Self { storage, origins }
    }

    pub async fn credentials(&self, entry: &ModelEntry) -> Result<Credentials> {
        self.storage.credentials(&entry.snapshot().model).await
    }

    pub async fn read(&self, entry: &ModelEntry, manifest: Manifest) -> Result<Arc<[u8]>> {
        let mut cached = entry.manifests.lock().await;
        if let Some(content) = cached.get(&manifest) {
            return Ok(content.clone());
        }
        let read = self
            .storage
            .read_manifest(&entry.snapshot().model, manifest)
            .await;
        let content = match (read, manifest) {
            (Err(error), Manifest::Pin(pin)) if error.reason == Reason::ManifestLost => {
                self.recover_pin(entry, pin).await?.ok_or(error)?
            }
            (read, _) => read?,
        };
        Ok(cached.entry(manifest).or_insert(content.into()).clone())
    }

    async fn read_pin(&self, entry: &ModelEntry, pin: PinId) -> Result<Pin> {
        parse(&self.read(entry, Manifest::Pin(pin)).await?)
    }

    /// The files of a pin that are worth lending. A pin that cannot be read has none.
    pub(super) async fn large_files(&self, entry: &ModelEntry, pin: PinId) -> Arc<LargeFiles> {
        if let Some(files) = entry.large_files.lock().unwrap().get(&pin) {
            return files.clone();
        }
        let model = &entry.snapshot().model;
        let content = self.storage.read_manifest(model, Manifest::Pin(pin)).await;
        match content.and_then(|content| parse(&content)) {
            Ok(parsed) => remember_large_files(entry, pin, &parsed),
            Err(_) => Arc::default(),
        }
    }

    /// Returns the pin if it is that of a URL with a password or a query. Those grant access, as
    /// credentials do.
    pub async fn pin_with_secret(&self, entry: &ModelEntry, pin: PinId) -> Result<Option<Pin>> {
        let is_url = |revision: &Revision| {
            revision.files == 1 && matches!(revision.identity.source.parse(), Ok(Source::Http(_)))
        };
        if !entry
            .snapshot()
            .status
            .rollout
            .revision(pin)
            .is_some_and(is_url)
        {
            return Ok(None);
        }
        let pin = self.read_pin(entry, pin).await?;
        Ok(Some(pin).filter(|pin| pin.secret_url().is_some()))
    }

    /// Resolves the model's source, and stores the pin. A writer's pin is new each time, and empty.
    pub(super) async fn resolve(&self, entry: &ModelEntry, model: &Model) -> Result<Resolution> {
        let request = model.spec.request()?;
        let resolved = match &model.spec.writer {
            None => {
                self.origins
                    .resolve(&request, &self.storage.credentials(model).await?)
                    .await?
            }
            Some(name) => {
                let origin = Origin::Writer {
                    name: name.parse()?,
                    id: format!("{:032x}", fastrand::u128(..)),
                };
                Resolved {
                    request,
                    pin: Pin::new(origin, Vec::new())?,
                    warnings: Vec::new(),
                }
            }
        };
        let pin = self.store_pin(entry, model, resolved.pin).await?;
        remember_large_files(entry, pin.id(), &pin);
        Ok(Resolution {
            key: model.resolution_key().expect("the request has parsed"),
            revision: Revision::new(&resolved.request, &pin),
            warnings: resolved.warnings,
        })
    }

    /// Returns the pin that is stored afterwards. An earlier pin of the same revision may have
    /// other checksums or versions. It is replaced, unless a seal has been checked against it.
    async fn store_pin(&self, entry: &ModelEntry, model: &Model, pin: Pin) -> Result<Pin> {
        let id = pin.id();
        let content = serialize(&pin);
        let stored = self
            .storage
            .create_manifest(model, Manifest::Pin(id), content.clone())
            .await?;
        if stored == content {
            return Ok(pin);
        }

        // The lock keeps a seal from being committed meanwhile.
        let mut cached = entry.manifests.lock().await;
        let has_seal = match self.storage.read_manifest(model, Manifest::Seal(id)).await {
            Ok(_) => true,
            Err(error) if error.reason == Reason::ManifestLost => {
                seal_in_rollout(entry, id).is_some()
            }
            Err(error) => return Err(error),
        };
        if has_seal {
            return Ok(parse(&stored).unwrap_or(pin));
        }
        cached.remove(&Manifest::Pin(id));
        self.storage.remove_manifests(model, id).await?;
        self.storage
            .create_manifest(model, Manifest::Pin(id), content)
            .await?;
        Ok(pin)
    }

    /// Resolves the revision's recorded commit again, to replace a lost pin. Returns `None` unless
    /// that gives the very same pin.
    async fn recover_pin(&self, entry: &ModelEntry, pin: PinId) -> Result<Option<Vec<u8>>> {
        let snapshot = entry.snapshot();
        let model = &snapshot.model;
        if model.spec.writer.is_some() {
            return Ok(None);
        }
        let Some(Ok(mut request)) = snapshot.status.rollout.revision(pin).map(Revision::request)
        else {
            return Ok(None);
        };
        if matches!(request.source, Source::Http(_)) {
            // Only the spec has a URL's secrets.
            request.source = model.spec.request()?.source;
        }

        let found = self
            .origins
            .resolve(&request, &self.credentials(entry).await?)
            .await?
            .pin;
        if found.id() != pin {
            return Ok(None);
        }
        let stored = self
            .storage
            .create_manifest(model, Manifest::Pin(pin), serialize(&found))
            .await?;
        Ok(Some(stored))
    }

    /// Returns the id of the revision's seal, which is the first one that any node offered.
    pub async fn commit_seal(
        &self,
        entry: &ModelEntry,
        pin: PinId,
        offered: &Seal,
    ) -> Result<SealId> {
        if let Some(committed) = committed_seal(entry, pin) {
            return Ok(committed);
        }
        offered.check_against(&self.read_pin(entry, pin).await?)?;

        let mut cached = entry.manifests.lock().await;
        if let Some(committed) = committed_seal(entry, pin) {
            return Ok(committed);
        }
        let model = &entry.snapshot().model;
        let stored = self
            .storage
            .create_manifest(model, Manifest::Seal(pin), serialize(offered))
            .await?;
        let seal: Seal = parse(&stored)?;
        let sealed = Sealed {
            id: seal.id(),
            bytes: seal.bytes(),
            files: seal.files.len() as u32,
        };
        cached.insert(Manifest::Seal(pin), stored.into());
        entry.add_seal(pin, sealed);
        Ok(sealed.id)
    }

    /// Removes the pin and the seal of a revision that has left the rollout.
    pub(super) async fn remove(&self, entry: &ModelEntry, pin: PinId) {
        entry
            .manifests
            .lock()
            .await
            .retain(|manifest, _| manifest.pin() != pin);
        entry.large_files.lock().unwrap().remove(&pin);
        entry.remove_seal(pin);
        if let Err(error) = self
            .storage
            .remove_manifests(&entry.snapshot().model, pin)
            .await
        {
            tracing::warn!("an unused manifest stays behind: {error}");
        }
    }
}

fn remember_large_files(entry: &ModelEntry, id: PinId, pin: &Pin) -> Arc<LargeFiles> {
    let files = Arc::new(loans::large_files(pin));
    entry.large_files.lock().unwrap().insert(id, files.clone());
    files
}

fn seal_in_rollout(entry: &ModelEntry, pin: PinId) -> Option<SealId> {
    entry.snapshot().status.rollout.revision(pin)?.seal
}

fn committed_seal(entry: &ModelEntry, pin: PinId) -> Option<SealId> {
    seal_in_rollout(entry, pin).or_else(|| entry.seal(pin).map(|sealed| sealed.id))
}
