//! What the control plane knows of the cluster.
//!
//! [`watches`] keep the [`state`] current: a [`slim`] copy of each object, in [`store`]s with
//! indexes. They also keep each node's group ([`membership`]). What pods mount ([`usage`]) is read
//! from the indexes. A [`view`] lends all of that to a plan. The state may lag, so [`pods`] reads
//! the API server where that matters.

mod lean;
pub mod membership;
pub mod object;
pub mod pods;
pub mod slim;
pub mod slim_pod;
pub mod state;
pub mod store;
pub mod terms;
pub mod usage;
pub mod view;
pub mod watches;
