//! Who may ask for a verdict, and who may learn of tenants' policies.

use std::net::IpAddr;

use futures::future::BoxFuture;
use http::Uri;

use crate::Response;

/// Without a gate, anybody may do either.
pub trait Gate: Send + Sync {
    /// Turns the path of every request but probes and scrapes into its route, or refuses it before its body is read.
    fn route<'a>(&'a self, caller: IpAddr, path: &'a str) -> BoxFuture<'a, Result<&'a str, Box<Response>>>;

    /// Is told of a request that was given up before its answer. The API server shows its path to whoever made it.
    fn note_unanswered(&self, path: &str);

    /// Refuses a scrape's bearer token, unless it may see all series. A scrape without one sees no tenant's.
    fn admit_scraper<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<(), Box<Response>>>;
}

/// Tells the gate if it is dropped before [`Self::answered`], as it is when the client closes the connection.
pub(crate) struct Pending<'a>(Option<(&'a dyn Gate, Uri)>);

impl<'a> Pending<'a> {
    pub(crate) fn new(gate: Option<&'a dyn Gate>, uri: &Uri) -> Self {
        Self(gate.map(|gate| (gate, uri.clone())))
    }

    pub(crate) fn answered(mut self) {
        self.0 = None;
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some((gate, uri)) = &self.0 {
            gate.note_unanswered(uri.path());
        }
    }
}

/// Marks the answer to a request whose body broke off or stalled. Its client will hardly read it.
#[derive(Clone, Copy)]
pub(crate) struct Unread;
