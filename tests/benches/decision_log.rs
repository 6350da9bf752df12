//! What the decision log adds to a request. `serve` logs with the controller's code.

use anyhow::{Result, ensure};

use crate::kit::{Cost, Engine, Link, Policies, Report, Server, Shape, setting};

/// The difference is smaller than one run's noise, so the sides take turns and the best run of each counts.
const RUNS: usize = 7;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let policies = Policies::own();
    let (documents, pods) =
        (policies.documents(Engine::Rego), policies.pods(Shape::Usual).first(setting("REQUESTS", 300)));
    let (_, verdicts) = policies.ask_serve(Engine::Rego, &pods, Link::PLAIN).await?;
    for (job, is_denied) in [("An allowed request", false), ("A flood of denied requests", true)] {
        let chosen = pods.iter().zip(&verdicts).filter(|(_, verdict)| verdict.denies() == is_denied);
        let chosen: Vec<_> = chosen.map(|(pod, _)| pod.clone()).collect();
        ensure!(!chosen.is_empty(), "{job}: there is no such Pod; raise REQUESTS");
        let mut best = [Cost::default(); 2];
        for _ in 0..RUNS {
            for (flags, best) in ["", "--no-decision-log"].into_iter().zip(&mut best) {
                let server = Server::witgate_with(flags, &documents, "/validate", Link::PLAIN).await?;
                let (cost, _) = server.verdicts(&chosen).await?;
                if best.cpu.is_zero() || cost.cpu < best.cpu {
                    *best = cost;
                }
            }
        }
        let ratio = report.row(job, best[0], "no decision log", best[1]);
        report.require(is_denied || ratio > 1.0 / 1.05, format_args!("{job}: the target is under 5% more CPU"));
    }
    Ok(())
}
