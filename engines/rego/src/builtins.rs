//! The builtin functions.
//!
//! As in OPA without strict errors, a builtin given an argument that it cannot use is undefined.
//!
//! regorus runs the builtins in [`delegated`], which agree with OPA's and are not hot. Each call to regorus copies the
//! arguments and the result. So the builtins that policies call most are written here, and so are those that regorus
//! lacks. For the rest, the first lines of each module say how regorus differs from OPA.

pub(crate) mod absent;
mod collections;
mod delegated;
mod encoding;
mod format;
mod glob;
mod glob_overlap;
mod layout;
pub(crate) mod lookups;
mod net;
mod numbers;
pub(crate) mod objects;
mod paths;
mod patterns;
mod schema;
mod semver;
mod strings;
mod system;
mod template;
mod time;
mod tokens;
mod units;
mod x509;

use crate::{
    error::Place,
    kept::Kept,
    value::{Heap, Value},
};

pub(crate) const MAX_ARITY: usize = 4;

/// The arguments past the builtin's arity mean nothing.
pub(crate) type Arguments = [Value; MAX_ARITY];
pub(crate) type Run = fn(&mut Context, &Arguments) -> Option<Value>;

pub(crate) struct Builtin {
    pub(crate) name: &'static str,
    pub(crate) arity: usize,
    pub(crate) purity: Purity,
    pub(crate) run: Run,
}

#[derive(Clone, Copy)]
pub(crate) enum Purity {
    Pure,
    /// Pure, but its result can be far larger than its arguments, so it runs only when reached.
    Expansive,
    Impure,
}

const fn pure(name: &'static str, arity: usize, run: Run) -> Builtin {
    Builtin { name, arity, purity: Purity::Pure, run }
}

const fn expansive(name: &'static str, arity: usize, run: Run) -> Builtin {
    Builtin { name, arity, purity: Purity::Expansive, run }
}

const fn impure(name: &'static str, arity: usize, run: Run) -> Builtin {
    Builtin { name, arity, purity: Purity::Impure, run }
}

impl PartialEq for Builtin {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Builtin {
    pub(crate) fn is_replaceable(&self) -> bool {
        !self.name.starts_with("internal.") && !matches!(self.name, "walk" | "eq")
    }
}

pub(crate) fn all() -> impl Iterator<Item = &'static Builtin> {
    [
        collections::BUILTINS,
        strings::BUILTINS,
        numbers::BUILTINS,
        objects::BUILTINS,
        patterns::BUILTINS,
        encoding::BUILTINS,
        net::BUILTINS,
        paths::BUILTINS,
        schema::BUILTINS,
        semver::BUILTINS,
        template::BUILTINS,
        time::BUILTINS,
        tokens::BUILTINS,
        units::BUILTINS,
        x509::BUILTINS,
        system::BUILTINS,
        lookups::BUILTINS,
        delegated::BUILTINS,
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn find(name: &str) -> Option<&'static Builtin> {
    all().find(|builtin| builtin.name == name)
}

/// The names that OPA gives `:=` and `=`. They cannot be called by name here.
pub(crate) const OPERATORS_ONLY: [&str; 2] = ["assign", "eq"];

/// The operator that stands for a builtin.
pub(crate) fn infix(name: &str) -> Option<&'static str> {
    const OPERATORS: &str = "and & div / equal == gt > gte >= internal.member_2 in internal.member_3 in lt < lte <= \
        minus - mul * neq != or | plus + rem %";
    let mut words = OPERATORS.split(' ');
    words.find(|word| *word == name).and_then(|_| words.next())
}

/// Whether it is known to be pure and never to raise an error, so that nobody can tell how often it runs.
pub(crate) fn cannot_fail(name: &str) -> bool {
    const FAMILIES: [&str; 5] = ["array.", "internal.member_", "is_", "object.", "trim"];
    const NAMES: &str = "and concat contains count endswith equal format_int gt gte indexof lower lt lte max min minus \
        neq or plus replace sort split sprintf startswith substring to_number upper";
    FAMILIES.iter().any(|family| name.starts_with(family)) || NAMES.split(' ').any(|listed| listed == name)
}

