//! The benchmarks. Each section prints a table, with a peer or a baseline from the same run beside every job.
//!
//! The arguments name the sections to run. The run fails if two sides answer differently, if a target is missed, or if
//! time or memory grows faster than the job. `docs/reference/performance.md` lists the variables that change sizes.

mod audit;
mod claims;
mod cli;
mod crowd;
mod decision_log;
mod file_lookups;
mod images;
mod inventory;
mod kit;
mod lookups;
mod mutators;
mod rego_tests;
mod render;
mod report;
mod serve;
mod soak;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../admission/support.rs"]
mod support;
mod templates;
mod tenants;
mod upload;
mod webhook;

use std::{env, panic::AssertUnwindSafe, time::Instant};

use anyhow::{Result, bail, ensure};
use futures::{FutureExt, future::LocalBoxFuture};
use kit::Report;

type Section = fn(&mut Report) -> LocalBoxFuture<'_, Result<()>>;

const SECTIONS: [(&str, Section); 19] = [
    ("serve", |report| serve::run(report).boxed_local()),
    ("crowd", |report| crowd::run(report).boxed_local()),
    ("decision-log", |report| decision_log::run(report).boxed_local()),
    ("mutators", |report| mutators::run(report).boxed_local()),
    ("cli", |report| cli::run(report).boxed_local()),
    ("rego-tests", |report| async { rego_tests::run(report) }.boxed_local()),
    ("render", |report| render::run(report).boxed_local()),
    ("file-lookups", |report| async { file_lookups::run(report) }.boxed_local()),
    ("webhook", |report| webhook::run(report).boxed_local()),
    ("upload", |report| upload::run(report).boxed_local()),
    ("tenants", |report| tenants::run(report).boxed_local()),
    ("inventory", |report| inventory::run(report).boxed_local()),
    ("lookups", |report| lookups::run(report).boxed_local()),
    ("images", |report| images::run(report).boxed_local()),
    ("claims", |report| claims::run(report).boxed_local()),
    ("audit", |report| audit::run(report).boxed_local()),
    ("report", |report| report::run(report).boxed_local()),
    ("templates", |report| templates::run(report).boxed_local()),
    (ON_REQUEST, |report| soak::run(report).boxed_local()),
];
const ON_REQUEST: &str = "soak";

// One thread, so that the client leaves the other cores to what it measures.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let wanted: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let names = SECTIONS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        bail!("there is no section {unknown}; the sections are {}", names.join(", "));
    }
    let is_wanted =
        |name| if wanted.is_empty() { name != ON_REQUEST } else { wanted.iter().any(|section| section == name) };
    println!("SEED={}", kit::seed());
    let mut report = Report::default();
    for (name, section) in SECTIONS.into_iter().filter(|(name, _)| is_wanted(*name)) {
        let start = Instant::now();
        report.begin(name);
        match AssertUnwindSafe(section(&mut report)).catch_unwind().await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => report.miss(format_args!("{error:#}")),
            Err(_) => report.miss("it stopped at a panic"),
        }
        report.end(start.elapsed());
    }
    ensure!(report.misses().is_empty(), "missed:\n{}", report.misses().join("\n"));
    Ok(())
}
