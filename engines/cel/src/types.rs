//! What can be told of an expression's type before it is evaluated. Where that is nothing, the type is `dyn`.
//!
//! This is no type checker. It serves to refuse a validation or a map's key of the wrong type, to give the sum of an
//! empty list the type that Kubernetes gives it, and to find the forms that Kubernetes evaluates against expectation.

use std::{mem, sync::Arc};

use cel::common::types::{CelString, Kind};

use crate::{
    library::Overloads,
    tree::{Arithmetic, Key, Macro, MacroKind, Node, Path},
};

const EQUAL_TO_SUM: &str = "as in Kubernetes, no quantity equals the result of add() or sub() on its right, so use \
    compareTo()";
const FIELD_OF_OPTIONAL: &str = "as in Kubernetes, a variable that holds an optional value has no fields, so unwrap it \
    with orValue() first";
const HAS_IN_BRANCH: &str =
    "as a branch of `?:`, has() of an optional path gives no bool in Kubernetes, so use hasValue()";

#[derive(Clone, PartialEq)]
pub(crate) enum Type {
    Dyn,
    /// The type of the items of `[]`, which fit any list.
    Nothing,
    Scalar(Kind),
    /// The result of a quantity's `add` or `sub`.
    Sum,
    Optional(Box<Type>),
    List(Box<Type>),
    /// A map, with the type of its values.
    Map(Box<Type>),
    /// A typed literal, by its name.
    Literal(Arc<str>),
}

const BOOL: Type = Type::Scalar(Kind::Boolean);
const INT: Type = Type::Scalar(Kind::Int);
const STRING: Type = Type::Scalar(Kind::String);
const DURATION: Type = Type::Scalar(Kind::Duration);
const TIMESTAMP: Type = Type::Scalar(Kind::Timestamp);

impl Type {
    /// The type's name, if the type is known and is not the scalar `wanted`.
    pub(crate) fn other_than(&self, wanted: Kind) -> Option<String> {
        Some(match self {
            Self::Dyn | Self::Nothing => return None,
            Self::Scalar(kind) if *kind == wanted => return None,
            Self::Scalar(Kind::Boolean) => "bool".to_owned(),
            Self::Scalar(Kind::NullType) => "null".to_owned(),
            Self::Scalar(kind) => format!("{kind:?}").to_lowercase(),
            Self::Sum => "quantity".to_owned(),
            Self::Optional(_) => "optional".to_owned(),
            Self::List(_) => "list".to_owned(),
            Self::Map(_) => "map".to_owned(),
            Self::Literal(name) => name.to_string(),
        })
    }

    /// The type's name, if the type is known and is not that of the literal `wanted`.
    pub(crate) fn other_than_literal(&self, wanted: &str) -> Option<String> {
        self.other_than(Kind::Struct).filter(|name| name != wanted)
    }

    fn list(self) -> Self {
        Self::List(Box::new(self))
    }

    fn optional(self) -> Self {
        Self::Optional(Box::new(self))
    }

    /// The type of the items, values or optional value inside.
    fn inner(&self) -> Self {
        match self {
            Self::Optional(inner) | Self::List(inner) | Self::Map(inner) => (**inner).clone(),
            _ => Self::Dyn,
        }
    }

    /// The type of a value that has one of the two types.
    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, only) | (only, Self::Nothing) => only,
            (Self::Optional(left), Self::Optional(right)) => left.or(*right).optional(),
            (Self::List(left), Self::List(right)) => left.or(*right).list(),
            (Self::Map(left), Self::Map(right)) => Self::Map(Box::new(left.or(*right))),
            (left, right) if left == right => left,
            _ => Self::Dyn,
        }
    }
}

pub(crate) struct Inference<'a> {
    /// The types of the policy's variables.
    variables: &'a [Type],
    /// The types of the macros' variables. The innermost is last.
    locals: Vec<Type>,
    pub(crate) warnings: Vec<&'static str>,
    pub(crate) refusal: Option<&'static str>,
}

impl<'a> Inference<'a> {
    pub(crate) fn new(variables: &'a [Type]) -> Self {
        Self { variables, locals: Vec::new(), warnings: Vec::new(), refusal: None }
    }

