//! Checks that one of some signers has signed a revision's files.
//!
//! A signature is a Sigstore bundle, as `model-signing` and cosign write it. What it states is
//! parsed only after its signer is proven.
//!
//! - `evidence`: the signatures that were found for a revision.
//! - `signer`: whom a user trusts.
//! - `bundle`, `ecdsa` and `certificate`: whether a signer has made a signature.
//! - `files` and `image`: whether that is a signature of these files.

mod bundle;
mod certificate;
mod ecdsa;
mod evidence;
mod files;
mod image;
mod signer;

use std::collections::BTreeMap;

use sigstore_types::Statement;

use self::bundle::Bundle;
pub use self::{
    evidence::{
        Contents, Evidence, MAX_SIGNATURE_BYTES, MAX_SIGNATURES, SIGNATURE_FILE, Signature,
        Unusable,
    },
    files::SignedFiles,
    signer::Signer,
};
use crate::{
    Archive, Digest, Error, Pin, PinnedFile, Reason, RelPath, Result, Seal, SealedFile, quoted,
};

const MODEL_PREDICATE: &str = "https://model_signing/signature/v1.0";
const COSIGN_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";

const SIGN_IT: &str =
    "sign it with model-signing, as model.sig beside its files, or in a registry with cosign";

/// Of several failures, the one that got furthest says most. This lists them from first to last.
const FAILURES_IN_ORDER: [Reason; 10] = [
    Reason::SignatureMissing,
    Reason::SignatureMalformed,
    Reason::UnknownSigner,
    Reason::ForeignCertificate,
    Reason::CertificateExpired,
    Reason::UnknownIdentity,
    Reason::SignatureUnsupported,
    Reason::UnsignedFile,
    Reason::SignedFileRenamed,
    Reason::SignedFileChanged,
];

/// Whether a statement of this type approves a model, and does not only describe it.
pub fn is_signature_type(predicate_type: &str) -> bool {
    [MODEL_PREDICATE, COSIGN_PREDICATE].contains(&predicate_type)
}

/// A file whose size and digest may be unknown until it is downloaded.
#[derive(Clone, Copy)]
pub(crate) struct File<'a> {
    pub path: &'a RelPath,
    pub size: Option<u64>,
    pub sha256: Option<Digest>,
}

impl<'a> From<&'a SealedFile> for File<'a> {
    fn from(file: &'a SealedFile) -> Self {
        Self {
            path: &file.path,
            size: Some(file.size),
            sha256: Some(file.sha256),
        }
    }
}

impl<'a> From<&'a PinnedFile> for File<'a> {
    fn from(file: &'a PinnedFile) -> Self {
        Self {
            path: &file.path,
            size: file.size,
            sha256: file.sha256(),
        }
    }
}

/// What is known of a revision's files so far.
pub(crate) struct Files<'a> {
    pub pin: &'a Pin,
    /// The files that nodes download.
    pub fetched: Vec<File<'a>>,
    /// The files that readers see. It is `None` until a node has unpacked or written them.
    pub published: Option<Vec<File<'a>>>,
}

impl<'a> Files<'a> {
    pub fn of(pin: &'a Pin, seal: Option<&'a Seal>) -> Self {
        let fetched: Vec<_> = match seal {
            Some(seal) => seal.files.iter().map(File::from).collect(),
            None => pin.files().iter().map(File::from).collect(),
        };
        let published = if pin.has_hidden_contents() {
            let contents = pin.evidence().contents.as_ref();
            contents.map(|files| files.iter().map(File::from).collect())
        } else {
            Some(fetched.clone())
        };
        Self {
            pin,
            fetched,
            published,
        }
    }

    fn archives(&self) -> &[Archive] {
        self.pin.archives().map_or(&[], |archives| &archives.layers)
    }
}

pub(crate) struct Signed {
    pub signer: String,
    /// The signed digests of the fetched files whose digests were unknown.
    pub digests: BTreeMap<RelPath, Digest>,
}

