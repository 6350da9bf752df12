//! Rules that cannot be in force together. All the parties to a conflict are left out, so that none wins by its name.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
};

use witgate_api::model::{Change, Child, Edit, Expansion, Id, ObjectType, Policy};

/// The rules among `policies` that are in conflict, each with the cause.
pub(crate) fn find<'a>(policies: impl Iterator<Item = &'a Policy> + Clone) -> BTreeMap<Id, String> {
    let edits: Vec<_> = policies.clone().filter_map(|policy| Some((&policy.id, policy.edit()?))).collect();
    let mut conflicts = disagreements(&edits);
    let expansions = policies.clone().filter_map(Policy::expansion);
    for policy in policies {
        if let Some(Expansion { parents, child, .. }) = policy.expansion()
            && descendants(child, expansions.clone()).iter().any(|one| parents.contains(one))
        {
            let cause = "what it generates is expanded into what it applies to, without end";
            conflicts.insert(policy.id.clone(), cause.to_owned());
        }
    }
    conflicts
}

/// What an edit takes the value at some path to be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shape<'a> {
    Map,
    ListBy(&'a str),
    Set,
    Text,
}

impl fmt::Display for Shape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Map => f.write_str("a map"),
            Self::ListBy(key) => write!(f, "a list keyed by {key}"),
            Self::Set => f.write_str("a set"),
            Self::Text => f.write_str("a string"),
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

fn disagreements(edits: &[(&Id, &Edit)]) -> BTreeMap<Id, String> {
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
        let path = place.1.join(".");
        Some((id.clone(), format!("it takes {path} for {shape}, and {other} takes it for {other_shape}")))
    };
    claims().filter_map(disagreement).collect()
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
