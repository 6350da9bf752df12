//! Damaged programs, requests and arguments: each is answered or refused, and the engine stays usable.

use serde_json::{Value, json};
use witgate_fuzz::{Random, run};
use witgate_rego::{Dialect, Engine, Moment, evaluate};

use crate::{
    differential::{arguments, programs},
    files,
};

const POLICIES: [&str; 4] = [
    r#"package p
import rego.v1
import data.lib.util as u
default limit := 2
violation contains {"msg": $"{name} has {count(c.ports)} ports", "details": {"c": c}} if {
  some i, c in input.review.object.containers
  name := c.name
  count(c.ports) > -limit + 3 * (i - 1)
  every p in c.ports { p < 1e4; not u.odd(p) }
}
a.b[k].c := v if { some k, v in {"x": 1, "y": [2]} } "#,
    r#"package p
violation[{"msg": msg}] {
  wanted := {l | l := input.parameters.labels[_]} - {l | input.review.object.labels[l]}
  [first, {"ports": [_, port]}] = input.review.object.containers
  msg := sprintf("%v %5.2f %s", [wanted, port / 7, `raw
text`])
} { msg := f(1, input.review.x) with input.review.x as 2 with data.inventory as {} }
f(1, y) = "one" { y == 2 } else = "two" { false } else = "three""#,
    r#"package p
import future.keywords
names[n] = v { walk(input.review, [path, v]); n := concat("/", [x | x := path[_]; is_string(x)]); is_null(v) }
violation[{"msg": "a"}] { not names["a"]; (names | {1})[_]; 1, 2 in [0, 2] with count as 1 }
violation[{"msg": m}] { m := data.inventory.namespace[ns][_].Pod[_].name; print(ns, m) } # note"#,
    r#"package p
violation contains {"msg": json.marshal(x)} if x := {k: [v, -v, .5] | some k, v in input.parameters; v != null}
violation contains {"msg": "b"} if witgate.get({"apiVersion": "v1", "kind": "A", "name": "\u00e9"}).spec[0]"#,
];
const LIBRARY: &str = "package lib.util\nimport rego.v1\nodd(n) if n % 2 == 1";
const REVIEW: &str = r#"{"object": {"labels": {"a": null}, "containers": [{"name": "é\n\ud83d\ude00", "ports": [80, 1.5e1]}, {"name": "b", "ports": [2, -4]}]}}"#;
const CODE: &str = r#"·if· ·in· ·not· ·some· ·every· ·with· ·as· ·else· ·contains· default· import· package· input data data.p violation _ x f( set() { } [ ] ( ) , ; : := = == | & - + * / % . " ` $" $` \ # · 0 1.5 1e400 null true "a" [_] {} [] input.parameters"#;
const JSON: &str = r#"{ } [ ] , : " \ \u \ud83d \ude00 \u0000 - + . e E 0 1 1e400 -0 0.1 123456789012345678901234567890 true null "a" ·"#;

#[test]
fn a_source_is_run_or_refused_within_its_text() {
    let generate = |random: &mut Random| match random.below(4) {
        0 => {
            let module = programs::module(random, Dialect::V1) + "violation contains {\"msg\": out}\n";
            random.edited(&[module], CODE)
        }
        _ => random.edited(&POLICIES, CODE),
    };
    run("Rego sources", 1_000, generate, |text: &String| {
        let mut engine = Engine::default();
        engine.set_input(REVIEW, Moment::default()).expect("a review");
        match engine.load(files([text, LIBRARY]), Dialect::Inline, r#"{"labels": ["a", "b"], "n": 3}"#) {
            Ok(program) => {
                let [first, second] = [(); 2].map(|()| format!("{:?}", engine.review(program.id, Vec::new())));
                assert_eq!(first, second);
                true
            }
            Err(why) => {
                assert!(why.file != "m0" || why.line as usize <= text.split('\n').count(), "{why:?}");
                assert!(!why.message.is_empty());
                false
            }
        }
    });
}

#[test]
fn a_source_saved_on_windows_gives_the_same_verdict() {
    let verdict = |text: String| {
        let mut engine = Engine::default();
        engine.set_input(REVIEW, Moment::default()).expect("a review");
        let program = engine.load(files([&text, LIBRARY]), Dialect::Inline, "{}").expect("a sound policy");
        engine.review(program.id, Vec::new()).0.expect("a step")
    };
    for policy in POLICIES {
        assert_eq!(verdict(format!("\u{feff}{}", policy.replace('\n', "\r\n"))), verdict(policy.to_owned()));
    }
}

#[test]
fn json_is_read_as_serde_reads_it_and_written_back() {
    let samples = [REVIEW, r#"[0, -0.5e-3, 1E+2, "\"\\\/\b\u00e9", {"a": {}, "a": [[]]}, true, null]"#];
    let echo = |text: &str| evaluate(&files(["package p\nout := input"]), Dialect::V1, &["p", "out"], Some(text), "{}");
    run(
        "Rego's JSON",
        2_000,
        |random| random.edited(&samples, JSON),
        |text: &String| {
            let ours = echo(text).ok().flatten();
            let theirs = text.parse::<Value>();
            let is_json = serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
            assert!(ours.is_none() || is_json, "accepted as {ours:?}");
            let Ok(theirs) = theirs else { return false };
            assert_eq!(ours.expect("JSON is accepted").parse::<Value>().expect("JSON is written"), theirs);
            true
        },
    );
}

#[test]
fn a_builtin_takes_any_arguments() {
    // The sandbox alone bounds how much these are asked to make.
    let is_bounded = |signature: &&str| !signature.starts_with("numbers.range") && !signature.starts_with("bits.lsh");
    let signatures: Vec<_> = arguments::SIGNATURES.split_whitespace().filter(is_bounded).collect();
    let pieces = r"% %v %d %.3f %*d %[2]s %+08x %#q 9 0 . - + e 1e400 0x p _ / : T Z * ** { } [ ] \ $ ${ = Ki 2006 _2 .000 Jan MST ~1 a";
    let generate = |random: &mut Random| {
        let (name, kinds) = random.among(&signatures).split_once(':').expect("a signature");
        let drawn: Value = arguments::draw(random, kinds).parse().expect("JSON");
        let damage = |argument: &Value| {
            if random.one_in(2) { random.damaged(std::slice::from_ref(argument), pieces) } else { argument.clone() }
        };
        json!({name: drawn.as_array().into_iter().flatten().map(damage).collect::<Value>()})
    };
    run("Rego's builtins", 3_000, generate, |case: &Value| {
        let Some((name, Value::Array(given))) = case.as_object().and_then(|case| case.iter().next()) else {
            return false;
        };
        let operands: Vec<_> = (0..given.len()).map(|at| format!("input[{at}]")).collect();
        let module = format!("package p\nout := [x, sprintf(\"%v\", [x])] {{ x := {name}({}) }}", operands.join(", "));
        let result = evaluate(&files([module]), Dialect::V0, &["p", "out"], Some(&case[name].to_string()), "{}");
        let Ok(Some(text)) = result else { return false };
        assert!(serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(), "{text} is not JSON");
        true
    });
}
