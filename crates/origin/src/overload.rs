//! Recognises responses that mean throttling or a transient failure. It does no I/O.

use reqwest::{StatusCode, header::HeaderMap};

use crate::{explanation::Explanation, headers};

/// The error codes for throttling at S3 and compatible stores, AWS's other services, Azure, GCS and
/// registries. They come with the status 400, 403, 429 or 503.
const THROTTLING_CODES: [&str; 16] = [
    "SlowDown",
    "SlowDownRead",
    "Throttling",
    "ThrottlingException",
    "KMS.ThrottlingException",
    "ThrottledException",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestLimitExceeded",
    "BandwidthLimitExceeded",
    "TooManyRequests",
    "TooManyRequestsException",
    "ServerBusy",
    "rateLimitExceeded",
    "userRateLimitExceeded",
    "TOOMANYREQUESTS",
];
/// The error codes for transient failures that come with the status 400.
const TRANSIENT_CODES: [&str; 4] = [
    "RequestTimeout",
    "RequestTimeoutException",
    "PriorRequestNotComplete",
    "IDPCommunicationError",
];

pub fn is_throttling(status: StatusCode, headers: &HeaderMap, explanation: &Explanation) -> bool {
    if THROTTLING_CODES.contains(&explanation.code.as_str()) {
        return true;
    }

    let asks_to_wait = headers.contains_key("retry-after");
    match status.as_u16() {
        429 => true,
        503 => asks_to_wait,
        // GitHub throttles with 403.
        403 => {
            asks_to_wait || headers::is_quota_spent(headers) || explanation.mentions("rate limit")
        }
        _ => false,
    }
}

pub fn is_transient(status: StatusCode, explanation: &Explanation) -> bool {
    // 501 is not transient, since it is how some servers refuse HEAD.
    (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
        || status == StatusCode::REQUEST_TIMEOUT
        || TRANSIENT_CODES.contains(&explanation.code.as_str())
}
