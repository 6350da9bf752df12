//! What the language engines share: the `engine` world, the table of programs, lookups, output, regular expressions
//! and the formats of Go.
//!
//! An engine implements [`Language`] and calls [`export_engine!`]. Its native tests drive an [`Engine`]. The Rego
//! engine, which has an inventory and a clock, implements the world's [`bindings`] itself.

#[cfg(any(target_arch = "wasm32", test))]
mod allocator;
mod claims;
pub mod go;
mod lookups;
mod output;
mod pointer;
pub mod regex;

use std::collections::BTreeMap;

pub use bindings::witgate::{
    engine::types::{Analysis, Change, Diagnostic, File, KeptAnswer, Source},
    guest::keys::Claim,
    guest::types::{Answer, Query, RenderStep, ReviewStep, Verdict, Violation},
};
pub use claims::ClaimField;
pub use lookups::{Found, ImageQuery, Lookups, PENDING, Unanswered};
pub use output::objects;
pub use pointer::tokens_of;
pub use witgate_yaml::go_float;

pub mod bindings {
    wit_bindgen::generate!({
        path: ["../../wit", "../../wit/engine"],
        world: "witgate:engine/engine",
        generate_all,
        pub_export_macro: true,
        additional_derives: [PartialEq, Eq, PartialOrd, Ord],
    });
}

/// A source language. It judges requests, renders objects, or both.
pub trait Language: Default {
    type Program;
    /// A request or subject, parsed once for all programs.
    type Input;
    /// The parsed objects of an answer. A clone must be cheap.
    type Objects: Clone;

    fn load(&self, source: Source, parameters: &str) -> Result<Self::Program, Diagnostic>;

    /// Likely mistakes in a program that loaded.
    fn warnings(&self, _program: &Self::Program) -> Vec<Diagnostic> {
        Vec::new()
    }

    fn input(&self, json: &str) -> Result<Self::Input, String>;

    fn objects(&self, _json: &[String]) -> Result<Self::Objects, String> {
        Err("this language has no lookups".to_owned())
    }

    fn review(&self, _program: &Self::Program, _request: &Self::Input) -> Result<Verdict, String> {
        Err("this language is for templates, not policies".to_owned())
    }

    /// Whether a policy asks the cluster. It is then given answers, through [`Self::review_with`].
    fn looks_up(&self, _program: &Self::Program) -> bool {
        false
    }

    /// Likewise for registries, which it needs no ServiceAccount for.
    fn looks_up_images(&self, _program: &Self::Program) -> bool {
        false
    }

    /// The result is dropped if a lookup went unanswered.
    fn review_with(
        &self,
        program: &Self::Program,
        request: &Self::Input,
        _: &Lookups<Self::Objects>,
    ) -> Result<Verdict, String> {
        self.review(program, request)
    }

    fn validates(&self, _program: &Self::Program) -> bool {
        false
    }

    fn mutates(&self, _program: &Self::Program) -> bool {
        false
    }

    /// As [`Self::input`], for [`Self::mutate`].
    fn draft(&self, json: &str) -> Result<Self::Input, String> {
        self.input(json)
    }

    fn change(&self, _draft: &mut Self::Input, _: &Change) -> Result<(), String> {
        Err("this language changes no objects".to_owned())
    }

    /// A JSON Patch, if there is anything to change. The result is dropped if a lookup went unanswered.
    fn mutate(
        &self,
        _program: &Self::Program,
        _draft: &Self::Input,
        _: &Lookups<Self::Objects>,
    ) -> Result<Option<String>, String> {
        Ok(None)
    }

    fn claims_keys(&self, _program: &Self::Program) -> bool {
        false
    }

    /// Of a request, `input` has only `object`.
    fn claims(&self, _program: &Self::Program, _input: &Self::Input) -> Result<Vec<Claim>, String> {
        Ok(Vec::new())
    }

    /// The objects as JSON. The result is dropped if a lookup went unanswered.
    fn render(
        &self,
        _program: &Self::Program,
        _subject: &Self::Input,
        _: &Lookups<Self::Objects>,
    ) -> Result<Vec<String>, String> {
        Err("this language is for policies, not templates".to_owned())
    }
}

/// The state of one engine instance.
pub struct Engine<L: Language> {
    language: L,
    programs: BTreeMap<u32, L::Program>,
    last_id: u32,
    input: Option<L::Input>,
    kept: BTreeMap<u32, Result<L::Objects, String>>,
}

impl<L: Language> Default for Engine<L> {
    fn default() -> Self {
        Self { language: L::default(), programs: BTreeMap::new(), last_id: 0, input: None, kept: BTreeMap::new() }
    }
}

