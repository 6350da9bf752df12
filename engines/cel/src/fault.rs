//! Why an expression has no value, in Kubernetes's words.

use std::borrow::Cow;

use cel::ExecutionError;

#[derive(Clone, Debug)]
pub(crate) struct Fault(pub(crate) Cow<'static, str>);

pub(crate) const NO_OVERLOAD: Fault = Fault(Cow::Borrowed("no such overload"));
pub(crate) const OVERFLOW: Fault = Fault(Cow::Borrowed("integer overflow"));

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self(cause.into())
    }
}

impl From<ExecutionError> for Fault {
    fn from(error: ExecutionError) -> Self {
        describe(&error).into()
    }
}

/// The `cel` crate's own messages would quote operands, which may be a Secret's values.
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
