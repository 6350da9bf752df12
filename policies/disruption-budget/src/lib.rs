//! A PodDisruptionBudget for each Deployment or StatefulSet that has none. It always lets a node be drained.

use witgate_sdk::prelude::*;

/// Marks the budgets that this template generates.
const MARK: (&str, &str) = ("app.kubernetes.io/managed-by", "witgate-disruption-budget");

#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// How many Pods may be down at once: 1 or more, or a percentage such as `25%`, which is rounded up.
    #[schemars(extend("type" = ["integer", "string"], "minimum" = 1, "pattern" = "^([1-9][0-9]?|100)%$"))]
    max_unavailable: Value,
    /// A workload with fewer replicas gets no budget.
    min_replicas: u32,
}

impl Default for Parameters {
    fn default() -> Self {
        Self { max_unavailable: json!(1), min_replicas: 2 }
    }
}

template!(
    render,
    About::new("A PodDisruptionBudget for each workload")
        .kind("apps", "Deployment")
        .kind("apps", "StatefulSet")
        .reads("policy", "PodDisruptionBudget")
);

fn render(subject: &Subject, Parameters { max_unavailable, min_replicas }: Parameters) -> Result<Vec<Value>> {
    let workload: Value = subject.object()?;
    let (kind, spec) = (workload["kind"].as_str().unwrap_or_default(), &workload["spec"]);
    // An empty selector would cover every Pod of the namespace.
    if is_empty(&spec["selector"]["matchLabels"]) && is_empty(&spec["selector"]["matchExpressions"]) {
        return Err(format!("{kind} {} has no spec.selector; set forEach to a kind of workload", subject.name()).into());
    }
    if spec["replicas"].as_u64().unwrap_or(1) < min_replicas.into() {
        return Ok(Vec::new());
    }
    // Kubernetes refuses to evict a Pod that two budgets cover.
    let others = Lookup::new("policy/v1", "PodDisruptionBudget")
        .namespace(&subject.metadata().namespace)
        .selector(format!("{}!={}", MARK.0, MARK.1));
    let labels = &spec["template"]["metadata"]["labels"];
    if subject.cluster().list::<Value>(others)?.iter().any(|other| selects(&other["spec"]["selector"], labels)) {
        return Ok(Vec::new());
    }
    Ok(vec![json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": format!("{}-{}", subject.name(), kind.to_ascii_lowercase()), "labels": {MARK.0: MARK.1}},
        "spec": {
            "maxUnavailable": max_unavailable,
            "selector": spec["selector"],
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    })])
}

fn is_empty(terms: &Value) -> bool {
    terms.as_object().is_none_or(|terms| terms.is_empty()) && terms.as_array().is_none_or(Vec::is_empty)
}

/// A budget without a selector covers no Pod, and one with an empty selector covers all.
fn selects(selector: &Value, labels: &Value) -> bool {
    let holds = |term: &Value| {
        let label = &labels[term["key"].as_str().unwrap_or_default()];
        let is_listed = term["values"].as_array().is_some_and(|values| values.contains(label));
        match term["operator"].as_str() {
            Some("In") => is_listed,
            Some("NotIn") => !is_listed,
            Some("Exists") => !label.is_null(),
            _ => label.is_null(),
        }
    };
    selector.is_object()
        && selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && selector["matchExpressions"].as_array().into_iter().flatten().all(holds)
}
