//! Parses an expression, resolves its names, and puts it in the form that the interpreter runs fastest.

use std::collections::{BTreeMap, BTreeSet};

use cel::{
    Env, IdedExpr,
    common::ast::{
        CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue,
        operators::{INDEX, OPT_INDEX, OPT_SELECT},
    },
    parser::PrattParser,
};
use witgate_engine_kit::Diagnostic;

use crate::{
    library::{
        self, FORMAT,
        adapters::{IN_UTC, PRESENT, PRINTABLE, SHARE, WITH_FIELDS},
    },
    macros::{self, call, literal},
};

/// Levels of one expression's tree, which is also the limit of Kubernetes's parser.
const MAX_DEPTH: u16 = 250;
/// Bounds the depth of a chain of operators before the tree is walked.
const MAX_NODES: usize = 20_000;

/// A name that every expression may use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Root {
    Object,
    OldObject,
    NamespaceObject,
    Request,
    Params,
    Variables,
}

const ROOTS: [(&str, Root); 5] = [
    ("object", Root::Object),
    ("oldObject", Root::OldObject),
    ("namespaceObject", Root::NamespaceObject),
    ("request", Root::Request),
    ("params", Root::Params),
];
/// `variables.x` becomes an index by number into this.
const VARIABLES: (&str, Root) = ("@variables", Root::Variables);

pub(crate) struct Expression {
    pub(crate) text: String,
    pub(crate) tree: IdedExpr,
    pub(crate) roots: BTreeSet<(&'static str, Root)>,
}

/// A cause, and the text at which to point.
type Refusal = (String, String);

pub(crate) fn compile(
    environment: &Env,
    variables: &BTreeMap<String, usize>,
    field: &str,
    text: String,
) -> Result<Expression, Diagnostic> {
    let parser = PrattParser::new()
        .enable_optional_syntax(true)
        .max_recursion_depth(MAX_DEPTH)
        .max_expression_node_count(MAX_NODES);
    let mut tree = parser.parse(&text).map_err(|errors| match errors.errors.first() {
        Some(first) => Diagnostic::new(field, &first.msg).at(first.pos.0.max(0) as usize, first.pos.1.max(0) as usize),
        None => Diagnostic::new(field, errors),
    })?;
    let mut resolver = Resolver { environment, variables, locals: Vec::new(), roots: BTreeSet::new(), depth: 0 };
    resolver.resolve(&mut tree).map_err(|(cause, near)| match find_word(&text, &near) {
        Some(offset) => Diagnostic::new(field, cause).at_offset(&text, offset),
        None => Diagnostic::new(field, cause),
    })?;
    Ok(Expression { text, tree, roots: resolver.roots })
}

/// The parser keeps no positions, so a name's first use stands for the one at fault.
fn find_word(text: &str, word: &str) -> Option<usize> {
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut offsets = text.match_indices(word).map(|(offset, _)| offset);
    offsets
        .find(|at| !word.is_empty() && !text[..*at].ends_with(in_word) && !text[at + word.len()..].starts_with(in_word))
}

struct Resolver<'a> {
    environment: &'a Env,
    variables: &'a BTreeMap<String, usize>,
    locals: Vec<String>,
    roots: BTreeSet<(&'static str, Root)>,
    depth: u16,
}

impl Resolver<'_> {
    fn resolve(&mut self, tree: &mut IdedExpr) -> Result<(), Refusal> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err((
                format!("the expression is nested deeper than the limit of {MAX_DEPTH} levels"),
                String::new(),
            ));
        }
        macros::expand(tree)
            .map_err(|name| (format!("the variables of {name}() must be distinct simple names"), name))?;
        let is_type = self.free_name(tree).is_some_and(|name| self.environment.types().find_type(&name).is_some());
        match &mut tree.expr {
            _ if is_type => {}
            Expr::Literal(_) => {}
            Expr::Ident(name) => self.identifier(name)?,
            Expr::Select(select) if self.free_name(&select.operand).as_deref() == Some("variables") => {
                let variable = self.variable(&select.field)?;
                *tree = if select.test { call(PRESENT, [variable]) } else { variable };
            }
            Expr::Select(select) => {
                self.resolve(&mut select.operand)?;
                // The interpreter would first try each prefix of `a.b.c` as one name.
                if select.test {
                    wrap(&mut select.operand, WITH_FIELDS);
                } else {
                    let field = literal(LiteralValue::String(std::mem::take(&mut select.field).into()));
                    *tree = call(INDEX, [std::mem::take(&mut select.operand), field]);
                    adapt(tree);
                }
            }
            Expr::Call(call) => {
                self.call(call)?;
                adapt(tree);
            }
            Expr::List(list) => list.elements.iter_mut().try_for_each(|item| self.resolve(item))?,
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.resolve(&mut entry.key)?;
                        self.resolve(&mut entry.value)?;
                    }
                }
                if !map.entries.is_empty() {
                    wrap(tree, SHARE);
                }
            }
            Expr::Comprehension(comprehension) => self.comprehension(comprehension)?,
            Expr::Struct(literal) => return Err(undeclared(&literal.type_name)),
            Expr::Unspecified => return Err(("the expression is incomplete".to_owned(), String::new())),
        }
        self.depth -= 1;
        Ok(())
    }

    /// The dotted name that a tree spells, unless it starts with a variable.
    fn free_name(&self, tree: &IdedExpr) -> Option<String> {
        const LONGEST: usize = "google.protobuf.Timestamp".len();
        let (mut tree, mut tail) = (tree, String::new());
        loop {
            match &tree.expr {
                Expr::Ident(name) if !self.locals.contains(name) => return Some(format!("{name}{tail}")),
                Expr::Select(select) if !select.test && tail.len() < LONGEST => {
                    (tree, tail) = (&select.operand, format!(".{}{tail}", select.field));
                }
                _ => return None,
            }
        }
    }

    fn identifier(&mut self, name: &str) -> Result<(), Refusal> {
        match ROOTS.iter().find(|(root, _)| *root == name) {
            _ if self.locals.iter().any(|local| local == name) => {}
            Some(root) => _ = self.roots.insert(*root),
            None if name == "authorizer" => return Err(("authorizer is not supported".to_owned(), name.to_owned())),
            None if name == "variables" => {
                return Err(("variables are read as variables.NAME".to_owned(), name.to_owned()));
            }
            None => return Err(undeclared(name)),
        }
        Ok(())
    }

    fn variable(&mut self, name: &str) -> Result<IdedExpr, Refusal> {
        let missing = || (format!("no variable named {name} is defined above"), format!("variables.{name}"));
        let number = *self.variables.get(name).ok_or_else(missing)? as i64;
        self.roots.insert(VARIABLES);
        Ok(call(INDEX, [macros::name(VARIABLES.0), literal(LiteralValue::Int(number.into()))]))
    }

    fn call(&mut self, call: &mut CallExpr) -> Result<(), Refusal> {
        let namespace = call.target.as_ref().and_then(|target| self.free_name(target));
        let qualified = namespace.map(|namespace| format!("{namespace}.{}", call.func_name));
        if let Some(qualified) = qualified.filter(|name| self.environment.function(name).is_some()) {
            (call.func_name, call.target) = (qualified, None);
        }
        call.target.as_deref_mut().into_iter().chain(&mut call.args).try_for_each(|operand| self.resolve(operand))?;

        let name = &call.func_name;
        let is_operator = !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.');
        if is_operator {
            return Ok(());
        }
        let function = self.environment.function(name).ok_or_else(|| undeclared(name))?;
        let shape = (call.target.is_some(), call.args.len() + usize::from(call.target.is_some()));
        if !function.overloads().any(|overload| (overload.is_member_function(), overload.arg_types().len()) == shape) {
            let kind = if call.target.is_some() { "method" } else { "function" };
            return Err((format!("there is no {kind} {name} of {} arguments", call.args.len()), name.clone()));
        }
        let text = |operand: &IdedExpr| match &operand.expr {
            Expr::Literal(LiteralValue::String(text)) => Some(text.to_string()),
            _ => None,
        };
        let literals: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).map(text).collect();
        library::check_literals(self.environment, name, &literals).map_err(|cause| (cause, name.clone()))?;
        Ok(())
    }

    fn comprehension(&mut self, parts: &mut ComprehensionExpr) -> Result<(), Refusal> {
        self.resolve(&mut parts.iter_range)?;
        self.resolve(&mut parts.accu_init)?;
        let outer = self.locals.len();
        self.locals.push(parts.accu_var.clone());
        self.resolve(&mut parts.result)?;
        self.locals.extend([Some(parts.iter_var.clone()), parts.iter_var2.clone()].into_iter().flatten());
        self.resolve(&mut parts.loop_cond)?;
        self.resolve(&mut parts.loop_step)?;
        self.locals.truncate(outer);
        Ok(())
    }
}

