//! The client side of `kubectl modelcache`. It runs on an admin's machine, and reaches the cluster
//! with that admin's own kubeconfig.

mod cluster;
mod doctor;
mod why;

pub use self::{cluster::Cluster, why::Explanation};
