//! Gives each container of a new Pod the requests that it lacks.

use std::collections::BTreeMap;

use witgate_sdk::{Quantity, prelude::*};

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Parameters {
    /// What a container requests unless it says otherwise. By default, `cpu: 100m` and `memory: 128Mi`.
    // A request for any other resource needs an equal limit.
    #[schemars(extend("propertyNames" = {"enum": ["cpu", "memory", "ephemeral-storage"]}))]
    requests: BTreeMap<String, Quantity>,
}

impl Default for Parameters {
    fn default() -> Self {
        let mut requests = BTreeMap::new();
        for (resource, amount) in [("cpu", "100m"), ("memory", "128Mi")] {
            requests.insert(resource.into(), amount.parse().expect("a quantity"));
        }
        Self { requests }
    }
}

/// An ephemeral container may have no resources.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    #[serde(default)]
    resources: Value,
}

#[derive(Deserialize)]
struct Container {
    #[serde(default)]
    resources: Value,
}

policy!(
    review,
    About::new("Gives containers the requests that they lack")
        .kind("", "Pod")
        .operations(&[Operation::Create])
        .mutates()
);

fn review(request: &Request, Parameters { mut requests }: Parameters) -> Result<Verdict> {
    // An update may not change a Pod's resources, and a resize may not change its class.
    let is_new_pod = request.kind() == "Pod" && request.operation() == Operation::Create && !request.is_static_pod()?;
    let spec: Option<Spec> = if is_new_pod { request.pod_spec()? } else { None };
    let Some(spec) = spec else { return Ok(Verdict::allow()) };
    // The containers share what the Pod as a whole has, and their sum must not exceed it.
    requests.retain(|resource, _| !is_set(&spec.resources, resource));

    let mut patch = Vec::new();
    for (list, containers) in [("containers", spec.containers), ("initContainers", spec.init_containers)] {
        for (index, Container { mut resources }) in containers.into_iter().flatten().enumerate() {
            let missing: Vec<_> = requests.iter().filter(|(resource, _)| !is_set(&resources, resource)).collect();
            if missing.is_empty() {
                continue;
            }
            for (resource, amount) in missing {
                resources["requests"][resource] = json!(amount);
            }
            patch.push(json!({"op": "add", "path": format!("/spec/{list}/{index}/resources"), "value": resources}));
        }
    }
    Ok(if patch.is_empty() { Verdict::allow() } else { Verdict::allow().with_patch(patch.into()) })
}

/// A limit without a request is the request too.
fn is_set(resources: &Value, resource: &str) -> bool {
    ["requests", "limits"].into_iter().any(|side| !resources[side][resource].is_null())
}
