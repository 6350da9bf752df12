//! Pods sent as dry runs to the real API server, with witgate behind it. The peer is the API server's own CEL.
//!
//! The CPU is that of the API server and the controller together, and the memory is the controller's.

use anyhow::{Result, ensure};
use bytes::Bytes;
use kube::client::Body;
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, Usage, items, text, wait};

use crate::{
    kit::{Cost, Engine, Link, Policies, Report, Shape, Verdict, compare, measure, setting},
    mutators::{Mutator, label},
    support::{store, with},
};

const REGISTRATION: &str = "admissionregistration.k8s.io/v1";

/// Pods, and how many clients send them.
struct Load {
    name: &'static str,
    clients: usize,
    bodies: Vec<Bytes>,
    /// With no policy.
    bare: Cost,
    /// With the API server's defaults, as policies see them.
    admitted: Vec<Value>,
}

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let (cluster, policies, count) =
        (TestCluster::start(Setup::new()).await, Policies::own(), setting("REQUESTS", 300));
    wait("the ServiceAccount", async || cluster.admin().get("v1", "ServiceAccount", "default").await).await;
    let mut loads = Vec::new();
    for (name, shape, count, clients) in [
        ("usual Pod", Shape::Usual, count, 1),
        ("32 clients", Shape::Usual, count, 32),
        ("100 containers", Shape::Containers(100), 9, 1),
        ("1 MB", Shape::Kilobytes(1000), 3, 1),
    ] {
        let bodies: Vec<_> = policies.pods(shape).take(count).map(|pod| Bytes::from(pod.to_string())).collect();
        let (bare, admitted) = send(&cluster, &bodies, clients).await?;
        ensure!(admitted.iter().all(|answer| answer["kind"] == "Pod"), "a Pod is invalid: {admitted:?}");
        loads.push(Load { name, clients, bodies, bare, admitted });
    }
    let mut expected = Vec::new();
    for load in &loads {
        expected.push(policies.ask_opa(&load.admitted, Link::PLAIN).await?.1);
    }

    let native = in_force(&cluster, &as_native_policies(&policies), &loads, is_denial).await?;
    for ((load, (cost, answers)), expected) in loads.iter().zip(&native).zip(&expected) {
        let agree = answers.iter().map(is_denial).eq(expected.iter().map(Verdict::denies));
        ensure!(agree, "the API server's CEL and OPA disagree, at {}", load.name);
        report.row(format_args!("The API server's CEL, {}", load.name), *cost, "no policy", load.bare);
    }
    for engine in [Engine::Rego, Engine::Cel] {
        let results = in_force(&cluster, &policies.documents(engine), &loads, is_denial).await?;
        for (((load, (cost, answers)), expected), (native_cost, _)) in
            loads.iter().zip(results).zip(&expected).zip(&native)
        {
            compare(engine, &verdicts(&answers), expected)?;
            report.row(format_args!("{engine}, own, {}", load.name), cost, "the API server's CEL", *native_cost);
        }
    }

    let (images, usual) = (Policies::on_images(), &loads[..1]);
    let (cost, answers) = in_force(&cluster, &images.documents(Engine::Rust), usual, is_denial).await?.remove(0);
    compare(Engine::Rust, &verdicts(&answers), &images.ask_opa(&usual[0].admitted, Link::PLAIN).await?.1)?;
    report.row("Rust, images, usual Pod", cost, "no policy", usual[0].bare);
    for mutator in [Mutator::AssignMetadata, Mutator::Rust] {
        let is_labelled = |pod: &Value| (0..10).all(|number| pod["metadata"]["labels"][label(number)] == "set");
        let (cost, answers) = in_force(&cluster, &mutator.documents(10), usual, is_labelled).await?.remove(0);
        ensure!(answers.iter().all(is_labelled), "a Pod lacks a label of {mutator:?}");
        report.row(format_args!("10 × {mutator:?}, usual Pod"), cost, "no policy", usual[0].bare);
    }
    Ok(())
}

async fn create(cluster: &TestCluster, pod: &Bytes) -> Result<Bytes> {
    let request = http::Request::post("/api/v1/namespaces/default/pods?dryRun=All");
    let request = request.header("content-type", "application/json").body(Body::from(pod.clone()))?;
    Ok(cluster.admin().client().send(request).await?.into_body().collect_bytes().await?)
}

