//! Loaded programs, the request that they share, and Gatekeeper's way of reading a result.

use std::{
    mem,
    rc::{Rc, Weak},
};

use witgate_engine_kit::{ClaimField, tokens_of};

use crate::{
    Analysis, Answer, Change, Claim, Diagnostic, Dialect, File, KeptAnswer, Query,
    builtins::Context,
    compile::{
        self, Compiled, Entry,
        results::{EXPECTED, EXPECTED_CLAIMS, EXPECTED_PATCH},
    },
    inventory::Inventory,
    kept::{KeptObjects, KeptView, KeyIndex},
    machine::{self, Documents, Workspace},
    patch,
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PatchStep {
    /// A JSON Patch, unless the policy has no operations.
    Done(Option<String>),
    Needs(Vec<Query>),
}

/// Why a call failed. The engine stays usable.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{what}: {cause}")]
    Json { what: &'static str, cause: String },
    #[error("no program {0} is loaded")]
    UnknownProgram(u32),
    #[error("no answer {0} is kept")]
    UnknownAnswer(u32),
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
    #[error("{EXPECTED_CLAIMS}, but it is of type {0}")]
    NotClaims(&'static str),
    #[error("{EXPECTED_CLAIMS}, but it holds a value of type {0}")]
    NotAClaim(&'static str),
    #[error("in `claimed_keys`, {0}")]
    Claim(String),
    #[error("{EXPECTED_PATCH}, but it is of type {0}")]
    NotAPatch(&'static str),
    #[error("{EXPECTED_PATCH}, but it holds a value of type {0}")]
    NotAnOperation(&'static str),
    #[error("in `patch`, an operation needs a string as its `{0}`")]
    Operation(&'static str),
    #[error("a change does not fit the request's object")]
    Change,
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

pub(crate) fn parse(
    what: &'static str,
    text: &str,
    numbers: Numbers,
    heap: &mut Heap,
    space: &mut Workspace,
) -> Result<Value, Error> {
    json::parse(text, numbers, heap, &mut space.stack).map_err(|cause| Error::Json { what, cause: cause.to_string() })
}

/// An array of the objects.
fn parse_answer(objects: Vec<String>, heap: &mut Heap, space: &mut Workspace) -> Result<Value, Error> {
    let read = |text: String| parse("a looked-up object", &text, Numbers::ThroughFloat, heap, space);
    let objects = objects.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
    Ok(heap.array(&objects))
}

impl Default for Engine {
    fn default() -> Self {
        Self {
            programs: Vec::new(),
            sources: Vec::new(),
            inventory: Inventory::default(),
            // SAFETY: the engine owns the heap, and no public method returns a value.
            request: unsafe { Heap::new() },
            input: None,
            // SAFETY: as for `request`.
            context: unsafe { Context::new() },
            space: Workspace::default(),
        }
    }
}

impl Engine {
    /// Compiles a policy: its entry module, then its libraries.
    pub fn load(&mut self, mut files: Vec<File>, dialect: Dialect, parameters: &str) -> Result<Loaded, Diagnostic> {
        files.iter_mut().for_each(|file| witgate_engine_kit::normalize_source(&mut file.text));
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
        let parameters = self.copy_parameters(parameters);
        // SAFETY: the parameters were copied into a heap of their own.
        unsafe { self.free_scratch() };
        let parameters = parameters.map_err(|error| Diagnostic::new("", error))?;

        let id = self.programs.iter().position(Option::is_none).unwrap_or(self.programs.len());
        self.programs.resize_with(self.programs.len().max(id + 1), || None);
        let reads_inventory = source.compiled.usage.reads_inventory();
        self.programs[id] = Some(Program { plan: None, parameters, source });
        Ok(Loaded { id: id as u32, reads_inventory })
    }

    fn copy_parameters(&mut self, text: &str) -> Result<(Heap, Value), Error> {
        let given = parse("parameters", text, Numbers::AsWritten, &mut self.context.heap, &mut self.space)?;
        let parameters = if given == Value::NULL { self.context.heap.sorted_object(&[]) } else { given };
        // SAFETY: the program owns the heap. Only its plan, which is dropped with it, keeps these values.
        Ok(unsafe { Heap::holding(parameters) })
    }

    pub fn unload(&mut self, id: u32) {
        if let Some(program) = self.programs.get_mut(id as usize) {
            *program = None;
        }
        for answer in self.context.kept.answers.values_mut() {
            answer.indexes.retain(|(program, _), _| *program != id);
        }
    }

    pub fn analyze(&self, id: u32) -> Analysis {
        let Some(Some(program)) = self.programs.get(id as usize) else { return Analysis::default() };
        let Source { files, compiled, .. } = &*program.source;
        let warnings = compiled.warnings.iter().map(|warning| warning.place.diagnose(files, warning.message.clone()));
        Analysis {
            inventory_kinds: compiled.usage.inventory_kinds.iter().cloned().collect(),
            looks_up: compiled.looks_up(),
            validates: compiled.entry(Entry::Violation).is_some(),
            mutates: compiled.entry(Entry::Patch).is_some(),
            claims: compiled.entry(Entry::ClaimedKeys).is_some(),
            warnings: warnings.collect(),
        }
    }

    /// Sets `input.review` for the reviews that follow.
    pub fn set_input(&mut self, review: &str, moment: Moment) -> Result<(), Error> {
        self.input = None;
        // SAFETY: `input` was the last way to the old request. Registers are written before they are read, and
        // memoised results are used only in the evaluation that made them.
        unsafe { self.request.reset() };
        self.context.now = moment.now;
        self.context.seed = moment.seed;
        let review = parse("the request", review, Numbers::ThroughFloat, &mut self.request, &mut self.space)?;
        let [inventory, parameters, key] = ["inventory", "parameters", "review"].map(|key| self.request.string(key));
        self.input = Some((review, Keys { inventory, parameters, review: key }));
        Ok(())
    }

    /// Changes `input.review.object`. After an error, no request is set.
    pub fn patch_input(&mut self, changes: &[Change]) -> Result<(), Error> {
        let (mut review, keys) = self.input.take().ok_or(Error::NoInput)?;
        for Change { path, had_value, value } in changes {
            let read = |json| parse("a change", json, Numbers::ThroughFloat, &mut self.request, &mut self.space);
            let value = value.as_deref().map(read).transpose()?;
            let mut path = tokens_of(path);
            path.insert(0, "object".into());
            review = patch::put(&mut self.request, review, &path, !had_value, value).ok_or(Error::Change)?;
        }
        self.input = Some((review, keys));
        Ok(())
    }

    /// Puts an object at a path below `data.inventory`, or with `None` deletes it.
    pub fn update_inventory(&mut self, path: &[impl AsRef<str>], object: Option<&str>) -> Result<(), Error> {
        if path.is_empty() || path.len() > MAX_INVENTORY_PATH {
            return Err(Error::InventoryPath);
        }
        let heap = &mut self.context.heap;
        let read = |text| parse("an inventory object", text, Numbers::ThroughFloat, heap, &mut self.space);
        let updated = object.map(read).transpose().map(|object| self.inventory.update(path, object));
        // SAFETY: the inventory keeps a copy of the object.
        unsafe { self.free_scratch() };
        updated
    }

    /// Parses the objects of an answer for all reviews that follow.
    pub fn keep(&mut self, id: u32, objects: Vec<String>) -> Result<(), Error> {
        // SAFETY: the answer owns the heap, and is forgotten only between evaluations.
        let mut heap = unsafe { Heap::new() };
        let objects = parse_answer(objects, &mut heap, &mut self.space)?;
        self.context.kept.answers.insert(id, KeptObjects { objects, indexes: Default::default(), _heap: heap });
        Ok(())
    }

    pub fn forget(&mut self, id: u32) {
        self.context.kept.answers.remove(&id);
    }

    /// How many indexes it has built over the answers that it keeps.
    pub fn indexes(&self) -> usize {
        let all = self.context.kept.answers.values().flat_map(|answer| answer.indexes.values());
        all.filter(|index| matches!(index, KeyIndex::Built { .. })).count()
    }

    /// Runs a program on the request. Returns its result, and what it printed.
    pub fn review(&mut self, id: u32, answers: Vec<Answer>) -> (Result<Step, Error>, String) {
        self.review_with_kept(id, answers, Vec::new())
    }

    pub fn review_with_kept(
        &mut self,
        id: u32,
        answers: Vec<Answer>,
        kept: Vec<KeptAnswer>,
    ) -> (Result<Step, Error>, String) {
        self.with_log(|engine| match engine.run_entry(id, Entry::Violation, answers, kept)? {
            Outcome::Value(result) => result.map_or(Ok(Vec::new()), violations).map(Step::Done),
            Outcome::Needs(queries) => Ok(Step::Needs(queries)),
        })
    }

    /// A program's patch for the request's object, and what it printed.
    pub fn mutate(
        &mut self,
        id: u32,
        answers: Vec<Answer>,
        kept: Vec<KeptAnswer>,
    ) -> (Result<PatchStep, Error>, String) {
        self.with_log(|engine| match engine.run_entry(id, Entry::Patch, answers, kept)? {
            Outcome::Value(None) => Ok(PatchStep::Done(None)),
            Outcome::Value(Some(result)) => {
                let object = engine.input.and_then(|(review, _)| review.field("object").copied());
                patch::json_patch(result, object, &mut engine.context.heap).map(PatchStep::Done)
            }
            Outcome::Needs(queries) => Ok(PatchStep::Needs(queries)),
        })
    }

    /// The keys that a program claims for the input's `object`, and what it printed.
    pub fn claims(&mut self, id: u32) -> (Result<Vec<Claim>, Error>, String) {
        self.with_log(|engine| match engine.run_entry(id, Entry::ClaimedKeys, Vec::new(), Vec::new())? {
            Outcome::Value(result) => result.map_or(Ok(Vec::new()), claims),
            Outcome::Needs(_) => Err(Error::Evaluation(Entry::ClaimedKeys.cannot("look anything up"))),
        })
    }

    /// Ends the evaluation that `evaluate` makes, whose result must hold no value.
    fn with_log<T>(&mut self, evaluate: impl FnOnce(&mut Self) -> T) -> (T, String) {
        let result = evaluate(self);
        // SAFETY: the result holds no value. A plan copies the results that it keeps into its own heap.
        unsafe { self.free_scratch() };
        (result, mem::take(&mut self.context.log))
    }

    /// # Safety
    /// As for [`Context::reset`].
    unsafe fn free_scratch(&mut self) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.context.reset() };
        self.space.stack.shrink_to(KEPT_STACK);
    }

    fn run_entry(
        &mut self,
        id: u32,
        entry: Entry,
        answers: Vec<Answer>,
        kept: Vec<KeptAnswer>,
    ) -> Result<Outcome, Error> {
        let Self { context, space, .. } = self;
        let program = self.programs.get_mut(id as usize).and_then(Option::as_mut).ok_or(Error::UnknownProgram(id))?;
        let (review, keys) = self.input.ok_or(Error::NoInput)?;
        let source = &*program.source;
        let Some(node) = source.compiled.entry(entry) else { return Ok(Outcome::Value(None)) };
        let parameters = program.parameters.1;
        let plan =
            program.plan.get_or_insert_with(|| Box::new(plan::plan(&source.compiled, Some(parameters), context)));
        for Answer { query, objects } in answers {
            context.lookups.answered.insert(query, parse_answer(objects, &mut context.heap, space)?);
        }
        context.kept.program = id;
        for KeptAnswer { query, id, hidden } in kept {
            let all = context.kept.answers.get(&id).ok_or(Error::UnknownAnswer(id))?.objects;
            let objects = match hidden.and_then(|at| all.as_array()?.split_at_checked(at as usize)) {
                Some((before, [_, after @ ..])) => context.heap.joined(before, after),
                _ => all,
            };
            context.lookups.answered.insert(query, objects);
            context.kept.views.push(KeptView { id, objects, hidden });
        }

        let input = context.heap.sorted_object(&[[keys.parameters, parameters], [keys.review, review]]);
        let has_inventory = source.compiled.usage.reads_inventory() && !entry.reads_object_only();
        // SAFETY: the value is read only during this call, which does not update the inventory.
        let inventory = if has_inventory { unsafe { self.inventory.value() } } else { Value::NULL };
        let data = context.heap.sorted_object(&[[keys.inventory, inventory]]);
        let documents = Documents { input: Some(input), review, data };
        // SAFETY: the program owns its plan, source and parameters. The engine owns the heaps of the documents.
        let result = unsafe { machine::evaluate(plan, node, documents, context, space) };
        if !context.lookups.needed.is_empty() {
            // The next round prints it all again.
            context.log.clear();
            return Ok(Outcome::Needs(mem::take(&mut context.lookups.needed).into_iter().collect()));
        }
        check_faults(context, &source.files)?;
        Ok(Outcome::Value(result))
    }
}

/// What one round of an entry rule gives.
enum Outcome {
    /// None if the rule is undefined, or the program lacks it.
    Value(Option<Value>),
    Needs(Vec<Query>),
}

pub(crate) fn check_faults(context: &mut Context, files: &[File]) -> Result<(), Error> {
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
    let mut found = Vec::new();
    let mut fault = None;
    results.any_entry(|result, holds| {
        match result.field("msg") {
            _ if holds.is_false() && results.as_object().is_some() => {}
            Some(message) => found.push((*message, result.field("details").copied())),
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
    for (_, details) in &mut found {
        *details = details.filter(|details| details.as_object() != Some(&[]));
    }
    found.sort();
    found.dedup();
    found.into_iter().map(read).collect()
}

fn claims(claimed: Value) -> Result<Vec<Claim>, Error> {
    fn field([name, value]: &[Value; 2]) -> (&str, ClaimField<'_>) {
        let value = match value.as_str() {
            Some(text) => ClaimField::Text(text),
            None if *value == Value::NULL => ClaimField::Null,
            None => ClaimField::Other(value.type_name()),
        };
        (name.as_str().unwrap_or(name.type_name()), value)
    }
    let claim = |item: &Value| match (item.as_str(), item.as_object()) {
        (Some(key), _) => Ok(Claim::of_key(key)),
        (_, Some(fields)) => Claim::from_fields(fields.iter().map(field)).map_err(Error::Claim),
        _ => Err(Error::NotAClaim(item.type_name())),
    };
    claimed.as_items().ok_or(Error::NotClaims(claimed.type_name()))?.iter().map(claim).collect()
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
    // SAFETY: both heaps last until this function returns, and it returns no value of theirs.
    let (mut context, mut heap) = unsafe { (Context::new(), Heap::new()) };
    let mut space = Workspace::default();
    let mut plan = plan::plan(&compiled, None, &mut context);
    let input = input.map(|input| parse("input", input, Numbers::AsWritten, &mut heap, &mut space)).transpose()?;
    let data = parse("data", data, Numbers::AsWritten, &mut heap, &mut space)?;
    if let Some(node) = compiled.tree.rule_within(data) {
        return Err(Error::Evaluation(format!("conflicting rule for data path {} found", node.name())));
    }
    let documents = Documents { input, review: Value::NULL, data };
    // SAFETY: the plan is fresh from the planner, and `compiled` and `heap` are alive.
    let result = unsafe { machine::evaluate(&mut plan, compiled.results[0], documents, &mut context, &mut space) };
    check_faults(&mut context, files)?;
    Ok(result.map(to_json))
}
