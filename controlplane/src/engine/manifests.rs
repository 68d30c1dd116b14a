//! Stores pins and seals, and restores lost ones. Each is read from the storage once for all the
//! daemons that ask for it within a minute.

use std::{collections::HashMap, sync::Arc, time::Duration};

use modelcache_manifest::{
    Error, Evidence, Offer, Pin, PinId, Reason, Result, Revision, Seal, SealId, Source, weights,
};
use modelcache_origin::{Credentials, Resolved};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    entry::{ModelEntry, ModelSnapshot},
    recovery::{self, Recovery},
    uploads::Accepted,
};
use crate::{
    clock::unix_time,
    model::Model,
    policy::{
        loans::{self, LargeFiles},
        rollout::{self, Resolution, Sealed},
    },
    storage::{Manifest, Storage},
};

const CACHED_FOR: Duration = Duration::from_secs(60);
/// How long a manifest that could not be restored is left alone.
const MEND_RETRY_DELAY: Duration = Duration::from_secs(30);
/// The limit is far above the pin of 100,000 files with ordinary names, which has 20 MiB.
const MAX_PIN_BYTES: usize = 64 << 20;

pub struct Manifests {
    storage: Arc<dyn Storage>,
    recovery: Recovery,
}

fn parse<T: DeserializeOwned>(content: &[u8]) -> Result<T> {
    serde_json::from_slice(content).map_err(|error| {
        let message = format!(
            "a stored manifest is damaged ({error}); remove the model, and assign it again"
        );
        Error::new(Reason::Internal, message)
    })
}

pub(super) fn serialize(manifest: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(manifest).expect("a manifest is plain data")
}

fn serialize_pin(pin: &Pin) -> Result<Vec<u8>> {
    let content = serialize(pin);
    if content.len() > MAX_PIN_BYTES {
        let message = "the list of the selected files takes more than 64 MiB, which is the limit; \
                       narrow them with include or exclude";
        return Err(Error::new(Reason::TooManyFiles, message));
    }
    Ok(content)
}

impl Manifests {
    pub(super) fn new(storage: Arc<dyn Storage>, recovery: Recovery) -> Self {
        Self { storage, recovery }
    }

    pub async fn credentials(&self, entry: &ModelEntry) -> Result<Credentials> {
        self.storage.credentials(&entry.snapshot().model).await
    }

    pub async fn read(&self, entry: &ModelEntry, manifest: Manifest) -> Result<Arc<[u8]>> {
        let mut cached = entry.manifests.lock().await;
        if let Some(content) = cached.get(&manifest) {
            return Ok(content.clone());
        }
        // The future is boxed, since it is large and a call of each node may wait for the lock.
        let content = Box::pin(self.read_or_restore(entry, manifest, None))
            .await?
            .into();
        remember(entry, &mut cached, manifest, &content);
        Ok(content)
    }

