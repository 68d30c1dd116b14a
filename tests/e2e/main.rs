//! End-to-end tests: the real binary, real files and sockets, and real clients. Run them with
//! `tests/run`, which installs the tools that they need.
//!
//! - `harness` starts processes, servers and origins. It holds no tests.
//! - `cluster` has the tests on a real Kubernetes cluster. They share it, and run one at a time.
//! - Every other module tests one subject without Kubernetes. These tests run in parallel, each
//!   with its own temporary folder, origin and processes, which go when the test ends.

mod archives;
mod aws_config;
mod bad_input;
mod bottlenecks;
mod buckets;
mod budget;
#[cfg(target_os = "linux")]
mod chaos;
mod chart;
mod checksums;
#[cfg(target_os = "linux")]
mod cluster;
mod collections;
mod commands;
mod compatibility;
mod convert;
mod copies;
mod costs;
mod crashes;
mod credentials;
#[cfg(target_os = "linux")]
mod durability;
mod exports;
mod faults;
mod fleet;
#[cfg(target_os = "linux")]
mod full_disks;
mod grpc;
mod harness;
mod hub;
mod hub_endpoint;
mod identity;
mod layers;
mod limits;
#[cfg(target_os = "linux")]
mod liveness;
mod loading;
mod lost_state;
mod mending;
mod monitoring;
mod mounts;
mod network;
mod origin_access;
mod packers;
mod peers;
mod priorities;
mod pull_from;
mod push;
mod real_hub;
mod refusals;
mod registries;
mod repair;
mod security;
mod sharing;
mod signatures;
mod unreadable;
mod upgrades;
mod upload_copies;
mod upload_protocol;
mod web;
