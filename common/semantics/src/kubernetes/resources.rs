//! What follows from the CPU and memory that a Pod's containers ask for.

use serde_json::{Value, json};

use super::{
    fill_entries, items,
    quantity::{self, Quantity},
};

const COMPUTE: [&str; 2] = ["cpu", "memory"];

/// A Pod with limits of its own requests what its containers do at most at one time, or else its limits.
pub(super) fn fill_pod_requests(spec: &mut Value) {
    let limits = spec["resources"]["limits"].clone();
    if !limits.is_object() {
        return;
    }
    for resource in COMPUTE {
        if let Some(amount) = peak_request(spec, resource).and_then(Quantity::canonical) {
            fill_entries(spec, "resources.requests", &json!({resource: amount}));
        }
    }
    fill_entries(spec, "resources.requests", &limits);
}

/// Init containers run one at a time, each beside the sidecars before it. The other containers run beside all sidecars.
fn peak_request(spec: &Value, resource: &str) -> Option<Quantity> {
    let request = |container: &Value| quantity::read(&container["resources"]["requests"][resource]);
    let add = |sum: Option<Quantity>, more: Option<Quantity>| sum.into_iter().chain(more).reduce(Quantity::plus);
    let (mut running, mut peaks) = (None, Vec::new());
    for container in items(&spec["initContainers"]) {
        if container["restartPolicy"] == "Always" {
            running = add(running, request(container));
        } else {
            peaks.extend(add(running, request(container)));
        }
    }
    peaks.extend(items(&spec["containers"]).map(request).fold(running, add));
    peaks.into_iter().max_by_key(|peak| peak.thousandths)
}

pub(super) fn qos_class(spec: &Value) -> &'static str {
    let amounts = |holder: &Value| {
        COMPUTE.map(|resource| {
            let amount = |list| quantity::read(&holder["resources"][list][resource]).map_or(0, |it| it.thousandths);
            (amount("requests"), amount("limits"))
        })
    };
    let mut all = Vec::from(amounts(spec));
    if all.iter().all(|pair| *pair == (0, 0)) {
        all = items(&spec["initContainers"]).chain(items(&spec["containers"])).flat_map(amounts).collect();
    }
    if all.iter().all(|pair| *pair == (0, 0)) {
        "BestEffort"
    } else if all.iter().all(|(request, limit)| request == limit && *limit > 0) {
        "Guaranteed"
    } else {
        "Burstable"
    }
}