/// Whether only Rego v0 has this builtin.
pub(crate) fn is_deprecated(name: &str) -> bool {
    matches!(name, "all" | "any" | "net.cidr_overlap" | "re_match" | "set_diff") || name.starts_with("cast_")
}

/// Errors and unanswered lookups of the evaluation at hand.
#[derive(Default)]
pub(crate) struct Faults {
    /// Rises with each error and each unanswered lookup.
    pub(crate) count: u32,
    pub(crate) first_error: Option<(Option<Place>, String)>,
}

/// What builtins may use.
pub(crate) struct Context {
    pub(crate) heap: Heap,
    pub(crate) faults: Faults,
    pub(crate) lookups: lookups::Lookups,
    pub(crate) kept: Kept,
    pub(crate) log: String,
    /// Nanoseconds since the Unix epoch.
    pub(crate) now: i64,
    pub(crate) seed: u64,
    regexes: patterns::Cache,
    /// Room to assemble a string or a collection in.
    text: String,
    items: Vec<Value>,
}

/// The most that `Context::text` and `Context::items` keep between evaluations.
const KEPT_CAPACITY: usize = 4096;

impl Context {
    /// # Safety
    /// The contract of [`Heap::new`] applies to the context's heap.
    pub(crate) unsafe fn new() -> Self {
        Self {
            // SAFETY: the caller makes the same promise.
            heap: unsafe { Heap::new() },
            faults: Faults::default(),
            lookups: lookups::Lookups::default(),
            kept: Kept::default(),
            log: String::new(),
            now: 0,
            seed: 0,
            regexes: patterns::Cache::default(),
            text: String::new(),
            items: Vec::new(),
        }
    }

    /// Frees the evaluation's values.
    ///
    /// # Safety
    /// As for [`Heap::reset`].
    pub(crate) unsafe fn reset(&mut self) {
        // SAFETY: the context's own values are cleared below, and the caller answers for all others.
        unsafe { self.heap.reset() };
        self.faults = Faults::default();
        self.lookups = lookups::Lookups::default();
        self.kept.views.clear();
        self.text.clear();
        self.text.shrink_to(KEPT_CAPACITY);
        self.items.clear();
        self.items.shrink_to(KEPT_CAPACITY);
    }

    /// Makes the whole evaluation fail.
    #[cold]
    pub(crate) fn fail(&mut self, place: Option<Place>, message: impl Into<String>) -> Option<Value> {
        self.faults.count += 1;
        self.faults.first_error.get_or_insert_with(|| (place, message.into()));
        None
    }

    fn string(&mut self, text: impl AsRef<str>) -> Option<Value> {
        Some(self.heap.string(text.as_ref()))
    }

    /// The string that `write` assembles.
    #[inline(always)]
    fn written(&mut self, write: impl FnOnce(&mut String) -> Option<()>) -> Option<Value> {
        self.text.clear();
        write(&mut self.text)?;
        Some(self.heap.string(&self.text))
    }

    /// The collection that `finish` makes of these items.
    #[inline(always)]
    fn gathered(
        &mut self,
        items: impl IntoIterator<Item = Value>,
        finish: impl FnOnce(&mut Heap, &mut [Value]) -> Value,
    ) -> Option<Value> {
        self.items.clear();
        self.items.extend(items);
        Some(finish(&mut self.heap, &mut self.items))
    }

    fn array(&mut self, items: impl IntoIterator<Item = Value>) -> Option<Value> {
        self.gathered(items, |heap, items| heap.array(items))
    }

    fn set(&mut self, items: impl IntoIterator<Item = Value>) -> Option<Value> {
        self.gathered(items, Heap::set)
    }
}

fn truth(holds: bool) -> Option<Value> {
    Some(holds.into())
}
