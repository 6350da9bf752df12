//! Checks a source and turns it into the IR. Everything that refuses a source happens here, without its parameters.

mod convention;
pub(crate) mod discovery;
mod entries;
pub(crate) mod ir;
mod lower;
pub(crate) mod marks;
pub(crate) mod results;
mod safety;
mod scope;
pub(crate) mod signatures;
mod terms;
pub(crate) mod tree;
pub(crate) mod types;

use std::collections::{BTreeMap, BTreeSet};

use convention::Convention;
pub use convention::Dialect;
pub(crate) use entries::Entry;
use ir::{Branch, Callee, NodeId, Root, Rule, Statement, Term, Test};
use lower::{Globals, Lowering, Names};
use marks::Marks;
use regorus::unstable::Expr;
use terms::{Step, constant_path};
use tree::{Kind, Node, Tree};

use crate::{
    File,
    error::{Place, Refusal},
    syntax::{self, Module, Version},
    value::{Heap, Value},
};

/// What a source may do, wherever in it.
#[derive(Default)]
pub(crate) struct Usage {
    /// The apiVersion and kind in each reference to the inventory, or empty where that is not constant.
    pub(crate) inventory_kinds: BTreeSet<(String, String)>,
    pub(crate) uses_with: bool,
    /// The functions that some `with` replaces.
    pub(crate) replaced: Vec<Callee>,
    /// The functions that some `with` puts in their place.
    pub(crate) replacements: BTreeSet<NodeId>,
    /// The references below `data.lib` that no module defines.
    missing_libraries: Vec<Refusal>,
    /// Only unit tests have them.
    pub(crate) marks: Option<Marks>,
}

impl Usage {
    pub(crate) fn reads_inventory(&self) -> bool {
        !self.inventory_kinds.is_empty()
    }
}

pub(crate) struct Compiled {
    pub(crate) tree: Tree,
    /// The nodes to plan, each after those that it uses.
    pub(crate) schedule: Vec<NodeId>,
    /// The node of each document that can be asked for.
    pub(crate) results: Vec<NodeId>,
    /// For a policy, the rule that each of `results` stands for.
    entries: Vec<Entry>,
    /// The node of each of those rules.
    rules: Vec<NodeId>,
    pub(crate) usage: Usage,
    /// What is likely a mistake, and no reason to refuse the source.
    pub(crate) warnings: Vec<Refusal>,
    /// Holds the constants of the tree, and of each plan that is made from it.
    _heap: Heap,
}

impl Compiled {
    /// The node to evaluate, if the policy has this rule.
    pub(crate) fn entry(&self, entry: Entry) -> Option<NodeId> {
        self.entries.iter().position(|defined| *defined == entry).map(|position| self.results[position])
    }

    /// Whether its result depends on `witgate.get` or `witgate.list`.
    pub(crate) fn looks_up(&self) -> bool {
        self.schedule.iter().any(|&id| self.tree.nodes[id].looks_up)
    }
}

/// Compiles a policy. Its results are the [`Entry`] rules that its first module defines.
///
/// Policies that are older than mutation in Rego may have a `patch` for another purpose, and must keep working.
pub(crate) fn policy(files: &[File], dialect: Dialect) -> Result<Compiled, Refusal> {
    let possible = Entry::all_of(dialect);
    let mut compiled = with_entries(files, dialect, possible)?;
    let doubt = results::doubt_about_patch(&compiled)?;
    if doubt.is_some() {
        let others: Vec<_> = possible.iter().copied().filter(|entry| *entry != Entry::Patch).collect();
        compiled = with_entries(files, dialect, &others)?;
    }
    let Compiled { tree, schedule, warnings, entries, rules, usage, .. } = &mut compiled;
    for (&entry, &node) in entries.iter().zip(&*rules) {
        entry.check_reads(tree, node)?;
        warnings.extend(results::check(tree, schedule, entry, node)?);
    }
    if dialect == Dialect::Inline && !warnings.is_empty() {
        return Err(warnings.remove(0));
    }
    let mut unused = results::unused_rules(tree, schedule);
    if let Some(doubt) = doubt {
        unused.retain(|warning| warning.place != doubt.place);
        warnings.push(doubt);
    }
    warnings.append(&mut usage.missing_libraries);
    warnings.extend(unused);
    Ok(compiled)
}

