//! Checks the certificate in a bundle against an authority and an identity.

use std::time::Duration;

use rustls_pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage, anchor_from_trusted_cert};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName, prelude::FromDer};

use super::{bundle::Bundle, ecdsa, malformed, unsupported};
use crate::{Error, Reason, Result, quoted, quoted_list};

/// The extended key usage 1.3.6.1.5.5.7.3.3, in DER.
const CODE_SIGNING: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 3];
/// Sigstore's authority for keyless signatures has its extensions below this identifier.
const FULCIO_PREFIX: &str = "1.3.6.1.4.1.57264.1.";

fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    Some(X509Certificate::from_der(der).ok()?.1)
}

pub fn is_well_formed(der: &CertificateDer) -> bool {
    parse(der).is_some() && anchor_from_trusted_cert(der).is_ok()
}

pub fn is_keyless(bundle: &Bundle) -> bool {
    let leaf = bundle.certificates.first().and_then(|der| parse(der));
    leaf.is_some_and(|leaf| {
        let mut extensions = leaf.extensions().iter();
        extensions.any(|extension| extension.oid.to_id_string().starts_with(FULCIO_PREFIX))
    })
}

/// Returns the public key of a chain's first certificate. The chain must have been valid at `time`,
/// in seconds since 1970.
pub fn verify(
    chain: &[Vec<u8>],
    roots: &[CertificateDer],
    identity: &str,
    time: u64,
) -> Result<Vec<u8>> {
    let leaf = parse(&chain[0]).ok_or_else(|| malformed("its certificate is no X.509"))?;
    let subject = quoted(&leaf.subject().to_string());
    verify_chain(chain, roots, time).map_err(|error| explain(error, &leaf))?;

    let usage = leaf.key_usage().map_err(malformed)?;
    if usage.is_some_and(|usage| !usage.value.digital_signature()) {
        return Err(not_for_signing(&subject));
    }
    let identities = identities(&leaf);
    if !identities.iter().any(|name| name == identity) {
        let message = format!(
            "its certificate is for {}, which is no signer's identity; have a signer sign it, or \
             add that identity",
            quoted_list(&identities)
        );
        return Err(Error::new(Reason::UnknownIdentity, message));
    }
    let key = leaf.public_key().raw;
    if !ecdsa::is_supported(key) {
        return Err(unsupported("by a key of another kind"));
    }
    Ok(key.into())
}

fn verify_chain(
    chain: &[Vec<u8>],
    roots: &[CertificateDer],
    time: u64,
) -> Result<(), webpki::Error> {
    let chain = Vec::from_iter(chain.iter().map(|der| CertificateDer::from(&der[..])));
    let leaf = EndEntityCert::try_from(&chain[0])?;
    let time = UnixTime::since_unix_epoch(Duration::from_secs(time));
    let mut outcome = Err(webpki::Error::UnknownIssuer);
    for root in roots {
        let anchors = [anchor_from_trusted_cert(root)?];
        let usage = KeyUsage::required_if_present(CODE_SIGNING);
        let algorithms = ecdsa::of_certificates();
        let path =
            leaf.verify_for_usage(&algorithms, &anchors, &chain[1..], time, usage, None, None);
        match path.and_then(|_| check_not_expired(root, time)) {
            Ok(()) => return Ok(()),
            Err(webpki::Error::UnknownIssuer) => {}
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

/// webpki does not look at a root's dates.
fn check_not_expired(root: &CertificateDer, time: UnixTime) -> Result<(), webpki::Error> {
    let root = parse(root).ok_or(webpki::Error::BadDer)?;
    let seconds = root.validity().not_after.timestamp().max(0).unsigned_abs();
    let not_after = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
    if time > not_after {
        return Err(webpki::Error::CertExpired { time, not_after });
    }
    Ok(())
}

fn explain(error: webpki::Error, leaf: &X509Certificate) -> Error {
    use webpki::Error::*;

    let subject = quoted(&leaf.subject().to_string());
    let out_of_date = |state: &str, time: UnixTime| {
        let date = humantime::format_rfc3339_seconds(
            std::time::UNIX_EPOCH + Duration::from_secs(time.as_secs()),
        );
        let message = format!(
            "the certificate of {subject}, or one above it, {state} {date}; sign it with a current \
             one"
        );
        Error::new(Reason::CertificateExpired, message)
    };
    match error {
        CertExpired { not_after, .. } => out_of_date("expired on", not_after),
        CertNotValidYet { not_before, .. } => out_of_date("is valid only from", not_before),
        RequiredEkuNotFoundContext(_) | CaUsedAsEndEntity => not_for_signing(&subject),
        UnsupportedCertVersion => unsupported("by a certificate that is no X.509 version 3"),
        UnsupportedSignatureAlgorithmContext(_) => {
            unsupported("by a certificate with an unknown algorithm")
        }
        _ => {
            let issuer = quoted(&leaf.issuer().to_string());
            let message = format!(
                "the certificate of {subject} is from {issuer}, and leads to no signer's root; \
                 have a signer sign it, or add that authority"
            );
            Error::new(Reason::ForeignCertificate, message)
        }
    }
}

fn not_for_signing(subject: &str) -> Error {
    let message = format!(
        "the certificate of {subject} is not for signing code; sign it with one that is no \
         authority's, and has the usages digitalSignature and codeSigning"
    );
    Error::new(Reason::ForeignCertificate, message)
}

/// The subject's alternative names or, if it has none, its common names.
fn identities(leaf: &X509Certificate) -> Vec<String> {
    let Ok(Some(alternatives)) = leaf.subject_alternative_name() else {
        let names = leaf.subject().iter_common_name();
        return Vec::from_iter(names.filter_map(|name| name.as_str().ok().map(String::from)));
    };
    let text_of = |name: &GeneralName| match name {
        GeneralName::RFC822Name(text) | GeneralName::DNSName(text) | GeneralName::URI(text) => {
            Some(text.to_string())
        }
        _ => None,
    };
    Vec::from_iter(alternatives.value.general_names.iter().filter_map(text_of))
}
