//! Gatekeeper's kinds, on a real API server.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod audit;
mod cases;
mod constraints;
mod external_data;
mod moving;
mod mutators;
mod restarts;
mod settings;
mod support;
