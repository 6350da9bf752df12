//! The manual's pages, and the commands in them.

use std::{fs, path::PathBuf};

use crate::repository;

/// A command of a `sh` or `console` block.
#[derive(Debug)]
pub struct Step {
    /// With its continuation lines joined, and its here-document if it has one.
    pub command: String,
    /// The lines that a `console` block shows after it.
    pub shown: Vec<String>,
}

/// The path and text of the README and of each page under `docs/`.
pub fn pages() -> Vec<(PathBuf, String)> {
    let mut paths = vec![repository().join("README.md"), repository().join("docs")];
    let mut pages = Vec::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            let entries = fs::read_dir(&path).expect("a readable folder");
            paths.extend(entries.map(|entry| entry.expect("a readable folder").path()));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            let text = fs::read_to_string(&path).expect("a readable page");
            pages.push((path, text));
        }
    }
    pages
}

pub fn steps(page: &str) -> Vec<Step> {
    let (mut steps, mut block, mut lines) = (Vec::<Step>::new(), "", page.lines());
    while let Some(line) = lines.next() {
        let command = match (line.strip_prefix("```"), block, line.strip_prefix("$ ")) {
            (Some(language), ..) => {
                block = language;
                continue;
            }
            (_, "console", Some(command)) => command,
            (_, "console", None) => {
                steps.last_mut().expect("a command before its output").shown.push(line.to_owned());
                continue;
            }
            (_, "sh", _) if !line.is_empty() && !line.starts_with('#') => line,
            _ => continue,
        };
        let mut command = command.to_owned();
        while command.ends_with('\\') {
            command.pop();
            command += lines.next().expect("a continuation line");
        }
        if command.contains("<<") && command.contains("EOF") {
            command
                .extend(lines.by_ref().take_while(|line| *line != "EOF").chain(["EOF"]).flat_map(|line| ["\n", line]));
        }
        steps.push(Step { command, shown: Vec::new() });
    }
    steps
}
