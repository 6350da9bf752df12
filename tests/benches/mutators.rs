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
            }
        };
        (0..count).map(document).collect()
    }

    fn rego(self, key: &str) -> String {
        let (path, value, condition) = match self {
            Self::AssignMetadata | Self::Rust => {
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
    for (mutator, most) in [(Mutator::AssignMetadata, 1000), (Mutator::Assign, 100), (Mutator::Rust, 100)] {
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
    report.row(format_args!("{count} × {mutator:?}, {size}"), cost, "OPA", opa_cost);
    Ok(cost)
}

fn patched(pod: &Value, patch: &Value) -> Result<Value> {
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(patch.clone())?)?;
    Ok(pod)
}
