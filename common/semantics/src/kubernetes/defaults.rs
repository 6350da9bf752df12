//! The defaults of the kinds that charts mostly hold.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};

use super::{each, fill, fill_entries, items, resources, text, type_of, typed};

pub(super) const CONTAINERS: &str = "initContainers|containers.*";
/// `0644`.
pub(super) const FILE_MODE: u32 = 420;
pub(super) const PREEMPTS: &str = "PreemptLowerPriority";
const RBAC: &str = "rbac.authorization.k8s.io";

/// Nothing in these fields has a default, and no default follows from them.
const WITHOUT_DEFAULTS: [&str; 7] =
    ["annotations", "image", "labels", "nodeSelector", "requests", "securityContext", "tolerations"];

/// Whether an object that has its defaults is sure to need no more once `value` is set at this JSON Pointer. It is true
/// of the commonest patches, and far quicker to tell than [`fill_defaults`] is to run.
pub fn needs_no_defaults(pointer: &str, value: &Value) -> bool {
    let mut written = value.clone();
    for name in pointer.rsplit('/') {
        written = Value::Object(Map::from_iter([(name.to_owned(), written)]));
        if WITHOUT_DEFAULTS.contains(&name) {
            let mut decoded = written.clone();
            typed::decode(&mut decoded);
            return decoded == written;
        }
    }
    false
}

/// Of any other kind, only the metadata is touched.
pub fn fill_defaults(object: &mut Value) {
    let of_kind: fn(&mut Value) = match type_of(object) {
        ("", "Pod") => pod,
        ("", "ReplicationController") => replication_controller,
        ("", "Service") => service,
        ("", "PersistentVolumeClaim") => claim,
        ("", "PersistentVolume") => persistent_volume,
        ("", "PodTemplate") => |object| each(object, "template", &mut pod_template),
        ("", "Endpoints") => |object| give(object, "subsets.*.ports.*", json!({"protocol": "TCP"})),
        ("", "LimitRange") => |range| each(range, "spec.limits.*", &mut limit_range_item),
        ("", "Namespace") => namespace,
        ("", "Secret") => secret,
        ("", "ConfigMap" | "ResourceQuota" | "ServiceAccount") | ("networking.k8s.io", "Ingress") => |_| {},
        ("policy", "PodDisruptionBudget") => |_| {},
        // Its `overhead` holds a map of quantities, where a Pod's is one.
        ("node.k8s.io", "RuntimeClass") => |class| each(class, "overhead", &mut typed::decode),
        ("networking.k8s.io", "NetworkPolicy") => network_policy,
        ("apps", "Deployment") => deployment,
        ("apps", "ReplicaSet") => |set| workload(set, json!({"replicas": 1})),
        ("apps", "StatefulSet") => stateful_set,
        ("apps", "DaemonSet") => daemon_set,
        ("batch", "Job") => job,
        ("batch", "CronJob") => cron_job,
        ("autoscaling", "HorizontalPodAutoscaler") if object["apiVersion"] == "autoscaling/v2" => autoscaler,
        ("rbac.authorization.k8s.io", "RoleBinding" | "ClusterRoleBinding") => role_binding,
        ("scheduling.k8s.io", "PriorityClass") => |class| give(class, "", json!({"preemptionPolicy": PREEMPTS})),
        ("storage.k8s.io", "StorageClass") => storage_class,
        _ => return each(object, "metadata", &mut typed::decode),
    };
    typed::decode(object);
    of_kind(object);
    if let Some(status) = empty_status(object) {
        fill(object, "status", json!({}));
        fill_entries(object, "status", &status);
    }
}

