//! Templates rendered through the engine's own interface, with Helm as the oracle.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{fs, process::Command};

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use witgate_engine_kit::{Answer, Diagnostic, Engine, File, KeptAnswer, Query, RenderStep, Source};
use witgate_gotemplate::{GoTemplate, function_names};

fn load(dialect: &str, texts: &[&str]) -> Result<(Engine<GoTemplate>, u32), Diagnostic> {
    let file = |(at, text): (usize, &&str)| File { name: format!("templates[{at}]"), text: text.to_string() };
    let source = Source { files: texts.iter().enumerate().map(file).collect(), dialect: dialect.into() };
    let mut engine = Engine::default();
    let id = engine.load(source, r#"{"cpu": 4, "labels": {"a": "no"}}"#)?;
    Ok((engine, id))
}

fn namespace(annotation: &str) -> Value {
    let metadata = json!({
        "name": "team-a", "uid": "u", "creationTimestamp": "2020-01-02T03:04:05Z",
        "labels": {"b": "2", "a": "yes"}, "annotations": {"v": annotation},
    });
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata, "status": {"phase": "Active"}})
}

/// Only Secrets exist.
fn answer(query: Query) -> Answer {
    let secret = json!({"metadata": {"name": query.name.as_deref().unwrap_or("listed"), "namespace": query.namespace}});
    Answer { objects: Vec::from_iter((query.kind == "Secret").then(|| secret.to_string())), query }
}

fn render_all(dialect: &str, texts: &[&str], subject: &Value) -> Result<Value, String> {
    render_in_rounds(dialect, texts, subject).map(|(objects, _)| objects)
}

/// Gives the number of queries in each round too.
fn render_in_rounds(dialect: &str, texts: &[&str], subject: &Value) -> Result<(Value, Vec<usize>), String> {
    let (mut engine, id) = load(dialect, texts).map_err(|refusal| refusal.message)?;
    engine.set_input(&subject.to_string()).unwrap();
    let mut answers = Vec::new();
    let mut rounds = Vec::new();
    loop {
        match engine.render(id, answers.clone())? {
            RenderStep::Needs(queries) => {
                rounds.push(queries.len());
                answers.extend(queries.into_iter().map(answer));
            }
            RenderStep::Done(objects) => {
                return Ok((objects.iter().map(|object| object.parse::<Value>().unwrap()).collect(), rounds));
            }
        }
    }
}

fn render(text: &str, annotation: &str) -> Result<Value, String> {
    render_all("", &[text], &namespace(annotation))
}

fn helm(template: &str) -> Result<Value, String> {
    let chart = tempfile::tempdir().unwrap();
    fs::create_dir(chart.path().join("templates")).unwrap();
    fs::write(chart.path().join("Chart.yaml"), "apiVersion: v2\nname: oracle\nversion: 1.0.0\n").unwrap();
    fs::write(chart.path().join("templates/all.yaml"), template).unwrap();
    let output = Command::new("helm").arg("template").arg(chart.path()).output().expect("helm is on PATH");
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    Ok(witgate_yaml::parse(&String::from_utf8(output.stdout).unwrap()).unwrap().remove(0).value)
}

