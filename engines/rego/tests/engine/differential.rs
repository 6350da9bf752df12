//! Generated programs and builtin calls, run here and by the real `opa`.
//!
//! `WITGATE_REGO_ROUNDS` multiplies the number of cases, and `WITGATE_REGO_SEED` picks other ones.

pub(crate) mod arguments;
pub(crate) mod opa;
pub(crate) mod programs;

use opa::{Opa, Outcome};
use serde_json::json;
use witgate_fuzz::Random;
use witgate_rego::{Dialect, Error};

use crate::files;

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn random(stream: u64) -> Random {
    Random::new(setting("WITGATE_REGO_SEED") << 32 | stream)
}

pub(crate) fn ours(module: &str, dialect: Dialect, input: &str) -> Outcome {
    match witgate_rego::evaluate(&files([module]), dialect, &["p", "out"], Some(input), "{}") {
        Ok(value) => Outcome::Value(value.map(|text| serde_json::from_str(&text).expect("JSON"))),
        Err(Error::Refused(why)) => Outcome::Refused(why.to_string()),
        Err(error) => Outcome::Failed(error.to_string()),
    }
}

fn assert_none(differences: &[String]) {
    let mut shortest = differences.to_vec();
    shortest.sort_by_key(String::len);
    shortest.truncate(10);
    assert!(differences.is_empty(), "{} differences:\n{}", differences.len(), shortest.join("\n"));
}

fn programs_agree(dialect: Dialect) {
    let mut opa = Opa::start(dialect);
    let mut random = random(dialect as u64);
    let count = 150 * setting("WITGATE_REGO_ROUNDS");
    let mut compared = 0;
    let mut differences = Vec::new();
    // OPA calls a variable unsafe in a few programs that do bind it. Those may load here.
    let mut accepted = Vec::new();
    for _ in 0..count {
        let module = programs::module(&mut random, dialect);
        let refusal = opa.load(&module);
        // A panic in OPA's compiler leaves its store locked.
        if refusal.as_deref() == Some("") {
            println!("OPA gave no answer for:\n{module}");
            opa = Opa::start(dialect);
            continue;
        }
        // The engine finds only some of OPA's type errors. For the others it finds an undefined value.
        if refusal.as_ref().is_some_and(|why| why.contains("rego_type_error")) {
            continue;
        }
        compared += u64::from(refusal.is_none());
        for _ in 0..if refusal.is_some() { 1 } else { 6 } {
            let input = json!({"a": random.json(2), "b": random.json(2), "c": random.json(1)}).to_string();
            let theirs = refusal.clone().map_or_else(|| opa.evaluate(&input), Outcome::Refused);
            let ours = ours(&module, dialect, &input);
            if !ours.agrees_with(&theirs) {
                let is_scoping = |why: &String| why.contains("isunsafe") || why.contains("referencedabove");
                let list = if refusal.as_ref().is_some_and(is_scoping) { &mut accepted } else { &mut differences };
                list.push(format!("{module}input {input}\n opa  {theirs:?}\n ours {ours:?}\n"));
                break;
            }
        }
    }
    println!("{dialect:?}: OPA ran {compared} of {count} programs, and refused {} that load here", accepted.len());
    assert_none(&differences);
    if accepted.len() as u64 > 2 + count / 100 {
        assert_none(&accepted);
    }
    assert!(compared * 4 > count, "OPA refused too many programs to test anything");
}

#[test]
fn generated_v0_programs_agree_with_opa() {
    programs_agree(Dialect::V0);
}

#[test]
fn generated_v1_programs_agree_with_opa() {
    programs_agree(Dialect::V1);
}

#[test]
fn generated_builtin_calls_agree_with_opa() {
    let opa = Opa::start(Dialect::V0);
    let mut random = random(9);
    let mut differences = Vec::new();
    for signature in arguments::SIGNATURES.split_whitespace() {
        let (name, kinds) = signature.split_once(':').expect("a signature");
        let operand = |(at, kind)| if kind == 'S' { format!("set_of(c[{at}])") } else { format!("c[{at}]") };
        let call = format!("{name}({})", kinds.chars().enumerate().map(operand).collect::<Vec<_>>().join(", "));
        let module = format!(
            "package p\nset_of(a) = s {{ is_array(a); s := {{x | x := a[_]}} }} else = a\n\
             out := [sprintf(\"%v\", [[x | x := {call}]]) | c := input[_]]"
        );
        assert_eq!(opa.load(&module), None, "{module}");
        let mut found = Vec::new();
        for _ in 0..setting("WITGATE_REGO_ROUNDS") {
            let calls: Vec<_> = (0..40).map(|_| arguments::draw(&mut random, kinds)).collect();
            let input = format!("[{}]", calls.join(","));
            match (opa.evaluate(&input), ours(&module, Dialect::V0, &input)) {
                (Outcome::Value(Some(theirs)), Outcome::Value(Some(ours))) => {
                    let differing = calls.iter().enumerate().filter(|&(at, _)| theirs[at] != ours[at]);
                    found.extend(
                        differing.map(|(at, call)| format!("{name}{call}: opa {}, ours {}", theirs[at], ours[at])),
                    );
                }
                (theirs, ours) => found.push(format!("{name}: opa {theirs:?}, ours {:.200}", format!("{ours:?}"))),
            }
        }
        found.sort_by_key(String::len);
        found.dedup();
        differences.extend(found.into_iter().take(3));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_long_repetition_of_a_unicode_class_matches_as_in_opa() {
    let patterns = [r"^[\p{L}\p{N}]{1,253}$", r"(?i)^\p{Lu}{0,1000}$", r"^\PL{254}"];
    let texts = ["Ωé".to_owned(), "a b".to_owned(), "日".repeat(253), "٣".repeat(254)];
    let calls: Vec<_> =
        patterns.iter().flat_map(|pattern| texts.iter().map(move |text| json!([pattern, text]))).collect();
    let results = crate::x509::compare(&Opa::start(Dialect::V0), "regex.match(a[0], a[1])", &calls);
    assert_eq!(results.iter().filter(|result| *result == "true").count(), 4);
}

/// OPA cannot print these numbers, only compute with them.
#[test]
fn hexadecimal_floats_are_the_numbers_that_opa_takes_them_for() {
    let opa = Opa::start(Dialect::V0);
    let module = "package p\nout := [[t, to_number(t) * 1] | t := input[_]]";
    assert_eq!(opa.load(module), None);
    let texts = "0x1p4 0X1.8P-1 -0x_1_0p+2 +0x.8p0 0xAp0 0x10 0xp1 0x1p 0x1p9999 0x1_p1 0x+1p1 x 0x1.2.3p0";
    let input = json!(texts.split(' ').collect::<Vec<_>>()).to_string();
    let ours = ours(module, Dialect::V0, &input);
    let theirs = opa.evaluate(&input);
    assert!(ours.agrees_with(&theirs) && format!("{ours:?}").contains("0.75"), "{ours:?}\n{theirs:?}");
}
