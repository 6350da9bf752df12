//! The certificate authority of one control plane.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, CertifiedKey, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio_rustls::TlsAcceptor;

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Self {
        let mut params = named("witgate test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, new_key()).expect("a valid certificate"))
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    /// For a server on 127.0.0.1.
    pub(crate) fn server(&self) -> CertifiedKey<KeyPair> {
        self.server_named(&["127.0.0.1"])
    }

    pub(crate) fn server_named(&self, names: &[&str]) -> CertifiedKey<KeyPair> {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        self.sign(&CertificateParams::new(names).expect("valid names"))
    }

    /// Accepts connections as a server on 127.0.0.1.
    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        let identity = self.server();
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der()).into();
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and is the provider that kube uses")]
        let tls = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let tls = tls.with_safe_default_protocol_versions().expect("ring supports them");
        let tls = tls.with_no_client_auth().with_single_cert(vec![identity.cert.into()], key);
        TlsAcceptor::from(Arc::new(tls.expect("a matching key")))
    }

    pub(crate) fn client(&self, user: &str, group: Option<&str>) -> CertifiedKey<KeyPair> {
        let mut params = named(user);
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.sign(&params)
    }

    fn sign(&self, params: &CertificateParams) -> CertifiedKey<KeyPair> {
        let signing_key = new_key();
        CertifiedKey { cert: params.signed_by(&signing_key, &self.0).expect("a valid certificate"), signing_key }
    }
}

pub(crate) fn new_key() -> KeyPair {
    KeyPair::generate().expect("a source of randomness")
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}
