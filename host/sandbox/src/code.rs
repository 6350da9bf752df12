//! The machine code of an uploaded component, which is instantiated afresh for every call.

use std::{
    sync::{Arc, OnceLock},
    thread,
};

use wasmtime::{
    PoolConcurrencyLimitError, Store,
    component::{ComponentType, Instance, InstancePre, Lift, TypedFunc},
};
use witgate_limits::Limit;

use crate::{
    Answer, Call, CallError, Description, Effort, GuestKind, LoadError, RenderStep, ReviewStep, compiler,
    error::excerpt,
    runtime::{Allocator, Compiled, Runtime},
    store::{LimitedStore, State},
    wasi,
};

/// The shape that `review` and `render` share.
type EntryPoint<'a, T> = TypedFunc<(&'a str, &'a str, &'a [Answer]), (Result<T, String>,)>;

/// A compiled and linked component.
pub(crate) struct CompiledGuest {
    pub(crate) kind: GuestKind,
    runtime: Arc<Runtime>,
    linked: InstancePre<State>,
    /// The same code outside the pool, made when the pool is first found full.
    overflow: OnceLock<InstancePre<State>>,
}

impl CompiledGuest {
    pub(crate) fn load(
        runtime: &Arc<Runtime>,
        guest: &[u8],
        digest: &str,
        effort: Effort,
    ) -> Result<(Self, Description), LoadError> {
        let compiled = runtime.compiled(digest, || compiler::compile(runtime, effort, guest))?;
        // The pool refuses a component that does not fit one slot, such as one with two memories.
        let component =
            runtime.load(Allocator::Pooled, &compiled).or_else(|_| runtime.load(Allocator::OnDemand, &compiled))?;
        drop(compiled);

        let kind = GuestKind::of(&component)?;
        let code = Self { kind, runtime: runtime.clone(), linked: wasi::link(&component)?, overflow: OnceLock::new() };
        // On a thread of its own, so that loading asks nothing of the caller's stack.
        let description = thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(runtime.thread_stack_size());
            let describing = thread.spawn_scoped(scope, || code.describe()).map_err(LoadError::host)?;
            describing.join().map_err(|_| LoadError::host("the thread that ran `describe` panicked"))?
        })?;
        Ok((code, description))
    }

    pub(crate) fn size(&self) -> usize {
        let image = self.linked.component().image_range();
        image.end.addr() - image.start.addr()
    }

    pub(crate) fn is_command(&self) -> bool {
        let signature = self.linked.component().component_type();
        signature.exports(self.linked.engine()).any(|(name, _)| name.starts_with("wasi:cli/run@"))
    }

    pub(crate) fn step<T: ComponentType + Lift + 'static>(
        &self,
        call: &mut Call,
        arguments: (&str, &str, &[Answer]),
    ) -> Result<T, CallError> {
        let (step,) = self.with_instance(call, |store, instance| {
            let entry: EntryPoint<T> = instance.get_typed_func(&mut *store, self.kind.export())?;
            entry.call(store, arguments)
        })?;
        step.map_err(CallError::Failed)
    }

    fn with_instance<T>(
        &self,
        call: &mut Call,
        work: impl Fn(&mut Store<State>, Instance) -> wasmtime::Result<T>,
    ) -> Result<T, CallError> {
        let mut attempt = |linked: &InstancePre<State>| {
            LimitedStore::new(&self.runtime, linked.engine(), Limit::Memory).enter(call, |store| {
                match linked.instantiate(&mut *store) {
                    Err(error) if error.is::<PoolConcurrencyLimitError>() => Ok(None),
                    instance => work(store, instance?).map(Some),
                }
            })
        };
        if let Some(value) = attempt(&self.linked)? {
            return Ok(value);
        }
        let overflow = self.overflow().map_err(|error| CallError::Trap(error.to_string()))?;
        attempt(overflow)?.ok_or_else(|| CallError::Trap("the host has no room for an instance".into()))
    }

    fn overflow(&self) -> Result<&InstancePre<State>, LoadError> {
        if let Some(linked) = self.overflow.get() {
            return Ok(linked);
        }
        let linked = wasi::link(&self.runtime.load(Allocator::OnDemand, &Compiled::of(self.linked.component())?)?)?;
        Ok(self.overflow.get_or_init(|| linked))
    }

    /// Checks the types of the exports, and calls `describe`.
    fn describe(&self) -> Result<Description, LoadError> {
        let mut call = Call::without_deadline();
        let described = self.with_instance(&mut call, |store, instance| {
            let name = self.kind.export();
            let entry = match self.kind {
                GuestKind::Policy => instance.get_typed_func(&mut *store, name).map(|_: EntryPoint<ReviewStep>| ()),
                GuestKind::Template => instance.get_typed_func(&mut *store, name).map(|_: EntryPoint<RenderStep>| ()),
            };
            match (entry, instance.get_typed_func::<(), (Description,)>(&mut *store, "describe")) {
                (Err(error), _) => Ok(Err(wrong_type(name, &error))),
                (_, Err(error)) => Ok(Err(wrong_type("describe", &error))),
                (Ok(()), Ok(describe)) => Ok(Ok(describe.call(store, ())?.0)),
            }
        });
        described.map_err(|error| match error {
            CallError::Breach(breach) => LoadError::Breach(breach),
            // The log has a panic's message, and `describe` is given nothing secret.
            CallError::Trap(trap) if !call.log().is_empty() => {
                LoadError::Describe(CallError::Trap(format!("{trap}, after logging: {}", excerpt(call.log()))))
            }
            error => LoadError::Describe(error),
        })?
    }
}

