use std::sync::{Arc, LazyLock};

use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};

/// Mozilla's are compiled in, since the image holds no file but the binary.
static ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// Trusts the public authorities, the system's (or those of `SSL_CERT_FILE`), and `others`.
pub fn tls(others: &[CertificateDer<'static>]) -> Result<ClientConfig, rustls::Error> {
    let mut roots = ROOTS.clone();
    others.iter().try_for_each(|certificate| roots.add(certificate.clone()))?;
    #[expect(deprecated, reason = "kube's client uses ring too; aws-lc would be a second library")]
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}

/// One or more certificates in PEM.
pub fn authorities(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    use rustls::pki_types::pem::PemObject;
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().unwrap_or_default();
    let (_, unfit) = RootCertStore::empty().add_parsable_certificates(found.iter().cloned());
    if found.is_empty() || unfit > 0 { Err("expected certificates in PEM") } else { Ok(found) }
}