    /// Returns `None` if the manifest is missing or damaged.
    async fn read_stored(&self, entry: &ModelEntry, manifest: Manifest) -> Result<Option<Vec<u8>>> {
        match self
            .storage
            .read_manifest(&entry.snapshot().model, manifest)
            .await
        {
            Ok(content) => {
                Ok(Some(content).filter(|content| recovery::is_right(entry, manifest, content)))
            }
            Err(error) if error.reason == Reason::ManifestLost => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The caller holds the entry's manifests, and gives their copy of this one as `cached`.
    async fn read_or_restore(
        &self,
        entry: &ModelEntry,
        manifest: Manifest,
        cached: Option<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        if let Some(content) = self.read_stored(entry, manifest).await? {
            return Ok(content);
        }
        let revision = manifest.pin().revision();
        let kind = manifest.kind();
        let found = match cached {
            Some(content) => Some(content),
            None => self.recovery.find(entry, manifest).await,
        };
        let Some(content) = found else {
            let message = format!(
                "the {kind} of revision {revision} is missing or damaged, and no node can give it; \
                 refresh the model"
            );
            return Err(Error::new(Reason::ManifestLost, message));
        };

        let model = &entry.snapshot().model;
        self.storage
            .replace_manifest(model, manifest, content.clone())
            .await?;
        tracing::warn!(model = %model.key, "the {kind} of revision {revision} was missing or damaged, and is restored");
        Ok(content)
    }

    /// Starts to check the model's stored manifests, and to restore the lost ones, unless that is
    /// under way or has just failed.
    pub fn mend(self: &Arc<Self>, entry: Arc<ModelEntry>) {
        let Ok(turn) = entry.mending.clone().try_lock_owned() else {
            return;
        };
        let manifests = self.clone();
        tokio::spawn(entry.stop.clone().run_until_cancelled_owned(async move {
            let _turn = turn;
            let mut has_failed = false;
            for manifest in entry.snapshot().manifests() {
                let cached = entry.manifests.lock().await;
                if !entry.snapshot().manifests().contains(&manifest) {
                    continue;
                }
                let copy = cached.get(&manifest).map(|content| content.to_vec());
                if let Err(error) = manifests.read_or_restore(&entry, manifest, copy).await {
                    tracing::warn!(model = %entry.snapshot().model.key, "{error}");
                    has_failed = true;
                }
            }
            if has_failed {
                tokio::time::sleep(MEND_RETRY_DELAY).await;
            }
        }));
    }

    pub(super) async fn read_seal(&self, entry: &ModelEntry, pin: PinId) -> Result<Seal> {
        parse(&self.read(entry, Manifest::Seal(pin)).await?)
    }

    pub(super) async fn read_pin(&self, entry: &ModelEntry, pin: PinId) -> Result<Pin> {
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

    /// Stores the pin that the model's source has resolved to.
    pub(super) async fn store_resolved(
        &self,
        entry: &ModelEntry,
        model: &Model,
        resolved: Resolved,
    ) -> Result<Resolution> {
        let Resolved {
            request,
            pin,
            warnings,
        } = resolved;
        rollout::check_version(
            model,
            &entry.snapshot().status.rollout,
            &Revision::new(&request, &pin),
        )?;

        let pin = self.store_pin(entry, model, pin).await?;
        remember_large_files(entry, pin.id(), &pin);
        Ok(Resolution::new(
            model,
            Revision::new(&request, &pin),
            warnings,
        ))
    }

    /// Stores the pin and the seal of an offer.
    pub(super) async fn store_upload(
        &self,
        entry: &ModelEntry,
        snapshot: &ModelSnapshot,
        offer: &Offer,
        Accepted { request, pin }: Accepted,
    ) -> Result<Resolution> {
        let mut warnings = Vec::from_iter(weights::duplicate_formats(&pin));
        warnings.extend(
            (pin.archives().is_none() && !snapshot.model.key.is_compile_cache())
                .then(|| weights::lone_archive(&pin))
                .flatten(),
        );

        let resolution = self
            .store_resolved(
                entry,
                &snapshot.model,
                Resolved {
                    request,
                    pin,
                    warnings,
                },
            )
            .await?;
        self.commit_seal(entry, resolution.revision.pin, &offer.seal)
            .await?;

        Ok(resolution)
    }

    /// Returns the pin that is stored afterwards. An earlier pin of the same revision may have
    /// other checksums or versions. It is replaced, unless a seal has been checked against it. It
    /// then only gains the new evidence.
    async fn store_pin(&self, entry: &ModelEntry, model: &Model, pin: Pin) -> Result<Pin> {
        let id = pin.id();
        let content = serialize_pin(&pin)?;
        let stored = match self
            .storage
            .create_manifest(model, Manifest::Pin(id), content.clone())
            .await
        {
            Err(error) if error.reason == Reason::ManifestLost => Vec::new(),
            stored => stored?,
        };
        if stored == content {
            return Ok(pin);
        }

        // The lock keeps a seal from being committed meanwhile.
        let mut cached = entry.manifests.lock().await;
        let has_seal = match self.storage.read_manifest(model, Manifest::Seal(id)).await {
            Ok(_) => true,
            Err(error) if error.reason == Reason::ManifestLost => {
                entry.committed_seal(id).is_some()
            }
            Err(error) => return Err(error),
        };
        if has_seal && recovery::is_right(entry, Manifest::Pin(id), &stored) {
            drop(cached);
            return self.add_evidence(entry, id, pin.evidence().clone()).await;
        }
        cached.remove(&Manifest::Pin(id));
        self.storage
            .replace_manifest(model, Manifest::Pin(id), content)
            .await?;
        Ok(pin)
    }

    /// The evidence of a revision that the model may have had before.
    pub(super) async fn stored_evidence(&self, entry: &ModelEntry, id: PinId) -> Result<Evidence> {
        match self.read_stored(entry, Manifest::Pin(id)).await? {
            Some(content) => Ok(parse::<Pin>(&content)?.evidence().clone()),
            None => Ok(Evidence::default()),
        }
    }

    /// Returns the pin that is stored afterwards.
    pub(super) async fn add_evidence(
        &self,
        entry: &ModelEntry,
        id: PinId,
        found: Evidence,
    ) -> Result<Pin> {
        let manifest = Manifest::Pin(id);
        let mut cached = entry.manifests.lock().await;
        let stored: Pin = match cached.get(&manifest) {
            Some(content) => parse(content)?,
            None => parse(&Box::pin(self.read_or_restore(entry, manifest, None)).await?)?,
        };
        let now = unix_time();
        if !found.adds_to(stored.evidence()) {
            return Ok(stored);
        }
        let pin = stored.with_evidence(found.seen_at(now));
        let content = serialize_pin(&pin)?;
        // The copy in memory restores the stored one, if this is cut off between its two steps.
        remember(entry, &mut cached, manifest, &content.clone().into());
        let model = &entry.snapshot().model;
        let outcome = self
            .storage
            .replace_manifest(model, manifest, content)
            .await;
        outcome.inspect_err(|_| drop(cached.remove(&manifest)))?;
        Ok(pin)
    }

    /// Returns the id of the revision's seal, which is the first one that any node offered.
    pub async fn commit_seal(
        &self,
        entry: &ModelEntry,
        pin: PinId,
        offered: &Seal,
    ) -> Result<SealId> {
        if let Some(committed) = entry.committed_seal(pin) {
            return Ok(committed);
        }
        offered.check_against(&self.read_pin(entry, pin).await?)?;

        let mut cached = entry.manifests.lock().await;
        if let Some(committed) = entry.committed_seal(pin) {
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
        remember(entry, &mut cached, Manifest::Seal(pin), &stored.into());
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

/// Puts a manifest among the entry's for a while. All of them would not fit into memory.
fn remember(
    entry: &ModelEntry,
    cached: &mut HashMap<Manifest, Arc<[u8]>>,
    manifest: Manifest,
    content: &Arc<[u8]>,
) {
    cached.insert(manifest, content.clone());
    let cache = Arc::downgrade(&entry.manifests);
    tokio::spawn(async move {
        tokio::time::sleep(CACHED_FOR).await;
        if let Some(cache) = cache.upgrade() {
            cache.lock().await.remove(&manifest);
        }
    });
}
