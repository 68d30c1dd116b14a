//! The error type of all of modelcache. An error has a stable reason for programs, and a message
//! for people that gives the cause and the remedy.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A message is stored, logged and sent for each node, and may repeat text of any length.
const MAX_MESSAGE_BYTES: usize = 8 << 10;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
    /// Whether the remedy may lie in the origin's credentials or endpoint. If so, a model's status
    /// should say where those come from.
    #[serde(skip)]
    pub concerns_credentials: bool,
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: shortened(message.into()),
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

    /// Reports a key, an endpoint or a region that is missing or malformed.
    pub fn invalid_credentials(message: impl Into<String>) -> Self {
        Self::invalid(message).concerning_credentials()
    }

    pub fn concerning_credentials(self) -> Self {
        Self {
            concerns_credentials: true,
            ..self
        }
    }

    /// Prefixes the message with the object that the failure is about.
    pub fn about(self, object: impl fmt::Display) -> Self {
        Self {
            message: shortened(format!("{object}: {}", self.message)),
            ..self
        }
    }
}

/// Cuts the middle out of a message that is too long. Its start has the cause, and its end the
/// remedy.
fn shortened(message: String) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message;
    }
    let kept = MAX_MESSAGE_BYTES / 8;
    let start = &message[..message.floor_char_boundary(kept)];
    let end = &message[message.ceil_char_boundary(message.len() - kept)..];
    format!("{start} … {end}")
}

/// Defines [`Reason`] with the given variants, and its conversions to and from their names.
macro_rules! reasons {
    ($($name:ident),* $(,)?) => {
        /// The kind of an [`Error`]. The variants' names are public API, because they appear in
        /// conditions, lookups and JSON output.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Reason {
            $($name,)*
            #[serde(other)]
            Internal,
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)* Self::Internal];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::Internal => "Internal",
                }
            }

            /// Parses a reason's name. A name that only a newer release knows becomes `Internal`.
            pub fn named(name: &str) -> Self {
                match name {
                    $(stringify!($name) => Self::$name,)*
                    _ => Self::Internal,
                }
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
    StateLost,
    AwaitingUpload,
    ReadingVolume,
    SourceUnreadable,
    SingleCopy,
    UploadLost,
    SourceNotAllowed,
    FileDenied,
    SignatureMissing,
    SignatureMalformed,
    SignatureUnsupported,
    UnknownSigner,
    UnknownIdentity,
    ForeignCertificate,
    CertificateExpired,
    UnsignedFile,
    SignedFileChanged,
    SignedFileRenamed,
    PolicyUnchecked,
];

impl Reason {
    /// Whether a retry is likely to succeed without anyone's intervention.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::OriginUnavailable
                | Self::RateLimited
                | Self::ControlPlaneUnavailable
                | Self::ReadingVolume
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Formats an error and its causes on one line. A cause is left out if the text has it already,
/// because some libraries repeat the errors that they wrap.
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

/// Returns the first error of type `T` among `error` and its causes.
pub fn find_cause<'a, T: std::error::Error + 'static>(
    error: &'a (dyn std::error::Error + 'static),
) -> Option<&'a T> {
    if let Some(found) = error.downcast_ref() {
        return Some(found);
    }
    // An `io::Error` is unwrapped by hand, because its `source` skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => find_cause(wrapper.get_ref()?),
        None => find_cause(error.source()?),
    }
}

/// Quotes untrusted text for a message. The text is escaped, so that it cannot forge a log line,
/// and long text is truncated.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 200;

    let head: String = text.chars().take(MAX_CHARS).collect();
    let ellipsis = if head.len() < text.len() { "…" } else { "" };
    format!("{head:?}{ellipsis}")
}