    /// Also completes the tree: it takes out `dyn`, chooses the form of each `sum`, and builds constant collections.
    pub(crate) fn of(&mut self, node: &mut Node) -> Type {
        let found = self.infer(node);
        if let Some(value) = node.constant_collection() {
            *node = Node::Constant(value);
        }
        found
    }

    fn infer(&mut self, node: &mut Node) -> Type {
        match node {
            Node::Constant(value) => Type::Scalar(value.get_type().kind()),
            Node::Root(_) => Type::Dyn,
            Node::Variable(number) => self.variables[*number].clone(),
            Node::Local(distance) => self.locals.iter().rev().nth(*distance).cloned().unwrap_or(Type::Dyn),
            Node::Dyn(operand) => {
                self.of(operand);
                *node = mem::replace(operand, Node::Local(0));
                Type::Dyn
            }
            Node::Select(path) => self.path(path),
            Node::Has(path) => {
                self.path(path);
                BOOL
            }
            Node::Evaluates(operand) | Node::Not(operand) => {
                self.of(operand);
                BOOL
            }
            Node::Negate(operand) => self.of(operand),
            Node::Equals { operands, .. } => {
                if self.each(operands)[1] == Type::Sum {
                    self.warnings.push(EQUAL_TO_SUM);
                }
                BOOL
            }
            Node::Logical { operands, .. } | Node::Compare(_, operands) | Node::In(operands) => {
                self.each(operands);
                BOOL
            }
            Node::Arithmetic(operator, operands) => arithmetic(*operator, self.each(operands)),
            Node::Conditional(parts) => {
                let [condition, yes, no] = &mut **parts;
                self.of(condition);
                self.branch(yes).or(self.branch(no))
            }
            Node::List(items) => items
                .iter_mut()
                .fold(Type::Nothing, |all, (item, is_optional)| all.or(self.item(item, *is_optional)))
                .list(),
            Node::Map(entries) => {
                let mut values = Type::Nothing;
                for ([key, value], is_optional) in entries {
                    let key = self.of(key);
                    if [Kind::String, Kind::Int, Kind::UInt, Kind::Boolean]
                        .into_iter()
                        .all(|kind| key.other_than(kind).is_some())
                    {
                        self.refusal = Some("a map's key must be a string, an int, a uint or a bool");
                    }
                    values = values.or(self.item(value, *is_optional));
                }
                Type::Map(Box::new(values))
            }
            Node::Literal(name, fields) => {
                for ([key, value], is_optional) in fields {
                    let is_text = &**name == "JSONPatch"
                        && !matches!(key, Node::Constant(key) if key.equals(&CelString::from("value")));
                    if self.item(value, *is_optional).other_than(Kind::String).is_some() && is_text {
                        self.refusal = Some("the op, path and from of a JSONPatch must be strings");
                    }
                }
                Type::Literal(name.clone())
            }
            Node::Call { function, arguments, .. } => {
                let types: Vec<_> = arguments.iter_mut().map(|argument| self.of(argument)).collect();
                let receiver = types.into_iter().next().unwrap_or(Type::Nothing);
                let name = function.name();
                if let ("sum", Type::Scalar(kind)) = (name, receiver.inner()) {
                    *function = Overloads::sum_of(kind).unwrap_or(*function);
                }
                result(name, receiver)
            }
            Node::Macro(parts) => self.of_macro(parts),
        }
    }

    fn each<const N: usize>(&mut self, nodes: &mut [Node; N]) -> [Type; N] {
        nodes.each_mut().map(|node| self.of(node))
    }

    fn branch(&mut self, node: &mut Node) -> Type {
        let Node::Has(path) = node else { return self.of(node) };
        let has_optional_step = path.steps.iter().any(|step| step.is_optional);
        if matches!(self.path(path), Type::Optional(_)) && (has_optional_step || !path.starts_at_field) {
            self.refusal = Some(HAS_IN_BRANCH);
        }
        BOOL
    }

