//! `witgate test`, `verify` and `expand`, from the start of the process to its end.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_tests::{items, text};

use crate::{
    kit::{Cost, Engine, Folder, Link, Policies, Report, Shape, Verdict, compare, measure, setting},
    mutators::{Mutator, label},
    support::{admission_review, with},
};

/// `gator test` was measured to take this many times the CPU that OPA's server needs for the same Pods.
const GATOR: f64 = 2.3;
/// What `gator test` was measured to take for one small file.
const GATOR_SMALL_FILE: Duration = Duration::from_millis(42);
/// Room for its YAML and its JSON, and not for a tree.
const MEMORY_OF_A_POD: u64 = 32 << 10;
const LARGE_FILE: usize = 40 << 20;
const MEMORY_FOR_LARGE_FILE: u64 = 1 << 30;
/// What printing may add to the CPU time, for each byte.
const PRINTING: Duration = Duration::from_nanos(2);
const OPA_EVAL: &str = "eval --v0-compatible --format=raw --data=rego --input=input.yaml data.bench.answer";

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let count = setting("FILE_PODS", 500);
    small_file(report)?;
    for policies in Policies::all()?.into_iter().chain([Policies::on_images()]) {
        many_pods(report, &policies, count).await?;
    }
    many_policies(report).await?;
    large_files(report)?;
    many_violations(report)?;
    let (small, large) = (verify(report, count / 10).await?, verify(report, count).await?);
    report.tenfold("verify", small, large);
    let (small, large) = (expand(report, count / 5)?, expand(report, count * 2)?);
    report.tenfold("expand", small, large);
    Ok(())
}

/// The cost of judging all of `documents`, and the verdict on each of `pods`.
fn test(policies: &Policies, engine: Engine, documents: &[Value], pods: &[Value]) -> Result<(Cost, Vec<Verdict>)> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Violation {
        msg: String,
        constraint: Named,
        violating_object: Named,
    }
    #[derive(Deserialize)]
    struct Named {
        metadata: Value,
    }
    let folder = Folder::new()?;
    folder.write_yaml("policies.yaml", &policies.documents(engine))?;
    folder.write_yaml("pods.yaml", documents)?;
    let (cost, printed) = measure::command(folder.witgate("test -f policies.yaml -f pods.yaml -o json"), 1)?;
    let mut lines = HashMap::<_, Vec<_>>::new();
    for Violation { msg, constraint, violating_object } in serde_json::from_str::<Vec<_>>(&printed)? {
        let line = format!("[{}] {msg}", text(&constraint.metadata, "/name"));
        lines.entry(text(&violating_object.metadata, "/name").to_owned()).or_default().push(line);
    }
    let verdict = |pod| Verdict::of(lines.get(text(pod, "/metadata/name")).into_iter().flatten().map(String::as_str));
    Ok((cost, pods.iter().map(verdict).collect()))
}

fn opa_eval(modules: &[String], input: Value) -> Result<(Cost, Value)> {
    let folder = Folder::new()?;
    for (number, module) in modules.iter().enumerate() {
        folder.write(&format!("rego/{number}.rego"), module)?;
    }
    folder.write_yaml("input.yaml", &[input])?;
    let (cost, printed) = measure::command(folder.command("opa", OPA_EVAL), 0)?;
    Ok((cost, printed.parse()?))
}

/// What a server needs for `count` requests.
fn times(each: Cost, count: usize) -> Cost {
    Cost { cpu: each.cpu.mul_f64(count as f64), peak: each.peak, ..Cost::default() }
}

fn small_file(report: &mut Report) -> Result<()> {
    let policies = Policies::on_images();
    let pods = policies.pods(Shape::Usual).first(1);
    let (opa_cost, lines) = opa_eval(&policies.for_opa(), admission_review(&pods[0], "default"))?;
    // An allow is added to each side, since a comparison wants both kinds of verdict.
    let expected = [Verdict::of(items(&lines).filter_map(Value::as_str)), Verdict::default()];
    for engine in [Engine::Rego, Engine::Cel, Engine::Rust] {
        let (cost, mut verdicts) = test(&policies, engine, &pods, &pods)?;
        verdicts.push(Verdict::default());
        compare(engine, &verdicts, &expected)?;
        let job = format!("`test`, {engine}, 1 policy, 1 Pod");
        report.row(&job, cost, "`opa eval`", opa_cost);
        report.require(cost.time <= GATOR_SMALL_FILE, format_args!("{job}: the target is {GATOR_SMALL_FILE:?}"));
    }
    Ok(())
}

