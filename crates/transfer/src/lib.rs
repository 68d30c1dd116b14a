//! Gets one blob from an origin or from peers, and serves it to peers while it arrives.
//!
//! This crate is internal to modelcache and has no stable API. It knows nothing of models,
//! assignments or pods. [`Fetcher::get`] takes a [`BlobRequest`], and returns a [`BlobHandle`] to
//! read the blob while it arrives and to wait for its end. [`peer`] has the protocol between nodes.
//!
//! # What it owns
//!
//! A process has one [`Fetcher`]. That owns the memory for pieces, the threads that hash and write
//! them, the bandwidth limits, and the list of downloads in flight. [`Limits`] sizes all of these.
//!
//! # What runs concurrently
//!
//! Each request is a task. Requests for one fetch key take turns (`flight`), so the first one
//! downloads and the others find the blob stored. A download (`download`) picks a source, which
//! asks for many pieces at once (`source`). The pieces enter a `pipeline` in order, which hashes
//! and then writes them on two fixed pools of threads (`workers`). A piece holds its buffer from
//! its request until it is written, so the memory budget (`buffers`) also bounds every queue.
//!
//! A download takes its flight's turn, then the store's fetch lock, then memory. Every std mutex in
//! this crate is held for a few statements, and never together with another.
//!
//! # Where a download is retried
//!
//! | What fails | Where | What happens |
//! | --- | --- | --- |
//! | One request to the origin | `source/origin.rs` | Repeated, as `RetryPolicy` allows |
//! | A peer | `download.rs`, `after_peer` | The selector names another source |
//! | The file's digest | `verdict.rs` | The file is read again, three times in all |
//!
//! After those, the request fails. Its caller decides when to ask again: for a daemon, that is
//! `retry_delay` in `daemon/src/replicas/state.rs`.
//!
//! # What a crash can lose
//!
//! The pieces in memory. Those on disk are verified against their table, and resumed.

mod buffers;
mod download;
mod fetcher;
mod flight;
mod handle;
mod limits;
pub mod peer;
mod pipeline;
mod progress;
mod request;
mod resources;
mod source;
pub mod task;
#[cfg(test)]
mod tests;
mod throttle;
mod verdict;
mod workers;

pub use self::{
    fetcher::Fetcher,
    handle::{BlobHandle, BlobReader},
    limits::Limits,
    progress::Progress,
    request::{Batch, BlobRequest, OriginSource, PeerSource},
    resources::Counters,
};
