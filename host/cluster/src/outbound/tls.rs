//! Which servers' certificates are accepted, and the client's own certificate.
//!
//! rustls's verifier refuses a server's certificate that is its own authority, which is what `openssl req -x509` makes.
//! Go accepts one that is listed as trusted. The cryptography, and all other chains, are left to rustls.

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};
use x509_parser::{certificate::X509Certificate, parse_x509_certificate};

#[expect(deprecated, reason = "kube's client uses ring too; aws-lc would be a second library")]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));

static SYSTEM: LazyLock<Trust> = LazyLock::new(|| {
    let certificates = rustls_native_certs::load_native_certs().certs;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    Trust { roots, certificates, file: None }
});

/// Accepts a server's certificate if it is for that name and time, and either is one of these or is signed by one.
#[derive(Clone, Debug)]
pub struct Trust {
    roots: RootCertStore,
    certificates: Vec<CertificateDer<'static>>,
    file: Option<PathBuf>,
}

impl Trust {
    pub fn only(certificates: &[CertificateDer<'static>]) -> Result<Self, Error> {
        Self { roots: RootCertStore::empty(), certificates: Vec::new(), file: None }.and(certificates)
    }

    /// The system's authorities, or those of `SSL_CERT_FILE`.
    pub(crate) fn system() -> Self {
        SYSTEM.clone()
    }

    /// The system's authorities and Mozilla's, which are compiled in since the image holds no file but the binary.
    pub(super) fn public() -> Self {
        let mut trust = Self::system();
        trust.roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
        trust
    }

    pub(super) fn and(mut self, others: &[CertificateDer<'static>]) -> Result<Self, Error> {
        others.iter().try_for_each(|certificate| self.roots.add(certificate.clone()))?;
        self.certificates.extend_from_slice(others);
        Ok(self)
    }

    /// Trusts what `file` holds at each handshake, if that is usable. The kubelet renews a Pod's file in place.
    pub(crate) fn following(self, file: Option<PathBuf>) -> Self {
        Self { file, ..self }
    }

    pub fn client_config(
        self: Arc<Self>,
        versions: &[&'static SupportedProtocolVersion],
    ) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone()).with_protocol_versions(versions)?;
        Ok(builder.dangerous().with_custom_certificate_verifier(self).with_no_client_auth())
    }

    fn reread(&self) -> Option<Self> {
        Self::only(&authorities(&std::fs::read(self.file.as_ref()?).ok()?).ok()?).ok()
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let reread = self.reread();
        let Self { roots, certificates, .. } = reread.as_ref().unwrap_or(self);
        let parsed = ParsedCertificate::try_from(end_entity)?;
        if certificates.iter().any(|trusted| trusted.as_ref() == end_entity.as_ref()) {
            check_time_and_purpose(&parse(end_entity)?, now)?;
        } else {
            let algorithms = PROVIDER.signature_verification_algorithms.all;
            let verified = verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, algorithms);
            verified.map_err(|error| match parse(end_entity) {
                // rustls would object to `CA:TRUE`, which is not what the user has to change.
                Ok(details) if details.subject() == details.issuer() => CertificateError::UnknownIssuer.into(),
                _ => error,
            })?;
        }
        verify_server_name(&parsed, server_name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, CertificateError> {
    parse_x509_certificate(der).map(|(_, details)| details).map_err(|_| CertificateError::BadEncoding)
}

fn check_time_and_purpose(certificate: &X509Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.validity();
    let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
    match certificate.extended_key_usage() {
        _ if now < validity.not_before.timestamp() => Err(CertificateError::NotValidYet),
        _ if now > validity.not_after.timestamp() => Err(CertificateError::Expired),
        Ok(Some(usage)) if !usage.value.server_auth && !usage.value.any => Err(CertificateError::InvalidPurpose),
        Ok(_) => Ok(()),
        Err(_) => Err(CertificateError::BadEncoding),
    }
}

/// One or more certificates in PEM.
pub fn authorities(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().unwrap_or_default();
    let (_, unfit) = RootCertStore::empty().add_parsable_certificates(found.iter().cloned());
    if found.is_empty() || unfit > 0 { Err("expected certificates in PEM") } else { Ok(found) }
}

/// A client's certificate with its key. rustls's own check of the two cannot read X.509 v1, which MicroK8s issues.
pub(crate) fn identity(chain: &[u8], key: &[u8]) -> Result<CertifiedKey, &'static str> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>().unwrap_or_default();
    let certificate = chain.first().and_then(|first| parse(first).ok()).ok_or("the certificate is not X.509 in PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key is not an unencrypted private key in PEM")?;
    let key = PROVIDER.key_provider.load_private_key(key);
    let key = key.map_err(|_| "the key is none of RSA with 2048 to 4096 bits, P-256, P-384 and Ed25519")?;
    if key.public_key().is_some_and(|public| public.as_ref() != certificate.public_key().raw) {
        return Err("the key belongs to another certificate");
    }
    Ok(CertifiedKey::new(chain, key))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyPair, date_time_ymd};

    use super::*;

    const NAME: &str = "registry.example.com";

    /// As from `openssl req -x509`, for the year 2030.
    fn self_signed(key: &KeyPair, usages: &[ExtendedKeyUsagePurpose]) -> rcgen::Certificate {
        let mut params = CertificateParams::new([NAME.to_owned()]).unwrap();
        (params.not_before, params.not_after) = (date_time_ymd(2030, 1, 1), date_time_ymd(2031, 1, 1));
        (params.is_ca, params.extended_key_usages) = (IsCa::Ca(BasicConstraints::Unconstrained), usages.to_vec());
        params.self_signed(key).unwrap()
    }

    fn verdict(trust: &Trust, shown: &rcgen::Certificate, name: &str, year: i32) -> String {
        let now = Duration::from_secs(date_time_ymd(year, 6, 1).unix_timestamp().unsigned_abs());
        let name = ServerName::try_from(name).unwrap();
        let verdict = trust.verify_server_cert(shown.der(), &[], &name, &[], UnixTime::since_unix_epoch(now));
        verdict.map_or_else(|error| error.to_string(), |_| "accepted".to_owned())
    }

    #[test]
    fn a_certificate_that_is_its_own_authority_counts_only_for_its_name_time_and_purpose() {
        let key = KeyPair::generate().unwrap();
        let (server, client) = (self_signed(&key, &[]), self_signed(&key, &[ExtendedKeyUsagePurpose::ClientAuth]));
        let namesake = self_signed(&KeyPair::generate().unwrap(), &[]);
        let trust = Trust::only(&[server.der().clone(), client.der().clone()]).unwrap();
        for (shown, name, year, expected) in [
            (&server, NAME, 2030, "accepted"),
            (&server, "other.example.com", 2030, "not valid for name"),
            (&server, NAME, 2029, "NotValidYet"),
            (&server, NAME, 2031, "Expired"),
            (&client, NAME, 2030, "InvalidPurpose"),
            (&namesake, NAME, 2030, "UnknownIssuer"),
        ] {
            let verdict = verdict(&trust, shown, name, year);
            assert!(verdict.contains(expected), "{verdict}, and not {expected}");
        }
    }

    #[test]
    fn a_renewed_file_takes_the_place_of_what_was_trusted() {
        let [old, new] = [(); 2].map(|()| self_signed(&KeyPair::generate().unwrap(), &[]));
        let file = tempfile::NamedTempFile::new().unwrap();
        let trust = Trust::only(&[old.der().clone()]).unwrap().following(Some(file.path().to_owned()));
        let accepted = || [&old, &new].map(|shown| verdict(&trust, shown, NAME, 2030) == "accepted");
        assert_eq!(accepted(), [true, false]);
        std::fs::write(&file, new.pem()).unwrap();
        assert_eq!(accepted(), [false, true]);
    }

    #[test]
    fn a_client_certificate_needs_its_key() {
        let (key, other) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let with = |pem: &str| identity(self_signed(&key, &[]).pem().as_bytes(), pem.as_bytes()).map(drop);
        assert_eq!(with(&key.serialize_pem()), Ok(()));
        assert_eq!(with(&other.serialize_pem()), Err("the key belongs to another certificate"));
        assert!(with("rubbish").unwrap_err().contains("PEM"));
    }
}
