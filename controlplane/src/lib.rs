//! The control plane: it resolves each model's source, assigns the model to nodes, routes their
//! downloads, and reports status. It never moves a model's bytes.
//!
//! This crate is internal to modelcache and has no stable API.
//!
//! # Parts
//!
//! | Module | Does |
//! | --- | --- |
//! | `model` | A model's spec and status, as they are stored |
//! | `policy` | Every decision about one model, as pure functions |
//! | `engine` | Holds the models and nodes in memory, and applies the policy |
//! | `service` | The gRPC services for admins and for daemons |
//! | [`kubernetes`], [`standalone`] | The two *backends*. One runs in each process |
//!
//! A backend tells the engine which models and nodes exist. It stores what the engine decides
//! (`storage`), and says who may call (`authority`).
//!
//! # What runs concurrently
//!
//! One task for each model, and two for each daemon's stream. In Kubernetes there is also one loop
//! that plans for all controllers. Only the leader runs any of these.
//!
//! # What a crash can lose
//!
//! Nothing that was shown to a daemon or a caller: pins, seals and rollouts are stored first.
//! Routes and the nodes' reports live in memory, and a new leader rebuilds them as daemons
//! reconnect.

mod authority;
mod clock;
mod engine;
mod index;
pub mod kubernetes;
mod metrics;
mod model;
mod policy;
mod service;
pub mod standalone;
mod storage;

pub use self::{kubernetes::ModelPolicy, policy::scope::ScopedPolicy};
