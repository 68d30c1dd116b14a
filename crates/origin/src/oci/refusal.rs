//! A registry's errors, and their remedies.

use modelcache_manifest::{Error, Reason};

use crate::{failure::host, http::Reply};

/// Turns a registry's unsuccessful reply into an error with a remedy.
pub fn refusal(reply: &Reply) -> Error {
    let host = host(&reply.url);
    let answer = reply.answer();

    match reply.response.status().as_u16() {
        401 | 403 => {
            let remedy = if reply.explanation.mentions("expired") {
                "the login in the Docker config has expired: log in again"
            } else {
                "the repository is missing or private: check its name, \
                 and give a Docker config with a login for it, not a credential helper"
            };
            let message = format!("{host} refuses access ({answer}); {remedy}");
            Error::new(Reason::AccessDenied, message)
        }
        404 => {
            let remedy = if reply.explanation.code == "BLOB_UNKNOWN" {
                "push the artifact again"
            } else {
                "check the name"
            };
            let message =
                format!("{host} has no such repository, tag or layer ({answer}); {remedy}");
            Error::new(Reason::SourceNotFound, message)
        }
        _ => reply.unexpected(),
    }
}
