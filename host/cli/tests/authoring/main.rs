//! What an author does, with the real tools, in directories outside this repository.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod completions;
mod components;
mod projects;
mod refusals;
mod shell;
mod tutorial;
mod typescript;
