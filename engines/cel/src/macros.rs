//! The macros of Kubernetes's CEL that the parser leaves as calls.

use cel::{
    IdedExpr,
    common::ast::{
        CallExpr, ComprehensionExpr, Expr, ListExpr, LiteralValue, MapExpr,
        operators::{ADD, CONDITIONAL, EQUALS, LOGICAL_AND, LOGICAL_NOT, LOGICAL_OR, NOT_STRICTLY_FALSE},
    },
};

use crate::library::adapters::SHARE;

/// Declared by the crate's extension for comprehensions with two variables.
const MAP_INSERT: &str = "cel.@mapInsert";
/// No expression can spell these names.
const RESULT: &str = "@result";
const TARGET: &str = "@target";

/// Replaces a call of a macro by its expansion. The error is the name of a macro whose variables are not names.
pub(crate) fn expand(tree: &mut IdedExpr) -> Result<(), String> {
    let Expr::Call(CallExpr { func_name, target: Some(target), args }) = &mut tree.expr else { return Ok(()) };
    let variable_count = match (&**func_name, args.len()) {
        ("or" | "orValue", 1) => 0,
        ("optMap" | "optFlatMap" | "sortBy", 2) => 1,
        ("all" | "exists" | "existsOne" | "exists_one", 3) => 2,
        ("transformList" | "transformMap" | "transformMapEntry", 3 | 4) => 2,
        _ => return Ok(()),
    };
    let variables = args.drain(..variable_count).map(|argument| match argument.expr {
        Expr::Ident(name) => Ok(name),
        _ => Err(func_name.clone()),
    });
    let variables = variables.collect::<Result<Vec<_>, _>>()?;
    let (target, body, filter) = (std::mem::take(&mut **target), args.pop().unwrap_or_default(), args.pop());
    *tree = match &variables[..] {
        [] => bind(TARGET, target, alternative(func_name, body)),
        [variable] => bind(TARGET, target, with_one_variable(func_name, variable, body)),
        [first, second] if first != second => with_two_variables(func_name, target, [first, second], filter, body),
        _ => return Err(func_name.clone()),
    };
    Ok(())
}

/// As functions, `or` and `orValue` would evaluate an alternative that is not needed.
fn alternative(function: &str, otherwise: IdedExpr) -> IdedExpr {
    let present = if function == "or" { name(TARGET) } else { of_target("value", []) };
    call(CONDITIONAL, [of_target("hasValue", []), present, otherwise])
}

fn with_one_variable(function: &str, variable: &str, body: IdedExpr) -> IdedExpr {
    if function == "sortBy" {
        let keys = fold(name(TARGET), (variable, None), [list([]), boolean(true), append(body), name(RESULT)]);
        return of_target("@sortByAssociatedKeys", [keys]);
    }
    let mapped = bind(variable, of_target("value", []), body);
    let mapped = if function == "optMap" { call("optional.of", [mapped]) } else { mapped };
    call(CONDITIONAL, [of_target("hasValue", []), mapped, call("optional.none", [])])
}

fn with_two_variables(
    function: &str,
    range: IdedExpr,
    [first, second]: [&String; 2],
    filter: Option<IdedExpr>,
    body: IdedExpr,
) -> IdedExpr {
    let result = || name(RESULT);
    let when = |condition: Option<IdedExpr>, step| match condition {
        Some(condition) => call(CONDITIONAL, [condition, step, result()]),
        None => step,
    };
    let into_map = |step| [node(Expr::Map(MapExpr::default())), boolean(true), step, result()];
    let parts = match function {
        "all" => [boolean(true), call(NOT_STRICTLY_FALSE, [result()]), call(LOGICAL_AND, [result(), body]), result()],
        "exists" => {
            let undecided = call(NOT_STRICTLY_FALSE, [call(LOGICAL_NOT, [result()])]);
            [boolean(false), undecided, call(LOGICAL_OR, [result(), body]), result()]
        }
        "transformList" => [list([]), boolean(true), when(filter, append(body)), result()],
        "transformMap" => into_map(when(filter, call(MAP_INSERT, [result(), name(first), body]))),
        "transformMapEntry" => into_map(when(filter, call(MAP_INSERT, [result(), body]))),
        _ => {
            let integer = |value: i64| literal(LiteralValue::Int(value.into()));
            let count = when(Some(body), call(ADD, [result(), integer(1)]));
            [integer(0), boolean(true), count, call(EQUALS, [result(), integer(1)])]
        }
    };
    let folded = fold(range, (first, Some(second)), parts);
    if function.starts_with("transformMap") { call(SHARE, [folded]) } else { folded }
}

fn fold(range: IdedExpr, variables: (&str, Option<&str>), parts: [IdedExpr; 4]) -> IdedExpr {
    node(Expr::Comprehension(comprehension(range, variables, RESULT, parts)))
}

/// `body` with `variable` set to `value`: a fold over nothing.
fn bind(variable: &str, value: IdedExpr, body: IdedExpr) -> IdedExpr {
    node(Expr::Comprehension(comprehension(
        list([]),
        ("@unused", None),
        variable,
        [value, boolean(false), name(variable), body],
    )))
}

fn comprehension(
    iter_range: IdedExpr,
    (first, second): (&str, Option<&str>),
    accumulator: &str,
    [accu_init, loop_cond, loop_step, result]: [IdedExpr; 4],
) -> Box<ComprehensionExpr> {
    let (iter_var, iter_var2, accu_var) = (first.to_owned(), second.map(str::to_owned), accumulator.to_owned());
    Box::new(ComprehensionExpr { iter_range, iter_var, iter_var2, accu_var, accu_init, loop_cond, loop_step, result })
}

fn append(item: IdedExpr) -> IdedExpr {
    call(ADD, [name(RESULT), list([item])])
}

fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

pub(crate) fn name(name: &str) -> IdedExpr {
    node(Expr::Ident(name.to_owned()))
}

pub(crate) fn literal(value: LiteralValue) -> IdedExpr {
    node(Expr::Literal(value))
}

fn boolean(value: bool) -> IdedExpr {
    literal(LiteralValue::Boolean(value.into()))
}

fn list<const N: usize>(items: [IdedExpr; N]) -> IdedExpr {
    node(Expr::List(ListExpr::new(items.into())))
}

pub(crate) fn call<const N: usize>(function: &str, args: [IdedExpr; N]) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: function.to_owned(), target: None, args: args.into() }))
}

fn of_target<const N: usize>(method: &str, args: [IdedExpr; N]) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: method.to_owned(), target: Some(Box::new(name(TARGET))), args: args.into() }))
}
