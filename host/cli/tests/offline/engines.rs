//! What the languages' engines refuse, fail on and provide, as a user meets it.

use serde_json::json;

use crate::project::{Project, TEMPLATE, constraint, manifest, namespace, pod};

/// With a Constraint, and a Pod that it matches.
fn with_template(rules: &str) -> Project {
    let head = TEMPLATE.split("      violation[").next().unwrap();
    Project::of(&[&format!("{head}      {rules}\n"), &constraint("all", "", ""), &pod("name: web")])
}

fn with_source(source: serde_json::Value, object: &str) -> Project {
    Project::of(&[&manifest("ClusterWasmPolicy", "name: p", &format!("  source: {source}")), object])
}

#[test]
fn a_violation_that_can_only_have_the_wrong_shape_is_refused_wherever_it_is_written() {
    for (rules, cause) in [
        (r#"violation[text] { text := sprintf("%v", [input.review.name]) }"#, "but it holds a string"),
        ("violation { input.review.name }", "but it is a boolean"),
        (r#"violation[{"message": "no"}] { true }"#, "but it holds an object without the key `msg`"),
    ] {
        with_template(rules).run("test -f all.yaml").refuses(cause);
        let rego = format!("package p\n{rules}");
        with_source(json!({"rego": rego}), &pod("name: web")).run("test -f all.yaml").refuses(cause);
        Project::new().file("p.rego", rego).run("build p.rego -o p.wasm").refuses(cause);
    }
}

#[test]
fn a_result_of_the_wrong_shape_denies_the_request_that_shows_it() {
    let rules = "violation[input.review.name] { true }";
    let inline = with_source(json!({"rego": format!("package p\n{rules}")}), &pod("name: web"));
    for project in [with_template(rules), inline] {
        let ran = project.run("test -f all.yaml").exits(1);
        assert!((ran.out + &ran.err).contains("but it holds a value of type string"));
    }
}

#[test]
fn a_template_can_read_certificates() {
    let samples = include_str!("../../../../engines/rego/tests/engine/x509.pem");
    let root = samples.split("\n\n").find_map(|block| block.strip_prefix("root\n")).unwrap();
    let rules = r#"violation[{"msg": found.Subject.CommonName}] {
        found := crypto.x509.parse_certificates(input.review.object.metadata.annotations.certificate)[_]; found.IsCA }"#;
    let holder = pod(&format!("name: holder, annotations: {}", json!({"certificate": root})));
    assert_eq!(with_template(rules).pipe(&holder, "test -f all.yaml -o json").exits(1).messages(), ["root"]);
}

#[test]
fn cel_reads_a_plain_field_and_a_namespaces_own_name_as_the_api_server_does() {
    let cel = |expression: &str| json!({"cel": {"validations": [{"expression": expression}]}});
    let plain = cel("object.spec.containers.all(c, c.image.orValue('') == 'nginx')");
    with_source(plain, &pod("name: web")).run("test -f all.yaml").exits(0);
    with_source(cel("request.namespace == 'shop'"), &namespace("name: shop")).run("test -f all.yaml").exits(0);
    with_source(cel("object.spec.containers.map(c, c.image != '')"), &pod("name: web"))
        .run("test -f all.yaml")
        .refuses("must evaluate to bool but got list");
}

#[test]
fn compiling_an_engine_does_not_count_against_the_request_time() {
    // With so few addresses the embedded machine code does not suit, and compiling takes several times the limit.
    let project = Project::of(&[TEMPLATE, &constraint("all", "", ""), &pod("name: web")]);
    let mut capped = std::process::Command::new("sh");
    capped.args(["-c", r#"ulimit -v 67108864 && exec "$@""#, "sh"]).arg(crate::project::binary());
    capped.args(["test", "-f", "all.yaml", "--limit=request-time=2s", "--cache-dir"]).arg(project.path("cold"));
    crate::project::run_in(&project.path("."), &mut capped, "").exits(1).prints("web needs the label");
}
