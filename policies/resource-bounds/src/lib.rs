//! Containers set their requests and limits, and those lie within bounds.

mod pod;

use std::collections::BTreeMap;

use pod::{Pod, Side};
use witgate_sdk::{Quantity, prelude::*};

#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// What each container must request, by resource. By default, any amount of `cpu` and `memory`.
    requests: BTreeMap<String, Bounds>,
    /// The limits that each container must have, by resource. By default, any limit on `memory`.
    limits: BTreeMap<String, Bounds>,
    /// How many times its request a container's limit may be, by resource.
    max_limit_ratio: BTreeMap<String, Quantity>,
    /// The most that a whole Pod may request, by resource.
    max_pod_requests: BTreeMap<String, Quantity>,
    /// The highest limits that a whole Pod may have, by resource.
    max_pod_limits: BTreeMap<String, Quantity>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Bounds {
    min: Option<Quantity>,
    max: Option<Quantity>,
    /// It may be left out, and is bounded only if it is set.
    optional: bool,
}

impl Default for Parameters {
    fn default() -> Self {
        let any = |names: &[&str]| {
            let mut bounds = BTreeMap::new();
            bounds.extend(names.iter().map(|name| (name.to_string(), Bounds::default())));
            bounds
        };
        Self {
            requests: any(&["cpu", "memory"]),
            limits: any(&["memory"]),
            max_limit_ratio: BTreeMap::new(),
            max_pod_requests: BTreeMap::new(),
            max_pod_limits: BTreeMap::new(),
        }
    }
}

policy!(review, About::new("Requests and limits are set and within bounds").workloads());

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    // An ephemeral container has no resources, and cannot change the others'.
    let is_judged = request.changes_pods()? && request.subresource() != "ephemeralcontainers";
    let pod: Option<Pod> = if is_judged { request.pod_spec()? } else { None };
    let Some(pod) = pod else { return Ok(Verdict::allow()) };
    let mut faults = Vec::new();
    for (side, each, whole) in [
        (Side::Request, &parameters.requests, &parameters.max_pod_requests),
        (Side::Limit, &parameters.limits, &parameters.max_pod_limits),
    ] {
        for (resource, bounds) in each {
            for (name, amount) in pod.amounts(side, resource) {
                if let Some(fault) = bounds.fault(amount) {
                    faults.push(format!("container {name}: the {resource} {side} {fault}"));
                }
            }
        }
        for (resource, max) in whole {
            let bounds = Bounds { min: None, max: Some(*max), optional: side == Side::Request };
            if let Some(fault) = bounds.fault(pod.total(side, resource)) {
                faults.push(format!("the Pod's {resource} {side} {fault}"));
            }
        }
    }
    for (resource, ratio) in &parameters.max_limit_ratio {
        for ((name, request), (_, limit)) in
            pod.amounts(Side::Request, resource).zip(pod.amounts(Side::Limit, resource))
        {
            if let Some(fault) = ratio_fault(request, limit, *ratio) {
                faults.push(format!("container {name}: the {resource} {fault}"));
            }
        }
    }
    Ok(faults.into_iter().collect())
}

impl Bounds {
    fn fault(&self, amount: Option<Quantity>) -> Option<String> {
        match (amount, self.min, self.max) {
            (None, ..) => (!self.optional).then(|| "is not set".into()),
            (Some(amount), Some(min), _) if amount < min => Some(format!("of {amount} is below the minimum of {min}")),
            (Some(amount), _, Some(max)) if amount > max => Some(format!("of {amount} is above the maximum of {max}")),
            _ => None,
        }
    }
}

fn ratio_fault(request: Option<Quantity>, limit: Option<Quantity>, ratio: Quantity) -> Option<String> {
    const ONE: i128 = 1_000_000_000;
    let Some((request, limit)) = request.zip(limit) else {
        return Some("request and limit must both be set, since their ratio is bounded".into());
    };
    let is_over = limit.nanos().saturating_mul(ONE) > request.nanos().saturating_mul(ratio.nanos());
    is_over.then(|| {
        let decimal = format!("{}.{:09}", ratio.nanos() / ONE, ratio.nanos() % ONE);
        let times = decimal.trim_end_matches('0').trim_end_matches('.');
        format!("limit of {limit} is more than {times} times the request of {request}")
    })
}
