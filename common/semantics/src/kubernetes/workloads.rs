//! What Kubernetes' controllers create for a workload. `x`s stand where they put a hash or random letters.

use serde_json::{Value, json};

use super::{controller_of, controller_user, creation::UID, each, fill, fill_entries, items, push, text, type_of};

const HASH: &str = "xxxxxxxxxx";

pub struct Child {
    pub object: Value,
    /// The ServiceAccount in `kube-system` that creates it.
    creator: &'static str,
}

impl Child {
    /// The `userInfo` of its request.
    pub fn creator(&self) -> Value {
        controller_user(self.creator)
    }
}

/// One of each kind, however many replicas are asked for.
pub fn children(parent: &Value) -> Vec<Child> {
    let (name, spec) = (name_of(parent), &parent["spec"]);
    let pod = |labels| made(parent, ["v1", "Pod", &format!("{name}-xxxxx")], &spec["template"], labels);
    let objects = match type_of(parent) {
        ("apps", "Deployment") => vec![replica_set(parent)],
        ("apps", "ReplicaSet") | ("", "ReplicationController") => vec![pod(Value::Null)],
        ("apps", "StatefulSet") => member_of_set(parent),
        ("apps", "DaemonSet") => {
            let labels = json!({"controller-revision-hash": HASH, "pod-template-generation": "1"});
            vec![pod(labels).map(tolerate_node_conditions)]
        }
        ("batch", "Job") => {
            let labels = json!({
                "job-name": name, "batch.kubernetes.io/job-name": name,
                "controller-uid": UID, "batch.kubernetes.io/controller-uid": UID,
            });
            vec![pod(if spec["manualSelector"] == true { Value::Null } else { labels })]
        }
        ("batch", "CronJob") => {
            let identity = ["batch/v1", "Job", &format!("{name}-xxxxxxxx")];
            vec![made(parent, identity, &spec["jobTemplate"], Value::Null)]
        }
        _ => return Vec::new(),
    };
    // Only a StatefulSet's claims are made without an owner.
    let child = |object| Child { creator: controller_of(parent, &object).unwrap_or("statefulset-controller"), object };
    objects.into_iter().flatten().map(child).collect()
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or(text(&object["metadata"]["generateName"]))
}

/// None where the workload has no such template.
fn made(parent: &Value, [api_version, kind, name]: [&str; 3], template: &Value, labels: Value) -> Option<Value> {
    let spec = template.get("spec").filter(|spec| spec.is_object())?;
    let owner = json!({
        "apiVersion": parent["apiVersion"], "kind": parent["kind"], "name": name_of(parent), "uid": UID,
        "controller": true, "blockOwnerDeletion": true,
    });
    let mut metadata = json!({"name": name, "ownerReferences": [owner]});
    fill(&mut metadata, "namespace", parent["metadata"]["namespace"].clone());
    fill(&mut metadata, "generateName", (kind == "Pod").then(|| format!("{}-", name_of(parent))).into());
    fill_entries(&mut metadata, "labels", &labels);
    for field in ["labels", "annotations"] {
        fill_entries(&mut metadata, field, &template["metadata"][field]);
    }
    Some(json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}))
}

fn replica_set(deployment: &Value) -> Option<Value> {
    let (given, hash) = (&deployment["spec"], json!({"pod-template-hash": HASH}));
    let mut spec = json!({"template": given.get("template").filter(|template| template["spec"].is_object())?});
    for field in ["replicas", "selector", "minReadySeconds"] {
        fill(&mut spec, field, given[field].clone());
    }
    fill_entries(&mut spec, "selector.matchLabels", &hash);
    fill_entries(&mut spec, "template.metadata.labels", &hash);
    let labels = &spec["template"]["metadata"]["labels"];
    let metadata = json!({"labels": labels, "annotations": deployment["metadata"]["annotations"]});
    let identity = ["apps/v1", "ReplicaSet", &format!("{}-{HASH}", name_of(deployment))];
    made(deployment, identity, &json!({"metadata": metadata, "spec": spec}), Value::Null)
}

/// The first Pod's claims, then that Pod.
fn member_of_set(set: &Value) -> Vec<Option<Value>> {
    let (name, spec) = (format!("{}-0", name_of(set)), &set["spec"]);
    let labels = json!({
        "controller-revision-hash": format!("{}-{HASH}", name_of(set)),
        "statefulset.kubernetes.io/pod-name": name,
        "apps.kubernetes.io/pod-index": "0",
    });
    let (mut objects, mut volumes) = (Vec::new(), Vec::new());
    for template in items(&spec["volumeClaimTemplates"]) {
        let claim = format!("{}-{name}", name_of(template));
        let made =
            made(set, ["v1", "PersistentVolumeClaim", &claim], template, spec["selector"]["matchLabels"].clone());
        objects.push(made.map(|mut claim| {
            // A claim outlives its set.
            claim["metadata"].as_object_mut().map(|metadata| metadata.remove("ownerReferences"));
            claim
        }));
        volumes.push(json!({"name": name_of(template), "persistentVolumeClaim": {"claimName": claim}}));
    }
    let is_claimed = |listed: &&Value| volumes.iter().any(|volume| volume["name"] == listed["name"]);
    let others: Vec<_> =
        items(&spec["template"]["spec"]["volumes"]).filter(|volume| !is_claimed(volume)).cloned().collect();
    objects.push(made(set, ["v1", "Pod", &name], &spec["template"], labels).map(|mut pod| {
        pod["spec"]["hostname"] = name.as_str().into();
        pod["spec"]["subdomain"] = spec["serviceName"].clone();
        pod["spec"]["volumes"] = [volumes, others].concat().into();
        pod
    }));
    objects
}

fn tolerate_node_conditions(mut pod: Value) -> Value {
    let evicting = ["not-ready", "unreachable"].map(|condition| (condition, "NoExecute"));
    let on_host = (pod["spec"]["hostNetwork"] == true).then_some("network-unavailable");
    let repelling = ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"].into_iter().chain(on_host);
    for (condition, effect) in evicting.into_iter().chain(repelling.map(|condition| (condition, "NoSchedule"))) {
        let toleration =
            json!({"key": format!("node.kubernetes.io/{condition}"), "operator": "Exists", "effect": effect});
        each(&mut pod, "spec", &mut |spec| push(spec, "tolerations", toleration.clone()));
    }
    pod
}
