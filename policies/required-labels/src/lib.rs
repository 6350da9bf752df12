//! Objects, and the Pods that they make, carry the listed labels.

use witgate_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// The labels that must be set.
    #[schemars(length(min = 1))]
    labels: Vec<Label>,
    /// Judge only a workload's own labels, and neither its templates nor the ReplicaSets, Jobs and Pods made of them.
    #[serde(default)]
    ignore_templates: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Label {
    #[schemars(pattern(r"^([a-z0-9.-]+/)?[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$"))]
    key: String,
    /// The values that it may have. By default, any but the empty one.
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Option<Metadata>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    labels: Value,
    owner_references: Value,
}

impl Metadata {
    fn is_made_by_workload(&self) -> bool {
        self.owner_references.as_array().into_iter().flatten().any(|owner| {
            let is_workload = matches!(owner["apiVersion"].as_str(), Some("apps/v1" | "batch/v1"));
            owner["controller"] == true && (is_workload || owner["kind"] == "ReplicationController")
        })
    }
}

policy!(review, About::new("Objects carry the listed labels").workloads());

fn review(request: &Request, Parameters { labels, ignore_templates }: Parameters) -> Result<Verdict> {
    // No label can be set through a subresource, so a refusal would only keep an older Pod from being debugged.
    if !request.changes_pods()? || !request.subresource().is_empty() {
        return Ok(Verdict::allow());
    }
    let kind = request.kind();
    let metadata = request.object::<Object>()?.metadata.unwrap_or_default();
    if ignore_templates && matches!(kind, "Pod" | "ReplicaSet" | "Job") && metadata.is_made_by_workload() {
        return Ok(Verdict::allow());
    }
    let template = if kind == "Pod" { None } else { request.pod_template::<Object>()? };
    let of_pods = template.map(|pods| pods.metadata.unwrap_or_default().labels);
    // These are given their Pods' labels if they have none at all, though not yet in a file or a CronJob.
    let inherits = matches!(kind, "Job" | "ReplicationController") && is_empty(&metadata.labels);
    let mut places = match of_pods {
        Some(of_pods) if inherits => vec![("", of_pods)],
        Some(of_pods) if !ignore_templates => vec![("", metadata.labels), (" in the Pod template", of_pods)],
        _ => vec![("", metadata.labels)],
    };
    if !ignore_templates && kind == "CronJob" {
        let of_jobs = request.object::<Value>()?["spec"]["jobTemplate"]["metadata"]["labels"].clone();
        if !is_empty(&of_jobs) {
            places.push((" in the Job template", of_jobs));
        }
    }
    let faults = places.iter().flat_map(|(place, set)| labels.iter().filter_map(move |label| label.fault(place, set)));
    Ok(faults.collect())
}

fn is_empty(labels: &Value) -> bool {
    labels.as_object().is_none_or(|labels| labels.is_empty())
}

impl Label {
    fn fault(&self, place: &str, labels: &Value) -> Option<String> {
        let Self { key, values } = self;
        let choices = || if values.is_empty() { String::new() } else { format!("; use one of {}", values.join(", ")) };
        let problem = match labels[key].as_str() {
            Some(value) if values.iter().any(|allowed| allowed == value) => return None,
            None if labels[key].is_null() => "is missing".into(),
            None => format!("is {}, which is not text", labels[key]),
            Some("") => "is empty".into(),
            Some(_) if values.is_empty() => return None,
            Some(value) => format!("may not be {value}"),
        };
        Some(format!("the label {key}{place} {problem}{}", choices()))
    }
}
