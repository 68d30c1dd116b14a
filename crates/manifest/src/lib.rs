//! What a model is: its source, file selection, pin and seal, and what the two halves tell each other about it.
//!
//! No I/O happens here. This crate is internal to modelcache and has no stable API.

mod archives;
mod assignment;
mod bucket;
mod checksum;
mod digest;
mod error;
mod foreign;
mod hub;
mod image;
pub mod link;
pub mod loading;
mod name;
pub mod notice;
mod path;
mod pin;
mod report;
mod request;
mod route;
mod seal;
mod selection;
mod signed_url;
mod size;
mod source;
mod text;
mod warning;
pub mod weights;

pub use archives::{Archive, Archives, is_archive_name};
pub use assignment::{
    Assignment, CURRENT, Desired, InUse, Mounts, Need, Revision, Staging, WRITER_FOLDER, Writing,
};
pub use bucket::{Bucket, BucketSource, Cloud};
pub use checksum::{Algorithm, Checksum};
pub use digest::{Digest, FetchKey, PinId, SealId};
pub use error::{Error, Reason, Result, causes, find_cause, quoted};
pub use foreign::ForeignSource;
pub use hub::{HubSource, is_commit};
pub use image::{ImageSource, Reference};
pub use name::{ModelKey, Name, NodeName};
pub use path::RelPath;
pub use pin::{Check, MAX_FILES, Origin, Pin, PinnedFile, Verification};
pub use report::{Capacity, FetchReport, NodeReport, ReplicaReport, ReplicaState, Traffic};
pub use request::{Identity, Match, Request};
pub use route::{MAX_SHARES, Peer, Route, Supply};
pub use seal::{Seal, SealedFile};
pub use selection::Selection;
pub use size::{Amount, Rate, human};
pub use source::{Source, redact};
pub use text::{decoded_text, pem_text, plain_text};
pub use warning::{Warning, WarningReason, some_quoted};

/// Gives a validated string type its conversions, so that deserialising checks it too.
macro_rules! text_type {
    ($type:ty) => {
        impl TryFrom<String> for $type {
            type Error = $crate::Error;
            fn try_from(text: String) -> $crate::Result<Self> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> String {
                value.to_string()
            }
        }
    };
}
pub(crate) use text_type;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(7070),
        failure_persistence: None,
        ..Config::default()
    }
}
