//! Which answers ask us to slow down, and which report a fault that may pass. No I/O.

use reqwest::{StatusCode, header::HeaderMap};

use crate::{explanation::Explanation, headers};

/// Of S3 and its kin, AWS's other services, Azure, GCS and registries. They come with 400, 403, 429 or 503.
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
/// These come with 400.
const PASSING_CODES: [&str; 4] = [
    "RequestTimeout",
    "RequestTimeoutException",
    "PriorRequestNotComplete",
    "IDPCommunicationError",
];

pub fn is_throttling(status: StatusCode, headers: &HeaderMap, said: &Explanation) -> bool {
    let asks_to_wait = headers.contains_key("retry-after");
    THROTTLING_CODES.contains(&said.code.as_str())
        || match status.as_u16() {
            429 => true,
            503 => asks_to_wait,
            // GitHub.
            403 => asks_to_wait || headers::is_quota_spent(headers) || said.mentions("rate limit"),
            _ => false,
        }
}

pub fn may_pass(status: StatusCode, said: &Explanation) -> bool {
    // 501 is how some servers refuse HEAD, which no retry mends.
    (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
        || status == StatusCode::REQUEST_TIMEOUT
        || PASSING_CODES.contains(&said.code.as_str())
}
