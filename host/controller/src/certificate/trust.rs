//! Changing certificates without failing a request.
//!
//! A new authority first joins the old ones in every webhook entry. Only then does a replica serve the new certificate,
//! and only well after that are the old authorities dropped. The order holds however the Secret came to change.
//! The password in the entries' paths is made with the certificate's key, so it changes once every replica has that.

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

use super::{Tls, identity::TlsIdentity};
use crate::{gate::rotation::Rotation, publish, webhooks::StoredConfigurations};

/// How long the API servers get to learn of a new authority, while the old certificate still works.
const HANDOVER: Duration = Duration::from_secs(2);
/// How long the replicas get to take up a new certificate.
const OVERLAP: Duration = Duration::from_secs(600);

/// The certificate that new connections get.
#[derive(Debug)]
pub(crate) struct ServingCertificate(ArcSwap<CertifiedKey>);

impl ServingCertificate {
    /// Nobody trusts `interim`, but it lets probes ask what the replica waits for.
    pub(crate) fn new(interim: &TlsIdentity) -> Self {
        Self(ArcSwap::new(interim.key.clone()))
    }
}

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

pub(super) struct Rollover {
    pub(super) tls: Tls,
    pub(super) leader: watch::Receiver<bool>,
    pub(super) rotation: Rotation,
    /// Since when every webhook entry has trusted the newest certificate.
    pub(super) trusted_since: Option<Instant>,
    pub(super) served: Option<Arc<TlsIdentity>>,
}

impl Rollover {
    pub(super) async fn run(mut self, mut stored: watch::Receiver<Option<StoredConfigurations>>) {
        let mut newest = None::<Arc<TlsIdentity>>;
        let mut exposed = self.tls.passwords.exposed();
        let mut all_take_new_passwords = self.tls.all_take_new_passwords.subscribe();
        loop {
            let issued = self.tls.issued.borrow_and_update().clone();
            let now = Instant::now();
            if let Some(identity) = issued.as_ref().ok().filter(|identity| newest.as_ref() != Some(identity)) {
                newest = Some(identity.clone());
                self.trusted_since = None;
            }
            let configurations = stored.borrow_and_update().clone();
            let obstacle = match (&newest, configurations) {
                (Some(newest), Some(configurations)) => self.advance(newest, &configurations),
                (None, _) => issued.err().map(|cause| format!("a certificate: {cause}")),
                (_, None) => Some("the list of webhook configurations".to_owned()),
            };
            if self.tls.waiting.borrow().is_some() {
                publish(&self.tls.waiting, obstacle);
            }

            let steps = self.trusted_since.into_iter().flat_map(|since| [since + HANDOVER, since + OVERLAP]);
            let next = steps.chain(self.rotation.end_of_pause()).filter(|at| *at > now).min();
            tokio::select! {
                Ok(()) = self.tls.issued.changed() => {}
                Ok(()) = stored.changed() => {}
                Ok(()) = exposed.changed() => {}
                Ok(()) = self.leader.changed() => {}
                Ok(()) = all_take_new_passwords.changed() => {}
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
                else => return,
            }
        }
    }

    /// Says what stands in the way of serving `newest`.
    fn advance(&mut self, newest: &Arc<TlsIdentity>, stored: &StoredConfigurations) -> Option<String> {
        let is_trusted = |identity: &TlsIdentity| stored.bundles().all(|bundle| bundle.includes(&identity.authorities));
        let trusted = is_trusted(newest);
        self.trusted_since = trusted.then(|| self.trusted_since.unwrap_or_else(Instant::now));
        let trusted_for = self.trusted_since.map(|since| since.elapsed());
        let handed_over = trusted_for.is_some_and(|time| time >= HANDOVER);

        let is_starting = self.tls.waiting.borrow().is_some();
        let passwords = &self.tls.passwords;
        passwords.accept(&newest.password_key, stored.passwords(), Instant::now().into());
        if !is_starting && self.served.as_deref().is_some_and(|served| !is_trusted(served)) {
            passwords.expose_current("a webhook entry did not trust the certificate");
        }
        // After the handover, the other replicas have had the time to read the new key.
        let all_take_new = handed_over && *self.tls.all_take_new_passwords.borrow();
        let leading = *self.leader.borrow();
        let password = self.rotation.advance(passwords, &newest.password_key, leading, all_take_new, Instant::now());
        publish(&self.tls.password, password);

        let mut bundle = newest.authorities.clone();
        if trusted_for.is_none_or(|time| time < OVERLAP) {
            for old in stored.bundles() {
                bundle.add_unexpired(&old, SystemTime::now());
            }
        }
        publish(&self.tls.bundle, bundle.pem());

        if is_starting || handed_over {
            self.tls.serving.0.store(newest.key.clone());
            self.served = Some(newest.clone());
        }
        (!trusted).then(|| "the lease holder to put the certificate's authority into the webhook configurations".into())
    }
}
