//! End-to-end tests: the real binary, real files and sockets, and real clients. Run them with `tests/run`.

mod bad_input;
mod chart;
#[cfg(target_os = "linux")]
mod cluster;
mod commands;
mod copies;
mod crashes;
mod faults;
mod fleet;
mod grpc;
mod harness;
mod identity;
mod mounts;
mod peers;
mod real_hub;
mod security;
mod sharing;
mod web;
