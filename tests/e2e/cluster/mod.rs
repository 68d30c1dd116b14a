//! The chart on a real cluster, in a namespace that enforces `restricted`. `tests/run` starts the cluster.
//!
//! The tests on one cluster share a release and take turns. Its group `h100` has node1, and node2, node3 and node4 are for groups
//! of a test's own.

mod access;
mod conditions;
mod endings;
mod eviction;
mod failover;
mod install;
mod isolation;
mod lab;
mod manual;
mod nodes;
mod objects;
mod peers;
mod pod;
mod pods;
mod read_only;
mod real_hub;
mod rollouts;
mod sources;
mod tenants;
mod upgrade;
mod upkeep;
mod writers;
