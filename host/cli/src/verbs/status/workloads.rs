//! The workloads that cannot make their Pods because of witgate. Kubernetes' controllers say so in Events, so this needs
//! no replica and no right to write.

use futures::{StreamExt, stream};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Event;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
    core::GroupVersion,
};
use serde_json::{Value, json};
use witgate_api::model::Id;
use witgate_controller::audit::WORKLOAD_KINDS;
use witgate_semantics::{
    kubernetes::{items, text},
    names::is_subdomain,
};

use super::{Item, Trouble, controller::without_url};

/// The Events that tell of a refusal, and then those that tell that it is over where the workload's status cannot.
const EVENTS: [&str; 4] = [
    "reason=FailedCreate",
    "reason=ReplicaSetCreateError",
    "reason=SuccessfulCreate,involvedObject.kind=CronJob",
    "reason=SuccessfulCreate,involvedObject.kind=DaemonSet",
];
const READS_AT_ONCE: usize = 8;

pub(super) async fn with_refused_pods(client: &Client, namespace: &str) -> kube::Result<Vec<Item>> {
    let (api, mut events) = (Api::<Event>::namespaced(client.clone(), namespace), Vec::new());
    for fields in EVENTS {
        events.extend(api.list(&ListParams::default().fields(fields)).await?);
    }
    let newest_first = events.iter().sorted_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0)).rev();
    let latest = newest_first.unique_by(|event| &event.involved_object.uid);
    let found = stream::iter(latest).map(|event| item_of(client, namespace, event)).buffered(READS_AT_ONCE);
    Ok(found.collect::<Vec<_>>().await.into_iter().flatten().unique_by(|item| item.id.clone()).collect())
}

/// None if the Event is not about witgate, or if the workload has got its Pods since.
async fn item_of(client: &Client, namespace: &str, event: &Event) -> Option<Item> {
    let (reason, message) = cause_in(event.message.as_deref()?)?;
    let about = &event.involved_object;
    let mut kind = about.kind.as_deref().filter(|kind| WORKLOAD_KINDS.iter().any(|(_, known)| known == kind))?;
    let mut name = about.name.as_deref()?;
    let resource = ApiResource::from_gvk(&about.api_version.as_ref()?.parse::<GroupVersion>().ok()?.with_kind(kind));
    // Anyone in the namespace can write an Event, and its names become a path.
    if !matches!(resource.api_version.as_str(), "v1" | "apps/v1" | "batch/v1") || !is_subdomain(name) {
        return None;
    }
    let workload = match Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource).get_opt(name).await
    {
        Ok(found) => {
            json!(found.filter(|found| found.metadata.uid == about.uid && lacks_pods(kind, &json!(found), event))?)
        }
        // The Event alone is then the best that is known.
        Err(_) => Value::Null,
    };
    if let Some(owner) = items(&workload["metadata"]["ownerReferences"]).find(|owner| owner["controller"] == true) {
        (kind, name) = (text(&owner["kind"]), text(&owner["name"]));
    }
    let id = Id { kind: kind.to_owned(), namespace: Some(namespace.to_owned()), name: name.to_owned() };
    Some(Item::new(Trouble::PodsRefused, id, reason.to_owned(), message.to_owned()))
}

/// The reason and the message, if one of witgate's webhooks is the cause.
fn cause_in(message: &str) -> Option<(&'static str, &str)> {
    if let Some((_, denial)) = message.split_once(".witgate.dev\" denied the request: ") {
        return Some(("Denied", denial));
    }
    let (_, cause) = message.split_once("failed calling webhook ")?.1.split_once(".witgate.dev\": ")?;
    Some(("NoAnswer", without_url(cause)))
}

fn lacks_pods(kind: &str, workload: &Value, refusal: &Event) -> bool {
    let (spec, status) = (&workload["spec"], &workload["status"]);
    let count = |value: &Value| value.as_i64().unwrap_or(0);
    match kind {
        "CronJob" => {
            let scheduled = text(&status["lastScheduleTime"]).parse().ok();
            spec["suspend"] != true && scheduled <= refusal.last_timestamp.as_ref().map(|time| time.0)
        }
        "DaemonSet" => {
            // With a surge, the old Pods stay while the new ones are refused.
            let is_rolled = spec["updateStrategy"]["type"] != "OnDelete";
            let present = if is_rolled { "updatedNumberScheduled" } else { "currentNumberScheduled" };
            count(&status[present]) < count(&status["desiredNumberScheduled"])
        }
        "Deployment" => {
            // Without a progress deadline it gets no condition.
            items(&status["conditions"]).any(|condition| condition["reason"] == "ReplicaSetCreateError")
                || count(&status["observedGeneration"]) < count(&workload["metadata"]["generation"])
        }
        "Job" => {
            let left = spec["completions"].as_i64().map_or(i64::MAX, |all| all - count(&status["succeeded"]));
            // A Job's conditions say that it has ended or is suspended.
            items(&status["conditions"]).all(|condition| condition["status"] != "True")
                && count(&status["active"]) < count(&spec["parallelism"]).min(left)
        }
        _ => count(&status["replicas"]) < count(&spec["replicas"]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_witgates_webhooks_are_a_cause_and_their_password_is_not_shown() {
        let failed = |webhook: &str| {
            format!(
                "Error creating: Internal error occurred: failed calling webhook \"{webhook}\": failed to call webhook: \
                 Post \"https://witgate.witgate-system.svc/password/validate\": connection refused"
            )
        };
        assert_eq!(cause_in(&failed("cluster-deny.validate.witgate.dev")), Some(("NoAnswer", "connection refused")));
        assert_eq!(cause_in(&failed("example.com")), None);
        assert_eq!(cause_in("Error creating: pods \"web\" is forbidden: exceeded quota"), None);
    }
}