impl<L: Language> Engine<L> {
    pub fn load(&mut self, mut source: Source, parameters: &str) -> Result<u32, Diagnostic> {
        source.files.iter_mut().for_each(|file| normalize_source(&mut file.text));
        let program = self.language.load(source, parameters)?;
        self.last_id += 1;
        self.programs.insert(self.last_id, program);
        Ok(self.last_id)
    }

    pub fn unload(&mut self, id: u32) {
        self.programs.remove(&id);
    }

    /// A [`Language`] has no inventory.
    pub fn analyze(&self, id: u32) -> Analysis {
        let Some(program) = self.programs.get(&id) else { return Analysis::default() };
        Analysis {
            inventory_kinds: Vec::new(),
            looks_up: self.language.looks_up(program),
            validates: self.language.validates(program),
            mutates: self.language.mutates(program),
            claims: self.language.claims_keys(program),
            warnings: self.language.warnings(program),
        }
    }

    pub fn set_input(&mut self, json: &str) -> Result<(), String> {
        self.read_input(json, L::input)
    }

    pub fn set_draft(&mut self, json: &str) -> Result<(), String> {
        self.read_input(json, L::draft)
    }

    fn read_input(&mut self, json: &str, read: fn(&L, &str) -> Result<L::Input, String>) -> Result<(), String> {
        // After a failure, the previous input must not be judged in this one's place.
        self.input = None;
        self.input = Some(read(&self.language, json).map_err(|cause| format!("the input cannot be read: {cause}"))?);
        Ok(())
    }

    pub fn patch_draft(&mut self, changes: &[Change]) -> Result<(), String> {
        let mut draft = self.input.take().ok_or("no input is set")?;
        changes.iter().try_for_each(|change| self.language.change(&mut draft, change))?;
        self.input = Some(draft);
        Ok(())
    }

    pub fn mutate(&self, id: u32, answers: Vec<Answer>, kept: Vec<KeptAnswer>) -> Result<ReviewStep, String> {
        let (program, draft) = self.call(id)?;
        let lookups = self.lookups(answers, kept)?;
        let verdict =
            self.language.mutate(program, draft, &lookups).map(|patch| Verdict { violations: Vec::new(), patch });
        let unanswered = lookups.unanswered();
        if unanswered.is_empty() { verdict.map(ReviewStep::Done) } else { Ok(ReviewStep::Needs(unanswered)) }
    }

    pub fn review(&self, id: u32) -> Result<Verdict, String> {
        let (program, input) = self.call(id)?;
        self.language.review(program, input)
    }

    pub fn review_step(&self, id: u32, answers: Vec<Answer>, kept: Vec<KeptAnswer>) -> Result<ReviewStep, String> {
        let (program, input) = self.call(id)?;
        if !self.language.looks_up(program) && !self.language.looks_up_images(program) {
            return self.review(id).map(ReviewStep::Done);
        }
        let lookups = self.lookups(answers, kept)?;
        let verdict = self.language.review_with(program, input, &lookups);
        let unanswered = lookups.unanswered();
        if unanswered.is_empty() { verdict.map(ReviewStep::Done) } else { Ok(ReviewStep::Needs(unanswered)) }
    }

    pub fn claims(&self, id: u32) -> Result<Vec<Claim>, String> {
        let (program, input) = self.call(id)?;
        self.language.claims(program, input)
    }

    /// An object that cannot be read fails the lookup that finds it, as in any other answer.
    pub fn keep(&mut self, id: u32, objects: &[String]) {
        self.kept.insert(id, self.language.objects(objects));
    }

    pub fn forget(&mut self, id: u32) {
        self.kept.remove(&id);
    }

    pub fn render(&self, id: u32, answers: Vec<Answer>) -> Result<RenderStep, String> {
        self.render_with_kept(id, answers, Vec::new())
    }

    pub fn render_with_kept(&self, id: u32, answers: Vec<Answer>, kept: Vec<KeptAnswer>) -> Result<RenderStep, String> {
        let (program, input) = self.call(id)?;
        let lookups = self.lookups(answers, kept)?;
        let objects = self.language.render(program, input, &lookups);
        let unanswered = lookups.unanswered();
        if unanswered.is_empty() { objects.map(RenderStep::Done) } else { Ok(RenderStep::Needs(unanswered)) }
    }

    fn lookups(&self, answers: Vec<Answer>, kept: Vec<KeptAnswer>) -> Result<Lookups<L::Objects>, String> {
        let mut found: BTreeMap<_, _> =
            answers.into_iter().map(|answer| (answer.query, Found::Json(answer.objects))).collect();
        for KeptAnswer { query, id, hidden } in kept {
            let objects = self.kept.get(&id).filter(|_| hidden.is_none());
            found.insert(query, Found::Kept(objects.ok_or_else(|| format!("answer {id} is not kept"))?.clone()));
        }
        Ok(Lookups::new(found))
    }

