//! The record of a published revision.

use std::time::UNIX_EPOCH;

use modelcache_manifest::{Pin, Revision, Seal, SealedFile, Traffic, Warning};
use serde::{Deserialize, Serialize};

use crate::{blob::Blob, space::Footprint};

/// Says what a revision's folder holds, and where it came from. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub revision: Revision,
    pub origin: String,
    pub seal: Seal,
    /// The model's files, if the sealed ones are archives of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unpacked: Option<Vec<SealedFile>>,
    /// The warnings that the files themselves cannot show: those of a pull's listing, and those of
    /// the filters on archives or on a writer's output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
    #[serde(default)]
    pub traffic: Traffic,
    /// When it was published, in seconds since 1970.
    #[serde(default)]
    pub published_at: Option<u64>,
}

impl Record {
    pub fn new(revision: Revision, pin: &Pin, seal: Seal, traffic: Traffic) -> Self {
        Self {
            revision: Revision {
                seal: Some(seal.id()),
                bytes: seal.bytes(),
                files: seal.files.len() as u32,
                ..revision
            },
            origin: pin.origin().to_string(),
            seal,
            unpacked: None,
            warnings: Vec::new(),
            traffic,
            published_at: UNIX_EPOCH.elapsed().ok().map(|since| since.as_secs()),
        }
    }

    /// The files in the revision's folder.
    pub fn files(&self) -> &[SealedFile] {
        self.unpacked.as_ref().unwrap_or(&self.seal.files)
    }

    /// What the revision takes apart from its blobs.
    pub fn footprint(&self) -> Footprint {
        Footprint::of_revision(self.files().iter().map(|file| &file.path))
    }

    /// The revision's name, which is that of its folder.
    pub fn name(&self) -> String {
        self.revision.pin.revision()
    }
}

impl From<&SealedFile> for Blob {
    fn from(file: &SealedFile) -> Self {
        Self {
            sha256: file.sha256,
            size: file.size,
        }
    }
}
