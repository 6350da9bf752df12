//! The verbs over files, through the real binary.

#![allow(clippy::unwrap_used, reason = "a test that cannot set itself up fails")]

mod cases;
mod expand;
mod input;
mod library;
mod project;
mod render;
mod serve;
mod suites;
mod test;
mod verify;
