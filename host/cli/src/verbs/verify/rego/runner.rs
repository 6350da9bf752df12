//! Runs one program's tests. After a test has broken a limit or trapped, the next gets a new instance.

use std::{
    fmt::Write,
    sync::Arc,
    time::{Instant, SystemTime},
};

use anyhow::anyhow;
use witgate_limits::Limits;
use witgate_manifest::File;
use witgate_sandbox::{
    CallError, Engine,
    rego_tests::{Clue, Line, LoadedTests, RegoTester, Test},
};

use super::{
    super::Filter,
    coverage::Lines,
    files::{Files, directory_of},
    programs::{Modules, Program, Reach},
    results::{CaseResult, TestResult, Verdict},
};

/// Characters of a source line in an explanation.
const SHOWN_LENGTH: usize = 200;

pub(super) struct Runner<'a> {
    pub(super) engine: &'a Engine,
    pub(super) limits: &'a Limits,
    pub(super) files: &'a Files,
    pub(super) modules: &'a Modules<'a>,
    pub(super) filter: &'a Filter,
    pub(super) covers: bool,
}

/// A program that has loaded.
struct Loaded<'a> {
    runner: &'a Runner<'a>,
    /// For each of the engine's files: its position among all modules, and the file itself.
    modules: Vec<(usize, Arc<File>)>,
    sources: Vec<witgate_sandbox::File>,
    data: String,
    instance: Option<RegoTester>,
    lines: Lines,
}

impl Runner<'_> {
    pub(super) fn run(&self, program: &Program) -> (Vec<TestResult>, Lines) {
        let nearest = self.modules.needed_by(program, Reach::Nearest);
        // A package may be spread over folders that need each other.
        let loaded = self.load(program, &nearest).or_else(|error| {
            let whole = self.modules.needed_by(program, Reach::Everywhere);
            if whole.len() > nearest.len() { self.load(program, &whole).or(Err(error)) } else { Err(error) }
        });
        let (mut loaded, LoadedTests { tests, lines }) = match loaded {
            Ok(loaded) => loaded,
            Err(error) => {
                let first = &self.modules.all[program.own[0]].source.found.path;
                let directory = program.folder.map(|_| directory_of(first));
                return (vec![TestResult::of_refusal(directory, first, &error)], Lines::default());
            }
        };
        loaded.add_lines(&lines, false);
        let is_wanted =
            |test: &Test| (test.line.file as usize) < program.own.len() && self.filter.pattern.is_match(&test.name);
        let wanted = tests.iter().zip(0..).filter(|(test, _)| is_wanted(test));
        (wanted.filter_map(|(test, index)| loaded.run(test, index)).collect(), loaded.lines)
    }

    fn load(&self, program: &Program, needed: &[usize]) -> anyhow::Result<(Loaded<'_>, LoadedTests)> {
        let all = &self.modules.all;
        let modules: Vec<_> =
            needed.iter().map(|&index| all[index].file.clone().map(|file| (index, file))).collect::<Result<_, _>>()?;
        let mentions = needed.iter().flat_map(|&index| &all[index].outline.mentions).map(Vec::as_slice).collect();
        let data = self.files.data.document(mentions, program.folder, self.limits)?.to_string();
        let source =
            |(_, file): &(_, Arc<File>)| witgate_sandbox::File { name: file.to_string(), text: file.text().into() };
        let sources: Vec<_> = modules.iter().map(source).collect();
        let mut instance = RegoTester::new(self.engine)?;
        let tests = instance.load(&sources, &data, self.covers)?.map_err(|why| {
            match sources.iter().position(|source| source.name == why.file) {
                Some(at) => modules[at].1.error_in_text((why.line as usize, why.column as usize), why.message).into(),
                None => anyhow!(why.message),
            }
        })?;
        Ok((Loaded { runner: self, modules, sources, data, instance: Some(instance), lines: Lines::default() }, tests))
    }
}

impl Loaded<'_> {
    fn call<T>(&mut self, call: impl FnOnce(&mut RegoTester) -> Result<T, CallError>) -> Result<T, CallError> {
        let mut instance = match self.instance.take() {
            Some(instance) => instance,
            None => {
                let mut instance = RegoTester::new(self.runner.engine)?;
                let loaded = instance.load(&self.sources, &self.data, self.runner.covers)?;
                loaded.map_err(|why| CallError::Failed(why.message))?;
                instance
            }
        };
        call(&mut instance).inspect(|_| self.instance = Some(instance))
    }

    fn add_lines(&mut self, lines: &[Line], is_covered: bool) {
        lines.iter().for_each(|line| self.lines.add(self.modules[line.file as usize].0, line.number, is_covered));
    }

    /// None if the filter leaves none of its cases.
    fn run(&mut self, test: &Test, index: u32) -> Option<TestResult> {
        let for_cases = self.runner.filter.for_cases.as_ref().filter(|pattern| !pattern.as_str().is_empty());
        let mut result = TestResult::new(&test.name, self.modules[test.line.file as usize].1.path(), test.line.number);
        if test.is_skipped {
            return Some(result).filter(|_| for_cases.is_none());
        }
        let (start, now, seed) = (Instant::now(), SystemTime::now(), rand::random());
        let ran = self.call(|tester| tester.run(index, now, seed));
        result.took = start.elapsed();
        let mut outcome = match ran {
            Ok(outcome) => outcome,
            Err(error) => return Some(TestResult { verdict: Verdict::Error, reason: error.to_string(), ..result }),
        };
        self.add_lines(&outcome.covered, true);
        if let (Some(pattern), Ok(passed)) = (for_cases, &mut outcome.passed) {
            outcome.cases.retain(|case| pattern.is_match(&case.name));
            outcome.cases.first()?;
            *passed = outcome.cases.iter().all(|case| case.passed);
        }
        let explain = |tester: &mut RegoTester| tester.explain(index, now, seed);
        // The verdict stands even if the slower run breaks a limit.
        let clues = if outcome.passed == Ok(true) { Vec::new() } else { self.call(explain).unwrap_or_default() };
        let text_for = |case: Option<&String>| self.text(clues.iter().filter(|clue| clue.case_name.as_ref() == case));
        (result.verdict, result.reason) = match outcome.passed {
            Ok(passed) => (Verdict::of(passed), text_for(None)),
            Err(error) => (Verdict::Error, format!("{error}\n{}", text_for(None))),
        };
        for case in outcome.cases {
            let reason = text_for(Some(&case.name));
            result.cases.push(CaseResult { name: case.name, verdict: Verdict::of(case.passed), reason });
        }
        Some(TestResult { printed: outcome.printed, ..result })
    }

    /// Each clue's place and source line, with its remarks below.
    fn text<'c>(&self, clues: impl Iterator<Item = &'c Clue>) -> String {
        let mut text = String::new();
        for Clue { line, is_nested, remarks, .. } in clues {
            let (indent, file) = (if *is_nested { "  " } else { "" }, &self.modules[line.file as usize].1);
            let source = file.line(line.number as usize).trim();
            let cut = source.char_indices().nth(SHOWN_LENGTH).map(|(end, _)| format!("{}…", &source[..end]));
            _ = writeln!(text, "{indent}{file}:{}: {}", line.number, cut.as_deref().unwrap_or(source));
            remarks
                .iter()
                .flat_map(|remark| remark.lines())
                .for_each(|remark| _ = writeln!(text, "{indent}    {remark}"));
        }
        text
    }
}
