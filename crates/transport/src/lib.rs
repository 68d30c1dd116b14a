//! How the daemon, the control plane and their clients connect: listeners, channels, TLS and
//! tokens.
//!
//! A [`Listener`] owns one TCP port, serves gRPC and plain HTTP on it, and runs one task for each
//! connection. A [`Remote`] owns one gRPC channel, which connects on first use and reconnects when
//! needed. The crate writes nothing to disk, so a crash loses only the open connections.
//!
//! - `server`: the listener, and the set of services that it serves.
//! - [`file_server`]: another kind of server, for downloads.
//! - `limits`: what callers can make a listener hold.
//! - `client`: channels to a server.
//! - [`tls`]: TLS configurations from PEM.
//! - `token`: bearer tokens, and the middleware that requires one.
//!
//! This crate is internal to modelcache and has no stable API.

mod client;
pub mod file_server;
mod limits;
mod server;
pub mod tls;
mod token;

use std::time::Duration;

pub use client::{Authorities, Channel, Remote, Trust};
pub use limits::hold_until_sent;
pub use server::{Listener, Services, metrics_page};
pub use tls::ClientCertificate;
pub use token::{Token, bearer};

/// How often each end of a connection pings the other, and how long it waits for the answer before
/// it drops the connection. A listener with many connections pings less often.
const KEEPALIVE: Duration = Duration::from_secs(10);
