//! A policy's code as CEL expressions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Language, Program};

/// CEL, as in a ValidatingAdmissionPolicy. Expressions read `object`, `oldObject`, `request`, `namespaceObject`, `params`
/// and `variables`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelSource {
    /// Each that is false is one violation.
    #[schemars(length(min = 1))]
    pub validations: Vec<CelValidation>,
    /// Read as `variables.NAME`. Each may read the earlier ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<NamedExpression>,
    /// If any is false, the policy is skipped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_conditions: Vec<NamedExpression>,
    /// Whether an expression that cannot be evaluated is a violation (Fail, the default) or is passed over (Ignore).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<CelFailurePolicy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelValidation {
    /// True for an object that is allowed.
    pub expression: String,
    /// The violation's text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Computes the violation's text, and takes the place of message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_expression: Option<String>,
    /// Accepted so that a ValidatingAdmissionPolicy's validations can be pasted. A denial is always Forbidden.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NamedExpression {
    /// Unique in its list.
    pub name: String,
    /// In CEL.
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
