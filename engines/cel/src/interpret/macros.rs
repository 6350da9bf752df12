//! Comprehensions, and the macros of optional values.

use std::cmp::Ordering;

use cel::common::{
    types::{CelInt, CelList, CelMap, CelOptional, MutableMap},
    value::{CowVal, Val},
};

use super::{Evaluated, Interpreter, Local, Locals, decide, optional};
use crate::{
    fault::{Fault, NO_OVERLOAD},
    tree::{Macro, MacroKind},
    value::{self, Value},
};

/// One iteration of a comprehension: a list's index and item, or a map's key and value.
#[derive(Clone, Copy)]
enum Iteration<'a> {
    Item(usize, &'a (dyn Val + 'static)),
    Entry(&'a (dyn Val + 'static), &'a (dyn Val + 'static)),
}

impl Iteration<'_> {
    /// Runs `body` with the macro's one or two variables set, and hands it the first.
    fn bind<T>(self, parts: &Macro, outer: Locals<'_>, body: impl FnOnce(Locals<'_>, &(dyn Val + 'static)) -> T) -> T {
        let index;
        let (first, second): (&dyn Val, _) = match (self, parts.variables.len()) {
            (Self::Item(_, only) | Self::Entry(only, _), 1) => (only, None),
            (Self::Entry(key, value), _) => (key, Some(value)),
            (Self::Item(at, item), _) => {
                index = CelInt::from(at as i64);
                (&index, Some(item))
            }
        };
        let local = Local { value: first, outer };
        let inner = second.map(|value| Local { value, outer: Some(&local) });
        body(inner.as_ref().or(Some(&local)), first)
    }
}

/// A map's keys come in order, so that a message that lists them is the same each time.
fn iterations<'a>(range: &'a (dyn Val + 'static)) -> Result<impl Iterator<Item = Iteration<'a>>, Fault> {
    let (items, mut entries) = match (range.downcast_ref::<CelList>(), range.downcast_ref::<CelMap>()) {
        (Some(list), _) => (list.inner(), Vec::new()),
        (_, Some(map)) => (&[][..], map.inner().iter().collect()),
        _ => return Err(NO_OVERLOAD),
    };
    entries.sort_unstable_by_key(|(key, _)| *key);
    let entries = entries.into_iter().map(|(key, value)| Iteration::Entry(key.inner(), &**value));
    Ok(items.iter().enumerate().map(|(at, item)| Iteration::Item(at, &**item)).chain(entries))
}

impl Interpreter<'_> {
    pub(super) fn run_macro<'a>(&'a self, parts: &'a Macro, locals: Locals<'a>) -> Evaluated<'a> {
        let target = self.value(&parts.target, locals)?;
        let outcomes = || {
            Ok::<_, Fault>(
                iterations(&*target)?
                    .map(|iteration| iteration.bind(parts, locals, |locals, _| self.holds(&parts.body, locals))),
            )
        };
        Ok(match parts.kind {
            MacroKind::All | MacroKind::Exists => value::boolean(decide(parts.kind == MacroKind::Exists, outcomes()?)?),
            MacroKind::ExistsOne => {
                value::boolean(outcomes()?.map(|holds| holds.map(usize::from)).sum::<Result<usize, _>>()? == 1)
            }
            MacroKind::ToList => {
                let mut items = Vec::new();
                self.for_each(parts, &*target, locals, |_, item| {
                    items.push(item);
                    Ok(())
                })?;
                CowVal::owned(CelList::from(items))
            }
            MacroKind::TransformMap | MacroKind::TransformMapEntry => {
                let mut map = MutableMap::default();
                self.for_each(parts, &*target, locals, |key, value| match parts.kind {
                    MacroKind::TransformMap => Ok(map.insert(CowVal::Borrowed(key), value.into())?),
                    _ => Ok(map.extend(&*value)?),
                })?;
                CowVal::Owned(value::share(map.to_immutable()))
            }
            MacroKind::SortBy => {
                let mut keyed = Vec::new();
                self.for_each(parts, &*target, locals, |item, key| {
                    keyed.push((key, item.clone_as_boxed()));
                    Ok(())
                })?;
                CowVal::Owned(sorted(keyed)?)
            }
            // Kubernetes lets a value that is not optional stand for itself.
            MacroKind::Or | MacroKind::OrValue => match target.downcast_ref::<CelOptional>().map(CelOptional::inner) {
                Some(None) => self.value(&parts.body, locals)?,
                Some(Some(value)) if parts.kind == MacroKind::OrValue => CowVal::Owned(value.clone_as_boxed()),
                _ => target,
            },
            MacroKind::OptMap | MacroKind::OptFlatMap => match optional(&*target)? {
                None => target,
                Some(value) => {
                    let mapped = self.value(&parts.body, Some(&Local { value, outer: locals }))?.into_owned();
                    if parts.kind == MacroKind::OptMap { CowVal::owned(CelOptional::of(mapped)) } else { mapped.into() }
                }
            },
        })
    }

    /// Hands `collect` the first variable and the body's value, for each iteration that passes the filter.
    fn for_each(
        &self,
        parts: &Macro,
        range: &(dyn Val + 'static),
        locals: Locals<'_>,
        mut collect: impl FnMut(&(dyn Val + 'static), Value) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        iterations(range)?.try_for_each(|iteration| {
            iteration.bind(parts, locals, |locals, first| match &parts.filter {
                Some(filter) if !self.holds(filter, locals)? => Ok(()),
                _ => collect(first, self.value(&parts.body, locals)?.into_owned()),
            })
        })
    }
}

fn sorted(mut keyed: Vec<(Value, Value)>) -> Result<Value, Fault> {
    let compare = |left: &(Value, Value), right: &(Value, Value)| left.0.as_comparer()?.compare(&*right.0).ok();
    // Sorting needs a total order, which keys of one comparable type have.
    if !keyed.iter().all(|one| one.0.get_type() == keyed[0].0.get_type() && compare(one, one).is_some()) {
        return Err(NO_OVERLOAD);
    }
    keyed.sort_by(|left, right| compare(left, right).unwrap_or(Ordering::Equal));
    Ok(value::list(keyed.into_iter().map(|(_, item)| item)))
}
