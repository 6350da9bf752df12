//! Adds labels that an object lacks, and leaves alone those that it has.

use std::collections::BTreeMap;

use witgate_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    /// The labels to add, with their values.
    #[schemars(extend(
        "propertyNames" = {"pattern": "^([a-z0-9.-]+/)?[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$"},
        "additionalProperties" = {"type": "string", "maxLength": 63, "pattern": "^([A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?)?$"},
    ))]
    labels: BTreeMap<String, String>,
}

policy!(review, About::new("Adds labels that an object lacks").workloads().mutates());

fn review(request: &Request, Parameters { mut labels }: Parameters) -> Result<Verdict> {
    let present = request.metadata()?.labels;
    labels.retain(|key, _| !present.contains_key(key));
    // A label added to a mere change of scale would have other policies judge an older workload afresh.
    if labels.is_empty() || !request.changes_pods()? {
        return Ok(Verdict::allow());
    }
    request.edit(|object| {
        for (key, value) in labels {
            object["metadata"]["labels"][key] = json!(value);
        }
    })
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    fn labels_after(metadata: Value) -> Value {
        let case = Case::new(json!({"metadata": metadata})).parameters(json!({"labels": {"team": "a", "x.io/y": "1"}}));
        case.review(review).unwrap().object["metadata"]["labels"].take()
    }

    #[test]
    fn an_object_without_labels_gets_them_all() {
        for metadata in [json!({}), json!({"labels": null}), json!(null)] {
            assert_eq!(labels_after(metadata), json!({"team": "a", "x.io/y": "1"}));
        }
    }

    #[test]
    fn a_label_that_is_set_keeps_its_value() {
        assert_eq!(labels_after(json!({"labels": {"team": ""}})), json!({"team": "", "x.io/y": "1"}));
    }
}
