//! The admission server, for `witgate serve` and the controller alike.
//!
//! [`Admitter`] turns an AdmissionReview into its answer by the policies in force, and [`Server`] puts it on a port.
//!
//! - Nothing is allowed unchecked: until the first policies are given, the answer is 503.
//! - A request is bounded in size and has one deadline, which ends before the API server's timeout.

mod admitter;
mod connections;
mod metrics;
mod protocol;
mod server;

pub use admitter::{Admitter, Observer, Stage};
pub use metrics::{MOST_NAMED, labels_of};
pub use protocol::{Answer, AuditAnnotations, MalformedReview, Response, request_of, text};
pub use server::{Answered, Gate, Route, Server};
