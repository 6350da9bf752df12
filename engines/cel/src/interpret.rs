//! Evaluates expressions. A value is borrowed from the request or the policy wherever it can be.

mod macros;

use std::{cell::OnceCell, collections::HashMap};

use cel::{
    ExecutionError,
    common::{
        types::{CelBool, CelMap, CelMapKey, CelOptional},
        value::{CowVal, Val},
    },
};

use crate::{
    fault::{Fault, NO_OVERLOAD},
    policy::Policy,
    request::Request,
    tree::{Arithmetic, Key, Node, Root},
    value::{self, Operand, Value},
};

/// One policy on one request.
pub(crate) struct Interpreter<'a> {
    policy: &'a Policy,
    request: &'a Request,
    /// Each is evaluated when it is first read. It can read only earlier ones.
    variables: Vec<OnceCell<Result<Value, Fault>>>,
}

/// The variables of the enclosing macros, from the innermost outwards.
type Locals<'a> = Option<&'a Local<'a>>;

pub(crate) struct Local<'a> {
    value: &'a (dyn Val + 'static),
    outer: Locals<'a>,
}

type Evaluated<'a> = Result<Operand<'a>, Fault>;

impl<'p> Interpreter<'p> {
    pub(crate) fn new(policy: &'p Policy, request: &'p Request) -> Self {
        Self { policy, request, variables: policy.variables.iter().map(|_| OnceCell::new()).collect() }
    }

    pub(crate) fn value<'a>(&'a self, node: &'a Node, locals: Locals<'a>) -> Evaluated<'a> {
        Ok(match node {
            Node::Constant(value) => CowVal::Borrowed(&**value),
            Node::Root(root) => CowVal::Borrowed(self.root(*root)),
            Node::Variable(number) => CowVal::Borrowed(self.variable(*number)?),
            Node::Local(distance) => CowVal::Borrowed(
                std::iter::successors(locals, |local| local.outer).nth(*distance).ok_or(NO_OVERLOAD)?.value,
            ),
            Node::Select { operand, key, is_optional } => match self.value(operand, locals)? {
                CowVal::Borrowed(operand) => self.select(operand, key, *is_optional, locals)?,
                CowVal::Owned(operand) => {
                    CowVal::Owned(self.select(&*operand, key, *is_optional, locals)?.into_owned())
                }
            },
            Node::Negate(operand) => {
                CowVal::Owned(self.value(operand, locals)?.as_negator().ok_or(NO_OVERLOAD)?.negate()?)
            }
            Node::Arithmetic(operator, operands) => {
                CowVal::Owned(self.with_both(operands, locals, |left, right| compute(*operator, left, right))?)
            }
            Node::Conditional(parts) => {
                self.value(&parts[if self.holds(&parts[0], locals)? { 1 } else { 2 }], locals)?
            }
            Node::List(items) => CowVal::Owned(self.list(items, locals)?),
            Node::Map(entries) => CowVal::Owned(self.map(entries, locals)?),
            Node::Call { function, is_method, shortcut, arguments } => {
                let mut values = Vec::with_capacity(arguments.len());
                for argument in arguments {
                    values.push(self.value(argument, locals)?);
                }
                match shortcut.and_then(|shortcut| shortcut(&mut values)) {
                    Some(result) => result,
                    None => function.find_overload(*is_method, &values).ok_or(NO_OVERLOAD)?(values)?,
                }
            }
            Node::Macro(parts) => self.run_macro(parts, locals)?,
            Node::Has(..)
            | Node::Evaluates(_)
            | Node::Not(_)
            | Node::Logical { .. }
            | Node::Equals(_)
            | Node::Compare(..)
            | Node::In(_) => value::boolean(self.holds(node, locals)?),
        })
    }

    fn holds(&self, node: &Node, locals: Locals<'_>) -> Result<bool, Fault> {
        match node {
            Node::Has(operand, key) => {
                let operand = self.value(operand, locals)?;
                Ok(self.find(unwrapped(&*operand).0, key, true, locals)?.is_some())
            }
            Node::Evaluates(variable) => self.value(variable, locals).map(|_| true),
            Node::Not(operand) => Ok(!self.holds(operand, locals)?),
            Node::Logical { decisive, operands } => {
                decide(*decisive, operands.iter().map(|one| self.holds(one, locals)))
            }
            Node::Equals(operands) => self.with_both(operands, locals, |left, right| Ok(left.equals(right))),
            Node::Compare(accepts, operands) => self.with_both(operands, locals, |left, right| {
                Ok(accepts(left.as_comparer().ok_or(NO_OVERLOAD)?.compare(right)?))
            }),
            Node::In(operands) => self
                .with_both(operands, locals, |item, all| Ok(all.as_container().ok_or(NO_OVERLOAD)?.contains(item)?)),
            _ => self.value(node, locals)?.downcast_ref::<CelBool>().map(|holds| *holds.inner()).ok_or(NO_OVERLOAD),
        }
    }

    fn with_both<T>(
        &self,
        [left, right]: &[Node; 2],
        locals: Locals<'_>,
        operation: impl FnOnce(&(dyn Val + 'static), &(dyn Val + 'static)) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        operation(&*self.value(left, locals)?, &*self.value(right, locals)?)
    }

    fn root(&self, root: Root) -> &(dyn Val + 'static) {
        &**match root {
            Root::Object => &self.request.object,
            Root::OldObject => &self.request.old_object,
            Root::AnyObject => &self.request.any_object,
            Root::NamespaceObject => &self.request.namespace_object,
            Root::Request => &self.request.attributes,
            Root::Params => &self.policy.params,
            Root::Parameters => &self.policy.parameters,
        }
    }

    fn variable(&self, number: usize) -> Result<&(dyn Val + 'static), Fault> {
        let value = self.variables[number].get_or_init(|| {
            let (name, expression) = &self.policy.variables[number];
            let failed = |Fault(cause)| format!("composited variable {name:?} fails to evaluate: {cause}").into();
            self.value(&expression.tree, None).map(CowVal::into_owned).map_err(failed)
        });
        value.as_deref().map_err(Clone::clone)
    }

    /// After a `.?`, every further step of a path is optional.
    fn select<'a>(
        &self,
        operand: &'a (dyn Val + 'static),
        key: &Key,
        is_optional: bool,
        locals: Locals<'_>,
    ) -> Evaluated<'a> {
        let (operand, was_optional) = unwrapped(operand);
        if is_optional || was_optional {
            return Ok(CowVal::owned(CelOptional::from(
                self.find(operand, key, true, locals)?.map(CowVal::into_owned),
            )));
        }
        self.find(operand, key, false, locals)?.ok_or(NO_OVERLOAD)
    }

    /// With `may_lack`, a null or a scalar has no fields, and an absent key or index is no error.
    fn find<'a>(
        &self,
        operand: Option<&'a (dyn Val + 'static)>,
        key: &Key,
        may_lack: bool,
        locals: Locals<'_>,
    ) -> Result<Option<Operand<'a>>, Fault> {
        let Some(operand) = operand else { return Ok(None) };
        let key = match key {
            Key::Field(name) => match operand.downcast_ref::<CelMap>().map(|map| map.inner().get(name)) {
                Some(Some(value)) => return Ok(Some(CowVal::Borrowed(&**value))),
                Some(None) if may_lack => return Ok(None),
                _ => CowVal::Borrowed(name.inner()),
            },
            Key::Computed(key) => self.value(key, locals)?,
        };
        match operand.as_indexer().map(|operand| operand.get(&*key)).transpose() {
            Err(ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_)) if may_lack => Ok(None),
            found => Ok(found?),
        }
    }

    /// An item of a literal. One marked with `?` is left out if it is none.
    fn item(&self, node: &Node, is_optional: bool, locals: Locals<'_>) -> Result<Option<Value>, Fault> {
        let value = self.value(node, locals)?;
        Ok(if is_optional { optional(&*value)?.map(Val::clone_as_boxed) } else { Some(value.into_owned()) })
    }

    fn list(&self, items: &[(Node, bool)], locals: Locals<'_>) -> Result<Value, Fault> {
        let items = items.iter().filter_map(|(item, is_optional)| self.item(item, *is_optional, locals).transpose());
        items.collect::<Result<Vec<_>, _>>().map(value::list)
    }

    fn map(&self, entries: &[([Node; 2], bool)], locals: Locals<'_>) -> Result<Value, Fault> {
        let mut map = HashMap::with_capacity(entries.len());
        for ([key, value], is_optional) in entries {
            let key = self.value(key, locals)?;
            if let Some(value) = self.item(value, *is_optional, locals)? {
                map.insert(CelMapKey::try_from(key)?, value);
            }
        }
        Ok(value::share(CelMap::from(map)))
    }
}

