//! One policy on one request.

use std::sync::{Arc, OnceLock};

use cel::{
    Context, Env, ExecutionError,
    common::{
        traits::Indexer,
        types::{CelBool, CelInt, CelString, MAP_TYPE, Type},
        value::{CowVal, Val},
    },
};

use crate::{
    compile::{Expression, Root},
    policy::{GIVEN_VARIABLES, Policy, Validation},
    request::Request,
    value::Value,
};

/// Kubernetes drops a longer result of a message expression.
const LONGEST_MESSAGE: usize = 5 << 10;

/// The message of each validation that fails, or that cannot be evaluated unless the policy ignores errors.
pub(crate) fn violations(environment: &Arc<Env>, policy: &Arc<Policy>, request: &Arc<Request>) -> Vec<String> {
    let scope = Scope(Arc::new(State {
        environment: environment.clone(),
        policy: policy.clone(),
        request: request.clone(),
        variables: policy.variables.iter().map(|_| OnceLock::new()).collect(),
    }));
    let mut errors = Vec::new();
    for condition in &policy.conditions {
        match scope.holds(condition) {
            Ok(true) => {}
            Ok(false) => return Vec::new(),
            Err(error) => errors.push(error),
        }
    }
    let violation = |validation: &Validation| match scope.holds(&validation.expression) {
        Ok(holds) => (!holds).then(|| scope.message(validation)),
        Err(error) => (!policy.ignores_errors).then_some(error),
    };
    match errors.len() {
        0 => policy.validations.iter().filter_map(violation).collect(),
        _ if policy.ignores_errors => Vec::new(),
        1 => errors,
        _ => vec![format!("[{}]", errors.join(", "))],
    }
}

struct State {
    environment: Arc<Env>,
    policy: Arc<Policy>,
    request: Arc<Request>,
    /// Each is evaluated when it is first read. It can read only earlier ones.
    variables: Vec<OnceLock<Result<Value, ExecutionError>>>,
}

/// Evaluates expressions, and is itself the value that holds their variables.
#[derive(Clone)]
struct Scope(Arc<State>);

impl Scope {
    fn evaluate(&self, expression: &Expression) -> Result<Value, ExecutionError> {
        let State { environment, policy, request, .. } = &*self.0;
        let mut context = Context::with_env(environment.clone());
        for (name, root) in &expression.roots {
            let value = match root {
                Root::Object => &*request.object,
                Root::OldObject => &*request.old_object,
                Root::NamespaceObject => &*request.namespace_object,
                Root::Request => &*request.attributes,
                Root::Params => &*policy.params,
                Root::Variables => self,
            };
            context.add_variable_as_val(*name, value.clone_as_boxed());
        }
        cel::Value::resolve_val(&expression.tree, &context).map(CowVal::into_owned)
    }

    fn holds(&self, expression: &Expression) -> Result<bool, String> {
        let outcome = self.evaluate(expression).map_err(|error| describe(&error)).and_then(|value| {
            let holds = value.downcast_ref::<CelBool>().map(|holds| *holds.inner());
            holds.ok_or_else(|| format!("the result is a {}, not a bool", value.get_type().name()))
        });
        outcome.map_err(|cause| format!("expression '{}' resulted in error: {cause}", expression.text))
    }

    fn message(&self, validation: &Validation) -> String {
        let value = validation.message_expression.as_ref().and_then(|expression| self.evaluate(expression).ok());
        let text = value.as_deref().and_then(|value| value.downcast_ref::<CelString>()).map(|text| text.trim());
        let usable = text.filter(|text| (1..=LONGEST_MESSAGE).contains(&text.len()) && !text.contains('\n'));
        usable.unwrap_or(&validation.message).to_owned()
    }
}

/// An error in Kubernetes's words. The interpreter's own would quote operands, which may be a Secret's values.
pub(crate) fn describe(error: &ExecutionError) -> String {
    match error {
        ExecutionError::NoSuchKey(key) => return format!("no such key: {key}"),
        ExecutionError::FunctionError { message, .. } => message,
        ExecutionError::IndexOutOfBounds(cel::Value::Int(index)) => return format!("index out of bounds: {index}"),
        ExecutionError::IndexOutOfBounds(_) => "index out of bounds",
        ExecutionError::DivisionByZero(_) => "division by zero",
        ExecutionError::RemainderByZero(_) => "modulus by zero",
        ExecutionError::Overflow(..) => "integer overflow",
        ExecutionError::DuplicateKey(_) => "a map has the same key twice",
        _ => "no such overload",
    }
    .to_owned()
}

impl Indexer for Scope {
    fn get<'b, 'v>(&'b self, index: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        let State { policy, request, variables, .. } = &*self.0;
        let number = *index.downcast_ref::<CelInt>().ok_or(ExecutionError::MissingArgumentOrTarget)?.inner() as usize;
        let Some(own) = number.checked_sub(GIVEN_VARIABLES.len()) else {
            return Ok(CowVal::Borrowed([&*policy.parameters, &*request.any_object][number]));
        };
        let (name, expression) = &policy.variables[own];
        let value = variables[own].get_or_init(|| {
            let failed = |error| format!("composited variable {name:?} fails to evaluate: {}", describe(&error));
            self.evaluate(expression).map_err(|error| ExecutionError::function_error(name, failed(error)))
        });
        value.as_ref().map(|value| CowVal::Borrowed(&**value)).map_err(Clone::clone)
    }

    fn steal<'v>(self: Box<Self>, index: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(index).map(CowVal::into_owned)
    }
}

impl Val for Scope {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &MAP_TYPE
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }
}

impl std::fmt::Debug for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("variables")
    }
}
