//! Finds an entry rule whose result cannot have the right shape, and rules that look as if they were in force and are not.
//!
//! It works out what each rule and variable may hold, and assumes anything where it cannot tell. What it misses fails
//! on the request.

use std::ops::BitOr;

use witgate_engine_kit::Claim;

use super::{
    Compiled, Entry,
    ir::{Branch, Callee, Collection, NodeId, Root, Statement, Term, Test},
    signatures,
    tree::{Kind, Node, Tree},
};
use crate::{
    error::{Place, Refusal},
    value::{Value, View},
};

pub(crate) const EXPECTED: &str = r#"`violation` must be a set of objects such as {"msg": "text"}"#;
pub(crate) const EXPECTED_CLAIMS: &str =
    r#"`claimed_keys` must be a set or an array of strings, or of objects such as {"key": "text"}"#;
pub(crate) const EXPECTED_PATCH: &str =
    r#"`patch` must be a set or an array of operations such as {"op": "add", "path": "/a/b", "value": 1}"#;

/// What a value may be, a bit for each possibility.
#[derive(Clone, Copy, Default, PartialEq)]
struct TypeSet(u16);

impl TypeSet {
    const NONE: Self = Self(0);
    const NULL: Self = Self(1);
    const BOOLEAN: Self = Self(1 << 1);
    const NUMBER: Self = Self(1 << 2);
    const STRING: Self = Self(1 << 3);
    const ARRAY: Self = Self(1 << 4);
    const SET: Self = Self(1 << 5);
    const RESULT: Self = Self(1 << 6);
    const WITHOUT_MSG: Self = Self(1 << 7);
    const WITH_OTHER_MSG: Self = Self(1 << 8);
    const OBJECT: Self = Self(0b111 << 6);
    const ANY: Self = Self(0x1ff);

    /// Each type, with its letter in [`signatures`] and its name in a message.
    const NAMED: [(Self, char, &str); 9] = [
        (Self::NULL, 'z', "null"),
        (Self::BOOLEAN, 'b', "a boolean"),
        (Self::NUMBER, 'n', "a number"),
        (Self::STRING, 's', "a string"),
        (Self::ARRAY, 'a', "an array"),
        (Self::SET, 'S', "a set"),
        (Self::RESULT, 'o', "an object"),
        (Self::WITHOUT_MSG, 'o', "an object without the key `msg`"),
        (Self::WITH_OTHER_MSG, 'o', "an object whose `msg` is not a string"),
    ];

    fn lettered(letters: &str) -> Self {
        let named = Self::NAMED.iter().filter(|(_, letter, _)| letters.contains([*letter, '*']));
        named.fold(Self::NONE, |all, (types, ..)| all | *types)
    }

    fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Whether there is a value, and it is none of these.
    fn is_never(self, wanted: Self) -> bool {
        self != Self::NONE && !self.meets(wanted)
    }

    fn name(self) -> &'static str {
        Self::NAMED.iter().find(|(types, ..)| self.meets(*types)).map_or("", |(.., name)| name)
    }
}

impl BitOr for TypeSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A value, and for a collection its keys and its items. A set's members are both.
#[derive(Clone, Copy, Default)]
struct Shape {
    value: TypeSet,
    keys: TypeSet,
    items: TypeSet,
}

impl Shape {
    fn of(value: TypeSet) -> Self {
        let parts =
            if value.meets(TypeSet::ARRAY | TypeSet::SET | TypeSet::OBJECT) { TypeSet::ANY } else { TypeSet::NONE };
        Self { value, keys: parts, items: parts }
    }

    fn any() -> Self {
        Self::of(TypeSet::ANY)
    }

    fn array(items: TypeSet) -> Self {
        Self { value: TypeSet::ARRAY, keys: if items == TypeSet::NONE { items } else { TypeSet::NUMBER }, items }
    }

    fn set(members: TypeSet) -> Self {
        Self { value: TypeSet::SET, keys: members, items: members }
    }

    /// What is wrong with it as the value of `violation`, if nothing in it can be one of `tolerated`.
    fn fault(self, tolerated: TypeSet) -> Option<String> {
        if self.value.is_never(TypeSet::SET | TypeSet::OBJECT) {
            Some(format!("{EXPECTED}, but it is {}", self.value.name()))
        } else if self.keys.is_never(tolerated) {
            let part = if self.value.meets(TypeSet::SET) { "it holds" } else { "it is an object whose key is" };
            Some(format!("{EXPECTED}, but {part} {}", self.keys.name()))
        } else {
            None
        }
    }

