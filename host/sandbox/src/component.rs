//! A policy or template that is a component. All are run as untrusted, those of the library too.

use std::{fmt, sync::OnceLock, thread};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use wasmtime::{
    PoolConcurrencyLimitError, Store,
    component::{ComponentType, Instance, InstancePre, Lift, TypedFunc},
};
use witgate_limits::Limit;

use crate::{
    Answer, Call, CallError, Claim, Description, Effort, LibraryImage, LoadError, RenderStep, ReviewStep, Sandbox,
    compiler,
    error::excerpt,
    package::{self, PackagedSource, Unpacked},
    runtime::{Allocator, Compiled},
    store::{LimitedStore, State},
    wasi,
};

/// In memory, a package's section may take this many times its text: an empty file or kind is mostly its lengths.
const PARSED: usize = 3;

/// The shape that `review` and `render` share.
type EntryPoint<'a, T> = TypedFunc<(&'a str, &'a str, &'a [Answer<'a>]), (Result<T, String>,)>;
/// The export `claims`.
type Claims<'a> = TypedFunc<(&'a str, &'a str), (Result<Vec<Claim>, String>,)>;

/// The name of a component's bytes: `sha256:` and 64 hexadecimal digits.
pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Which of the public WIT worlds a component implements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GuestKind {
    Policy,
    Template,
}

impl GuestKind {
    fn export(self) -> &'static str {
        match self {
            Self::Policy => "review",
            Self::Template => "render",
        }
    }

    fn of(component: &wasmtime::component::Component) -> Result<Self, LoadError> {
        let exports = |name| component.get_export_index(None, name).is_some();
        let wrong = |reason: &str| Err(LoadError::WrongWorld(reason.to_owned()));
        match (exports(Self::Policy.export()), exports(Self::Template.export())) {
            (false, false) => wrong("it exports neither `review` nor `render`"),
            (true, true) => wrong("it exports both `review` and `render`"),
            _ if !exports("describe") => wrong("it does not export `describe`"),
            (true, false) => Ok(Self::Policy),
            (false, true) => Ok(Self::Template),
        }
    }
}

impl fmt::Display for GuestKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Policy => "policy",
            Self::Template => "template",
        })
    }
}

/// A policy or template, loaded from a file.
pub struct Component {
    body: Body,
    digest: String,
}

/// The caller runs a source on an engine.
enum Body {
    Compiled { code: CompiledGuest, description: Description, guest_size: usize, is_package: bool },
    Source { source: PackagedSource, has_engine: bool },
}

impl Sandbox {
    /// Checks an untrusted component, compiles it or finds it in the cache, links it, and asks it to describe itself.
    /// Of a [`package`], it takes only the guest or the source.
    pub fn load(&self, file: &[u8]) -> Result<Component, LoadError> {
        self.load_hashed(file, digest(file), Effort::Full)
    }

    /// As [`Self::load`], for a caller that has the file's [`digest`] already, and may want it to give up early.
    pub fn load_hashed(&self, file: &[u8], digest: String, effort: Effort) -> Result<Component, LoadError> {
        let guest = match package::unpack(file, self.limits())? {
            Unpacked::Source(source) => {
                let has_engine = package::nested_components(file).next().is_some();
                return Ok(Component { body: Body::Source { source, has_engine }, digest });
            }
            Unpacked::Guest(guest) => guest,
        };
        // Code is cached as the guest's, so packaging a guest does not compile it again.
        let is_package = guest.len() < file.len();
        let of_guest = if is_package { self::digest(guest) } else { digest.clone() };
        let (code, description) = CompiledGuest::load(self, guest, &of_guest, effort)?;
        Ok(Component { body: Body::Compiled { code, description, guest_size: guest.len(), is_package }, digest })
    }
}

impl Component {
    pub(crate) fn of_library(
        sandbox: &Sandbox,
        loaded: &wasmtime::component::Component,
        image: &LibraryImage,
    ) -> Result<Self, LoadError> {
        let (code, description) = CompiledGuest::link(sandbox, loaded)?;
        let body = Body::Compiled { code, description, guest_size: image.size, is_package: false };
        Ok(Self { body, digest: image.digest.to_owned() })
    }

