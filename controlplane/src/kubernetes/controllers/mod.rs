//! The controllers, one module for each subject.
//!
//! | Module | Keeps |
//! | --- | --- |
//! | [`group`] | A group's volume, claim, DaemonSet and status. It also takes a group down |
//! | [`model`] | The engine informed of each model, and of the groups that it may use |
//! | [`claims`] | The read-only claims through which pods mount models |
//! | [`writer`] | The Job, claim and Secret of a writer's run |
//! | [`node`] | Each node's CacheNode, and its labels |
//! | [`scheduling`] | The annotations on claims that make the scheduler retry their pods |
//! | [`ca_bundle`] | Our CA in ConfigMaps and in the webhooks' configurations |
//! | [`gc`] | The cluster free of our objects that nothing owns any more |
//!
//! A *plan* is a pure function from a view of the cluster to a list of actions. `group`, `node` and
//! `gc` apply their own plans. `model` gathers and applies those of `claims` and `writer`, since
//! their results also go to the engine. The reconciler applies the rest.
//!
//! Files on nodes are not evicted here. That is the daemon's `gc`, to which the control plane only
//! supplies what pods mount (`cluster/usage.rs`).

pub mod ca_bundle;
pub mod claims;
pub mod gc;
pub mod group;
pub mod model;
pub mod node;
pub mod scheduling;
pub mod writer;
