//! The CEL engine's table of expressions, checked against the real API server and the engine as it is shipped.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::time::{Instant, SystemTime};

use serde_json::{Value, json};
use witgate_limits::{Limit, Limits};
use witgate_sandbox::{Call, File, ReviewStep, Source};
use witgate_tests::{PATIENCE, Setup, TestCluster, wait};

/// Each case's outcome and expression.
fn table() -> Vec<(&'static str, &'static str)> {
    let lines = include_str!("../../engines/cel/tests/expressions.txt").lines();
    lines.filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' ')).collect()
}

fn object() -> Value {
    include_str!("../../engines/cel/tests/object.json").parse().unwrap()
}

fn spec(expressions: impl IntoIterator<Item = String>) -> Value {
    let variables: Value = include_str!("../../engines/cel/tests/variables.json").parse().unwrap();
    let validation = |expression| json!({"expression": expression, "message": "it is false"});
    json!({"variables": variables, "validations": expressions.into_iter().map(validation).collect::<Value>()})
}

fn outcome(denial: Option<&str>) -> &'static str {
    match denial {
        None => "true",
        Some(message) if message.ends_with("it is false") => "false",
        Some(message) if message.contains("resulted in error") => "error",
        Some(_) => "something else",
    }
}

fn policy(expressions: impl IntoIterator<Item = String>) -> Value {
    let mut spec = spec(expressions);
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]});
    spec["matchConstraints"] = json!({"resourceRules": [rule]});
    admission_object("ValidatingAdmissionPolicy", spec)
}

fn admission_object(kind: &str, spec: Value) -> Value {
    json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "table"}, "spec": spec})
}

#[tokio::test]
async fn the_api_server_gives_each_expression_its_stated_outcome() {
    let cluster = TestCluster::start(Setup::bare()).await;
    let (admin, dry_run) = (cluster.admin(), cluster.admin().dry_run());
    let mut wrong = Vec::new();
    let mut accepted = Vec::new();
    for (expected, expression) in table() {
        match (dry_run.create(policy([expression.to_owned()])).await, expected) {
            (Err(refusal), "refused") if refusal.message.contains("compilation failed") => {}
            (Ok(_), "true" | "false" | "error") => accepted.push((expected, expression)),
            (other, _) => wrong.push(format!("{expected} {expression}\n  gave {:?}", other.map(|_| "accepted"))),
        }
    }

    // One policy holds them all, and a label chooses which is evaluated.
    let guarded = |(case, (_, expression)): (usize, &(_, _))| {
        format!("object.metadata.labels.case != '{case}' || ({expression})")
    };
    admin.create(policy(accepted.iter().enumerate().map(guarded))).await.unwrap();
    let binding = json!({"policyName": "table", "validationActions": ["Deny"]});
    admin.create(admission_object("ValidatingAdmissionPolicyBinding", binding)).await.unwrap();
    let denial = async |case: usize| {
        let mut object = object();
        object["metadata"]["labels"] = json!({"case": case.to_string()});
        dry_run.create(object).await.err().map(|refusal| refusal.message)
    };
    let false_case = accepted.iter().position(|(expected, _)| *expected == "false").unwrap();
    wait("the policy to be in force", async || outcome(denial(false_case).await.as_deref()) == "false").await;
    for (case, (expected, expression)) in accepted.into_iter().enumerate() {
        let denial = denial(case).await;
        if outcome(denial.as_deref()) != expected {
            wrong.push(format!("{expected} {expression}\n  gave {denial:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_sandboxed_engine_gives_each_expression_its_stated_outcome() {
    let sandbox = witgate_test_guests::sandbox(Limits::default());
    let image = witgate_embedded::ENGINES.iter().find(|image| image.name == "cel").unwrap();
    let mut engine = sandbox.engine(image).unwrap().instantiate(Limit::Memory).unwrap();
    let call = || Call::new(Instant::now() + PATIENCE, SystemTime::now(), 0);
    let request = json!({
        "operation": "CREATE", "kind": {"kind": "ConfigMap"}, "namespace": "default", "dryRun": true,
        "object": object(), "namespaceObject": {"metadata": {"name": "default"}},
    });
    engine.set_input(&mut call(), &request.to_string()).unwrap();
    // The deepest expression that loads must also fit the stack.
    let deepest = format!("0{} > 0", " + 1".repeat(245));
    for (expected, expression) in table().into_iter().chain([("true", &*deepest)]) {
        let file = File { name: "cel".into(), text: spec([expression.to_owned()]).to_string() };
        let source = Source { files: vec![file], dialect: String::new() };
        let found = match engine.load(&mut call(), &source, "null").unwrap() {
            Err(_) => "refused",
            Ok(program) => match engine.review(&mut call(), program.id, &[]).unwrap() {
                ReviewStep::Done(verdict) => outcome(verdict.violations.first().map(|violation| &*violation.message)),
                ReviewStep::Needs(_) => "a lookup",
            },
        };
        assert_eq!(found, expected, "{expression}");
    }
}