    fn item(&mut self, node: &mut Node, is_optional: bool) -> Type {
        let found = self.of(node);
        if is_optional { found.inner() } else { found }
    }

    fn path(&mut self, path: &mut Path) -> Type {
        let mut found = self.of(&mut path.root);
        let mut is_optional = false;
        if let Type::Optional(inner) = found {
            if path.starts_at_field {
                self.warnings.push(FIELD_OF_OPTIONAL);
            }
            found = *inner;
            is_optional = true;
        }
        for step in &mut path.steps {
            if let Key::Computed(key) = &mut step.key {
                self.of(key);
            }
            found = found.inner();
            is_optional |= step.is_optional;
        }
        if is_optional { found.optional() } else { found }
    }

    fn of_macro(&mut self, Macro { kind, target, variables, filter, body }: &mut Macro) -> Type {
        let target = self.of(target);
        let outer = self.locals.len();
        match (variables.len(), &target) {
            (0, _) => {}
            (1, Type::Map(_)) => self.locals.push(Type::Dyn),
            (1, _) => self.locals.push(target.inner()),
            (_, Type::List(_)) => self.locals.extend([INT, target.inner()]),
            _ => self.locals.extend([Type::Dyn, target.inner()]),
        }
        if let Some(filter) = filter {
            self.of(filter);
        }
        let body = self.of(body);
        self.locals.truncate(outer);
        match kind {
            MacroKind::All | MacroKind::Exists | MacroKind::ExistsOne => BOOL,
            MacroKind::ToList => body.list(),
            MacroKind::TransformMap => Type::Map(Box::new(body)),
            MacroKind::TransformMapEntry => Type::Map(Box::new(body.inner())),
            MacroKind::SortBy => target,
            MacroKind::OptMap => body.optional(),
            MacroKind::OptFlatMap => body.inner().optional(),
            MacroKind::Or => target.or(body),
            MacroKind::OrValue if target == Type::Dyn => body,
            MacroKind::OrValue => target.inner().or(body),
        }
    }
}

fn arithmetic(operator: Arithmetic, operands: [Type; 2]) -> Type {
    let is_difference = matches!(operator, Arithmetic::Subtract);
    match operands {
        [TIMESTAMP, TIMESTAMP] | [DURATION, Type::Dyn] | [Type::Dyn, TIMESTAMP] if is_difference => DURATION,
        [TIMESTAMP, Type::Dyn] if is_difference => Type::Dyn,
        [TIMESTAMP, _] | [_, TIMESTAMP] => TIMESTAMP,
        [DURATION, Type::Dyn] | [Type::Dyn, DURATION] => Type::Dyn,
        [Type::Dyn, known] | [known, Type::Dyn] => known,
        [left, right] => left.or(right),
    }
}

fn result(function: &str, first: Type) -> Type {
    match function {
        "size" | "int" | "indexOf" | "lastIndexOf" | "compareTo" | "sign" | "asInteger" | "major" | "minor"
        | "patch" | "family" | "prefixLength" => INT,
        "string" | "format" | "charAt" | "lowerAscii" | "upperAscii" | "replace" | "substring" | "trim" | "join"
        | "find" | "strings.quote" | "getScheme" | "getHost" | "getHostname" | "getPort" | "getEscapedPath" => STRING,
        "jsonpatch.escapeKey" => STRING,
        "double" | "asApproximateFloat" => Type::Scalar(Kind::Double),
        "uint" => Type::Scalar(Kind::UInt),
        "bytes" => Type::Scalar(Kind::Bytes),
        "duration" => DURATION,
        "timestamp" => TIMESTAMP,
        "add" | "sub" => Type::Sum,
        "split" | "findAll" => STRING.list(),
        "lists.range" => INT.list(),
        "sum" | "min" | "max" | "value" => first.inner(),
        "slice" | "sort" | "distinct" | "reverse" => first,
        "first" | "last" => first.inner().optional(),
        "optional.of" | "optional.ofNonZeroValue" | "optional.none" => first.optional(),
        "optional.unwrap" | "unwrapOpt" => first.inner().inner().list(),
        "validate" => STRING.list().optional(),
        _ => Type::Dyn,
    }
}
