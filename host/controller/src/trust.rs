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

use crate::{
    gate::{passwords::Passwords, rotation::Rotation},
    identity::Identity,
    publish,
    secret::Issued,
    stored::Stored,
};

/// How long the API servers get to learn of a new authority, while the old certificate still works.
const HANDOVER: Duration = Duration::from_secs(2);
/// How long the replicas get to take up a new certificate.
const OVERLAP: Duration = Duration::from_secs(600);

/// The certificate that new connections get.
#[derive(Debug)]
pub(crate) struct Serving(ArcSwap<CertifiedKey>);

impl Serving {
    /// Nobody trusts `interim`, but it lets probes ask what the replica waits for.
    pub(crate) fn new(interim: &Identity) -> Self {
        Self(ArcSwap::new(interim.key.clone()))
    }
}

impl ResolvesServerCert for Serving {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

/// Providers are shown the same certificate, as under Gatekeeper.
impl ResolvesClientCert for Serving {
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

pub(crate) struct Trust {
    pub(crate) issued: watch::Receiver<Issued>,
    pub(crate) stored: watch::Receiver<Option<Stored>>,
    pub(crate) serving: Arc<Serving>,
    /// What the webhook entries should trust, as PEM. Empty until that is known.
    pub(crate) bundle: watch::Sender<String>,
    pub(crate) passwords: Arc<Passwords>,
    pub(crate) rotation: Rotation,
    /// What keeps the replica from serving a trusted certificate. Once it has, it stays `None`.
    pub(crate) waiting: watch::Sender<Option<String>>,
}

impl Trust {
    pub(crate) async fn run(mut self) {
        let (mut newest, mut trusted_since) = (None::<Arc<Identity>>, None);
        let (mut served, mut exposed) = (None, self.passwords.exposed());
        loop {
            let (issued, now) = (self.issued.borrow_and_update().clone(), Instant::now());
            if let Some(identity) = issued.as_ref().ok().filter(|identity| newest.as_ref() != Some(identity)) {
                (newest, trusted_since) = (Some(identity.clone()), None);
            }
            let stored = self.stored.borrow_and_update().clone();
            let obstacle = match (&newest, stored) {
                (Some(newest), Some(stored)) => self.advance(newest, &stored, &mut trusted_since, &mut served),
                (None, _) => issued.err().map(|cause| format!("a certificate: {cause}")),
                (_, None) => Some("the list of webhook configurations".to_owned()),
            };
            if self.waiting.borrow().is_some() {
                publish(&self.waiting, obstacle);
            }

            let steps = trusted_since.into_iter().flat_map(|since| [since + HANDOVER, since + OVERLAP]);
            let next = steps.chain(self.rotation.end_of_pause()).filter(|at| *at > now).min();
            tokio::select! {
                Ok(()) = self.issued.changed() => {}
                Ok(()) = self.stored.changed() => {}
                Ok(()) = exposed.changed() => {}
                Some(()) = self.rotation.changed() => {}
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
                else => return,
            }
        }
    }

    /// Says what stands in the way of serving `newest`.
    fn advance(
        &mut self,
        newest: &Arc<Identity>,
        stored: &Stored,
        trusted_since: &mut Option<Instant>,
        served: &mut Option<Arc<Identity>>,
    ) -> Option<String> {
        let is_trusted = |identity: &Identity| stored.bundles().all(|bundle| bundle.includes(&identity.authorities));
        let trusted = is_trusted(newest);
        *trusted_since = trusted.then(|| trusted_since.unwrap_or_else(Instant::now));
        let trusted_for = trusted_since.map(|since| since.elapsed());
        let handed_over = trusted_for.is_some_and(|time| time >= HANDOVER);

        let has_none = self.waiting.borrow().is_some();
        self.passwords.accept(&newest.password_key, stored.passwords(), Instant::now().into());
        if !has_none && served.as_deref().is_some_and(|served| !is_trusted(served)) {
            self.passwords.expose_current("a webhook entry did not trust the certificate");
        }
        self.rotation.advance(&self.passwords, &newest.password_key, handed_over, Instant::now());

        let mut bundle = newest.authorities.clone();
        if trusted_for.is_none_or(|time| time < OVERLAP) {
            stored.bundles().for_each(|old| bundle.add_unexpired(&old, SystemTime::now()));
        }
        publish(&self.bundle, bundle.pem());

        if has_none || handed_over {
            self.serving.0.store(newest.key.clone());
            *served = Some(newest.clone());
        }
        (!trusted).then(|| "the lease holder to put the certificate's authority into the webhook configurations".into())
    }
}
