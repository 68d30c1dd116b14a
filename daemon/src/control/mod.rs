//! The daemon's side of its connection to the control plane.
//!
//! One task, [`stream`], keeps one stream open. Assignments, routes and admins' requests come down,
//! and the [`reporter`]'s reports go up. Other parts make their own calls through [`client`], and
//! read the connection's [`status`].
//!
//! A lost connection changes no assignment and deletes nothing. The assignments are saved before
//! they are applied, so a crash loses none. After a reconnect, both sides send their whole state.

pub mod admin_ops;
pub mod client;
mod coalesce;
pub mod diagnose;
mod epochs;
pub mod hub;
pub mod reporter;
pub mod status;
pub mod stream;
