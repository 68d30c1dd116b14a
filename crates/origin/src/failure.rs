//! The errors of a request that fails, each with a reason that says whether a retry can help.

use std::iter::successors;

use hyper_util::client::proxy::matcher::Matcher;
use modelcache_manifest::{Error, Reason};
use url::Url;

use crate::roots::UntrustedCertificate;

/// The scheme, host and port. Messages show only these, since the rest may hold a signature.
pub fn host(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// A transient error. `what` continues a sentence that starts with the host.
pub fn unavailable(url: &Url, what: impl std::fmt::Display) -> Error {
    let message = format!("{} {what}; check the origin and the way to it", host(url));
    Error::new(Reason::OriginUnavailable, message)
}

/// An error that is not transient. `what` continues a sentence that starts with the host.
pub fn misbehaved(url: &Url, what: impl std::fmt::Display) -> Error {
    let message = format!(
        "{} {what}; check the address, and any proxy between",
        host(url)
    );
    Error::new(Reason::OriginMisbehaved, message)
}

/// The address of the proxy that requests to `url` go through, without its password.
pub fn proxy_for(url: &Url) -> Option<String> {
    let proxy = Matcher::from_env().intercept(&host(url).parse().ok()?)?;
    Some(proxy.uri().authority()?.to_string())
}

/// Converts a failure to connect, to send or to receive.
pub fn transport_error(url: &Url, error: reqwest::Error) -> Error {
    let was_connecting = error.is_connect();
    let error = error.without_url();
    let innermost = successors(Some(&error as &dyn std::error::Error), |cause| {
        cause.source()
    })
    .last();

    // The DNS resolver refuses a local address with one of our own errors.
    if let Some(forbidden) = innermost.and_then(|cause| cause.downcast_ref::<Error>()) {
        return forbidden.clone();
    }
    if let Some(untrusted) = UntrustedCertificate::find_in(&error) {
        let message = format!(
            "{} is not trusted ({untrusted}); {}",
            host(url),
            untrusted.remedy()
        );
        return Error::new(Reason::UntrustedCertificate, message);
    }

    let cause = innermost.map(ToString::to_string).unwrap_or_default();
    let proxy_hint = proxy_for(url)
        .map(|proxy| format!(" through the proxy {proxy}, whose address or password may be wrong"));
    let what = if was_connecting {
        format!("cannot be reached{}", proxy_hint.unwrap_or_default())
    } else {
        "broke the connection".into()
    };
    unavailable(url, format!("{what} ({cause})"))
}
