//! The Secret through which the replicas share one certificate.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    api::{ApiResource, ObjectMeta, PostParams},
};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use witgate_cluster::{Account, Target, Watch, explain};

use super::identity::{self, TlsIdentity};
use crate::{Options, publish};

const NAME: &str = "witgate-tls";
const RETRY: Duration = Duration::from_secs(2);
/// Timers stand still while a machine sleeps, so the time of day is read at least this often.
const RECHECK: Duration = Duration::from_secs(600);

/// The Secret's certificate, or why there is none.
pub(crate) type Issued = Result<Arc<TlsIdentity>, String>;

pub(crate) struct CertificateSecret {
    api: Api<Secret>,
    watch: Watch<Arc<Secret>>,
    changed: Arc<Notify>,
    server_name: String,
    /// `None` if someone else issues the certificates.
    lifetime: Option<Duration>,
}

impl CertificateSecret {
    pub(super) fn new(account: &Account, options: &Options) -> Self {
        let secrets = Target::new(&ApiResource::erase::<Secret>(&()), Some(&options.namespace));
        let target = Target { name: Some(NAME.to_owned()), ..secrets };
        let read = |json: &str| Arc::new(serde_json::from_str(json).unwrap_or_default());
        let changed = Arc::new(Notify::new());
        let wake = changed.clone();
        Self {
            api: Api::namespaced(account.client(), &options.namespace),
            watch: Watch::spawn(account, target, read, move |_| wake.notify_one()),
            changed,
            server_name: options.server_name(),
            lifetime: (!options.external_certificate).then_some(options.certificate_lifetime),
        }
    }

    pub(crate) fn unread() -> Issued {
        Err(format!("the Secret {NAME} has not been read yet"))
    }

    /// Follows the Secret for ever. The lease holder replaces a certificate that is missing, unusable or old.
    pub(crate) async fn run(self, issued: watch::Sender<Issued>, mut leading: watch::Receiver<bool>) {
        let mut secret = None;
        let mut pause = RECHECK;
        loop {
            tokio::select! {
                () = self.changed.notified() => secret = self.watch.values().pop().map(Arc::unwrap_or_clone),
                Ok(()) = leading.changed() => {}
                () = sleep(pause) => {}
            }
            if self.watch.state() != Some(Ok(())) {
                continue;
            }
            // The lease may have woken this ahead of the watch's first notice.
            secret = secret.or_else(|| self.watch.values().pop().map(Arc::unwrap_or_clone));
            let now = SystemTime::now();
            let mut current = self.read(secret.as_ref(), now);
            let left = current.as_ref().ok().and_then(|identity| identity.validity.renewal().duration_since(now).ok());
            pause = left.map_or(RETRY, |left| left.min(RECHECK));
            if let Some(lifetime) = self.lifetime.filter(|_| left.is_none() && *leading.borrow()) {
                let cause = current.as_ref().map_or_else(String::clone, |_| "it is due for renewal".to_owned());
                match self.replace(secret.clone(), lifetime).await {
                    Ok(new) => {
                        tracing::info!(cause, "issued a certificate");
                        current = self.read(Some(secret.insert(new)), SystemTime::now());
                    }
                    Err(error) => {
                        tracing::warn!(error, "cannot store a certificate in the Secret {NAME}");
                        current = current.map_err(|cause| format!("{cause}, and cannot be written: {error}"));
                    }
                }
            }
            publish(&issued, current);
        }
    }

    fn read(&self, secret: Option<&Secret>, now: SystemTime) -> Issued {
        let secret = secret.ok_or_else(|| format!("the Secret {NAME} does not exist"))?;
        let identity = TlsIdentity::read(secret.data.as_ref().unwrap_or(&Default::default()), &self.server_name, now);
        identity.map(Arc::new).map_err(|problem| format!("in the Secret {NAME}, {problem}"))
    }

    /// Fails if the Secret is no longer `old`, so that two writers cannot both succeed.
    async fn replace(&self, old: Option<Secret>, lifetime: Duration) -> Result<Secret, String> {
        let data =
            identity::issue(&self.server_name, SystemTime::now(), lifetime).map_err(|error| error.to_string())?;
        let params = PostParams { field_manager: Some("witgate".to_owned()), dry_run: false };
        let written = match old {
            Some(old) => self.api.replace(NAME, &params, &Secret { data: Some(data), ..old }).await,
            None => {
                let metadata = ObjectMeta { name: Some(NAME.to_owned()), ..ObjectMeta::default() };
                let type_ = Some("kubernetes.io/tls".to_owned());
                self.api.create(&params, &Secret { metadata, type_, data: Some(data), ..Secret::default() }).await
            }
        };
        written.map_err(|error| explain(&error))
    }
}