    /// What is wrong with it as a set or an array of `items`. `expected` starts the message.
    fn fault_as_collection(self, items: TypeSet, expected: &str) -> Option<String> {
        let name =
            |types: TypeSet| if types.is_never(TypeSet(!TypeSet::OBJECT.0)) { "an object" } else { types.name() };
        if self.value.is_never(TypeSet::SET | TypeSet::ARRAY) {
            Some(format!("{expected}, but it is {}", name(self.value)))
        } else if self.items.is_never(items) {
            Some(format!("{expected}, but it holds {}", name(self.items)))
        } else {
            None
        }
    }

    fn fault_as_claims(self) -> Option<String> {
        self.fault_as_collection(TypeSet::STRING | TypeSet::OBJECT, EXPECTED_CLAIMS)
    }

    fn fault_as_patch(self) -> Option<String> {
        self.fault_as_collection(TypeSet::OBJECT, EXPECTED_PATCH)
    }
}

impl BitOr for Shape {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { value: self.value | other.value, keys: self.keys | other.keys, items: self.items | other.items }
    }
}

/// Refuses an entry rule that can only have the wrong shape. Returns the faults of its single rules. `order` has each
/// node after those that it uses.
pub(super) fn check(tree: &Tree, order: &[NodeId], entry: Entry, id: NodeId) -> Result<Vec<Refusal>, Refusal> {
    let shapes = Shapes::of_nodes(tree, order);
    let (node, shape) = (&tree.nodes[id], shapes.nodes[id]);
    match entry {
        Entry::Violation => check_violation(node, shape, shapes),
        Entry::ClaimedKeys => check_claimed_keys(node, shape, shapes),
        Entry::Patch => shape.fault_as_patch().map_or(Ok(Vec::new()), |message| node.place.refuse(message)),
    }
}

/// Why `patch` may not be meant as a mutation, in a policy that has another entry rule too.
pub(super) fn doubt_about_patch(compiled: &Compiled) -> Result<Option<Refusal>, Refusal> {
    let Compiled { tree, schedule, entries, rules, .. } = compiled;
    let (patch, others): (Vec<_>, Vec<_>) = entries.iter().zip(rules).partition(|(entry, _)| **entry == Entry::Patch);
    let (&[(_, &id)], [_, ..]) = (&patch[..], &others[..]) else { return Ok(None) };
    let doubt = |cause: &str| {
        Ok(Some(Refusal {
            place: tree.nodes[id].place,
            message: format!("the rule `patch` changes no object: {cause}"),
        }))
    };
    for (entry, &other) in others {
        if tree.needed_by(&[other])?.contains(&id) {
            let name = entry.name();
            return doubt(&format!(
                "`{name}` uses it, so it counts as a helper; rename it, or let both use a third rule"
            ));
        }
    }
    let shape = Shapes::of_nodes(tree, schedule).nodes[id];
    match shape.fault_as_patch() {
        Some(fault) => doubt(&fault),
        None if shape.value.meets(TypeSet::STRING) => {
            doubt("it may be no set or array; write it with `contains`, or as a comprehension")
        }
        None => Ok(None),
    }
}

fn check_claimed_keys(node: &Node, shape: Shape, mut shapes: Shapes) -> Result<Vec<Refusal>, Refusal> {
    if let Some(message) = shape.fault_as_claims() {
        return node.place.refuse(message);
    }
    let fault = |branch: &Branch| {
        let of_fields = || unknown_field(branch.head.last()?, &branch.body, LITERAL_DEPTH);
        let message = shapes.branch(node.kind, branch).fault_as_claims().or_else(of_fields)?;
        Some(Refusal { place: branch.place, message })
    };
    Ok(node.rules.iter().flat_map(|rule| &rule.branches).filter_map(fault).collect())
}

/// How many variables and collections are followed on the way to a claim that is written out.
const LITERAL_DEPTH: usize = 4;

/// The fault of a claim that is written out in `term`, whose variables `body` binds.
fn unknown_field(term: &Term, body: &[Statement], depth: usize) -> Option<String> {
    let depth = depth.checked_sub(1)?;
    let of_key = |key: &Value| Claim::check_field(key.as_str()?).err();
    match term {
        Term::Const(value) => match value.as_items() {
            Some(items) => items.iter().find_map(|&item| unknown_field(&Term::Const(item), body, depth)),
            None => value.as_object()?.iter().find_map(|[key, _]| of_key(key)),
        },
        Term::Object(parts) => {
            parts.iter().step_by(2).find_map(|key| if let Term::Const(key) = key { of_key(key) } else { None })
        }
        Term::Array(items) | Term::Set(items) => items.iter().find_map(|item| unknown_field(item, body, depth)),
        Term::Comprehension(inner) => unknown_field(inner.head.first()?, &inner.body, depth),
        Term::Var(var) => {
            let value =
                body.iter().filter(|statement| !statement.negated).find_map(|statement| match &statement.test {
                    Test::Unify([Term::Var(bound), value] | [value, Term::Var(bound)]) if bound == var => Some(value),
                    _ => None,
                });
            unknown_field(value?, body, depth)
        }
        Term::Ref(..) => None,
    }
}

