//! The verbs over files, through the real binary.

#![allow(clippy::unwrap_used, reason = "a test that cannot set itself up fails")]

mod as_cluster;
mod authorizer;
mod build;
mod cases;
mod claims;
mod defects;
mod engines;
mod expand;
mod forms;
mod images;
mod input;
mod large;
mod library;
mod mutation;
mod namespaces;
mod paths;
mod project;
mod refusals;
mod rego_tests;
mod render;
mod reports;
mod serve;
mod sources;
mod suites;
mod terminal;
mod test;
mod tolerance;
mod verify;
mod wasmtime;
