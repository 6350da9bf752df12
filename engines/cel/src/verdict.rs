//! A policy's violations, from its expressions' values.

use cel::common::types::{CelBool, CelString};

use crate::{
    compile::Expression,
    fault::Fault,
    interpret::Interpreter,
    policy::{Policy, Validation},
    request::Request,
};

/// Kubernetes drops a longer result of a message expression.
const LONGEST_MESSAGE: usize = 5 << 10;

/// The message of each validation that fails, or that cannot be evaluated unless the policy ignores errors.
pub(crate) fn violations(policy: &Policy, request: &Request) -> Vec<String> {
    let interpreter = Interpreter::new(policy, request);
    let mut errors = Vec::new();
    for condition in &policy.conditions {
        match holds(&interpreter, condition) {
            Ok(true) => {}
            Ok(false) => return Vec::new(),
            Err(error) => errors.push(error),
        }
    }
    let violation = |validation: &Validation| match holds(&interpreter, &validation.expression) {
        Ok(holds) => (!holds).then(|| message(&interpreter, validation)),
        Err(error) => (!policy.ignores_errors).then_some(error),
    };
    match errors.len() {
        0 => policy.validations.iter().filter_map(violation).collect(),
        _ if policy.ignores_errors => Vec::new(),
        1 => errors,
        _ => vec![format!("[{}]", errors.join(", "))],
    }
}

fn holds(interpreter: &Interpreter<'_>, expression: &Expression) -> Result<bool, String> {
    let outcome = interpreter.value(&expression.tree, None).and_then(|value| {
        let holds = value.downcast_ref::<CelBool>().map(|holds| *holds.inner());
        holds.ok_or_else(|| format!("the result is a {}, not a bool", value.get_type().name()).into())
    });
    outcome.map_err(|Fault(cause)| format!("expression '{}' resulted in error: {cause}", expression.text))
}

fn message(interpreter: &Interpreter<'_>, validation: &Validation) -> String {
    let value =
        validation.message_expression.as_ref().and_then(|expression| interpreter.value(&expression.tree, None).ok());
    let text = value.as_deref().and_then(|value| value.downcast_ref::<CelString>()).map(|text| text.trim());
    let usable = text.filter(|text| (1..=LONGEST_MESSAGE).contains(&text.len()) && !text.contains('\n'));
    usable.unwrap_or(&validation.message).to_owned()
}