/// OPA's type checker refuses the same under Gatekeeper's query. Gatekeeper loads the faults of single rules.
fn check_violation(node: &Node, shape: Shape, mut shapes: Shapes) -> Result<Vec<Refusal>, Refusal> {
    if let Some(message) = shape.fault(TypeSet::RESULT | TypeSet::WITH_OTHER_MSG) {
        return node.place.refuse(message);
    }
    let branches = node.rules.iter().flat_map(|rule| &rule.branches);
    let fault = |branch: &Branch| {
        let shape = shapes.branch(node.kind, branch);
        // An `else` may say that there is none with `false`, `null` or an empty collection.
        let may_say_none = shape.keys == TypeSet::NONE && node.kind == Kind::Complete;
        let message = shape.fault(TypeSet::RESULT).filter(|_| !may_say_none)?;
        Some(Refusal { place: branch.place, message })
    };
    Ok(branches.filter_map(fault).collect())
}

/// A warning for each rule that other tools would act on, and that no entry rule uses.
pub(super) fn unused_rules(tree: &Tree, used: &[NodeId]) -> Vec<Refusal> {
    let mut is_used = vec![false; tree.nodes.len()];
    used.iter().for_each(|&id| is_used[id] = true);
    let is_rule = |node: &Node| !matches!(node.kind, Kind::Package | Kind::Function(_));
    let unused = tree.nodes.iter().zip(is_used).filter(|(node, is_used)| !is_used && is_rule(node));
    let warn = |(node, _): (&Node, bool)| -> Option<(Place, String)> {
        let name = node.path.last()?.as_str()?;
        let advice = match name.split_once('_').map_or(name, |(first, _)| first) {
            _ if name == "patch" => "objects are patched only by the first file, and never by a ConstraintTemplate",
            _ if name == "claimed_keys" => "keys are claimed only in the first file, and never in a ConstraintTemplate",
            _ if name == "violation" => "only the first file's `violation` is evaluated, so use this one there",
            "deny" | "violation" | "violations" | "warn" => "only `violation` is evaluated, so add its results to that",
            _ if name == "allow" => "only `violation` is evaluated, so test it there with `not allow`",
            _ => return None,
        };
        Some((node.place, format!("the rule `{name}` has no effect: {advice}")))
    };
    unused.filter_map(warn).map(|(place, message)| Refusal { place, message }).collect()
}

struct Shapes {
    /// The shape of each rule's value, and of each function's result.
    nodes: Vec<Shape>,
    variables: Vec<Option<Shape>>,
}

impl Shapes {
    fn of_nodes(tree: &Tree, order: &[NodeId]) -> Self {
        let mut shapes = Self { nodes: vec![Shape::any(); tree.nodes.len()], variables: Vec::new() };
        for &id in order {
            shapes.nodes[id] = shapes.node(&tree.nodes[id]);
        }
        shapes
    }

    fn node(&mut self, node: &Node) -> Shape {
        let branches = node.rules.iter().flat_map(|rule| &rule.branches).chain(&node.default);
        let of_rules = branches.fold(Shape::default(), |all, branch| all | self.branch(node.kind, branch));
        let names = node.children.keys().fold(TypeSet::NONE, |all, &name| all | constant(name).value);
        let of_children = Shape { keys: names, ..Shape::of(TypeSet::OBJECT) };
        if node.children.is_empty() && node.kind != Kind::Package { of_rules } else { of_rules | of_children }
    }

    /// What one branch adds to the value of its rule.
    fn branch(&mut self, kind: Kind, branch: &Branch) -> Shape {
        self.variables = vec![None; branch.variables];
        self.body(&branch.body);
        let [first, last] = [branch.head.first(), branch.head.last()].map(|term| term.map(|term| self.of(term)));
        match (kind, first, last) {
            (Kind::Set, _, Some(member)) => Shape::set(member.value),
            (Kind::Partial, Some(key), _) => Shape { keys: key.value, ..Shape::of(TypeSet::OBJECT) },
            (_, _, value) => value.unwrap_or_else(Shape::any),
        }
    }

