//! The SDK as a guest's author uses it.

mod claims;
mod edits;
mod quantities;

use witgate_sdk::{export::policy_world::Guest, prelude::*, testing::Case};

#[derive(Deserialize, JsonSchema)]
struct Parameters {
    /// The most containers.
    most: usize,
}

policy!(count, About::new("Few containers").workloads().reads("", "ConfigMap"));

fn count(request: &Request, parameters: Parameters) -> Result<Verdict> {
    Ok(request.containers()?.into_iter().skip(parameters.most).map(|container| container.name).collect())
}

fn config_map(namespace: &str, name: &str, next: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": name, "labels": {"next": next}});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
}

#[test]
fn the_description_holds_the_schema_of_the_parameters() {
    let description = WitgateGuest::describe();
    let schema: Value = serde_json::from_str(&description.parameters_schema.unwrap()).unwrap();
    assert_eq!(schema["required"], json!(["most"]));
    assert_eq!(schema["properties"]["most"]["description"], "The most containers.");
    assert!(description.kinds.iter().any(|kind| kind.group == "batch" && kind.kind == "CronJob"));
    assert_eq!((description.reads.len(), description.mutates), (1, false));
}

#[test]
fn bad_parameters_are_an_error_that_names_the_field() {
    let error = Case::new(json!({})).review(count).unwrap_err().to_string();
    assert!(error.starts_with("cannot read the parameters: missing field `most`"), "{error}");
}

#[test]
fn containers_of_every_sort_are_found_in_every_workload() {
    let spec = json!({"containers": [{"name": "a"}], "initContainers": [{"name": "b"}], "ephemeralContainers": [{"name": "c"}]});
    let names = |object| Case::new(object).parameters(json!({"most": 0})).review(count).unwrap().messages;
    for object in [
        json!({"kind": "Pod", "spec": spec}),
        json!({"kind": "PodTemplate", "template": {"spec": spec}}),
        json!({"kind": "Deployment", "spec": {"template": {"spec": spec}}}),
        json!({"kind": "Rollout", "spec": {"template": {"spec": spec}}}),
        json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": {"spec": spec}}}}}),
    ] {
        assert_eq!(names(object), ["a", "b", "c"]);
    }
    for object in [
        json!({"kind": "Service", "spec": {"ports": []}}),
        json!({"kind": "Pod", "spec": {"containers": null}}),
        json!({"kind": "Mailer", "spec": {"template": "Dear reader"}}),
        json!({"kind": "List", "spec": [{"template": 1}], "template": null}),
        json!({"kind": "ConfigMap"}),
    ] {
        assert!(names(object).is_empty());
    }
}

#[test]
fn a_request_without_a_kind_takes_the_objects() {
    let pod = Case::new(json!({"kind": "Pod", "spec": {"containers": [{"name": "a"}]}})).field("kind", Value::Null);
    assert_eq!(pod.parameters(json!({"most": 0})).review(count).unwrap().messages, ["a"]);
}

#[test]
fn a_malformed_pod_spec_is_an_error_and_not_an_allow() {
    let pod = Case::new(json!({"kind": "Pod", "spec": {"containers": {"name": "a"}}}));
    let error = pod.parameters(json!({"most": 0})).review(count).unwrap_err().to_string();
    assert!(error.starts_with("cannot read the Pod spec: invalid type: map"), "{error}");
}

