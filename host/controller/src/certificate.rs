//! The certificate that all replicas serve. `secret` stores it, `identity` reads and issues it, and `trust` changes
//! from one certificate to the next.

mod identity;
mod secret;
mod trust;

use std::{sync::Arc, time::SystemTime};

use tokio::sync::watch;
use witgate_cluster::{
    Cluster,
    tasks::{self, Task},
};

pub(crate) use self::{identity::Authorities, secret::Issued};
use self::{
    identity::TlsIdentity,
    secret::CertificateSecret,
    trust::{Rollover, ServingCertificate},
};
use crate::{
    Error, Options,
    gate::{passwords::Passwords, rotation::Rotation},
    webhooks::StoredConfigurations,
};

/// The certificate, and the password that is made with its key. Clones share everything.
#[derive(Clone)]
pub(crate) struct Tls {
    pub(crate) serving: Arc<ServingCertificate>,
    pub(crate) issued: watch::Receiver<Issued>,
    /// What the webhook entries should trust, as PEM. Empty until that is known.
    pub(crate) bundle: watch::Sender<String>,
    pub(crate) passwords: Arc<Passwords>,
    /// What the entries' paths should start with. Empty until that is known.
    pub(crate) password: watch::Sender<String>,
    /// False while a replica of release 0.1.0 runs, which takes no password that its watch has not shown.
    pub(crate) all_take_new_passwords: watch::Sender<bool>,
    /// What keeps the replica from serving a trusted certificate. Once it has served one, this stays `None`.
    pub(crate) waiting: watch::Sender<Option<String>>,
}

impl Tls {
    pub(crate) fn start(
        options: &Options,
        cluster: &Cluster,
        leader: watch::Receiver<bool>,
        stored: watch::Receiver<Option<StoredConfigurations>>,
        running: &mut Vec<Task>,
    ) -> Result<Self, Error> {
        let server_name = options.server_name();
        let now = SystemTime::now();
        let failed = |cause| Error::Certificate { server_name: server_name.clone(), cause };
        let interim = identity::issue(&server_name, now, options.certificate_lifetime);
        let interim = interim.map_err(|error| failed(error.to_string()))?;
        let interim = TlsIdentity::read(&interim, &server_name, now).map_err(|error| failed(error.to_string()))?;

        let (sender, issued) = watch::channel(CertificateSecret::unread());
        let secret = CertificateSecret::new(cluster.account(), options);
        running.push(tasks::spawn("the certificate's Secret", secret.run(sender, leader.clone())));

        let tls = Self {
            serving: Arc::new(ServingCertificate::new(&interim)),
            issued,
            bundle: watch::Sender::default(),
            passwords: Arc::default(),
            password: watch::Sender::default(),
            all_take_new_passwords: watch::Sender::new(false),
            waiting: watch::Sender::new(Some("a certificate".to_owned())),
        };
        let rollover =
            Rollover { tls: tls.clone(), leader, rotation: Rotation::default(), trusted_since: None, served: None };
        running.push(tasks::spawn("certificate changes", rollover.run(stored)));
        Ok(tls)
    }
}
