//! Puts back what a published revision has lost, from what remains of it.
//!
//! | Lost | Comes back from |
//! | --- | --- |
//! | A file of the revision's folder | Its blob |
//! | A blob | The revision's link to it |
//! | A piece table | The blob's bytes |
//! | A provenance | The record and the pin |
//! | The record | The daemon's memory, or else the control plane's seal |

use std::collections::{BTreeSet, HashMap, HashSet};

use modelcache_manifest::{Pin, Result, SealedFile};

use super::RevisionDir;
use crate::{
    blob::{Blob, Effort, Provenance, stamp},
    fs::{self, IoContext},
    space::Needs,
};

impl RevisionDir<'_> {
    /// Mends what an intact revision has outside its folder, apart from piece tables. Returns the
    /// kinds of things that it has put back. No eviction may run meanwhile.
    pub fn mend(&self, pin: Option<&Pin>) -> Result<BTreeSet<&'static str>> {
        let mut mended = BTreeSet::new();
        if self.mend_record()? {
            mended.insert("record");
        }

        let mut seen = HashSet::new();
        for file in self
            .record
            .files()
            .iter()
            .filter(|file| seen.insert(file.sha256))
        {
            if self.restore_blob(file)? {
                mended.insert("blob");
            }
        }
        if let Some(pin) = pin
            && self.restore_provenances(pin)?
        {
            mended.insert("provenance");
        }
        Ok(mended)
    }

    /// Rebuilds each missing piece table by reading its blob. Returns whether there was one.
    pub fn mend_tables(&self) -> Result<bool> {
        let blobs = self.store.blobs();
        let mut has_mended = false;
        let mut seen = HashSet::new();
        let files = self.record.files().iter().chain(&self.record.seal.files);
        for file in files.filter(|file| seen.insert(file.sha256)) {
            has_mended |= blobs.restore_table(file.into())?;
        }
        Ok(has_mended)
    }

    fn mend_record(&self) -> Result<bool> {
        let layout = &self.store.layout;
        let name = self.record.name();
        if self.store.model(self.model).record(&name)?.is_some() {
            return Ok(false);
        }
        let _activity = self.store.begin()?;
        fs::create_folders(&layout.records_of(self.model))?;
        self.store
            .write_json(&layout.record(self.model, &name), self.record)?;
        Ok(true)
    }

    /// Links a missing blob to the revision's file again. Returns whether it did.
    pub fn restore_blob(&self, file: &SealedFile) -> Result<bool> {
        let path = self.actual_path().join(&file.path);
        self.store.blobs().restore_from(&path, file.into())
    }

    fn restore_provenances(&self, pin: &Pin) -> Result<bool> {
        let blobs = self.store.blobs();
        let pin = self.record.seal.fill_pin(pin.clone())?;
        let mut has_restored = false;
        for (pinned, sealed) in pin.files().iter().zip(&self.record.seal.files) {
            let provenance = || Provenance {
                checksum: pinned.checksum.clone(),
                ..Provenance::now(
                    sealed.into(),
                    self.record.origin.clone(),
                    sealed.path.clone(),
                )
            };
            if blobs.exists(sealed.sha256) {
                has_restored |= blobs.restore_provenance(pin.fetch_key(pinned), provenance)?;
            }
        }
        Ok(has_restored)
    }

    /// Makes the right files of a damaged revision's folder available to its download. It needs no
    /// stored record: `self` has the one that the revision should have.
    pub fn recover_files(&self, pin: &Pin) -> Result<()> {
        let folder = self.actual_path();
        if !folder.is_dir() {
            return Ok(());
        }
        let blobs = self.store.blobs();
        for (pinned, sealed) in pin.files().iter().zip(&self.record.seal.files) {
            let key = pin.fetch_key(pinned);
            let path = folder.join(&sealed.path);
            if blobs.contains(key) || !stamp::is_intact(&path, sealed.into())? {
                continue;
            }
            // The file is read first, since a provenance gives access to any blob of that digest.
            let file = std::fs::File::open(&path).context("open", &path)?;
            if blobs
                .verify(&file, sealed.sha256, Effort::all_cores())
                .context("read", &path)?
            {
                self.restore_blob(sealed)?;
                let origin = self.record.origin.clone();
                blobs.restore_provenance(key, || {
                    Provenance::now(sealed.into(), origin, sealed.path.clone())
                })?;
            }
        }
        Ok(())
    }

    /// Publishes the revision from its stored blobs, after reading those that its folder lacks.
    /// Returns false if one is missing or wrong.
    pub fn restore_from_blobs(&self) -> Result<bool> {
        let blobs = self.store.blobs();
        let lease = blobs.lease();
        let folder = self.actual_path();
        let mut lacking = Vec::<Blob>::new();
        for file in self.record.files() {
            if !stamp::is_intact(&folder.join(&file.path), file.into())? {
                lease.hold_blob(file.sha256);
                lacking.push(file.into());
            }
        }
        for blob in &lacking {
            if !stamp::is_intact(&self.store.layout.blob(blob.sha256), *blob)? {
                return Ok(false);
            }
        }
        for blob in lacking {
            if !blobs.recheck(blob, &lease)? {
                return Ok(false);
            }
        }
        self.publish(&self.store.begin()?)?;
        Ok(true)
    }

    /// Removes the files that are known to be wrong, if that makes room on the disk for the needs
    /// of their replacements. Returns whether it did. A process that has one open keeps it, and its
    /// space.
    pub fn remove_corrupt_files(&self, needs: &Needs) -> Result<bool> {
        let folder = self.actual_path();
        let mut corrupt = Vec::new();
        let mut sizes = HashMap::new();
        for file in self.record.files() {
            let path = folder.join(&file.path);
            if let Some(found) = fs::metadata(&path)?
                && !stamp::is_intact(&path, file.into())?
            {
                sizes.insert(file.sha256, found.len());
                corrupt.push((path, file));
            }
        }
        if !self
            .store
            .space()
            .would_fit_after_freeing(needs, sizes.values().sum())?
        {
            return Ok(false);
        }

        for (path, file) in corrupt {
            fs::remove(&path)?;
            let blob = self.store.layout.blob(file.sha256);
            if blob.exists() && !stamp::is_intact(&blob, file.into())? {
                self.store.blobs().remove(file.sha256)?;
            }
        }
        Ok(true)
    }

    /// The stored copy of the revision's pin. It is `None` if that is missing or damaged.
    pub fn pin(&self) -> Result<Option<Pin>> {
        let pin: Option<Pin> =
            fs::read_json(&self.store.layout.pin(self.model, &self.record.name()))?;
        Ok(pin.filter(|pin| pin.id() == self.record.revision.pin))
    }

    /// Keeps a copy of the pin, without any secret. It is not synced, since the control plane has
    /// it too.
    pub fn save_pin(&self, pin: &Pin) -> Result<()> {
        let path = self.store.layout.pin(self.model, &self.record.name());
        let Some(pin) = pin.without_secrets() else {
            return Ok(());
        };
        let content = serde_json::to_vec(&pin).context("write", &path)?;
        std::fs::write(&path, content).context("write", &path)
    }
}
