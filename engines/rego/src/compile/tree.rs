//! The tree of packages and rules below `data`.

use std::collections::BTreeMap;

use super::ir::{Branch, NodeId, Root, Rule, Term};
use crate::{
    error::{Place, Refusal},
    value::{Value, text::write_bare},
};

/// How long a chain of rules and functions that use each other may be.
const MAX_CHAIN: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Has no rule of its own: an object of its children.
    Package,
    Complete,
    Function(usize),
    Set,
    /// An object whose rules compute keys.
    Partial,
}

pub(crate) struct Node {
    pub(crate) path: Vec<Value>,
    pub(crate) kind: Kind,
    pub(crate) children: BTreeMap<Value, NodeId>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) default: Option<Branch>,
    /// The nodes that its rules mention.
    pub(crate) uses: Vec<NodeId>,
    /// Whether one of its rules calls a builtin that reads the cluster.
    pub(crate) looks_up: bool,
    pub(crate) place: Place,
}

impl Node {
    pub(super) fn new(path: Vec<Value>, kind: Kind, place: Place) -> Self {
        Self {
            path,
            kind,
            children: BTreeMap::new(),
            rules: Vec::new(),
            default: None,
            uses: Vec::new(),
            looks_up: false,
            place,
        }
    }

    pub(crate) fn name(&self) -> String {
        let mut name = String::from("data");
        for &key in &self.path {
            name.push('.');
            write_bare(&mut name, key);
        }
        name
    }
}

pub(crate) struct Tree {
    /// The root comes first.
    pub(crate) nodes: Vec<Node>,
}

impl Tree {
    pub(super) fn new() -> Self {
        Self { nodes: vec![Node::new(Vec::new(), Kind::Package, Place::default())] }
    }

    /// Finds or adds the node at `path`, for a package or a rule of that kind.
    pub(super) fn declare(&mut self, path: &[Value], kind: Kind, place: Place) -> Result<NodeId, Refusal> {
        let conflict = |node: &Node| place.refuse(format!("conflicting rules for {} found", node.name()));
        let mut id = 0;
        for (depth, &key) in path.iter().enumerate() {
            let next = self.nodes.len();
            let node = &mut self.nodes[id];
            if !matches!(node.kind, Kind::Package | Kind::Partial) {
                return conflict(node);
            }
            id = *node.children.entry(key).or_insert(next);
            if id == next {
                self.nodes.push(Node::new(path[..=depth].to_vec(), Kind::Package, place));
            }
        }
        let node = &mut self.nodes[id];
        if node.kind == Kind::Package && (node.children.is_empty() || kind == Kind::Partial) {
            node.kind = kind;
            node.place = place;
        } else if node.kind != kind && (node.kind, kind) != (Kind::Partial, Kind::Package) {
            return conflict(node);
        }
        Ok(id)
    }

    /// Follows constant keys as far as the tree goes. Returns the node and how many keys led to it.
    pub(crate) fn descend(&self, keys: impl IntoIterator<Item = Value>) -> (NodeId, usize) {
        let mut id = 0;
        let mut depth = 0;
        for key in keys {
            let Some(&child) = self.nodes[id].children.get(&key) else { break };
            id = child;
            depth += 1;
        }
        (id, depth)
    }

    /// Turns `data` and `keys` into the narrowest root that holds the value, and the keys that remain.
    pub(super) fn resolve(&mut self, mut keys: Vec<Term>) -> (Root, Vec<Term>) {
        let mut id = 0;
        let mut depth = 0;
        while let (Kind::Package, Some(Term::Const(key))) = (self.nodes[id].kind, keys.get(depth)) {
            let Some(&child) = self.nodes[id].children.get(key) else { return (Root::Data, keys) };
            id = child;
            depth += 1;
        }
        let rest = keys.split_off(depth);
        (Root::Node(self.view(id, &rest)), rest)
    }

    /// A package without the children that `keys` cannot reach, which are then neither evaluated nor recursion.
    fn view(&mut self, id: NodeId, keys: &[Term]) -> NodeId {
        let node = &self.nodes[id];
        if node.kind != Kind::Package || !keys.iter().any(|key| matches!(key, Term::Const(_))) {
            return id;
        }
        let mut view = Node { children: node.children.clone(), ..Node::new(node.path.clone(), node.kind, node.place) };
        view.children.retain(|name, _| !matches!(&keys[0], Term::Const(key) if key != name));
        view.children.values_mut().for_each(|child| *child = self.view(*child, &keys[1..]));
        self.nodes.push(view);
        self.nodes.len() - 1
    }

    /// A rule at a path where `data` also has a value.
    pub(crate) fn rule_within(&self, data: Value) -> Option<&Node> {
        let mut rules = self.nodes.iter().filter(|node| node.kind != Kind::Package && !node.path.is_empty());
        rules.find(|node| node.path.iter().try_fold(data, |value, &key| value.get(key)).is_some())
    }

    /// Refuses recursion anywhere. Returns all nodes, each after those that it needs, and how many lead up to `entries`.
    pub(super) fn schedule(&self, entries: &[NodeId]) -> Result<(Vec<NodeId>, usize), Refusal> {
        let mut search = self.search_from(entries)?;
        let needed = search.order.len();
        (0..self.nodes.len()).try_for_each(|id| search.visit(id).map(drop))?;
        Ok((search.order, needed))
    }

    /// These nodes, and all that they need.
    pub(crate) fn needed_by(&self, entries: &[NodeId]) -> Result<Vec<NodeId>, Refusal> {
        Ok(self.search_from(entries)?.order)
    }

    fn search_from(&self, entries: &[NodeId]) -> Result<Search<'_>, Refusal> {
        let mut search =
            Search { tree: self, heights: vec![None; self.nodes.len()], path: Vec::new(), order: Vec::new() };
        entries.iter().try_for_each(|&id| search.visit(id).map(drop))?;
        Ok(search)
    }
}

struct Search<'a> {
    tree: &'a Tree,
    heights: Vec<Option<usize>>,
    path: Vec<NodeId>,
    order: Vec<NodeId>,
}

impl Search<'_> {
    fn visit(&mut self, id: NodeId) -> Result<usize, Refusal> {
        let nodes = &self.tree.nodes;
        let node = &nodes[id];
        if self.path.len() + self.heights[id].unwrap_or(0) > MAX_CHAIN {
            return node.place.refuse(format!("rules use each other more than the limit of {MAX_CHAIN} levels deep"));
        }
        if let Some(height) = self.heights[id] {
            return Ok(height);
        }
        if let Some(start) = self.path.iter().position(|&open| open == id) {
            let cycle = || self.path[start..].iter().chain([&id]).map(|&id| &nodes[id]);
            let rule = cycle().find(|node| node.kind != Kind::Package).unwrap_or(node);
            let names: Vec<_> = cycle().map(Node::name).collect();
            return rule.place.refuse(format!("rule {} is recursive: {}", rule.name(), names.join(" -> ")));
        }
        self.path.push(id);
        let documents = node.children.values().filter(|&&child| !matches!(nodes[child].kind, Kind::Function(_)));
        let mut height = 0;
        for &next in node.uses.iter().chain(documents) {
            height = height.max(self.visit(next)? + 1);
        }
        self.path.pop();
        self.heights[id] = Some(height);
        self.order.push(id);
        Ok(height)
    }
}
