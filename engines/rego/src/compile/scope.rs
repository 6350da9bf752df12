//! What a name means at each point of one rule.

use std::collections::{BTreeMap, BTreeSet};

use regorus::unstable::{AssignOp, Expr, Literal, LiteralStmt};

use super::ir::Var;
use crate::{
    error::{Place, Refusal},
    syntax::name,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Argument,
    Assigned,
    Declared,
    /// Declared by `some … in`.
    Member,
}

#[derive(Default)]
struct Scope {
    declared: BTreeMap<String, (Var, Origin)>,
    /// Names that the body declares at any point. They hide rules and imports throughout.
    hiding: BTreeSet<String>,
    mentioned: BTreeSet<String>,
    /// Declared with `some`, and not used since.
    unused: BTreeSet<Var>,
}

#[derive(Default)]
pub(super) struct Scopes {
    open: Vec<Scope>,
    /// Variables that nothing declares. Each belongs to the outermost body that mentions it.
    implicit: BTreeMap<String, Var>,
    /// The variables mentioned since this was last cleared.
    pub(super) recent: BTreeSet<String>,
    pub(super) names: Vec<(String, Place)>,
}

impl Scopes {
    pub(super) fn fresh(&mut self, name: &str, place: Place) -> Var {
        self.names.push((name.to_owned(), place));
        self.names.len() - 1
    }

    pub(super) fn enter(&mut self, body: &[LiteralStmt]) {
        let mut hiding = BTreeSet::new();
        for statement in body {
            match &statement.literal {
                Literal::SomeVars { vars, .. } => hiding.extend(vars.iter().map(|var| name(var).to_owned())),
                Literal::SomeIn { key, value, .. } => {
                    key.iter().chain([value]).for_each(|p| pattern_names(p, &mut hiding))
                }
                Literal::Expr { expr, .. } => {
                    if let Expr::AssignExpr { op: AssignOp::ColEq, lhs, .. } = &**expr {
                        pattern_names(lhs, &mut hiding);
                    }
                }
                Literal::NotExpr { .. } | Literal::Every { .. } => {}
            }
        }
        self.open.push(Scope { hiding, ..Scope::default() });
    }

    pub(super) fn leave(&mut self) -> Result<(), Refusal> {
        match self.open.pop().and_then(|scope| scope.unused.first().copied()) {
            Some(var) => self.names[var].1.refuse(format!("declared var {} unused", self.names[var].0)),
            None => Ok(()),
        }
    }

    pub(super) fn is_local(&self, name: &str) -> bool {
        self.open.iter().any(|scope| scope.hiding.contains(name) || scope.declared.contains_key(name))
    }

    pub(super) fn declare(&mut self, name: &str, origin: Origin, place: Place) -> Result<Var, Refusal> {
        // `some … in` does not declare again what its collection, or its own pattern, already mentions.
        if origin == Origin::Member && name != "_" && !self.recent.insert(name.to_owned()) {
            return Ok(self.variable(name, place));
        }
        let var = self.fresh(name, place);
        let Some(scope) = self.open.last_mut().filter(|_| name != "_") else { return Ok(var) };
        match scope.declared.get(name) {
            Some(&(same, Origin::Argument)) if origin == Origin::Argument => return Ok(same),
            Some((_, Origin::Argument)) => return place.refuse(format!("arg {name} redeclared")),
            Some((_, Origin::Assigned)) => return place.refuse(format!("var {name} assigned above")),
            Some((_, Origin::Declared | Origin::Member)) => return place.refuse(format!("var {name} declared above")),
            None if scope.mentioned.contains(name) => return place.refuse(format!("var {name} referenced above")),
            None => {}
        }
        scope.declared.insert(name.to_owned(), (var, origin));
        if origin == Origin::Declared {
            scope.unused.insert(var);
        }
        Ok(var)
    }

    fn mention(&mut self, name: &str) {
        let is_known = self.open.iter().any(|scope| scope.mentioned.contains(name));
        if let Some(scope) = self.open.last_mut().filter(|_| !is_known) {
            scope.mentioned.insert(name.to_owned());
        }
    }

    /// Notes a call of a builtin. To OPA the first word of its name is a variable like any other.
    pub(super) fn call(&mut self, builtin: &str, place: Place) -> Result<(), Refusal> {
        let word = builtin.split('.').next().unwrap_or_default();
        if self.open.iter().any(|scope| scope.declared.contains_key(word)) {
            return place.refuse(format!("called function {builtin} shadowed by the variable {word}"));
        }
        self.recent.insert(word.to_owned());
        self.mention(word);
        Ok(())
    }

    pub(super) fn variable(&mut self, name: &str, place: Place) -> Var {
        if name == "_" {
            return self.fresh(name, place);
        }
        self.recent.insert(name.to_owned());
        for scope in self.open.iter_mut().rev() {
            if let Some(&(var, _)) = scope.declared.get(name) {
                scope.unused.remove(&var);
                return var;
            }
        }
        self.mention(name);
        self.implicit.get(name).copied().unwrap_or_else(|| {
            let var = self.fresh(name, place);
            self.implicit.insert(name.to_owned(), var);
            var
        })
    }
}

fn pattern_names(pattern: &Expr, names: &mut BTreeSet<String>) {
    match pattern {
        Expr::Var { span, .. } => _ = names.insert(name(span).to_owned()),
        Expr::Array { items, .. } => items.iter().for_each(|item| pattern_names(item, names)),
        Expr::Object { fields, .. } => fields.iter().for_each(|(_, _, value)| pattern_names(value, names)),
        _ => {}
    }
}
