//! The sandbox's promises, on real guests: each limit obeyed, and each violated.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod engines;
mod library;
mod limits;
mod loading;
mod packages;
mod wasi;

use std::{
    fmt::Debug,
    time::{Duration, Instant, SystemTime},
};

use serde_json::Value;
use witgate_limits::{Limit, Limits, Setting};
use witgate_sandbox::{Call, CallError, Component, ReviewStep, Sandbox};

fn limits(settings: &[&str]) -> Limits {
    Limits::with(&settings.iter().map(|setting| setting.parse().unwrap()).collect::<Vec<Setting>>()).unwrap()
}

fn sandbox(settings: &[&str]) -> Sandbox {
    witgate_test_guests::sandbox(limits(settings))
}

fn guest(name: &str, settings: &[&str]) -> Component {
    sandbox(settings).load(&witgate_test_guests::bytes(name)).unwrap()
}

fn far_off() -> Instant {
    Instant::now() + Duration::from_secs(600)
}

fn call() -> Call {
    Call::new(far_off(), SystemTime::UNIX_EPOCH, 0)
}

/// The messages of a policy that needs no lookups.
fn review(policy: &Component, call: &mut Call, parameters: Value) -> Result<Vec<String>, CallError> {
    match policy.review(call, "{}", &parameters.to_string(), &[])? {
        ReviewStep::Done(verdict) => Ok(verdict.violations.into_iter().map(|violation| violation.message).collect()),
        needs => panic!("{needs:?}"),
    }
}

#[track_caller]
fn breached<T: Debug>(result: Result<T, CallError>) -> Limit {
    match result {
        Err(CallError::Breach(breach)) => breach.limit,
        other => panic!("expected a breach, not {other:?}"),
    }
}

/// Wraps the fields of a core module as a component of a world in `wit/`. Memory starts zeroed, and zeros read as the
/// empty success of every export.
fn component(world: &str, fields: &str) -> Vec<u8> {
    let mut resolve = wit_parser::Resolve::new();
    let packages = ["wit", "wit/engine"].map(|dir| resolve.push_dir(format!("../../{dir}")).unwrap().0);
    let world = resolve.select_world(&packages[usize::from(world == "engine")..][..1], Some(world)).unwrap();
    let allocator = r#"(func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)"#;
    let mut module = wat::parse_str(format!(r#"(module (memory (export "memory") 1) {allocator} {fields})"#)).unwrap();
    wit_component::embed_component_metadata(&mut module, &resolve, world, wit_component::StringEncoding::UTF8).unwrap();
    wit_component::ComponentEncoder::default().module(&module).unwrap().encode().unwrap()
}

/// A policy that runs `review` and then allows.
fn wat_policy(fields: &str, review: &str) -> Vec<u8> {
    let describe = r#"(func (export "describe") (result i32) i32.const 0)"#;
    let review =
        format!(r#"(func (export "review") (param i32 i32 i32 i32 i32 i32) (result i32) {review} i32.const 0)"#);
    component("policy", &format!("{fields} {describe} {review}"))
}