/// Makes a call behave as it does in Kubernetes.
fn adapt(tree: &mut IdedExpr) {
    let Expr::Call(CallExpr { func_name, target, args }) = &mut tree.expr else { return };
    match (&**func_name, target, &mut args[..]) {
        ("format", ..) => *func_name = FORMAT.to_owned(),
        ("string", None, [value]) => wrap(value, PRINTABLE),
        (OPT_SELECT | OPT_INDEX, None, [operand, _]) => wrap(operand, WITH_FIELDS),
        (INDEX, None, [operand, _]) if is_optional_path(operand) => wrap(operand, WITH_FIELDS),
        (getter, Some(target), []) if getter.starts_with("get") => wrap(target, IN_UTC),
        _ => {}
    }
}

/// After a `.?`, every further step of a path is optional.
fn is_optional_path(tree: &IdedExpr) -> bool {
    let Expr::Call(step) = &tree.expr else { return false };
    let is_adapted = |operand: &IdedExpr| matches!(&operand.expr, Expr::Call(call) if call.func_name == WITH_FIELDS);
    matches!(&*step.func_name, INDEX | OPT_INDEX | OPT_SELECT) && step.args.first().is_some_and(is_adapted)
}

fn wrap(tree: &mut IdedExpr, adapter: &str) {
    *tree = call(adapter, [std::mem::take(tree)]);
}

fn undeclared(name: &str) -> Refusal {
    (format!("undeclared reference to '{name}'"), name.to_owned())
}
