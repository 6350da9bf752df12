//! Compiles a template so that all its output passes through [`capture`].
//!
//! minijinja has a hook for printed values, but none for a template's own text or for the end of a macro or block.
//! Those instructions are therefore replaced by a jump to a few added ones.

use std::collections::BTreeMap;

use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, Value,
    machinery::{self, CodeGenerator, Instruction, Instructions},
    syntax::SyntaxConfig,
};
use witgate_engine_kit::{Diagnostic, File};

use crate::{capture, cause, gather, text::Piece};

/// Tells the interpreter not to cache the filter of an instruction.
pub(crate) const UNCACHED: u8 = !0;

self_cell::self_cell!(
    /// A template's file, and the instructions that borrow from it.
    pub(crate) struct Compiled {
        owner: File,
        #[covariant]
        dependent: Instructions,
    }
);

pub(crate) fn load(environment: &Environment<'_>, file: File) -> Result<Compiled, Diagnostic> {
    Compiled::try_new(file, |file| {
        let mut instructions = checked(environment, file)?;
        instrument(&mut instructions, &file.text);
        Ok(instructions)
    })
}

/// Refuses what would fail in any render that reaches it.
fn checked<'a>(environment: &Environment<'_>, file: &'a File) -> Result<Instructions<'a>, Diagnostic> {
    let instructions = compile(file).map_err(|error| {
        let refusal = Diagnostic::new(&file.name, cause(&error));
        match error.range() {
            Some(range) => refusal.at_offset(&file.text, range.start),
            None => refusal.at(error.line().unwrap_or(0), 0),
        }
    })?;
    let mut state = environment.empty_state();
    let is = |kind| move |error: Error| error.kind() == kind;
    for (at, instruction) in (0..).map_while(|at| Some((at, instructions.get(at)?))) {
        let message = match instruction {
            Instruction::ApplyFilter(name, ..)
                if state.apply_filter(name, &[]).is_err_and(is(ErrorKind::UnknownFilter)) =>
            {
                format!("there is no filter {name}")
            }
            Instruction::PerformTest(name, ..)
                if state.perform_test(name, &[]).is_err_and(is(ErrorKind::UnknownTest)) =>
            {
                format!("there is no test {name}")
            }
            Instruction::PushAutoEscape => "autoescape is not available: printed values never need escaping".to_owned(),
            _ => continue,
        };
        let refusal = Diagnostic::new(&file.name, message);
        return Err(match instructions.get_span(at) {
            Some(span) => refusal.at_offset(&file.text, span.start_offset as usize),
            None => refusal.at(instructions.get_line(at).unwrap_or(0), 0),
        });
    }
    Ok(instructions)
}

pub(crate) fn run(environment: &Environment<'_>, template: &Compiled, variables: Value) -> Result<Vec<Piece>, Error> {
    eval(environment, template.borrow_dependent(), variables)
}

/// Runs the template only for the lookups that it makes. Few renders need this, so it is compiled each time.
pub(crate) fn gather(environment: &Environment<'_>, template: &Compiled, variables: Value) -> Result<(), Error> {
    let file = template.borrow_owner();
    let mut instructions = compile(file)?;
    instrument(&mut instructions, &file.text);
    gather::tolerate_pending(&mut instructions);
    eval(environment, &instructions, variables).map(drop)
}

fn eval(environment: &Environment<'_>, instructions: &Instructions<'_>, variables: Value) -> Result<Vec<Piece>, Error> {
    let mut printed = String::new();
    let blocks = BTreeMap::new();
    let mut output = machinery::make_string_output(&mut printed);
    // Any mode but `None` makes the interpreter mark captured output as safe, which is how `capture` knows it.
    let mode = AutoEscape::Custom("pieces".into());
    let (_, mut state) = machinery::eval(environment, instructions, variables, &blocks, &mut output, mode)?;
    drop(output);
    capture::decode(&mut state, &printed)
}

fn compile(file: &File) -> Result<Instructions<'_>, Error> {
    let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build()?;
    let mut generator = CodeGenerator::new(&file.name, &file.text);
    generator.compile_stmt(&machinery::parse(&file.text, &file.name, syntax)?);
    Ok(generator.finish().0)
}

fn instrument(instructions: &mut Instructions<'_>, source: &str) {
    let line_breaks: Vec<usize> = source.match_indices('\n').map(|(offset, _)| offset).collect();
    // The template ends by running off its last instruction, which must not lead into the added ones.
    let end = instructions.add(Instruction::Jump(u32::MAX));
    for at in 0..end {
        let detour = match instructions.get(at) {
            Some(Instruction::EmitRaw(text)) => {
                let offset = text.as_ptr().addr().wrapping_sub(source.as_ptr().addr());
                let line = line_breaks.partition_point(|line_break| *line_break < offset) + 1;
                [
                    Instruction::LoadConst(Value::from_object(Piece::Source { text: (*text).into(), line })),
                    Instruction::Emit,
                ]
            }
            Some(
                may_capture @ (Instruction::EndCapture
                | Instruction::CallFunction(..)
                | Instruction::CallMethod(..)
                | Instruction::CallObject(..)),
            ) => [may_capture.clone(), Instruction::ApplyFilter(capture::END_CAPTURE, Some(1), UNCACHED)],
            _ => continue,
        };
        replace(instructions, at, detour);
    }
}

/// Has the instruction `at` jump to `detour`, and from its end to the next one.
pub(crate) fn replace<'a>(
    instructions: &mut Instructions<'a>,
    at: u32,
    detour: impl IntoIterator<Item = Instruction<'a>>,
) {
    let span = instructions.get_span(at);
    let line = instructions.get_line(at);
    let mut start = None;
    for instruction in detour {
        start.get_or_insert(match span {
            Some(span) => instructions.add_with_span(instruction, span),
            None => instructions.add_with_line(instruction, line.and_then(|line| line.try_into().ok()).unwrap_or(0)),
        });
    }
    instructions.add(Instruction::Jump(at + 1));
    if let Some((original, start)) = instructions.get_mut(at).zip(start) {
        *original = Instruction::Jump(start);
    }
}