/// Returns `None` if only the revision's contents can tell, and those are unknown yet. `now` is in
/// seconds since 1970.
pub(crate) fn verify(signers: &[Signer], files: &Files, now: u64) -> Result<Option<Signed>> {
    let evidence = files.pin.evidence();
    let mut failures = Vec::from_iter(evidence.unusable.map(Unusable::error));
    for signature in &evidence.signatures {
        match verify_one(signature, signers, files, now) {
            Ok(signed) => return Ok(Some(signed)),
            Err(error) => failures.push(error),
        }
    }

    // An archive may hold a signature, or the files that a signature beside it lists.
    let shows_tampering = |error: &Error| {
        matches!(
            error.reason,
            Reason::SignedFileChanged | Reason::SignedFileRenamed
        )
    };
    if files.published.is_none() && !failures.iter().any(shows_tampering) {
        return Ok(None);
    }
    Err(furthest(failures).unwrap_or_else(|| missing(remedy_for(files.pin))))
}

fn verify_one(
    signature: &Signature,
    signers: &[Signer],
    files: &Files,
    now: u64,
) -> Result<Signed> {
    let (signer, statement) = open(signature, signers, now)?;
    Ok(Signed {
        signer: signer.name.clone(),
        digests: compare(statement, files)?,
    })
}

/// Returns what a folder's one signature lists, for files that are judged one at a time.
pub(crate) fn signed_files(
    signers: &[Signer],
    evidence: &Evidence,
    now: u64,
) -> Result<SignedFiles> {
    let Some(signature) = evidence.signatures.first() else {
        return Err(evidence
            .unusable
            .map_or_else(|| missing(SIGN_IT), Unusable::error));
    };
    let (_, statement) = open(signature, signers, now)?;
    match statement.predicate_type.as_str() {
        MODEL_PREDICATE => SignedFiles::parse(statement),
        other => Err(unsupported(&format!("of the type {}", quoted(other)))),
    }
}

fn open<'a>(
    signature: &Signature,
    signers: &'a [Signer],
    now: u64,
) -> Result<(&'a Signer, Statement)> {
    let bundle = Bundle::parse(&signature.bundle)?;
    let times = Vec::from_iter(signature.seen_at.into_iter().chain([now]));
    let signer = signer::find(signers, &bundle, &times)?;
    Ok((signer, bundle.statement()?))
}

fn compare(statement: Statement, files: &Files) -> Result<BTreeMap<RelPath, Digest>> {
    match statement.predicate_type.as_str() {
        MODEL_PREDICATE => {
            let list = SignedFiles::parse(statement)?;
            let of_fetched = list.compare(&files.fetched, files.archives());
            match (of_fetched, &files.published) {
                (Err(first), Some(published)) if files.pin.has_hidden_contents() => list
                    .compare(published, &[])
                    .map_err(|second| furthest([first, second]).expect("there are two")),
                (outcome, _) => outcome,
            }
        }
        COSIGN_PREDICATE => image::compare(&statement, files).map(|()| BTreeMap::new()),
        other => Err(unsupported(&format!("of the type {}", quoted(other)))),
    }
}

/// Of equal ones, it returns the last.
fn furthest(failures: impl IntoIterator<Item = Error>) -> Option<Error> {
    let rank = |error: &Error| {
        let mut reasons = FAILURES_IN_ORDER.iter();
        reasons.position(|reason| *reason == error.reason)
    };
    failures.into_iter().max_by_key(rank)
}

fn remedy_for(pin: &Pin) -> &'static str {
    if pin.has_hidden_contents() {
        "put model.sig among its files and let the filters keep that, or sign its archive"
    } else if pin.is_uploaded() {
        "sign the folder before a push, or give --signer to the export"
    } else {
        SIGN_IT
    }
}

fn missing(remedy: &str) -> Error {
    let message = format!("it has no signature; {remedy}");
    Error::new(Reason::SignatureMissing, message)
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    let cause = quoted(&cause.to_string());
    let message = format!("its signature is malformed ({cause}); sign it again");
    Error::new(Reason::SignatureMalformed, message)
}

/// `form` continues the words "its signature is".
fn unsupported(form: &str) -> Error {
    let message = format!(
        "its signature is {form}, which is not supported; sign it with an ECDSA key or \
         certificate, and the defaults of model-signing 1 or cosign 3"
    );
    Error::new(Reason::SignatureUnsupported, message)
}
