//! `witgate serve` with up to 1,000 policies, which all match or do not. It draws the plot of the manual.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{
    kit::{
        Engine, Link, Policies, Report, Server, Shape, compare,
        plot::{self, Curve},
    },
    support::kinds,
};

const COUNTS: [usize; 7] = [1, 3, 10, 32, 100, 320, 1000];
const PODS: usize = 18;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let mut curves = matching(report, &Policies::own()).await?;
    curves.extend(matching(report, &Policies::on_images()).await?.pop());
    curves.push(missing(report).await?);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("latency.svg");
    plot::draw(&path, &curves)?;
    report.note(format_args!("The plot is {}.", path.display()));
    Ok(())
}

/// OPA's curve, then that of each engine.
async fn matching(report: &mut Report, all: &Policies) -> Result<Vec<Curve>> {
    let pods = all.pods(Shape::Usual).first(PODS);
    let (mut of_opa, mut of_engines) = (Vec::new(), vec![Vec::new(); all.engines.len()]);
    for count in COUNTS {
        let policies = all.cycled(count);
        let (opa_cost, expected) = policies.ask_opa(&pods, Link::PLAIN).await?;
        of_opa.push((count, opa_cost.time));
        for (&engine, costs) in all.engines.iter().zip(&mut of_engines) {
            let (cost, verdicts) = policies.ask_serve(engine, &pods, Link::PLAIN).await?;
            compare(engine, &verdicts, &expected)?;
            if let Some(&(_, tenth)) = costs.iter().find(|(earlier, _)| 10 * earlier == count) {
                let job = format!("{engine}, {count} policies");
                report.tenfold(&job, tenth, cost);
                if count >= 100 && count != 320 {
                    let ratio = report.row(&job, cost, "OPA", opa_cost);
                    report.require(ratio >= 2.0, format_args!("{job}: the target is half of OPA's CPU"));
                }
            }
            costs.push((count, cost));
        }
    }
    let curves = all.engines.iter().zip(of_engines).map(|(engine, costs)| Curve {
        name: format!("witgate, {engine}"),
        points: costs.into_iter().map(|(count, cost)| (count, cost.time)).collect(),
    });
    Ok([Curve { name: "OPA".to_owned(), points: of_opa }].into_iter().chain(curves).collect())
}

/// Only the first policy matches. The others miss in each of the ways in which one can.
async fn missing(report: &mut Report) -> Result<Curve> {
    let miss = |number: usize| {
        let name = format!("other-{number}");
        let matches = match number % 4 {
            _ if number == 0 => json!({}),
            0 => json!({"namespaces": [name]}),
            1 => json!({"labelSelector": {"matchLabels": {"app": name}}}),
            2 => kinds("", "Service"),
            _ => json!({"name": name}),
        };
        json!({"match": matches})
    };
    let (all, mut results) = (Policies::own(), Vec::new());
    let pods = all.pods(Shape::Usual).first(PODS);
    for count in COUNTS {
        let documents = all.cycled(count).with_specs(miss).documents(Engine::Rego);
        results.push(Server::witgate(&documents, "/validate", Link::PLAIN).await?.verdicts(&pods).await?);
    }
    let [(alone, expected), .., (crowded, _)] = &results[..] else { unreachable!("there are several counts") };
    ensure!(results.iter().all(|(_, verdicts)| verdicts == expected), "a policy that does not match had a say");
    let job = "Rego, 1 policy among 999 that do not match";
    report.row(job, *crowded, "it alone", *alone);
    report.flat(job, *alone, *crowded);
    let points = COUNTS.into_iter().zip(&results).map(|(count, (cost, _))| (count, cost.time)).collect();
    Ok(Curve { name: "witgate, Rego, only one matches".to_owned(), points })
}
