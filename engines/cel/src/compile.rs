//! Parses an expression and resolves its names.

use std::{cmp::Ordering, collections::BTreeMap};

use cel::{
    IdedExpr,
    common::{
        ast::{CallExpr, EntryExpr, Expr, LiteralValue, SelectExpr, StructExpr, operators},
        types::{CelMapKey, CelType},
    },
    parser::PrattParser,
};
use witgate_engine_kit::Diagnostic;

use crate::{
    library::{self, Overloads},
    macros,
    tree::{Arithmetic, Key, Macro, Node, Path, Root, Step},
    value,
};

/// Levels of one expression's tree, which is also the limit of Kubernetes's parser.
const MAX_DEPTH: u16 = 250;
/// Bounds the depth of a chain of operators before the tree is walked.
const MAX_NODES: usize = 20_000;
const PATCH_FIELDS: [&str; 4] = ["op", "path", "from", "value"];

pub(crate) struct Expression {
    pub(crate) text: String,
    pub(crate) tree: Node,
    pub(crate) reads: Reads,
}

/// What an expression names itself, and not through a variable.
#[derive(Default)]
pub(crate) struct Reads {
    /// The first part of the request besides `object`.
    pub(crate) request_part: Option<String>,
    /// The policy's variables, by number.
    pub(crate) variables: Vec<usize>,
    pub(crate) authorizer: bool,
    pub(crate) images: bool,
}

/// A cause, and the text at which to point.
type Refusal = (String, String);

/// Only a mutation has typed literals.
pub(crate) fn compile(
    variables: &BTreeMap<String, usize>,
    is_mutation: bool,
    field: &str,
    mut text: String,
) -> Result<Expression, Diagnostic> {
    witgate_engine_kit::normalize_source(&mut text);
    let parser = PrattParser::new()
        .enable_optional_syntax(true)
        .max_recursion_depth(MAX_DEPTH)
        .max_expression_node_count(MAX_NODES);
    let parsed = parser.parse(&text).map_err(|errors| match errors.errors.first() {
        Some(first) => Diagnostic::new(field, &first.msg).at(first.pos.0.max(0) as usize, first.pos.1.max(0) as usize),
        None => Diagnostic::new(field, errors),
    })?;
    let mut resolver = Resolver { variables, is_mutation, locals: Vec::new(), depth: 0, reads: Reads::default() };
    let tree = resolver.resolve(&parsed).map_err(|(cause, near)| match find_word(&text, &near) {
        Some(offset) => Diagnostic::new(field, cause).at_offset(&text, offset),
        None => Diagnostic::new(field, cause),
    })?;
    Ok(Expression { text, tree, reads: resolver.reads })
}

/// The parser keeps no positions, so a name's first use stands for the one at fault.
fn find_word(text: &str, word: &str) -> Option<usize> {
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut offsets = text.match_indices(word).map(|(offset, _)| offset);
    offsets
        .find(|at| !word.is_empty() && !text[..*at].ends_with(in_word) && !text[at + word.len()..].starts_with(in_word))
}

struct Resolver<'a> {
    variables: &'a BTreeMap<String, usize>,
    is_mutation: bool,
    /// The names of the macros' variables. The innermost is last.
    locals: Vec<String>,
    depth: u16,
    reads: Reads,
}

