//! The backend for Kubernetes. Its API holds all durable state, and a Lease elects the one
//! control-plane pod that acts on it.
//!
//! | Module | Does |
//! | --- | --- |
//! | `server` | Runs one instance: it follows the leader until it wins the `lease` |
//! | `cluster` | Watches the cluster, and indexes what it has seen |
//! | `controllers` | Decide what should exist, one folder for each subject |
//! | `reconcile`, `queue` | The leader's loop, which gives each change to the controllers it concerns |
//! | `action`, `drift`, `apply` | Describe a write, find whether it is needed, and send it |
//! | `objects` | The volumes and Jobs that several controllers build |
//! | `crds` | The custom resources |
//! | `storage`, `credentials`, `auth` | What the engine and the gRPC services need of a backend |
//! | `volume_reader` | The Jobs that upload `pvc://` sources |
//! | `compile_cache` | Which archive of kernels a pod gets, and which pod may upload one |
//! | `write_proof` | How a caller with no token shows that it may write a model |
//! | `certs` | The certificate authority |
//! | `leader_proxy` | Passes a follower's calls on to the leader |
//! | `webhook` | The admission webhooks for pods |
//! | [`plugin`] | The client side of `kubectl modelcache` |
//!
//! Every instance watches the cluster, serves the webhooks and the proxy, and may create or rotate
//! the CA. Only the leader writes anything else. A crash loses nothing, since every plan is made
//! from the cluster's state. A leader that loses the Lease exits, so that nothing of its term goes
//! on.

mod action;
mod api;
mod apply;
mod auth;
mod certs;
mod cluster;
mod compile_cache;
mod controllers;
mod crds;
mod credentials;
mod drift;
mod events;
mod leader_proxy;
mod lease;
mod names;
mod objects;
pub mod plugin;
mod quantity;
mod queue;
mod reconcile;
mod server;
mod settings;
mod storage;
#[cfg(test)]
mod testing;
mod uninstall;
mod upgrade;
mod volume_reader;
mod webhook;
mod write_proof;

pub use self::{
    crds::policy::ModelPolicy,
    server::{PodIdentity, run},
    settings::{CompileCacheSettings, DaemonDefaults, Settings, WebhookSettings},
    uninstall::uninstall,
    upgrade::{apply_definitions, await_daemons},
};
