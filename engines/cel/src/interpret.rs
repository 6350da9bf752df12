//! Evaluates expressions. A value is borrowed from the request or the policy wherever it can be.

mod macros;

use std::{cell::OnceCell, collections::HashMap};

use cel::{
    ExecutionError,
    common::{
        traits::Indexer,
        types::{CelBool, CelMap, CelMapKey, CelOptional},
        value::{CowVal, Val},
    },
};

use crate::{
    fault::{Fault, NO_OVERLOAD},
    operators,
    policy::Policy,
    request::Request,
    tree::{Key, Node, Path, Root},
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
            Node::Dyn(operand) => self.value(operand, locals)?,
            Node::Select(path) => match self.value(&path.root, locals)? {
                CowVal::Borrowed(root) => self.select(root, path, locals)?,
                CowVal::Owned(root) => CowVal::Owned(self.select(&*root, path, locals)?.into_owned()),
            },
            Node::Negate(operand) => CowVal::Owned(operators::negate(&*self.value(operand, locals)?)?),
            Node::Arithmetic(operator, operands) => {
                CowVal::Owned(
                    self.with_both(operands, locals, |left, right| operators::compute(*operator, left, right))?,
                )
            }
            Node::Conditional(parts) => {
                self.value(&parts[if self.holds(&parts[0], locals)? { 1 } else { 2 }], locals)?
            }
            Node::List(items) => CowVal::Owned(self.list(items, locals)?),
            Node::Map(entries) => CowVal::Owned(value::share(self.map(entries, locals)?)),
            Node::Literal(name, fields) => CowVal::Owned(value::literal(name.clone(), self.map(fields, locals)?)),
            Node::Call { function, is_method, shortcut, arguments } => {
                let mut values = Vec::with_capacity(arguments.len());
                for argument in arguments {
                    values.push(self.value(argument, locals)?);
                }
                match shortcut.and_then(|shortcut| shortcut(&mut values)) {
                    Some(result) => result,
                    None => function.find(*is_method, &values).ok_or(NO_OVERLOAD)?(values)?,
                }
            }
            Node::Macro(parts) => self.run_macro(parts, locals)?,
            Node::Has(..)
            | Node::Evaluates(_)
            | Node::Not(_)
            | Node::Logical { .. }
            | Node::Equals { .. }
            | Node::Compare(..)
            | Node::In(_) => value::boolean(self.holds(node, locals)?),
        })
    }

    fn holds(&self, node: &Node, locals: Locals<'_>) -> Result<bool, Fault> {
        match node {
            Node::Has(path) => Ok(self.follow(&*self.value(&path.root, locals)?, path, true, locals)?.0.is_some()),
            Node::Evaluates(variable) => self.value(variable, locals).map(|_| true),
            Node::Not(operand) => Ok(!self.holds(operand, locals)?),
            Node::Logical { decisive, operands } => {
                decide(*decisive, operands.iter().map(|one| self.holds(one, locals)))
            }
            // Values that cannot be compared are not equal.
            Node::Equals { is_negated, operands } => self.with_both(operands, locals, |left, right| {
                let are_equal = operators::equal(left, right);
                if *is_negated { Ok(!are_equal.unwrap_or(false)) } else { are_equal }
            }),
            Node::Compare(accepts, operands) => self.with_both(operands, locals, |left, right| {
                Ok(accepts(left.as_comparer().ok_or(NO_OVERLOAD)?.compare(right)?))
            }),
            Node::In(operands) => self.with_both(operands, locals, |item, all| operators::contains(all, item)),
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
            Root::AnyObject => self.request.any_object(),
            Root::NamespaceObject => &self.request.namespace_object,
            Root::Request => self.request.attributes(self.policy.is_gatekeeper),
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

    fn select<'a>(&self, root: &'a (dyn Val + 'static), path: &Path, locals: Locals<'_>) -> Evaluated<'a> {
        match self.follow(root, path, false, locals)? {
            (Some(found), false) => Ok(CowVal::Borrowed(found)),
            (found, _) => Ok(CowVal::owned(CelOptional::from(found.map(Val::clone_as_boxed)))),
        }
    }

    /// Where a path leads, and whether that is optional. After a `.?`, every further step is.
    fn follow<'a>(
        &self,
        root: &'a (dyn Val + 'static),
        path: &Path,
        is_test: bool,
        locals: Locals<'_>,
    ) -> Result<(Option<&'a (dyn Val + 'static)>, bool), Fault> {
        let (mut found, mut is_optional) = match root.downcast_ref::<CelOptional>() {
            Some(optional) if !path.starts_at_field => (optional.inner(), true),
            _ => (Some(root), false),
        };
        for (number, step) in (1..).zip(&path.steps) {
            let Some(operand) = found else { break };
            is_optional |= step.is_optional || is_test && number == path.steps.len();
            found = self.find(operand, &step.key, is_optional, locals)?;
        }
        Ok((found, is_optional))
    }

    /// With `may_lack`, an absent key or index is no error. A null or a scalar lacks every key.
    fn find<'a>(
        &self,
        operand: &'a (dyn Val + 'static),
        key: &Key,
        may_lack: bool,
        locals: Locals<'_>,
    ) -> Result<Option<&'a (dyn Val + 'static)>, Fault> {
        let key = match key {
            Key::Field(name) => match operand.downcast_ref::<CelMap>().map(|map| map.inner().get(name)) {
                Some(Some(value)) => return Ok(Some(&**value)),
                Some(None) if may_lack => return Ok(None),
                _ => CowVal::Borrowed(name.inner()),
            },
            Key::Computed(key) => self.value(key, locals)?,
        };
        let found = match operand.as_indexer() {
            Some(collection) => collection.get(&*key),
            None => Err(CelMap::default().get(&*key).err().ok_or(NO_OVERLOAD)?),
        };
        match found {
            Ok(CowVal::Borrowed(value)) => Ok(Some(value)),
            // Lists and maps lend their items.
            Ok(CowVal::Owned(_)) => Err(NO_OVERLOAD),
            Err(ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_)) if may_lack => Ok(None),
            Err(error) => Err(error.into()),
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

    fn map(&self, entries: &[([Node; 2], bool)], locals: Locals<'_>) -> Result<CelMap<'static>, Fault> {
        let mut map = HashMap::with_capacity(entries.len());
        for ([key, value], is_optional) in entries {
            let key = CelMapKey::try_from(self.value(key, locals)?)?;
            match self.item(value, *is_optional, locals)? {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }
        Ok(CelMap::from(map))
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
