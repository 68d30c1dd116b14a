//! The domain types that the daemon and the control plane share: what a model is, and what they
//! tell each other about it.
//!
//! A model passes through three forms:
//!
//! - A [`Request`] is what a user asks for: a [`Source`] and a [`Selection`] of its files.
//! - A [`Pin`] is what the origin listed when the request was resolved. Its hash names the
//!   revision.
//! - A [`Seal`] holds the SHA-256 of every file, and is made from the first complete download.
//!
//! The crate holds no state, starts no task and opens no file or socket, so a crash loses nothing
//! here. Other crates store its types as JSON, so the serialized names, and everything that is
//! hashed into an id or a key, are stored formats that must not change.
//!
//! The modules, by subject:
//!
//! - Sources: `source`, with `hub`, `bucket`, `image`, `volume`, `foreign`, `signed_url` and `uri`.
//! - The manifests of registries: [`oci`].
//! - Requests: `request` and `selection`, which `filter` and `wildcard` apply.
//! - Revisions: `pin`, `seal`, `upload`, `archives`, `checksum` and `digest`.
//! - Checks of a model's files: [`weights`], [`loading`] and `warning`.
//! - Which revisions may be published: `policy` and [`signature`].
//! - Messages between the control plane and daemons: `assignment`, `report` and `route`.
//! - What pods see in a model's folder: [`link`], [`notice`] and `collection`.
//! - A pod's folder of compiled kernels: [`compile_cache`].
//! - Validated values and errors: `name`, `path`, `size`, `text` and `error`.
//!
//! This crate is internal to modelcache and has no stable API.

mod archives;
mod assignment;
mod bucket;
mod checksum;
mod collection;
pub mod compile_cache;
mod digest;
mod error;
mod filter;
mod foreign;
mod hub;
mod image;
pub mod link;
pub mod loading;
mod name;
pub mod notice;
pub mod oci;
mod path;
mod pin;
mod policy;
mod report;
mod request;
mod route;
mod seal;
mod selection;
pub mod setting;
pub mod signature;
mod signed_url;
mod size;
mod source;
mod text;
mod upload;
mod uri;
mod volume;
mod warning;
pub mod weights;
mod wildcard;

pub use archives::{Archive, Archives, is_archive_name};
pub use assignment::{
    Assignment, CURRENT, Desired, Forbidden, InUse, Mounts, Need, Revision, Staging, WRITER_FOLDER,
    Writing,
};
pub use bucket::{Bucket, BucketSource, Cloud};
pub use checksum::{Algorithm, Checksum};
pub use collection::Collection;
pub use digest::{Digest, FetchKey, PinId, SealId};
pub use error::{Error, Reason, Result, causes, find_cause, quoted};
pub use filter::Filter;
pub use foreign::ForeignSource;
pub use hub::{HubName, HubSource, checked_revision, is_commit};
pub use image::{ImageSource, Reference};
pub use name::{ModelKey, Name, NodeName};
pub use path::RelPath;
pub use pin::{Check, MAX_FILES, Origin, Pin, PinnedFile, Verification};
pub use policy::{Approval, Candidate, Policy};
pub use report::{Capacity, Damage, FetchReport, NodeReport, ReplicaReport, ReplicaState, Traffic};
pub use request::{Identity, Match, Request};
pub use route::{Loan, MAX_SHARES, Peer, PeerSet, Route, Supply, peer_path};
pub use seal::{Seal, SealedFile};
pub use selection::Selection;
pub use signature::{Contents, Evidence, Signer};
pub use size::{Amount, Rate, human};
pub use source::Source;
pub use text::{decoded_text, pem_text, plain_text};
pub use upload::{Offer, Original, Scope};
pub use uri::redact;
pub use volume::VolumeSource;
pub use warning::{Warning, WarningReason, quoted_list};

/// Converts a validated type from and to `String`, so that deserialising validates it too.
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

/// Returns a proptest configuration with a fixed seed, so that every run tries the same cases.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};

    Config {
        rng_seed: RngSeed::Fixed(7070),
        failure_persistence: None,
        ..Config::default()
    }
}