    /// The [`digest`] of the whole file.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    pub fn kind(&self) -> GuestKind {
        match &self.body {
            Body::Compiled { code, .. } => code.kind,
            Body::Source { source, .. } => source.world,
        }
    }

    pub fn description(&self) -> &Description {
        match &self.body {
            Body::Compiled { description, .. } => description,
            Body::Source { source, .. } => &source.description,
        }
    }

    /// The source, if the file is a package of one. It then runs on an engine, and not through this.
    pub fn source(&self) -> Option<&PackagedSource> {
        if let Body::Source { source, .. } = &self.body { Some(source) } else { None }
    }

    /// Whether the file has a command for `wasmtime run`.
    pub fn is_command(&self) -> bool {
        let (code, is_package) = match &self.body {
            Body::Compiled { code, is_package, .. } => (code, is_package),
            Body::Source { has_engine, .. } => return *has_engine,
        };
        let signature = code.linked.component().component_type();
        *is_package || signature.exports(code.linked.engine()).any(|(name, _)| name.starts_with("wasi:cli/run@"))
    }

    /// The bytes of the file that witgate runs: the guest, or the source.
    pub fn guest_size(&self) -> usize {
        match &self.body {
            Body::Compiled { guest_size, .. } => *guest_size,
            Body::Source { source, .. } => source.size(),
        }
    }

    /// The most memory that its compiled code, or its source, can take, in bytes.
    pub fn code_size(&self) -> usize {
        match &self.body {
            Body::Compiled { code, .. } => {
                let image = code.linked.component().image_range();
                image.end.addr() - image.start.addr()
            }
            Body::Source { source, .. } => PARSED * serde_json::to_vec(source).map_or(0, |json| json.len()),
        }
    }

    /// One round of a policy, on a fresh instance.
    pub fn review(
        &self,
        call: &mut Call,
        request: &str,
        parameters: &str,
        answers: &[Answer],
    ) -> Result<ReviewStep, CallError> {
        self.code_of(GuestKind::Policy)?.step(call, (request, parameters, answers))
    }

    /// Whether it is a compiled policy that exports `claims`.
    pub fn has_claims(&self) -> bool {
        self.code_of(GuestKind::Policy).is_ok_and(CompiledGuest::has_claims)
    }

    /// The keys that a policy claims for an object, on a fresh instance.
    pub fn claims(&self, call: &mut Call, object: &str, parameters: &str) -> Result<Vec<Claim>, CallError> {
        let (claims,) = self.code_of(GuestKind::Policy)?.with_instance(call, |store, instance| {
            let claims: Claims = instance.get_typed_func(&mut *store, "claims")?;
            claims.call(store, (object, parameters))
        })?;
        claims.map_err(CallError::Failed)
    }

    /// One round of a template, on a fresh instance.
    pub fn render(
        &self,
        call: &mut Call,
        subject: &str,
        parameters: &str,
        answers: &[Answer],
    ) -> Result<RenderStep, CallError> {
        self.code_of(GuestKind::Template)?.step(call, (subject, parameters, answers))
    }

    fn code_of(&self, kind: GuestKind) -> Result<&CompiledGuest, CallError> {
        let problem = match &self.body {
            Body::Compiled { code, .. } if code.kind == kind => return Ok(code),
            Body::Compiled { code, .. } => format!("the component is a {}, not a {kind}", code.kind),
            Body::Source { .. } => "the component holds a source, which needs its engine".to_owned(),
        };
        Err(CallError::Failed(problem))
    }
}

impl fmt::Debug for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.digest)
    }
}

/// A compiled and linked component, which is instantiated afresh for every call.
struct CompiledGuest {
    kind: GuestKind,
    sandbox: Sandbox,
    linked: InstancePre<State>,
    /// The same code outside the pool, made when the pool is first found full.
    overflow: OnceLock<InstancePre<State>>,
}

impl CompiledGuest {
    fn load(sandbox: &Sandbox, guest: &[u8], digest: &str, effort: Effort) -> Result<(Self, Description), LoadError> {
        let compiled = sandbox.compiled(digest, || compiler::compile(sandbox, effort, guest))?;
        // The pool refuses a component that does not fit one slot, such as one with two memories.
        let component = sandbox
            .load_compiled(Allocator::Pooled, &compiled)
            .or_else(|_| sandbox.load_compiled(Allocator::OnDemand, &compiled))?;
        drop(compiled);
        Self::link(sandbox, &component)
    }

    fn link(sandbox: &Sandbox, component: &wasmtime::component::Component) -> Result<(Self, Description), LoadError> {
        let kind = GuestKind::of(component)?;
        let code = Self { kind, sandbox: sandbox.clone(), linked: wasi::link(component)?, overflow: OnceLock::new() };
        // On a thread of its own, so that loading asks nothing of the caller's stack.
        let description = thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(sandbox.thread_stack_size());
            let describing = thread.spawn_scoped(scope, || code.describe()).map_err(LoadError::host)?;
            describing.join().map_err(|_| LoadError::host("the thread that ran `describe` panicked"))?
        })?;
        Ok((code, description))
    }

    fn has_claims(&self) -> bool {
        self.linked.component().get_export_index(None, "claims").is_some()
    }

    fn step<T: ComponentType + Lift + 'static>(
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
            LimitedStore::new(&self.sandbox, linked.engine(), Limit::Memory).enter(call, |store| {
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
        let code = Compiled::InMemory(self.linked.component().serialize().map_err(LoadError::host)?);
        let linked = wasi::link(&self.sandbox.load_compiled(Allocator::OnDemand, &code)?)?;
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
            if self.has_claims()
                && let Err(error) = instance.get_typed_func(&mut *store, "claims").map(|_: Claims| ())
            {
                return Ok(Err(wrong_type("claims", &error)));
            }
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
        let mut sandbox = Sandbox::new(config).unwrap();
        std::sync::Arc::get_mut(&mut sandbox.0).unwrap().layout = layout;
        let guest = witgate_test_guests::bytes("misbehave");
        CompiledGuest::load(&sandbox, &guest, &crate::digest(&guest), Effort::Full).unwrap().0
    }

    fn review(component: &CompiledGuest, parameters: &str) -> Result<ReviewStep, CallError> {
        component.step(&mut Call::without_deadline(), ("{}", parameters, &[]))
    }

    #[test]
    fn a_call_succeeds_when_every_slot_of_the_pool_is_taken() {
        let component = misbehave(Layout::Roomy);
        let CompiledGuest { sandbox, linked, overflow, .. } = &component;
        let occupy = |_| {
            let mut store = LimitedStore::new(sandbox, linked.engine(), Limit::Memory);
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
