//! Every ordinary way to save a file gives the clean file's result, in every verb.

use serde_json::{Value, json};

use crate::project::{Project, TEMPLATE, constraint, manifest, namespace, pod};

const WORKLOAD: &str = "\
apiVersion: expansion.gatekeeper.sh/v1beta1
kind: ExpansionTemplate
metadata: {name: jobs}
spec:
  applyTo: [{groups: [batch], versions: [v1], kinds: [Job]}]
  templateSource: spec.template
  generatedGVK: {version: v1, kind: Pod}
---
apiVersion: batch/v1
kind: Job
metadata: {name: job}
spec: {template: {metadata: {annotations: {note: café}}, spec: {containers: [{name: a, image: b}]}}}
";
const JINJA: &str = "  source:
    jinja: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: {{ subject.metadata.name }}}
      data: {note: café}";

/// The same objects in each form, with its name.
pub(crate) fn forms(clean: &str) -> Vec<(&'static str, Vec<u8>)> {
    let objects = witgate_tests::documents(clean);
    let joined = |write: fn(&Value) -> String| objects.iter().map(write).collect::<String>().into_bytes();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let merged =
        |object: &Value| format!("---\napiVersion: &v {}\n<<: [{object}, {{apiVersion: *v}}]\n", object["apiVersion"]);
    vec![
        ("CRLF and a byte-order mark", windows.clone().into()),
        ("UTF-16LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("files joined with their marks", windows.replace("---\r\n", "---\r\n\u{feff}").into()),
        (
            "comments and empty documents",
            format!("# a\n---\n---\n{}...\n---\n", clean.replace("---\n", "--- # b\n\n---\n")).into(),
        ),
        ("anchors and merge keys", objects.iter().map(merged).collect::<String>().into()),
        ("a List", witgate_manifest::to_yaml(&json!({"apiVersion": "v1", "kind": "List", "items": objects})).into()),
        ("a JSON array", json!(objects).to_string().into()),
        ("JSON lines", joined(|object| format!("{object}\n"))),
        ("a JSON stream with tabs", joined(|object| format!("{object:#}").replace("\n  ", "\r\n\t"))),
    ]
}

#[test]
fn test_render_and_expand_read_every_form() {
    let template = manifest("ClusterWasmTemplate", "name: notes", JINJA);
    let clean = [TEMPLATE, &constraint("c", "", ""), &template, WORKLOAD, &namespace("name: a"), &pod("name: web")]
        .join("---\n");
    for (verb, flag, sign) in [("test", "-f", "needs the label"), ("render", "-f", "café"), ("expand", "-n", "café")]
    {
        let expected = Project::of(&[&clean]).run(&format!("{verb} {flag} all.yaml")).prints(sign);
        assert_eq!(Project::new().pipe(&clean, verb).out, expected.out, "{verb} of standard input");
        for (form, bytes) in forms(&clean) {
            let ran = Project::new().file("My Files/ALL IN.YML", bytes).run(&format!("{verb} {flag} ."));
            assert_eq!((ran.code, &ran.out), (expected.code, &expected.out), "{verb} of {form}: {}", ran.err);
        }
    }
}

#[test]
fn verify_reads_every_form_of_a_suite_and_of_the_files_that_it_names() {
    let suite = "apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests:\n\
        - {name: t, template: a b/T.JSON, constraint: a b/C.YAML, cases: [{name: c, object: a b/P.Yml, assertions: [{violations: 1}]}]}\n";
    let names = ["SUITE 1.YAML", "a b/T.JSON", "a b/C.YAML", "a b/P.Yml"];
    let files = [suite, TEMPLATE, &constraint("c", "", ""), &pod("name: web")].map(forms);
    for (index, (form, _)) in files[0].iter().enumerate() {
        let project =
            names.iter().zip(&files).fold(Project::new(), |project, (name, forms)| project.file(name, &forms[index].1));
        let ran = project.run("verify -v .");
        assert!(ran.code == Some(0) && ran.out.contains("PASS: c"), "{form}: {ran:?}");
    }
}

#[test]
fn source_text_from_windows_gives_the_clean_result_inside_a_resource() {
    let resources = |saved: fn(&str) -> String| {
        let resource = |kind, name, source: Value| manifest(kind, name, &format!("  source: {source}"));
        let rego = saved("package p\nviolation[{\"msg\": m}] {\n  m := sprintf(\"%d bytes\", [count(`a\nb`)])\n}\n");
        let cel = json!({"validations": [{"expression": saved("// note\nsize('''a\nb''') != 3")}]});
        let object = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: NAME}\ndata:\n  text: |\n    a\n    b\n";
        Project::of(&[
            &resource("ClusterWasmPolicy", "name: rego", json!({"rego": rego})),
            &resource("ClusterWasmPolicy", "name: cel", json!({"cel": cel})),
            &resource("ClusterWasmTemplate", "name: j", json!({"jinja": saved(&object.replace("NAME", "j"))})),
            &resource("ClusterWasmTemplate", "name: g", json!({"goTemplate": saved(&object.replace("NAME", "g"))})),
            &namespace("name: a"),
        ])
    };
    let (clean, windows) =
        (resources(str::to_owned), resources(|text| format!("\u{feff}{}", text.replace('\n', "\r\n"))));
    for (verb, sign) in [("test -f .", "3 bytes"), ("test -f .", "failed expression"), ("render -f .", "name: g")] {
        assert_eq!(windows.run(verb).out, clean.run(verb).prints(sign).out);
    }
}
