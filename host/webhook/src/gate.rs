//! Who may ask for a verdict, and who may learn of tenants' policies.

use std::net::IpAddr;

use futures::future::BoxFuture;

use crate::Response;

/// Without one, anybody may do either.
pub trait Gate: Send + Sync {
    /// Turns the path of every request but probes and scrapes into its route, or refuses it before its body is read.
    fn route<'a>(&'a self, caller: IpAddr, path: &'a str) -> BoxFuture<'a, Result<&'a str, Box<Response>>>;

    /// Refuses a scrape's bearer token, unless it may see all series. A scrape without one sees no tenant's.
    fn admit_scraper<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<(), Box<Response>>>;
}
