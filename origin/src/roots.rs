//! Whom an origin's certificate must come from.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use modelcache_manifest::{Problem, Reason, Result, plain_text, quoted};
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};

const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE";
    // One by one, so that a damaged one, or two files joined with no line between, cost no other.
    let text = plain_text(pem);
    let parse = |rest: &str| {
        let parsed = CertificateDer::from_pem_slice(format!("{BEGIN}{rest}\n").as_bytes());
        parsed.inspect_err(|_| tracing::warn!("a CA bundle has a damaged certificate, which is left out")).ok()
    };
    text.split(BEGIN).skip(1).filter_map(parse).collect()
}

/// The system's roots and those of `SSL_CERT_FILE`. Elsewhere the variable replaces the system's, which cuts a company
/// that adds its own CA off from the Hub.
static ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let (file, folder) = (variable("SSL_CERT_FILE"), variable("SSL_CERT_DIR"));
    let bundle = SYSTEM_BUNDLES.iter().map(Path::new).find(|path| path.exists());
    roots.add_parsable_certificates(match bundle.filter(|_| folder.is_none()) {
        Some(bundle) => rustls_native_certs::load_certs_from_paths(Some(bundle), None).certs,
        None => [
            rustls_native_certs::load_native_certs().certs,
            rustls_native_certs::load_certs_from_paths(bundle, None).certs,
        ]
        .concat(),
    });
    if let Some(file) = file
        && roots.add_parsable_certificates(certificates(&std::fs::read(&file).unwrap_or_default())).0 == 0
    {
        tracing::warn!("SSL_CERT_FILE adds no CA: {} is unreadable, or has no PEM certificate", file.display());
    }
    roots
});

#[allow(deprecated, reason = "rustls marks ring so for its lack of post-quantum key exchange")]
pub fn client_config(more_roots: Option<&str>) -> Result<ClientConfig> {
    let mut roots = ROOTS.clone();
    if more_roots.is_some_and(|pem| roots.add_parsable_certificates(certificates(pem.as_bytes())).0 == 0) {
        return Err(Problem::new(
            Reason::UntrustedCertificate,
            "ca.crt or the CA bundle has no PEM certificate; give the CA's",
        ));
    }
    let builder = ClientConfig::builder();
    // With no roots at all, plain HTTP still works.
    Ok(match WebPkiServerVerifier::builder(Arc::new(roots.clone())).build() {
        Ok(verifier) => builder.dangerous().with_custom_certificate_verifier(Arc::new(NamingIssuer(verifier))),
        Err(_) => builder.with_root_certificates(roots),
    }
    .with_no_client_auth())
}

/// Checks as the usual verifier does. A refusal also says who issued the chain, which often shows a company's proxy.
#[derive(Debug)]
struct NamingIssuer(Arc<WebPkiServerVerifier>);

/// The issuer's common name, or else its organisation.
fn issuer(certificate: &CertificateDer) -> Option<String> {
    let name = webpki::EndEntityCert::try_from(certificate).ok()?.issuer().to_vec();
    [3, 10].into_iter().find_map(|attribute| {
        let value = &name[name.windows(5).position(|oid| oid == [6, 3, 0x55, 4, attribute])? + 5..];
        Some(String::from_utf8_lossy(value.get(2..)?.get(..usize::from(value[1]))?).into())
    })
}

impl ServerCertVerifier for NamingIssuer {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.verify_server_cert(own, intermediates, name, ocsp, now).map_err(|error| {
            let issuer = issuer(intermediates.last().unwrap_or(own)).map_or("no name".into(), |it| quoted(&it));
            Error::General(format!("{error}, issued by {issuer}"))
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
