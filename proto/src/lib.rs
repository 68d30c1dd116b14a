//! The `modelcache.v1` gRPC API and its generated client.
//!
//! [`v1`] is public, and only grows. Everything else in this crate is internal to modelcache.
//!
//! The crate holds no state and starts no task. `build.rs` generates the messages, clients and
//! servers from the `.proto` files. The modules are:
//!
//! - [`v1`]: the public API, with helpers for its messages in `v1_conversions`.
//! - `fleet`: the internal API between daemons and the control plane. `fleet_conversions` converts
//!   its messages to and from the domain types.
//! - `codec`: the buffers of the internal API.
//! - `chunks`: splits and joins the JSON of pins and seals.
//! - `status`: converts errors to and from gRPC statuses.

pub mod v1 {
    tonic::include_proto!("modelcache.v1");
}

#[doc(hidden)]
pub mod fleet {
    tonic::include_proto!("modelcache.internal.v1");
}

#[doc(hidden)]
pub mod chunks;
mod codec;
mod fleet_conversions;
#[doc(hidden)]
pub mod status;
mod v1_conversions;

#[doc(hidden)]
pub use fleet_conversions::Skipped;

/// The encoded descriptors of all the `.proto` files, for gRPC reflection.
#[doc(hidden)]
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest message that modelcache's own clients and its Fleet service accept.
#[doc(hidden)]
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
