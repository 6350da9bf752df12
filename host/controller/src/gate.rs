//! Keeps Pods from posing as the API server, and from learning of tenants' policies.
//!
//! An API server shows a webhook no credentials unless its administrator configures them, which managed clusters do not
//! allow. So each entry's path starts with a password. The API server prints that path when a call gets no answer, and
//! nothing else that a configuration can make it send stays out of that message. So the password is replaced after
//! whatever may have made a call fail, and the caller's address must not be a workload's either.

mod callers;
pub(crate) mod heartbeat;
pub(crate) mod passwords;
pub(crate) mod rotation;
mod scrapers;

use std::{net::IpAddr, sync::Arc, time::Instant};

use futures::{FutureExt, future::BoxFuture};
use http::StatusCode;
use witgate_webhook::{Response, text};

use self::{callers::Callers, passwords::Passwords, scrapers::Scrapers};
use crate::{Services, admission::decisions::REPLICA_PATH};

/// `witgate status` looks for this text, since the API server passes on nothing else of a refusal.
pub const CALLER_REFUSED: &str = "only the API server may ask for a verdict";

pub(crate) struct AccessControl {
    passwords: Arc<Passwords>,
    callers: Callers,
    scrapers: Scrapers,
}

impl AccessControl {
    pub(crate) fn new(services: &Services, passwords: Arc<Passwords>) -> Self {
        let callers = Callers::new(services.cluster.client(), services.exempt_namespaces.clone());
        Self { passwords, callers, scrapers: Scrapers::new(services.cluster.client()) }
    }
}

impl witgate_webhook::Gate for AccessControl {
    fn route<'a>(&'a self, caller: IpAddr, path: &'a str) -> BoxFuture<'a, Result<&'a str, Box<Response>>> {
        Box::pin(async move {
            // Replicas ask each other here, and pass on the proof that the user gave.
            if path == REPLICA_PATH {
                return Ok(path);
            }
            let route = self
                .passwords
                .route(path, Instant::now())
                .ok_or_else(|| text(StatusCode::FORBIDDEN, CALLER_REFUSED))?;
            let Some(namespace) = self.callers.workload_namespace(caller).await else { return Ok(route) };
            self.passwords.expose_path(path, "a workload's Pod knows it");
            let fix = "if the API server's calls pass through it, add that to webhook.exemptNamespaces";
            let refusal = format!("{CALLER_REFUSED}, and {caller} is a Pod in the namespace {namespace}; {fix}");
            Err(text(StatusCode::FORBIDDEN, refusal).into())
        })
    }

    fn note_unanswered(&self, path: &str) {
        self.passwords.expose_path(path, "a call ended before its answer");
    }

    fn admit_scraper<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<(), Box<Response>>> {
        self.scrapers.admit(token).map(|verdict| verdict.map_err(|(code, cause)| text(code, cause).into())).boxed()
    }
}
