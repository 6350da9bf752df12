//! A policy's violations, from its expressions' values.

use cel::common::types::{CelBool, CelString};

use crate::{
    compile::Expression,
    fault::Fault,
    interpret::Interpreter,
    library::{answers, authorizer},
    policy::{Policy, Validation},
    request::Request,
};

/// Kubernetes drops a longer result of a message expression.
const LONGEST_MESSAGE: usize = 5 << 10;

/// Why an expression is neither true nor false.
struct Failure {
    message: String,
    /// A result of another type is a mistake in the policy, which `failurePolicy` does not excuse. Nor does it excuse
    /// a check of access that could not be made.
    is_ignored: bool,
}

/// The message of each validation that fails, or that cannot be evaluated unless the policy ignores errors.
pub(crate) fn violations(policy: &Policy, request: &Request) -> Vec<String> {
    if !policy.validates() {
        return Vec::new();
    }
    let interpreter = Interpreter::new(policy, request);
    if let Err(failure) = check_conditions(policy, &interpreter) {
        return Vec::from_iter(failure);
    }
    let holds = |expression| holds(&interpreter, expression, policy.ignores_errors);
    let validations = policy.validations.iter();
    let found = validations.filter_map(|validation| match holds(&validation.expression) {
        // Kubernetes evaluates the variables of a message afresh, and without an authorizer.
        Ok(false) if policy.checks_access => {
            Some(answers::answering(None, || message(&Interpreter::new(policy, request), validation)))
        }
        Ok(holds) => (!holds).then(|| message(&interpreter, validation)),
        Err(failure) => failure.reported(),
    });
    found.collect()
}

/// Fails unless all match conditions hold, with the message of those that cannot be evaluated if that counts.
pub(crate) fn check_conditions(policy: &Policy, interpreter: &Interpreter<'_>) -> Result<(), Option<String>> {
    let mut failures = Vec::new();
    for condition in &policy.conditions {
        match holds(interpreter, condition, policy.ignores_errors) {
            Ok(true) => {}
            Ok(false) => return Err(None),
            Err(failure) => failures.push(failure),
        }
    }
    if failures.is_empty() {
        return Ok(());
    }
    let mut reported: Vec<_> = failures.into_iter().filter_map(Failure::reported).collect();
    Err(if reported.len() > 1 { Some(format!("[{}]", reported.join(", "))) } else { reported.pop() })
}

impl Failure {
    fn reported(self) -> Option<String> {
        (!self.is_ignored).then_some(self.message)
    }
}

fn holds(interpreter: &Interpreter<'_>, expression: &Expression, ignores_errors: bool) -> Result<bool, Failure> {
    let failure = |cause: &str, is_ignored| Failure {
        message: format!("expression '{}' resulted in error: {cause}", expression.text),
        is_ignored,
    };
    let value = interpreter.value(&expression.tree, None);
    let value = value.map_err(|Fault(cause)| failure(&cause, ignores_errors && !authorizer::lacked_user(&cause)))?;
    let holds = value.downcast_ref::<CelBool>().map(|holds| *holds.inner());
    holds.ok_or_else(|| failure(&format!("the result is a {}, not a bool", value.get_type().name()), false))
}

fn message(interpreter: &Interpreter<'_>, validation: &Validation) -> String {
    let value =
        validation.message_expression.as_ref().and_then(|expression| interpreter.value(&expression.tree, None).ok());
    let text = value.as_deref().and_then(|value| value.downcast_ref::<CelString>()).map(|text| text.trim());
    let usable = text.filter(|text| (1..=LONGEST_MESSAGE).contains(&text.len()) && !text.contains('\n'));
    usable.unwrap_or(&validation.message).to_owned()
}