    fn call(&self, id: u32) -> Result<(&L::Program, &L::Input), String> {
        let program = self.programs.get(&id).ok_or_else(|| format!("program {id} is not loaded"))?;
        Ok((program, self.input.as_ref().ok_or("no input is set")?))
    }
}

/// Drops the byte-order mark and the carriage returns with which an editor may have saved a source.
pub fn normalize_source(text: &mut String) {
    *text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
}

#[expect(clippy::derivable_impls, reason = "the type is generated")]
impl Default for Analysis {
    fn default() -> Self {
        Self {
            inventory_kinds: Vec::new(),
            looks_up: false,
            validates: false,
            mutates: false,
            claims: false,
            warnings: Vec::new(),
        }
    }
}

impl Diagnostic {
    /// A refusal of `file` at no particular line.
    pub fn new(file: &str, message: impl ToString) -> Self {
        Self { message: message.to_string(), file: file.to_owned(), line: 0, column: 0 }
    }

    /// Places it at a line and column that count from 1.
    pub fn at(self, line: usize, column: usize) -> Self {
        Self { line: line.try_into().unwrap_or(0), column: column.try_into().unwrap_or(0), ..self }
    }

    /// Places it at a byte offset of `text`.
    pub fn at_offset(self, text: &str, offset: usize) -> Self {
        let mut lines = text.get(..offset).unwrap_or(text).split('\n');
        self.at(lines.clone().count(), lines.next_back().map_or(0, |line| line.chars().count()) + 1)
    }
}

impl Source {
    /// The file of a language that has no libraries.
    pub fn into_only_file(self) -> Result<File, Diagnostic> {
        let only = <[File; 1]>::try_from(self.files).map(|[file]| file);
        only.map_err(|files| Diagnostic::new("", format!("expected one file, not {}", files.len())))
    }
}

/// Exports a [`Language`] as the `engine` world, when built for Wasm.
#[macro_export]
macro_rules! export_engine {
    ($language:ty) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            use $crate::{
                bindings::{Guest, Moment, Program},
                *,
            };

    thread_local!(static ENGINE: std::cell::RefCell<Engine<$language>> = Default::default());

            struct Exports;

            impl Guest for Exports {
                fn load(source: Source, parameters: String) -> Result<Program, Diagnostic> {
                    let id = ENGINE.with_borrow_mut(|engine| engine.load(source, &parameters))?;
                    Ok(Program { id, reads_inventory: false })
                }

                fn unload(program: u32) {
                    ENGINE.with_borrow_mut(|engine| engine.unload(program));
                }

                fn set_input(input: String, _: Moment) -> Result<(), String> {
                    ENGINE.with_borrow_mut(|engine| engine.set_input(&input))
                }

                fn set_draft(request: String, _: Moment) -> Result<(), String> {
                    ENGINE.with_borrow_mut(|engine| engine.set_draft(&request))
                }

                fn patch_draft(changes: Vec<Change>) -> Result<(), String> {
                    ENGINE.with_borrow_mut(|engine| engine.patch_draft(&changes))
                }

                fn keep(id: u32, objects: Vec<String>) -> Result<(), String> {
                    ENGINE.with_borrow_mut(|engine| engine.keep(id, &objects));
                    Ok(())
                }

                fn forget(id: u32) {
                    ENGINE.with_borrow_mut(|engine| engine.forget(id));
                }

                fn review(
                    program: u32,
                    answers: Vec<Answer>,
                    kept: Vec<KeptAnswer>,
                ) -> (Result<ReviewStep, String>, String) {
                    (ENGINE.with_borrow(|engine| engine.review_step(program, answers, kept)), String::new())
                }

                fn mutate(
                    program: u32,
                    answers: Vec<Answer>,
                    kept: Vec<KeptAnswer>,
                ) -> (Result<ReviewStep, String>, String) {
                    (ENGINE.with_borrow(|engine| engine.mutate(program, answers, kept)), String::new())
                }

                fn render(
                    program: u32,
                    answers: Vec<Answer>,
                    kept: Vec<KeptAnswer>,
                ) -> (Result<RenderStep, String>, String) {
                    (ENGINE.with_borrow(|engine| engine.render_with_kept(program, answers, kept)), String::new())
                }

                fn claims(program: u32) -> (Result<Vec<Claim>, String>, String) {
                    (ENGINE.with_borrow(|engine| engine.claims(program)), String::new())
                }

                fn analyze(program: u32) -> Analysis {
                    ENGINE.with_borrow(|engine| engine.analyze(program))
                }

                fn update_inventory(_: Vec<String>, _: Option<String>) -> Result<(), String> {
                    Err("this language has no inventory".to_owned())
                }
            }

    $crate::bindings::export!(Exports with_types_in $crate::bindings);
        };
    };
}
