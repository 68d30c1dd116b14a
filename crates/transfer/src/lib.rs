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
//! downloads and the others find the blob stored. A download (`download`) takes over what an
//! earlier one left (`resume`). It then picks an `upstream`, which is the origin or some peers, and
//! asks for many pieces at once. The pieces enter a `pipeline`, which writes and hashes them on two
//! fixed pools of threads (`workers`).
//!
//! | What is scarce | Where it is shared out |
//! | --- | --- |
//! | The way to an origin | `upstream/origin/window.rs` |
//! | The way to a peer | `peer/link.rs` |
//! | Bandwidth between batches | `priority`, and `throttle` for a configured limit |
//! | Memory | `buffers`, by the budgets in [`Limits`] |
//!
//! A download takes its flight's turn, then the store's fetch lock, then a slot on a link, then
//! memory. Every std mutex in this crate is held for a few statements.
//!
//! # Where a download is retried
//!
//! These are all the layers, from the innermost outwards.
//!
//! In `crates/origin/src`, within one request:
//!
//! | What fails | Where | What happens |
//! | --- | --- | --- |
//! | A token | `http.rs`, `send` | Renewed, once |
//! | A download link | `download_link.rs` | Replaced, at most once a second |
//! | A range, or a non-transient error | `file.rs`, `open` | Asked again, three times in 1.3 s |
//! | A replaced object | `bucket/object.rs` | Its pinned version is read |
//!
//! If a range is still refused after that, the whole file is requested.
//!
//! In this crate, within one [`BlobRequest`]:
//!
//! | What fails | Where | What happens |
//! | --- | --- | --- |
//! | A late range | `upstream/origin/range.rs` | Its rest is requested too, up to three times |
//! | A resumable file | `upstream/origin`, `range` and `stream` | Resumed, while it makes progress |
//! | Any other file | `download.rs`, `after_origin_failure` | Starts over, for `--retry-for` |
//! | A peer's late piece | `upstream/peers` | Another parent is asked too, or else a spare |
//! | A busy peer | `peer/client.rs`, `piece` | Asked again every 100 ms |
//! | A peer | `download.rs`, `after_peer` | The selector names another upstream |
//! | The file's digest | `verdict.rs` | The file is read again, three times in all |
//!
//! A resumable file fails once `--retry-for` has passed without progress. While the origin
//! throttles, the limit for any file is 10 minutes instead.
//!
//! In `daemon/src`, after the request has failed:
//!
//! | What fails | Where | What happens |
//! | --- | --- | --- |
//! | Space, or the seal | `replicas/download.rs` | Fetched again within the attempt |
//! | A file that a peer found wrong | `replicas/download.rs` | The same, if a reread confirms it |
//! | A daemon's attempt | `replicas/state.rs`, `retry_delay` | Repeated without end, with backoff |
//! | `pull`, as the file changed | `pull.rs` | Resolved and fetched again, twice |
//!
//! The backoff grows up to 30 seconds, 10 minutes or 6 hours, depending on the reason.
//!
//! In `controlplane/src`:
//!
//! | What fails | Where | What happens |
//! | --- | --- | --- |
//! | A source that changed before its seal | `policy/rollout.rs`, `is_outdated` | Resolved again |
//! | A resolve | `engine/resolver.rs` | Repeated |
//! | A writer's run | `policy/writer.rs` | Repeated, up to the writer's `attempts` |
//!
//! # What a crash can lose
//!
//! The pieces that are not hashed yet, which the read-ahead bounds. The others are verified against
//! their table, and resumed.

mod buffers;
mod download;
mod fetcher;
mod flight;
mod handle;
mod limits;
mod machine;
pub mod peer;
mod pipeline;
mod priority;
mod progress;
mod request;
mod resources;
mod resume;
mod slots;
pub mod task;
#[cfg(test)]
mod tests;
mod throttle;
mod upstream;
mod verdict;
mod verifier;
mod workers;

pub use self::{
    fetcher::Fetcher,
    handle::{BlobHandle, BlobReader, Checkpoint, Reading},
    limits::Limits,
    machine::Machine,
    priority::{Priority, Urgency},
    progress::{Progress, ShareProgress},
    request::{Batch, BlobRequest, OriginSource, PeerSource},
    resources::Counters,
};
