//! Keeps the manual and the help in step with the command line.

use std::fmt::Write;

use clap::{Command, CommandFactory, Parser, error::ErrorKind};
use witgate_tests::{GENERATE, check_generated, pages, steps};

use crate::Cli;

/// The command and all its verbs, at any depth.
fn commands() -> Vec<Command> {
    fn collect(command: &Command, all: &mut Vec<Command>) {
        all.push(command.clone());
        let verbs = command.get_subcommands().filter(|verb| !verb.is_hide_set() && verb.get_name() != "help");
        verbs.for_each(|verb| collect(verb, all));
    }
    let (mut root, mut all) = (Cli::command(), Vec::new());
    root.build();
    collect(&root, &mut all);
    all
}

fn name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

/// Why clap refuses each call of witgate in a shell's command line.
fn refusals(line: &str) -> Vec<String> {
    let line = line.lines().next().unwrap_or_default().replace("$(witgate ", "; witgate ");
    let calls = line.split(['|', ';', '&']).filter(|call| call.trim_start().starts_with("witgate "));
    let refusal = |call: &str| {
        let words = shlex::split(call.trim_end().trim_end_matches(')')).unwrap_or_default();
        let error = Cli::try_parse_from(words.iter().take_while(|word| !word.starts_with(['<', '>']))).err()?;
        (error.kind() != ErrorKind::DisplayHelp).then(|| format!("`{}`: {error}", call.trim()))
    };
    calls.filter_map(refusal).collect()
}

#[test]
fn the_generated_reference_matches_the_help() {
    let mut page = format!("# Command reference\n\nThe `--help` of each verb, as `{GENERATE}` writes it here.\n");
    for command in commands() {
        let help = command.clone().term_width(120).mut_args(|flag| flag.hide_env_values(true)).render_long_help();
        let lines: Vec<_> = help.to_string().lines().map(|line| line.trim_end().to_owned()).collect();
        write!(page, "\n## {}\n\n```text\n{}\n```\n", name(&command), lines.join("\n")).unwrap();
    }
    check_generated("docs/reference/commands.md", &page);
}

#[test]
fn every_verb_has_examples_that_it_accepts() {
    for command in commands().iter().filter(|command| !command.has_subcommands() || name(command) == "witgate") {
        let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(examples.contains("Examples:") && examples.contains(name(command)), "{} has none", name(command));
        assert_eq!(examples.lines().flat_map(refusals).collect::<Vec<_>>(), [""; 0]);
    }
}

#[test]
fn every_call_of_witgate_in_the_manual_is_accepted() {
    assert_eq!(refusals("helm template . | witgate test --no-such-flag > out").len(), 1);
    for (path, text) in pages() {
        let refused: Vec<_> = steps(&text).iter().flat_map(|step| refusals(&step.command)).collect();
        assert!(refused.is_empty(), "{}:\n{}", path.display(), refused.join("\n"));
    }
}