/// Each answer is a Pod or a Status.
async fn send(cluster: &TestCluster, bodies: &[Bytes], clients: usize) -> Result<(Cost, Vec<Value>)> {
    let usage = || {
        let controller = cluster.controller().usage();
        Usage { cpu: controller.cpu + cluster.api_server_usage().cpu, ..controller }
    };
    let (cost, answers) = measure::requests(usage, clients, bodies, async |pod| create(cluster, pod).await).await?;
    Ok((cost, answers.iter().map(|answer| serde_json::from_slice(answer)).collect::<Result<_, _>>()?))
}

fn is_denial(answer: &Value) -> bool {
    answer["kind"] == "Status"
}

fn verdicts(answers: &[Value]) -> Vec<Verdict> {
    let verdict = |answer: &Value| {
        let message = answer["message"].as_str();
        Verdict::of(message.map(|all| all.split_once("denied the request: ").map_or(all, |(_, denial)| denial)))
    };
    answers.iter().map(verdict).collect()
}

/// Sends each load while `documents` are in force, which `shows` in the answer for a faulty Pod.
async fn in_force(
    cluster: &TestCluster,
    documents: &[Value],
    loads: &[Load],
    shows: impl Fn(&Value) -> bool,
) -> Result<Vec<(Cost, Vec<Value>)>> {
    let is_in_force = async || {
        let answer = create(cluster, &loads[0].bodies[0]).await.expect("the API server answers");
        shows(&serde_json::from_slice(&answer).expect("it answers in JSON"))
    };
    install(cluster, documents).await?;
    wait("the policies to be in force", &is_in_force).await;
    // The API server takes up its own policies once a second, and says nothing when it has them all.
    cluster.audit().settled(std::time::Duration::from_secs(2)).await;
    let mut results = Vec::new();
    for load in loads {
        results.push(send(cluster, &load.bodies, load.clients).await?);
    }
    for document in documents.iter().rev().filter(|document| document["kind"] != "ConstraintTemplate") {
        cluster
            .admin()
            .delete(text(document, "/apiVersion"), text(document, "/kind"), text(document, "/metadata/name"))
            .await?;
    }
    wait("the policies to be gone", async || !is_in_force().await).await;
    Ok(results)
}

/// Applies `documents` and waits until witgate's are ready. A `source.file` is uploaded as a module.
pub(crate) async fn install(cluster: &TestCluster, documents: &[Value]) -> Result<()> {
    let (admin, mut stored) = (cluster.admin(), Vec::new());
    for mut document in documents.iter().cloned() {
        if let Some(module) = document["spec"]["source"]["file"].as_str().and_then(|file| file.strip_suffix(".wasm")) {
            store(admin, witgate_api::model::Owner::Cluster, module, &witgate_test_guests::bytes(module)).await;
            document["spec"]["source"] = json!({"module": module});
        }
        // A Constraint's kind is served a moment after its template is stored.
        stored.push(wait("it to be admitted", async || admin.apply(&document).await).await);
    }
    for object in stored.iter().filter(|object| object["apiVersion"] != REGISTRATION) {
        cluster.ready(object).await;
    }
    Ok(())
}

/// ValidatingAdmissionPolicies and their bindings, with the parameters written into a variable.
fn as_native_policies(policies: &Policies) -> Vec<Value> {
    let pair = |(name, parameters, source): (&str, &Value, &Value)| {
        let fields = parameters.as_object().into_iter().flatten().map(|(key, value)| format!("'{key}': dyn({value})"));
        let given = [
            json!({"name": "anyObject", "expression": "object"}),
            json!({"name": "params", "expression": format!("dyn({{{}}})", Vec::from_iter(fields).join(", "))}),
        ];
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
        let variables = Vec::from_iter(given.iter().chain(items(&source["variables"])));
        let policy =
            with(source.clone(), json!({"variables": variables, "matchConstraints": {"resourceRules": [rule]}}));
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)].map(
            |(kind, spec)| json!({"apiVersion": REGISTRATION, "kind": kind, "metadata": {"name": name}, "spec": spec}),
        )
    };
    policies.cel().flat_map(pair).collect()
}
