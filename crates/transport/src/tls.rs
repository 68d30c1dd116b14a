//! Builds TLS configurations from PEM.
//!
//! The PEM parser's own errors are never shown, because they quote the private key.

#![allow(
    deprecated,
    reason = "rustls marks ring so for its lack of post-quantum key exchange"
)]

use std::{
    fs,
    path::Path,
    sync::{Arc, LazyLock},
};

use modelcache_manifest::{Error, Result, pem_text};
pub use rustls::{ClientConfig, ServerConfig};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
};

/// The certificate that a caller has proven to hold, issued by an authority that the server trusts.
/// The listener adds it to each of the caller's requests as an extension.
#[derive(Clone)]
pub struct ClientCertificate(pub(crate) Arc<CertificateDer<'static>>);

impl ClientCertificate {
    /// Whether the certificate is valid for `name`.
    pub fn is_valid_for(&self, name: &str) -> bool {
        let Ok(certificate) = ParsedCertificate::try_from(&*self.0) else {
            return false;
        };
        let Ok(name) = ServerName::try_from(name) else {
            return false;
        };
        rustls::client::verify_server_name(&certificate, &name).is_ok()
    }
}

/// Reads a PEM file, and normalises its encoding and line breaks.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let content = fs::read(path)
        .map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(pem_text(&content).into())
}

/// `flag` is the command-line flag that names the file, for the error message.
fn certificates(flag: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let parsed = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    match parsed {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(Error::invalid(format!(
            "the file of {flag} holds no certificate; give it as PEM, with its line breaks"
        ))),
    }
}

fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem).map_err(|_| {
        Error::invalid(
            "the file of --tls-key holds no key; \
             give it as PEM, unencrypted and with its line breaks",
        )
    })
}

fn key_mismatch(error: rustls::Error) -> Error {
    Error::invalid(format!(
        "--tls-cert and --tls-key do not work together ({error}); give a pair"
    ))
}

/// They are read once, since parsing them takes longer than fetching a small model.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| root_store(rustls_native_certs::load_native_certs().certs));

fn root_store(certificates: Vec<CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Arc::new(roots)
}

/// Returns the roots to trust: only `authorities` if they are given, and otherwise the system's.
fn roots(authorities: Option<&[u8]>) -> Result<Arc<RootCertStore>> {
    match authorities {
        Some(pem) => Ok(root_store(certificates("--tls-ca", pem)?)),
        None => Ok(SYSTEM_ROOTS.clone()),
    }
}

fn server_config_with_verifier(
    chain: &[u8],
    key: &[u8],
    verifier: Arc<dyn ClientCertVerifier>,
) -> Result<Arc<ServerConfig>> {
    let key = private_key(key)?;
    let mut config = ServerConfig::builder()
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates("--tls-cert", chain)?, key)
        .map_err(key_mismatch)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config))
}

/// Returns the configuration of a server that asks for no client certificate.
pub fn server_config(chain: &[u8], key: &[u8]) -> Result<Arc<ServerConfig>> {
    server_config_with_verifier(chain, key, WebPkiClientVerifier::no_client_auth())
}

/// Returns the server's and the client's configuration for mutual TLS.
///
/// The server also accepts callers that have no certificate, because pods send a token instead.
pub fn mutual_configs(
    chain: &[u8],
    key: &[u8],
    authorities: &[u8],
) -> Result<(Arc<ServerConfig>, Arc<ClientConfig>)> {
    let roots = roots(Some(authorities))?;

    let verifier = WebPkiClientVerifier::builder(roots.clone())
        .allow_unauthenticated()
        .build()
        .map_err(|error| Error::invalid(format!("the CA is unusable: {error}")))?;
    let server = server_config_with_verifier(chain, key, verifier)?;

    let client = ClientConfig::builder()
        .with_root_certificates(roots)
        .with_client_auth_cert(certificates("--tls-cert", chain)?, private_key(key)?)
        .map_err(key_mismatch)?;
    Ok((server, Arc::new(client)))
}

/// Returns the configuration of a client that has no certificate, and offers `protocols` by ALPN.
pub(crate) fn client_config(
    authorities: Option<&[u8]>,
    protocols: &[&str],
) -> Result<Arc<ClientConfig>> {
    let mut config = ClientConfig::builder()
        .with_root_certificates(roots(authorities)?)
        .with_no_client_auth();
    config.alpn_protocols = protocols
        .iter()
        .map(|protocol| protocol.as_bytes().into())
        .collect();
    Ok(Arc::new(config))
}
