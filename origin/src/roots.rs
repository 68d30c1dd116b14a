use std::path::Path;

use rustls::{ClientConfig, RootCertStore};

const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

/// Trusts the system's roots and those of `SSL_CERT_FILE`. Elsewhere the variable replaces the system's, which cuts a
/// company that adds its own CA off from the Hub.
#[allow(deprecated, reason = "rustls marks ring so for its lack of post-quantum key exchange")]
pub fn client_config() -> ClientConfig {
    let mut roots = RootCertStore::empty();
    let found = rustls_native_certs::load_native_certs();
    for error in found.errors {
        tracing::warn!("some root certificates cannot be read; check SSL_CERT_FILE and SSL_CERT_DIR: {error}");
    }
    roots.add_parsable_certificates(found.certs);
    if ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| std::env::var_os(name).is_some()) {
        let bundle = SYSTEM_BUNDLES.iter().map(Path::new).find(|path| path.exists());
        roots.add_parsable_certificates(rustls_native_certs::load_certs_from_paths(bundle, None).certs);
    }
    ClientConfig::builder().with_root_certificates(roots).with_no_client_auth()
}
