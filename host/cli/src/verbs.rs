//! The list of verbs.

mod expand;
mod render;
mod test;
mod verify;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    // Authoring.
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

    // Working with a cluster's policies.

    // Working with a cluster's templates.
}

impl Verb {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            // Authoring.
            Self::CompileComponent => Ok(witgate_sandbox::compile_child()),

            // Evaluating files.
            Self::Test(args) => block_on(test::run(args)),
            Self::Verify(args) => block_on(verify::run(args)),
            Self::Render(args) => block_on(render::run(args)),
            Self::Expand(args) => block_on(expand::run(args)),
            // Serving.

            // Working with a cluster's policies.

            // Working with a cluster's templates.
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
