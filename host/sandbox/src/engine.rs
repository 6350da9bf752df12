//! witgate's own language engines: trusted code that runs untrusted sources, in instances that stay warm.

use std::{fmt, time::Duration};

use wasmtime::component::{ComponentNamedList, InstancePre, Lift, Lower, TypedFunc};
use witgate_limits::Limit;

use crate::{
    Analysis, Answer, Call, CallError, Change, Claim, Diagnostic, KeptAnswer, LoadError, Program, RenderStep,
    ReviewStep, Sandbox, Source, digest,
    generated::witgate::engine::types::Moment,
    runtime::Allocator,
    store::{LimitedStore, State},
    wasi,
};

/// An engine as the build embeds it.
#[derive(Clone, Copy)]
pub struct EngineImage {
    /// Its directory under `engines/`.
    pub name: &'static str,
    pub component: &'static [u8],
    /// The output of [`precompile`](crate::precompile), or nothing. It is run unchecked.
    pub precompiled: &'static [u8],
}

impl fmt::Debug for EngineImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// A compiled and linked engine.
#[derive(Clone)]
pub struct Engine {
    pub(crate) sandbox: Sandbox,
    pub(crate) linked: InstancePre<State>,
    precompiled: bool,
}

impl Sandbox {
    /// Loads one of witgate's own engines.
    pub fn engine(&self, image: &EngineImage) -> Result<Engine, LoadError> {
        let embedded = self.load_embedded(image.precompiled, Allocator::InPlace, Allocator::OnDemand);
        let precompiled = embedded.is_ok();
        let component = embedded.or_else(|error| {
            tracing::info!(engine = image.name, %error, "the precompiled engine does not suit this machine");
            let compiler = self.wasmtime_engine(Allocator::OnDemand)?;
            let compile = || compiler.precompile_component(image.component).map_err(LoadError::invalid);
            self.load_compiled(Allocator::OnDemand, &self.compiled(&digest(image.component), compile)?)
        })?;
        Ok(Engine { sandbox: self.clone(), linked: wasi::link(&component)?, precompiled })
    }
}

impl Engine {
    /// Whether the embedded machine code suited this machine, so that nothing had to be compiled.
    pub fn is_precompiled(&self) -> bool {
        self.precompiled
    }

    /// `memory` is [`Limit::Memory`] or [`Limit::ClusterEngineMemory`].
    pub fn instantiate(&self, memory: Limit) -> Result<EngineInstance, CallError> {
        let mut store = LimitedStore::new(&self.sandbox, self.linked.engine(), memory);
        let exports = store.enter(&mut Call::without_deadline(), |store| {
            let instance = self.linked.instantiate(&mut *store)?;
            Ok(Exports {
                load: instance.get_typed_func(&mut *store, "load")?,
                unload: instance.get_typed_func(&mut *store, "unload")?,
                set_input: instance.get_typed_func(&mut *store, "set-input")?,
                set_draft: instance.get_typed_func(&mut *store, "set-draft")?,
                patch_draft: instance.get_typed_func(&mut *store, "patch-draft")?,
                keep: instance.get_typed_func(&mut *store, "keep")?,
                forget: instance.get_typed_func(&mut *store, "forget")?,
                review: instance.get_typed_func(&mut *store, "review")?,
                mutate: instance.get_typed_func(&mut *store, "mutate")?,
                render: instance.get_typed_func(&mut *store, "render")?,
                claims: instance.get_typed_func(&mut *store, "claims")?,
                update_inventory: instance.get_typed_func(&mut *store, "update-inventory")?,
                analyze: instance.get_typed_func(&mut *store, "analyze")?,
            })
        })?;
        Ok(EngineInstance { store, exports, moment: None })
    }
}

/// A result, and what the program printed.
type Printing<T> = ((Result<T, String>, String),);
type Evaluate<'a, T> = TypedFunc<(u32, &'a [Answer<'a>], &'a [KeptAnswer]), Printing<T>>;
type SetInput<'a> = TypedFunc<(&'a str, Moment), UnitResult>;
type UnitResult = (Result<(), String>,);

/// The `engine` world. Generated bindings would take JSON as `&String`, which costs a copy of every request.
struct Exports {
    load: TypedFunc<(&'static Source, &'static str), (Result<Program, Diagnostic>,)>,
    unload: TypedFunc<(u32,), ()>,
    set_input: SetInput<'static>,
    set_draft: SetInput<'static>,
    patch_draft: TypedFunc<(&'static [Change<'static>],), UnitResult>,
    keep: TypedFunc<(u32, &'static [&'static str]), UnitResult>,
    forget: TypedFunc<(u32,), ()>,
    review: Evaluate<'static, ReviewStep>,
    mutate: Evaluate<'static, ReviewStep>,
    render: Evaluate<'static, RenderStep>,
    claims: TypedFunc<(u32,), Printing<Vec<Claim>>>,
    update_inventory: TypedFunc<(&'static [String], Option<&'static str>), UnitResult>,
    analyze: TypedFunc<(u32,), (Analysis,)>,
}