#[test]
fn the_request_shows_who_did_what() {
    let show = |request: &Request, _: NoParameters| {
        let old: Option<Value> = request.old_object()?;
        let target = [request.group(), request.kind(), request.namespace(), request.name()].join("/");
        let operation = request.operation();
        let user = request.user()?.username;
        Ok(Verdict::deny(format!("{user} {operation:?} {target} {}", json!(old))))
    };
    let object = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web", "namespace": "a"}});
    let case = Case::new(object).updating(json!({"old": 1})).field("userInfo", json!({"username": "ci"}));
    assert_eq!(case.review(show).unwrap().messages, [r#"ci Update apps/Deployment/a/web {"old":1}"#]);
}

#[test]
fn an_edit_becomes_a_patch_of_just_that_change() {
    let edit = |request: &Request, _: NoParameters| request.edit(|object| object["labels"]["a/b~c"] = json!("x"));
    let request = json!({"object": {"labels": {}, "big": 18446744073709551615_u64}}).to_string();
    let step = witgate_sdk::export::review(edit, &request, "null", Vec::new()).unwrap();
    let witgate_sdk::export::types::ReviewStep::Done(verdict) = step else { panic!("{step:?}") };
    assert_eq!(verdict.patch.unwrap(), r#"[{"op":"add","path":"/labels/a~1b~0c","value":"x"}]"#);
}

#[test]
fn one_lookup_can_depend_on_another() {
    let follow = |subject: &Subject, _: NoParameters| {
        let mut name = subject.name().to_owned();
        let mut found = Vec::new();
        while let Some(object) = subject.cluster().get::<Value>(("v1", "ConfigMap"), &name)? {
            name = object["metadata"]["labels"]["next"].as_str().unwrap_or_default().to_owned();
            found.push(json!(name));
        }
        Ok(found)
    };
    let case = Case::new(config_map("a", "first", ""))
        .existing(config_map("a", "first", "second"))
        .existing(config_map("a", "second", "third"))
        .existing(config_map("elsewhere", "third", "fourth"));
    assert_eq!(case.render(follow).unwrap(), ["second", "third"]);
}

#[test]
fn swallowing_a_pending_lookup_cannot_turn_into_an_allow() {
    let careless = |request: &Request, _: NoParameters| {
        let lookup = Lookup::new("v1", "ConfigMap").selector("next=x");
        Ok(request.cluster().list::<Value>(lookup).unwrap_or_default().iter().map(|_| "found").collect())
    };
    let case = Case::new(json!({})).existing(config_map("a", "one", "x")).existing(config_map("a", "two", "y"));
    assert_eq!(case.review(careless).unwrap().messages, ["found"]);
}

#[test]
fn the_pod_template_comes_with_its_metadata() {
    let show = |request: &Request, _: NoParameters| {
        Ok(request.pod_template::<Value>()?.map(|it| it["metadata"]["labels"].to_string()).into_iter().collect())
    };
    let template = json!({"kind": "Pod", "metadata": {"labels": {"a": "b"}}, "spec": {}});
    for object in [
        json!({"kind": "Job", "metadata": {"labels": {"c": "d"}}, "spec": {"template": template}}),
        json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": template}}}}),
        template,
    ] {
        assert_eq!(Case::new(object).review(show).unwrap().messages, [r#"{"a":"b"}"#]);
    }
    assert!(Case::new(json!({"kind": "Mailer", "spec": {"template": {}}})).review(show).unwrap().is_allowed());
}

#[test]
fn only_an_update_of_the_pods_or_the_labels_changes_pods() {
    let changes = |case: Case| {
        let ask = |request: &Request, _: NoParameters| Ok(Verdict::deny(request.changes_pods()?.to_string()));
        case.review(ask).unwrap().messages == ["true"]
    };
    let pod = json!({"kind": "Pod", "metadata": {}, "spec": {"containers": []}});
    let set = json!({"kind": "ReplicaSet", "spec": {"replicas": 1, "template": pod}});
    for (old, edit, expected) in [
        (&pod, json!({"metadata": {"finalizers": ["a/b"]}, "status": {"phase": "Failed"}}), false),
        (&pod, json!({"metadata": {"labels": {"a": "b"}}}), true),
        (&pod, json!({"spec": {"ephemeralContainers": [{}]}}), true),
        (&set, json!({"spec": {"replicas": 0}}), false),
        (&set, json!({"spec": {"template": {"metadata": {"annotations": {"a": "b"}}}}}), true),
        (&set, json!({"spec": {"template": {"spec": {"hostPID": true}}}}), true),
    ] {
        let mut new = old.clone();
        json_patch::merge(&mut new, &edit);
        assert_eq!(changes(Case::new(new).updating(old.clone())), expected, "{edit}");
    }
    assert!(changes(Case::new(pod.clone())));
    assert!(!changes(Case::new(pod).field("operation", json!("DELETE"))));
}
