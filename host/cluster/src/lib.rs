//! Connections, discovery, watches, background tasks and Events: the plumbing between witgate and an API server.
//!
//! - Nothing here knows policies or templates, and nothing makes a request unless it is asked to.
//! - No text that a tenant wrote reaches a path or a header before it is checked.
//! - No API group's discovery, odd or down, affects another's.
//! - All who watch the same objects with the same rights share one watch. Rights are never lent through it.
//! - No background task ends unseen.

mod access;
mod backoff;
mod connect;
mod connection;
mod discovery;
mod events;
mod key;
pub mod outbound;
mod pager;
pub mod tasks;
mod watch;

pub use access::is_allowed;
pub use backoff::Backoff;
pub use connect::{Account, Cluster, ConnectError, ConnectOptions, explain, service_account_user};
pub use connection::Repeatable;
pub use discovery::{Catalog, DiscoveryError, Endpoint, Resource, ServedKind, Subresource, follow_catalog};
pub use events::{Event, Events, Severity};
pub use key::{Key, ObjectKey, identity, read_identity};
pub use pager::pages;
pub use watch::{BrokenWatch, Change, Moment, Notice, Target, Watch, WatchError, Watches};
pub use witgate_semantics::names;