async fn many_pods(report: &mut Report, policies: &Policies, count: usize) -> Result<()> {
    let all = policies.pods(Shape::Usual).first(10 * count);
    let pods = &all[..count];
    let (each, expected) = policies.ask_opa(pods, Link::PLAIN).await?;
    for &engine in policies.engines {
        let job = |count| format!("`test`, {engine}, {}, {count} Pods", policies.name);
        let (cost, verdicts) = test(policies, engine, pods, pods)?;
        compare(engine, &verdicts, &expected)?;
        report.row(job(count), cost, "OPA's server", times(each, count));
        // The factor for gator comes from the library. Where that is not at hand, Rego stands in for it.
        if engine == Engine::Rego || policies.is_library() {
            let lead = times(each, count).cpu.mul_f64(GATOR).div_duration_f64(cost.time);
            report.note(format_args!("{}: {lead:.0} times as fast as gator is reckoned to be.", job(count)));
            report.require(lead >= 10.0, format_args!("{}: the target is 10 times as fast as gator", job(count)));
        }
        let list = [json!({"apiVersion": "v1", "kind": "List", "items": all})];
        let as_list = (engine == Engine::Rego && policies.name == "own").then_some((" in a List", &list[..]));
        for (form, documents) in [("", &all[..])].into_iter().chain(as_list) {
            let (large, verdicts) = test(policies, engine, documents, pods)?;
            compare(engine, &verdicts, &expected)?;
            report.row(job(all.len()) + form, large, format_args!("{count} Pods"), cost);
            report.tenfold(job(all.len()) + form, cost, large);
            let for_each = large.peak.saturating_sub(cost.peak) / (all.len() - count) as u64;
            report.require(
                for_each < MEMORY_OF_A_POD,
                format_args!("{}: a Pod takes {for_each} bytes", job(all.len()) + form),
            );
        }
    }
    Ok(())
}

async fn many_policies(report: &mut Report) -> Result<()> {
    let (pods, mut costs) = (Policies::own().pods(Shape::Usual).first(18), Vec::new());
    for policies in [100, 1000].map(|count| Policies::own().cycled(count)) {
        let (each, expected) = policies.ask_opa(&pods, Link::PLAIN).await?;
        let (cost, verdicts) = test(&policies, Engine::Rego, &pods, &pods)?;
        compare(Engine::Rego, &verdicts, &expected)?;
        let job = format_args!("`test`, Rego, {} policies, {} Pods", policies.count(), pods.len());
        report.row(job, cost, "OPA's server", times(each, pods.len()));
        costs.push(cost);
    }
    report.tenfold("`test`, 1000 policies", costs[0], costs[1]);
    Ok(())
}

/// A folder whose policy objects to every container.
fn folder_against_containers() -> Result<Folder> {
    let rego = r#"package p violation[{"msg": c.name}] { c := input.review.object.spec.containers[_] }"#;
    let spec = json!({"match": {"kinds": [{"apiGroups": [""], "kinds": ["Pod"]}]}, "source": {"rego": rego}});
    let policy = json!({"apiVersion": "witgate.dev/v1alpha1", "kind": "ClusterWasmPolicy", "metadata": {"name": "p"}});
    let folder = Folder::new()?;
    folder.write_yaml("policy.yaml", &[with(policy, json!({"spec": spec}))])?;
    Ok(folder)
}

