//! The daemon: it keeps one node's cache in line with the control plane's assignments, and answers
//! for what is there. It never calls Kubernetes. [`Pull`], [`offline`] and [`carry`] work on a
//! cache folder without a daemon.
//!
//! This crate is internal to modelcache and has no stable API.
//!
//! # Parts
//!
//! Each part owns its state, and is given the parts that it calls. `node.rs` wires them.
//!
//! | Module | Owns |
//! | --- | --- |
//! | `cache` | The store, the fetcher and the origins. It fetches and publishes one revision |
//! | `replicas` | The assignments, and each replica's state. It downloads, and retries |
//! | `upload` | The uploads in progress, which bring revisions that have no origin |
//! | `views` | The folders of collections, and the Hub caches |
//! | `gc` | Eviction, which `gc/plan.rs` decides, and the namespaces' quota |
//! | `control` | The connection to the control plane, and what admins ask through it |
//! | `api` | The gRPC, HTTP and peer routes. It has no state of its own |
//! | `hub` | The Hub endpoint: what it knows of the Hub, its downloads and its budget |
//! | `auth` | The node's certificate, and the checks on callers |
//! | `workloads` | What is known of those who read the model folders |
//! | `mend` | Putting back the files and links that the cache folder has lost |
//! | `scrub` | Finding files that were damaged on the disk |
//!
//! In a cluster, callers and readers are pods. `node.rs` chooses the implementations of `Auth` and
//! `Workloads` for that, and no other module knows whether it runs in a cluster.
//!
//! # What runs concurrently
//!
//! - One task for each replica (`replicas/reconcile.rs`), and one for each file that it downloads.
//! - One task for the stream to the control plane. Only it changes the assignments and routes.
//! - Periodic tasks: inspection, scrub, the budget, unpublishing, progress files, views, and saving
//!   state.
//! - One task for each request of a caller, a peer or an admin.
//!
//! # Lock order
//!
//! Whoever holds several of these takes them in this order:
//!
//! 1. A download slot (`replicas/download.rs`), or the scrubber's lock for verifying.
//! 2. The quota's lock for admitting (`gc/quota.rs`), or a state file's lock (`state_file.rs`).
//! 3. `Replicas::lock_folders`, the Hub endpoint's budget, or a slot for checking the disk
//!    (`replicas/reconcile.rs`).
//! 4. The store's file locks, in the order that its crate's documentation gives.
//! 5. A replica's state.
//! 6. Any other std mutex or watch channel. Each is held for a few statements, without an await.
//!
//! An eviction holds 3 and 4 while it asks the control plane what pods mount, for at most 20 s.
//!
//! # What a crash can lose
//!
//! A crash loses the routes, what pods mount, the leases and each replica's count of failures. The
//! assignments and the certificate are saved, and a replica's state is rebuilt from the disk. So a
//! restarted daemon gives hits with no control plane. It evicts nothing until it has reconnected.

mod api;
mod approval;
mod auth;
mod cache;
pub mod carry;
mod control;
mod disk_advice;
mod gc;
mod hub;
mod mend;
mod metrics;
mod node;
pub mod offline;
mod processor;
mod pull;
mod replicas;
mod scrub;
mod state_file;
mod tasks;
mod upload;
mod views;
mod workloads;

pub use self::{
    cache::Cache,
    hub::HubSettings,
    node::{Mode, Node, NodeSettings},
    pull::{Pull, Pulled, TakeFrom},
    scrub::ScrubSettings,
};
