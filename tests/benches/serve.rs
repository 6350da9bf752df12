//! `witgate serve` beside `opa run --server`, on Pods of each size and over each kind of link.

use anyhow::Result;

use crate::kit::{Cost, Engine, Link, Policies, Report, Shape, compare, setting};

/// Each with a tenth of the requests of the one before.
const TENFOLD: [[(&str, Shape, usize); 2]; 2] = [
    [("10 containers", Shape::Containers(10), 120), ("100 containers", Shape::Containers(100), 12)],
    [("100 KB", Shape::Kilobytes(100), 30), ("1 MB", Shape::Kilobytes(1000), 3)],
];

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let count = setting("REQUESTS", 300);
    for policies in Policies::all()?.into_iter().chain([Policies::on_images()]) {
        let size = policies.pods(Shape::Usual).take(count).map(|pod| pod.to_string().len()).sum::<usize>() / count;
        report.note(format_args!("{}: {} policies, and usual Pods of {size} bytes.", policies.name, policies.count()));
        for (job, link) in [
            ("usual Pod", Link::PLAIN),
            ("TLS", Link { tls: true, clients: 1 }),
            ("TLS, 32 clients", Link { tls: true, clients: 32 }),
        ] {
            benchmark(report, &policies, (job, Shape::Usual, count), link).await?;
        }
        for [small, large] in TENFOLD {
            let before = benchmark(report, &policies, small, Link::PLAIN).await?;
            let after = benchmark(report, &policies, large, Link::PLAIN).await?;
            for ((engine, before), after) in policies.engines.iter().zip(before).zip(after) {
                report.tenfold(format_args!("{engine}, {}, {}", policies.name, large.0), before, after);
            }
        }
    }
    Ok(())
}

/// witgate's cost with each of the policies' engines.
async fn benchmark(
    report: &mut Report,
    policies: &Policies,
    (job, shape, count): (&str, Shape, usize),
    link: Link,
) -> Result<Vec<Cost>> {
    let pods = policies.pods(shape).first(count);
    let (of_opa, expected) = policies.ask_opa(&pods, link).await?;
    let mut costs = Vec::new();
    for &engine in policies.engines {
        let (cost, verdicts) = policies.ask_serve(engine, &pods, link).await?;
        compare(engine, &verdicts, &expected)?;
        let job = format!("{engine}, {}, {job}", policies.name);
        let least = match (engine, shape) {
            (Engine::Rego, Shape::Usual) if policies.is_library() => 10.0,
            (Engine::Rego, Shape::Usual) => 8.0,
            (Engine::Cel, Shape::Usual) => 4.0,
            _ => 2.0,
        };
        let ratio = report.row(&job, cost, "OPA", of_opa);
        report.require(ratio >= least, format_args!("{job}: the target is {least} times less CPU than OPA"));
        costs.push(cost);
    }
    Ok(costs)
}
