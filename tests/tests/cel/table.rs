//! The engine's table of expressions, each with its stated outcome.

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, wait};

use crate::engine::Engine;

/// Each case's outcome and expression.
fn table() -> Vec<(&'static str, &'static str)> {
    let lines = include_str!("../../../engines/cel/tests/expressions.txt").lines();
    lines.filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' ')).collect()
}

fn object() -> Value {
    include_str!("../../../engines/cel/tests/object.json").parse().unwrap()
}

fn spec(expressions: impl IntoIterator<Item = String>) -> Value {
    let variables: Value = include_str!("../../../engines/cel/tests/variables.json").parse().unwrap();
    let validation = |expression| json!({"expression": expression, "message": "it is false"});
    json!({"variables": variables, "validations": expressions.into_iter().map(validation).collect::<Value>()})
}

/// `error:CAUSE` also wants that cause, with underscores for its spaces.
fn is_as_expected(denial: Option<&str>, expected: &str) -> bool {
    match (denial, expected.split_once(':')) {
        (None, _) => expected == "true",
        (Some(message), Some((_, cause))) => {
            message.ends_with(&format!("resulted in error: {}", cause.replace('_', " ")))
        }
        (Some(message), None) if expected == "error" => message.contains("resulted in error"),
        (Some(message), None) => expected == "false" && message.ends_with("it is false"),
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
            (Err(refusal), "refused")
                if refusal.message.contains("compilation failed")
                    || refusal.message.contains("must evaluate to bool") => {}
            (Ok(_), _) if expected != "refused" => accepted.push((expected, expression)),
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
    wait("the policy to be in force", async || is_as_expected(denial(false_case).await.as_deref(), "false")).await;
    for (case, (expected, expression)) in accepted.into_iter().enumerate() {
        let denial = denial(case).await;
        if !is_as_expected(denial.as_deref(), expected) {
            wrong.push(format!("{expected} {expression}\n  gave {denial:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_sandboxed_engine_gives_each_expression_its_stated_outcome() {
    let mut engine = Engine::new();
    let kind = json!({"version": "v1", "kind": "ConfigMap"});
    let request =
        json!({"operation": "CREATE", "kind": kind, "namespace": "default", "dryRun": true, "object": object()});
    engine.set_request(&request, &json!({"metadata": {"name": "default"}}));
    // The deepest expression that loads must also fit the stack.
    let deepest = format!("0{} > 0", " + 1".repeat(245));
    for (expected, expression) in table().into_iter().chain([("true", &*deepest)]) {
        match engine.load(&spec([expression.to_owned()]), &Value::Null) {
            Err(refusal) => assert_eq!(expected, "refused", "{expression}: {refusal:?}"),
            Ok(program) => {
                let denial = engine.violations(program).pop();
                assert!(is_as_expected(denial.as_deref(), expected), "{expected} {expression}\n  gave {denial:?}");
            }
        }
    }
}
