//! The cluster half: placement and status as pure decisions, an engine that applies them, and gRPC in front.
//!
//! A shell tells the engine which models and nodes exist, and stores what it decides. This crate is internal to
//! modelcache and has no stable API.

mod backend;
mod decide;
mod engine;
pub mod kubernetes;
mod metrics;
mod model;
mod service;
pub mod standalone;
