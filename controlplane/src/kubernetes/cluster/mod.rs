//! What the control plane knows of the cluster.
//!
//! [`watches`] keep a copy of each kind of object, on a task each. A [`snapshot`] is those copies
//! at one moment. A [`view`] adds what follows from it: each node's group ([`membership`]), and
//! what pods mount ([`usage`]). A snapshot may lag, so [`pods`] reads the API server where that
//! matters.

mod lean;
pub mod membership;
pub mod object;
pub mod pods;
pub mod slim_pod;
pub mod snapshot;
pub mod usage;
pub mod view;
pub mod watches;
