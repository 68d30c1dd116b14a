//! What the daemon serves. These modules own no state: they read the replicas and the disk.
//!
//! | Route | Module |
//! | --- | --- |
//! | `modelcache.v1.NodeCache` | [`grpc`] |
//! | `/v1/lookup`, `/v1/ensure` | [`http`] |
//! | `modelcache.internal.v1.CompileCaches` | [`compile_caches`] |
//! | `/peer/v1/…` | [`peers`] |
//! | `/peer/hub/…` | `hub/files/lender.rs`, in the crate's root |
//! | `modelcache.internal.v1.Uploads` | `upload/call.rs`, in the crate's root |
//! | `/healthz` | [`health`] |
//! | `/metrics` | [`metrics`] |
//!
//! The first three share a [`handler`], which checks the caller and then uses [`lookup`],
//! [`ensure`] or [`list`]. A lookup needs neither the origin nor the control plane.

pub mod answer;
pub mod compile_caches;
pub mod ensure;
pub mod grpc;
pub mod handler;
pub mod health;
pub mod http;
pub mod list;
pub mod lookup;
pub mod metrics;
pub mod peers;
pub mod query;
