//! Converts errors to gRPC statuses, and back.

use modelcache_manifest::{Error, Reason, causes};
use tonic::{Code, Status, metadata::MetadataValue};

/// The trailer that carries an error's reason, which is more specific than the gRPC code.
const REASON_TRAILER: &str = "modelcache-reason";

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
        WritableMount
        | StorageClassMissing
        | RolloutUnreadable
        | AssignmentUnreadable
        | Reason::StateLost => Code::FailedPrecondition,
        UnknownWriter
        | InitNamespaceMissing
        | WriterRefused
        | WriterUnschedulable
        | WriterImageUnavailable
        | WriterNotStarted
        | WriterFailed
        | WriterOutputTooLarge
        | WriterOutputUnusable => Code::FailedPrecondition,
        AwaitingUpload | SourceUnreadable | SingleCopy => Code::FailedPrecondition,
        SourceNotAllowed | FileDenied | SignatureMissing | SignatureMalformed
        | SignatureUnsupported | UnknownSigner | UnknownIdentity | ForeignCertificate
        | CertificateExpired | UnsignedFile | SignedFileChanged | SignedFileRenamed
        | PolicyUnchecked => Code::FailedPrecondition,
        ReadingVolume => Code::Unavailable,
        UploadLost => Code::DataLoss,
        TimedOut | WriterTimedOut => Code::DeadlineExceeded,
        Internal => Code::Internal,
    }
}

pub fn from_error(error: Error) -> Status {
    let mut status = Status::new(code(error.reason), error.message);
    status.metadata_mut().insert(
        REASON_TRAILER,
        MetadataValue::from_static(error.reason.as_str()),
    );
    status
}

/// Converts the status of a failed call into an error.
///
/// `server` names the callee. It is used for a status that has no reason trailer, which means that
/// the call never reached the handler of a modelcache service.
pub fn to_error(status: &Status, server: &str) -> Error {
    let trailer = status.metadata().get(REASON_TRAILER);
    if let Some(reason) = trailer.and_then(|value| value.to_str().ok()) {
        return Error::new(Reason::named(reason), status.message());
    }

    let cause = match std::error::Error::source(status) {
        Some(source) => causes(source),
        None => status.message().to_owned(),
    };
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
