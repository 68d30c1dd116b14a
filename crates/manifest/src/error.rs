//! The one error type: a stable reason for programs, and a message with the cause and the remedy for people.

use std::fmt;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
    /// The remedy may lie in the origin's credentials or endpoint, so a status should say where those come from.
    #[serde(skip)]
    pub concerns_credentials: bool,
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
            concerns_credentials: reason == Reason::AccessDenied,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidSpec, message)
    }

    /// The error of a download that its caller has cancelled.
    pub fn stopped() -> Self {
        let message = "the download was stopped; it goes on from here when it is asked for again";
        Self::new(Reason::Internal, message)
    }

    /// For a key, an endpoint or a region that is missing or malformed.
    pub fn invalid_credentials(message: impl Into<String>) -> Self {
        Self::invalid(message).concerning_credentials()
    }

    pub fn concerning_credentials(self) -> Self {
        Self {
            concerns_credentials: true,
            ..self
        }
    }

    /// Puts the object of the failure in front of the message.
    pub fn about(self, object: impl fmt::Display) -> Self {
        Self {
            message: format!("{object}: {}", self.message),
            ..self
        }
    }
}

macro_rules! reasons {
    ($($name:ident),* $(,)?) => {
        /// These names are public: they appear in conditions, lookups and JSON output.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Reason { $($name,)* #[serde(other)] Internal }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)* Self::Internal];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* Self::Internal => "Internal" }
            }

            /// A reason that only a newer release knows reads as `Internal`.
            pub fn named(name: &str) -> Self {
                match name { $(stringify!($name) => Self::$name,)* _ => Self::Internal }
            }
        }
    };
}

reasons![
    InvalidSpec,
    SourceNotFound,
    RevisionNotFound,
    AccessDenied,
    NoFilesSelected,
    IncompleteShards,
    UnsafePath,
    TooManyFiles,
    SourceChanged,
    DigestMismatch,
    OriginUnavailable,
    OriginMisbehaved,
    UntrustedCertificate,
    OriginForbidden,
    RateLimited,
    UnsafeArchive,
    NoSpace,
    CacheUnusable,
    ControlPlaneUnavailable,
    ModelNotFound,
    TimedOut,
    UnknownGroup,
    GroupRemoved,
    NamespaceNotAllowed,
    SecretUnusable,
    IdentityUnusable,
    KubernetesRefused,
    ManifestLost,
    ClaimInUse,
    UnknownWriter,
    InitNamespaceMissing,
    WriterRefused,
    WriterUnschedulable,
    WriterImageUnavailable,
    WriterNotStarted,
    WriterFailed,
    WriterTimedOut,
    WriterOutputTooLarge,
    WriterOutputUnusable,
    WritableMount,
    StorageClassMissing,
    RolloutUnreadable,
    AssignmentUnreadable,
];

impl Reason {
    /// Whether trying again is likely to help with nobody's intervention.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::OriginUnavailable | Self::RateLimited | Self::ControlPlaneUnavailable
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// An error and its causes on one line, without the repeats that wrapping libraries produce.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// The first error of type `T` among `error` and its causes.
pub fn find_cause<'a, T: std::error::Error + 'static>(
    error: &'a (dyn std::error::Error + 'static),
) -> Option<&'a T> {
    if let Some(found) = error.downcast_ref() {
        return Some(found);
    }
    // The `source` of an `io::Error` skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => find_cause(wrapper.get_ref()?),
        None => find_cause(error.source()?),
    }
}

/// Quotes foreign text for a message: escaped, so it cannot forge a log line, and bounded.
pub fn quoted(text: &str) -> String {
    const SHOWN: usize = 200;
    let head: String = text.chars().take(SHOWN).collect();
    format!("{head:?}{}", if head.len() < text.len() { "…" } else { "" })
}
