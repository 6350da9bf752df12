//! The certificate that all replicas serve, and how it changes without failing a request.
//!
//! A new authority first joins the old ones in every webhook entry. Only then does a replica serve the new certificate,
//! and only well after that are the old authorities dropped. The order holds however the Secret came to change.
//! The password in the entries' paths is made with the certificate's key, so it changes once every replica has that.

mod secret;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwap;
use rustls::{
    SignatureScheme,
    client::ResolvesClientCert,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

pub(crate) use self::secret::{Authorities, follow_secret};
use self::secret::{Issued, SECRET, TlsIdentity};
use crate::{
    Error, Options, Services,
    gate::passwords::{Passwords, Rotation},
    publish,
    webhooks::Configurations,
};

/// How long the API servers get to learn of a new authority, while the old certificate still works.
const HANDOVER: Duration = Duration::from_secs(2);
/// How long the replicas get to take up a new certificate.
const OVERLAP: Duration = Duration::from_secs(600);

/// The certificate, and the password that is made with its key.
pub(crate) struct Tls {
    pub(crate) serving: Arc<ServingCertificate>,
    pub(crate) issued: watch::Sender<Issued>,
    /// What the webhook entries should trust, as PEM. Empty until that is known.
    pub(crate) bundle: watch::Sender<String>,
    pub(crate) passwords: Passwords,
    /// What the entries' paths should start with. Empty until that is known.
    pub(crate) password: watch::Sender<String>,
    /// False while a replica of release 0.1.0 runs, which takes no password that its watch has not shown.
    pub(crate) all_take_new_passwords: watch::Sender<bool>,
    /// What keeps the replica from serving a trusted certificate. Once it has served one, this stays `None`.
    pub(crate) waiting: watch::Sender<Option<String>>,
}

impl Tls {
    /// Nobody trusts the first certificate, but it lets probes ask what the replica waits for.
    pub(crate) fn new(options: &Options) -> Result<Self, Error> {
        let server_name = options.server_name();
        let now = SystemTime::now();
        let interim = secret::issue(&server_name, now, options.certificate_lifetime).map_err(|error| error.to_string());
        let interim = interim.and_then(|data| TlsIdentity::read(&data, &server_name, now));
        let interim = interim.map_err(|cause| Error::Certificate { server_name, cause })?;
        Ok(Self {
            serving: Arc::new(ServingCertificate(ArcSwap::new(interim.key))),
            issued: watch::Sender::new(Err(format!("the Secret {SECRET} has not been read yet"))),
            bundle: watch::Sender::default(),
            passwords: Passwords::default(),
            password: watch::Sender::default(),
            all_take_new_passwords: watch::Sender::new(false),
            waiting: watch::Sender::new(Some("a certificate".to_owned())),
        })
    }
}

/// The certificate that new connections get.
#[derive(Debug)]
pub(crate) struct ServingCertificate(ArcSwap<CertifiedKey>);

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

/// Providers are shown the same certificate, as under Gatekeeper.
impl ResolvesClientCert for ServingCertificate {
    /// Like Go, this shows none to a server that asks for other authorities, since that may be optional.
    fn resolve(&self, authorities: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let key = self.0.load_full();
        let is_asked_for = |der: &[u8]| {
            x509_parser::parse_x509_certificate(der)
                .is_ok_and(|(_, link)| authorities.contains(&link.issuer().as_raw()))
        };
        (authorities.is_empty() || key.cert.iter().any(|der| is_asked_for(der))).then_some(key)
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[derive(Default)]
pub(crate) struct Rollover {
    rotation: Rotation,
    /// Since when every webhook entry has trusted the newest certificate.
    trusted_since: Option<Instant>,
    served: Option<Arc<TlsIdentity>>,
}

impl Rollover {
    pub(crate) async fn run(mut self, Services { tls, mut leader, mut configurations, .. }: Services) {
        let mut newest = None::<Arc<TlsIdentity>>;
        let mut issued = tls.issued.subscribe();
        let mut exposed = tls.passwords.exposed();
        let mut all_take_new_passwords = tls.all_take_new_passwords.subscribe();
        loop {
            let current = issued.borrow_and_update().clone();
            let now = Instant::now();
            if let Some(identity) = current.as_ref().ok().filter(|identity| newest.as_ref() != Some(identity)) {
                newest = Some(identity.clone());
                self.trusted_since = None;
            }
            let stored = configurations.borrow_and_update().clone();
            let leading = *leader.borrow();
            let obstacle = match (&newest, stored) {
                (Some(newest), Some(stored)) => self.advance(&tls, newest, &stored, leading),
                (None, _) => current.err().map(|cause| format!("a certificate: {cause}")),
                (_, None) => Some("the list of webhook configurations".to_owned()),
            };
            if tls.waiting.borrow().is_some() {
                publish(&tls.waiting, obstacle);
            }

            let steps = self.trusted_since.into_iter().flat_map(|since| [since + HANDOVER, since + OVERLAP]);
            let next = steps.chain(self.rotation.end_of_pause()).filter(|at| *at > now).min();
            tokio::select! {
                Ok(()) = issued.changed() => {}
                Ok(()) = configurations.changed() => {}
                Ok(()) = exposed.changed() => {}
                Ok(()) = leader.changed() => {}
                Ok(()) = all_take_new_passwords.changed() => {}
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
                else => return,
            }
        }
    }

    /// Says what stands in the way of serving `newest`.
    fn advance(
        &mut self,
        tls: &Tls,
        newest: &Arc<TlsIdentity>,
        stored: &Configurations,
        leading: bool,
    ) -> Option<String> {
        let is_trusted = |identity: &TlsIdentity| stored.bundles().all(|bundle| bundle.includes(&identity.authorities));
        let trusted = is_trusted(newest);
        self.trusted_since = trusted.then(|| self.trusted_since.unwrap_or_else(Instant::now));
        let trusted_for = self.trusted_since.map(|since| since.elapsed());
        let handed_over = trusted_for.is_some_and(|time| time >= HANDOVER);

        let is_starting = tls.waiting.borrow().is_some();
        let passwords = &tls.passwords;
        passwords.accept(&newest.password_key, stored.passwords(), Instant::now());
        if !is_starting && self.served.as_deref().is_some_and(|served| !is_trusted(served)) {
            passwords.expose_current("a webhook entry did not trust the certificate");
        }
        // After the handover, the other replicas have had the time to read the new key.
        let all_take_new = handed_over && *tls.all_take_new_passwords.borrow();
        let password = self.rotation.advance(passwords, &newest.password_key, leading, all_take_new, Instant::now());
        publish(&tls.password, password);

        let mut bundle = newest.authorities.clone();
        if trusted_for.is_none_or(|time| time < OVERLAP) {
            for old in stored.bundles() {
                bundle.add_unexpired(&old, SystemTime::now());
            }
        }
        publish(&tls.bundle, bundle.pem());

        if is_starting || handed_over {
            tls.serving.0.store(newest.key.clone());
            self.served = Some(newest.clone());
        }
        (!trusted).then(|| "the lease holder to put the certificate's authority into the webhook configurations".into())
    }
}
