//! Reading and writing, with kubectl as the oracle.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod fuzz;
mod kubectl;

use serde_json::{Value, json};
use witgate_yaml::{Cause, Error, MAX_DEPTH, Options, Style, parse, parse_with};

fn values(text: &str) -> Vec<Value> {
    parse(text).unwrap().into_iter().map(|document| document.value).collect()
}

fn refusal(text: &str) -> Error {
    parse(text).unwrap_err()
}

fn assert_agrees_with_kubectl(fields: &str) {
    let text = kubectl::sample("sample", fields);
    let theirs = kubectl::read(std::slice::from_ref(&text)).remove("sample").expect("kubectl reads it");
    let ours = values(&text).remove(0);
    for (key, value) in theirs.as_object().unwrap() {
        assert_eq!(&ours[key], value, "{key}");
    }
    assert_eq!(ours, theirs);
}

#[test]
fn scalars_mean_what_kubectl_takes_them_to_mean() {
    let words = "y N yes No ON off oN true FALSE tRUE ~ null Null nULL = << 1:30 2001-01-01 2001-01-01T10:00:00Z inf \
        nan +inf -Infinity 0x1F -0x1f 0X1F 0o17 0O17 0b11 -0b11 0B11 0b-1 0x+1 1e3 1e21 1e20 1e999 1.5e300 0x1p4 \
        9223372036854775807 -9223372036854775808 -9223372036854775809 18446744073709551616 \
        0xFFFFFFFFFFFFFFFF 1234567890123456789.0 1.2.3 500m 1Gi";
    let pieces = ["", "0", "1", "8", "_", ".", "-", "+", "e"];
    let digits = (0..pieces.len().pow(4)).map(|n| (0..4).map(|i| pieces[n / 9_usize.pow(i) % 9]).collect::<String>());
    let scalars = words.split(' ').map(str::to_owned).chain(digits).filter(|text| text != "-");
    let unique: std::collections::BTreeSet<_> = scalars.collect();
    assert_agrees_with_kubectl(&unique.iter().map(|text| format!("'is {text}': [{text} ]\n")).collect::<String>());
}

