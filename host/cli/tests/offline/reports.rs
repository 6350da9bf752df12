//! `-o github`, `sarif` and `junit`.

use std::collections::BTreeMap;

use quick_xml::{Reader, events::Event};
use serde_json::json;

use crate::project::{Project, TEMPLATE, constraint, manifest, pod};

const ODD_FILE: &str = "a b,c:d%#é.yaml";
const ODD_TEXT: &str = "100%\r\n::error::<b a=\"&\">]]>\u{1b}[2J\0\u{9b}\u{ffff} {0} [a](b)";

/// Says the annotation `say` of each Pod.
pub(crate) fn echo_policy(action: &str) -> String {
    let rego = r#"package p violation[{"msg": input.review.object.metadata.annotations.say}] { print(input.review.object.metadata.annotations.say) }"#;
    manifest(
        "ClusterWasmPolicy",
        &format!("name: {action}"),
        &format!("  action: {action}\n  source: {{rego: '{rego}'}}"),
    )
}

pub(crate) fn saying(name: &str, text: &str) -> String {
    let escaped: String = text.chars().map(|character| format!("\\u{:04x}", u32::from(character))).collect();
    pod(&format!("name: {name}, annotations: {{say: \"{escaped}\"}}"))
}

fn project(text: &str) -> Project {
    let policies = ["deny", "warn", "dryrun"].map(echo_policy).join("---\n");
    let pods = format!("# Two Pods.\n{}---\n{}", pod("name: quiet"), saying("loud", text));
    Project::new().file("policies.yaml", policies).file(&format!("pods/{ODD_FILE}"), pods)
}

/// Each element's name, attributes and text.
fn elements(xml: &str) -> Vec<(String, BTreeMap<String, String>, String)> {
    let is_legal = |character: char| matches!(character, '\t' | '\n' | ' '..='~' | '\u{a0}'..='\u{fffd}');
    assert!(xml.chars().all(is_legal), "{xml:?}");
    let text = |bytes: &[u8]| quick_xml::escape::unescape(str::from_utf8(bytes).unwrap()).unwrap().into_owned();
    let (mut reader, mut all) = (Reader::from_str(xml), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            Event::Start(tag) | Event::Empty(tag) => {
                let attributes = tag
                    .attributes()
                    .map(Result::unwrap)
                    .map(|attribute| (text(attribute.key.0), text(&attribute.value)));
                let is_text = matches!(tag.name().0, b"failure" | b"system-out");
                let content = if is_text { text(&reader.read_text(tag.name()).unwrap()) } else { String::new() };
                all.push((text(tag.name().0), attributes.collect(), content));
            }
            Event::Eof => return all,
            _ => {}
        }
    }
}

#[test]
fn an_annotation_is_one_line_whatever_is_in_it() {
    let place = "file=pods/a b%2Cc%3Ad%25#é.yaml,line=7";
    let message = "v1/Pod loud: 100%25%0D%0A::error::<b a=\"&\">]]>\\u{1b}[2J\\u{0}\\u{9b}\u{ffff} {0} [a](b)";
    let expected = [("error", "deny"), ("notice", "dryrun"), ("warning", "warn")]
        .map(|(command, name)| format!("::{command} {place},title=ClusterWasmPolicy/{name}::{message}\n"));
    assert_eq!(project(ODD_TEXT).run("test -f . -o github").exits(1).out, expected.concat());
    assert_eq!(project("a").run("test -f policies.yaml -o github").exits(0).out, "");

    let broken = Project::of(&[TEMPLATE, &constraint("c", "", "namespace: [a]")]).run("test -f . -o github").exits(1);
    broken.prints("::error file=all.yaml,line=26,title=witgate::spec.match.namespace: unknown field");
}

#[test]
fn sarif_has_rules_levels_and_encoded_paths() {
    let project = project("lacks {\"owner\"}");
    let log = project.run("test -f . -o sarif").exits(1).json();
    let (run, results) = (&log["runs"][0], log["runs"][0]["results"].as_array().unwrap());
    assert_eq!((&log["version"], &run["tool"]["driver"]["name"]), (&json!("2.1.0"), &json!("witgate")));
    assert_eq!(Vec::from_iter(results.iter().map(|result| &result["level"])), ["error", "note", "warning"]);
    for result in results {
        let rule = &run["tool"]["driver"]["rules"][usize::try_from(result["ruleIndex"].as_u64().unwrap()).unwrap()];
        assert_eq!(
            (&rule["id"], &result["message"]["text"]),
            (&result["ruleId"], &json!("v1/Pod loud: lacks {\"owner\"}"))
        );
        let place =
            json!({"artifactLocation": {"uri": "pods/a%20b%2Cc%3Ad%25%23%C3%A9.yaml"}, "region": {"startLine": 7}});
        assert_eq!(result["locations"][0]["physicalLocation"], place);
    }
    assert_eq!(project.run("test -f policies.yaml -o sarif").exits(0).json()["runs"][0]["results"], json!([]));
    let odd = project.pipe(&saying("odd", "{0} [a](b)"), "test -f policies.yaml -o sarif").json();
    assert_eq!(odd["runs"][0]["results"][0]["message"]["text"], r"v1/Pod odd: {{0}} \[a\](b)");
}

