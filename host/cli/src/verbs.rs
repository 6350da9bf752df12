//! The list of verbs.

mod build;
mod capabilities;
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
mod report;
mod serve;
mod status;
mod test;
mod verify;

use std::process::{ExitCode, Termination};

use crate::reports::annotate_error;

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    /// Creates a project for a policy or a template, with tests that pass
    New(new::Args),
    /// Builds a component from a project or a source file, for the cluster and for `wasmtime run`
    Build(build::Args),
    /// Shows what a component does, or lists the built-in library
    Inspect(inspect::Args),
    /// The child process in which witgate compiles an untrusted component.
    #[command(hide = true)]
    CompileComponent,
    /// Checks objects against policies. It reads both from files, and needs no cluster
    Test(test::Args),
    /// Runs suites of test cases for policies and templates, and Rego's unit tests
    Verify(verify::Args),
    /// Prints the builtins of witgate's Rego as a capabilities file, for `opa check`, Regal and editors
    Capabilities(capabilities::Args),
    /// Prints the objects that templates generate. It reads the templates and their subjects from files
    Render(render::Args),
    /// Prints the objects that ExpansionTemplates generate from the workloads in files
    Expand(expand::Args),
    /// Runs witgate in a cluster. The chart's Deployment uses this command
    Controller(Box<controller::Args>),
    /// Runs the webhook with policies from files. It answers AdmissionReviews on /validate and /mutate
    Serve(serve::Args),
    /// Lists what is failing, in conflict, paused, slow or denying, and the policies that apply to a namespace
    Status(status::Args),
    /// Shows which workloads break which policies, from audit's results
    ///
    /// It reads with your own rights, and says so if its answer is incomplete. With -f, it checks the cluster's objects
    /// on this machine, against policies that are not applied.
    Report(report::Args),
    /// Uploads a component to the cluster as a module, or to a registry
    Push(push::Args),
    /// Lists or follows the recent denials, warnings, patches and policy log lines, from all replicas
    Decisions(decisions::Args),
    /// Runs a recorded decision again on this machine
    ///
    /// The policy gets the same request, lookup results, time and random numbers, and the controller's limits. Exits
    /// with 0 if the verdict is the same as the recorded one, and with 1 if it differs.
    Replay(replay::Args),
    /// Saves a cluster's policies, its modules and the objects that they read as files, for `witgate test`
    Export(export::Args),
    /// Shows what templates would create, change or delete in the cluster, and why
    Diff(diff::Args),
    /// Helps you move from Gatekeeper or namespace-configuration-operator to witgate
    #[command(subcommand)]
    Migrate(migrate::Verb),
    /// Prints a shell script that completes witgate's commands and flags
    Completions(completions::Args),
}

impl Verb {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::New(args) => new::run(args).map(Termination::report),
            Self::Build(args) => block_on(build::run(args)),
            Self::Inspect(args) => block_on(inspect::run(args)),
            Self::CompileComponent => Ok(witgate_sandbox::compile_child()),
            Self::Test(args) => annotate_error(args.output, block_on(test::run(args))),
            Self::Verify(args) => annotate_error(args.output, block_on(verify::run(args))),
            Self::Capabilities(args) => capabilities::run(args).map(Termination::report),
            Self::Render(args) => block_on(render::run(args)),
            Self::Expand(args) => block_on(expand::run(args)),
            Self::Controller(args) => block_on(controller::run(*args)),
            Self::Serve(args) => block_on(serve::run(args)),
            Self::Status(args) => block_on(status::run(args)),
            Self::Report(args) => block_on(report::run(args)),
            Self::Push(args) => block_on(push::run(args)),
            Self::Decisions(args) => block_on(decisions::run(args)),
            Self::Replay(args) => block_on(replay::run(args)),
            Self::Export(args) => block_on(export::run(args)),
            Self::Diff(args) => block_on(diff::run(args)),
            Self::Migrate(verb) => block_on(migrate::run(verb)),
            Self::Completions(args) => completions::run(&args).map(Termination::report),
        }
    }
}

fn block_on<T: Termination>(verb: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(verb);
    // A read of standard input or a compilation may still be blocked, and nothing needs its result.
    runtime.shutdown_background();
    result.map(Termination::report)
}
