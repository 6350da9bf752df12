//! A PodDisruptionBudget for each Deployment or StatefulSet that has none.
//!
//! Kubernetes refuses to evict a Pod that two budgets cover, which stops a node's drain. So a workload does without
//! where its budget would overlap another.

use witgate_sdk::prelude::*;

/// Marks the budgets that this template generates.
const MARK: (&str, &str) = ("app.kubernetes.io/managed-by", "witgate-disruption-budget");
/// Holds a label's value that all the Pods of a generated budget have, so that a lookup need not fetch every budget.
const COVERS: &str = "disruption-budget.witgate.dev/covers";
const ANY: &str = "any";
/// Only the Pods of Jobs and DaemonSets have these. Their owners have no scale, so one of them would freeze a budget.
const UNSCALED: [&str; 2] = ["batch.kubernetes.io/job-name", "pod-template-generation"];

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
    let kind = workload["kind"].as_str().unwrap_or_default();
    let spec = &workload["spec"];
    // An empty selector would cover every Pod of the namespace.
    if terms(&spec["selector"]) == 0 {
        return Err(format!("{kind} {} has no spec.selector; set forEach to a kind of workload", subject.name()).into());
    }
    if spec["replicas"].as_u64().unwrap_or(1) < min_replicas.into() {
        return Ok(Vec::new());
    }
    let mut selector = spec["selector"].clone();
    let unscaled = UNSCALED.map(|key| json!({"key": key, "operator": "DoesNotExist"}));
    selector["matchExpressions"] = expressions(&selector).iter().cloned().chain(unscaled).collect();
    let name = format!("{}-{}", subject.name(), kind.to_ascii_lowercase());
    if would_overlap(subject, &name, &selector, &spec["template"]["metadata"]["labels"])? {
        return Ok(Vec::new());
    }
    let labels = json!({MARK.0: MARK.1, COVERS: values(&selector["matchLabels"]).last().unwrap_or(ANY)});
    Ok(vec![json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "labels": labels},
        "spec": {"maxUnavailable": max_unavailable, "selector": selector, "unhealthyPodEvictionPolicy": "AlwaysAllow"},
    })])
}

/// Of two generated budgets the broader stays, and then the first by name, so two never give way to each other.
fn would_overlap(subject: &Subject, name: &str, selector: &Value, pod_labels: &Value) -> Result<bool> {
    let budgets = |labelled: String| {
        let all = Lookup::new("policy/v1", "PodDisruptionBudget").namespace(&subject.metadata().namespace);
        subject.cluster().list::<Value>(all.selector(labelled))
    };
    let near = values(pod_labels).fold(ANY.to_owned(), |list, value| list + "," + value);
    let foreign = budgets(format!("{}!={}", MARK.0, MARK.1));
    let generated = budgets(format!("{COVERS} in ({near})"));
    let overlaps = |other: &Value| {
        let theirs = &other["spec"]["selector"];
        selects(theirs, pod_labels) || theirs["matchLabels"].is_object() && selects(selector, &theirs["matchLabels"])
    };
    let comes_first = |other: &Value| {
        let theirs = &other["spec"]["selector"];
        let their_name = other["metadata"]["name"].as_str().unwrap_or_default();
        their_name != name && selects(theirs, pod_labels) && (terms(theirs), their_name) < (terms(selector), name)
    };
    Ok(foreign?.iter().any(overlaps) || generated?.iter().any(comes_first))
}

fn values(labels: &Value) -> impl Iterator<Item = &str> {
    labels.as_object().into_iter().flatten().filter_map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
}

fn expressions(selector: &Value) -> &[Value] {
    selector["matchExpressions"].as_array().map_or(&[], Vec::as_slice)
}

fn terms(selector: &Value) -> usize {
    selector["matchLabels"].as_object().map_or(0, |labels| labels.len()) + expressions(selector).len()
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
        && expressions(selector).iter().all(holds)
}
