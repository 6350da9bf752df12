//! Keeps what a cluster's templates generate in place.
//!
//! `run` watches the templates and gives each a worker. A worker follows its subjects, renders each through the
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
mod changes;
mod cleanup;
mod context;
mod definition;
mod diff;
mod dispatch;
mod kinds;
mod lookups;
mod namespace_marks;
mod output;
mod pruning;
mod render;
mod report;
mod revision;
mod stored_state;
mod subject;
mod subject_events;
mod watches;
mod worker;

pub use diff::{Differ, Difference};
pub use kinds::{TemplateKind, TemplateKinds, watch_as};
pub use report::{LEFT_OVER, shortened};
use witgate_cluster::tasks::while_leading;

use crate::Services;

/// Works whenever this replica holds the lease, starting afresh each time.
pub(crate) async fn run(services: Services) {
    loop {
        while_leading(&services.leader, dispatch::lead(services.clone())).await;
    }
}
