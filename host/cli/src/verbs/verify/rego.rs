//! Rego's own unit tests, as `opa test` runs them.
//!
//! `files` finds the modules and the data, and `programs` decides which modules are compiled together. Only the engine
//! reads Rego, so even that decision rests on what the engine says of each module.

mod coverage;
mod data;
mod files;
mod programs;
mod results;
mod runner;

use std::path::PathBuf;

use anyhow::{Context, ensure};
pub(super) use files::Files;
use programs::Modules;
use rayon::prelude::*;
use regex::Regex;
pub(super) use results::{ERROR_RULE, Results};
use runner::Runner;

use super::Filter;
use crate::{options::SandboxOptions, terminal::Progress};

/// A test gets as long as in `opa test`, and one call lists all tests of a repository. `--limit` still wins.
const LIMITS: [&str; 2] = ["call-time=5s", "output=64Mi"];

#[derive(clap::Args)]
#[command(next_help_heading = "Rego tests")]
pub(super) struct Flags {
    /// Show which lines of the Rego files no test runs
    #[arg(short, long)]
    coverage: bool,
    /// Fail if the tests run less than this share of the lines. Implies --coverage
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    threshold: Option<f64>,
    /// Leave out the Rego and data files, and the directories, with this name. It may have * and ?. May be repeated
    #[arg(long, value_name = "NAME", value_parser = name_pattern)]
    ignore: Vec<Regex>,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..=100.0).contains(number)).ok_or("expected a number from 0 to 100")
}

fn name_pattern(text: &str) -> Result<Regex, regex::Error> {
    Regex::new(&format!("^{}$", regex::escape(text).replace(r"\*", ".*").replace(r"\?", ".")))
}

impl Flags {
    /// The Rego and data files at `paths`. `has_suites` says whether the paths also hold a Suite.
    pub(super) fn find(&self, paths: &[PathBuf], has_suites: bool) -> anyhow::Result<Files> {
        Files::find(paths, has_suites, &self.ignore)
    }

    /// Runs the tests that `filter` selects, on all cores. None if the files hold no test.
    pub(super) fn run(
        &self,
        files: Files,
        filter: &Filter,
        options: &SandboxOptions,
    ) -> anyhow::Result<Option<Results>> {
        let covers = self.coverage || self.threshold.is_some();
        let results = if files.modules.is_empty() { None } else { run(files, filter, covers, options)? };
        ensure!(results.is_some() || !covers, "--coverage and --threshold are for Rego tests, and there are none");
        Ok(results.map(|results| Results { threshold: self.threshold, ..results }))
    }
}

fn run(files: Files, filter: &Filter, covers: bool, options: &SandboxOptions) -> anyhow::Result<Option<Results>> {
    let sandbox = options.sandbox_with(LIMITS)?;
    let image = witgate_embedded::ENGINES.iter().find(|image| image.name == "rego");
    let engine = sandbox.engine(image.context("this build has no Rego engine")?)?;
    let threads = rayon::ThreadPoolBuilder::new().stack_size(sandbox.thread_stack_size()).build()?;
    threads.install(|| {
        let modules = Modules::read(&files, &engine, sandbox.limits());
        if !modules.all.iter().any(|module| module.has_tests_to_run) {
            return Ok(None);
        }
        let programs = modules.programs(files.is_by_folder, covers);
        let progress = Progress::new("Testing Rego", Some(programs.len()));
        let runner =
            Runner { engine: &engine, limits: sandbox.limits(), files: &files, modules: &modules, filter, covers };
        let ran = programs.par_iter().map(|program| runner.run(program)).inspect(|_| progress.advance(1));
        Ok(Some(Results::of(ran.collect(), &modules, files.is_by_folder, covers)))
    })
}
