//! The certificate authority of one control plane.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, CertifiedKey, DnType, IsCa, KeyPair};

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
        self.sign(&CertificateParams::new(["127.0.0.1".to_owned()]).expect("a valid address"))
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
