//! Eviction, and the namespaces' quota.
//!
//! | Question | Answered in |
//! | --- | --- |
//! | What must stay, and what goes first? | [`plan`], with [`mounts`]. Both are pure |
//! | May this daemon evict at all? | `may_evict` in `workloads.rs`, in the crate's root |
//! | When does an eviction run, and how much does it free? | [`run`] |
//! | How is a folder removed without taking it from a pod? | [`remove`] |
//! | When does a deleted model's folder go? | [`unpublish`] |
//! | May a namespace store more? | [`quota`] |
//! | When do the Hub endpoint's files go, apart from these evictions? | `hub/files/space.rs` |
//! | How does `gc` work on a folder with no daemon? | `offline.rs`, in the crate's root |
//!
//! Downloads protect their files by leases in the store, and a plan knows nothing else of them.
//! One eviction runs at a time, since it holds `Replicas::lock_folders`.
//!
//! A crash can leave a folder withdrawn, which the next start restores. It can also leave blobs
//! without a revision, which the next eviction removes.

pub mod mounts;
pub mod plan;
pub mod quota;
pub mod remove;
pub mod report;
pub mod run;
pub mod unpublish;
