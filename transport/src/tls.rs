//! TLS settings from PEM. The parser's own errors are never shown, since they quote the key.

#![allow(deprecated, reason = "rustls marks ring so for its lack of post-quantum key exchange")]

use std::{fs, path::Path, sync::Arc};

use modelcache_manifest::{Problem, Result, plain_text};
pub use rustls::ServerConfig;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let content =
        fs::read(path).map_err(|error| Problem::invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(plain_text(&content).into())
}

fn certificates(flag: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok().filter(|it| !it.is_empty());
    found.ok_or_else(|| {
        Problem::invalid(format!("the file of {flag} holds no certificate; give it as PEM, with its line breaks"))
    })
}

pub fn server_config(chain: &[u8], key: &[u8]) -> Result<Arc<ServerConfig>> {
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
        Problem::invalid("the file of --tls-key holds no key; give it as PEM, unencrypted and with its line breaks")
    })?;
    let mut config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(certificates("--tls-cert", chain)?, key)
        .map_err(|error| {
            Problem::invalid(format!("--tls-cert and --tls-key do not work together ({error}); give a pair"))
        })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config))
}

/// Trusts only `authorities`, or without them the system's roots.
pub(crate) fn client_config(authorities: Option<&[u8]>) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        Some(pem) => certificates("--tls-ca", pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let mut config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config))
}