impl Resolver<'_> {
    fn resolve(&mut self, tree: &IdedExpr) -> Result<Node, Refusal> {
        if self.depth == MAX_DEPTH {
            return Err((
                format!("the expression is nested deeper than the limit of {MAX_DEPTH} levels"),
                String::new(),
            ));
        }
        if let Some(found) = self.free_name(tree).and_then(|name| library::environment().types().find_type(&name)) {
            return Ok(Node::Constant(Box::new(CelType::from(found))));
        }
        if let Some(node) = self.free_name(tree).and_then(|name| library::authorizer::variable(&name)) {
            self.reads.authorizer = true;
            self.reads.request_part.get_or_insert_with(|| "authorizer".to_owned());
            return Ok(node);
        }
        let malformed = || ("the expression is malformed".to_owned(), String::new());
        self.depth += 1;
        let node = match &tree.expr {
            Expr::Literal(literal) => Node::Constant(literal.to_val().into_owned()),
            Expr::Ident(name) => self.identifier(unrooted(name))?,
            Expr::Select(select) => self.select(select)?,
            Expr::Call(call) => match macros::called(call) {
                Some(parsed) => self.expand(parsed.map_err(|cause| (cause, call.func_name.clone()))?)?,
                None => self.operator(call)?,
            },
            Expr::Comprehension(parts) => self.expand(macros::expanded(parts).ok_or_else(malformed)?)?,
            Expr::List(list) if list.elements.is_empty() => Node::Constant(value::list([])),
            Expr::List(list) => {
                let item = |(at, item)| self.resolve(item).map(|item| (item, list.optional_indices.contains(&at)));
                Node::List(list.elements.iter().enumerate().map(item).collect::<Result<_, _>>()?)
            }
            Expr::Map(map) => {
                let entries = map.entries.iter().map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => Ok((*self.all([&entry.key, &entry.value])?, entry.optional)),
                    EntryExpr::StructField(_) => Err(malformed()),
                });
                Node::Map(entries.collect::<Result<_, _>>()?)
            }
            Expr::Struct(literal) => self.literal(literal)?,
            Expr::Unspecified => return Err(malformed()),
        };
        self.depth -= 1;
        Ok(node)
    }

    fn boxed(&mut self, tree: &IdedExpr) -> Result<Box<Node>, Refusal> {
        self.resolve(tree).map(Box::new)
    }

    fn all<const N: usize>(&mut self, trees: [&IdedExpr; N]) -> Result<Box<[Node; N]>, Refusal> {
        let mut nodes = Box::new([const { Node::Local(0) }; N]);
        for (node, tree) in nodes.iter_mut().zip(trees) {
            *node = self.resolve(tree)?;
        }
        Ok(nodes)
    }

    /// The dotted name that a tree spells, unless it starts with a macro's variable.
    fn free_name(&self, tree: &IdedExpr) -> Option<String> {
        dotted_name(tree).filter(|name| !self.locals.iter().any(|local| name.split('.').next() == Some(local)))
    }

    fn identifier(&mut self, name: &str) -> Result<Node, Refusal> {
        if let Some(distance) = self.locals.iter().rev().position(|local| local == name) {
            return Ok(Node::Local(distance));
        }
        if matches!(name, "oldObject" | "namespaceObject" | "request") {
            self.reads.request_part.get_or_insert_with(|| name.to_owned());
        }
        Ok(Node::Root(match name {
            "object" => Root::Object,
            "oldObject" => Root::OldObject,
            "namespaceObject" => Root::NamespaceObject,
            "request" => Root::Request,
            "params" => Root::Params,
            "variables" => return Err(("variables are read as variables.NAME".to_owned(), name.to_owned())),
            _ => return Err(undeclared(name)),
        }))
    }

    fn literal(&mut self, StructExpr { type_name, entries }: &StructExpr) -> Result<Node, Refusal> {
        let name = unrooted(type_name);
        if !self.is_mutation || name != "JSONPatch" && name.split('.').next() != Some("Object") {
            return Err(undeclared(name));
        }
        let fields = entries.iter().map(|entry| match &entry.expr {
            EntryExpr::StructField(entry) if name != "JSONPatch" || PATCH_FIELDS.contains(&&*entry.field) => {
                Ok(([Node::Constant(value::string(&entry.field)), self.resolve(&entry.value)?], entry.optional))
            }
            EntryExpr::StructField(entry) => {
                Err((format!("a JSONPatch has no field {}", entry.field), entry.field.clone()))
            }
            EntryExpr::MapEntry(_) => Err(undeclared(name)),
        });
        Ok(Node::Literal(name.into(), fields.collect::<Result<_, _>>()?))
    }

    fn select(&mut self, SelectExpr { operand, field, test }: &SelectExpr) -> Result<Node, Refusal> {
        if self.free_name(operand).as_deref() != Some("variables") {
            let path = extend(self.resolve(operand)?, field_key(field), false);
            return Ok(if *test { Node::Has(path) } else { Node::Select(path) });
        }
        let variable = match (&**field, self.variables.get(field)) {
            ("params", _) => Node::Root(Root::Parameters),
            ("anyObject", _) => Node::Root(Root::AnyObject),
            (_, Some(number)) => {
                self.reads.variables.push(*number);
                Node::Variable(*number)
            }
            _ => return Err((format!("no variable named {field} is defined above"), format!("variables.{field}"))),
        };
        Ok(if *test { Node::Evaluates(Box::new(variable)) } else { variable })
    }

    fn expand(&mut self, Macro { kind, target, variables, filter, body }: macros::Parsed<'_>) -> Result<Node, Refusal> {
        let target = self.resolve(target)?;
        let outer = self.locals.len();
        self.locals.extend_from_slice(&variables);
        let filter = filter.map(|filter| self.resolve(filter)).transpose()?;
        let body = self.resolve(body)?;
        self.locals.truncate(outer);
        Ok(Node::Macro(Box::new(Macro { kind, target, variables, filter, body })))
    }

    fn operator(&mut self, call: &CallExpr) -> Result<Node, Refusal> {
        let name = &*call.func_name;
        Ok(match (name, &call.target, &call.args[..]) {
            ("dyn", None, [operand]) => Node::Dyn(self.boxed(operand)?),
            (operators::LOGICAL_NOT, _, [operand]) => Node::Not(self.boxed(operand)?),
            (operators::NEGATE, _, [operand]) => Node::Negate(self.boxed(operand)?),
            (operators::CONDITIONAL, _, [condition, yes, no]) => Node::Conditional(self.all([condition, yes, no])?),
            (operators::INDEX | operators::OPT_INDEX | operators::OPT_SELECT, _, [operand, key]) => {
                let operand = self.resolve(operand)?;
                let key = match string_literal(key) {
                    Some(field) => field_key(field),
                    None => Key::Computed(self.boxed(key)?),
                };
                Node::Select(extend(operand, key, name != operators::INDEX))
            }
            // Kubernetes does not evaluate the item, so it does not fail.
            (operators::IN, _, [item, IdedExpr { expr: Expr::List(list), .. }]) if list.elements.is_empty() => {
                self.resolve(item)?;
                Node::Constant(value::boolean(false).into_owned())
            }
            (_, None, [left, right]) if let Some(build) = binary(name) => build(self.all([left, right])?),
            _ => self.call(call)?,
        })
    }

    fn call(&mut self, call: &CallExpr) -> Result<Node, Refusal> {
        // A macro's variable named `ip` does not hide `ip.isCanonical`.
        let namespace = call.target.as_deref().and_then(dotted_name);
        let qualified = namespace.map(|namespace| format!("{namespace}.{}", call.func_name));
        let (name, target) = match qualified.filter(|name| Overloads::named(name).is_some()) {
            Some(qualified) => (qualified, None),
            None => (unrooted(&call.func_name).to_owned(), call.target.as_deref()),
        };
        let operands: Vec<_> = target.into_iter().chain(&call.args).collect();
        let arguments = operands.iter().map(|operand| self.resolve(operand)).collect::<Result<Vec<_>, _>>()?;

        let function = Overloads::named(&name).ok_or_else(|| undeclared(&name))?;
        let is_method = target.is_some();
        if !function.takes(is_method, arguments.len()) {
            let kind = if is_method { "method" } else { "function" };
            return Err((format!("there is no {kind} {name} of {} arguments", call.args.len()), name));
        }
        if library::images::is_lookup(&name) {
            self.reads.images = true;
            self.reads.request_part.get_or_insert_with(|| name.clone());
        }
        let literals: Vec<_> = operands.into_iter().map(string_literal).collect();
        library::check_literals(&name, &literals).map_err(|cause| (cause, name.clone()))?;
        Ok(Node::Call { function, is_method, shortcut: library::shortcut(&name), arguments })
    }
}