/// The status of a new object, with the fields that the API server never leaves out. None for other kinds.
pub(super) fn empty_status(object: &Value) -> Option<Value> {
    Some(match type_of(object) {
        ("", "Pod" | "ResourceQuota") | ("apps", "Deployment") | ("batch", "Job" | "CronJob") => json!({}),
        ("", "ReplicationController") | ("apps", "ReplicaSet") => json!({"replicas": 0}),
        ("", "Service") | ("networking.k8s.io", "Ingress") => json!({"loadBalancer": {}}),
        ("", "PersistentVolume" | "PersistentVolumeClaim") => json!({"phase": "Pending"}),
        ("", "Namespace") => json!({"phase": "Active"}),
        ("apps", "StatefulSet") => json!({"replicas": 0, "availableReplicas": 0}),
        ("apps", "DaemonSet") => {
            json!({"currentNumberScheduled": 0, "numberMisscheduled": 0, "desiredNumberScheduled": 0, "numberReady": 0})
        }
        ("autoscaling", "HorizontalPodAutoscaler") if object["apiVersion"] == "autoscaling/v2" => {
            json!({"desiredReplicas": 0, "currentMetrics": null})
        }
        ("policy", "PodDisruptionBudget") => {
            json!({"disruptionsAllowed": 0, "currentHealthy": 0, "desiredHealthy": 0, "expectedPods": 0})
        }
        _ => return None,
    })
}

/// Gives all that exists at `path` the `defaults` that it lacks. Their keys are paths too.
fn give(object: &mut Value, path: &str, defaults: Value) {
    each(object, path, &mut |found| {
        for (field, default) in defaults.as_object().into_iter().flatten() {
            fill(found, field, default.clone());
        }
    });
}

fn pod(pod: &mut Value) {
    give(pod, "", json!({"spec.enableServiceLinks": true}));
    each(pod, "spec", &mut |spec| {
        pod_spec(spec);
        let on_host = spec["hostNetwork"] == true;
        each(spec, CONTAINERS, &mut |container| {
            let limits = container["resources"]["limits"].clone();
            fill_entries(container, "resources.requests", &limits);
            if on_host {
                each(container, "ports.*", &mut |port| give(port, "", json!({"hostPort": port["containerPort"]})));
            }
        });
        resources::fill_pod_requests(spec);
    });
}

fn pod_template(template: &mut Value) {
    fill(template, "metadata", json!({}));
    each(template, "spec", &mut pod_spec);
}

fn pod_spec(spec: &mut Value) {
    if let Some(account) = spec.get("serviceAccountName").or(spec.get("serviceAccount")).cloned() {
        (spec["serviceAccountName"], spec["serviceAccount"]) = (account.clone(), account);
    }
    give(spec, "", json!({"dnsPolicy": "ClusterFirst", "restartPolicy": "Always", "securityContext": {}}));
    give(spec, "", json!({"schedulerName": "default-scheduler", "terminationGracePeriodSeconds": 30}));
    each(spec, CONTAINERS, &mut container);
    each(spec, "volumes.*", &mut volume);
}

