//! Runs in the containers that the webhook adds for a compile cache.
//!
//! [`install`] copies this program into the pod, so that the other two can run in the server's
//! image. [`restore`] fills the folder before the server starts. [`save`] runs beside the server,
//! and does what the control plane advises.
//!
//! Neither of those two ever fails, since that would keep the pod from starting or from being
//! Ready.

pub mod install;
pub mod restore;
pub mod save;

use modelcache_manifest::{Error, Reason, Result};
use modelcache_transport::{Authorities, Remote, Token, Trust};

use crate::args::NodeDaemonArgs;

fn connect(args: &NodeDaemonArgs) -> Result<Remote> {
    let trust = Trust {
        authorities: Some(Authorities::Pem(args.ca_pem.clone())),
        token: Some(Token::from_file(&args.token_file)?),
        ..Trust::default()
    };
    Remote::new("the node's daemon", &args.daemon, trust)
}

fn timed_out(message: String) -> Error {
    Error::new(Reason::TimedOut, message)
}
