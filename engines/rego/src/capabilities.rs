//! The engine's builtins and syntax in the form of OPA's capabilities file.

use serde_json::{Value, json};

use crate::{
    builtins::{self, Builtin, Purity},
    compile::{signatures, types::LETTERS},
    syntax::FUTURE_KEYWORDS,
};

/// Those of Rego v1, and those that OPA wants to see before it takes the same syntax in v0.
const FEATURES: [&str; 6] = [
    "keywords_in_refs",
    "rego_v1",
    "rego_v1_import",
    "rule_head_ref_string_prefixes",
    "rule_head_refs",
    "template_strings",
];

/// JSON, with a line for each builtin.
pub fn capabilities() -> String {
    let function = |name, decl| json!({"name": name, "decl": decl});
    let mut all: Vec<_> = builtins::all().map(declaration).collect();
    // To OPA these are builtins too. Here they are syntax, or the planner's own work.
    all.extend(builtins::OPERATORS_ONLY.map(|name| function(name, signature(&["*", "*"], "b"))));
    all.push(function("print", json!({"type": "function", "variadic": of_letters("*")})));
    all.push(function("internal.test_case", json!({"type": "function", "args": [of_letters("a")]})));
    all.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
    let lines: Vec<_> = all.iter().map(|builtin| format!("    {builtin}")).collect();
    format!(
        "{{\n  \"allow_net\": [],\n  \"features\": {},\n  \"future_keywords\": {},\n  \"builtins\": [\n{}\n  ]\n}}\n",
        json!(FEATURES),
        json!(FUTURE_KEYWORDS),
        lines.join(",\n")
    )
}

fn declaration(builtin: &Builtin) -> Value {
    let mut types = signatures::of(builtin.name).chain(std::iter::repeat("*"));
    let arguments: Vec<_> = types.by_ref().take(builtin.arity).collect();
    let mut declared = json!({"name": builtin.name, "decl": signature(&arguments, types.next().unwrap_or("*"))});
    let flags = [
        ("deprecated", builtins::is_deprecated(builtin.name)),
        ("nondeterministic", matches!(builtin.purity, Purity::Impure)),
        ("relation", builtin.name == "walk"),
    ];
    for (flag, _) in flags.into_iter().filter(|(_, is_set)| *is_set) {
        declared[flag] = true.into();
    }
    if let Some(symbol) = builtins::infix(builtin.name) {
        declared["infix"] = symbol.into();
    }
    declared
}

fn signature(arguments: &[&str], result: &str) -> Value {
    let arguments: Vec<_> = arguments.iter().map(|letters| of_letters(letters)).collect();
    json!({"type": "function", "args": arguments, "result": of_letters(result)})
}

fn of_letters(letters: &str) -> Value {
    let any = json!({"type": "any"});
    let named = LETTERS.iter().filter(|(letter, _)| letters.contains(*letter)).map(|&(_, name)| match name {
        "array" => json!({"type": name, "dynamic": any}),
        "object" => json!({"type": name, "dynamic": {"key": any, "value": any}}),
        "set" => json!({"type": name, "of": any}),
        _ => json!({"type": name}),
    });
    match &named.collect::<Vec<_>>()[..] {
        [] => any.clone(),
        [only] => only.clone(),
        several => json!({"type": "any", "of": several}),
    }
}
