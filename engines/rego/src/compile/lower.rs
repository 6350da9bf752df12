//! Rules and statements from regorus's AST into the IR.

use std::{collections::BTreeMap, mem};

use regorus::unstable::{AssignOp, Expr, ExprRef, Literal, LiteralStmt, Span};

use super::{
    Convention, Usage,
    ir::{Branch, Callee, NodeId, Root, Statement, Term, Test, Var, With},
    safety,
    scope::{Origin, Scopes},
    terms::Step,
    tree::{Kind, Tree},
};
use crate::{
    error::{Place, Refusal},
    syntax::{self, Module, Version, name},
    value::{Heap, Value},
};

/// Rule names and imports: each stands for a path that starts with `data` or `input`.
pub(super) type Names = BTreeMap<String, Vec<Value>>;

/// The names that one module sees.
pub(super) struct Globals<'a> {
    /// With `data` and `input`, unless a rule has that name.
    pub(super) imports: Names,
    pub(super) rules: &'a Names,
}

impl Globals<'_> {
    pub(super) fn get(&self, name: &str) -> Option<&Vec<Value>> {
        self.imports.get(name).or_else(|| self.rules.get(name))
    }
}

pub(super) struct Lowering<'a> {
    pub(super) module: &'a Module,
    pub(super) globals: &'a Globals<'a>,
    pub(super) tree: &'a mut Tree,
    pub(super) convention: &'a Convention,
    pub(super) heap: &'a mut Heap,
    pub(super) usage: &'a mut Usage,
    pub(super) uses: Vec<NodeId>,
    pub(super) scopes: Scopes,
    /// The body so far.
    pub(super) out: Vec<Statement>,
    /// The modifiers of the statement at hand, which the calls lifted out of it inherit.
    pub(super) with: Vec<With>,
    /// Whether the rule has a template string so far, around which OPA moves statements.
    pub(super) has_template: bool,
    pub(super) looks_up: bool,
    /// The [origin](Statement::origin) of the statements to come.
    pub(super) origin: Place,
}

