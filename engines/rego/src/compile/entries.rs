//! The rules of a policy that the host asks for, and what each may read.

use super::{
    Dialect,
    ir::{Branch, Callee, NodeId, Root, Statement, Term, Test, Var, With},
    tree::Tree,
};
use crate::{builtins::lookups::is_lookup, error::Refusal};

/// A rule of the first module that is evaluated for its own sake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Violation,
    ClaimedKeys,
    Patch,
}

impl Entry {
    pub(super) fn all_of(dialect: Dialect) -> &'static [Self] {
        if dialect == Dialect::Inline { &[Self::Violation, Self::ClaimedKeys, Self::Patch] } else { &[Self::Violation] }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Violation => "violation",
            Self::ClaimedKeys => "claimed_keys",
            Self::Patch => "patch",
        }
    }

    /// Whether it is also asked about stored objects, and so must depend on the object and the parameters alone.
    pub(crate) fn reads_object_only(self) -> bool {
        self == Self::ClaimedKeys
    }

    /// What to say when a rule that [reads only the object](Self::reads_object_only) tries `action`.
    pub(crate) fn cannot(self, action: &str) -> String {
        format!("`{}` cannot {action}: it sees only input.review.object and input.parameters", self.name())
    }

    /// Refuses a read that would always be undefined or fail in the rule at `node`, or in a rule that it uses.
    pub(super) fn check_reads(self, tree: &Tree, node: NodeId) -> Result<(), Refusal> {
        if !self.reads_object_only() {
            return Ok(());
        }
        let rules = tree.needed_by(&[node])?.into_iter().flat_map(|id| &tree.nodes[id].rules);
        let branches: Vec<_> =
            rules.flat_map(|rule| &rule.branches).map(|branch| (branch, statements(branch))).collect();
        let mut modifiers = branches.iter().flat_map(|(_, all)| all).flat_map(|statement| &statement.with);
        let knows_input = !modifiers.any(|with| matches!(with, With::Input(..)));
        for (branch, statements) in &branches {
            let mut reads = Reads { knows_input, aliases: Vec::new() };
            for statement in statements {
                if let Some(action) = reads.of_statement(statement) {
                    return statement.place.refuse(self.cannot(&action));
                }
            }
            if let Some(action) = branch.head.iter().find_map(|term| reads.of_term(term)) {
                return branch.place.refuse(self.cannot(&action));
            }
        }
        Ok(())
    }
}

/// Those of its comprehensions and `every` bodies too.
fn statements(branch: &Branch) -> Vec<&Statement> {
    fn inner_body<'a>(term: &'a Term, all: &mut Vec<&'a Statement>) {
        if let Term::Comprehension(inner) = term {
            all.extend(&inner.body);
        }
    }
    let mut all = Vec::from_iter(&branch.body);
    branch.head.iter().for_each(|term| term.walk(&mut |term| inner_body(term, &mut all)));
    let mut next = 0;
    while let Some(&statement) = all.get(next) {
        if let Test::Every { body, .. } = &statement.test {
            all.extend(body);
        }
        statement.walk(&mut |term| inner_body(term, &mut all));
        next += 1;
    }
    all
}

/// Finds what one branch reads beyond the object and the parameters.
struct Reads<'a> {
    /// False where `with` may replace `input`.
    knows_input: bool,
    /// The variables that stand for a part of `input`, each with its path.
    aliases: Vec<(Var, Path<'a>)>,
}

/// The first keys below `input`. None stands for one that is not a constant string.
type Path<'a> = Vec<Option<&'a str>>;

impl<'a> Reads<'a> {
    fn of_statement(&mut self, statement: &'a Statement) -> Option<String> {
        let mut callees = Vec::from_iter(statement.with.iter().filter_map(|with| match with {
            With::Redirect(_, callee) => Some(*callee),
            _ => None,
        }));
        let mut found = None;
        match &statement.test {
            Test::Unify([Term::Var(var), value] | [value, Term::Var(var)]) if !statement.negated => {
                self.aliases.extend(self.path_of(value).map(|path| (*var, path)));
            }
            Test::Call { callee, arguments, .. } => {
                callees.push(*callee);
                if let (Callee::Builtin(builtin), [object, key, _]) = (callee, &arguments[..])
                    && builtin.name == "object.get"
                {
                    found = self.path_of(object).and_then(|path| beyond_object(&[path, keys_in(key)].concat()));
                }
            }
            _ => {}
        }
        statement.walk(&mut |term| found = found.take().or_else(|| self.of_reference(term)));
        found.or_else(|| {
            callees.into_iter().find_map(|callee| match callee {
                Callee::Builtin(builtin) if is_lookup(builtin.name) => Some(format!("call {}", builtin.name)),
                _ => None,
            })
        })
    }

    fn of_term(&self, term: &'a Term) -> Option<String> {
        let mut found = None;
        term.walk(&mut |term| found = found.take().or_else(|| self.of_reference(term)));
        found
    }

    fn of_reference(&self, term: &'a Term) -> Option<String> {
        match term {
            Term::Ref(Root::Data, keys) if keys.first().and_then(text).is_none_or(|name| name == "inventory") => {
                Some("read data.inventory".to_owned())
            }
            Term::Comprehension(inner) => inner.head.iter().find_map(|term| self.of_term(term)),
            _ => beyond_object(&self.path_of(term)?),
        }
    }

    fn path_of(&self, term: &'a Term) -> Option<Path<'a>> {
        let (start, keys) = match term {
            Term::Ref(Root::Input, keys) if self.knows_input => (&[][..], &keys[..]),
            Term::Ref(Root::Var(var), keys) => (self.alias(*var)?, &keys[..]),
            Term::Var(var) => (self.alias(*var)?, &[][..]),
            _ => return None,
        };
        Some(start.iter().copied().chain(keys.iter().map(text)).take(2).collect())
    }

    fn alias(&self, var: Var) -> Option<&[Option<&'a str>]> {
        self.aliases.iter().find(|(alias, _)| *alias == var).map(|(_, path)| &path[..])
    }
}

fn text(term: &Term) -> Option<&str> {
    if let Term::Const(value) = term { value.as_str() } else { None }
}

/// `object.get` takes a key, or an array of them.
fn keys_in(argument: &Term) -> Path<'_> {
    match argument {
        Term::Array(keys) => keys.iter().map(text).collect(),
        Term::Const(value) if let Some(keys) = value.as_array() => keys.iter().map(|key| key.as_str()).collect(),
        _ => vec![text(argument)],
    }
}

fn beyond_object(path: &[Option<&str>]) -> Option<String> {
    match *path {
        [Some("review"), Some(part), ..] if part != "object" => Some(format!("read input.review.{part}")),
        [Some(part), ..] if part != "review" && part != "parameters" => Some(format!("read input.{part}")),
        _ => None,
    }
}
