//! Rules that cannot be in force together. All the parties to a conflict are left out, so that none wins by its name.

use std::collections::{BTreeMap, HashMap, HashSet};

use witgate_api::model::{Change, Child, Edit, Expansion, Id, ObjectType, Policy, Rule};

/// The rules among `policies` that are in conflict, each with the cause.
pub(crate) fn find<'a>(policies: impl Iterator<Item = &'a Policy>) -> BTreeMap<Id, String> {
    let (mut edits, mut expansions) = (Vec::new(), Vec::new());
    for policy in policies {
        match policy.rule() {
            Some(Rule::Edit(edit)) => edits.push((&policy.id, edit)),
            Some(Rule::Expansion(expansion)) => expansions.push((&policy.id, expansion)),
            None => {}
        }
    }
    disagreements(&edits).into_iter().chain(cycles(&expansions)).collect()
}

/// What an edit takes the value at some path to be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shape<'a> {
    Map,
    ListBy(&'a str),
    Set,
    Text,
}

impl Shape<'_> {
    fn describe(self) -> String {
        match self {
            Self::Map => "a map".to_owned(),
            Self::ListBy(key) => format!("a list keyed by {key}"),
            Self::Set => "a set".to_owned(),
            Self::Text => "a string".to_owned(),
        }
    }
}

/// Each path on the way, as its fields alone.
fn shapes(edit: &Edit) -> Vec<(Vec<&str>, Shape<'_>)> {
    let (mut path, mut shapes) = (Vec::new(), Vec::new());
    for (index, step) in edit.location.iter().enumerate() {
        let Child::Field(name) = &step.to else { continue };
        path.push(name.as_str());
        let shape = match (edit.location.get(index + 1).map(|next| &next.to), &edit.change) {
            (Some(Child::Field(_)), _) => Shape::Map,
            (Some(Child::Item { key, .. }), _) => Shape::ListBy(key),
            (None, Change::Merge(_) | Change::Prune(_)) => Shape::Set,
            (None, Change::Image(_)) => Shape::Text,
            (None, _) => break,
        };
        shapes.push((path.clone(), shape));
    }
    shapes
}

fn disagreements(edits: &[(&Id, &Edit)]) -> Vec<(Id, String)> {
    let claims = || {
        edits.iter().flat_map(|(id, edit)| {
            let of_target =
                move |target| shapes(edit).into_iter().map(move |(path, shape)| (*id, (target, path), shape));
            edit.targets.iter().flatten().flat_map(of_target)
        })
    };
    let mut first_claims: HashMap<_, BTreeMap<Shape, &Id>> = HashMap::new();
    for (id, place, shape) in claims() {
        first_claims.entry(place).or_default().entry(shape).or_insert(id);
    }
    let disagreement = |(id, place, shape): (&Id, _, Shape)| {
        let (other_shape, other) = first_claims[&place].iter().find(|(other, _)| **other != shape)?;
        let (path, own, theirs) = (place.1.join("."), shape.describe(), other_shape.describe());
        Some((id.clone(), format!("it takes {path} for {own}, and {other} takes it for {theirs}")))
    };
    claims().filter_map(disagreement).collect()
}

fn cycles(expansions: &[(&Id, &Expansion)]) -> Vec<(Id, String)> {
    let in_cycle = |(_, own): &&(&Id, &Expansion)| {
        descendants(&own.child, expansions.iter().map(|(_, other)| *other)).iter().any(|one| own.parents.contains(one))
    };
    let cause = "what it generates is expanded into what it applies to, without end";
    expansions.iter().filter(in_cycle).map(|(id, _)| ((*id).clone(), cause.to_owned())).collect()
}

/// `first`, and every type that it is expanded into.
pub(crate) fn descendants<'a>(
    first: &'a ObjectType,
    expansions: impl Iterator<Item = &'a Expansion> + Clone,
) -> HashSet<&'a ObjectType> {
    let (mut reached, mut pending) = (HashSet::from([first]), vec![first]);
    while let Some(parent) = pending.pop() {
        let children = expansions.clone().filter(|one| one.parents.contains(parent)).map(|one| &one.child);
        pending.extend(children.filter(|child| reached.insert(child)));
    }
    reached
}