impl Lowering<'_> {
    pub(super) fn place(&self, span: &Span) -> Place {
        self.module.map.place(span)
    }

    pub(super) fn branch(
        &mut self,
        rule: &syntax::Rule,
        keys: &[Step],
        parsed: &syntax::Branch,
    ) -> Result<Branch, Refusal> {
        let place = self.place(rule.name.span());
        let opening = parsed.opening.unwrap_or(place);
        self.origin = opening;
        self.scopes = Scopes::default();
        self.scopes.enter(&parsed.body);
        let mut parameters = Vec::new();
        for parameter in &rule.parameters {
            parameters.push(match self.pattern(parameter, Origin::Argument)? {
                Term::Var(var) if !parameters.contains(&var) => var,
                pattern => self.name_term(pattern, place),
            });
        }
        let mut head =
            self.body_and_head(&parsed.body, keys.iter().copied().chain(parsed.value.as_deref().map(Step::Index)))?;
        if parsed.value.is_none() {
            head.push(Term::Const(Value::TRUE));
        }
        let body = mem::take(&mut self.out);
        let mut branch = Branch {
            variables: self.scopes.names.len(),
            parameters,
            body,
            head,
            is_in_order: !self.has_template,
            place,
            opening,
        };
        safety::order(&mut branch, &self.scopes.names)?;
        if let Some(marks) = &mut self.usage.marks {
            marks.branch(&branch, &self.scopes.names);
        }
        Ok(branch)
    }

    /// Lowers a body in the scope just entered, and leaves that scope. The head is computed last, into variables.
    pub(super) fn body_and_head<'e>(
        &mut self,
        body: &[LiteralStmt],
        head: impl IntoIterator<Item = Step<'e>>,
    ) -> Result<Vec<Term>, Refusal> {
        let origin = self.origin;
        body.iter().try_for_each(|statement| self.statement(statement))?;
        self.origin = origin;
        let head = head.into_iter().map(|part| match part {
            Step::Field(name) => Ok(Term::Const(self.heap.string(name))),
            Step::Index(expr) => self.simple_term(expr),
        });
        let head = head.collect::<Result<_, _>>()?;
        self.scopes.leave().map(|()| head)
    }

    /// Runs `lower` on a body of its own.
    pub(super) fn closure<T>(
        &mut self,
        body: &[LiteralStmt],
        lower: impl FnOnce(&mut Self) -> Result<T, Refusal>,
    ) -> Result<(T, Vec<Statement>), Refusal> {
        let out = mem::take(&mut self.out);
        let with = mem::take(&mut self.with);
        self.scopes.enter(body);
        let result = lower(self)?;
        self.with = with;
        Ok((result, mem::replace(&mut self.out, out)))
    }

    pub(super) fn emit(&mut self, test: Test, negated: bool, place: Place) {
        if let Some(marks) = &mut self.usage.marks {
            marks.emit(place);
        }
        self.out.push(Statement { test, negated, with: self.with.clone(), place, origin: self.origin });
    }

    pub(super) fn name_term(&mut self, term: Term, place: Place) -> Var {
        let var = self.scopes.fresh("", place);
        self.emit(Test::Unify([Term::Var(var), term]), false, place);
        var
    }

    /// The expression as a constant or a variable.
    fn simple_term(&mut self, expr: &Expr) -> Result<Term, Refusal> {
        Ok(match self.term(expr)? {
            term @ (Term::Const(_) | Term::Var(_)) => term,
            term => Term::Var(self.name_term(term, self.place(expr.span()))),
        })
    }

    fn statement(&mut self, statement: &LiteralStmt) -> Result<(), Refusal> {
        let place = self.place(&statement.span);
        self.origin = place;
        if let Some(marks) = &mut self.usage.marks {
            marks.statement(&statement.literal, place);
        }
        self.with =
            statement.with_mods.iter().map(|with| self.modifier(&with.refr, &with.r#as)).collect::<Result<_, _>>()?;
        match &statement.literal {
            Literal::SomeVars { vars, .. } => {
                vars.iter().try_for_each(|var| self.declare(var, Origin::Declared).map(drop))?
            }
            Literal::SomeIn { key, value, collection, .. } => {
                self.scopes.recent.clear();
                let collection = self.term(collection)?;
                let key = match key {
                    Some(key) => self.pattern(key, Origin::Member)?,
                    None => Term::Var(self.scopes.fresh("", place)),
                };
                let value = self.pattern(value, Origin::Member)?;
                let element = match collection {
                    Term::Ref(root, keys) => Term::Ref(root, keys.into_iter().chain([key]).collect()),
                    other => Term::Ref(self.root_for(other, place), vec![key]),
                };
                self.emit(Test::Unify([value, element]), false, place);
            }
            Literal::Every { key, value, domain, query, .. } => {
                let domain = self.simple_term(domain)?;
                let ((key, value), body) = self.closure(&query.stmts, |this| {
                    let key = match key {
                        Some(key) => this.declare(key, Origin::Declared)?,
                        None => this.scopes.fresh("", place),
                    };
                    let value = this.declare(value, Origin::Declared)?;
                    this.body_and_head(&query.stmts, []).map(|_| (key, value))
                })?;
                self.emit(Test::Every { key, value, domain, body }, false, place);
            }
            Literal::Expr { expr, .. } | Literal::NotExpr { expr, .. } => {
                let negated = matches!(statement.literal, Literal::NotExpr { .. });
                let test = self.test(expr, negated)?;
                self.emit(test, negated, place);
            }
        }
        self.with.clear();
        Ok(())
    }

    fn test(&mut self, expr: &Expr, negated: bool) -> Result<Test, Refusal> {
        if let Expr::AssignExpr { op, lhs, rhs, .. } = expr {
            let name = if matches!(op, AssignOp::Eq) { "eq" } else { "assign" };
            if let Some(callee) = self.redefined(name, self.place(expr.span()))? {
                return Ok(Test::Call { callee, arguments: vec![self.term(lhs)?, self.term(rhs)?], output: None });
            }
        }
        match expr {
            Expr::AssignExpr { op: AssignOp::Eq, lhs, rhs, .. } => Ok(Test::Unify([self.term(lhs)?, self.term(rhs)?])),
            Expr::AssignExpr { lhs, rhs, .. } => {
                if negated {
                    return self.place(expr.span()).refuse("cannot assign vars inside negated expression");
                }
                if !is_assignable(lhs) {
                    return self
                        .place(lhs.span())
                        .refuse("only variables, and arrays and objects of them, can be assigned to");
                }
                let value = self.term(rhs)?;
                Ok(Test::Unify([self.pattern(lhs, Origin::Assigned)?, value]))
            }
            _ => match self.call(expr, true)? {
                Some(test) => Ok(test),
                None => self.term(expr).map(Test::Term),
            },
        }
    }

    fn declare(&mut self, span: &Span, origin: Origin) -> Result<Var, Refusal> {
        let name = name(span);
        let place = self.place(span);
        if (self.module.version == Version::V1 || origin == Origin::Argument) && matches!(name, "input" | "data") {
            return place.refuse(format!("variables must not shadow {name}"));
        }
        self.scopes.declare(name, origin, place)
    }

    /// A term whose variables are new.
    fn pattern(&mut self, expr: &Expr, origin: Origin) -> Result<Term, Refusal> {
        match expr {
            Expr::Var { span, .. } => self.declare(span, origin).map(Term::Var),
            Expr::Array { items, .. } => {
                items.iter().map(|item| self.pattern(item, origin)).collect::<Result<_, _>>().map(Term::Array)
            }
            Expr::Object { fields, .. } => {
                let mut parts = Vec::new();
                for (_, key, value) in fields {
                    parts.extend([self.term(key)?, self.pattern(value, origin)?]);
                }
                Ok(Term::Object(parts))
            }
            _ => self.term(expr),
        }
    }

    fn modifier(&mut self, target: &ExprRef, value: &ExprRef) -> Result<With, Refusal> {
        let place = self.place(target.span());
        self.usage.uses_with = true;
        if let Some(callee) = self.callee(target)? {
            if matches!(callee, Callee::Builtin(builtin) if !builtin.is_replaceable()) {
                return place.refuse("`with` cannot replace this builtin");
            }
            if !self.usage.replaced.contains(&callee) {
                self.usage.replaced.push(callee);
            }
            return match self.callee(value)?.filter(|_| !self.is_variable(value)) {
                Some(other) if self.arity(other) != self.arity(callee) => {
                    place.refuse("the replacement takes a different number of arguments")
                }
                Some(other) => {
                    if let Callee::Function(id) = other {
                        self.usage.replacements.insert(id);
                    }
                    Ok(With::Redirect(callee, other))
                }
                None => Ok(With::Result(callee, self.simple_term(value)?)),
            };
        }
        let path = self.global_path(target)?.unwrap_or_default();
        match path.split_first().map(|(root, keys)| (root.as_str(), keys)) {
            Some((Some("input"), keys)) => Ok(With::Input(keys.to_vec(), self.simple_term(value)?)),
            Some((Some("data"), keys)) => {
                let (id, depth) = self.tree.descend(keys.iter().copied());
                if depth < keys.len() && self.tree.nodes[id].kind != Kind::Package {
                    return place.refuse("with keyword cannot partially replace virtual document(s)");
                }
                Ok(With::Data(keys.to_vec(), self.simple_term(value)?))
            }
            _ => place.refuse("with keyword target must reference existing input, data, or a function"),
        }
    }

    fn is_variable(&self, expr: &Expr) -> bool {
        matches!(expr, Expr::Var { span, .. } if self.scopes.is_local(name(span)))
    }

    /// A root that stands for the term's value.
    pub(super) fn root_for(&mut self, term: Term, place: Place) -> Root {
        Root::Var(if let Term::Var(var) = term { var } else { self.name_term(term, place) })
    }
}

fn is_assignable(expr: &Expr) -> bool {
    match expr {
        Expr::Var { .. } => true,
        Expr::Array { items, .. } => items.iter().all(|item| is_assignable(item)),
        Expr::Object { fields, .. } => fields.iter().all(|(_, _, value)| is_assignable(value)),
        _ => false,
    }
}
