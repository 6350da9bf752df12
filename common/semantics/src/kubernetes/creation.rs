//! What the API server does to a new object after the mutating webhooks, so that only the validating ones see it.

use serde_json::{Value, json};

use super::{
    defaults::{CONTAINERS, empty_status},
    each, fill, fill_entries, items, push, resources, text, type_of,
};

/// Stands for the UID that the API server draws.
pub(super) const UID: &str = "00000000-0000-0000-0000-000000000000";
const APP_ARMOR: &str = "container.apparmor.security.beta.kubernetes.io/";
/// The API server cuts a `generateName` to this, and adds five random letters.
const LONGEST_PREFIX: usize = 58;

pub fn prepare_for_create(object: &mut Value) {
    if !object["metadata"].is_object() {
        return;
    }
    if let (None, Some(prefix)) = (object["metadata"].get("name"), object["metadata"]["generateName"].as_str()) {
        object["metadata"]["name"] = format!("{}xxxxx", &prefix[..prefix.floor_char_boundary(LONGEST_PREFIX)]).into();
    }
    object["metadata"]["uid"] = UID.into();
    if has_generation(object) {
        object["metadata"]["generation"] = 1.into();
    }
    if let Some(status) = empty_status(object) {
        object["status"] = status;
    }
    match type_of(object) {
        ("", "Pod") => pod(object),
        ("", "Namespace") => _ = fill(object, "spec.finalizers", json!(["kubernetes"])),
        ("", "PersistentVolumeClaim") => claim(object),
        ("", "Service") => {
            let addresses = object["spec"].get("clusterIP").map(|address| json!([address]));
            fill(object, "spec.clusterIPs", addresses.into());
        }
        ("apps", "DaemonSet") => each(object, "metadata.annotations", &mut |annotations| {
            if let Some(generation) = annotations.get_mut("deprecated.daemonset.template.generation")
                && *generation == "0"
            {
                *generation = "1".into();
            }
        }),
        ("batch", "Job") if object["spec"]["manualSelector"] != true => job(object),
        _ => {}
    }
}

/// Kubernetes' own groups have no dot, or end in `k8s.io`. Every custom resource has a generation.
fn has_generation(object: &Value) -> bool {
    match type_of(object) {
        ("", kind) => matches!(kind, "Pod" | "PodTemplate" | "ReplicationController"),
        ("apps", kind) => kind != "ControllerRevision",
        ("batch" | "policy" | "networking.k8s.io" | "scheduling.k8s.io" | "gateway.networking.k8s.io", _) => true,
        (group, _) => group.contains('.') && !group.ends_with(".k8s.io"),
    }
}

fn pod(pod: &mut Value) {
    pod["status"] = json!({"phase": "Pending", "qosClass": resources::qos_class(&pod["spec"])});
    if items(&pod["spec"]["schedulingGates"]).next().is_some() {
        pod["status"]["conditions"] = json!([{
            "type": "PodScheduled", "status": "False", "lastProbeTime": null, "reason": "SchedulingGated",
            "message": "Scheduling is blocked due to non-empty scheduling gates",
        }]);
    }
    let labels = pod["metadata"]["labels"].clone();
    for terms in [
        "spec.affinity.podAffinity|podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution.*",
        "spec.affinity.podAffinity|podAntiAffinity.preferredDuringSchedulingIgnoredDuringExecution.*.podAffinityTerm",
        "spec.topologySpreadConstraints.*",
    ] {
        each(pod, terms, &mut |term| select_by_label_keys(term, &labels));
    }
    if pod["spec"]["os"]["name"] != "windows" {
        copy_app_armor_annotations(pod);
    }
}

fn select_by_label_keys(term: &mut Value, labels: &Value) {
    for (keys, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
        for key in items(&term[keys].clone()) {
            if let Some(value) = labels.get(text(key)) {
                let requirement = json!({"key": key, "operator": operator, "values": [value]});
                each(term, "labelSelector", &mut |selector| push(selector, "matchExpressions", requirement.clone()));
            }
        }
    }
}

/// A container gets no profile that the Pod has already.
fn copy_app_armor_annotations(pod: &mut Value) {
    let annotations = pod["metadata"]["annotations"].clone();
    let of_pod = pod["spec"]["securityContext"]["appArmorProfile"].clone();
    each(pod, &format!("spec.{CONTAINERS}"), &mut |container| {
        let profile = match text(&annotations[format!("{APP_ARMOR}{}", text(&container["name"]))]) {
            "unconfined" => json!({"type": "Unconfined"}),
            "runtime/default" => json!({"type": "RuntimeDefault"}),
            other => match other.strip_prefix("localhost/").filter(|name| !name.is_empty() && name.trim() == *name) {
                Some(name) => json!({"type": "Localhost", "localhostProfile": name}),
                None => return,
            },
        };
        if profile != of_pod {
            fill(container, "securityContext.appArmorProfile", profile);
        }
    });
}

/// Each of the two fields for a claim's source is filled from the other.
fn claim(claim: &mut Value) {
    claim["status"] = json!({});
    each(claim, "spec", &mut |spec| {
        let (source, reference) = (spec["dataSource"].clone(), spec["dataSourceRef"].clone());
        fill(spec, "dataSourceRef", source);
        if reference["namespace"].is_null() {
            fill(spec, "dataSource", reference);
        }
    });
}

fn job(job: &mut Value) {
    let name = job["metadata"]["name"].clone();
    let labels = json!({
        "job-name": name, "batch.kubernetes.io/job-name": name,
        "controller-uid": UID, "batch.kubernetes.io/controller-uid": UID,
    });
    each(job, "spec.template", &mut |template| fill_entries(template, "metadata.labels", &labels));
    fill_entries(job, "spec.selector.matchLabels", &json!({"batch.kubernetes.io/controller-uid": UID}));
}
