//! TLS settings from PEM. The parser's own errors are never shown, since they quote the key.

#![allow(
    deprecated,
    reason = "rustls marks ring so for its lack of post-quantum key exchange"
)]

use std::{fs, path::Path, sync::Arc};

use modelcache_manifest::{Error, Result, pem_text};
pub use rustls::{ClientConfig, ServerConfig};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
};

/// What a caller has proven to hold, from an authority that the server trusts. It is an extension of each request.
#[derive(Clone)]
pub struct ClientCertificate(pub(crate) Arc<CertificateDer<'static>>);

impl ClientCertificate {
    pub fn names(&self, name: &str) -> bool {
        let parsed = ParsedCertificate::try_from(&*self.0)
            .ok()
            .zip(ServerName::try_from(name).ok());
        parsed.is_some_and(|(certificate, name)| {
            rustls::client::verify_server_name(&certificate, &name).is_ok()
        })
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let content = fs::read(path)
        .map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(pem_text(&content).into())
}

fn certificates(flag: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|it| !it.is_empty());
    found.ok_or_else(|| {
        Error::invalid(format!(
            "the file of {flag} holds no certificate; give it as PEM, with its line breaks"
        ))
    })
}

fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem).map_err(|_| {
        Error::invalid("the file of --tls-key holds no key; give it as PEM, unencrypted and with its line breaks")
    })
}

fn no_pair(error: rustls::Error) -> Error {
    Error::invalid(format!(
        "--tls-cert and --tls-key do not work together ({error}); give a pair"
    ))
}

/// Only `authorities`, or without them the system's roots.
fn roots(authorities: Option<&[u8]>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        Some(pem) => certificates("--tls-ca", pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    Ok(roots)
}

fn serving(
    chain: &[u8],
    key: &[u8],
    clients: Arc<dyn ClientCertVerifier>,
) -> Result<Arc<ServerConfig>> {
    let key = private_key(key)?;
    let builder = ServerConfig::builder().with_client_cert_verifier(clients);
    let mut config = builder
        .with_single_cert(certificates("--tls-cert", chain)?, key)
        .map_err(no_pair)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config))
}

pub fn server_config(chain: &[u8], key: &[u8]) -> Result<Arc<ServerConfig>> {
    serving(chain, key, WebPkiClientVerifier::no_client_auth())
}

/// Both sides of mutual TLS. The server also takes callers with no certificate, since pods show a token instead.
pub fn mutual_configs(
    chain: &[u8],
    key: &[u8],
    authorities: &[u8],
) -> Result<(Arc<ServerConfig>, Arc<ClientConfig>)> {
    let roots = Arc::new(roots(Some(authorities))?);
    let clients = WebPkiClientVerifier::builder(roots.clone())
        .allow_unauthenticated()
        .build();
    let server = serving(
        chain,
        key,
        clients.map_err(|error| Error::invalid(format!("the CA is unusable: {error}")))?,
    )?;
    let client = ClientConfig::builder().with_root_certificates(roots);
    let client = client
        .with_client_auth_cert(certificates("--tls-cert", chain)?, private_key(key)?)
        .map_err(no_pair)?;
    Ok((server, Arc::new(client)))
}

/// `protocols` are offered in the handshake.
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