/// The shapes that take the most memory for their size.
fn large_files(report: &mut Report) -> Result<()> {
    let maps = |count| format!(r#","spec":[{}1]"#, r#"{"a":1},"#.repeat(count));
    let (list, yaml_list) = ([r#"{"items":["#, ",", r#"],"kind":"List"}"#], ["kind: List\nitems:\n- ", "\n- ", "\n"]);
    let (one, one_yaml) = (
        [r#"{"apiVersion":"v1","kind":"Item","spec":["#, ",", "]}"],
        ["apiVersion: v1\nkind: Item\nspec:\n- ", "\n- ", "\n"],
    );
    let item = |rest: &str| format!(r#"{{"apiVersion":"v1","kind":"Item","metadata":{{"name":"NUMBER"}}{rest}}}"#);
    // Each has the text before, between and after its parts, and a part.
    let shapes = [
        ("tiny JSON objects", ["", "\n", ""], item("")),
        ("tiny objects in a JSON List", list, item("")),
        ("small maps in a JSON List", list, item(&maps(100))),
        ("small maps in a YAML List", yaml_list, item(&maps(100))),
        ("small maps in YAML documents", ["", "\n---\n", ""], item(&maps(100))),
        ("small maps in one JSON object", one, r#"{"a":1}"#.to_owned()),
        ("small maps in one YAML object", one_yaml, "a: 1".to_owned()),
    ];
    let folder = folder_against_containers()?;
    for (shape, [before, between, after], part) in shapes {
        let object = |number| part.replace("NUMBER", &format!("{number:06}"));
        let cost = |size: usize, flags: &str| {
            let count = size.div_ceil(part.len() + between.len());
            let others: String = (1..count).map(|number| between.to_owned() + &object(number)).collect();
            folder.write("large.yaml", [before, &object(0), &others, after].concat())?;
            let command = folder.witgate(&format!("test -f policy.yaml -f large.yaml{flags}"));
            measure::command(command, 0).map(|(cost, _)| cost)
        };
        // JUnit has the line of every object.
        for flags in ["", " -o junit"] {
            let job = format!("`test{flags}`, {} MiB, {shape}", LARGE_FILE >> 20);
            let (small, large) = (cost(LARGE_FILE / 10, flags)?, cost(LARGE_FILE, flags)?);
            report.row(&job, large, "a tenth", small);
            report.tenfold(&job, small, large);
            report.require(large.peak <= MEMORY_FOR_LARGE_FILE, format_args!("{job}: the target is 1 GiB"));
        }
    }
    Ok(())
}

/// One Pod with a violation for each container. In JSON and YAML each result repeats the Pod.
fn many_violations(report: &mut Report) -> Result<()> {
    let folder = folder_against_containers()?;
    for flags in ["", " -o json", " -o yaml", " -o sarif", " -o junit", " -o github"] {
        let cost = |count: usize| {
            let containers =
                Vec::from_iter((0..count).map(|number| json!({"name": format!("c{number}"), "image": "a"})));
            let spec = json!({"containers": containers});
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec});
            folder.write_yaml("pod.yaml", &[pod])?;
            let (cost, printed) =
                measure::command(folder.witgate(&format!("test -f policy.yaml -f pod.yaml{flags}")), 1)?;
            ensure!(printed.contains(&format!("c{}", count - 1)), "`test{flags}` leaves out a violation");
            Ok((cost, printed.len()))
        };
        let ((small, _), (large, printed)) = (cost(150)?, cost(1500)?);
        let job = format!("`test{flags}`, a violation for each of 1500 containers");
        report.row(&job, large, "150 containers", small);
        let allowed = small.cpu * 15 + PRINTING.mul_f64(printed as f64);
        report
            .require(large.cpu <= allowed, format_args!("{job}: the target is 15 times the CPU, apart from printing"));
        report.require(large.peak <= 2 * small.peak, format_args!("{job}: the memory grows with the output"));
    }
    Ok(())
}

/// A suite whose cases expect what OPA says.
async fn verify(report: &mut Report, count: usize) -> Result<Cost> {
    let (policies, folder) = (Policies::own(), Folder::new()?);
    let pods = policies.pods(Shape::Usual).first(count);
    let (each, expected) = policies.ask_opa(&pods, Link::PLAIN).await?;
    let mut cases = Vec::new();
    for (pod, Verdict(lines)) in pods.into_iter().zip(expected) {
        let file = format!("{}.yaml", text(&pod, "/metadata/name"));
        folder.write_yaml(&file, &[pod])?;
        cases.push(json!({"name": file, "object": file, "assertions": [{"violations": lines.len()}]}));
    }
    let tests = json!([{"name": "all", "policy": "policies.yaml", "cases": cases}]);
    folder.write_yaml("policies.yaml", &policies.documents(Engine::Rego))?;
    folder.write_yaml(
        "suite.yaml",
        &[json!({"apiVersion": "test.gatekeeper.sh/v1alpha1", "kind": "Suite", "tests": tests})],
    )?;
    let (cost, _) = measure::command(folder.witgate("verify suite.yaml"), 0)?;
    report.row(format_args!("`verify`, Rego, own, {count} cases"), cost, "OPA's server", times(each, count));
    Ok(cost)
}

/// Deployments become Pods, which ten mutators label.
fn expand(report: &mut Report, count: usize) -> Result<Cost> {
    let deployment = |pod: Value| {
        let template = json!({"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"]});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": pod["metadata"], "spec": {"template": template}})
    };
    let deployments: Vec<_> = Policies::own().pods(Shape::Usual).take(count).map(deployment).collect();
    let expansion = json!({
        "apiVersion": "expansion.gatekeeper.sh/v1beta1",
        "kind": "ExpansionTemplate",
        "metadata": {"name": "pods"},
        "spec": {
            "applyTo": [{"groups": ["apps"], "versions": ["v1"], "kinds": ["Deployment"]}],
            "templateSource": "spec.template",
            "generatedGVK": {"version": "v1", "kind": "Pod"},
        },
    });
    let folder = Folder::new()?;
    folder.write_yaml("rules.yaml", &[Mutator::AssignMetadata.documents(10), vec![expansion]].concat())?;
    folder.write_yaml("deployments.yaml", &deployments)?;
    let (cost, printed) =
        measure::command(folder.witgate("expand -n rules.yaml -n deployments.yaml --format json"), 0)?;

    let labels = (0..10).fold(json!({}), |labels, number| with(labels, json!({label(number): "set"})));
    let added = json!({"metadata": {"labels": labels}});
    let rule = format!("package bench\nanswer := [object.union({added}, own.spec.template) | own := input[_]]");
    let (opa_cost, expected) = opa_eval(&[rule], deployments.into())?;
    let children = serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<Vec<Value>, _>>()?;
    let [expanded, expected] = [children.iter().collect::<Vec<_>>(), items(&expected).collect()].map(|pods| {
        let mut parts = Vec::from_iter(pods.iter().map(|pod| format!("{}{}", pod["metadata"]["labels"], pod["spec"])));
        parts.sort();
        parts
    });
    ensure!(expanded.len() == count && expanded == expected, "`expand` and OPA make different Pods");
    report.row(format_args!("`expand`, 10 mutators, {count} Deployments"), cost, "`opa eval`", opa_cost);
    Ok(cost)
}