/// Links a policy, with those of the `possible` entry rules that it defines as its results.
fn with_entries(files: &[File], dialect: Dialect, possible: &[Entry]) -> Result<Compiled, Refusal> {
    // SAFETY: the heap moves into `Compiled`, beside the tree that holds its values. A refusal holds no value.
    let mut heap = unsafe { Heap::new() };
    let modules =
        files.iter().zip(0..).map(|(file, index)| dialect.parse(&file.text, index)).collect::<Result<Vec<_>, _>>()?;
    let mut packages = packages_of(&modules, &mut heap)?;
    let Some(entry) = modules.first() else { return Place::default().refuse("there is no Rego module") };
    let convention = if dialect == Dialect::Inline {
        if packages[0][0].as_str() == Some("inventory") {
            return entry.map.place(entry.package.span()).refuse("this package would hide data.inventory");
        }
        Convention::Inline(packages[0].clone())
    } else {
        packages[0] = vec![heap.string("template")];
        Convention::Gatekeeper
    };
    for (module, package) in modules.iter().zip(&packages).skip(1) {
        convention.check_library(package, module.map.place(module.package.span()))?;
    }
    let is_defined = |wanted: &Entry| {
        let mut named = entry.rules.iter().filter(|rule| first_name(rule) == wanted.name());
        named.any(|rule| *wanted != Entry::Patch || rule.parameters.is_empty())
    };
    let defined: Vec<_> = possible.iter().copied().filter(is_defined).collect();
    if defined.is_empty() {
        let names: Vec<_> = possible.iter().map(|entry| format!("`{}`", entry.name())).collect();
        let message = format!("missing required rule: the policy must define {}", names.join(" or "));
        return entry.map.place(entry.package.span()).refuse(message);
    }
    let paths: Vec<_> = defined.iter().map(|entry| [&packages[0][..], &[heap.string(entry.name())]].concat()).collect();
    let compiled = link(&modules, &packages, &convention, &paths, heap)?;
    let rules = paths.into_iter().map(|path| compiled.tree.descend(path).0).collect();
    Ok(Compiled { entries: defined, rules, ..compiled })
}

/// Compiles plain Rego. Its result is the document at `path` below `data`.
pub(crate) fn document(files: &[File], dialect: Dialect, path: &[&str]) -> Result<Compiled, Refusal> {
    // SAFETY: the heap moves into `Compiled`, beside the tree that holds its values. A refusal holds no value.
    let mut heap = unsafe { Heap::new() };
    let modules =
        files.iter().zip(0..).map(|(file, index)| dialect.parse(&file.text, index)).collect::<Result<Vec<_>, _>>()?;
    let result: Vec<_> = path.iter().map(|key| heap.string(key)).collect();
    link(&modules, &packages_of(&modules, &mut heap)?, &Convention::None, &[result], heap)
}

/// Compiles plain Rego in either syntax. Its results are the values of the tests that can run.
pub(crate) fn tests(files: &[File]) -> Result<(Compiled, Vec<discovery::Test>), Refusal> {
    // SAFETY: the heap moves into `Compiled`, beside the tree that holds its values. The caller keeps the tests no
    // longer than that, and a refusal holds no value.
    let mut heap = unsafe { Heap::new() };
    let parse = |(file, index): (&File, u32)| Dialect::Inline.parse(&file.text, index);
    let mut modules = files.iter().zip(0..).map(parse).collect::<Result<Vec<_>, _>>()?;
    let packages = packages_of(&modules, &mut heap)?;
    let (tests, paths) = discovery::find(&mut modules, &packages, &mut heap);
    Ok((link(&modules, &packages, &Convention::Tests, &paths, heap)?, tests))
}

