//! Somebody whose signature a user accepts.

use rustls_pki_types::{CertificateDer, SubjectPublicKeyInfoDer, pem::PemObject};
use serde::{Deserialize, Serialize};

use super::{bundle::Bundle, certificate, ecdsa, furthest, unsupported};
use crate::{Error, Reason, Result, pem_text};

/// A signer as the user wrote it, which may be malformed. A malformed one has signed nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Signer {
    pub name: String,
    /// In PEM. A signer has either this, or both of the next two.
    pub public_key: Option<String>,
    pub root_certificate: Option<String>,
    pub identity: Option<String>,
}

enum Trust<'a> {
    Keys(Vec<SubjectPublicKeyInfoDer<'static>>),
    Certificate {
        roots: Vec<CertificateDer<'static>>,
        identity: &'a str,
    },
}

impl Signer {
    /// Reads a file that has either a public key or a root certificate. `identity` is for the
    /// latter.
    pub fn of_file(name: String, content: &[u8], identity: Option<&str>) -> Result<Self> {
        let text = pem_text(content);
        let mut signer = Self {
            name,
            ..Self::default()
        };
        if text.contains("BEGIN CERTIFICATE") {
            signer.root_certificate = Some(text);
            signer.identity = identity.map(String::from);
        } else {
            signer.public_key = Some(text);
        }
        signer.check().map(|()| signer)
    }

    pub fn check(&self) -> Result<()> {
        self.trust().map(drop)
    }

    fn trust(&self) -> Result<Trust<'_>> {
        let identity = self.identity.as_deref().map(str::trim);
        let identity = identity.filter(|identity| !identity.is_empty());
        match (&self.public_key, &self.root_certificate, identity) {
            (Some(key), None, None) => parse_keys(key).map(Trust::Keys),
            (None, Some(roots), Some(identity)) => Ok(Trust::Certificate {
                roots: parse_roots(roots)?,
                identity,
            }),
            (None, Some(_), None) => Err(Error::invalid(
                "a root certificate alone would accept everyone to whom it has issued one; give \
                 the signer's identity too",
            )),
            _ => Err(Error::invalid(
                "give either a public key, or a root certificate and an identity",
            )),
        }
    }
}

fn parse_all<T: PemObject>(text: &str) -> Option<Vec<T>> {
    let text = pem_text(text.as_bytes());
    let all: Result<Vec<_>, _> = T::pem_slice_iter(text.as_bytes()).collect();
    all.ok().filter(|all| !all.is_empty())
}

fn parse_keys(text: &str) -> Result<Vec<SubjectPublicKeyInfoDer<'static>>> {
    if text.contains("PRIVATE KEY") {
        return Err(Error::invalid(
            "it is a private key; keep that secret, and give its public key",
        ));
    }
    let keys = parse_all::<SubjectPublicKeyInfoDer>(text).ok_or_else(|| {
        Error::invalid(
            "it is no public key in PEM; give the lines from BEGIN PUBLIC KEY to END PUBLIC KEY",
        )
    })?;
    if !keys.iter().all(|key| ecdsa::is_supported(key)) {
        return Err(Error::invalid(
            "its key is of an unsupported kind; give an ECDSA key on P-256, P-384 or P-521",
        ));
    }
    Ok(keys)
}

fn parse_roots(text: &str) -> Result<Vec<CertificateDer<'static>>> {
    let roots = parse_all(text).filter(|roots| roots.iter().all(certificate::is_well_formed));
    roots.ok_or_else(|| {
        Error::invalid(
            "it is no certificate in PEM; give the lines from BEGIN CERTIFICATE to END CERTIFICATE",
        )
    })
}

impl Trust<'_> {
    fn verify(&self, bundle: &Bundle, times: &[u64]) -> Result<()> {
        let has_signed = |key: &[u8]| ecdsa::has_signed(key, &bundle.message, bundle.signature());
        let is_signed = match self {
            Self::Keys(keys) => keys.iter().any(|key| has_signed(key)),
            Self::Certificate { .. } if bundle.certificates.is_empty() => false,
            Self::Certificate { roots, identity } => {
                let verify_at =
                    |time: &u64| certificate::verify(&bundle.certificates, roots, identity, *time);
                let outcome = times.iter().map(verify_at).reduce(Result::or);
                has_signed(&outcome.expect("there is a time")?)
            }
        };
        is_signed.then_some(()).ok_or_else(unknown_signer)
    }
}

/// Finds who has made the signature. A certificate must have been valid at one of `times`.
pub fn find<'a>(signers: &'a [Signer], bundle: &Bundle, times: &[u64]) -> Result<&'a Signer> {
    let mut failures = Vec::new();
    for signer in signers {
        match signer.trust().map(|trust| trust.verify(bundle, times)) {
            Ok(Ok(())) => return Ok(signer),
            Ok(Err(error)) => failures.push(error),
            Err(_) => {}
        }
    }
    if certificate::is_keyless(bundle) {
        return Err(unsupported("keyless"));
    }
    Err(furthest(failures).unwrap_or_else(unknown_signer))
}

fn unknown_signer() -> Error {
    let message = "its signature is by no signer's key, or was altered; have a signer sign it, or \
                   add the key";
    Error::new(Reason::UnknownSigner, message)
}
