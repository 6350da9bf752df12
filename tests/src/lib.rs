//! A real Kubernetes control plane on loopback, with witgate's chart installed and its controller running.
//!
//! Start at [`TestCluster`]. Most tests take [`TestCluster::shared`] and a [`TestCluster::tenant`] of their own. A test
//! that stops a process, sets chart values or reads the whole audit log starts its own with [`TestCluster::start`].
//!
//! - Every server listens on loopback, or inside the namespaces of a [`Node`], and ends with this process, however it ends.
//! - What the harness needs and cannot get is a panic that says why. What a test may expect to be refused is a `Result`.
//! - A test that fails prints the end of the controller's log.
//!
//! The binary under test is `$WITGATE_BIN`, or else the one that Cargo built for the `witgate` package's tests.

mod aggregated;
mod audit;
mod authority;
mod browser;
mod cluster;
mod collector;
mod command;
mod control_plane;
mod forward_proxy;
mod generated;
mod manual;
mod metrics;
mod mutator;
mod node;
mod pod;
mod process;
mod proxy;
mod registry;
mod relay;
mod replica;
mod rewriter;
mod server;
mod sigstore;
mod stub;
mod user;
mod wait;

pub use aggregated::{AggregatedApi, Behaviour};
pub use audit::{AUDITED_TENANT, Audit, AuditEntry};
pub use browser::Browser;
pub use cluster::{CONTROLLER_USER, NAMESPACE, Setup, TestCluster};
pub use collector::Collector;
pub use command::{Output, repository, run, run_with, witgate_binary};
pub use forward_proxy::ForwardProxy;
pub use generated::{GENERATE, check_generated};
pub use manual::{Step, pages, steps};
pub use metrics::metric_in;
pub use mutator::Mutator;
pub use node::{CURL_IMAGE, Node, PAUSE_IMAGE};
pub use pod::Container;
pub use process::Usage;
pub use registry::{Access, Registry};
pub use relay::Relay;
pub use replica::Replica;
pub use rewriter::Rewriter;
pub use server::JsonServer;
pub use sigstore::{Form, Layer, Signature, Signer, Sigstore};
pub use stub::{Reply, Stub, StubRequest};
pub use user::{Refusal, User, documents, items, text};
pub use wait::{PATIENCE, Progress, wait, wait_up_to};