#[test]
fn junit_lists_every_object_and_fails_those_that_are_denied() {
    let all = elements(&project(ODD_TEXT).run("test -f . -o junit").exits(1).out);
    let names = ["testsuites", "testsuite", "testcase", "testcase", "failure", "system-out"];
    assert_eq!(Vec::from_iter(all.iter().map(|(name, ..)| name)), names);
    assert_eq!([&all[1].1["tests"], &all[1].1["failures"]], ["2", "1"]);
    let file = format!("pods/{ODD_FILE}");
    assert_eq!(["name", "file", "line"].map(|name| &*all[3].1[name]), ["v1/Pod loud", &file, "7"]);
    let text = "100%\\r\n::error::<b a=\"&\">]]>\\u{1b}[2J\\u{0}\\u{9b}\\u{ffff} {0} [a](b)";
    assert_eq!(all[4].2, format!("{file}:7: [ClusterWasmPolicy/deny] {text}"));
    assert!(all[5].2.contains("[ClusterWasmPolicy/warn]"));
}

#[test]
fn what_helm_pipes_in_is_placed_in_its_template() {
    let template = "{{- /* Pods */ -}}\napiVersion: v1\nkind: Pod\n---\napiVersion: v1\nkind: Pod\n";
    let of = |source: &str, name| format!("---\n# Source: {source}\n\n{}", saying(name, "no"));
    let piped = [of("web/templates/pods.yaml", "a"), of("web/templates/pods.yaml", "b"), of("../x.yaml", "c")].concat();
    let piped = format!("{piped}---\n{}", saying("d", "no"));
    let places = |path: &str, flags: &str| {
        let project = Project::of(&[&echo_policy("deny")]).file(path, template);
        let out = project.pipe(&piped, &format!("test -f all.yaml -o github{flags}")).out;
        Vec::from_iter(out.lines().map(|line| line["::error file=".len()..line.find(",title").unwrap()].to_owned()))
    };
    for directory in ["", "web/", "charts/web/"] {
        let file = format!("{directory}templates/pods.yaml");
        let expected = [&format!("{file},line=3"), &format!("{file},line=6"), "../x.yaml,line=2", "stdin,line=23"];
        assert_eq!(places(&file, ""), expected);
    }
    assert_eq!(places("deploy/templates/pods.yaml", " --chart deploy")[1], "deploy/templates/pods.yaml,line=6");
    assert_eq!(places("deploy/templates/pods.yaml", "")[1], "web/templates/pods.yaml,line=2");
}

#[test]
fn a_charts_crds_and_commented_kinds_are_placed_too() {
    let crds = format!("---\n{}---\n{}", saying("a", "no"), saying("b", "no"));
    let piped =
        format!("---\n# Source: w/crds/c.yaml\n{crds}\n---\n# Source: w/templates/p.yaml\n{}", saying("c", "no"));
    let project = Project::of(&[&echo_policy("deny")]).file("w/crds/c.yaml", crds);
    let project = project.file("w/templates/p.yaml", "apiVersion: v1\nkind: Pod # the one\n");
    let out = project.pipe(&piped, "test -f all.yaml -o github").out;
    let places = Vec::from_iter(out.lines().map(|line| &line["::error file=".len()..line.find(",title").unwrap()]));
    assert_eq!(places, ["w/crds/c.yaml,line=3", "w/crds/c.yaml,line=8", "w/templates/p.yaml,line=2"]);
    project.run("test -f all.yaml -f w/templates/../crds -o github").prints("file=w/crds/c.yaml,line=2,");
}

#[test]
fn a_failed_case_is_placed_in_its_suite() {
    let suite = "apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests:\n- name: t\n  policy: all.yaml\n  cases:\n  \
        - {name: good, object: p.yaml, assertions: [{}]}\n  - {name: bad, object: p.yaml, assertions: [{violations: no}]}\n  \
        - {name: later, skip: true}\n- {name: lost, policy: absent.yaml}\n";
    let project = Project::of(&[&echo_policy("deny")]).file("p.yaml", saying("p", "no")).file("suite.yaml", suite);
    let annotations =
        project.run("verify . -o github").exits(1).prints("::error file=suite.yaml,line=10,title=Suite/lost::");
    annotations.prints("::error file=suite.yaml,line=8,title=Suite/t::t/bad: unexpected number of violations");
    let log = project.run("verify . -o sarif").exits(1).json();
    assert_eq!(log["runs"][0]["results"][0]["locations"][0]["physicalLocation"]["region"]["startLine"], 8);
    let all = elements(&project.run("verify . -o junit").exits(1).out);
    assert_eq!(["tests", "failures", "skipped"].map(|name| &*all[0].1[name]), ["4", "2", "1"]);
}

#[test]
fn results_that_repeat_an_object_are_laid_out_as_one_document() {
    let spec = r#"  source: {rego: 'package p violation[{"msg": m}] { m := ["a", "b", "c"][_] }'}"#;
    let policy = crate::project::manifest("ClusterWasmPolicy", "name: three", spec);
    let pods = ["name: one, annotations: {a: \"b\\nc\"}", "name: two"].map(crate::project::pod);
    let project = Project::of(&[&policy, &pods[0], &pods[1]]);
    for flags in ["", " --stats"] {
        let json = project.run(&format!("test -f all.yaml -o json{flags}")).exits(1);
        let yaml = project.run(&format!("test -f all.yaml -o yaml{flags}")).exits(1).out;
        let from_yaml = witgate_manifest::File::from_text("out", &yaml).only_document().unwrap().0;
        assert_eq!(witgate_manifest::to_yaml(&from_yaml), yaml);
        for all in [json.json(), from_yaml] {
            let results = all.get("results").unwrap_or(&all).as_array().unwrap();
            let names = results.iter().map(|result| result["violatingObject"]["metadata"]["name"].as_str().unwrap());
            assert_eq!(Vec::from_iter(names), ["one", "two"].repeat(3));
        }
        let indent = if flags.is_empty() { "" } else { "    " };
        let start = format!("\n{indent}        \"violatingObject\": {{\n{indent}            \"apiVersion\": \"v1\",\n");
        assert_eq!(json.out.matches(&start).count(), 6, "{}", json.out);
    }
}