fn snippets() -> impl Iterator<Item = &'static str> {
    include_str!("snippets.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// An object whose `printed` is the list of what each snippet prints.
fn printing(snippets: &[&str]) -> String {
    let item = |(at, snippet)| {
        format!("{{{{ define \"{at}\" }}}}{snippet}{{{{ end }}}}\n- {{{{ include \"{at}\" . | toJson }}}}")
    };
    let items: String = snippets.iter().enumerate().map(item).collect();
    format!("{{{{ define \"show\" }}}}<{{{{ $ }}}}>{{{{ end }}}}\napiVersion: v1\nkind: Sample\nprinted:{items}\n")
}

#[test]
fn snippets_print_what_they_print_in_helm() {
    let snippets: Vec<_> = snippets().filter(|snippet| !snippet.starts_with('!')).collect();
    let theirs = helm(&printing(&snippets)).unwrap();
    let differences = snippets.iter().enumerate().filter_map(|(at, snippet)| {
        let ours = render(&printing(&[snippet]), "").map(|objects| objects[0]["printed"][0].clone());
        (ours.as_ref() != Ok(&theirs["printed"][at]))
            .then(|| format!("{snippet}\n  ours: {ours:?}\n  helm: {:?}\n", theirs["printed"][at]))
    });
    let differences: String = differences.collect();
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn snippets_that_fail_in_helm_fail() {
    for snippet in snippets().filter_map(|snippet| snippet.strip_prefix('!')) {
        let template = printing(&[snippet]);
        assert!(helm(&template).is_err_and(|error| error.contains("all.yaml:")), "Helm takes {snippet}");
        assert!(render(&template, "").is_err_and(|error| error.starts_with("line 4: ")), "{snippet}");
    }
}

#[test]
fn the_snippets_call_every_function_and_the_manual_lists_it() {
    let words = |text: &'static str| text.split(|c: char| !c.is_alphanumeric());
    let called: Vec<_> = snippets().filter(|snippet| !snippet.starts_with('!')).flat_map(words).collect();
    let listed: Vec<_> = words(include_str!("../../../docs/reference/go-templates.md")).collect();
    for name in function_names() {
        // The snippets are compared with Helm, which has no lookups of images.
        assert!(
            called.contains(&name) || ["lookupImage", "lookupSignatures"].contains(&name),
            "no snippet calls {name}"
        );
        assert!(listed.contains(&name) || name.starts_with("must"), "the manual lacks {name}");
    }
}

#[test]
fn the_subject_has_gos_names_and_missing_keys() {
    let text = r#"
names: [{{ .Name }}, {{ .ObjectMeta.Name }}, {{ $.UID }}, {{ .Kind }}, {{ .Status.Phase }}, "{{ .Namespace }}"]
created: {{ .CreationTimestamp }}
missing: ['{{ .Labels.x }}', '{{ index .Labels "x" }}', '{{ .Labels.x | default "d" }}', '{{ .Parameters.x.y }}']
typed: [{{ .Labels.a }}, {{ .Labels.a | quote }}, {{ .Parameters.cpu }}, {{ len .Spec.Finalizers }}]
json: {{ (toJson . | fromJson).metadata.name }}
labels: {{- toYaml .Labels | nindent 2 }}
looked-up: [{{ (lookup "v1" "Secret" "ns" "s").metadata.namespace }}, {{ (index (lookup "v1" "Secret" "" "").items 0).metadata.name }}]
"#;
    let expected = json!([{
        "names": ["team-a", "team-a", "u", "Namespace", "Active", ""], "created": "2020-01-02 03:04:05 +0000 UTC",
        "missing": ["<no value>", "", "d", "<no value>"], "typed": [true, "yes", 4, 0], "json": "team-a",
        "labels": {"a": "yes", "b": "2"}, "looked-up": ["ns", "listed"],
    }]);
    assert_eq!(render(text, ""), Ok(expected));

    let user = json!({"apiVersion": "user.openshift.io/v1", "kind": "User", "groups": ["g"]});
    assert_eq!(render_all("nco", &["a: '{{ .FullName }}{{ .Groups }}'"], &user), Ok(json!([{"a": "[g]"}])));
    let service = json!({"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "None"}});
    assert_eq!(
        render_all("", &["a: {{ .Spec.ClusterIP }}{{ .Spec.clusterIP }}"], &service),
        Ok(json!([{"a": "NoneNone"}]))
    );
}

#[test]
fn each_template_is_rendered_on_its_own() {
    let texts = [
        "{{ if false }}a: 1{{ end }}",
        "{{ $_ := unset .Labels \"a\" }}- a: 1\n  a: 2\n- b: 1",
        "c: {{ len .Labels }}\n---\nd: 1",
    ];
    assert_eq!(render_all("nco", &texts, &namespace("")), Ok(json!([{"a": 2}, {"b": 1}, {"c": 2}, {"d": 1}])));
    let failure = render_all("nco", &["a: 1", "\n{{ .Parameters }}"], &namespace("")).unwrap_err();
    assert_eq!(failure, "templates[1]: line 2: can't evaluate field Parameters in type Namespace");
}

#[test]
fn a_source_that_cannot_work_is_refused_at_its_line() {
    for (text, cause) in [
        ("{{ if false }}{{ (now).x }}{{ end }}", "function \"now\" is not available: its result would differ"),
        ("{{ define \"a\" }}{{ randInt 1 2 }}{{ end }}", "function \"randInt\" is not available"),
        ("{{ 1 | nope }}", "function \"nope\" is not defined"),
        ("{{ typeOf 1 }}", "function \"typeOf\" is not defined"),
        ("{{ tpl .Name . }}", "data is never rendered"),
        ("{{ if 1 }}{{ $x := 1 }}{{ end }}{{ $x }}", "undefined variable $x"),
        ("{{ define \"a\" }}1{{ end }}{{ define \"a\" }}2{{ end }}", "defined twice"),
        ("{{ .Name ", "unclosed"),
        ("{{ if 1 }}{{ end }}{{- end }}\n---\n{{ if 1 }}b: 2{{ end }}", "belongs to no `if`"),
        ("{{ define \"a\" }}1{{ end }}{{ else }}\nb: 2", "belongs to no `if`"),
    ] {
        let refusal = load("nco", &["", &format!("a: 1\n{text}")]).err().unwrap();
        assert!(
            (&*refusal.file, refusal.line) == ("templates[1]", 2) && refusal.message.contains(cause),
            "{refusal:?}"
        );
    }
}

#[test]
fn nesting_is_bounded() {
    for text in [
        format!("{{{{ {} }}}}", "(".repeat(50_000)),
        "{{ if 1 }}".repeat(20_000),
        format!("{{{{ if 1 }}}}{}", "{{ else if 1 }}".repeat(15_000)),
    ] {
        assert!(load("", &[&text]).err().unwrap().message.contains("nesting depth exceeded"));
    }
}

#[test]
fn a_failed_render_names_the_templates_line() {
    for (text, expected) in [
        ("a: 1\nb: {{ .metadata.name }}", "line 2: can't evaluate field metadata in type Namespace"),
        ("\n\n{{ .Labels.x | lower }}", "line 3: lower: expected string, but the value is missing"),
        ("{{ range 9 }}\nk{{ . }}: 1\n{{ end -}}\n\nb: c: d\ne: 1", "line 5: the output is not valid YAML"),
        ("a: 1\n{{- /* c */}}\na: 2", "line 3: in the output: duplicate key \"a\""),
        (
            "{{ define \"r\" }}{{ include \"r\" . }}{{ end }}{{ template \"r\" }}",
            "line 1: templates and blocks are nested deeper",
        ),
        ("{{ $d := dict }}{{ set $d \"a\" (list $d) }}", "line 1: set: a dictionary cannot hold itself"),
        ("{{ until 1000000000000 }}", "line 1: until: a count must be between"),
    ] {
        let failure = render(text, "").unwrap_err();
        assert!(failure.starts_with(expected), "{text}: {failure}");
    }
}

#[test]
fn a_value_that_would_change_the_structure_is_refused() {
    for (line, annotation) in [
        ("k: {{ .Annotations.v }}", "x\nadded: 1"),
        ("k: {{ .Annotations.v }}", "x\n---\nkind: Role"),
        ("k: {{ .Annotations.v }}", "{added: 1}"),
        ("k: {{ .Annotations.v }}", "a: b"),
        ("k: {{ .Annotations.v }}", "*first"),
        ("k: {{ .Annotations.v }}-suffix", "x #"),
        ("k: \"{{ .Annotations.v }}\"", "x\"\nadded: \"1"),
        ("k: {a: \"{{ .Annotations.v }}\", b: 1}", "\", renamed: 1} #"),
        ("k: 1 # {{ .Annotations.v }}", "\nadded: 1"),
        ("k: {{ .Annotations.v | squote }}", "'\nadded: '1"),
        ("k: '{{ toJson .Annotations.v }}'", "', '"),
        ("k: {{ printf \"%s-x\" .Annotations.v | trim }}", "x\nadded: y"),
        ("k: {{ .Annotations.v | b64dec }}", "eAphZGRlZDogMQ=="),
        ("k: {{ .Annotations.v | nindent 2 }}", "added: 1"),
        ("k: {{ wrap 1 .Annotations.v }}", "x added:\t1"),
        ("k: {{ wrapWith 8 .Annotations.v \"xxxxxxxx 1\" }}", "\nadded: "),
        ("k: {{ swapcase .Annotations.v }}", "x\nadded: 1"),
        ("k: {{ toToml (dict \"a\" .Annotations.v) }}", "added: 1"),
        ("k: {{ (urlParse .Annotations.v).path }}", "/x%0Aadded:%201"),
        ("k: {{ urlJoin (dict \"query\" .Annotations.v) }}", "x\nadded: 1"),
        ("k: {{ list .Annotations.v }}", "a, b"),
        ("{{ .Annotations.v }}: {added: 1}", "<<"),
        ("{{ .Annotations.v }}", "added: 1"),
        ("k: {{ include \"v\" . }}", "x\nadded: 1"),
    ] {
        let text =
            format!("{{{{ define \"v\" }}}}{{{{ .Annotations.v }}}}{{{{ end }}}}first: &first [1]\n{line}\nlast: 1");
        let outcome = render(&text, annotation);
        assert!(
            outcome.as_ref().is_err_and(|error| error.starts_with("line 2: a printed value would change")),
            "{line}: {outcome:?}"
        );
    }
    let misplaced = "a:\n  b:\n    c: {{ toYaml .Annotations.v }}";
    assert!(render(misplaced, "added: 1\nmore: 2").unwrap_err().contains("would change the structure"));
}

#[test]
fn the_refusal_of_a_yaml_fragment_gives_a_fix_that_works() {
    for (line, fragment, advice, fixed, expected) in [
        (
            "k: {{ .Annotations.v | nindent 2 }}",
            "pods: 10\n",
            "put `| fromYaml | toYaml` before nindent",
            "k: {{ .Annotations.v | fromYaml | toYaml | nindent 2 }}",
            json!({"pods": 10}),
        ),
        (
            "k:\n  a: 1\n{{ .Annotations.v | indent 2 }}",
            "b: 2\nc: 3",
            "put `| fromYaml | toYaml` before indent",
            "k:\n  a: 1\n{{ .Annotations.v | fromYaml | toYaml | indent 2 }}",
            json!({"a": 1, "b": 2, "c": 3}),
        ),
        (
            "k:\n  {{- .Annotations.v | nindent 2 }}",
            "- a\n- b",
            "put `| fromYamlArray | toYaml` before nindent",
            "k:\n  {{- .Annotations.v | fromYamlArray | toYaml | nindent 2 }}",
            json!(["a", "b"]),
        ),
        (
            "k: {{ .Annotations.v }}",
            "[a, b]",
            "end its pipeline with `| fromYamlArray | toJson`",
            "k: {{ .Annotations.v | fromYamlArray | toJson }}",
            json!(["a", "b"]),
        ),
    ] {
        let refusal = render(line, fragment).unwrap_err();
        assert!(refusal.ends_with(advice), "{line}: {refusal}");
        assert_eq!(render(fixed, fragment), Ok(json!([{"k": expected}])));
    }
    assert!(render("k: {{ .Annotations.v }}", "x\nadded: 1").unwrap_err().ends_with("keep it text"));
}

#[test]
fn independent_lookups_are_fetched_together_however_their_results_are_used() {
    for (body, expected, queries) in [
        ("{{ FOUND.metadata.namespace | upper }}", "NS", 40),
        (r#"{{ index (required "none" FOUND.metadata) "namespace" }}"#, "ns", 40),
        (
            r#"{{ with FOUND }}{{ range $key, $_ := . }}{{ $key }}{{ end }}{{ else }}{{ fail "none" }}{{ end }}"#,
            "metadata",
            40,
        ),
        (r#"{{ len (lookup "v1" "ConfigMap" "ns" (print "m" $i)) }}-{{ FOUND.metadata.name | trunc 1 }}"#, "0-s", 80),
        (r#"{{ (lookup "v1" "Secret" "ns" (print FOUND.metadata.name "-next")).metadata.namespace }}"#, "ns", 80),
    ] {
        let body = body.replace("FOUND", r#"(lookup "v1" "Secret" "ns" (print "s" $i))"#);
        let text = format!("{{{{ range $i := until 40 }}}}- value: {body}\n{{{{ end }}}}");
        let (objects, rounds) = render_in_rounds("nco", &[&text], &namespace("")).unwrap();
        assert_eq!((objects, rounds.iter().sum::<usize>()), (json!(vec![json!({"value": expected}); 40]), queries));
        assert!(rounds.len() <= 18, "{body}: {rounds:?}");
    }
}

const ENCODED: &str = r#"{{ define "entry" }}inner: {{ . | quote }}{{ end }}{{ $v := .Annotations.v }}
quoted: {{ $v | quote }}
json: {{ toJson .Annotations }}
yaml: {{- dict $v (list $v) "~" 1 | toYaml | nindent 2 }}
formatted: {{- printf "a: %q\nb: 1" $v | nindent 2 }}
included: {{- include "entry" $v | nindent 2 }}
{{ "literal: 1" }}
"#;

const AWKWARD: &str = "([-?:,#&*!|>'\"%`\\[\\]{} \t\n\\\\0-9.é\u{10000}]|no|<<|\n---\n|\nk: v|\", k: \"|\n  k: v){0,6}";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 1000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_encoded_value_comes_out_whole(v in AWKWARD) {
        let expected = json!([{
            "quoted": v, "json": {"v": v}, "yaml": {&v: [v], "~": 1}, "formatted": {"a": v, "b": 1}, "included": {"inner": v}, "literal": 1,
        }]);
        prop_assert_eq!(render(ENCODED, &v), Ok(expected));
    }

    #[test]
    fn indented_lines_fill_a_block_scalar(v in "([a-z#:'-][a-z#: ]{0,4}\n){1,4}") {
        prop_assert_eq!(render("a: |\n{{ .Annotations.v | indent 2 }}\nb: 1", &v), Ok(json!([{"a": v, "b": 1}])));
    }

    #[test]
    fn toml_fills_a_block_scalar(v in "[a-z#:' \n-]{0,8}") {
        let text = "a: | {{- dict \"t\" .Annotations | toToml | nindent 2 }}\nb: 1";
        prop_assert_eq!(render(text, &v), Ok(json!([{"a": format!("[t]\n  v = {}\n", json!(v)), "b": 1}])));
    }

    #[test]
    fn a_printed_value_never_adds_a_key_or_an_object(
        v in AWKWARD,
        place in prop::sample::select(&["V", "'V'", "\"V\"", "xVx", "|\n    V", "1 # V"][..]),
    ) {
        let text = format!("a:\n  b: {}\n  c: 1\nd: 2", place.replace('V', "{{ .Annotations.v }}"));
        if let Ok(mut objects) = render(&text, &v) {
            let printed = objects[0]["a"]["b"].take();
            prop_assert!(!printed.is_object() && !printed.is_array());
            prop_assert_eq!(objects, json!([{"a": {"b": null, "c": 1}, "d": 2}]));
        }
    }
}

#[test]
fn a_source_saved_on_windows_gives_the_same_objects() {
    let clean = "{{- $text := `a\nb` }}\nsum: {{ b64enc $text }}\nblock: |\n  {{- $text | nindent 2 }}\n";
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(render(&saved, ""), Ok(json!([{"sum": "YQpi", "block": "a\nb\n"}])));
}

mod fuzz {
    use super::*;

    const PIECES: &str = r#"{{ }} {{- -}} /* */ ( ) | . $ $x := = , " ` ' \ · ·0· ·-1· ·7· ·1.5· ·nil· ·""· ·"é日"· ·(list)· ·(dict)· ·.Labels· ·.Annotations.v· {{end}} {{else}} {{break}} if· range· with· %v %5.2f %[2]d %* |toYaml |quote |nindent·2 :· -·"#;

    #[test]
    fn a_template_gives_objects_or_a_cause() {
        // The sandbox alone bounds how much these are asked to make.
        let is_bounded = |text: &&str| !["repeat", "until", "seq"].iter().any(|name| text.contains(name));
        let printed = |snippet: &str| format!("out: |\n  {}\n", snippet.trim_start_matches('!'));
        let mut samples: Vec<_> = snippets().filter(is_bounded).map(printed).collect();
        samples.extend(vec![ENCODED.to_owned(); 10]);
        witgate_fuzz::run(
            "Go templates",
            2_000,
            |random| random.edited(&samples, PIECES),
            |text: &String| {
                // Or how often nested loops run.
                if text.matches("range").count() > 4 {
                    return false;
                }
                let rendered = render(text, "a: é\n- b");
                match &rendered {
                    Ok(objects) => assert!(objects.as_array().unwrap().iter().all(Value::is_object)),
                    Err(cause) => assert!(!cause.is_empty()),
                }
                rendered.is_ok()
            },
        );
    }
}

#[test]
fn a_change_to_a_kept_answer_reaches_neither_another_lookup_nor_another_render() {
    let text = r#"{{ $own := (FIRST).data }}{{ $other := (FIRST).data }}{{ $_ := set $own "n" (add1 $own.n) }}
{own: {{ $own.n }}, other: {{ $other.n }}}"#;
    let (mut engine, id) =
        load("", &[&text.replace("FIRST", r#"index (lookup "v1" "Secret" "" "").items 0"#)]).unwrap();
    engine.set_input(&namespace("").to_string()).unwrap();
    let Ok(RenderStep::Needs(queries)) = engine.render(id, Vec::new()) else { panic!("no query") };
    engine.keep(7, &[r#"{"data": {"n": 1}}"#.to_owned()]);
    let kept = vec![KeptAnswer { query: queries[0].clone(), id: 7, hidden: None }];
    for _ in 0..2 {
        let Ok(RenderStep::Done(objects)) = engine.render_with_kept(id, Vec::new(), kept.clone()) else {
            panic!("no objects")
        };
        assert_eq!(objects[0].parse::<Value>().unwrap(), json!({"own": 2, "other": 1}));
    }
}
