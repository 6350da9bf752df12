//! Types the commands of a page into one shell.

use std::{env, fmt::Write, fs, path::Path};

use regex::Regex;
use tokio::process::Command;
use witgate_tests::{Step, User, run, witgate_binary};
use witgate_toolchain::script::nested;

/// A shell in `dir` with witgate on its PATH. Dependencies are built, and modules compiled, where the guests' are.
pub(crate) fn bash(dir: &Path, user: Option<&User>) -> Command {
    let mut command = user.map_or_else(|| Command::new("bash"), |user| user.command("bash"));
    let (shared, binary) = (witgate_test_guests::target_dir(), witgate_binary());
    let path = format!("{}:{}", binary.parent().unwrap().display(), env::var("PATH").unwrap());
    nested(command.as_std_mut(), shared);
    command.current_dir(dir).env("PATH", path).env("WITGATE_CACHE_DIR", shared.join("cache"));
    command.envs([("npm_config_prefer_offline", "true"), ("npm_config_audit", "false")]);
    command
}

/// Each command must succeed, or exit with 1 if its comment says so, and print the lines shown for it in that order.
/// `…` in those stands for any text. Gives what each printed.
pub(crate) async fn follow(mut bash: Command, steps: &[Step]) -> Vec<String> {
    let outputs = tempfile::tempdir().unwrap();
    let mut script = "set -o pipefail\n".to_owned();
    for (index, Step { command, .. }) in steps.iter().enumerate() {
        let code = u8::from(command.contains("# exits with 1"));
        writeln!(script, "{{ {command}\n}} &> \"$1/{index}\"").unwrap();
        writeln!(script, "code=$?; ((code == {code})) || {{ echo -n \"{index} $code\"; exit; }}").unwrap();
    }
    let stopped = run(bash.args(["-c", &script, "bash"]).arg(outputs.path())).await.success();
    let output = |index: usize| fs::read_to_string(outputs.path().join(index.to_string())).unwrap();
    if let Some((index, code)) = stopped.split_once(' ') {
        let index = index.parse::<usize>().unwrap();
        panic!("`{}` ended with {code}:\n{}", steps[index].command, output(index));
    }

    let outputs: Vec<_> = (0..steps.len()).map(output).collect();
    for (step, output) in steps.iter().zip(&outputs) {
        let mut lines = output.lines();
        for shown in &step.shown {
            let pattern = Regex::new(&format!("^{}$", regex::escape(shown).replace('…', ".*"))).unwrap();
            assert!(lines.any(|line| pattern.is_match(line)), "`{}` did not print {shown:?}:\n{output}", step.command);
        }
        assert!(!output.contains("warning: unused"), "{output}");
    }
    outputs
}

/// Follows the text of a `console` block.
pub(crate) async fn console(bash: Command, block: &str) -> Vec<String> {
    let lines: Vec<_> = block.trim().lines().map(str::trim_start).collect();
    follow(bash, &witgate_tests::steps(&format!("```console\n{}\n```", lines.join("\n")))).await
}
