//! A policy's code as CEL expressions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Language, Program};

/// CEL, as in a ValidatingAdmissionPolicy. Expressions read `object`, `oldObject`, `request`, `namespaceObject`,
/// `params` and `variables`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelSource {
    /// The checks. Each expression that is false is one violation.
    #[schemars(length(min = 1))]
    pub validations: Vec<CelValidation>,
    /// Named expressions, which other expressions read as `variables.NAME`. Each may read the earlier ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<NamedExpression>,
    /// If any of these expressions is false, the policy is skipped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_conditions: Vec<NamedExpression>,
    /// Whether an expression that cannot be evaluated is a violation (Fail, the default) or is ignored (Ignore).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<CelFailurePolicy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelValidation {
    /// An expression that is true for an allowed object.
    pub expression: String,
    /// The violation's text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// An expression that gives the violation's text. It replaces `message`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_expression: Option<String>,
    /// Has no effect: the reason of a denial is always Forbidden. It lets you paste a ValidatingAdmissionPolicy's
    /// validations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NamedExpression {
    /// A name that is unique in its list.
    pub name: String,
    /// The expression, in CEL.
    pub expression: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CelFailurePolicy {
    Fail,
    Ignore,
}

impl CelSource {
    /// The engine takes it as one file of JSON, which is named as the `field` that holds it.
    pub fn program(&self, field: &str) -> Program {
        Program::single(Language::Cel, field, &serde_json::json!(self).to_string())
    }
}
