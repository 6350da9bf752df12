//! The list of verbs.

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    // Authoring.
    /// The child process in which witgate compiles an untrusted component.
    #[command(hide = true)]
    CompileComponent,

    // Evaluating files.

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
