//! TLS settings from PEM.

#![allow(deprecated, reason = "rustls marks ring so for its lack of post-quantum key exchange")]

use std::{fmt::Display, fs, path::Path, sync::Arc};

use modelcache_manifest::{Problem, Result};
pub use rustls::ServerConfig;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let content =
        fs::read(path).map_err(|error| Problem::invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content).into())
}

fn unusable(what: &str, why: impl Display) -> Problem {
    Problem::invalid(format!("the {what} is unusable: {why}; give it as PEM"))
}

fn certificates(what: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(|e| unusable(what, e))?;
    if found.is_empty() { Err(unusable(what, "the file holds no certificate")) } else { Ok(found) }
}

pub fn server_config(chain: &[u8], key: &[u8]) -> Result<Arc<ServerConfig>> {
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|error| unusable("TLS key", error))?;
    let mut config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(certificates("TLS certificate", chain)?, key)
        .map_err(|error| unusable("pair of TLS certificate and key", error))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config))
}

/// Trusts only `authorities`, or without them the system's roots.
pub(crate) fn client_config(authorities: Option<&[u8]>) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        Some(pem) => certificates("CA certificate", pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let mut config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config))
}
