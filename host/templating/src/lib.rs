//! Keeps what a cluster's templates generate in place.
//!
//! [`run`] watches the templates and gives each a worker. A worker follows its subjects, renders each through the
//! evaluator, hands the objects to the reconciler, and reports in the template's status. [`Differ`] says what that
//! would change.
//!
//! - Subjects, lookups and generated objects are watched, read and written as the template's ServiceAccount. Only a
//!   cluster template's Namespaces come from the controller's own watch.
//! - A failed render, a failed watch or a broken update deletes nothing.
//! - Workers share no queue, so one tenant's load does not hold up another's.
//! - After a render has read a Secret, no text of the guest's or the API server's reaches a status or an Event, nor
//!   does a name that may be made of its values.

mod activity;
mod budget;
mod causes;
mod config;
mod context;
mod definition;
mod diff;
mod discreet;
mod dispatch;
mod feeds;
mod head;
mod mailbox;
mod namespace_marks;
mod output;
mod pruning;
mod render;
mod report;
mod retire;
mod revision;
mod subject_events;
mod unit;
mod worker;

pub use config::config_resource;
pub use definition::{id_of, owner_of};
pub use diff::{Differ, Difference};
pub use report::LEFT_OVER;
use tokio::sync::watch;
use witgate_admission::Coverage;
use witgate_compat::nco::Settings;
use witgate_services::Services;

#[derive(Clone)]
pub struct Setup {
    pub services: Services,
    /// For namespace-configuration-operator's kinds.
    pub configs: Settings,
    /// Whether those kinds exist and are witgate's to serve.
    pub owns_configs: watch::Receiver<bool>,
    /// Tells whether the webhook holds the Pods of required templates.
    pub coverage: watch::Receiver<Coverage>,
}

/// Works whenever this replica holds the lease, starting afresh each time. It ends when the lease's sender does.
pub async fn run(setup: Setup) {
    let mut leader = setup.services.leader.clone();
    while leader.wait_for(|leads| *leads).await.is_ok() {
        tokio::select! {
            () = dispatch::lead(setup.clone()) => {}
            _ = leader.wait_for(|leads| !leads) => {}
        }
    }
}
