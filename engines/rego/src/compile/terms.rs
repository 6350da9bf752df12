//! Terms and calls from regorus's AST into the IR. A call inside a term is lifted out, ahead of its statement.

use regorus::unstable::{ArithOp, BinOp, BoolOp, Expr, ExprRef, LiteralStmt};

use super::{
    Convention,
    ir::{Callee, Collection, Comprehension, Root, Term, Test},
    lower::Lowering,
    tree::Kind,
};
use crate::{
    builtins,
    error::{Place, Refusal},
    syntax::{self, Version, name},
    value::{Heap, Value},
};

/// One step of a reference.
#[derive(Clone, Copy)]
pub(super) enum Step<'a> {
    Field(&'a str),
    Index(&'a Expr),
}

/// A rule that reads what is undefined never holds, and so admits everything.
fn missing_library(keys: &[Term], place: Place) -> Refusal {
    let names: Vec<_> =
        keys.iter().map_while(|key| if let Term::Const(key) = key { key.as_str() } else { None }).collect();
    let advice = "add it with `libs` or --lib, or put it in a project's lib/ and name the project's directory";
    Refusal { place, message: format!("no library defines data.{}; {advice}", names.join(".")) }
}

/// Splits `a.b[c]` into `a` and its steps.
pub(super) fn steps(mut expr: &Expr) -> (&Expr, Vec<Step<'_>>) {
    let mut steps = Vec::new();
    loop {
        let (inner, step) = match expr {
            Expr::RefDot { refr, field, .. } => (refr, Step::Field(name(&field.0))),
            Expr::RefBrack { refr, index, .. } => (refr, Step::Index(index)),
            Expr::Call { fcn, params, .. } if fcn.span().text() == syntax::GROUP && params.len() == 1 => {
                expr = &params[0];
                continue;
            }
            _ => break,
        };
        expr = inner;
        steps.push(step);
    }
    steps.reverse();
    (expr, steps)
}

impl Step<'_> {
    pub(super) fn constant(self, heap: &mut Heap) -> Option<Value> {
        match self {
            Self::Field(name) => Some(heap.string(name)),
            Self::Index(expr) => scalar(expr, heap),
        }
    }
}

fn scalar(expr: &Expr, heap: &mut Heap) -> Option<Value> {
    match expr {
        Expr::String { value, .. } | Expr::RawString { value, .. } => Some(heap.string(value.as_string().ok()?)),
        Expr::Number { span, .. } => Some(heap.number(span.text())),
        Expr::Bool { span, .. } => Some((span.text() == "true").into()),
        Expr::Null { .. } => Some(Value::NULL),
        _ => None,
    }
}

/// A name and constant keys, such as `a.b["c"]`.
pub(super) fn constant_path(expr: &Expr, heap: &mut Heap) -> Option<Vec<Value>> {
    let (Expr::Var { span, .. }, steps) = steps(expr) else { return None };
    [Step::Field(name(span))].into_iter().chain(steps).map(|step| step.constant(heap)).collect()
}

