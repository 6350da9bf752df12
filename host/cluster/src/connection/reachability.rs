//! Explains why the API server does not answer, and logs that once for all requests.

use std::{error::Error, time::Duration};

use kube::Config;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::outbound::{Advice, Proxy};

/// The least time between two warnings, however many requests fail.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

const FOR_KUBECONFIG: Advice = Advice {
    address: "check that it is running, and the kubeconfig's server",
    authority: "put its authority into the kubeconfig's certificate-authority",
    name: "use one of the certificate's names as the kubeconfig's server or tls-server-name",
    client_certificate: "renew the kubeconfig's client-certificate",
};

const FOR_POD: Advice = Advice {
    address: "check that it is running, and that no NetworkPolicy or firewall keeps this Pod from it",
    authority: "check the ConfigMap kube-root-ca.crt of this Pod's namespace, and that nothing intercepts TLS",
    name: "set KUBERNETES_SERVICE_HOST to one of the certificate's names",
    client_certificate: "it must accept a ServiceAccount's token without a client certificate",
};

/// A request that got no answer. It has been logged, unless another such request was logged a moment ago.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unanswered(String);

impl Unanswered {
    pub(crate) fn of(error: &kube::Error) -> Option<&Self> {
        if let kube::Error::Service(cause) = error { cause.downcast_ref() } else { None }
    }
}

pub(super) struct Reachability {
    server: String,
    advice: Advice,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    warned_at: Option<Instant>,
    ends_with_warning: bool,
}

impl Reachability {
    pub(super) fn new(config: &Config, proxy: Option<&Proxy>) -> Self {
        let authority = config.cluster_url.authority().map(|authority| authority.as_str()).unwrap_or_default();
        let host = authority.rsplit('@').next().unwrap_or_default();
        let server = proxy.map_or_else(|| host.to_owned(), |proxy| format!("{host} through {proxy}"));
        let advice = if super::is_from_pod(config) { FOR_POD } else { FOR_KUBECONFIG };
        Self { server, advice, log: Mutex::default() }
    }

    pub(super) fn note_failure(&self, error: &(dyn Error + 'static)) -> Unanswered {
        let message = format!("no answer from the API server at {}: {}", self.server, self.advice.explain(error));
        let mut log = self.log.lock();
        if log.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *log = Log { warned_at: Some(Instant::now()), ends_with_warning: true };
            tracing::warn!("{message}");
        }
        Unanswered(message)
    }

    pub(super) fn note_answer(&self) {
        if std::mem::take(&mut self.log.lock().ends_with_warning) {
            tracing::info!("the API server answers again");
        }
    }
}