/// `||` and `all` alike: one decisive outcome wins over any errors, whatever their order.
fn decide(decisive: bool, outcomes: impl Iterator<Item = Result<bool, Fault>>) -> Result<bool, Fault> {
    let mut first_fault = None;
    for outcome in outcomes {
        match outcome {
            Ok(outcome) if outcome == decisive => return Ok(decisive),
            Ok(_) => {}
            Err(fault) => _ = first_fault.get_or_insert(fault),
        }
    }
    first_fault.map_or(Ok(!decisive), Err)
}

fn optional<'a>(value: &'a (dyn Val + 'static)) -> Result<Option<&'a (dyn Val + 'static)>, Fault> {
    value.downcast_ref::<CelOptional>().map(CelOptional::inner).ok_or(NO_OVERLOAD)
}

/// What an optional value holds, or any other value itself, and which of the two it was.
fn unwrapped<'a>(value: &'a (dyn Val + 'static)) -> (Option<&'a (dyn Val + 'static)>, bool) {
    value.downcast_ref::<CelOptional>().map_or((Some(value), false), |optional| (optional.inner(), true))
}

fn compute(operator: Arithmetic, left: &(dyn Val + 'static), right: &(dyn Val + 'static)) -> Result<Value, Fault> {
    let result = match operator {
        Arithmetic::Add => left.as_adder().map(|left| left.add(right)),
        Arithmetic::Subtract => left.as_subtractor().map(|left| left.sub(right)),
        Arithmetic::Multiply => left.as_multiplier().map(|left| left.mul(right)),
        Arithmetic::Divide => left.as_divider().map(|left| left.div(right)),
        Arithmetic::Remainder => left.as_modder().map(|left| left.modulo(right)),
    };
    Ok(result.ok_or(NO_OVERLOAD)??.into_owned())
}
