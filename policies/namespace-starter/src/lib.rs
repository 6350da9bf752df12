//! What a new namespace needs: a quota, default requests, isolation from its neighbours, and its admins.

use std::collections::BTreeMap;

use witgate_sdk::{Quantity, prelude::*};

type Resources = BTreeMap<String, Quantity>;

#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// The ResourceQuota's `hard` limits. Empty means no quota.
    quota: Resources,
    /// What a container requests unless it says otherwise. Empty means no LimitRange.
    default_requests: Resources,
    /// Admit traffic only from the namespace's own Pods.
    isolate: bool,
    /// The groups that administer the namespace.
    admins: Vec<String>,
}

impl Default for Parameters {
    fn default() -> Self {
        let resources = |pairs: [(&str, &str); 2]| {
            let mut resources = Resources::new();
            resources.extend(pairs.map(|(name, amount)| (name.into(), amount.parse().expect("a quantity"))));
            resources
        };
        Self {
            quota: resources([("requests.cpu", "4"), ("requests.memory", "8Gi")]),
            default_requests: resources([("cpu", "100m"), ("memory", "128Mi")]),
            isolate: true,
            admins: Vec::new(),
        }
    }
}

template!(render, About::new("A quota, default requests, isolation and admins for a namespace").kind("", "Namespace"));

fn render(_: &Subject, Parameters { quota, default_requests, isolate, admins }: Parameters) -> Result<Vec<Value>> {
    let object = |api_version, kind, spec| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "starter"}, "spec": spec});
    let mut objects = Vec::new();
    if !quota.is_empty() {
        objects.push(object("v1", "ResourceQuota", json!({"hard": quota})));
    }
    if !default_requests.is_empty() {
        let limit = json!({"type": "Container", "defaultRequest": default_requests});
        objects.push(object("v1", "LimitRange", json!({"limits": [limit]})));
    }
    if isolate {
        let spec = json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": {}}]}]});
        objects.push(object("networking.k8s.io/v1", "NetworkPolicy", spec));
    }
    if !admins.is_empty() {
        objects.push(json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "RoleBinding",
            "metadata": {"name": "starter-admins"},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "admin"},
            "subjects": admins.iter().map(|group| json!({"kind": "Group", "name": group})).collect::<Value>(),
        }));
    }
    Ok(objects)
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    fn rendered(parameters: Value) -> Vec<Value> {
        Case::new(json!({"kind": "Namespace", "metadata": {"name": "a"}}))
            .parameters(parameters)
            .render(render)
            .unwrap()
    }

    #[test]
    fn the_defaults_bound_and_isolate_a_namespace_and_grant_nothing() {
        let kinds: Vec<_> = rendered(json!({})).iter().map(|object| object["kind"].clone()).collect();
        assert_eq!(kinds, ["ResourceQuota", "LimitRange", "NetworkPolicy"]);
    }

    #[test]
    fn each_part_can_be_changed_or_left_out() {
        let quota = json!({"cpu": 0.5, "pods": 10, "memory": "1Gi"});
        let objects = rendered(json!({"quota": quota, "defaultRequests": {}, "isolate": false, "admins": ["team-a"]}));
        assert_eq!(objects.len(), 2);
        assert_eq!(objects[0]["spec"]["hard"], json!({"cpu": "500m", "pods": "10", "memory": "1Gi"}));
        assert_eq!(objects[1]["subjects"], json!([{"kind": "Group", "name": "team-a"}]));
    }
}
