//! The CEL engine as it is shipped, beside the real API server's ValidatingAdmissionPolicy.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cases;
mod engine;
mod fuzz;
mod grammar;
mod requests;
mod server;
mod table;
