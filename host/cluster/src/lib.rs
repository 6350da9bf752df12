//! Connections, discovery, watches and Events: the plumbing between witgate and an API server.
//!
//! Nothing here knows policies or templates. Nothing makes a request unless it is asked to, so a controller at rest
//! stays silent, and no text that a tenant wrote reaches a path or a header before it is checked.

mod access;
mod connect;
mod discovery;
mod events;
mod mode;
pub mod survey;
mod watch;

pub use access::is_allowed;
pub use connect::{Cluster, ConnectError, ConnectOptions, explain, service_account_user};
pub use discovery::{DiscoveryError, Resource};
pub use events::{Event, Events, Severity};
pub use mode::Mode;
pub use watch::{Change, Key, identity, read_identity, watch};
pub use witgate_semantics::names;
