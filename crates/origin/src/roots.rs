//! Loads the trusted root certificates, and verifies an origin's certificate against them.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use modelcache_manifest::{Error, Reason, Result, find_cause, pem_text, quoted};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, OtherError, RootCertStore,
    SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use x509_parser::parse_x509_certificate;

const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
];

fn parse_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE";

    // Each certificate is parsed alone, so that a damaged one, or two files that were joined with
    // no newline between them, do not affect the others.
    let text = pem_text(pem);
    let mut found = Vec::new();
    let mut has_warned = false;
    for block in text.split(BEGIN).skip(1) {
        let single = format!("{BEGIN}{block}\n");
        let Ok(certificate) = CertificateDer::from_pem_slice(single.as_bytes()) else {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("a CA bundle has a damaged certificate, which is left out");
            }
            continue;
        };
        let is_usable_as_root = RootCertStore::empty().add(certificate.clone()).is_ok();
        if is_usable_as_root {
            found.push(certificate);
        }
    }

    if found.is_empty() {
        let message = "it has no PEM certificate; give the CA's";
        return Err(Error::new(Reason::UntrustedCertificate, message));
    }
    Ok(found)
}

/// The system's roots, plus those in `SSL_CERT_FILE`. In other programs that variable replaces the
/// system's roots, so a company that sets it to its own CA can no longer reach the Hub.
static ROOTS: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());

    let bundle = SYSTEM_BUNDLES
        .iter()
        .map(Path::new)
        .find(|path| path.exists());
    let mut roots = rustls_native_certs::load_certs_from_paths(bundle, None).certs;
    if bundle.is_none() || variable("SSL_CERT_DIR").is_some() {
        roots.extend(rustls_native_certs::load_native_certs().certs);
    }

    // Python's clients read the second of these variables, and curl reads the third.
    for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"] {
        let Some(file) = variable(name) else { continue };
        let content = std::fs::read(&file)
            .map_err(|error| Error::invalid(format!("it is unreadable: {error}")));
        match content.and_then(|content| parse_certificates(&content)) {
            Ok(extra) => roots.extend(extra),
            Err(error) => tracing::warn!("{name} adds no CA: {}", error.about(file.display())),
        }
    }
    roots
});

/// A TLS configuration that trusts [`ROOTS`], and the PEM certificates in `extra_roots`.
#[allow(
    deprecated,
    reason = "rustls marks ring so for its lack of post-quantum key exchange"
)]
pub fn client_config(extra_roots: Option<&str>) -> Result<ClientConfig> {
    let mut trusted = ROOTS.clone();
    if let Some(pem) = extra_roots {
        let extra = parse_certificates(pem.as_bytes())
            .map_err(|error| error.about("ca.crt or the CA bundle"))?;
        trusted.extend(extra);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());

    let builder = ClientConfig::builder();
    let builder = match WebPkiServerVerifier::builder(Arc::new(roots.clone())).build() {
        Ok(webpki) => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { webpki, trusted })),
        // The verifier cannot be built without any root, but plain HTTP should still work.
        Err(_) => builder.with_root_certificates(roots),
    };
    Ok(builder.with_no_client_auth())
}

/// Verifies as rustls does. Like curl, it also accepts a server whose own certificate is trusted.
#[derive(Debug)]
struct Verifier {
    webpki: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

/// The issuer's common name, or else its organisation. It often reveals a company's proxy.
fn issuer(certificate: &CertificateDer) -> Option<String> {
    let (_, parsed) = parse_x509_certificate(certificate).ok()?;
    let issuer = parsed.issuer();
    let name = issuer
        .iter_common_name()
        .chain(issuer.iter_organization())
        .next()?;
    Some(name.as_str().ok()?.into())
}

/// Checks a certificate that is itself trusted, and so needs no issuer. It may be marked as a CA's
/// and have only a common name, since that is what `openssl req -x509` produces.
fn check_dates_and_name(
    certificate: &CertificateDer,
    name: &ServerName,
    now: UnixTime,
) -> Result<(), rustls::Error> {
    let (_, parsed) =
        parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;

    let now = now.as_secs() as i64;
    if now < parsed.validity().not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now > parsed.validity().not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    }

    let mut common_names = parsed
        .subject()
        .iter_common_name()
        .filter_map(|attribute| attribute.as_str().ok());
    if parsed.subject_alternative_name() == Ok(None)
        && common_names.any(|common_name| common_name.eq_ignore_ascii_case(&name.to_str()))
    {
        return Ok(());
    }
    verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
}

/// Why a server's certificate was refused.
#[derive(Debug, thiserror::Error)]
#[error("{error}, issued by {issuer}")]
pub struct UntrustedCertificate {
    error: rustls::Error,
    issuer: String,
}

impl UntrustedCertificate {
    /// Finds the refused certificate among the causes of a failed request.
    pub fn find_in(failure: &reqwest::Error) -> Option<&Self> {
        match find_cause(failure)? {
            rustls::Error::Other(OtherError(cause)) => cause.downcast_ref(),
            _ => None,
        }
    }

    pub fn remedy(&self) -> &'static str {
        use CertificateError::{
            Expired, ExpiredContext, NotValidForName, NotValidForNameContext, NotValidYet,
            NotValidYetContext,
        };

        match &self.error {
            rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
                "use a name that the certificate has, or issue one for this name"
            }
            rustls::Error::InvalidCertificate(
                Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
            ) => "renew the certificate, or check this machine's clock",
            _ => {
                "give its private CA, or the certificate itself, in SSL_CERT_FILE, the chart's \
                 extraCAs, or a Secret's ca.crt"
            }
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let mut outcome =
            self.webpki
                .verify_server_cert(end_entity, intermediates, name, ocsp, now);
        if outcome.is_err() && self.trusted.iter().any(|trusted| trusted == end_entity) {
            outcome = check_dates_and_name(end_entity, name, now)
                .map(|()| ServerCertVerified::assertion());
        }

        outcome.map_err(|error| {
            let top_of_chain = intermediates.last().unwrap_or(end_entity);
            let issuer = issuer(top_of_chain).map_or("no name".into(), |issuer| quoted(&issuer));
            rustls::Error::Other(OtherError(Arc::new(UntrustedCertificate { error, issuer })))
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        end_entity: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.webpki
            .verify_tls12_signature(message, end_entity, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        end_entity: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.webpki
            .verify_tls13_signature(message, end_entity, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}
