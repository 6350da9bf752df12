//! Recognises macros, of which the parser expands the standard ones and leaves Kubernetes's others as calls.

use cel::{
    IdedExpr,
    common::ast::{
        CallExpr, ComprehensionExpr, Expr,
        operators::{ADD, CONDITIONAL, LOGICAL_AND, LOGICAL_OR},
    },
};

use crate::tree::{Macro, MacroKind};

pub(crate) type Parsed<'a> = Macro<&'a IdedExpr>;

/// Takes an expansion apart again.
pub(crate) fn expanded(parts: &ComprehensionExpr) -> Option<Parsed<'_>> {
    let (filter, step) = match operator(&parts.loop_step)? {
        (CONDITIONAL, [filter, step, _]) => (Some(filter), step),
        _ => (None, &parts.loop_step),
    };
    let (kind, filter, body) = match operator(step)? {
        (LOGICAL_AND, [_, body]) => (MacroKind::All, None, body),
        (LOGICAL_OR, [_, body]) => (MacroKind::Exists, None, body),
        (ADD, [_, IdedExpr { expr: Expr::List(added), .. }]) => (MacroKind::ToList, filter, added.elements.first()?),
        (ADD, _) => (MacroKind::ExistsOne, None, filter?),
        _ => return None,
    };
    Some(Macro { kind, target: &parts.iter_range, variables: vec![parts.iter_var.clone()], filter, body })
}

fn operator(tree: &IdedExpr) -> Option<(&str, &[IdedExpr])> {
    let Expr::Call(call) = &tree.expr else { return None };
    Some((&call.func_name, &call.args))
}

/// The macro that a call stands for, if any, or why it is malformed.
pub(crate) fn called(call: &CallExpr) -> Option<Result<Parsed<'_>, String>> {
    let (kind, variable_count) = match (&*call.func_name, call.args.len()) {
        ("or", 1) => (MacroKind::Or, 0),
        ("orValue", 1) => (MacroKind::OrValue, 0),
        ("optMap", 2) => (MacroKind::OptMap, 1),
        ("optFlatMap", 2) => (MacroKind::OptFlatMap, 1),
        ("sortBy", 2) => (MacroKind::SortBy, 1),
        ("all", 3) => (MacroKind::All, 2),
        ("exists", 3) => (MacroKind::Exists, 2),
        ("existsOne" | "exists_one", 3) => (MacroKind::ExistsOne, 2),
        ("transformList", 3 | 4) => (MacroKind::ToList, 2),
        ("transformMap", 3 | 4) => (MacroKind::TransformMap, 2),
        ("transformMapEntry", 3 | 4) => (MacroKind::TransformMapEntry, 2),
        _ => return None,
    };
    let target = call.target.as_deref()?;
    let (body, rest) = call.args.split_last()?;
    let name = |argument: &IdedExpr| if let Expr::Ident(name) = &argument.expr { Some(name.clone()) } else { None };
    let mut variables: Vec<_> = rest[..variable_count].iter().filter_map(name).collect();
    variables.dedup();
    if variables.len() != variable_count {
        return Some(Err(format!("the variables of {}() must be distinct simple names", call.func_name)));
    }
    Some(Ok(Macro { kind, target, variables, filter: rest.get(variable_count), body }))
}
