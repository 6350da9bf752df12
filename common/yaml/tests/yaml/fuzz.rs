//! Generated texts and values, read here and by kubectl.

use serde_json::{Value, json};
use witgate_fuzz::{Random, run};
use witgate_yaml::{Options, parse, parse_with, to_string};

use crate::{kubectl, values};

const SAMPLES: [&str; 6] = [
    "a:\n  - b: 1\n    c: [x, {d: 'it''s'}, \"\\t\\u00e9\"]\n  - - no\n    -\n? k\n: v # note\n",
    "base: &base {a: 1, b: [2]}\nmore: &more\n  c: *base\nall:\n  <<: [*base, *more]\n  a: !!str 010\n",
    "keep: |+\n  one\n\n    two\n\nfold: >-\n  one\n  two\n\n   three\ndeep: |2\n    x\nlast: |\n  y",
    "plain: one\n  two\n\n  three\nquoted: \"one \\\n  two\n\n  three\"\nsingle: 'a\n  b'\n",
    "url: http://a:80/b?c#d\ntime: 12:30\nargs: [--a=b, -c, 'd: e', 1.5e3, ~, 0o7]\nempty: {}\n",
    "a:\n- {\"b\": [1.0, \"c\\n\", null],\n   \"d\": {}}\n- !!binary aGk=\n",
];
const STRUCTURE: &str = "· ·· \t \n \n·· \r\n : :· - -· ? ?· , [ ] { } # ·# &x· *x *base << ! !!str· !!int· | > |- >+ ' \" \\ % @ ` a no 1 ~";
const SCALAR: &str = "0 0 1 7 8 9 00 _ . - + e E x o b 0x 0o 0b F : y n N o ff ~ null inf .inf .nan T Z 2001-01-01 4294967296 9223372036854775807 · é";

/// Texts for one run of kubectl.
const BATCH: usize = 200;

/// kubectl folds hidden line breaks between quotes, keeps a stray byte-order mark and drops a doubled carriage return.
/// Its tags run on over punctuation.
fn is_known_to_differ(text: &str) -> bool {
    let runs_on = |after: &str| after.split([' ', '\n']).next().is_some_and(|tag| tag.contains([',', '[', ']']));
    text.contains(['\u{85}', '\u{2028}', '\u{feff}']) || text.contains("\r\r\n") || text.split('!').skip(1).any(runs_on)
}

/// Whatever both read, they read alike. Says whether they both read most of it.
fn agrees_with_kubectl(batch: &Value) -> bool {
    let fields = batch.as_array().into_iter().flatten().filter_map(Value::as_str);
    let texts: Vec<_> =
        fields.enumerate().map(|(index, fields)| kubectl::sample(&format!("n{index}"), fields)).collect();
    let theirs = kubectl::read(&texts);
    let mut compared = 0;
    let mut differences = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        let ours = parse_with(text, Options { last_key_wins: true, ..Options::default() });
        if let (Ok(ours), Some(theirs)) = (&ours, theirs.get(&format!("n{index}"))) {
            compared += 1;
            // Past 63 bits, kubectl prints as an integer what it holds as a float.
            let differs = ours[0].value != *theirs && ours[0].value != values(&theirs.to_string())[0];
            differences.extend(
                (differs && !is_known_to_differ(text))
                    .then(|| format!("{text:?}\n  kubectl {theirs}\n  witgate {}", ours[0].value)),
            );
        }
    }
    differences.sort_by_key(String::len);
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    compared * 4 > texts.len()
}

fn batch(random: &mut Random, fields: fn(&mut Random) -> String) -> Value {
    (0..BATCH).map(|_| fields(random)).collect()
}

#[test]
fn scalars_mean_what_they_mean_to_kubectl() {
    let fields = |random: &mut Random| {
        let place = *random.among(&["a: $\n", "a: [$]\n", "a:\n- $\n", "a: {$: 1}\n", "a: '$'\n", "a: !!float $\n"]);
        place.replace('$', &random.soup(5, SCALAR))
    };
    run("scalars against kubectl, in batches", 5, |random| batch(random, fields), agrees_with_kubectl);
}

#[test]
fn documents_mean_what_they_mean_to_kubectl() {
    let fields = |random: &mut Random| random.edited(&SAMPLES, STRUCTURE);
    run("documents against kubectl, in batches", 5, |random| batch(random, fields), agrees_with_kubectl);
}

#[test]
fn kubectl_reads_back_what_is_written() {
    let fields =
        |random: &mut Random| to_string(&json!({"a": random.awkward_json(2, &format!("{STRUCTURE} {SCALAR}"))}));
    run("writing for kubectl, in batches", 3, |random| batch(random, fields), agrees_with_kubectl);
}

fn has_floats(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_floats),
        Value::Object(fields) => fields.values().any(has_floats),
        other => other.is_number() && !other.is_i64(),
    }
}

#[test]
fn what_is_written_reads_back() {
    let pieces = format!("{STRUCTURE} {SCALAR} --- ... {}", "k".repeat(1100));
    run(
        "YAML round trips",
        2_000,
        |random| json!([random.awkward_json(3, &pieces)]),
        |value: &Value| {
            // Reading makes a whole float an integer.
            let read = values(&value.to_string());
            assert!(read[0] == *value || has_floats(value), "as JSON it is {read:?}");
            assert_eq!(values(&to_string(value)), read);
            assert_eq!(values(&to_string(&read[0])), read);
            true
        },
    );
}

#[test]
fn any_text_is_read_or_refused_at_one_of_its_lines() {
    let json = r#"{"a": [1, -0.5e3, "\ud83d\ude00\\"], "b": {"c": null}} [true]"#;
    let samples = [&SAMPLES[..], &[json]].concat();
    let pieces = format!("{STRUCTURE} \n---\n \n...\n %YAML·1.1\n");
    run(
        "YAML",
        3_000,
        |random| random.edited(&samples, &pieces),
        |text: &String| {
            let lines = 1..=text.matches(['\n', '\r']).count() + 2;
            match parse(text) {
                Ok(documents) => {
                    for document in documents {
                        assert!(lines.contains(&document.locate(["a", "0", "c"]).0));
                        assert_eq!(values(&to_string(&document.value)), [document.value]);
                    }
                    true
                }
                Err(error) => {
                    assert!(lines.contains(&error.line), "{error}");
                    false
                }
            }
        },
    );
}
