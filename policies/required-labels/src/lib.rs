//! Objects, and the Pods that they make, carry the listed labels.

use witgate_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// The labels that must be set.
    #[schemars(length(min = 1))]
    labels: Vec<Label>,
    /// Judge only a workload's own labels, and not those that its templates give to Pods and Jobs.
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
#[serde(default)]
struct Metadata {
    labels: Value,
}

impl Object {
    fn into_labels(self) -> Value {
        self.metadata.unwrap_or_default().labels
    }
}

policy!(review, About::new("Objects carry the listed labels").workloads());

fn review(request: &Request, Parameters { labels, ignore_templates }: Parameters) -> Result<Verdict> {
    if !request.changes_pods()? {
        return Ok(Verdict::allow());
    }
    let mut places = vec![("", request.object::<Object>()?.into_labels())];
    if !ignore_templates && request.kind() != "Pod" {
        places.extend(request.pod_template::<Object>()?.map(|pods| (" in the Pod template", pods.into_labels())));
    }
    if !ignore_templates && request.kind() == "CronJob" {
        let of_jobs = request.object::<Value>()?["spec"]["jobTemplate"]["metadata"]["labels"].clone();
        // A Job with no labels at all is given its Pods'.
        if of_jobs.as_object().is_some_and(|labels| !labels.is_empty()) {
            places.push((" in the Job template", of_jobs));
        }
    }
    let faults = places.iter().flat_map(|(place, set)| labels.iter().filter_map(move |label| label.fault(place, set)));
    Ok(faults.collect())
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
