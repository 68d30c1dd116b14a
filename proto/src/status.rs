//! Problems as gRPC statuses, and back.

use modelcache_manifest::{Error, Reason, causes};
use tonic::{Code, Status, metadata::MetadataValue};

/// The trailer that carries the reason, which is finer than the code.
const REASON: &str = "modelcache-reason";

pub fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidSpec | NoFilesSelected | IncompleteShards => Code::InvalidArgument,
        SourceNotFound | RevisionNotFound | ModelNotFound => Code::NotFound,
        AccessDenied | OriginForbidden => Code::PermissionDenied,
        UnsafePath | UnsafeArchive | TooManyFiles | OriginMisbehaved | UntrustedCertificate
        | CacheUnusable => Code::FailedPrecondition,
        SourceChanged => Code::Aborted,
        DigestMismatch | ManifestLost => Code::DataLoss,
        OriginUnavailable | ControlPlaneUnavailable => Code::Unavailable,
        RateLimited | NoSpace => Code::ResourceExhausted,
        UnknownGroup | GroupRemoved | NamespaceNotAllowed | SecretUnusable | IdentityUnusable
        | KubernetesRefused | ClaimInUse => Code::FailedPrecondition,
        WritableMount | StorageClassMissing | RolloutUnreadable | AssignmentUnreadable => {
            Code::FailedPrecondition
        }
        UnknownWriter
        | InitNamespaceMissing
        | WriterRefused
        | WriterUnschedulable
        | WriterImageUnavailable
        | WriterNotStarted
        | WriterFailed
        | WriterOutputTooLarge
        | WriterOutputUnusable => Code::FailedPrecondition,
        TimedOut | WriterTimedOut => Code::DeadlineExceeded,
        Internal => Code::Internal,
    }
}

pub fn from_error(error: Error) -> Status {
    let mut status = Status::new(code(error.reason), error.message);
    status
        .metadata_mut()
        .insert(REASON, MetadataValue::from_static(error.reason.as_str()));
    status
}

/// `server` names who was called, for failures that never reached one of our services.
pub fn to_error(status: &Status, server: &str) -> Error {
    if let Some(reason) = status
        .metadata()
        .get(REASON)
        .and_then(|value| value.to_str().ok())
    {
        return Error::new(Reason::named(reason), status.message());
    }
    let cause = std::error::Error::source(status).map_or_else(|| status.message().into(), causes);
    let (reason, remedy) = match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => {
            return Error::new(
                Reason::AccessDenied,
                format!("{server} refuses the call: {cause}"),
            );
        }
        Code::Unimplemented => (
            Reason::InvalidSpec,
            "it does not offer that service; check the address and the port",
        ),
        _ => (
            Reason::ControlPlaneUnavailable,
            "check that it runs, its address, and whether it speaks TLS",
        ),
    };
    Error::new(
        reason,
        format!("{server} does not answer ({cause}); {remedy}"),
    )
}
