use serde_json::json;

use crate::project::{Project, TEMPLATE, constraint, manifest, namespace};

fn jinja(kind: &str, metadata: &str, spec: &str, data: &str) -> String {
    let source = ["apiVersion: v1", "kind: ConfigMap", "metadata: {name: made}", "data:", &format!("  value: {data}")];
    manifest(kind, metadata, &format!("{spec}  source:\n    jinja: |\n      {}", source.join("\n      ")))
}

#[test]
fn a_cluster_template_renders_for_the_subjects_that_it_selects() {
    let selector = "  forEach: {labelSelector: {matchLabels: {tenant: 'true'}}}\n";
    let template = jinja("ClusterWasmTemplate", "name: t", selector, "{{ subject.metadata.labels.answer }}");
    let tenant = |name, answer| namespace(&format!("name: {name}, labels: {{tenant: 'true', answer: '{answer}'}}"));
    let project = Project::of(&[&template, &tenant("a", "no"), &namespace("name: b"), &tenant("c", "010")]);
    let made = |namespace, value| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "made", "namespace": namespace}, "data": {"value": value}});
    assert_eq!(project.run("render -f . -o json").exits(0).json(), json!([made("a", "no"), made("c", "010")]));
    project.run("render -f .").exits(0).prints("value: \"no\"\n").prints("\n---\n").prints("value: \"010\"\n");

    let idle = Project::of(&[&template]).run("render -f . -o json").exits(0);
    assert_eq!(idle.warns("ClusterWasmTemplate t selects no Namespace").out, "[]\n");
}

#[test]
fn a_tenants_template_needs_no_namespace_object_and_looks_up_the_files() {
    let template =
        jinja("WasmTemplate", "name: t, namespace: a", "", "{{ lookup('v1', 'ConfigMap', name='base').data.tier }}");
    let base = |namespace| {
        format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: base, namespace: {namespace}}}, data: {{tier: of-{namespace}}}}}\n"
        )
    };
    let objects =
        Project::of(&[&template, &base("a"), &base("b"), &namespace("name: b")]).run("render -f . -o json").json();
    assert_eq!((&objects[0]["data"]["value"], &objects[1]), (&json!("of-a"), &json!(null)));
}

#[test]
fn one_failed_render_prints_no_object_and_names_its_line() {
    let template = jinja("ClusterWasmTemplate", "name: t", "", "{{ subject.metadata.labels.team }}");
    let project = Project::of(&[&template, &namespace("name: a, labels: {team: x}"), &namespace("name: b")]);
    project.run("render -f all.yaml").refuses("all.yaml:11:7: rendering for v1/Namespace b: ");
    Project::of(&[&template.replace(" }}", " }")]).run("render -f all.yaml").refuses("error: all.yaml:11:");
}

#[test]
fn a_components_output_can_be_piped_into_test() {
    let template = manifest("ClusterWasmTemplate", "name: t", "  source: {module: namespace-starter}");
    let project = Project::of(&[&template, &namespace("name: a")]).guest("namespace-starter");
    let policy = Project::of(&[TEMPLATE, &constraint("c", "", "").replace("Pod", "ResourceQuota")]);
    for format in ["yaml", "json"] {
        let rendered = project.run(&format!("render -f . -o {format}")).exits(0).out;
        policy.pipe(&rendered, "test -f .").exits(1).prints("v1/ResourceQuota a/starter: ");
    }
}

fn inline(language: &str, text: &str) -> Project {
    let spec =
        format!("  parameters: {{size: 1}}\n  source:\n    {language}: |\n      {}", text.replace('\n', "\n      "));
    Project::of(&[
        &manifest("ClusterWasmTemplate", "name: t", &spec),
        &namespace("name: a, annotations: {v: \"x\\nk: v\"}"),
    ])
}

#[test]
fn a_go_template_renders_unless_data_would_add_a_key() {
    let text = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {{ .Name }}{{ .Parameters.size }}\ndata: {}\nv: {{ .Annotations.v | quote }}";
    let objects = inline("goTemplate", text).run("render -f . -o json").exits(0).json();
    assert_eq!((&objects[0]["metadata"]["name"], &objects[0]["v"]), (&json!("a1"), &json!("x\nk: v")));
    inline("goTemplate", &text.replace(" | quote", "")).run("render -f .").refuses("would change the structure");
}

#[test]
fn the_deepest_templates_meet_a_stated_limit_before_the_stack_ends() {
    let go_chain = format!("{{{{ if 0 }}}}{}{{{{ end }}}}", "{{ else if 0 }}".repeat(500));
    for (language, text, cause) in [
        ("jinja", "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion limit exceeded"),
        ("jinja", &format!("{{{{ {} }}}}", "(".repeat(1000)), "recursion"),
        ("goTemplate", r#"{{ define "r" }}{{ include "r" . }}{{ end }}{{ template "r" }}"#, "limit of 200 levels"),
        ("goTemplate", &go_chain, "limit of 200 levels"),
    ] {
        inline(language, text).run("render -f .").refuses(cause);
    }
}

#[test]
fn a_lookup_finds_a_custom_object_that_names_no_namespace_unless_a_crd_gives_it_one() {
    let site = |api_version| {
        format!("{{apiVersion: {api_version}, kind: Site, metadata: {{name: main}}, domain: a.example}}\n")
    };
    let project = |api_version: &str, more: &[&str]| {
        let found =
            format!("{{{{ (lookup('{api_version}', 'Site', name='main') or {{}}).domain | default('none') }}}}");
        let template = jinja("ClusterWasmTemplate", "name: t", "", &found);
        Project::of(&[&[&template, &site(api_version.to_owned()), &*namespace("name: shop")], more].concat())
    };
    let guessed = project("example.com/v1", &[]).run("render -f .").exits(0).prints("value: a.example");
    guessed.warns("Site main that it looks up is taken to be cluster-scoped");
    assert_eq!(project("config.openshift.io/v1", &[]).run("render -f .").prints("value: a.example").err, "");
    project("example.com/v1", &[]).run("render -f . -n other").prints("value: none").warns("add the CRD of Site");

    let crd =
        "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: sites.example.com},
        spec: {group: example.com, scope: Namespaced, names: {kind: Site, plural: sites}}}\n";
    assert_eq!(project("example.com/v1", &[crd]).run("render -f .").prints("value: none").err, "");
}

#[test]
fn a_status_that_would_not_be_written_is_warned_of_unless_it_is_empty() {
    let with = |status| {
        let service = format!("{{apiVersion: v1, kind: Service, metadata: {{name: a}}, status: {status} }}");
        inline("jinja", &service).run("render -f .").exits(0)
    };
    with("{conditions: [{type: Up}]}").warns("the status of the generated Service is not written");
    assert_eq!(with("{loadBalancer: {} }").err, "");
}

#[test]
fn forty_independent_lookups_stay_within_the_rounds() {
    let maps = (0..40).map(|at| {
        format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: m{at}, namespace: a}}, data: {{v: x}}}}\n")
    });
    let maps = maps.collect::<Vec<_>>().join("---\n");
    for (language, all) in [
        ("jinja", "{% for at in range(40) %}{{ lookup('v1', 'ConfigMap', name='m' ~ at).data.v | upper }}{% endfor %}"),
        (
            "goTemplate",
            r#"{{ range until 40 }}{{ (lookup "v1" "ConfigMap" "a" (print "m" .)).data.v | upper }}{{ end }}"#,
        ),
    ] {
        let text = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: all}}\ndata:\n  all: {all}");
        inline(language, &text).file("maps.yaml", &maps).run("render -f .").exits(0).prints(&"X".repeat(40));
    }
}
