//! The results of `verify -o json`.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::rego::ERROR_RULE;
use crate::{
    output::write_json,
    reports::{Check, Level},
};

pub(super) fn write(out: &mut impl Write, checks: &[Check], coverage: Option<Value>) -> io::Result<()> {
    let mut whole = json!({"tests": checks.iter().map(test).collect::<Value>()});
    if let Some(coverage) = coverage {
        whole["coverage"] = coverage;
    }
    write_json(out, &whole)
}

fn test(Check { name, place, took, skipped, remarks }: &Check) -> Value {
    let result = match remarks.iter().find(|remark| remark.level == Level::Error) {
        Some(remark) if remark.rule == ERROR_RULE => "error",
        Some(_) => "fail",
        None if *skipped => "skip",
        None => "pass",
    };
    let mut test = json!({"name": name, "file": &*place.file, "line": place.line, "result": result, "seconds": took.as_secs_f64()});
    for remark in remarks {
        test[if remark.level == Level::Error { "message" } else { "printed" }] = remark.message.clone().into();
    }
    test
}