/// A leading dot says that a name is in no package, and no name is.
fn unrooted(name: &str) -> &str {
    name.strip_prefix('.').unwrap_or(name)
}

fn dotted_name(mut tree: &IdedExpr) -> Option<String> {
    const LONGEST: usize = "google.protobuf.Timestamp".len();
    let mut tail = String::new();
    loop {
        match &tree.expr {
            Expr::Ident(name) => return Some(format!("{}{tail}", unrooted(name))),
            Expr::Select(select) if !select.test && tail.len() < LONGEST => {
                tree = &select.operand;
                tail = format!(".{}{tail}", select.field);
            }
            _ => return None,
        }
    }
}

fn field_key(name: &str) -> Key {
    Key::Field(CelMapKey::String(name.to_owned().into()))
}

/// The path that goes one step further than `operand`.
fn extend(operand: Node, key: Key, is_optional: bool) -> Box<Path> {
    let mut path = match operand {
        Node::Select(path) => path,
        root => Box::new(Path { starts_at_field: matches!(root, Node::Variable(_)), root, steps: Vec::new() }),
    };
    path.steps.push(Step { key, is_optional });
    path
}

type Binary = fn(Box<[Node; 2]>) -> Node;

fn binary(operator: &str) -> Option<Binary> {
    Some(match operator {
        operators::LOGICAL_AND => |operands| Node::Logical { decisive: false, operands },
        operators::LOGICAL_OR => |operands| Node::Logical { decisive: true, operands },
        operators::EQUALS => |operands| Node::Equals { is_negated: false, operands },
        operators::NOT_EQUALS => |operands| Node::Equals { is_negated: true, operands },
        operators::LESS => |operands| Node::Compare(Ordering::is_lt, operands),
        operators::LESS_EQUALS => |operands| Node::Compare(Ordering::is_le, operands),
        operators::GREATER => |operands| Node::Compare(Ordering::is_gt, operands),
        operators::GREATER_EQUALS => |operands| Node::Compare(Ordering::is_ge, operands),
        operators::IN => Node::In,
        operators::ADD => |operands| Node::Arithmetic(Arithmetic::Add, operands),
        operators::SUBSTRACT => |operands| Node::Arithmetic(Arithmetic::Subtract, operands),
        operators::MULTIPLY => |operands| Node::Arithmetic(Arithmetic::Multiply, operands),
        operators::DIVIDE => |operands| Node::Arithmetic(Arithmetic::Divide, operands),
        operators::MODULO => |operands| Node::Arithmetic(Arithmetic::Remainder, operands),
        _ => return None,
    })
}

fn string_literal(tree: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &tree.expr { Some(text) } else { None }
}

fn undeclared(name: &str) -> Refusal {
    (format!("undeclared reference to '{name}'"), name.to_owned())
}
