//! Runs witgate in a cluster. [`run`] wires [`admission`], [`templating`], [`audit`] and the webhook server together.
//! It adds what they need of a Deployment: a `certificate`, a `lease`, the rules of the `webhooks`, a `gate` that
//! checks who calls, its `health` and a graceful end. Other projects' kinds join through the traits in [`format`].
//!
//! - Every replica serves, and only the lease holder writes anything but `claims`' reservations.
//! - The chart owns the webhook configurations. This fills in their authority and rules, and never creates one.
//! - A restart leaves the rules alone until the policies are known, so no request goes unchecked meanwhile.
//! - At rest it makes no request but watches and lease renewals.
//! - The parts talk through `watch` channels. If any task ends or panics, so does the process.

pub mod admission;
pub mod audit;
mod certificate;
mod changes;
mod claims;
pub mod format;
mod gate;
mod health;
pub mod installation;
mod lease;
mod log_writer;
mod metrics;
pub mod migration;
mod options;
pub mod recommended;
pub mod revision;
mod schemas;
pub mod templating;
mod webhooks;
mod wiring;
mod world;

use std::{io, net::SocketAddr};

pub use gate::CALLER_REFUSED;
pub use lease::{is_held, is_renewed};
pub use log_writer::{LogFormat, LogWriter};
pub use options::Options;
use tokio::sync::watch;
pub use wiring::{Services, run};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    #[error("cannot make a certificate for {server_name}: {cause}")]
    Certificate { server_name: String, cause: String },
    #[error(transparent)]
    TrustedRoot(witgate_modules::oci::OciError),
    #[error("the task for {0} panicked or ended")]
    Stopped(&'static str),
}

/// Wakes the receivers only if `value` is new, and says whether it was.
pub fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) -> bool {
    sender.send_if_modified(|current| {
        let differs = *current != value;
        *current = value;
        differs
    })
}
