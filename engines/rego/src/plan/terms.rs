//! Plans terms: as values to compute, or as patterns to match.

use super::{
    Effects, Planned, Planner,
    op::{Op, REVIEW, Register, Registers},
};
use crate::{
    compile::ir::{Collection, Comprehension, Root, Term},
    machine::build,
    value::Value,
};

/// How many earlier lookups of a block are remembered for reuse.
const REMEMBERED_LOOKUPS: usize = 64;

impl Planner<'_> {
    pub(super) fn is_ground(&self, term: &Term) -> bool {
        term.is_ground(|var| self.bindings[var].is_some())
    }

    fn read(&mut self, register: Register) -> Register {
        if self.known(register).is_none() {
            self.lowest_read = self.lowest_read.min(register);
        }
        register
    }

    /// Computes the references and comprehensions inside a term, but with `keep` not the term itself.
    ///
    /// OPA evaluates these ahead of their statement, so they fail the body even when the statement is negated.
    pub(super) fn lift(&mut self, term: &Term, keep: bool) -> Planned<Term> {
        let mut lift_all =
            |parts: &[Term]| parts.iter().map(|part| self.lift(part, false)).collect::<Planned<Vec<_>>>();
        let register = match term {
            Term::Const(_) | Term::Var(_) => return Some(term.clone()),
            Term::Comprehension(_) if keep => return Some(term.clone()),
            Term::Array(items) => return lift_all(items).map(Term::Array),
            Term::Set(items) => return lift_all(items).map(Term::Set),
            Term::Object(parts) => return lift_all(parts).map(Term::Object),
            Term::Ref(root, keys) if keep => return Some(Term::Ref(*root, lift_all(keys)?)),
            Term::Ref(root, keys) => {
                let keys = lift_all(keys)?;
                self.reference(*root, &keys)?
            }
            Term::Comprehension(comprehension) => self.comprehension(comprehension),
        };
        Some(self.known(register).map_or_else(
            || {
                self.bindings.push(Some(register));
                Term::Var(self.bindings.len() - 1)
            },
            Term::Const,
        ))
    }

    pub(super) fn values(&mut self, terms: &[Term]) -> Planned<Registers> {
        terms.iter().map(|term| self.value(term)).collect()
    }

    pub(super) fn value(&mut self, term: &Term) -> Planned<Register> {
        let (collection, parts) = match term {
            Term::Const(value) => return Some(self.constant(*value)),
            Term::Var(var) => return self.bindings[*var].map(|register| self.read(register)),
            Term::Ref(..) | Term::Comprehension(_) => return self.lift(term, false).and_then(|term| self.value(&term)),
            Term::Array(items) => (Collection::Array, self.values(items)?),
            Term::Set(items) => (Collection::Set, self.values(items)?),
            Term::Object(parts) => (Collection::Object, self.values(parts)?),
        };
        Some(match self.all_known(&parts) {
            Some(mut parts) => {
                let value = build(&mut self.context.heap, collection, &mut parts);
                self.constant(value)
            }
            None => self.compute(|to| Op::Build { to, collection, parts }),
        })
    }

    fn reference(&mut self, root: Root, mut keys: &[Term]) -> Planned<Register> {
        let first = if let Some(Term::Const(key)) = keys.first() { key.as_str() } else { None };
        let mut from = match (root, self.parameters, first) {
            (Root::Var(var), ..) => self.value(&Term::Var(var))?,
            (Root::Node(id), ..) => {
                let value = self.node(id, |to| Op::Node { to, node: id as u32 }, true)?;
                self.show_rule(id, value);
                value
            }
            (Root::Input, Some(parameters), Some(name)) => {
                keys = &keys[1..];
                self.draft.effects.varies |= name == "review";
                match name {
                    "review" => REVIEW,
                    "parameters" => self.constant(parameters),
                    _ => return None,
                }
            }
            (Root::Input | Root::Data, ..) => {
                self.draft.effects.add(Effects::VARIES);
                self.compute(|to| if let Root::Input = root { Op::Input { to } } else { Op::Data { to } })
            }
        };
        for key in keys {
            from = if self.is_ground(key) {
                let key = self.value(key)?;
                if matches!(root, Root::Data) && self.known(key).is_none_or(Value::is_number) {
                    self.compute(|to| Op::GetStored { to, from, key })
                } else {
                    self.get(from, key)?
                }
            } else {
                let (found, value) = self.each(from)?;
                self.bind(key, found)?;
                value
            };
        }
        Some(from)
    }

    /// The value of a rule, or the result of a function. `op` computes it, from constants alone if `is_closed`.
    pub(super) fn node(&mut self, id: usize, op: impl FnOnce(Register) -> Op, is_closed: bool) -> Planned<Register> {
        let facts = self.facts[id];
        if let Some(value) = facts.value {
            return value.map(|value| self.constant(value));
        }
        self.draft.effects.add(facts.effects);
        Some(self.compute_once(op, is_closed && !facts.effects.varies))
    }

    fn compute_once(&mut self, op: impl FnOnce(Register) -> Op, is_fixed: bool) -> Register {
        if !is_fixed {
            return self.compute(op);
        }
        let slot = self.state.once.len() as u32;
        self.state.once.push(None);
        self.compute(|to| Op::Once { to, slot, body: [op(to), Op::Found].into() })
    }

    fn get(&mut self, from: Register, key: Register) -> Planned<Register> {
        match (self.known(from), self.known(key)) {
            (Some(from), Some(key)) => return from.get(key).map(|value| self.constant(value)),
            (Some(from), None) if !from.any_entry(|_, _| true) => return None,
            _ => {}
        }
        if let Some(&(_, register)) = self.draft.reusable_gets.iter().find(|(operands, _)| *operands == [from, key]) {
            return Some(self.read(register));
        }
        let register = match self.draft.ops.pop_if(|last| matches!(last, Op::Get { to, .. } if *to == from)) {
            Some(Op::Get { to: via, from, key: first }) => {
                self.compute(|to| Op::GetTwice { to, from, keys: [first, key], via })
            }
            _ => self.compute(|to| Op::Get { to, from, key }),
        };
        if self.draft.reusable_gets.len() < REMEMBERED_LOOKUPS {
            self.draft.reusable_gets.push(([from, key], register));
        }
        Some(register)
    }

    /// Loops over a collection. Returns the registers of the key and the value.
    pub(super) fn each(&mut self, from: Register) -> Planned<(Register, Register)> {
        if let Some(collection) = self.known(from) {
            let mut entries = Vec::new();
            collection.any_entry(|key, value| {
                entries.push((key, value));
                entries.len() > 1
            });
            match entries[..] {
                [] => return None,
                [(key, value)] => return Some((self.constant(key), self.constant(value))),
                _ => {}
            }
        }
        let key = self.register();
        Some((key, self.compute(|value| Op::Each { from, key, value, filters: Box::default() })))
    }

    fn comprehension(&mut self, comprehension: &Comprehension) -> Register {
        let &Comprehension { collection, place, .. } = comprehension;
        let first_local = self.state.registers.len() as Register;
        let read_before = std::mem::replace(&mut self.lowest_read, Register::MAX);
        let (body, effects) = self.block(|this| {
            this.comprehension_body(&comprehension.body, first_local)?;
            this.values(&comprehension.head).map(Op::Yield)
        });
        let is_fixed = !effects.varies && self.lowest_read >= first_local;
        self.lowest_read = self.lowest_read.min(read_before);
        let only_yield = match &body[..] {
            [] => Some(Vec::new()),
            [Op::Yield(head)] => self.all_known(head),
            _ => None,
        };
        if let Some(mut parts) = only_yield {
            let value = build(&mut self.context.heap, collection, &mut parts);
            return self.constant(value);
        }
        if collection == Collection::Object {
            self.draft.effects.add(Effects::NOTICEABLE);
        }
        self.compute_once(|to| Op::Collect { to, collection, body, place }, is_fixed)
    }

    /// Solves `a = b`, whose sides hold no references.
    pub(super) fn unify(&mut self, a: &Term, b: &Term) -> Planned<()> {
        let mut equations = Vec::new();
        a.equations(b, &mut equations);
        while let Some(next) = equations.iter().position(|sides| sides.iter().any(|side| self.is_ground(side))) {
            let [a, b] = equations.remove(next);
            let (pattern, ground) = if self.is_ground(b) { (a, b) } else { (b, a) };
            let value = self.value(ground)?;
            self.bind(pattern, value)?;
        }
        Some(())
    }

    pub(super) fn bind(&mut self, pattern: &Term, from: Register) -> Planned<()> {
        match pattern {
            _ if self.is_ground(pattern) => {
                let value = self.value(pattern)?;
                self.compare(value, from, true)
            }
            Term::Var(var) => {
                self.bindings[*var] = Some(from);
                Some(())
            }
            Term::Array(items) => {
                self.shape(from, Collection::Array, Some(items.len()));
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(at, item)| self.bind_part(item, from, &Term::Const(Value::index(at))))
            }
            Term::Object(parts) => {
                self.shape(from, Collection::Object, Some(parts.len() / 2));
                parts.as_chunks().0.iter().try_for_each(|[key, value]| self.bind_part(value, from, key))
            }
            _ => None,
        }
    }

    pub(super) fn shape(&mut self, from: Register, collection: Collection, length: Option<usize>) {
        self.draft.ops.push(Op::Shape { from, collection, length: length.map(|length| length as u32) });
    }

    fn bind_part(&mut self, pattern: &Term, from: Register, key: &Term) -> Planned<()> {
        let key = self.value(key)?;
        let part = self.get(from, key)?;
        self.bind(pattern, part)
    }

    /// Requires two values to be equal, or to differ.
    pub(super) fn compare(&mut self, a: Register, b: Register, equal: bool) -> Planned<()> {
        if let (Some(a), Some(b)) = (self.known(a), self.known(b)) {
            return ((a == b) == equal).then_some(());
        }
        let is_repeat = |op: &Op| matches!(*op, Op::Equal(c, d) if equal && ([a, b] == [c, d] || [a, b] == [d, c]));
        if !self.draft.ops.iter().take(REMEMBERED_LOOKUPS).any(is_repeat) {
            self.draft.ops.push(if equal { Op::Equal(a, b) } else { Op::Unequal(a, b) });
        }
        Some(())
    }
}
