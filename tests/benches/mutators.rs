//! Mutation by `witgate serve`, beside an OPA server that answers with a patch for the same changes.

use anyhow::{Result, ensure};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use witgate_tests::text;

use crate::{
    kit::{Cost, Link, Policies, Report, Server, Shape},
    support::{kinds, object},
};

/// Each mutator adds one label, unless the Pod has it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mutator {
    AssignMetadata,
    /// The component `default-labels`.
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
}

pub(crate) fn label(number: usize) -> String {
    format!("default-{number}")
}

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    for (mutator, most) in [(Mutator::AssignMetadata, 1000), (Mutator::Rust, 100)] {
        let usual = |count| (count, "usual Pod", Shape::Usual);
        let mut tenth = race(report, mutator, usual(most / 100)).await?;
        for count in [most / 10, most] {
            let cost = race(report, mutator, usual(count)).await?;
            report.tenfold(format_args!("{count} × {mutator:?}"), std::mem::replace(&mut tenth, cost), cost);
        }
        let small = race(report, mutator, (most / 100, "100 KB", Shape::Kilobytes(100))).await?;
        let large = race(report, mutator, (most / 100, "1 MB", Shape::Kilobytes(1000))).await?;
        report.tenfold(format_args!("{mutator:?}, 1 MB"), small, large);
    }
    Ok(())
}

async fn race(report: &mut Report, mutator: Mutator, (count, size, shape): (usize, &str, Shape)) -> Result<Cost> {
    let pods = Policies::own().pods(shape).first(if matches!(shape, Shape::Usual) { 30 } else { 3 });
    let rule = |key| {
        let operation = json!({"op": "add", "path": format!("/metadata/labels/{key}"), "value": "set"});
        format!("answer[{operation}] {{ not input.request.object.metadata.labels[\"{key}\"] }}\n")
    };
    let rules = format!("package bench\n{}", (0..count).map(label).map(rule).collect::<String>());
    let (theirs, expected) = Server::opa(&[rules], Link::PLAIN).await?.answers(&pods).await?;
    let (cost, answers) =
        Server::witgate(&mutator.documents(count), "/mutate", Link::PLAIN).await?.answers(&pods).await?;
    for ((pod, answer), expected) in pods.iter().zip(&answers).zip(&expected) {
        let patch: Value = serde_json::from_slice(&BASE64_STANDARD.decode(text(answer, "/response/patch"))?)?;
        ensure!(patched(pod, &patch)? == patched(pod, &expected["result"])?, "{patch} is not OPA's {expected}");
    }
    report.row(format_args!("{count} × {mutator:?}, {size}"), cost, "OPA", theirs);
    Ok(cost)
}

fn patched(pod: &Value, patch: &Value) -> Result<Value> {
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(patch.clone())?)?;
    Ok(pod)
}
