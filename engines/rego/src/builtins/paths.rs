//! Builtins that follow paths through documents and graphs.
//!
//! regorus does not read `~0`, `~1` or a leading `/` in a path, and follows only 32 levels. It ends a graph's path at
//! an empty name.

use std::collections::BTreeMap;

use super::{Arguments, Builtin, Context, expansive, pure};
use crate::value::{Heap, Value, View};

pub(super) const BUILTINS: &[Builtin] = &[
    pure("json.filter", 2, |cx, arguments| prune(cx, arguments, true)),
    pure("json.remove", 2, |cx, arguments| prune(cx, arguments, false)),
    expansive("graph.reachable_paths", 2, reachable_paths),
];

/// Paths, merged where they start alike.
#[derive(Default)]
struct Paths {
    ends_here: bool,
    next: BTreeMap<Value, Paths>,
}

/// Keeps only what the paths name, or all but that.
fn prune(cx: &mut Context, &[object, paths, ..]: &Arguments, keep: bool) -> Option<Value> {
    object.as_object()?;
    let mut root = Paths::default();
    for path in paths.as_items()? {
        let mut unescape = |key: &str| cx.heap.string(&key.replace("~1", "/").replace("~0", "~"));
        let keys = match path.as_str() {
            Some("") => Vec::new(),
            Some(text) => text.trim_start_matches('/').split('/').map(&mut unescape).collect(),
            None => path.as_array()?.to_vec(),
        };
        // Deeper than any document, and it bounds the recursion of `Drop`.
        let end = keys
            .iter()
            .take(2 * crate::value::json::MAX_DEPTH)
            .fold(&mut root, |at, &key| at.next.entry(key).or_default());
        end.ends_here |= !keys.is_empty();
    }
    Some(pruned(&mut cx.heap, object, &root, keep))
}

fn pruned(heap: &mut Heap, value: Value, paths: &Paths, keep: bool) -> Value {
    let mut entries = Vec::new();
    value.any_entry(|key, child| {
        let name = if value.as_array().is_some() { heap.string(&key.to_string()) } else { key };
        match paths.next.get(&name) {
            Some(deeper) if !deeper.ends_here => entries.push([key, pruned(heap, child, deeper, keep)]),
            named if named.is_some() == keep => entries.push([key, child]),
            _ => {}
        }
        false
    });
    let mut items: Vec<_> = entries.iter().map(|&[_, item]| item).collect();
    match value.view() {
        View::Object(_) => heap.sorted_object(&entries),
        View::Array(_) => heap.array(&items),
        View::Set(_) => heap.set(&mut items),
        _ => value,
    }
}

fn reachable_paths(cx: &mut Context, &[graph, roots, ..]: &Arguments) -> Option<Value> {
    graph.as_object()?;
    let mut found = Vec::new();
    for &root in roots.as_items()?.iter().filter(|&&root| graph.get(root).is_some()) {
        extend_path(&mut cx.heap, graph, &mut vec![root], &mut found);
    }
    cx.set(found)
}

/// A path ends where the graph does, or before it would repeat a node. OPA lets its first edge lead back, though.
fn extend_path(heap: &mut Heap, graph: Value, path: &mut Vec<Value>, found: &mut Vec<Value>) {
    let edges = path.last().and_then(|&node| graph.get(node));
    let edges = edges.as_ref().and_then(Value::as_items).unwrap_or_default();
    let mut ends = edges.is_empty();
    for &next in edges {
        if graph.get(next).is_none() || (path.len() > 1 && path.contains(&next)) {
            ends = true;
        } else {
            path.push(next);
            extend_path(heap, graph, path, found);
            path.pop();
        }
    }
    if ends {
        found.push(heap.array(path));
    }
}
