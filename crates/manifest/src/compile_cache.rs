//! What the control plane, the daemon and a pod's own containers agree on about compile caches.
//!
//! A compile cache is stored and spread as a model that has one file, its archive.

use serde::{Deserialize, Serialize};

use crate::{Error, Offer, Reason, Result, human};

/// Where every pod has the folder. Engines store absolute paths, so this must never change.
pub const FOLDER: &str = "/modelcache/compile";
/// Where a pod has our program, with all that it needs to run in the server's image.
pub const TOOLS: &str = "/modelcache/tools";
/// The names of the program and of its dynamic loader in [`TOOLS`].
pub const PROGRAM: &str = "modelcache";
pub const LOADER: &str = "loader";

/// The name of the model's one file.
pub const ARCHIVE: &str = "cache.tar";
pub const MAX_BYTES: u64 = 4 << 30;

/// The message of the container that fills a pod's folder, as JSON. Fields may only be added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RestoreReport {
    pub result: Restored,
    pub message: String,
    /// The name of the CompileCache for the pod's key. It is empty if the key was not complete.
    pub name: String,
    /// A hash of that key without the image's digest. It is empty if no answer came.
    pub fingerprint: String,
    /// The UID of that CompileCache, if it had an archive.
    pub uid: String,
    /// Whether it failed because of the archive itself.
    pub is_unusable: bool,
    pub milliseconds: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Restored {
    Hit,
    Miss,
    #[default]
    Failed,
}

pub fn check_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let message = format!(
        "the archive has {}, and the limit is {}; keep other files out of {FOLDER}",
        human(bytes),
        human(MAX_BYTES)
    );
    Err(Error::new(Reason::UnsafeArchive, message))
}

pub fn check_offer(offer: &Offer) -> Result<()> {
    match &offer.seal.files[..] {
        [file] if file.path.as_str() == ARCHIVE && offer.original.is_none() => {
            check_size(file.size)
        }
        _ => Err(Error::invalid(format!(
            "a compile cache is the one file {ARCHIVE}"
        ))),
    }
}