impl Lowering<'_> {
    pub(super) fn term(&mut self, expr: &Expr) -> Result<Term, Refusal> {
        let place = self.place(expr.span());
        let term = self.term_at(expr, place)?;
        if let (Some(marks), Term::Ref(..) | Term::Comprehension(_)) = (&mut self.usage.marks, &term) {
            marks.operand(place);
        }
        Ok(term)
    }

    fn term_at(&mut self, expr: &Expr, place: Place) -> Result<Term, Refusal> {
        if let Some(value) = scalar(expr, self.heap) {
            return Ok(Term::Const(value));
        }
        match expr {
            Expr::Var { .. } | Expr::RefDot { .. } | Expr::RefBrack { .. } => self.reference(expr, place),
            Expr::Array { items, .. } => self.terms(items).map(Term::Array),
            Expr::Set { items, .. } => self.terms(items).map(Term::Set),
            Expr::Object { fields, .. } => {
                self.terms(fields.iter().flat_map(|(_, key, value)| [key, value])).map(Term::Object)
            }
            Expr::ArrayCompr { term, query, .. } => self.comprehension(Collection::Array, &[term], &query.stmts, place),
            Expr::SetCompr { term, query, .. } => self.comprehension(Collection::Set, &[term], &query.stmts, place),
            Expr::ObjectCompr { key, value, query, .. } => {
                self.comprehension(Collection::Object, &[key, value], &query.stmts, place)
            }
            _ => match self.call(expr, false)? {
                Some(Test::Call { callee, arguments, .. }) => {
                    let result = Term::Var(self.scopes.fresh("", place));
                    self.emit(Test::Call { callee, arguments, output: Some(result.clone()) }, false, place);
                    Ok(result)
                }
                Some(Test::Term(term)) => Ok(term),
                _ => place.refuse("this cannot be used as a value"),
            },
        }
    }

    fn terms<'e>(&mut self, exprs: impl IntoIterator<Item = &'e ExprRef>) -> Result<Vec<Term>, Refusal> {
        exprs.into_iter().map(|expr| self.term(expr)).collect()
    }

    fn comprehension(
        &mut self,
        collection: Collection,
        head: &[&ExprRef],
        body: &[LiteralStmt],
        place: Place,
    ) -> Result<Term, Refusal> {
        let (head, body) =
            self.closure(body, |this| this.body_and_head(body, head.iter().map(|part| Step::Index(part))))?;
        Ok(Term::Comprehension(Box::new(Comprehension { collection, head, body, place })))
    }

    fn reference(&mut self, expr: &Expr, place: Place) -> Result<Term, Refusal> {
        let (head, steps) = steps(expr);
        let (global, start) = match head {
            Expr::Var { span, .. } => {
                match self.globals.get(name(span)).filter(|_| !self.scopes.is_local(name(span))) {
                    Some(path) => (Some((name(span), path)), Term::Const(Value::NULL)),
                    None => (None, Term::Var(self.scopes.variable(name(span), place))),
                }
            }
            _ => (None, self.term(head)?),
        };
        let mut keys: Vec<_> = global.iter().flat_map(|(_, path)| &path[1..]).map(|&key| Term::Const(key)).collect();
        for step in steps {
            keys.push(match step {
                Step::Field(name) => Term::Const(self.heap.string(name)),
                Step::Index(index) => self.term(index)?,
            });
        }
        match global {
            None if keys.is_empty() => Ok(start),
            None => Ok(Term::Ref(self.root_for(start, place), keys)),
            Some((_, path)) if path[0].as_str() == Some("input") => Ok(Term::Ref(Root::Input, keys)),
            Some((name, _)) => {
                if name == "data" {
                    let constants =
                        keys.iter().map_while(|key| if let Term::Const(key) = key { Some(*key) } else { None });
                    self.convention.check_data(&constants.collect::<Vec<_>>(), place)?;
                }
                self.document(keys, place)
            }
        }
    }

    fn document(&mut self, keys: Vec<Term>, place: Place) -> Result<Term, Refusal> {
        let key = |at: usize| if let Some(Term::Const(key)) = keys.get(at) { key.as_str() } else { None };
        if key(0).is_none_or(|name| name == "inventory") {
            let start = [("cluster", 2), ("namespace", 3)].into_iter().find(|(scope, _)| key(1) == Some(scope));
            let part = |offset: usize| start.and_then(|(_, start)| key(start + offset)).unwrap_or_default().to_owned();
            self.usage.inventory_kinds.insert((part(0), part(1)));
        }
        let is_library = key(0) == Some("lib") && matches!(self.convention, Convention::Inline(_));
        let (root, keys) = self.tree.resolve(keys);
        if is_library && matches!(root, Root::Data) {
            self.usage.missing_libraries.push(missing_library(&keys, place));
        }
        if let Root::Node(id) = root {
            let node = &self.tree.nodes[id];
            if let Kind::Function(_) = node.kind {
                return place.refuse(format!("function {} must be called", node.name()));
            }
            self.uses.push(id);
        }
        Ok(Term::Ref(root, keys))
    }

    /// The path from `data` or `input` that a constant reference means, if it starts with a global name.
    pub(super) fn global_path(&mut self, expr: &Expr) -> Result<Option<Vec<Value>>, Refusal> {
        let Some(written) = constant_path(expr, self.heap) else { return Ok(None) };
        let first = written[0].as_str().unwrap_or_default();
        if first == "data" {
            self.convention.check_data(&written[1..], self.place(expr.span()))?;
        }
        let global = self.globals.get(first).filter(|_| !self.scopes.is_local(first));
        Ok(global.map(|path| [path, &written[1..]].concat()))
    }

    fn node_at(&self, path: &[Value]) -> Option<usize> {
        let (id, depth) = self.tree.descend(path[1..].iter().copied());
        (path[0].as_str() == Some("data") && depth + 1 == path.len()).then_some(id)
    }

    /// The function that an expression names, if any.
    pub(super) fn callee(&mut self, expr: &Expr) -> Result<Option<Callee>, Refusal> {
        if let Some(path) = self.global_path(expr)? {
            let id = self.node_at(&path).filter(|&id| matches!(self.tree.nodes[id].kind, Kind::Function(_)));
            self.uses.extend(id);
            return Ok(id.map(Callee::Function));
        }
        let name = self.dotted(expr);
        let place = self.place(expr.span());
        let absent = builtins::absent::find(&name);
        if let (Some(builtin), Convention::Tests) = (absent, self.convention) {
            return Ok(Some(Callee::Builtin(builtin)));
        }
        if absent.is_some() || builtins::OPERATORS_ONLY.contains(&&*name) {
            return place.refuse(format!("the builtin {name} is not supported"));
        }
        if self.module.version == Version::V1 && builtins::is_deprecated(&name) {
            return place.refuse(format!("the builtin {name} is deprecated, and Rego v1 does not have it"));
        }
        self.looks_up |= builtins::lookups::reads_cluster(&name);
        Ok(builtins::find(&name).map(Callee::Builtin))
    }

    fn dotted(&mut self, expr: &Expr) -> String {
        let path = constant_path(expr, self.heap).unwrap_or_default();
        path.iter().map(|key| key.as_str().unwrap_or("?")).collect::<Vec<_>>().join(".")
    }

    pub(super) fn arity(&self, callee: Callee) -> usize {
        match callee {
            Callee::Builtin(builtin) => builtin.arity,
            Callee::Function(id) => {
                if let Kind::Function(arity) = self.tree.nodes[id].kind {
                    arity
                } else {
                    0
                }
            }
        }
    }

    /// The test that a call or an operator makes. As a whole statement, a call may take its result as one more argument.
    pub(super) fn call(&mut self, expr: &Expr, is_statement: bool) -> Result<Option<Test>, Refusal> {
        let place = self.place(expr.span());
        let (name, operands) = match expr {
            Expr::Call { fcn, params, .. } => return self.named_call(fcn, params, is_statement).map(Some),
            Expr::Membership { key: Some(key), value, collection, .. } => {
                ("internal.member_3", vec![key, value, collection])
            }
            Expr::Membership { value, collection, .. } => ("internal.member_2", vec![value, collection]),
            Expr::BinExpr { lhs, rhs, .. } | Expr::BoolExpr { lhs, rhs, .. } | Expr::ArithExpr { lhs, rhs, .. } => {
                (operator(expr), vec![lhs, rhs])
            }
            _ => return Ok(None),
        };
        let mut arguments = self.terms(operands)?;
        if let Some(callee) = self.redefined(name, place)? {
            return Ok(Some(Test::Call { callee, arguments, output: None }));
        }
        self.scopes.call(name, place)?;
        if is_statement && name == "equal" {
            return Ok(Some(Test::Equal([arguments.remove(0), arguments.remove(0)])));
        }
        builtin_call(name, arguments, place).map(Some)
    }

    /// An operator is a call by name, such as `plus` for `+`, so a function or an import of that name takes its place.
    pub(super) fn redefined(&mut self, operator: &str, place: Place) -> Result<Option<Callee>, Refusal> {
        let word = operator.split('.').next().unwrap_or_default();
        let Some(path) = self.globals.get(word).filter(|_| !self.scopes.is_local(word)) else { return Ok(None) };
        match self.node_at(path).filter(|&id| word == operator && self.tree.nodes[id].kind == Kind::Function(2)) {
            Some(id) => {
                self.uses.push(id);
                Ok(Some(Callee::Function(id)))
            }
            None => place.refuse(format!("this operator calls {operator}, which the rule or import {word} hides")),
        }
    }

    fn named_call(&mut self, function: &Expr, operands: &[ExprRef], is_statement: bool) -> Result<Test, Refusal> {
        let name = self.dotted(function);
        let place = self.place(function.span());
        let global = self.global_path(function)?;
        if name == syntax::TEMPLATE {
            self.has_template = true;
            let parts = Term::Array(self.terms(operands)?);
            return builtin_call("internal.template_string", vec![parts], place);
        }
        if name == "print" && global.is_none() {
            if !is_statement {
                return place.refuse("print gives no value");
            }
            // Each argument is gathered into a set, so that an undefined one does not fail the body.
            let parts = operands.iter().map(|operand| self.comprehension(Collection::Set, &[operand], &[], place));
            return builtin_call("internal.print", vec![Term::Array(parts.collect::<Result<_, _>>()?)], place);
        }
        let callee = self.callee(function)?;
        if let Some(Callee::Builtin(builtin)) = callee {
            self.scopes.call(builtin.name, place)?;
        }
        let is_rule =
            global.and_then(|path| self.node_at(&path)).is_some_and(|id| self.tree.nodes[id].kind == Kind::Complete);
        if callee.is_none() && !is_rule {
            return place.refuse(format!("undefined function {name}"));
        }
        let arity = callee.map_or(0, |callee| self.arity(callee));
        let mut arguments = self.terms(operands)?;
        let output = if is_statement && arguments.len() == arity + 1 { arguments.pop() } else { None };
        if arguments.len() != arity {
            let plural = if arity == 1 { "" } else { "s" };
            return place.refuse(format!("function {name} takes {arity} argument{plural}, got {}", arguments.len()));
        }
        Ok(match (callee, output) {
            (Some(Callee::Builtin(builtin)), None) if is_statement && builtin.name == "equal" => {
                Test::Equal([arguments.remove(0), arguments.remove(0)])
            }
            (Some(callee), output) => Test::Call { callee, arguments, output },
            // A function without parameters is a rule.
            (None, Some(output)) => Test::Unify([self.term(function)?, output]),
            (None, None) => Test::Term(self.term(function)?),
        })
    }
}

fn builtin_call(name: &str, arguments: Vec<Term>, place: Place) -> Result<Test, Refusal> {
    match builtins::find(name) {
        Some(builtin) => Ok(Test::Call { callee: Callee::Builtin(builtin), arguments, output: None }),
        None => place.refuse(format!("undefined function {name}")),
    }
}

fn operator(expr: &Expr) -> &'static str {
    match expr {
        Expr::BinExpr { op: BinOp::Intersection, .. } => "and",
        Expr::BinExpr { op: BinOp::Union, .. } => "or",
        Expr::BoolExpr { op, .. } => match op {
            BoolOp::Lt => "lt",
            BoolOp::Le => "lte",
            BoolOp::Eq => "equal",
            BoolOp::Ge => "gte",
            BoolOp::Gt => "gt",
            BoolOp::Ne => "neq",
        },
        Expr::ArithExpr { op, .. } => match op {
            ArithOp::Add => "plus",
            ArithOp::Sub => "minus",
            ArithOp::Mul => "mul",
            ArithOp::Div => "div",
            ArithOp::Mod => "rem",
        },
        _ => "",
    }
}
