//! Keeps a tenant's own pull secrets on a ServiceAccount that a template has adopted.

use serde_json::{Value, json};

use crate::key::text;

/// Names those that are the template's.
pub(crate) const PULL_SECRETS: &str = "witgate.dev/pull-secrets";

/// Changes `body` so that applying it keeps the others in `live`.
pub(crate) fn join(body: &mut Value, live: &Value) {
    let names = |account: &Value| -> Vec<String> {
        let secrets = account["imagePullSecrets"].as_array().into_iter().flatten();
        secrets.map(|secret| text(&secret["name"]).to_owned()).collect()
    };
    let (wanted, earlier) = (names(body), live["metadata"]["annotations"][PULL_SECRETS].as_str());
    if wanted.is_empty() && earlier.is_none() {
        return;
    }
    let was_ours = |name: &String| earlier.unwrap_or_default().split(',').any(|ours| ours == name);
    let mut all = names(live);
    all.retain(|name| wanted.contains(name) || !was_ours(name));
    let ours: Vec<_> = wanted.into_iter().filter(|name| was_ours(name) || !all.contains(name)).collect();
    body["metadata"]["annotations"][PULL_SECRETS] = json!(ours.join(","));
    let missing: Vec<_> = ours.into_iter().filter(|name| !all.contains(name)).collect();
    body["imagePullSecrets"] = all.iter().chain(&missing).map(|name| json!({"name": name})).collect();
}