fn wrong_type(export: &str, error: &wasmtime::Error) -> LoadError {
    LoadError::WrongWorld(excerpt(&format!("`{export}` has the wrong type: {}", error.root_cause())))
}

#[cfg(test)]
mod tests {
    use witgate_limits::Limits;

    use super::*;
    use crate::{Config, codegen::Layout, runtime::POOL_SLOTS};

    fn misbehave(layout: Layout) -> CompiledGuest {
        let shared = witgate_test_guests::config(Limits::default());
        let config = Config { limits: shared.limits, cache_dir: shared.cache_dir, compiler: shared.compiler };
        let mut runtime = Runtime::new(config).unwrap();
        runtime.layout = layout;
        let guest = witgate_test_guests::bytes("misbehave");
        CompiledGuest::load(&Arc::new(runtime), &guest, &crate::digest(&guest), Effort::Full).unwrap().0
    }

    fn review(component: &CompiledGuest, parameters: &str) -> Result<ReviewStep, CallError> {
        component.step(&mut Call::without_deadline(), ("{}", parameters, &[]))
    }

    #[test]
    fn a_call_succeeds_when_every_slot_of_the_pool_is_taken() {
        let component = misbehave(Layout::Roomy);
        let CompiledGuest { runtime, linked, overflow, .. } = &component;
        let occupy = |_| {
            let mut store = LimitedStore::new(runtime, linked.engine(), Limit::Memory);
            store.enter(&mut Call::without_deadline(), |store| linked.instantiate(store)).unwrap();
            store
        };
        let _occupants: Vec<_> = (0..POOL_SLOTS).map(occupy).collect();
        assert!(overflow.get().is_none());
        review(&component, "{}").unwrap();
        assert!(overflow.get().is_some());
    }

    #[test]
    fn a_slot_gives_a_hogs_memory_back() {
        let component = misbehave(Layout::Roomy);
        review(&component, r#"{"mode": "grow", "amount": 16}"#).unwrap();
        let pool = component.linked.engine().pooling_allocator_metrics().unwrap();
        assert_eq!(pool.memories(), 0);
        assert!((1..1 << 20).contains(&pool.unused_memory_bytes_resident()));
    }

    #[test]
    fn guests_run_under_the_same_limits_when_addresses_are_short() {
        let component = misbehave(Layout::Compact);
        assert!(component.linked.engine().pooling_allocator_metrics().is_none());
        review(&component, r#"{"mode": "grow", "amount": 20}"#).unwrap();
        let breach = Limits::default().breach(Limit::Memory);
        assert_eq!(review(&component, r#"{"mode": "grow"}"#), Err(breach.into()));
    }
}
