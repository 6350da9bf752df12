//! The Rego engine.
