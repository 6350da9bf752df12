use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A question about a namespace's recent decisions, as `witgate decisions` asks it.
///
/// Creating the object proves the right to ask. The answer is given to a dry-run update, so it is never stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "DecisionQuery", plural = "decisionqueries", namespaced)]
#[kube(doc = "A user who may create a DecisionQuery in a namespace may read that namespace's recent decisions.")]
pub struct DecisionQuerySpec {
    /// Set only in the dry run: the random text whose SHA-256, in hexadecimal, is this object's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The ID of one decision. The answer then has only that decision, with all that is needed to replay it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The answer, as JSON. The controller fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
}
