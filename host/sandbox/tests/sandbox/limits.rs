//! The limits on a call of an uploaded component.

use std::{
    fs, thread,
    time::{Duration, Instant, SystemTime},
};

use serde_json::json;
use witgate_limits::{Limit, Limits};
use witgate_sandbox::{Answer, Call, CallError, RenderStep};

use crate::{breached, call, guest, review, sandbox, wat_policy};

/// Each breach must also leave the next call unharmed.
#[track_caller]
fn obeyed_and_violated(setting: &str, mode: &str, within: usize, past: Option<usize>) {
    let policy = guest("misbehave", &[setting]);
    let run = |amount| review(&policy, &mut call(), json!({"mode": mode, "amount": amount}));
    let (name, value) = setting.split_once('=').unwrap();
    assert_eq!(run(past).unwrap_err().to_string(), format!("exceeded the {name} limit of {value}"));
    run(Some(within)).unwrap();
}

#[test]
fn spinning_breaches_call_time() {
    obeyed_and_violated("call-time=100ms", "spin", 1_000_000, None);
}

#[test]
fn growing_breaches_memory() {
    obeyed_and_violated("memory=16Mi", "grow", 12, Some(16));
}

#[test]
fn recursing_breaches_stack() {
    obeyed_and_violated("stack=64Ki", "recurse", 500, Some(10_000));
    obeyed_and_violated("stack=1Mi", "recurse", 10_000, None);
}

#[test]
fn overflowing_the_stack_in_linear_memory_breaches_stack_too() {
    obeyed_and_violated("stack=1Mi", "recurse-wide", 200, None);
}

#[test]
fn a_large_result_breaches_output() {
    obeyed_and_violated("output=64Ki", "flood-output", 65_000, Some(65_537));
}

#[test]
fn a_long_log_breaches_log() {
    obeyed_and_violated("log=1000", "flood-log", 10, Some(11));
}

#[test]
fn sleeping_in_poll_breaches_call_time_and_one_poll_returns_at_once() {
    let policy = guest("misbehave", &["call-time=100ms"]);
    assert_eq!(breached(review(&policy, &mut call(), json!({"mode": "sleep"}))), Limit::CallTime);
    review(&policy, &mut call(), json!({"mode": "nap"})).unwrap();
}

