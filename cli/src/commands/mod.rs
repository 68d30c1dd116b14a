//! Runs the commands. Each module is one command, apart from `disk` and the last three, which are
//! shared.

pub mod accept_state;
pub mod adopt;
pub mod await_mounts;
pub mod controlplane;
pub mod convert;
pub mod daemon;
mod disk;
pub mod doctor;
pub mod export;
pub mod gc;
mod hub_endpoint;
pub mod import;
pub mod inventory;
pub mod lookup;
pub mod ls;
pub mod plan;
pub mod prepare;
pub mod pull;
pub mod push;
pub mod serve;
pub mod verify;
pub mod wait;
pub mod why;
pub mod write;

mod report;
pub mod rpc;
pub mod target;