    fn body(&mut self, body: &[Statement]) {
        // `with` may replace any rule or function.
        for statement in body.iter().filter(|statement| !statement.negated && statement.with.is_empty()) {
            let mut terms = Vec::new();
            statement.walk(&mut |term| terms.push(term));
            for term in terms {
                if let Term::Ref(root, keys) = term
                    && let Some(key) = keys.first()
                {
                    self.bind(key, Shape::of(self.of_root(*root).keys));
                }
            }
            match &statement.test {
                Test::Unify([variable @ Term::Var(_), value] | [value, variable @ Term::Var(_)]) => {
                    let shape = self.of(value);
                    self.bind(variable, shape);
                }
                Test::Call { callee: Callee::Function(id), output: Some(output), .. } => {
                    self.bind(output, self.nodes[*id]);
                }
                Test::Call { callee: Callee::Builtin(builtin), output: Some(output), .. } => {
                    let result = signatures::of(builtin.name).last().map_or(TypeSet::ANY, TypeSet::lettered);
                    self.bind(output, Shape::of(result));
                }
                _ => {}
            }
        }
    }

    fn bind(&mut self, term: &Term, shape: Shape) {
        if let Term::Var(var) = term {
            self.variables[*var].get_or_insert(shape);
        }
    }

    fn of_root(&self, root: Root) -> Shape {
        match root {
            Root::Var(var) => self.variables[var].unwrap_or_else(Shape::any),
            Root::Node(id) => self.nodes[id],
            Root::Input | Root::Data => Shape::any(),
        }
    }

    fn of(&mut self, term: &Term) -> Shape {
        match term {
            Term::Const(value) => constant(*value),
            Term::Var(var) => self.of_root(Root::Var(*var)),
            Term::Ref(root, keys) => match keys.len() {
                0 => self.of_root(*root),
                1 => Shape::of(self.of_root(*root).items),
                _ => Shape::any(),
            },
            Term::Array(items) => Shape::array(self.types_of(items).into_iter().fold(TypeSet::NONE, TypeSet::bitor)),
            Term::Set(members) => Shape::set(self.types_of(members).into_iter().fold(TypeSet::NONE, TypeSet::bitor)),
            Term::Object(parts) => {
                let names =
                    parts.iter().step_by(2).map(|key| if let Term::Const(key) = key { Some(*key) } else { None });
                object(names.zip(self.types_of(parts).as_chunks().0.iter().copied()))
            }
            Term::Comprehension(inner) => {
                // What its body says of an outer variable holds only inside it.
                let outer = self.variables.clone();
                self.body(&inner.body);
                let first = self.types_of(&inner.head).first().copied().unwrap_or(TypeSet::ANY);
                self.variables = outer;
                match inner.collection {
                    Collection::Array => Shape::array(first),
                    Collection::Set => Shape::set(first),
                    Collection::Object => Shape { keys: first, ..Shape::of(TypeSet::OBJECT) },
                }
            }
        }
    }

    fn types_of(&mut self, terms: &[Term]) -> Vec<TypeSet> {
        terms.iter().map(|term| self.of(term).value).collect()
    }
}

fn constant(value: Value) -> Shape {
    let all = |values: &[Value]| values.iter().fold(TypeSet::NONE, |all, &value| all | constant(value).value);
    match value.view() {
        View::Null => Shape::of(TypeSet::NULL),
        View::Bool(_) => Shape::of(TypeSet::BOOLEAN),
        View::Integer(_) | View::Decimal(_) => Shape::of(TypeSet::NUMBER),
        View::String(_) => Shape::of(TypeSet::STRING),
        View::Array(items) => Shape::array(all(items)),
        View::Set(members) => Shape::set(all(members)),
        View::Object(entries) => {
            object(entries.iter().map(|&[key, value]| (Some(key), [constant(key).value, constant(value).value])))
        }
    }
}

/// Each entry is its key if that is constant, and what its key and its value may be.
fn object(entries: impl Iterator<Item = (Option<Value>, [TypeSet; 2])>) -> Shape {
    let mut shape = Shape::default();
    for (name, [key, item]) in entries {
        shape = shape | Shape { value: TypeSet::NONE, keys: key, items: item };
        if name.is_none_or(|name| name.as_str() == Some("msg")) {
            shape.value =
                shape.value | if item.is_never(TypeSet::STRING) { TypeSet::WITH_OTHER_MSG } else { TypeSet::OBJECT };
        }
    }
    match shape.value {
        // OPA lets any key be read from an empty object.
        TypeSet::NONE if shape.keys == TypeSet::NONE => {
            Shape { value: TypeSet::WITHOUT_MSG | TypeSet::WITH_OTHER_MSG, ..shape }
        }
        TypeSet::NONE => Shape { value: TypeSet::WITHOUT_MSG, ..shape },
        _ => shape,
    }
}
