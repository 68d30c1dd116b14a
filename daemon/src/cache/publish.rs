//! Makes a revision of fetched files: unpacks them if they are archives, and publishes them.

use modelcache_manifest::{Error, Reason, Result, Revision, Warning};
use modelcache_store::{
    Activity, Store,
    model::{Record, Unpacking},
    space::{Needs, Reservation},
};

use super::fetch::{Fetched, RevisionFetch};

/// A revision that has all its blobs, and is not visible yet.
pub struct Assembled {
    pub record: Record,
    /// The entries of its archives.
    pub entries: Vec<Reservation>,
    activity: Activity,
}

/// Why a revision's archives were not unpacked.
pub enum Unassembled {
    /// They will never be. Reading them again would give the same error.
    Refused(Error),
    /// Their entries need this much, which is more than there is.
    NoRoom(Error, Needs),
    Failed(Error),
}

impl From<Error> for Unassembled {
    fn from(error: Error) -> Self {
        match error.reason {
            Reason::NoSpace | Reason::CacheUnusable | Reason::Internal => Self::Failed(error),
            _ => Self::Refused(error),
        }
    }
}

impl RevisionFetch<'_> {
    pub async fn assemble(
        &self,
        fetched: Fetched,
        revision: Revision,
        warnings: Vec<Warning>,
    ) -> Result<Assembled, Unassembled> {
        let Fetched { seal, activity } = fetched;
        let mut record = Record::new(revision, &self.pin, seal, self.progress.traffic());
        record.warnings = warnings;
        let mut assembled = Assembled {
            record,
            entries: Vec::new(),
            activity,
        };

        let pin = self.pin.clone();
        let lease = self.lease.clone();
        let stop = self.stop.clone();
        let unpack = move |store: &Store| {
            let Some(archives) = pin.archives() else {
                return Ok(assembled);
            };
            let record = &mut assembled.record;
            let unpacking = Unpacking {
                store,
                pin: &pin,
                archives,
                seal: &record.seal,
                stop: &stop,
            };
            let unpacked = match unpacking.unpack(&lease) {
                Err(error) if error.reason == Reason::NoSpace => {
                    return Err(Unassembled::NoRoom(error, unpacking.measure()?));
                }
                outcome => outcome?,
            };
            record.unpacked = Some(unpacked.files);
            let earlier_warnings = std::mem::take(&mut record.warnings).into_iter();
            record.warnings = Warning::condense(earlier_warnings.chain(unpacked.warnings));

            let needs = Needs {
                files: unpacked.entries,
                revision: record.footprint(),
            };
            if let Err(error) = store.space().check(&needs) {
                return Err(Unassembled::NoRoom(error, needs));
            }
            assembled.entries = needs.files;
            Ok(assembled)
        };
        self.cache.with_store(unpack).await
    }

    pub async fn publish(&self, assembled: Assembled) -> Result<Record> {
        let model = self.model.clone();
        let publish = move |store: &Store| {
            let Assembled {
                record, activity, ..
            } = assembled;
            store.revision(&model, &record).publish(&activity)?;
            Ok(record)
        };
        self.cache.with_store(publish).await
    }

    /// Keeps a copy of the pin beside the record. A failure is ignored, since a daemon's next
    /// inspection saves it, and an export can do without.
    pub async fn save_pin(&self, record: Record) -> Record {
        let model = self.model.clone();
        let pin = self.pin.clone();
        let save = move |store: &Store| {
            let _ = store.revision(&model, &record).save_pin(&pin);
            record
        };
        self.cache.with_store(save).await
    }
}
