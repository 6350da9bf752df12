//! What a guest can see and do.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use witgate_sandbox::{Answer, Call, CallError, LoadError, ReviewStep};

use crate::{call, far_off, guest, review, sandbox};

#[test]
fn a_guest_has_no_environment_files_network_or_input() {
    let mut call = call();
    let messages = review(&guest("misbehave", &[]), &mut call, json!({"mode": "probe"})).unwrap();
    let expected = json!({
        "environment": [],
        "arguments": [],
        "cwd": null,
        "directories": [],
        "network": ["access-denied", "access-denied", "access-denied"],
        "terminal": false,
        "input is empty": true,
        "output works": true,
        "ready": [0, 1, 2],
        "timer is ready": true,
        "resolutions": [1, 1],
        "random bytes": [3, 5],
        "random varies": true,
    });
    assert_eq!(messages[0].parse::<Value>().unwrap(), expected);
    assert_eq!(call.log(), "out\0\0err");
}

#[test]
fn the_call_fixes_the_clock_and_the_randomness_and_no_state_survives() {
    let policy = guest("misbehave", &[]);
    let report = |seed| {
        let mut call = Call::new(far_off(), SystemTime::UNIX_EPOCH + Duration::new(1_700_000_000, 7), seed);
        review(&policy, &mut call, json!({"mode": "report"})).unwrap()[0].parse::<Value>().unwrap()
    };
    let first = report(1);
    assert_eq!([&first["seconds"], &first["nanoseconds"], &first["calls"]], [1_700_000_000, 7, 1]);
    assert_eq!(report(1), first);
    assert_ne!(report(2)["random"], first["random"]);
}

#[test]
fn a_failure_a_trap_a_panic_and_an_exit_are_told_apart() {
    let policy = guest("misbehave", &[]);
    let run = |mode| {
        let mut call = call();
        (review(&policy, &mut call, json!({"mode": mode, "message": "oh no"})).unwrap_err(), call.log().to_owned())
    };
    let unreachable = CallError::Trap("wasm `unreachable` instruction executed".into());
    assert_eq!(run("fail").0, CallError::Failed("oh no".into()));
    assert_eq!(run("trap").0, unreachable);
    assert_eq!(run("exit").0, CallError::Trap("the guest exited instead of returning".into()));
    let (error, log) = run("panic");
    assert_eq!(error, unreachable);
    assert!(log.starts_with("panicked at ") && log.ends_with("\noh no\n"), "{log}");
}

#[test]
fn a_lookup_is_asked_for_and_then_answered() {
    let policy = guest("misbehave", &[]);
    let parameters = json!({"mode": "lookup", "queries": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "a"}]});
    let round = |answers: &[Answer]| policy.review(&mut call(), "{}", &parameters.to_string(), answers).unwrap();
    let ReviewStep::Needs(mut queries) = round(&[]) else { panic!("it asked for nothing") };
    assert_eq!((queries.len(), queries[0].name.as_deref()), (1, Some("a")));
    let ReviewStep::Done(verdict) = round(&[Answer { query: &queries.remove(0), objects: vec!["{}"] }]) else {
        panic!("it asked again")
    };
    assert_eq!(verdict.violations[0].message, "[{}]");
}

/// Imports are resolved before anything runs, so the exports need only exist.
fn importing(import: &str) -> LoadError {
    let text = format!(
        r#"(component {import}
            (core module $module (func (export "f")))
            (core instance $instance (instantiate $module))
            (func $f (canon lift (core func $instance "f")))
            (export "describe" (func $f))
            (export "review" (func $f)))"#
    );
    sandbox(&[]).load(&wat::parse_str(text).unwrap()).unwrap_err()
}

#[test]
fn nothing_but_wasis_command_interfaces_can_be_imported() {
    for (interface, function) in [
        ("wasi:http/outgoing-handler@0.2.0", "handle"),
        ("wasi:keyvalue/store@0.2.0", "open"),
        ("wasi:clocks/timezone@0.2.0", "display"),
        ("wasi:clocks/wall-clock@0.3.0", "now"),
        ("wasi:clocks/wall-clock", "now"),
        ("wasi:clocks/wall-clock@0.2.0", "set"),
        ("wasi:io/streams@0.2.0", "open"),
        ("acme:clocks/wall-clock@0.2.0", "now"),
        ("witgate:guest/types@0.1.0", "lookup"),
    ] {
        let error = importing(&format!(r#"(import "{interface}" (instance (export "{function}" (func))))"#));
        assert_eq!(error, LoadError::UnknownImport(format!("{interface}#{function}")));
    }
    for item in ["(func)", "(core module)", "(type (sub resource))"] {
        assert_eq!(importing(&format!(r#"(import "extra" {item})"#)), LoadError::UnknownImport("extra".into()));
    }
}

#[test]
fn a_wasi_function_of_the_wrong_type_is_refused() {
    let error = importing(r#"(import "wasi:random/random@0.2.3" (instance (export "get-random-u64" (func))))"#);
    assert!(
        matches!(&error, LoadError::Invalid(cause) if cause.contains("`get-random-u64` has the wrong type")),
        "{error}"
    );
}
