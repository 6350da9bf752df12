//! The defaults of the kinds that charts mostly hold.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{each, fill, fill_entries, items, text, type_of, typed};

pub(super) const CONTAINERS: &str = "initContainers|containers.*";
/// `0644`.
pub(super) const FILE_MODE: u32 = 420;

/// Of any other kind, only the metadata is touched.
pub fn fill_defaults(object: &mut Value) {
    let of_kind: fn(&mut Value) = match type_of(object) {
        ("", "Pod") => pod,
        ("", "ReplicationController") => replication_controller,
        ("", "Service") => service,
        ("", "PersistentVolumeClaim") => claim,
        ("", "LimitRange") => |range| each(range, "spec.limits.*", &mut limit_range_item),
        ("", "Namespace") => namespace,
        ("", "Secret") => secret,
        ("", "ConfigMap" | "ResourceQuota" | "ServiceAccount") | ("networking.k8s.io", "Ingress") => |_| {},
        ("networking.k8s.io", "NetworkPolicy") => network_policy,
        ("apps", "Deployment") => deployment,
        ("apps", "ReplicaSet") => |set| workload(set, json!({"replicas": 1})),
        ("apps", "StatefulSet") => stateful_set,
        ("apps", "DaemonSet") => daemon_set,
        ("batch", "Job") => job,
        ("batch", "CronJob") => cron_job,
        _ => return each(object, "metadata", &mut typed::decode),
    };
    typed::decode(object);
    of_kind(object);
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
    give(pod, "", json!({"spec.enableServiceLinks": true, "status.phase": "Pending"}));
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
    });
}

fn pod_spec(spec: &mut Value) {
    let account = spec.get("serviceAccountName").or(spec.get("serviceAccount")).cloned();
    give(spec, "", json!({"serviceAccountName": account, "serviceAccount": account, "securityContext": {}}));
    give(spec, "", json!({"dnsPolicy": "ClusterFirst", "restartPolicy": "Always"}));
    give(spec, "", json!({"schedulerName": "default-scheduler", "terminationGracePeriodSeconds": 30}));
    each(spec, CONTAINERS, &mut container);
    each(spec, "volumes.*", &mut volume);
}

fn container(container: &mut Value) {
    give(container, "", json!({"imagePullPolicy": pull_policy(text(&container["image"])), "resources": {}}));
    give(container, "", json!({"terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}));
    give(container, "ports.*", json!({"protocol": "TCP"}));
    each(container, "env.*.valueFrom", &mut field_reference);
    let request = json!({"path": "/", "scheme": "HTTP"});
    each(container, "livenessProbe|readinessProbe|startupProbe", &mut |probe| {
        give(
            probe,
            "",
            json!({"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3}),
        );
        give(probe, "httpGet", request.clone());
        give(probe, "grpc", json!({"service": ""}));
    });
    give(container, "lifecycle.postStart|preStop.httpGet", request);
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
    give(volume, "hostPath", json!({"type": ""}));
    give(volume, "projected.sources.*.serviceAccountToken", json!({"expirationSeconds": 3600}));
    give(volume, "ephemeral.volumeClaimTemplate", json!({"metadata": {}, "spec.volumeMode": "Filesystem"}));
    each(volume, "downwardAPI.items.*", &mut field_reference);
    each(volume, "projected.sources.*.downwardAPI.items.*", &mut field_reference);
}

fn workload(object: &mut Value, defaults: Value) {
    give(object, "spec", defaults);
    give(object, "spec.template", json!({"metadata": {}}));
    each(object, "spec.template.spec", &mut pod_spec);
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
    strategy(object, "spec.updateStrategy", json!({"maxUnavailable": 1, "maxSurge": 0}));
}

fn stateful_set(object: &mut Value) {
    workload(object, json!({"replicas": 1, "revisionHistoryLimit": 10, "podManagementPolicy": "OrderedReady"}));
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
    if fill(strategy, "type", "RollingUpdate".into()).is_some_and(|own| own == "RollingUpdate") {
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
    let label = json!({"kubernetes.io/metadata.name": text(&object["metadata"]["name"])});
    fill_entries(object, "metadata.labels", &label);
    give(object, "", json!({"spec.finalizers": ["kubernetes"], "status.phase": "Active"}));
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
