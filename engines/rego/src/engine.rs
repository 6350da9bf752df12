//! Loaded programs, the request that they share, and Gatekeeper's way of reading a result.

use std::{
    mem,
    rc::{Rc, Weak},
};

use crate::{
    Analysis, Answer, Diagnostic, Dialect, File, Query,
    builtins::Context,
    compile::{self, Compiled, results::EXPECTED},
    inventory::Inventory,
    machine::{self, Documents, Workspace},
    plan::{self, Plan},
    value::{
        Heap, Value,
        json::{self, Numbers},
        text::to_json,
    },
};

/// The most working space, in values, that is kept between evaluations.
const KEPT_STACK: usize = 8192;
/// Gatekeeper's inventory paths have four or five keys.
const MAX_INVENTORY_PATH: usize = 16;

/// What is fixed for one request.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    /// Nanoseconds since the Unix epoch.
    pub now: i64,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Loaded {
    pub id: u32,
    pub reads_inventory: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub message: String,
    /// As JSON.
    pub details: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Sorted by message.
    Done(Vec<Violation>),
    Needs(Vec<Query>),
}

/// Why a call failed. The engine stays usable.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{what}: {cause}")]
    Json { what: &'static str, cause: String },
    #[error("no program {0} is loaded")]
    UnknownProgram(u32),
    #[error("no request is set")]
    NoInput,
    #[error("an inventory path must have 1 to {MAX_INVENTORY_PATH} keys")]
    InventoryPath,
    #[error("{0}")]
    Evaluation(String),
    #[error("a violation's msg must be a string, got {0}")]
    Message(&'static str),
    #[error("{EXPECTED}, but it is of type {0}")]
    NotASet(&'static str),
    #[error("{EXPECTED}, but it holds a value of type {0}")]
    NotAResult(&'static str),
    #[error("{EXPECTED}, but it holds an object without the key `msg`")]
    NoMessage,
    #[error("{}:{}:{}: {}", .0.file, .0.line, .0.column, .0.message)]
    Refused(#[from] Diagnostic),
}

/// Shared by all programs with the same text.
struct Source {
    files: Vec<File>,
    dialect: Dialect,
    compiled: Compiled,
}

struct Program {
    /// Made on first use, so that a program that never runs costs little more than its parameters.
    plan: Option<Box<Plan>>,
    parameters: (Heap, Value),
    source: Rc<Source>,
}

/// Runs policies one at a time.
#[derive(Default)]
pub struct Engine {
    programs: Vec<Option<Program>>,
    sources: Vec<Weak<Source>>,
    inventory: Inventory,
    request: Heap,
    /// The review, and the keys that every evaluation needs.
    input: Option<(Value, Keys)>,
    context: Context,
    space: Workspace,
}

#[derive(Clone, Copy)]
struct Keys {
    inventory: Value,
    parameters: Value,
    review: Value,
}

fn parse(
    what: &'static str,
    text: &str,
    numbers: Numbers,
    heap: &mut Heap,
    space: &mut Workspace,
) -> Result<Value, Error> {
    json::parse(text, numbers, heap, &mut space.stack).map_err(|cause| Error::Json { what, cause: cause.to_string() })
}

impl Engine {
    /// Compiles a policy: its entry module, then its libraries.
    pub fn load(&mut self, mut files: Vec<File>, dialect: Dialect, parameters: &str) -> Result<Loaded, Diagnostic> {
        files.iter_mut().for_each(|file| witgate_engine_kit::tidy(&mut file.text));
        self.sources.retain(|source| source.strong_count() > 0);
        let known = self
            .sources
            .iter()
            .filter_map(Weak::upgrade)
            .find(|known| known.dialect == dialect && known.files == files);
        let source = match known {
            Some(source) => source,
            None => {
                let compiled =
                    compile::policy(&files, dialect).map_err(|why| why.place.diagnose(&files, why.message))?;
                let source = Rc::new(Source { files, dialect, compiled });
                self.sources.push(Rc::downgrade(&source));
                source
            }
        };
        let parameters = self.tidily(|this| {
            let given = parse("parameters", parameters, Numbers::AsWritten, &mut this.context.heap, &mut this.space)?;
            Ok(Heap::holding(if given == Value::NULL { this.context.heap.sorted_object(&[]) } else { given }))
        });
        let parameters = parameters.map_err(|error: Error| Diagnostic::new("", error))?;

        let id = self.programs.iter().position(Option::is_none).unwrap_or(self.programs.len());
        self.programs.resize_with(self.programs.len().max(id + 1), || None);
        let reads_inventory = source.compiled.traits.reads_inventory();
        self.programs[id] = Some(Program { plan: None, parameters, source });
        Ok(Loaded { id: id as u32, reads_inventory })
    }

    pub fn unload(&mut self, id: u32) {
        if let Some(program) = self.programs.get_mut(id as usize) {
            *program = None;
        }
    }

    pub fn analyze(&self, id: u32) -> Analysis {
        let Some(Some(program)) = self.programs.get(id as usize) else { return Analysis::default() };
        let Source { files, compiled, .. } = &*program.source;
        let warnings = compiled.warnings.iter().map(|warning| warning.place.diagnose(files, warning.message.clone()));
        Analysis {
            inventory_kinds: compiled.traits.inventory_kinds.iter().cloned().collect(),
            looks_up: compiled.looks_up(),
            warnings: warnings.collect(),
        }
    }

    /// Sets `input.review` for the reviews that follow.
    pub fn set_input(&mut self, review: &str, moment: Moment) -> Result<(), Error> {
        self.input = None;
        self.request.reset();
        (self.context.now, self.context.seed) = (moment.now, moment.seed);
        let review = parse("the request", review, Numbers::ThroughFloat, &mut self.request, &mut self.space)?;
        let [inventory, parameters, key] = ["inventory", "parameters", "review"].map(|key| self.request.string(key));
        self.input = Some((review, Keys { inventory, parameters, review: key }));
        Ok(())
    }

    /// Puts an object at a path below `data.inventory`, or with `None` deletes it.
    pub fn update_inventory(&mut self, path: &[impl AsRef<str>], object: Option<&str>) -> Result<(), Error> {
        if path.is_empty() || path.len() > MAX_INVENTORY_PATH {
            return Err(Error::InventoryPath);
        }
        self.tidily(|Self { context, space, inventory, .. }| {
            let read = |text| parse("an inventory object", text, Numbers::ThroughFloat, &mut context.heap, space);
            inventory.update(path, object.map(read).transpose()?);
            Ok(())
        })
    }

    /// Runs a program on the request. Returns its result, and what it printed.
    pub fn review(&mut self, id: u32, answers: Vec<Answer>) -> (Result<Step, Error>, String) {
        let step = self.tidily(|this| this.judge(id, answers));
        let log = mem::take(&mut self.context.log);
        // The next round prints it all again.
        let log = if matches!(step, Ok(Step::Needs(_))) { String::new() } else { log };
        (step, log)
    }

    /// Frees the scratch values that `work` leaves behind.
    fn tidily<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let result = work(self);
        self.context.reset();
        self.space.stack.shrink_to(KEPT_STACK);
        result
    }

    fn judge(&mut self, id: u32, answers: Vec<Answer>) -> Result<Step, Error> {
        let Self { context, space, .. } = self;
        let program = self.programs.get_mut(id as usize).and_then(Option::as_mut).ok_or(Error::UnknownProgram(id))?;
        let (review, keys) = self.input.ok_or(Error::NoInput)?;
        let (source, parameters) = (&*program.source, program.parameters.1);
        let plan =
            program.plan.get_or_insert_with(|| Box::new(plan::plan(&source.compiled, Some(parameters), context)));
        for Answer { query, objects } in answers {
            let read =
                |text: &String| parse("a looked-up object", text, Numbers::ThroughFloat, &mut context.heap, space);
            let objects = objects.iter().map(read).collect::<Result<Vec<_>, _>>()?;
            context.lookups.answered.insert(query, context.heap.array(&objects));
        }

        let input = context.heap.sorted_object(&[[keys.parameters, parameters], [keys.review, review]]);
        let inventory = if source.compiled.traits.reads_inventory() { self.inventory.value() } else { Value::NULL };
        let data = context.heap.sorted_object(&[[keys.inventory, inventory]]);
        let result = machine::evaluate(plan, Documents { input: Some(input), review, data }, context, space);
        if !context.lookups.needed.is_empty() {
            return Ok(Step::Needs(mem::take(&mut context.lookups.needed).into_iter().collect()));
        }
        check_faults(context, &source.files)?;
        result.map_or(Ok(Vec::new()), violations).map(Step::Done)
    }
}

fn check_faults(context: &mut Context, files: &[File]) -> Result<(), Error> {
    match context.faults.first_error.take() {
        None => Ok(()),
        Some((None, message)) => Err(Error::Evaluation(message)),
        Some((Some(place), message)) => {
            let Diagnostic { file, line, message, .. } = place.diagnose(files, message);
            Err(Error::Evaluation(format!("{file}:{line}: {message}")))
        }
    }
}

/// Gatekeeper asks for `violation[result]`, so the results of an object are its keys. It drops a result of another
/// shape, and so admits what the policy meant to refuse. Here that is an error.
fn violations(results: Value) -> Result<Vec<Violation>, Error> {
    let says_none = results.is_false() || results == Value::NULL || results.as_array() == Some(&[]);
    if !says_none && results.as_set().is_none() && results.as_object().is_none() {
        return Err(Error::NotASet(results.type_name()));
    }
    let (mut found, mut fault) = (Vec::new(), None);
    results.any_entry(|result, holds| {
        match result.field("msg") {
            _ if holds.is_false() && results.as_object().is_some() => {}
            Some(message) => found.push((message, result.field("details"))),
            None if result.as_object().is_some() => fault = Some(Error::NoMessage),
            None => fault = Some(Error::NotAResult(result.type_name())),
        }
        fault.is_some()
    });
    if let Some(fault) = fault {
        return Err(fault);
    }
    let read = |(message, details): (Value, Option<Value>)| {
        let message = message.as_str().ok_or(Error::Message(message.type_name()))?.to_owned();
        Ok(Violation { message, details: details.map_or_else(|| "{}".to_owned(), to_json) })
    };
    found.iter_mut().for_each(|(_, details)| *details = details.filter(|details| details.as_object() != Some(&[])));
    found.sort();
    found.dedup();
    found.into_iter().map(read).collect()
}

/// Evaluates plain Rego, without Gatekeeper's rules, as `opa eval` does. Returns the JSON of the document at `path`
/// below `data`, or `None` if it is undefined.
pub fn evaluate(
    files: &[File],
    dialect: Dialect,
    path: &[&str],
    input: Option<&str>,
    data: &str,
) -> Result<Option<String>, Error> {
    let compiled = compile::document(files, dialect, path).map_err(|why| why.place.diagnose(files, why.message))?;
    let (mut context, mut space, mut heap) = (Context::default(), Workspace::default(), Heap::default());
    let mut plan = plan::plan(&compiled, None, &mut context);
    let input = input.map(|input| parse("input", input, Numbers::AsWritten, &mut heap, &mut space)).transpose()?;
    let data = parse("data", data, Numbers::AsWritten, &mut heap, &mut space)?;
    if let Some(node) = compiled.tree.rule_within(data) {
        return Err(Error::Evaluation(format!("conflicting rule for data path {} found", node.name())));
    }
    let result = machine::evaluate(&mut plan, Documents { input, review: Value::NULL, data }, &mut context, &mut space);
    check_faults(&mut context, files)?;
    Ok(result.map(to_json))
}
