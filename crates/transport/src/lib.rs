//! How the halves and their users reach each other: listeners, channels, TLS and tokens.
//!
//! This crate is internal to modelcache and has no stable API.

mod client;
mod server;
pub mod tls;
mod token;

use std::time::Duration;

pub use client::{Authorities, Channel, Remote, Trust};
pub use server::{Listener, Services, metrics_page};
pub use tls::ClientCertificate;
pub use token::{Token, bearer};

/// Either end pings this often, and drops a connection that does not answer in the same time again.
const KEEPALIVE: Duration = Duration::from_secs(10);
