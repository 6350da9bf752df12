//! The list of verbs.

mod build;
mod completions;
mod controller;
mod decisions;
mod diff;
mod expand;
mod export;
mod inspect;
mod migrate;
mod new;
mod push;
mod render;
mod replay;
mod serve;
mod status;
mod test;
mod verify;

use std::process::ExitCode;

pub(crate) use build::{default_output, packaged_text};

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    // Authoring.
    /// Starts a project for a policy or a template, with a passing suite
    New(new::Args),
    /// Makes a component of a project or a source, for the cluster and for `wasmtime run`
    Build(build::Args),
    /// Shows what a component does
    Inspect(inspect::Args),
    /// The child process in which witgate compiles an untrusted component.
    #[command(hide = true)]
    CompileComponent,

    // Evaluating files.
    /// Judges the objects in files by the policies in them
    Test(test::Args),
    /// Runs suites of test cases for policies and templates
    Verify(verify::Args),
    /// Prints the objects that templates generate for the subjects in files
    Render(render::Args),
    /// Prints the objects that ExpansionTemplates make of the workloads in files
    Expand(expand::Args),
    // Serving.
    /// Runs witgate in a cluster, as the chart's Deployment does
    Controller(Box<controller::Args>),
    Serve(serve::Args),

    // Working with a cluster's policies.
    /// Lists the policies and templates that are failing, fought over, paused, slow or denying
    Status(status::Args),
    /// Stores a component in the cluster, as a module for policies and templates
    Push(push::Args),
    /// Lists a namespace's recent denials, warnings and guest log lines, from all replicas
    Decisions(decisions::Args),
    /// Runs a recorded decision again on this machine
    ///
    /// The guest gets the same request, lookups, clock and randomness, under the controller's limits. Exits with 0 if
    /// the verdict is the recorded one, and with 1 if it differs.
    Replay(replay::Args),
    /// Writes a cluster's policies, modules and the data that they read as files, for `test`
    Export(export::Args),
    // Working with a cluster's templates.
    /// Shows what templates would create, change or delete in the cluster, and why
    Diff(diff::Args),
    // Moving over.
    /// Checks for leaving Gatekeeper or namespace-configuration-operator
    #[command(subcommand)]
    Migrate(migrate::Verb),
    /// Prints a script that makes a shell complete witgate's verbs and flags
    Completions(completions::Args),
}

impl Verb {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            // Authoring.
            Self::New(args) => new::run(args),
            Self::Build(args) => block_on(build::run(args)),
            Self::Inspect(args) => block_on(inspect::run(args)),
            Self::CompileComponent => Ok(witgate_sandbox::compile_child()),

            // Evaluating files.
            Self::Test(args) => block_on(test::run(args)),
            Self::Verify(args) => block_on(verify::run(args)),
            Self::Render(args) => block_on(render::run(args)),
            Self::Expand(args) => block_on(expand::run(args)),
            // Serving.
            Self::Controller(args) => block_on(controller::run(*args)),

            Self::Serve(args) => block_on(serve::run(args)),
            // Working with a cluster's policies.
            Self::Status(args) => block_on(status::run(args)),
            Self::Push(args) => block_on(push::run(args)),
            Self::Decisions(args) => block_on(decisions::run(args)),
            Self::Replay(args) => block_on(replay::run(args)),
            Self::Export(args) => block_on(export::run(args)),
            // Working with a cluster's templates.
            Self::Diff(args) => block_on(diff::run(args)),
            // Moving over.
            Self::Migrate(verb) => block_on(migrate::run(verb)),
            Self::Completions(args) => completions::run(&args),
        }
    }
}

fn block_on(verb: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(verb);
    // A read of standard input or a compilation may still be blocked, and nothing needs its result.
    runtime.shutdown_background();
    result
}