fn packages_of(modules: &[Module], heap: &mut Heap) -> Result<Vec<Vec<Value>>, Refusal> {
    modules.iter().map(|module| string_path(module, &module.package, heap)).collect()
}

fn string_path(module: &Module, expr: &Expr, heap: &mut Heap) -> Result<Vec<Value>, Refusal> {
    match constant_path(expr, heap) {
        Some(path) if path.iter().all(|key| key.as_str().is_some()) => Ok(path),
        _ => module.map.place(expr.span()).refuse("expecting a path such as `a.b`"),
    }
}

fn first_name(rule: &syntax::Rule) -> &str {
    syntax::name(terms::steps(&rule.name).0.span())
}

fn link(
    modules: &[Module],
    packages: &[Vec<Value>],
    convention: &Convention,
    paths: &[Vec<Value>],
    mut heap: Heap,
) -> Result<Compiled, Refusal> {
    let mut tree = Tree::new();
    let mut usage = Usage { marks: matches!(convention, Convention::Tests).then(Marks::default), ..Usage::default() };
    let [data, input] = ["data", "input"].map(|name| heap.string(name));
    let mut exports: BTreeMap<&[Value], Names> = BTreeMap::new();
    let mut declared = Vec::new();
    for (module, package) in modules.iter().zip(packages) {
        tree.declare(package, Kind::Package, module.map.place(module.package.span()))?;
        let names = exports.entry(package).or_default();
        for rule in &module.rules {
            declared.push(declare(&mut tree, module, package, rule, &mut heap)?);
            let name = first_name(rule);
            names.entry(name.to_owned()).or_insert_with(|| [&[data], &package[..], &[heap.string(name)]].concat());
        }
    }

    let mut declared = declared.into_iter();
    for (module, package) in modules.iter().zip(packages) {
        let rules = &exports[&package[..]];
        let mut imports = Names::from([("data".into(), vec![data]), ("input".into(), vec![input])]);
        imports.retain(|name, _| !rules.contains_key(name));
        import(module, convention, &mut imports, &mut heap)?;
        let globals = Globals { imports, rules };
        for (rule, (id, keys)) in module.rules.iter().zip(&mut declared) {
            let mut lowering = Lowering {
                module,
                globals: &globals,
                tree: &mut tree,
                convention,
                heap: &mut heap,
                usage: &mut usage,
                uses: Vec::new(),
                scopes: Default::default(),
                out: Vec::new(),
                with: Vec::new(),
                has_template: false,
                looks_up: false,
                origin: Place::default(),
            };
            let branches = rule.branches.iter().map(|branch| lowering.branch(rule, &keys, branch));
            let branches = branches.collect::<Result<Vec<_>, _>>()?;
            let Lowering { uses, looks_up, .. } = lowering;
            tree.nodes[id].looks_up |= looks_up;
            define(&mut tree.nodes[id], rule, branches, uses)?;
        }
    }

    let mut results = Vec::new();
    for path in paths {
        let node = entry_node(&mut tree, path)?;
        results.push(tree.nodes.len());
        tree.nodes.push(node);
    }
    let (mut schedule, needed) = tree.schedule(&results)?;
    types::check(&tree, &schedule)?;
    schedule.truncate(needed);
    Ok(Compiled {
        tree,
        schedule,
        results,
        entries: Vec::new(),
        rules: Vec::new(),
        usage,
        warnings: Vec::new(),
        _heap: heap,
    })
}

