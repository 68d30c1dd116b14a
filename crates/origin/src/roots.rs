//! Whom an origin's certificate must come from.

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

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE";
    // One by one, so that a damaged one, or two files joined with no line between, cost no other.
    let text = pem_text(pem);
    let parse = |rest: &str| {
        let parsed = CertificateDer::from_pem_slice(format!("{BEGIN}{rest}\n").as_bytes());
        parsed
            .inspect_err(|_| {
                tracing::warn!("a CA bundle has a damaged certificate, which is left out")
            })
            .ok()
    };
    let mut found: Vec<_> = text.split(BEGIN).skip(1).filter_map(parse).collect();
    found.retain(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok());
    if found.is_empty() {
        return Err(Error::new(
            Reason::UntrustedCertificate,
            "it has no PEM certificate; give the CA's",
        ));
    }
    Ok(found)
}

/// The system's roots and those of `SSL_CERT_FILE`. Elsewhere the variable replaces the system's, which cuts a company
/// that adds its own CA off from the Hub.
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
    // The other two are what Python's clients and curl read.
    for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"] {
        let Some(file) = variable(name) else { continue };
        let content = std::fs::read(&file)
            .map_err(|error| Error::invalid(format!("it is unreadable: {error}")));
        match content.and_then(|content| certificates(&content)) {
            Ok(more) => roots.extend(more),
            Err(error) => tracing::warn!("{name} adds no CA: {}", error.about(file.display())),
        }
    }
    roots
});

#[allow(
    deprecated,
    reason = "rustls marks ring so for its lack of post-quantum key exchange"
)]
pub fn client_config(more_roots: Option<&str>) -> Result<ClientConfig> {
    let mut trusted = ROOTS.clone();
    if let Some(pem) = more_roots {
        trusted.extend(
            certificates(pem.as_bytes()).map_err(|error| error.about("ca.crt or the CA bundle"))?,
        );
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let builder = ClientConfig::builder();
    // With no roots at all, plain HTTP still works.
    Ok(
        match WebPkiServerVerifier::builder(Arc::new(roots.clone())).build() {
            Ok(usual) => builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(Verifier { usual, trusted })),
            Err(_) => builder.with_root_certificates(roots),
        }
        .with_no_client_auth(),
    )
}

/// Checks as the usual verifier does, and as curl also accepts a server whose own certificate is among the trusted.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

/// The issuer's common name, or else its organisation. It often shows a company's proxy.
fn issuer(certificate: &CertificateDer) -> Option<String> {
    let (_, parsed) = parse_x509_certificate(certificate).ok()?;
    let issuer = parsed.issuer();
    Some(
        issuer
            .iter_common_name()
            .chain(issuer.iter_organization())
            .next()?
            .as_str()
            .ok()?
            .into(),
    )
}

/// For a certificate that needs no issuer. `openssl req -x509` marks it as a CA's, and gives it only a common name.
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
        .filter_map(|it| it.as_str().ok());
    if parsed.subject_alternative_name() == Ok(None)
        && common_names.any(|it| it.eq_ignore_ascii_case(&name.to_str()))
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
    /// The refusal that made a request fail, if one did.
    pub fn behind(failure: &reqwest::Error) -> Option<&Self> {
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
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let outcome = match self
            .usual
            .verify_server_cert(own, intermediates, name, ocsp, now)
        {
            Err(_) if self.trusted.iter().any(|trusted| trusted == own) => {
                check_dates_and_name(own, name, now).map(|()| ServerCertVerified::assertion())
            }
            outcome => outcome,
        };
        outcome.map_err(|error| {
            let issuer = issuer(intermediates.last().unwrap_or(own))
                .map_or("no name".into(), |it| quoted(&it));
            rustls::Error::Other(OtherError(Arc::new(UntrustedCertificate { error, issuer })))
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