/// A warm instance with the programs of one owner. Drop it after any error but [`CallError::Failed`].
pub struct EngineInstance {
    store: LimitedStore,
    exports: Exports,
    /// The clock and the seed that the input was set with.
    moment: Option<(Duration, u64)>,
}

impl EngineInstance {
    /// Compiles a source with its parameters.
    pub fn load(
        &mut self,
        call: &mut Call,
        source: &Source,
        parameters: &str,
    ) -> Result<Result<Program, Diagnostic>, CallError> {
        let limits = self.store.limits();
        if source.files.iter().map(|file| file.text.len()).sum::<usize>() > limits.source_size.0 {
            return Err(limits.breach(Limit::SourceSize).into());
        }
        self.store.enter(call, |store| Ok(self.exports.load.call(store, (source, parameters))?.0))
    }

    pub fn unload(&mut self, call: &mut Call, program: u32) -> Result<(), CallError> {
        self.store.enter(call, |store| self.exports.unload.call(store, (program,)))
    }

    /// Sets the request or subject for the calls that follow, with this call's clock and seed.
    pub fn set_input(&mut self, call: &mut Call, input: &str) -> Result<(), CallError> {
        self.set(call, self.exports.set_input, input)
    }

    /// As [`Self::set_input`], for calls of [`Self::mutate`].
    pub fn set_draft(&mut self, call: &mut Call, request: &str) -> Result<(), CallError> {
        self.set(call, self.exports.set_draft, request)
    }

    /// Changes the draft's object.
    pub fn patch_draft(&mut self, call: &mut Call, changes: &[Change]) -> Result<(), CallError> {
        let (patched,) = self.store.enter(call, |store| self.exports.patch_draft.call(store, (changes,)))?;
        patched.map_err(CallError::Failed)
    }

    fn set<'a>(&mut self, call: &mut Call, export: SetInput<'a>, input: &'a str) -> Result<(), CallError> {
        self.moment = Some((call.now, call.seed));
        let moment = call.moment();
        let (set,) = self.store.enter(call, |store| export.call(store, (input, moment)))?;
        set.map_err(CallError::Failed)
    }

    /// Whether the input was set with this call's clock and seed.
    pub fn has_moment_of(&self, call: &Call) -> bool {
        self.moment == Some((call.now, call.seed))
    }

    /// Has the objects of an answer parsed, for the calls that name `id` in a [`KeptAnswer`].
    pub fn keep(&mut self, call: &mut Call, id: u32, objects: &[&str]) -> Result<(), CallError> {
        let (kept,) = self.store.enter(call, |store| self.exports.keep.call(store, (id, objects)))?;
        kept.map_err(CallError::Failed)
    }

    pub fn forget(&mut self, call: &mut Call, id: u32) -> Result<(), CallError> {
        self.store.enter(call, |store| self.exports.forget.call(store, (id,)))
    }

    pub fn review(
        &mut self,
        call: &mut Call,
        program: u32,
        answers: &[Answer],
        kept: &[KeptAnswer],
    ) -> Result<ReviewStep, CallError> {
        self.step(call, self.exports.review, (program, answers, kept))
    }

    /// The verdict has a patch and no violations.
    pub fn mutate(
        &mut self,
        call: &mut Call,
        program: u32,
        answers: &[Answer],
        kept: &[KeptAnswer],
    ) -> Result<ReviewStep, CallError> {
        self.step(call, self.exports.mutate, (program, answers, kept))
    }

    pub fn render(
        &mut self,
        call: &mut Call,
        program: u32,
        answers: &[Answer],
        kept: &[KeptAnswer],
    ) -> Result<RenderStep, CallError> {
        self.step(call, self.exports.render, (program, answers, kept))
    }

    pub fn claims(&mut self, call: &mut Call, program: u32) -> Result<Vec<Claim>, CallError> {
        self.step(call, self.exports.claims, (program,))
    }

    /// Puts an object at a path below `data.inventory`, or with `None` deletes it.
    pub fn update_inventory(
        &mut self,
        call: &mut Call,
        path: &[String],
        object: Option<&str>,
    ) -> Result<(), CallError> {
        let (updated,) = self.store.enter(call, |store| self.exports.update_inventory.call(store, (path, object)))?;
        updated.map_err(CallError::Failed)
    }

    pub fn analyze(&mut self, call: &mut Call, program: u32) -> Result<Analysis, CallError> {
        self.store.enter(call, |store| Ok(self.exports.analyze.call(store, (program,))?.0))
    }

    /// The size of its memories and tables in bytes, which never shrinks.
    pub fn memory(&self) -> usize {
        self.store.memory()
    }

    fn step<Arguments: ComponentNamedList + Lower, T: Lift>(
        &mut self,
        call: &mut Call,
        evaluate: TypedFunc<Arguments, Printing<T>>,
        arguments: Arguments,
    ) -> Result<T, CallError> {
        let ((step, printed),) = self.store.enter(call, |store| evaluate.call(store, arguments))?;
        let limits = self.store.limits();
        call.append_log(&printed, limits).map_err(|limit| limits.breach(limit))?;
        step.map_err(CallError::Failed)
    }
}
