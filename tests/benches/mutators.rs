//! Mutation by `witgate serve`, beside an OPA server that answers with a patch for the same changes.

use anyhow::{Result, ensure};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use witgate_tests::text;

use crate::{
    kit::{Cost, Link, Policies, Report, Server, Shape},
    support::{kinds, object},
};

/// Each mutator sets one thing.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mutator {
    /// A label.
    AssignMetadata,
    /// A resource request of every container.
    Assign,
    /// A label, by the component `default-labels`.
    Rust,
    /// A label.
    Rego,
    /// A label, by an ApplyConfiguration.
    Cel,
}

impl Mutator {
    pub(crate) fn documents(self, count: usize) -> Vec<Value> {
        let document = |number| {
            let (name, matches) = (label(number), kinds("", "Pod"));
            match self {
                Self::AssignMetadata => json!({
                    "apiVersion": "mutations.gatekeeper.sh/v1",
                    "kind": "AssignMetadata",
                    "metadata": {"name": name},
                    "spec": {
                        "match": matches,
                        "location": format!("metadata.labels.{name}"),
                        "parameters": {"assign": {"value": "set"}},
                    },
                }),
                Self::Assign => json!({
                    "apiVersion": "mutations.gatekeeper.sh/v1",
                    "kind": "Assign",
                    "metadata": {"name": name},
                    "spec": {
                        "applyTo": [{"groups": [""], "versions": ["v1"], "kinds": ["Pod"]}],
                        "location": format!("spec.containers[name: *].resources.requests.{name}"),
                        "parameters": {"assign": {"value": "1"}},
                    },
                }),
                Self::Rust => {
                    let (source, parameters) =
                        (json!({"file": "default-labels.wasm"}), json!({"labels": {&name: "set"}}));
                    let spec = json!({"match": matches, "source": source, "parameters": parameters});
                    object("ClusterWasmPolicy", &name, spec)
                }
                Self::Rego => {
                    let rego = format!(
                        r#"package label
                        patch contains {{"op": "add", "path": "/metadata/labels/{name}", "value": "set"}} if {{
                            not input.review.object.metadata.labels["{name}"]
                        }}"#
                    );
                    object("ClusterWasmPolicy", &name, json!({"match": matches, "source": {"rego": rego}}))
                }
                Self::Cel => {
                    let expression = format!("Object{{metadata: Object.metadata{{labels: {{'{name}': 'set'}}}}}}");
                    let mutation =
                        json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}});
                    object(
                        "ClusterWasmPolicy",
                        &name,
                        json!({"match": matches, "source": {"cel": {"mutations": [mutation]}}}),
                    )
                }
            }
        };
        (0..count).map(document).collect()
    }

    fn rego(self, key: &str) -> String {
        let (path, value, condition) = match self {
            Self::AssignMetadata | Self::Rust | Self::Rego | Self::Cel => {
                (format!(r#""/metadata/labels/{key}""#), "set", format!(r#"not pod.metadata.labels["{key}"]"#))
            }
            Self::Assign => (
                format!(r#"sprintf("/spec/containers/%d/resources/requests/{key}", [at])"#),
                "1",
                "pod.spec.containers[at]".to_owned(),
            ),
        };
        format!(
            r#"answer[{{"op": "add", "path": {path}, "value": "{value}"}}] {{ pod := input.request.object; {condition} }}"#
        )
    }
}

pub(crate) fn label(number: usize) -> String {
    format!("default-{number}")
}

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let declarative = [(Mutator::AssignMetadata, 1000), (Mutator::Assign, 100)];
    for (mutator, most) in
        declarative.into_iter().chain([Mutator::Rego, Mutator::Cel, Mutator::Rust].map(|one| (one, 100)))
    {
        let usual = |count| (count, "usual Pod", Shape::Usual);
        let mut tenth = benchmark(report, mutator, usual(most / 100)).await?;
        for count in [most / 10, most] {
            let cost = benchmark(report, mutator, usual(count)).await?;
            report.tenfold(format_args!("{count} × {mutator:?}"), std::mem::replace(&mut tenth, cost), cost);
        }
        let small = benchmark(report, mutator, (most / 100, "100 KB", Shape::Kilobytes(100))).await?;
        let large = benchmark(report, mutator, (most / 100, "1 MB", Shape::Kilobytes(1000))).await?;
        report.tenfold(format_args!("{mutator:?}, 1 MB"), small, large);
    }
    Ok(())
}

async fn benchmark(report: &mut Report, mutator: Mutator, (count, size, shape): (usize, &str, Shape)) -> Result<Cost> {
    let pods = Policies::own().pods(shape).first(if matches!(shape, Shape::Usual) { 30 } else { 3 });
    let rules =
        (0..count).fold("package bench".to_owned(), |rules, number| rules + "\n" + &mutator.rego(&label(number)));
    let (opa_cost, expected) = Server::opa(&[rules], Link::PLAIN).await?.answers(&pods).await?;
    let (cost, answers) =
        Server::witgate(&mutator.documents(count), "/mutate", Link::PLAIN).await?.answers(&pods).await?;
    for ((pod, answer), expected) in pods.iter().zip(&answers).zip(&expected) {
        let patch: Value = serde_json::from_slice(&BASE64_STANDARD.decode(text(answer, "/response/patch"))?)?;
        ensure!(patched(pod, &patch)? == patched(pod, &expected["result"])?, "{patch} is not OPA's {expected}");
    }
    let job = format!("{count} × {mutator:?}, {size}");
    let ratio = report.row(&job, cost, "OPA", opa_cost);
    if count == 10 && matches!(mutator, Mutator::Rego | Mutator::Cel) {
        report.require(ratio >= 2.0, format_args!("{job}: the target is half of OPA's CPU"));
    }
    Ok(cost)
}

fn patched(pod: &Value, patch: &Value) -> Result<Value> {
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(patch.clone())?)?;
    Ok(pod)
}