/// Adds a rule's node. Returns it with the keys of the rule's name that are left to compute.
fn declare<'a>(
    tree: &mut Tree,
    module: &Module,
    package: &[Value],
    rule: &'a syntax::Rule,
    heap: &mut Heap,
) -> Result<(NodeId, Vec<Step<'a>>), Refusal> {
    let name = first_name(rule);
    let place = module.map.place(rule.name.span());
    if module.version == Version::V1 && matches!(name, "input" | "data") {
        return place.refuse(format!("rules must not shadow {name}"));
    }
    let mut steps = terms::steps(&rule.name).1;
    let mut path = [package, &[heap.string(name)]].concat();
    path.extend(steps.iter().map_while(|step| step.constant(heap)));
    if let Some((part, name)) = &rule.renamed {
        path[package.len() + part] = heap.string(name);
    }
    let keys = steps.split_off(path.len() - package.len() - 1);
    if !keys.is_empty() && (rule.default || rule.branches.len() > 1 || !rule.parameters.is_empty()) {
        return place.refuse("a rule with a variable in its name cannot have parameters, a default or `else`");
    }
    let kind = match rule.parameters.len() {
        0 if !keys.is_empty() => Kind::Partial,
        0 if rule.contains => Kind::Set,
        0 => Kind::Complete,
        arity => Kind::Function(arity),
    };
    Ok((tree.declare(&path, kind, place)?, keys))
}

fn define(node: &mut Node, rule: &syntax::Rule, mut branches: Vec<Branch>, uses: Vec<NodeId>) -> Result<(), Refusal> {
    node.uses.extend(uses);
    if !rule.default {
        node.rules.push(Rule { branches, contains: rule.contains });
    } else if let Some(branch) = branches.pop() {
        let mut is_constant = true;
        branch.body.iter().for_each(|statement| {
            is_constant &= matches!(statement.test, Test::Unify(_));
            statement.walk(&mut |term| is_constant &= !matches!(term, Term::Ref(..)));
        });
        if !is_constant {
            return branch.place.refuse("a default value cannot hold a reference or a call");
        }
        if node.default.is_some() {
            return branch.place.refuse(format!("multiple default rules {} found", node.name()));
        }
        node.default = Some(branch);
    }
    Ok(())
}

fn import(module: &Module, convention: &Convention, imports: &mut Names, heap: &mut Heap) -> Result<(), Refusal> {
    let mut seen: Vec<String> = Vec::new();
    for import in &module.imports {
        let path = string_path(module, &import.path, heap)?;
        let place = module.map.place(import.path.span());
        convention.check_import(&path, place)?;
        let names: Vec<_> = path.iter().filter_map(|key| key.as_str()).collect();
        match names[..] {
            ["rego", "v1"] | ["future", "keywords"] | ["future", "keywords", "contains" | "every" | "if" | "in"] => {}
            ["future", "keywords", word] => {
                return place.refuse(format!("the future keyword `{word}` is not supported"));
            }
            ["data" | "input", ..] => {
                let name = import.alias.as_deref().unwrap_or(names[names.len() - 1]);
                if module.version == Version::V1 && seen.iter().any(|earlier| earlier == name) {
                    return place.refuse(format!("import must not shadow the earlier import of {name}"));
                }
                seen.push(name.to_owned());
                imports.insert(name.to_owned(), path);
            }
            _ => return place.refuse("an import must be `rego.v1`, or start with data, input or future.keywords"),
        }
    }
    Ok(())
}

/// A rule outside the tree, whose value is the document at `path`.
fn entry_node(tree: &mut Tree, path: &[Value]) -> Result<Node, Refusal> {
    let (root, keys) = tree.resolve(path.iter().map(|&key| Term::Const(key)).collect());
    let mut node = Node::new(Vec::new(), Kind::Complete, Place::default());
    if let Root::Node(id) = root {
        let target = &tree.nodes[id];
        if let Kind::Function(_) = target.kind {
            return target.place.refuse(format!("{} must be a rule, not a function", target.name()));
        }
        node.uses.push(id);
    }
    let place = node.place;
    let test = Test::Unify([Term::Var(0), Term::Ref(root, keys)]);
    let body = vec![Statement { test, negated: false, with: Vec::new(), place, origin: place }];
    let branch = Branch {
        variables: 1,
        parameters: Vec::new(),
        body,
        head: vec![Term::Var(0)],
        is_in_order: true,
        place,
        opening: place,
    };
    node.rules.push(Rule { branches: vec![branch], contains: false });
    Ok(node)
}
