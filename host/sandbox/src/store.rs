//! The store of one instance, where every limit on a call is applied.

use std::{cell::RefCell, mem, time::Instant};

use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline};
use witgate_limits::{Limit, Limits};

use crate::{Call, CallError, Sandbox, call::Stopwatch, error::excerpt, wasi::Wasi};

/// Core instances in one component, and likewise its memories and its tables. Python's has about twenty.
pub(crate) const MAX_INSTANCES: u32 = 128;
/// Resource handles that one instance holds at once. They live in the host's memory.
const MAX_HANDLES: usize = 10_000;
pub(crate) const TABLE_ELEMENT_SIZE: usize = size_of::<usize>();

/// A guest is large once it has more than the `memory` limit divided by this.
const SMALL_PART: usize = 8;

type Permission = Box<dyn FnMut(Instant) -> bool>;

/// Carries a breach from a callback out through the guest's frames.
#[derive(Debug, thiserror::Error)]
#[error("exceeded the {0} limit")]
pub(crate) struct Exceeded(pub(crate) Limit);

pub(crate) struct State {
    pub(crate) wasi: Wasi,
    memory: MemoryBudget,
    stopwatch: Option<Stopwatch>,
}

pub(crate) struct LimitedStore {
    store: Store<State>,
    sandbox: Sandbox,
}

impl LimitedStore {
    /// `memory` is [`Limit::ClusterEngineMemory`] or [`Limit::Memory`].
    pub(crate) fn new(sandbox: &Sandbox, engine: &wasmtime::Engine, memory: Limit) -> Self {
        let limits = sandbox.limits();
        let size = if memory == Limit::ClusterEngineMemory { limits.cluster_engine_memory } else { limits.memory };
        let memory = MemoryBudget { limit: memory, size: size.0, used: 0, deadline: None };
        let mut store = Store::new(engine, State { wasi: Wasi::default(), memory, stopwatch: None });
        store.limiter(|state| &mut state.memory);
        // Wasmtime counts each string and list against this before it copies it.
        store.set_hostcall_fuel(limits.output.0);
        store.set_max_component_handles(MAX_HANDLES);
        store.epoch_deadline_callback(|mut store| {
            store.data_mut().stopwatch.as_mut().map_or(Ok(()), Stopwatch::tick).map_err(Exceeded)?;
            Ok(UpdateDeadline::Continue(1))
        });
        Self { store, sandbox: sandbox.clone() }
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.sandbox.limits()
    }

    /// The size of all memories and tables.
    pub(crate) fn memory(&self) -> usize {
        self.store.data().memory.used
    }

    /// Runs guest code on the call's budgets.
    pub(crate) fn enter<T>(
        &mut self,
        call: &mut Call,
        work: impl FnOnce(&mut Store<State>) -> wasmtime::Result<T>,
    ) -> Result<T, CallError> {
        let limits = self.sandbox.limits();
        let stopwatch = call.start_stopwatch(limits).map_err(|limit| limits.breach(limit))?;
        let state = self.store.data_mut();
        state.memory.deadline = Some(call.deadline);
        // A warm instance may be large already.
        state.memory.await_permission(state.memory.used).map_err(|Exceeded(limit)| limits.breach(limit))?;
        state.stopwatch = Some(stopwatch);
        state.wasi = Wasi::new(call, limits);

        self.store.set_epoch_deadline(1);
        let running = self.sandbox.0.ticker.enter();
        let result = work(&mut self.store);
        drop(running);

        let state = self.store.data_mut();
        if let Some(stopwatch) = state.stopwatch.take() {
            call.charge(stopwatch);
        }
        let logged = call.append_log(&String::from_utf8_lossy(&mem::take(&mut state.wasi.log)), limits);
        let value = result.map_err(|error| match breached(&error) {
            Some(limit) => limits.breach(limit).into(),
            None => CallError::Trap(excerpt(error.root_cause().to_string().trim_start_matches("wasm trap: "))),
        })?;
        logged.map_err(|limit| limits.breach(limit))?;
        Ok(value)
    }
}

/// The limit behind an error, if any. Wasmtime keeps the types of two such errors private, so they are known by text.
fn breached(error: &wasmtime::Error) -> Option<Limit> {
    if let Some(Exceeded(limit)) = error.downcast_ref() {
        return Some(*limit);
    }
    match error.downcast_ref() {
        Some(Trap::StackOverflow) => Some(Limit::Stack),
        Some(Trap::MemoryOutOfBounds) => {
            error.chain().any(|cause| is_below_address_zero(&cause.to_string())).then_some(Limit::Stack)
        }
        Some(_) => None,
        None => error.root_cause().to_string().contains("fuel allocated for hostcalls").then_some(Limit::Output),
    }
}

/// Rust and C keep a second stack at the start of linear memory. It grows down, so overflowing it wraps around.
fn is_below_address_zero(fault: &str) -> bool {
    const LARGEST_FRAME: u64 = 1 << 20;
    let digits = fault.strip_prefix("memory fault at wasm address 0x").and_then(|rest| rest.split(' ').next());
    let address = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    address.is_some_and(|address| address.abs_diff(1 << 32) < LARGEST_FRAME)
}

/// One total for all the memories and tables of a store.
struct MemoryBudget {
    limit: Limit,
    size: usize,
    used: usize,
    /// The deadline of the call under way.
    deadline: Option<Instant>,
}

impl MemoryBudget {
    fn await_permission(&self, total: usize) -> Result<(), Exceeded> {
        let agrees = |deadline| PERMISSION.with_borrow_mut(|ask| ask.as_mut().is_none_or(|ask| ask(deadline)));
        let is_allowed = total <= self.size / SMALL_PART || self.deadline.is_none_or(agrees);
        if is_allowed { Ok(()) } else { Err(Exceeded(Limit::RequestTime)) }
    }

    /// Going past the budget stops the guest: were it only told "no", it would fail without naming the limit.
    fn grow(&mut self, current: usize, desired: usize, maximum: Option<usize>, unit: usize) -> wasmtime::Result<bool> {
        let total = desired.saturating_sub(current).saturating_mul(unit).saturating_add(self.used);
        if total > self.size {
            return Err(Exceeded(self.limit).into());
        }
        let allowed = maximum.is_none_or(|maximum| desired <= maximum);
        if allowed {
            self.await_permission(total)?;
            self.used = total;
        }
        Ok(allowed)
    }
}

impl ResourceLimiter for MemoryBudget {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, TABLE_ELEMENT_SIZE)
    }

    fn instances(&self) -> usize {
        MAX_INSTANCES as usize
    }

    fn tables(&self) -> usize {
        MAX_INSTANCES as usize
    }

    /// Fewer, since each reserves gigabytes of addresses.
    fn memories(&self) -> usize {
        16
    }
}

thread_local! {
    static PERMISSION: RefCell<Option<Permission>> = const { RefCell::new(None) };
}

/// Runs `work`, whose guests need `may_be_large` to agree before they have more than an eighth of their memory. That
/// may block until the deadline that it is given, and is dropped when `work` ends. So a caller can bound their sum.
pub fn with_growth_permission<T>(may_be_large: impl FnMut(Instant) -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Ending;
    impl Drop for Ending {
        fn drop(&mut self) {
            PERMISSION.take();
        }
    }
    PERMISSION.set(Some(Box::new(may_be_large)));
    let _ending = Ending;
    work()
}