fn container(container: &mut Value) {
    give(container, "", json!({"imagePullPolicy": pull_policy(text(&container["image"])), "resources": {}}));
    give(container, "", json!({"terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}));
    give(container, "ports.*", json!({"protocol": "TCP"}));
    each(container, "env.*.valueFrom", &mut field_reference);
    each(container, "livenessProbe|readinessProbe|startupProbe", &mut |probe| {
        give(
            probe,
            "",
            json!({"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3}),
        );
        each(probe, "httpGet", &mut http_request);
        give(probe, "grpc", json!({"service": ""}));
    });
    each(container, "lifecycle.postStart|preStop.httpGet", &mut http_request);
}

fn http_request(request: &mut Value) {
    give(request, "", json!({"path": "/", "scheme": "HTTP"}));
    give(request, "httpHeaders.*", json!({"value": ""}));
}

fn pull_policy(image: &str) -> &'static str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let tag = name.rsplit_once(':').map(|(_, tag)| tag).filter(|tag| !tag.contains('/'));
    if tag == Some("latest") || tag.is_none() && digest.is_empty() { "Always" } else { "IfNotPresent" }
}

fn field_reference(source: &mut Value) {
    give(source, "fieldRef", json!({"apiVersion": "v1"}));
    give(source, "resourceFieldRef", json!({"divisor": "0"}));
}

fn volume(volume: &mut Value) {
    if volume.as_object().is_some_and(|fields| fields.keys().all(|field| field == "name")) {
        fill(volume, "emptyDir", json!({}));
    }
    give(volume, "secret|configMap|downwardAPI|projected", json!({"defaultMode": FILE_MODE}));
    storage(volume);
    give(volume, "projected.sources.*.serviceAccountToken", json!({"expirationSeconds": 3600}));
    give(volume, "ephemeral.volumeClaimTemplate", json!({"metadata": {}, "spec.volumeMode": "Filesystem"}));
    each(volume, "downwardAPI.items.*", &mut field_reference);
    each(volume, "projected.sources.*.downwardAPI.items.*", &mut field_reference);
}

/// The sources that a Pod's volume and a PersistentVolume share.
fn storage(source: &mut Value) {
    give(source, "hostPath", json!({"type": ""}));
    give(source, "iscsi", json!({"iscsiInterface": "default"}));
    give(source, "rbd", json!({"pool": "rbd", "user": "admin", "keyring": "/etc/ceph/keyring"}));
    give(source, "scaleIO", json!({"storageMode": "ThinProvisioned", "fsType": "xfs"}));
    give(
        source,
        "azureDisk",
        json!({"cachingMode": "ReadWrite", "fsType": "ext4", "kind": "Shared", "readOnly": false}),
    );
}

fn workload(object: &mut Value, defaults: Value) {
    give(object, "spec", defaults);
    each(object, "spec.template", &mut pod_template);
}

fn replication_controller(object: &mut Value) {
    let labels = object["spec"]["template"]["metadata"]["labels"].clone();
    give(object, "metadata", json!({"labels": labels}));
    workload(object, json!({"replicas": 1, "selector": labels}));
}

fn deployment(object: &mut Value) {
    workload(object, json!({"replicas": 1, "revisionHistoryLimit": 10, "progressDeadlineSeconds": 600}));
    strategy(object, "spec.strategy", json!({"maxUnavailable": "25%", "maxSurge": "25%"}));
}

fn daemon_set(object: &mut Value) {
    workload(object, json!({"revisionHistoryLimit": 10}));
    fill_entries(object, "metadata.annotations", &json!({"deprecated.daemonset.template.generation": "0"}));
    strategy(object, "spec.updateStrategy", json!({"maxUnavailable": 1, "maxSurge": 0}));
}

fn stateful_set(object: &mut Value) {
    workload(object, json!({"replicas": 1, "revisionHistoryLimit": 10, "podManagementPolicy": "OrderedReady"}));
    give(object, "spec", json!({"serviceName": ""}));
    let retention = json!({"whenDeleted": "Retain", "whenScaled": "Retain"});
    fill_entries(object, "spec.persistentVolumeClaimRetentionPolicy", &retention);
    let given = &object["spec"]["updateStrategy"];
    if given["type"].is_null() || given["rollingUpdate"].is_object() {
        strategy(object, "spec.updateStrategy", json!({"partition": 0}));
    }
    each(object, "spec.volumeClaimTemplates.*", &mut |template| {
        give(template, "", json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim"}));
        claim(template);
    });
}

fn strategy(object: &mut Value, path: &str, rolling: Value) {
    let Some(strategy) = fill(object, path, json!({})) else { return };
    if fill(strategy, "type", "RollingUpdate".into()).is_some_and(|kind| kind == "RollingUpdate") {
        fill_entries(strategy, "rollingUpdate", &rolling);
    }
}

fn job(object: &mut Value) {
    let spec = &object["spec"];
    let defaults = json!({
        "completions": spec["parallelism"].is_null().then_some(1),
        "parallelism": 1,
        "backoffLimit": if spec["backoffLimitPerIndex"].is_null() { 6 } else { i32::MAX },
        "podReplacementPolicy": if spec["podFailurePolicy"].is_null() { "TerminatingOrFailed" } else { "Failed" },
        "completionMode": "NonIndexed",
        "manualSelector": false,
        "suspend": false,
    });
    give(object, "metadata", json!({"labels": object["spec"]["template"]["metadata"]["labels"]}));
    give(object, "spec.podFailurePolicy.rules.*.onPodConditions.*", json!({"status": "True"}));
    workload(object, defaults);
}

fn cron_job(object: &mut Value) {
    give(object, "spec", json!({"concurrencyPolicy": "Allow", "suspend": false, "jobTemplate.metadata": {}}));
    give(object, "spec", json!({"successfulJobsHistoryLimit": 3, "failedJobsHistoryLimit": 1}));
    each(object, "spec.jobTemplate", &mut |template| workload(template, json!({})));
}

fn service(object: &mut Value) {
    give(object, "", json!({"spec.type": "ClusterIP", "spec.sessionAffinity": "None"}));
    each(object, "spec", &mut |spec| {
        if spec["sessionAffinity"] == "None" {
            spec.as_object_mut().map(|fields| fields.remove("sessionAffinityConfig"));
        }
        let is_external = spec["type"] == "NodePort"
            || spec["type"] == "LoadBalancer"
            || spec["type"] == "ClusterIP" && spec["externalIPs"].is_array();
        let defaults = json!({
            "externalTrafficPolicy": is_external.then_some("Cluster"),
            "internalTrafficPolicy": (spec["type"] != "ExternalName").then_some("Cluster"),
            "allocateLoadBalancerNodePorts": (spec["type"] == "LoadBalancer").then_some(true),
            "sessionAffinityConfig.clientIP.timeoutSeconds": (spec["sessionAffinity"] == "ClientIP").then_some(10_800),
        });
        give(spec, "", defaults);
        each(spec, "ports.*", &mut |port| give(port, "", json!({"protocol": "TCP", "targetPort": port["port"]})));
    });
}

fn claim(object: &mut Value) {
    give(object, "", json!({"spec.volumeMode": "Filesystem", "status.phase": "Pending"}));
    each(object, "spec.dataSource|dataSourceRef", &mut |source| {
        source.as_object_mut().map(|fields| fields.entry("apiGroup").or_insert(Value::Null));
    });
}

fn persistent_volume(object: &mut Value) {
    give(object, "spec", json!({"persistentVolumeReclaimPolicy": "Retain", "volumeMode": "Filesystem"}));
    each(object, "spec", &mut storage);
}

fn storage_class(class: &mut Value) {
    give(class, "", json!({"reclaimPolicy": "Delete", "volumeBindingMode": "Immediate"}));
}

fn autoscaler(object: &mut Value) {
    let cpu = json!({"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80}});
    give(object, "spec", json!({"minReplicas": 1, "metrics": [{"type": "Resource", "resource": cpu}]}));
}

fn role_binding(binding: &mut Value) {
    give(binding, "roleRef", json!({"apiGroup": RBAC}));
    each(binding, "subjects.*", &mut |subject| {
        if subject["kind"] == "User" || subject["kind"] == "Group" {
            fill(subject, "apiGroup", RBAC.into());
        }
    });
}

fn limit_range_item(item: &mut Value) {
    for (field, fallback) in [("default", "max"), ("defaultRequest", "default"), ("defaultRequest", "min")] {
        if item["type"] == "Container" {
            let amounts = item[fallback].clone();
            fill_entries(item, field, &amounts);
        }
    }
}

fn namespace(object: &mut Value) {
    fill(object, "spec", json!({}));
    if let Some(name) = object["metadata"].get("name").cloned()
        && let Some(Value::Object(labels)) = fill(object, "metadata.labels", json!({}))
    {
        labels.insert(crate::NAMESPACE_NAME_LABEL.to_owned(), name);
    }
}

fn secret(object: &mut Value) {
    fill(object, "type", "Opaque".into());
    let Some(Value::Object(plain)) = object.as_object_mut().and_then(|fields| fields.remove("stringData")) else {
        return;
    };
    if let Some(Value::Object(data)) = fill(object, "data", json!({})) {
        data.extend(plain.into_iter().map(|(key, value)| (key, BASE64_STANDARD.encode(text(&value)).into())));
    }
}

fn network_policy(object: &mut Value) {
    let has_egress = items(&object["spec"]["egress"]).next().is_some();
    let types = if has_egress { json!(["Ingress", "Egress"]) } else { json!(["Ingress"]) };
    give(object, "", json!({"spec.policyTypes": types, "spec.podSelector": {}}));
    give(object, "spec.ingress|egress.*.ports.*", json!({"protocol": "TCP"}));
}