#[test]
fn a_template_has_the_same_limits() {
    let template = guest("misbehave-template", &["call-time=100ms", "memory=8Mi", "output=16Ki"]);
    let render = |parameters: serde_json::Value| template.render(&mut call(), "{}", &parameters.to_string(), &[]);
    assert_eq!(render(json!({"objects": [{"a": 1}]})), Ok(RenderStep::Done(vec![r#"{"a":1}"#.into()])));
    assert_eq!(breached(render(json!({"mode": "spin"}))), Limit::CallTime);
    assert_eq!(breached(render(json!({"mode": "grow"}))), Limit::Memory);
    assert_eq!(breached(render(json!({"mode": "many-lookups"}))), Limit::Output);
}

#[test]
fn the_deadline_breaches_request_time_during_a_call_and_before_one() {
    let policy = guest("misbehave", &["call-time=10m"]);
    let mut call = Call::new(Instant::now() + Duration::from_millis(50), SystemTime::UNIX_EPOCH, 0);
    assert_eq!(breached(review(&policy, &mut call, json!({"mode": "spin"}))), Limit::RequestTime);
    assert_eq!(breached(review(&policy, &mut call, json!({}))), Limit::RequestTime);
}

#[test]
fn short_rounds_add_up_to_call_time() {
    let policy = guest("misbehave", &["call-time=50ms"]);
    let mut call = call();
    let failure = (0..100_000).map(|_| review(&policy, &mut call, json!({}))).find(Result::is_err);
    assert_eq!(breached(failure.unwrap()), Limit::CallTime);
}

#[test]
fn rounds_share_one_log_which_keeps_what_fitted() {
    let policy = guest("misbehave", &["log=10"]);
    let mut call = call();
    review(&policy, &mut call, json!({"log": "first"})).unwrap();
    assert_eq!(breached(review(&policy, &mut call, json!({"log": "second"}))), Limit::Log);
    assert_eq!(call.log(), "first\nseco");
}

#[test]
fn memories_and_tables_share_one_total() {
    // Of 1 MiB, the first memory takes 64 KiB. Each of these takes 384 KiB.
    let second_memory = "(drop (memory.grow $second (i32.const 6)))";
    let table = "(drop (table.grow $table (ref.null func) (i32.const 49152)))";
    let first_memory = "(drop (memory.grow (i32.const 6)))";
    let sandbox = sandbox(&["memory=1Mi"]);
    let run = |fields: &str, steps: &[&str]| {
        review(&sandbox.load(&wat_policy(fields, &steps.concat())).unwrap(), &mut call(), json!({}))
    };
    let pooled = "(table $table 0 funcref)";
    run(pooled, &[first_memory, table]).unwrap();
    assert_eq!(breached(run(pooled, &[first_memory, table, table])), Limit::Memory);
    let too_many_for_the_pool = "(memory $second 0) (table $table 0 funcref)";
    run(too_many_for_the_pool, &[second_memory, table]).unwrap();
    assert_eq!(breached(run(too_many_for_the_pool, &[first_memory, second_memory, table])), Limit::Memory);
}

#[test]
fn growth_that_a_memorys_own_maximum_refuses_is_not_counted() {
    let refused = "(drop (memory.grow $capped (i32.const 8)))".repeat(4);
    let policy = sandbox(&["memory=1Mi"]).load(&wat_policy("(memory $capped 0 1)", &refused)).unwrap();
    review(&policy, &mut call(), json!({})).unwrap();
}

#[test]
fn many_results_that_share_the_same_bytes_breach_output() {
    // A verdict at 0 with `count` violations at 4096, each of which has the same 16 KiB as its message.
    let policy = |count: usize| {
        let violation = r"\00\80\00\00\00\40\00\00".to_owned() + &r"\00".repeat(12);
        let fields = format!(r#"(data (i32.const 4096) "{}")"#, violation.repeat(count));
        let verdict =
            format!("(i32.store (i32.const 8) (i32.const 4096)) (i32.store (i32.const 12) (i32.const {count}))");
        sandbox(&[]).load(&wat_policy(&fields, &verdict)).unwrap()
    };
    assert_eq!(review(&policy(200), &mut call(), json!({})).unwrap().len(), 200);
    assert_eq!(breached(review(&policy(300), &mut call(), json!({}))), Limit::Output);
}

#[test]
fn an_input_that_does_not_fit_breaches_memory() {
    let policy = guest("misbehave", &["memory=4Mi"]);
    let query = witgate_sandbox::Query {
        api_version: "v1".into(),
        kind: "ConfigMap".into(),
        namespace: None,
        name: None,
        label_selector: None,
    };
    let object = " ".repeat(4 << 20);
    let answers = [Answer { query: &query, objects: vec![&object] }];
    assert_eq!(breached(policy.review(&mut call(), "{}", "{}", &answers)), Limit::Memory);
}

#[test]
fn handles_to_the_hosts_resources_are_bounded() {
    let policy = guest("misbehave", &["call-time=1m"]);
    review(&policy, &mut call(), json!({"mode": "hoard", "amount": 1000})).unwrap();
    let error = review(&policy, &mut call(), json!({"mode": "hoard"})).unwrap_err();
    assert!(matches!(&error, CallError::Trap(trap) if trap.contains("handle limit exceeded")), "{error}");
}

#[test]
fn a_raised_stack_limit_fits_a_thread_of_the_advertised_size() {
    let sandbox = sandbox(&["stack=8Mi"]);
    let policy = sandbox.load(&witgate_test_guests::bytes("misbehave")).unwrap();
    let recurse = move || {
        review(&policy, &mut call(), json!({"mode": "recurse", "amount": 100_000})).unwrap();
        breached(review(&policy, &mut call(), json!({"mode": "recurse"})))
    };
    let thread = thread::Builder::new().stack_size(sandbox.thread_stack_size()).spawn(recurse).unwrap();
    assert_eq!(thread.join().unwrap(), Limit::Stack);
}

#[test]
fn a_spinning_guest_does_not_fail_its_neighbours() {
    let policy = guest("misbehave", &["call-time=100ms"]);
    thread::scope(|scope| {
        let hogs = [(); 3].map(|()| scope.spawn(|| review(&policy, &mut call(), json!({"mode": "spin"}))));
        for _ in 0..50 {
            assert_eq!(review(&policy, &mut call(), json!({"mode": "deny", "message": "no"})).unwrap(), ["no"]);
        }
        assert_eq!(hogs.map(|hog| breached(hog.join().unwrap())), [Limit::CallTime; 3]);
    });
}

#[test]
fn the_manual_lists_every_limit_with_its_default() {
    let defaults = Limits::default();
    let row = |limit: &Limit| format!("| `{limit}` | {} | {} |\n", defaults.show(*limit), limit.about());
    let table = format!("|---|---|---|\n{}\n", Limit::ALL.iter().map(row).collect::<String>());
    assert!(
        fs::read_to_string("../../docs/reference/limits.md").unwrap().contains(&table),
        "docs/reference/limits.md needs:\n{table}"
    );
}
