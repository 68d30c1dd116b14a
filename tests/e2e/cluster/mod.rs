//! Tests of the chart on a real cluster, in a namespace that enforces the `restricted` Pod Security
//! Standard. `tests/run` starts the cluster.
//!
//! The tests on one cluster share a Helm release, and run one at a time. Each starts with
//! `lab::turn`, which waits for the cluster, and removes the test's pods, models and groups
//! afterwards. If the test binary is killed, they stay until the cluster is removed.
//!
//! The release's group `h100` has node1. The other nodes (node2, node3 and node4) are for groups
//! that a test creates itself.
//!
//! `lab` drives the cluster, and `pod` and `compiling` build and inspect pods. The other modules
//! are tests.

mod access;
mod collections;
mod compile_caches;
mod compiling;
mod conditions;
mod diagnosis;
mod disks;
mod endings;
mod engines;
mod eviction;
mod exports;
mod failover;
mod hub_endpoint;
mod install;
mod isolation;
mod lab;
mod manual;
mod nodes;
mod objects;
mod peers;
mod pod;
mod pods;
mod policies;
mod promotion;
mod read_only;
mod real_hub;
mod release;
mod rollouts;
mod self_service;
mod sources;
mod tenants;
mod updates;
mod upgrade;
mod upkeep;
mod uploads;
mod volumes;
mod writers;
