//! Connections, discovery, watches, background tasks and Events: all that connects witgate to an API server.
//!
//! - Nothing here knows policies or templates, and nothing makes a request unless it is asked to.
//! - No text that a tenant wrote reaches a path or a header before it is checked.
//! - An API group whose discovery is malformed or down does not affect any other group.
//! - All who watch the same objects with the same rights share one watch. Different rights never share one.
//! - No background task ends unseen.

mod backoff;
mod connection;
mod discovery;
mod events;
mod key;
pub mod outbound;
mod request;
pub mod tasks;
mod throttle;
mod watch;

pub use backoff::Backoff;
pub use connection::{Account, Cluster, ConnectError, ConnectOptions, Repeatable, service_account_user};
pub use discovery::{
    Catalog, DefinitionRevision, DiscoveryError, Resource, ServedKind, ServedResource, Subresource, follow_catalog,
};
pub use events::{Event, Events, Severity};
pub use key::{Key, ObjectKey, identity, read_identity};
pub use request::{explain, is_allowed, is_missing_kind, pages, paginate};
pub use throttle::{Rate, Throttle};
pub use watch::{
    BrokenWatch, Change, Moment, Notice, RawObject, Subscription, Target, Watch, WatchError, WatchEvent, WatchState,
    Watches,
};
pub use witgate_semantics::names;
