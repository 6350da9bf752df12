//! Policies that do not load. One of them must neither spoil the whole export nor turn into an allow.

use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Policy},
    resources::{Action, Match, PolicySource, PolicySpec},
};
use witgate_evaluate::Code;

use super::Exporter;
use crate::{offline::describe, terminal};

impl Exporter {
    /// Why `policy` would not load from a file. Without code, this checks its match.
    pub(super) async fn check(&self, policy: Policy, code: Code) -> Result<(), String> {
        self.evaluator.load_policy(policy, code).await.map(drop).map_err(|error| error.to_string())
    }

    /// The spec of a policy that fails on all that it matches, as one that has never loaded does in the cluster.
    pub(super) async fn failing(&self, stored: &Value, mut matches: Match, action: Action, cause: &str) -> Value {
        terminal::warn(format_args!("{} is exported to fail on all that it matches: {cause}", describe(stored)));
        let source = PolicySource { rego: Some(String::new()), ..PolicySource::default() };
        let id = Id { kind: String::new(), namespace: None, name: String::new() };
        let bare = PolicySpec { source, matches: Some(matches.clone()), ..PolicySpec::default() }.to_model(id);
        if let Ok(bare) = bare
            && self.check(bare, Code::None).await.is_err()
        {
            matches = Match { kinds: matches.kinds, operations: matches.operations, ..Match::default() };
        }
        let message = terminal::printable(&format!("the policy does not load in the cluster: {cause}"));
        let source = json!({"cel": {"validations": [{"expression": "false", "message": message}]}});
        json!({"source": source, "match": matches, "action": action})
    }
}
