//! The certificate authority of one control plane.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CertifiedKey, DnType, IsCa, KeyPair, PublicKeyData,
    SigningKey,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio_rustls::TlsAcceptor;

use crate::ForwardProxy;

const NAME: &str = "witgate test authority";
const HOSTS: [&str; 2] = ["127.0.0.1", ForwardProxy::HOST];

pub(crate) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    is_server: bool,
}

impl Authority {
    pub(crate) fn new() -> Self {
        Self { is_server: false, ..Self::self_signed(&[]) }
    }

    /// Its own certificate is that of the server `hosts`, as with `openssl req -x509`.
    pub(crate) fn self_signed(hosts: &[&str]) -> Self {
        let mut params = for_hosts(hosts);
        params.distinguished_name.push(DnType::CommonName, hosts.first().copied().unwrap_or(NAME));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { issuer: CertifiedIssuer::self_signed(params, new_key()).expect("a valid certificate"), is_server: true }
    }

    pub(crate) fn self_signed_on_loopback() -> Self {
        Self::self_signed(&HOSTS)
    }

    pub(crate) fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// For a server on 127.0.0.1.
    pub(crate) fn server(&self) -> CertifiedKey<KeyPair> {
        if !self.is_server {
            return self.server_named(&HOSTS);
        }
        let signing_key = KeyPair::from_pem(&self.issuer.key().serialize_pem()).expect("a valid key");
        CertifiedKey { cert: AsRef::<rcgen::Certificate>::as_ref(&self.issuer).clone(), signing_key }
    }

    pub(crate) fn server_named(&self, names: &[&str]) -> CertifiedKey<KeyPair> {
        self.sign(&for_hosts(names))
    }

    /// Accepts connections as a server on 127.0.0.1.
    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.acceptor_for(None)
    }

    /// With `clients`, an authority in PEM, only from those whom that vouches for.
    pub(crate) fn acceptor_for(&self, clients: Option<&[u8]>) -> TlsAcceptor {
        let identity = self.server();
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der()).into();
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and is the provider that kube uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |pem| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().expect("an authority")
        });
        let tls = ServerConfig::builder_with_provider(provider);
        let tls = tls.with_safe_default_protocol_versions().expect("ring supports them");
        let tls = tls.with_client_cert_verifier(verifier).with_single_cert(vec![identity.cert.into()], key);
        TlsAcceptor::from(Arc::new(tls.expect("a matching key")))
    }

    /// A certificate of X.509 v1, which rcgen does not write, and its key. Both are in PEM.
    pub(crate) fn version_1_client(&self, user: &str, group: &str) -> (String, String) {
        let [integer, bits, identifier, utf8, time, sequence, set] = [0x02, 0x03, 0x06, 0x0c, 0x17, 0x30, 0x31];
        let [common_name, organization] = [3, 10].map(|arc| der(identifier, &[&[0x55, 4, arc]]));
        let part = |kind: &[u8], text: &str| der(set, &[&der(sequence, &[kind, &der(utf8, &[text.as_bytes()])])]);
        let ecdsa_with_sha384 = der(sequence, &[&der(identifier, &[&[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 3]])]);
        let issuer = der(sequence, &[&part(&common_name, NAME)]);
        let subject = der(sequence, &[&part(&common_name, user), &part(&organization, group)]);
        let validity = der(sequence, &[&der(time, &[b"200101000000Z"]), &der(time, &[b"491231000000Z"])]);
        let (key, serial) = (new_key(), der(integer, &[&[1]]));
        let signed =
            der(sequence, &[&serial, &ecdsa_with_sha384, &issuer, &validity, &subject, &key.subject_public_key_info()]);
        let signature = self.issuer.key().sign(&signed).expect("a source of randomness");
        let certificate = der(sequence, &[&signed, &ecdsa_with_sha384, &der(bits, &[&[0], &signature])]);
        (pem::encode(&pem::Pem::new("CERTIFICATE", certificate)), key.serialize_pem())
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
        CertifiedKey { cert: params.signed_by(&signing_key, &self.issuer).expect("a valid certificate"), signing_key }
    }
}

pub(crate) fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).expect("a source of randomness")
}

pub(crate) fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let head = match u16::try_from(contents.len()).expect("a short value").to_be_bytes() {
        [0, short @ ..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [head, contents].concat()
}

fn for_hosts(hosts: &[&str]) -> CertificateParams {
    CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>()).expect("valid names")
}

pub(crate) fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}
