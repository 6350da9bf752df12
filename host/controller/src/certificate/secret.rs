//! The Secret through which the replicas share one certificate.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api,
    api::{ApiResource, ObjectMeta, PostParams},
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};
use tokio::{sync::Notify, time::sleep};
use witgate_cluster::{Target, Watch, explain};

use crate::{Options, Services, gate::passwords::PasswordKey, publish};

pub(super) const SECRET: &str = "witgate-tls";
const RETRY: Duration = Duration::from_secs(2);
/// Timers stand still while a machine sleeps, so the time of day is read at least this often.
const RECHECK: Duration = Duration::from_secs(600);
const CHAIN: &str = "tls.crt";
const KEY: &str = "tls.key";
const AUTHORITIES: &str = "ca.crt";
/// How far another machine's clock may lag.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// The data of a Secret of type `kubernetes.io/tls`, as cert-manager writes it too.
type SecretData = BTreeMap<String, ByteString>;

/// The Secret's certificate, or why there is none.
pub(crate) type Issued = Result<Arc<TlsIdentity>, String>;

/// Follows the Secret for ever. The lease holder replaces a certificate that is missing, unusable or old.
pub(crate) async fn follow_secret(Services { cluster, options, tls, mut leader, .. }: Services) {
    let secrets = Target::new(&ApiResource::erase::<Secret>(&()), Some(&options.namespace));
    let target = Target { name: Some(SECRET.to_owned()), ..secrets };
    let parse = |json: &str| Arc::new(serde_json::from_str::<Secret>(json).unwrap_or_default());
    let changed = Arc::new(Notify::new());
    let wake = changed.clone();
    let watch = Watch::spawn(cluster.account(), target, parse, move |_| wake.notify_one());
    let api = Api::namespaced(cluster.client(), &options.namespace);
    let mut secret = None;
    let mut pause = RECHECK;
    loop {
        tokio::select! {
            () = changed.notified() => secret = watch.values().pop().map(Arc::unwrap_or_clone),
            Ok(()) = leader.changed() => {}
            () = sleep(pause) => {}
        }
        if watch.state() != Some(Ok(())) {
            continue;
        }
        // The lease may have woken this ahead of the watch's first notice.
        secret = secret.or_else(|| watch.values().pop().map(Arc::unwrap_or_clone));
        let now = SystemTime::now();
        let mut current = read(secret.as_ref(), &options, now);
        let left = current.as_ref().ok().and_then(|identity| identity.validity.renewal().duration_since(now).ok());
        pause = left.map_or(RETRY, |left| left.min(RECHECK));
        if !options.external_certificate && left.is_none() && *leader.borrow() {
            let cause = current.as_ref().map_or_else(String::clone, |_| "it is due for renewal".to_owned());
            match replace(&api, secret.clone(), &options).await {
                Ok(new) => {
                    tracing::info!(cause, "issued a certificate");
                    current = read(Some(secret.insert(new)), &options, SystemTime::now());
                }
                Err(error) => {
                    tracing::warn!(error, "cannot store a certificate in the Secret {SECRET}");
                    current = current.map_err(|cause| format!("{cause}, and cannot be written: {error}"));
                }
            }
        }
        publish(&tls.issued, current);
    }
}

fn read(secret: Option<&Secret>, options: &Options, now: SystemTime) -> Issued {
    let secret = secret.ok_or_else(|| format!("the Secret {SECRET} does not exist"))?;
    let identity = TlsIdentity::read(secret.data.as_ref().unwrap_or(&Default::default()), &options.server_name(), now);
    identity.map(Arc::new).map_err(|problem| format!("in the Secret {SECRET}, {problem}"))
}

/// Fails if the Secret is no longer `old`, so that two writers cannot both succeed.
async fn replace(api: &Api<Secret>, old: Option<Secret>, options: &Options) -> Result<Secret, String> {
    let data = issue(&options.server_name(), SystemTime::now(), options.certificate_lifetime);
    let data = data.map_err(|error| error.to_string())?;
    let params = PostParams { field_manager: Some("witgate".to_owned()), dry_run: false };
    let written = match old {
        Some(old) => api.replace(SECRET, &params, &Secret { data: Some(data), ..old }).await,
        None => {
            let metadata = ObjectMeta { name: Some(SECRET.to_owned()), ..ObjectMeta::default() };
            let type_ = Some("kubernetes.io/tls".to_owned());
            api.create(&params, &Secret { metadata, type_, data: Some(data), ..Secret::default() }).await
        }
    };
    written.map_err(|error| explain(&error))
}

#[derive(Debug)]
pub(crate) struct TlsIdentity {
    pub(crate) key: Arc<CertifiedKey>,
    pub(crate) authorities: Authorities,
    pub(crate) validity: Validity,
    pub(crate) password_key: PasswordKey,
}

impl PartialEq for TlsIdentity {
    fn eq(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert && self.authorities == other.authorities
    }
}

