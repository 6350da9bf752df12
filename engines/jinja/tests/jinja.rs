//! Templates rendered through the engine's own interface.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use witgate_engine_kit::{Answer, Diagnostic, Engine, File, Query, RenderStep, Source};
use witgate_jinja::Jinja;

fn load(text: &str, parameters: &Value) -> Result<(Engine<Jinja>, u32), Diagnostic> {
    let mut engine = Engine::default();
    let source = Source { files: vec![File { name: "jinja".into(), text: text.into() }], dialect: String::new() };
    let id = engine.load(source, &parameters.to_string())?;
    engine.set_input(r#"{"metadata": {"name": "team-a", "labels": {"tier": "007"}}}"#).unwrap();
    Ok((engine, id))
}

/// Renders in rounds, as the host does, and returns the queries of each round too.
fn render_with(
    text: &str,
    parameters: &Value,
    find: fn(&Query) -> Vec<Value>,
) -> Result<(Value, Vec<Vec<Query>>), String> {
    let (engine, id) = load(text, parameters).unwrap();
    let mut rounds: Vec<Vec<Query>> = Vec::new();
    loop {
        let answer = |query: &Query| Answer {
            query: query.clone(),
            objects: find(query).iter().map(Value::to_string).collect(),
        };
        match engine.render(id, rounds.iter().flatten().map(answer).collect())? {
            RenderStep::Needs(queries) => rounds.push(queries),
            RenderStep::Done(objects) => {
                return Ok((objects.iter().map(|object| object.parse::<Value>().unwrap()).collect(), rounds));
            }
        }
    }
}

fn render(text: &str, parameters: Value) -> Value {
    render_with(text, &parameters, |_| Vec::new()).unwrap_or_else(|error| panic!("{error} in {text}")).0
}

fn failure(text: &str) -> String {
    render_with(text, &json!({"text": "a: b"}), |_| Vec::new()).unwrap_err()
}

#[test]
fn a_bare_placeholder_keeps_its_type_and_any_other_is_text() {
    let text = "name: {{ subject.metadata.name }}-quota\ntier: {{ subject.metadata.labels.tier }}\n\
        {% for key, value in parameters.items() %}{{ key }}: [{{ value }}, '{{ value }}', x{{ value }}]\n{% endfor %}\
        hard: {half: {{ 4 / 2 }}}\nmaybe: {{ 1 if false }}\nteam: {{ subject.metadata.annotations.team | default('none') }}";
    let expected = json!([{
        "name": "team-a-quota", "tier": "007", "hard": {"half": 2}, "maybe": null, "team": "none",
        "on": [true, "true", "xtrue"], "cpu": [0.5, "0.5", "x0.5"], "nothing": [null, "null", "xnull"],
        "map": [{"a": [1]}, r#"{"a":[1]}"#, r#"x{"a":[1]}"#],
    }]);
    assert_eq!(render(text, json!({"on": true, "cpu": 0.5, "nothing": null, "map": {"a": [1]}})), expected);
}

#[test]
fn documents_lists_and_list_objects_give_objects() {
    let text = "---\na: 1\n---\n- b: 2\n- {{ parameters }}\n---\nkind: List\nitems: [{d: 4}]\n---\n";
    assert_eq!(render(text, json!({"c": 3})), json!([{"a": 1}, {"b": 2}, {"c": 3}, {"d": 4}]));
    for empty in ["", "# nothing\n", "{% if false %}a: 1{% endif %}\n", "[]", "{{ [] }}"] {
        assert_eq!(render(empty, Value::Null), json!([]));
    }
}

#[test]
fn a_source_that_cannot_work_is_refused_at_its_line() {
    for (text, line, cause) in [
        ("a: 1\nb: {{ 1 + }}", 2, "syntax error"),
        ("a: 1\n\n{% if false %}{{ 1 | nope }}{% endif %}", 3, "there is no filter nope"),
        ("{{ 1 is nope }}", 1, "there is no test nope"),
        ("\n{% include 'x' %}", 2, "unknown statement include"),
        ("{% autoescape false %}{% endautoescape %}", 1, "autoescape is not available"),
    ] {
        let refusal = load(text, &Value::Null).err().unwrap();
        assert!(refusal.line == line && refusal.message.contains(cause), "{refusal:?}");
    }
}

#[test]
fn a_failed_render_names_the_templates_line() {
    for (text, expected) in [
        ("a: 1\nb: {{ subject.nope }}", "line 2: `subject.nope` is undefined"),
        ("\n{% if parameters.nope %}{% endif %}", "line 2: `parameters.nope` is undefined"),
        ("a: {{ [nope] }}", "line 1: undefined value"),
        ("a: {{ nope | b64encode }}", "line 1: undefined value"),
        ("{% macro m() %}\n\n{{ fail('no quota') }}{% endmacro %}\n{{ m() }}", "line 3: no quota"),
        ("a: {{ nope | required('set nope') }}", "line 1: set nope"),
        (
            "{% for i in range(9) %}\nk{{ i }}: 1\n{% endfor -%}\n\nb: c: d\ne: 1",
            "line 5: the output is not valid YAML",
        ),
        ("{% macro m() %}\nk: 2\n{% endmacro %}\nk: 1\n{{ m() }}", "line 2: in the output: duplicate key \"k\""),
        ("a: 1\n---\n{{ parameters.text | safe }}", "line 3: the output has a string where an object should be"),
        ("k: 1\n{{ {'k': 2} | to_yaml }}", "line 2: in the output: duplicate key \"k\""),
        ("a: {{ 1e308 * 10 }}", "line 1: a number is not finite"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "line 1: recursion limit exceeded"),
        ("{{ lookup('v1', 'Secret', name=nope) }}", "line 1: lookup's name is undefined"),
        ("{{ lookup('v1', 'Secret', namespace='') }}", "line 1: lookup's namespace must be a string"),
        ("{{ lookup('v1', 'Secret', selector={'a': 'b,c'}) }}", "line 1: lookup's selector holds"),
    ] {
        assert!(failure(text).starts_with(expected), "{text}: {}", failure(text));
    }
}

#[test]
fn macros_and_blocks_are_yaml_when_printed_and_text_when_examined() {
    let text = r#"
{% macro labels(tier) %}
tier: {{ tier }}
fixed: x
{% endmacro %}
{% macro wrap() %}wrapped: {{ caller() }}{% endmacro %}
{% set name %}{{ subject.metadata.name }}-x{% endset %}
{% set body = labels("no") %}
indented:
  {{ body | trim | indent(2) }}
next: {{ labels(1) | nindent(2) }}
filtered:
{% filter indent(2, true) %}{% filter upper | replace("X", "a: b") %}{{ labels("y") }}{% endfilter %}{% endfilter %}
{% call wrap() %}[{{ "1" }}]{% endcall %}
examined: {{ [name == "team-a-x", name | length, name[:4], name ~ "!", name | b64encode, {"team-a-x": 1}[name]] }}
copy: {{ body ~ "" }}
tree: {% for item in [[1], 2] recursive %}{{ "(" ~ loop(item) ~ ")" if item is sequence else item }}{% endfor %}
"#;
    let expected = json!([{
        "indented": {"tier": "no", "fixed": "x"},
        "next": {"tier": 1, "fixed": "x"},
        "filtered": {"TIER": "Y", "FIa: bED": "a: b"},
        "wrapped": ["1"],
        "examined": [true, 8, "team", "team-a-x!", "dGVhbS1hLXg=", 1],
        "copy": "\ntier: no\nfixed: x\n",
        "tree": "(1)2",
    }]);
    assert_eq!(render(text, Value::Null), expected);
}

#[test]
fn encoded_values_are_values_when_bare_and_text_within_strings() {
    let text = "
json: {{ parameters | tojson | safe }}
quoted: '{{ parameters | tojson }}'
number: {{ 5 | quote }}
yaml: {{ parameters | to_yaml }}
joined:
  own: 1
  {{- parameters | to_yaml | nindent(2) }}
list:
- 0
{{ parameters.b | to_yaml }}
- {{ parameters | to_yaml | indent(2) }}
  own: 1
file: |
  top:
    {{ parameters | to_yaml | indent(4) }}
  {{ parameters.b | to_yaml | indent(2) }}
  {{ 5 | quote }} {{ [1] | tojson(indent=1) | indent(2) }}
";
    let parameters = json!({"a": "no", "b": [1, 2]});
    let joined = json!({"a": "no", "b": [1, 2], "own": 1});
    let expected = json!([{
        "json": parameters, "quoted": parameters.to_string(), "number": "5", "yaml": parameters,
        "joined": joined, "list": [0, 1, 2, joined],
        "file": "top:\n  a: \"no\"\n  b:\n  - 1\n  - 2\n- 1\n- 2\n\"5\" [\n 1\n]\n",
    }]);
    assert_eq!(render(text, parameters), expected);
}

#[test]
fn filters_give_what_their_namesakes_give() {
    for (expression, expected) in [
        ("'aGk=' | b64decode", json!("hi")),
        ("('abc' | sha256)[:16]", json!("ba7816bf8f01cfea")),
        (r"'ab-12' | regex_replace('(?P<w>[a-z]+)-(\\d+)', '\\2$1\\g<w>')", json!("12$1ab")),
        ("['a1' | regex_search('[0-9]'), 'a' | regex_search('[0-9]')]", json!(["1", null])),
        ("['a1 b2' | regex_findall('.[0-9]'), 'a1' | regex_findall('(.)(.)')]", json!([["a1", "b2"], [["a", "1"]]])),
        ("['ab' is match('b'), 'ab' is search('b'), 'a.' | regex_escape]", json!([false, true, "a\\."])),
        ("{'a': {'b': 1}} | combine({'a': {'c': 2}}, {'d': 3})", json!({"a": {"c": 2}, "d": 3})),
        ("{'a': {'b': 1}} | combine({'a': {'c': 2}}, recursive=true)", json!({"a": {"b": 1, "c": 2}})),
        ("{'a': 1} | dict2items", json!([{"key": "a", "value": 1}])),
        ("{'a': 1} | dict2items | items2dict", json!({"a": 1})),
        ("['a: no' | from_yaml, '[1]' | from_json]", json!([{"a": false}, [1]])),
        ("['aaa' | replace('a', 'b', 2), '-a-' | trim('-'), 'a\nb\n' | indent(1) ~ '']", json!(["bba", "a", "a\n b"])),
        ("['a,b'.split(','), 'ab'.startswith('a'), {}.get('a', 1)]", json!([["a", "b"], true, 1])),
    ] {
        assert_eq!(render(&format!("v: {{{{ {expression} }}}}"), Value::Null)[0]["v"], expected, "{expression}");
    }
}

fn config_maps(query: &Query) -> Vec<Value> {
    let found = |name: &str| json!({"metadata": {"name": name}, "data": {"text": "{{ 1 }}: x"}});
    match query.name.as_deref() {
        Some("absent") => Vec::new(),
        Some(name) => vec![found(name)],
        None => vec![found("a"), found("b")],
    }
}

#[test]
fn lookups_ask_for_exactly_what_the_template_reaches() {
    let text = "one: {{ (lookup('v1', 'ConfigMap', name='a') or lookup('v1', 'ConfigMap', name='unused')).data.text }}
absent: {{ lookup('v1', 'ConfigMap', name='absent', namespace='other') }}
all: {{ lookup('v1', 'ConfigMap', selector={'app': 'x'}) | map(attribute='metadata.name') }}";
    let (objects, rounds) = render_with(text, &Value::Null, config_maps).unwrap();
    assert_eq!(objects, json!([{"one": "{{ 1 }}: x", "absent": null, "all": ["a", "b"]}]));
    let asked = rounds.iter().flatten().map(|query| json!([query.name, query.namespace, query.label_selector]));
    assert_eq!(asked.collect::<Value>(), json!([["a", null, null], ["absent", "other", null], [null, null, "app=x"]]));
}

#[test]
fn a_long_loop_of_lookups_takes_few_rounds() {
    let text = "{% for i in range(200) %}{% if lookup('v1', 'ConfigMap', name='n' ~ i) %}- i: {{ i }}\n{% endif %}{% endfor %}";
    let (objects, rounds) = render_with(text, &Value::Null, config_maps).unwrap();
    assert_eq!((objects.as_array().unwrap().len(), rounds.len()), (200, 17));
}

#[test]
fn independent_lookups_are_fetched_together_however_their_results_are_used() {
    let prelude = "{% macro named(of) %}{{ of.metadata.name }}{% endmacro %}";
    for (body, expected) in [
        ("{{ FOUND.data.text }}", json!("{{ 1 }}: x")),
        ("{{ FOUND['data']['text'].split(':')[1][1:] | upper }}", json!("X")),
        ("{{ (FOUND.data | length) + 1 }}", json!(2)),
        ("{{ (FOUND or {}).data.text | b64encode | b64decode | length > 3 }}", json!(true)),
        ("{% for key, value in FOUND.data.items() %}{{ key }}{% endfor %}", json!("text")),
        ("{% set it = FOUND %}{% if it and it.data %}a{% else %}{{ fail('none') }}{% endif %}", json!("a")),
        ("{{ named(FOUND)[0] }}", json!("n")),
        ("{{ [FOUND.data, lookup('v1', 'Secret', name='s' ~ i).data] | length }}", json!(2)),
    ] {
        let body = body.replace("FOUND", "lookup('v1', 'ConfigMap', name='n' ~ i)");
        let text = format!("{prelude}{{% for i in range(40) %}}- value: {body}\n{{% endfor %}}");
        let (objects, rounds) = render_with(&text, &Value::Null, config_maps).unwrap();
        assert_eq!((objects, rounds.len()), (json!(vec![json!({"value": expected}); 40]), 17), "{body}");
    }
}

#[test]
fn no_query_is_made_of_a_value_that_is_not_known_yet() {
    let text = "{% for i in range(40) %}{% set first = lookup('v1', 'ConfigMap', name='n' ~ i) %}
{% set name %}{{ first.metadata.name }}-next{% endset %}
{% if not first %}{{ lookup('example.com/v1', 'Unserved') }}{% endif %}
- name: {{ lookup('v1', 'ConfigMap', name=name).metadata.name }}
{% endfor %}";
    let (objects, rounds) = render_with(text, &Value::Null, config_maps).unwrap();
    assert_eq!((&objects[39]["name"], rounds.len(), rounds.concat().len()), (&json!("n39-next"), 18, 80));
}

const EVERY_PLACE: &str = r#"{% set v = parameters.v %}{% macro entry(v) %}inner: {{ v }}
other: "{{ v }}"{% endmacro %}{% set block %}<{{ v }}>{% endset %}
bare: {{ v }} # {{ v }}
safe: {{ v | safe }}
single: '{{ v }}'
double: "{{ v }}"
longer: a{{ v }}b{{ v }}
key: { {{ v }}: 1 }
flow: [{{ v }}, {{ v | tojson }}, {{ v | quote }}, {{ v | to_yaml }}, {{ v | indent }}]
list:
- {{ v }}
literal: |-
  {{ v }}
folded: >-
  a
  {{ v }}
macro:
  {{ entry(v) | indent(2) }}
filter:
{% filter indent(2, true) %}{{ v }}: {{ v }}
{% endfilter %}
spread:
  {{ {v: v} | to_yaml }}
block: {{ block }}
examined: {{ block[1:-1] }}
replaced: {% filter replace("@@@", v) %}@@@{% endfilter %}
"#;

const AWKWARD: &str = "([-?:,#&*!|>'\"%`\\[\\]{}~ \t\r\n\\\\0-9.é\u{0}\u{85}\u{2028}\u{fdd0}\u{fdd1}]|no|007|<<|\n---\n|\na: b|\u{fdd0}[0-9]\u{fdd1}|\\{\\{ 1 \\}\\}|[0-9],){0,6}";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 500, failure_persistence: None, ..Default::default() })]

    #[test]
    fn text_stays_text_wherever_it_is_printed(v in AWKWARD) {
        let expected = json!([{
            "bare": v, "safe": v, "single": v, "double": v, "longer": format!("a{v}b{v}"), "key": {&v: 1},
            "flow": [v, v, v, v, v], "list": [v], "literal": v, "folded": format!("a {v}"),
            "macro": {"inner": v, "other": v}, "filter": {&v: v}, "spread": {&v: v},
            "block": format!("<{v}>"), "examined": v, "replaced": v,
        }]);
        prop_assert_eq!(render(EVERY_PLACE, json!({"v": v})), expected);
    }

    #[test]
    fn an_indented_value_fills_a_block_scalar_unchanged(v in "([a-z#: ]{1,4}\n){1,4}") {
        prop_assert_eq!(&render("a:\n  b: |\n    {{ parameters.v | indent(4) }}\n", json!({"v": v}))[0]["a"]["b"], &v);
    }
}