#[test]
fn keys_tags_merges_and_blocks_mean_what_kubectl_takes_them_to_mean() {
    assert_agrees_with_kubectl(
        r#"keys: {1: a, 1.50: b, yes: c, 0x10: d, 1e10: e, 0.123456789123: f, .inf: g, 100000.0: i, 0.00001: k}
tags: [!!binary aGk=, !!str 1, !!int "1", !!float 1, !own 1, ! 1, !!bool "yes", !!str , !!timestamp 2001-01-01]
base: &base {a: 2, b: 2}
merged: {a: 1, <<: [*base, {b: 3, c: 3}], c: 4, "<<": 5}
flow: [system:, fd00::, -f, -, {a:}, {b: c:}, {"d":}, {e: -}, "it\'s \\'", 'a\', '[:-]']
literal: |

  one
    two
folded: >-
  one
  two

  three
escapes: "\x41\u00e9\e\_ \
  end"
under-indented: [
a, "b
c"]
empty:
- 
- ''
last: |
  no line break"#,
    );
}

#[test]
fn empty_documents_marks_and_line_endings_change_nothing() {
    let expected = [json!({"a": "x\ny\n"}), json!({"b": 2})];
    assert_eq!(values("\u{feff}---\r\n# c\r\n---\r\na: |\r\n  x\r\n  y\r\n---\r\n~\r\n---\r\nb: 2\r\n---"), expected);
    assert_eq!(values("{\"a\": \"x\\ny\\n\"}\n---\n{b: 2}"), expected);
    assert_eq!(values("\u{feff}a: |\n  x\n  y\n---\n\u{feff}b: 2\n\u{feff}---\n"), expected);
    assert!(values("").is_empty() && values("# only\n").is_empty());
}

#[test]
fn json_streams_are_read_with_positions() {
    let documents = parse("\u{feff}{\"a\":\"\\ud83d\\ude00\\\\\"}{\"é\":1.0}\n[\n\t{\"b\": [\"\", null]}]").unwrap();
    let found: Vec<_> = documents.iter().map(|document| &document.value).collect();
    assert_eq!(found, [&json!({"a": "😀\\"}), &json!({"é": 1}), &json!([{"b": ["", null]}])]);
    assert_eq!(documents[2].line(), 2);
    assert_eq!(documents[2].locate(["0", "b", "1"]), (3, 13));
    assert_eq!(refusal("{}\n{}\n{\"a\" 1}").to_string(), "line 3, column 6: expected `:`");
    assert_eq!(refusal("[1e999]").cause, Cause::NotFinite);
}

#[test]
fn a_duplicate_key_is_refused_with_its_line_unless_the_last_may_win() {
    let duplicate = Error { line: 3, column: 1, cause: Cause::DuplicateKey("a".into()) };
    for text in ["a: 1\nb: 2\n'a': 3", "{\"a\": 1,\n\"b\": 2,\n\"a\": 3}", "a: 1\n<<: {a: 4, b: 2}\na: 3"] {
        assert_eq!(refusal(text), duplicate);
        let documents = parse_with(text, Options { last_key_wins: true, ..Options::default() }).unwrap();
        assert_eq!(documents[0].value, json!({"a": 3, "b": 2}));
        assert_eq!(documents[0].duplicates, std::slice::from_ref(&duplicate));
    }
}

#[test]
fn what_json_cannot_hold_is_refused() {
    assert_eq!(refusal("a: .inf").cause, Cause::NotFinite);
    assert_eq!(refusal("~: 1").cause, Cause::Key);
    assert_eq!(refusal("? [a]\n: 1").cause, Cause::Key);
    assert_eq!(refusal("<<: 1").cause, Cause::Merge);
    assert_eq!(refusal("a: &a [*a]").cause, Cause::Cycle);
    assert_eq!(refusal("a: !!int x").cause, Cause::Tag("int".into()));
    for text in ["a: [?b]", "a: [b':]"] {
        assert!(
            refusal(text).to_string().starts_with("line 1, column 5: kubectl and other readers disagree"),
            "{text}"
        );
    }
    assert!(refusal("a:\u{a0}1\nb: 2").to_string().contains("no-break space"));
    assert!(matches!(refusal("a: 1\nb: c: d"), Error { line: 2, cause: Cause::Syntax(_), .. }));
}

#[test]
fn nesting_is_bounded() {
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(values(&nested(MAX_DEPTH)).len(), 1);
    let through_alias = format!("a: &a {}\nb: [*a]", nested(MAX_DEPTH - 1));
    for text in [nested(MAX_DEPTH + 1), nested(100_000), "[".repeat(100_000), "- ".repeat(100_000), through_alias] {
        assert_eq!(refusal(&text).cause, Cause::TooDeep);
    }
}

#[test]
fn alias_expansion_is_bounded() {
    let levels = |count: usize| {
        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(10));
        format!("a0: &a0 {{k: v}}\n{}", (1..count).map(level).collect::<String>())
    };
    assert_eq!(values(&levels(4))[0]["a3"][9][9][9]["k"], "v");
    assert_eq!(refusal(&levels(12)).cause, Cause::TooManyAliases);
    assert_eq!(
        refusal(&format!("- &a {}\n{}", "x".repeat(100_000), "- *a\n".repeat(1000))).cause,
        Cause::TooManyAliases
    );
}

#[test]
fn paths_lead_to_lines() {
    let text = "a: 1\n---\n# c\nspec:\n  list:\n  - x\n  - k: v\n  rego: |\n\n    package p\n      bad\n  one: 'x'\n";
    let document = parse(text).unwrap().remove(1);
    assert_eq!(document.line(), 4);
    assert_eq!(document.locate(["spec", "list", "1", "k"]), (7, 5));
    assert_eq!(document.locate_value(["spec", "list", "1", "k"]), (7, 8));
    assert_eq!(document.locate(["spec", "list", "9", "k"]), (5, 3));
    assert_eq!(document.locate_in_text(["spec", "rego"], (3, 3)), (11, 7));
    assert_eq!(document.locate_in_text(["spec", "one"], (3, 3)), (12, 8));
}

#[test]
fn substituted_values_are_data() {
    let mut substitute = |text: &str, style: Style| match (text, style) {
        ("KEY", _) => Ok(Some(json!("<<"))),
        ("VALUE", Style::Plain) => Ok(Some(json!({"b": "no"}))),
        ("VALUE", _) => Ok(Some(json!("010"))),
        _ => Ok(None),
    };
    let options = Options { substitute: Some(&mut substitute), ..Options::default() };
    let documents = parse_with("KEY: VALUE\nc: ['VALUE', !!int VALUE, no]", options).unwrap();
    assert_eq!(documents[0].value, json!({"<<": {"b": "no"}, "c": ["010", 8, false]}));
}

#[test]
fn nothing_hides_a_field_that_kubectl_would_see() {
    let text = kubectl::sample("sample", "# note\u{2028}privileged: true\n");
    assert_eq!(kubectl::read(std::slice::from_ref(&text))["sample"]["privileged"], true);
    assert_eq!(refusal(&text), Error { line: 4, column: 7, cause: Cause::HiddenBreak('\u{2028}') });
    for text in ["a: |\n  x\u{85}b: 1", "é: 'x' #\u{2029}b: 1", "# \u{85}b: 1\n'a': 1", "a: x\u{85}b"] {
        assert!(matches!(refusal(text).cause, Cause::HiddenBreak(_)), "{text:?}");
    }
    assert_eq!(values("é: 'x\u{2028}y'"), [json!({"é": "x\u{2028}y"})]);
    for text in ["a: 1\n\0b: 2", "\0a: 1", "a: 1 # \0\nb: 2", "a: |\n  x\0\nb: 2"] {
        assert!(matches!(refusal(text).cause, Cause::Syntax(_)), "{text:?}");
    }
}

#[test]
fn items_that_are_taken_out_of_a_long_list_keep_their_values_and_places() {
    let item = |index| format!("- é{index}: [1.5, {{a: null}}]\n  text: |\n    one\n    two\n- {index}\n");
    let text = format!("items:\n{}kind: List\n", (0..5_000).map(item).collect::<String>());
    let whole = parse(&text).unwrap().remove(0);
    let mut documents = Vec::new();
    witgate_yaml::parse_each(&text, |document| documents.push(document)).unwrap();
    let mut list = documents.remove(0);
    assert!(documents.is_empty() && list.items.len() > 1_000);
    for item in &list.items {
        let (alone, index, key) = (item.document.unpacked(), item.index.to_string(), format!("é{}", item.index / 2));
        assert_eq!(alone.value, whole.value["items"][item.index]);
        assert_eq!(alone.locate([&key, "1", "a"]), whole.locate(["items", &index, &key, "1", "a"]));
        assert_eq!(alone.locate_in_text(["text"], (2, 2)), whole.locate_in_text(["items", &index, "text"], (2, 2)));
    }
    list.restore_items().unwrap();
    assert_eq!(list.value, whole.value);
}

#[test]
fn an_object_past_the_weight_limit_gives_the_text_of_its_tree() {
    let form = "base: &base {m: 010, x: no}\nkind: A\nmetadata: &names {name: a}\nspec:\n  m: 1\n  <<: {k: 1}\n  \
        x: [[MAPS&last {<<: *base}, *last], 1.0]\n  k: 2\n  <<: [{o: *names}, {o: 1, m: 2}]\n  k: \"\\n\"\napiVersion: v1\n";
    let (one, many) = (r#"{"a":1},"#, r#"{"a":1},"#.repeat(320_000));
    let [mut small, large] = [one, &many].map(|maps| {
        let mut documents = Vec::new();
        witgate_yaml::parse_each(&form.replace("MAPS", maps), |document| documents.push(document)).unwrap();
        documents.remove(0)
    });
    assert_eq!((&large.duplicates, large.duplicates.len(), &small.rest), (&small.duplicates, 1, &None));
    assert_eq!(large.locate(["metadata", "name"]), small.locate(["metadata", "name"]));
    let fields = small.value.as_object_mut().unwrap();
    let outline = witgate_yaml::OUTLINE.iter().filter_map(|name| fields.remove_entry(*name));
    assert_eq!(large.value, serde_json::Value::Object(outline.collect()));
    assert!(*large.rest.unwrap() == small.value.to_string().replace(one, &many));
}
