//! Which built-in controller makes which objects, and whether an object is what its owner would have made.

use serde_json::{Map, Value, json};

use super::{items, text, type_of};

/// As whom all controllers act where they have no ServiceAccounts of their own.
pub const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";
/// What a controller's name follows in its user name.
pub const CONTROLLER_PREFIX: &str = "system:serviceaccount:kube-system:";

/// The labels that controllers and the API server add to a template.
const ADDED_LABELS: [&str; 5] = [
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
    "controller-uid",
    "job-name",
    "pod-template-hash",
];

/// Whether `user` is the built-in controller with this ServiceAccount.
pub fn is_controller(user: &str, controller: &str) -> bool {
    user == CONTROLLER_MANAGER || user.strip_prefix(CONTROLLER_PREFIX) == Some(controller)
}

/// The `userInfo` of the requests of the built-in controller with this ServiceAccount.
pub fn controller_user(controller: &str) -> Value {
    let groups = ["system:serviceaccounts", "system:serviceaccounts:kube-system", "system:authenticated"];
    json!({"username": format!("{CONTROLLER_PREFIX}{controller}"), "groups": groups})
}

/// The reference to a built-in workload that makes objects of this kind, and the name of that workload's controller.
pub fn owner_of(object: &Value) -> Option<(&Value, &'static str)> {
    let reference = items(&object["metadata"]["ownerReferences"]).find(|reference| reference["controller"] == true)?;
    Some((reference, controller_of(reference, object)?))
}

/// The controller that makes objects like `child` for owners like `owner`, which may be an `ownerReference`.
///
/// A StatefulSet's claims are left out, since their templates can hold any `ownerReference`.
pub fn controller_of(owner: &Value, child: &Value) -> Option<&'static str> {
    Some(match (type_of(owner), type_of(child)) {
        (("apps", "Deployment"), ("apps", "ReplicaSet")) => "deployment-controller",
        (("apps", "ReplicaSet"), ("", "Pod")) => "replicaset-controller",
        (("", "ReplicationController"), ("", "Pod")) => "replication-controller",
        (("apps", "StatefulSet"), ("", "Pod") | ("apps", "ControllerRevision")) => "statefulset-controller",
        (("apps", "DaemonSet"), ("", "Pod") | ("apps", "ControllerRevision")) => "daemon-set-controller",
        (("batch", "CronJob"), ("batch", "Job")) => "cronjob-controller",
        (("batch", "Job"), ("", "Pod")) => "job-controller",
        _ => return None,
    })
}

/// Whether workloads make objects of this kind: it is a child in [`controller_of`].
pub fn is_part_of_workload(group: &str, kind: &str) -> bool {
    matches!((group, kind), ("", "Pod") | ("apps", "ReplicaSet" | "ControllerRevision") | ("batch", "Job"))
}

/// Whether `child` has the name and the content that the present template of `owner` gives.
pub fn is_made_of(child: &Value, owner: &Value) -> bool {
    let (name, owner_name) = (text(&child["metadata"]["name"]), text(&owner["metadata"]["name"]));
    let is_named_after = |prefix: &str| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('-'));
    let (made, given) = (&child["spec"], &owner["spec"]);
    match type_of(child).1 {
        "ReplicaSet" | "Job" => is_named_after(owner_name) && pod_template(child) == pod_template(owner),
        "Pod" => {
            let is_generated = text(&child["metadata"]["generateName"]).starts_with(&format!("{owner_name}-"));
            is_generated && runs_the_same(made, &given["template"]["spec"])
        }
        "PersistentVolumeClaim" => items(&given["volumeClaimTemplates"]).any(|template| {
            // The API server may add a default storage class.
            let mut fields = template["spec"].as_object().into_iter().flatten();
            is_named_after(&format!("{}-{owner_name}", text(&template["metadata"]["name"])))
                && fields.all(|(field, value)| made[field] == *value)
        }),
        _ => false,
    }
}

/// Whether a ReplicaSet or a Job has a name that the controller of `owner` would give it.
pub fn has_controllers_name(child: &Value, owner: &Value) -> bool {
    let prefix = format!("{}-", text(&owner["metadata"]["name"]));
    text(&child["metadata"]["name"]).strip_prefix(&prefix).is_some_and(|suffix| match type_of(child).1 {
        "ReplicaSet" => child["spec"]["selector"]["matchLabels"]["pod-template-hash"] == suffix,
        _ => suffix.parse::<u64>().is_ok(),
    })
}

/// A workload's Pod template, in a form that is equal for a Deployment and its ReplicaSet, or a CronJob and its Job.
pub fn pod_template(workload: &Value) -> Value {
    let spec = if type_of(workload).1 == "CronJob" { &workload["spec"]["jobTemplate"] } else { workload };
    let template = &spec["spec"]["template"];
    let labels = template["metadata"]["labels"].as_object().into_iter().flatten();
    let given = labels.filter(|(key, _)| !ADDED_LABELS.contains(&key.as_str()));
    let given: Map<_, _> = given.map(|(key, value)| (key.clone(), value.clone())).collect();
    Value::Array(vec![given.into(), template["metadata"]["annotations"].clone(), template["spec"].clone()])
}

/// The API server and the scheduler add much to a Pod's spec, but nothing to what it runs or with which privileges.
fn runs_the_same(pod: &Value, template: &Value) -> bool {
    let agree = |a: &Value, b: &Value, fields: &[&str]| fields.iter().all(|field| a[field] == b[field]);
    // A policy may pin a Pod's image to a digest, and leave the template as it is.
    let same_image = |of_pod: &Value, of_template: &Value| {
        let unpinned = text(&of_pod["image"]).split_once('@').map(|(name, _)| name);
        of_pod["image"] == of_template["image"] || unpinned == Some(text(&of_template["image"]))
    };
    let same_containers = |list: &str| {
        let mut pairs = items(&pod[list]).zip(items(&template[list]));
        items(&pod[list]).count() == items(&template[list]).count()
            && pairs.all(|(a, b)| agree(a, b, &["name", "command", "args", "securityContext"]) && same_image(a, b))
    };
    let host_paths = |spec: &Value| -> Vec<Value> {
        items(&spec["volumes"]).filter_map(|volume| volume.get("hostPath")).cloned().collect()
    };
    agree(pod, template, &["securityContext", "hostNetwork", "hostPID", "hostIPC"])
        && ["containers", "initContainers", "ephemeralContainers"].into_iter().all(same_containers)
        && host_paths(pod) == host_paths(template)
}