#[test]
fn a_source_saved_on_windows_gives_the_same_objects() {
    let clean = "{% set text %}a\nb{% endset %}\nsum: {{ text | b64encode }}\nblock: |\n  {{ text | indent(2) }}\n";
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(render(&saved, Value::Null), json!([{"sum": "YQpi", "block": "a\nb\n"}]));
}

#[test]
fn a_pattern_may_be_written_as_in_python() {
    let parameters = json!({"pattern": "(?x) caf (?P<last>\\u00e9)  # the [last letter"});
    assert_eq!(
        render(r"a: {{ 'café' | regex_replace(parameters.pattern, '\\g<last>') }}", parameters),
        json!([{"a": "é"}])
    );
}

mod fuzz {
    use super::*;

    const SAMPLES: [&str; 4] = [
        EVERY_PLACE,
        "{% for k, v in parameters.m.items() %}\n---\nname: {{ k | upper }}-{{ loop.index }}\ndata:\n  {{ v | to_yaml | indent(2) }}\n{% endfor %}",
        "a: &a\n  - {{ parameters.l | to_yaml }}\nb: |\n  {{ parameters.m | to_yaml | indent(2) }} x\nc: *a\n<<: {d: !!str {{ parameters.v }}}\n",
        "{% macro m(x) %}{{ caller() }}{{ x | tojson }}{% endmacro %}k: {% call m(parameters.l) %}{{ parameters.v | regex_replace('(a)', '\\\\1') | trim }}{% endcall %}\n{% if parameters.v is string %}j: {{ parameters.m | combine({'z': 1}) }}{% endif %}",
    ];
    const PIECES: &str = "{{ }} {% %} {%- -%} {# #} {{·parameters.v·}} {{·parameters.m·}} {{·parameters.l|to_yaml·}} |indent |indent(3,true) |to_yaml |tojson |quote |trim |list |string |b64encode |first [1:] ~ ( ) [ ] ' \" :· -· · ·· \n \n·· --- | > & * ! # \u{fdd0}0\u{fdd1} {%·endif·%} {%·break·%} {%·set·b·%} {%·endset·%} {%·filter·indent·%} {%·endfilter·%} é";

    #[test]
    fn a_template_gives_objects_or_names_a_line() {
        let parameters = json!({"v": "a: é\n- b", "l": [1, {"k": "x\ny"}], "m": {"p": {"q": [true]}, "r": {}}});
        witgate_fuzz::run(
            "Jinja",
            1_500,
            |random| random.edited(&SAMPLES, PIECES),
            |text: &String| {
                // Each filter that escapes may double the text, and the sandbox alone bounds that.
                if text.lines().any(|line| line.matches('|').count() > 12) || load(text, &parameters).is_err() {
                    return false;
                }
                match render_with(text, &parameters, |_| Vec::new()) {
                    Ok((objects, _)) => {
                        assert!(objects.as_array().unwrap().iter().all(Value::is_object));
                        let leaks = objects.to_string().contains('\u{fdd0}') && !text.contains('\u{fdd0}');
                        assert!(!leaks, "a token is left in {objects}");
                        true
                    }
                    Err(cause) => {
                        assert!(cause.starts_with("line "), "{cause}");
                        false
                    }
                }
            },
        );
    }
}