impl TlsIdentity {
    /// Accepts only what a client that trusts the Secret's authorities would accept at `now`.
    pub(crate) fn read(data: &SecretData, server_name: &str, now: SystemTime) -> Result<Self, String> {
        fn invalid<E: Display>(field: &'static str, what: &'static str) -> impl Fn(E) -> String {
            move |cause| format!("{field} {what}: {cause}")
        }
        let field = |field: &str| data.get(field).map(|bytes| &bytes.0).ok_or(format!("{field} is missing"));

        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(field(CHAIN)?).collect();
        let chain = chain.map_err(invalid(CHAIN, "is not PEM"))?;
        let validity = chain.first().and_then(|leaf| Validity::of(leaf));
        let validity = validity.ok_or(format!("{CHAIN} holds no certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(field(KEY)?).map_err(invalid(KEY, "is not PEM"))?;

        let authorities = Authorities::parse(field(AUTHORITIES)?);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.0.iter().map(|der| CertificateDer::from_slice(der)));
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        let verifier = verifier.map_err(invalid(AUTHORITIES, "holds no certificate"))?;
        let name = ServerName::try_from(server_name).map_err(invalid(CHAIN, "cannot name the Service"))?;
        let now = UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH).unwrap_or_default());
        let verified = verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], now);
        verified.map_err(invalid(CHAIN, "would be refused"))?;

        let password_key = PasswordKey::new(key.secret_der(), &chain[0]);
        let key = CertifiedKey::from_der(chain, key, &provider()).map_err(invalid(KEY, "does not fit tls.crt"))?;
        Ok(Self { key: key.into(), authorities, validity, password_key })
    }
}

/// A certificate from a new authority, whose key is forgotten so that it can sign nothing else.
pub(crate) fn issue(server_name: &str, now: SystemTime, lifetime: Duration) -> Result<SecretData, rcgen::Error> {
    let params = |name: &str, alternatives: &[String]| {
        let mut params = CertificateParams::new(alternatives)?;
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = (now - CLOCK_SKEW.min(lifetime / 10)).into();
        params.not_after = (now + lifetime).into();
        Ok::<_, rcgen::Error>(params)
    };
    let mut authority = params("witgate authority", &[])?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let key = KeyPair::generate()?;
    let mut server = params("witgate", &[server_name.to_owned()])?;
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    server.use_authority_key_identifier_extension = true;
    let certificate = server.signed_by(&key, &authority)?;
    let fields = [(CHAIN, certificate.pem()), (KEY, key.serialize_pem()), (AUTHORITIES, authority.pem())];
    Ok(fields.into_iter().map(|(field, pem)| (field.to_owned(), ByteString(pem.into_bytes()))).collect())
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, and is the provider that kube uses")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Validity {
    start: SystemTime,
    end: SystemTime,
}

impl Validity {
    fn of(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let validity = certificate.validity();
        Some(Self { start: validity.not_before.to_datetime().into(), end: validity.not_after.to_datetime().into() })
    }

    /// From 1 at its start to 0 at its end.
    pub(crate) fn part_left(&self, now: SystemTime) -> f64 {
        let until_end = |time| self.end.duration_since(time).unwrap_or_default();
        until_end(now).div_duration_f64(until_end(self.start))
    }

    /// When a third of the lifetime is left.
    fn renewal(&self) -> SystemTime {
        self.end - self.end.duration_since(self.start).unwrap_or_default() / 3
    }
}

/// A set of certificates to trust. Equal sets give equal text, so writing one twice changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Authorities(BTreeSet<Vec<u8>>);

impl Authorities {
    /// Leaves out whatever is not a certificate.
    pub(crate) fn parse(pem: &[u8]) -> Self {
        let certificates = CertificateDer::pem_slice_iter(pem).flatten().filter(|der| Validity::of(der).is_some());
        Self(certificates.map(|der| der.to_vec()).collect())
    }

    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.0.is_superset(&other.0)
    }

    pub(crate) fn add_unexpired(&mut self, other: &Self, now: SystemTime) {
        let unexpired = |der: &&Vec<u8>| Validity::of(der).is_some_and(|validity| validity.end > now);
        self.0.extend(other.0.iter().filter(unexpired).cloned());
    }

    pub(crate) fn pem(&self) -> String {
        pem::encode_many(&self.0.iter().map(|der| pem::Pem::new("CERTIFICATE", der.clone())).collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "witgate.witgate-system.svc";
    const DAY: Duration = Duration::from_secs(24 * 3600);

    #[test]
    fn a_certificate_is_renewed_well_before_it_ends() {
        let now = SystemTime::now();
        let validity = TlsIdentity::read(&issue(NAME, now, 90 * DAY).unwrap(), NAME, now).unwrap().validity;
        assert!((now + 59 * DAY..now + 61 * DAY).contains(&validity.renewal()));
    }

    #[test]
    fn a_secret_that_clients_would_refuse_is_invalid_and_says_why() {
        let now = SystemTime::now();
        let (good, other) = (issue(NAME, now, DAY).unwrap(), issue(NAME, now, DAY).unwrap());
        let problem = |data: &SecretData, name, now| TlsIdentity::read(data, name, now).unwrap_err();
        assert!(problem(&good, "other.svc", now).contains("not valid for name"));
        assert!(problem(&good, NAME, now + 2 * DAY).contains("expired"));
        for field in [CHAIN, KEY, AUTHORITIES] {
            let mut data = good.clone();
            data.insert(field.to_owned(), other[field].clone());
            assert!(problem(&data, NAME, now).contains("tls.crt"), "another's {field}");
            data.insert(field.to_owned(), ByteString(b"rubbish".to_vec()));
            assert!(problem(&data, NAME, now).starts_with(field));
            data.remove(field);
            assert_eq!(problem(&data, NAME, now), format!("{field} is missing"));
        }
    }

    #[test]
    fn a_bundle_reads_back_and_takes_in_no_expired_authority() {
        let now = SystemTime::now();
        let authority = |issued| Authorities::parse(&issue(NAME, issued, DAY).unwrap()[AUTHORITIES].0);
        let (mut bundle, recent, expired) = (authority(now), authority(now - DAY / 2), authority(now - 2 * DAY));
        bundle.add_unexpired(&recent, now);
        bundle.add_unexpired(&expired, now);
        assert!(bundle.includes(&recent) && !bundle.includes(&expired));
        assert_eq!(Authorities::parse(bundle.pem().as_bytes()), bundle);
    }
}
