use std::sync::Arc;

use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Point, Policy, Source},
    resources::{Action, PolicySpec},
};
use witgate_evaluate::{Code, EvalOptions, Evaluator, Files, Finding, Lane, Mutation, PolicySet, Review};
use witgate_limits::Limits;

const POD: &str = r#"[{"groups": [""], "versions": ["v1"], "kinds": ["Pod"]}]"#;

fn mutator(kind: &str, name: &str, location: &str, parameters: Value) -> Value {
    let mut spec = json!({"location": location, "parameters": parameters});
    if kind != "AssignMetadata" {
        spec["applyTo"] = serde_json::from_str(POD).expect("JSON");
    }
    json!({"apiVersion": "mutations.gatekeeper.sh/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn assign(name: &str, location: &str, value: Value) -> Value {
    let kind = if location.starts_with("metadata") { "AssignMetadata" } else { "Assign" };
    mutator(kind, name, location, json!({"assign": {"value": value}}))
}

fn only_if(mut mutator: Value, path: &str, condition: &str) -> Value {
    mutator["spec"]["parameters"]["pathTests"] = json!([{"subPath": path, "condition": condition}]);
    mutator
}

fn expansion(parent: &str, source: &str, child: [&str; 2]) -> Value {
    let spec = json!({
        "applyTo": [{"groups": ["batch"], "versions": ["v1"], "kinds": [parent]}],
        "templateSource": source,
        "generatedGVK": {"group": child[0], "version": "v1", "kind": child[1]},
    });
    let metadata = json!({"name": parent.to_lowercase()});
    json!({"apiVersion": "expansion.gatekeeper.sh/v1beta1", "kind": "ExpansionTemplate", "metadata": metadata, "spec": spec})
}

/// Of one of Gatekeeper's rules, or of the spec of a WasmPolicy in the namespace `a`.
fn model(object: &Value) -> Policy {
    let id = Id { kind: "WasmPolicy".into(), namespace: Some("a".into()), name: "p".into() };
    match object["kind"].as_str() {
        Some("ExpansionTemplate") => witgate_gatekeeper::translate::expansion(object).expect("an ExpansionTemplate"),
        Some(_) => witgate_gatekeeper::translate::mutator(object).expect("a mutator"),
        None => serde_json::from_value::<PolicySpec>(object.clone()).expect("a spec").to_model(id).expect("a policy"),
    }
}

struct Fixture {
    evaluator: Evaluator,
    set: PolicySet,
}

impl Fixture {
    async fn new(objects: &[Value]) -> Self {
        Self::of(objects.iter().map(model)).await
    }

    async fn of(models: impl IntoIterator<Item = Policy>) -> Self {
        let evaluator = Evaluator::new(
            witgate_test_guests::sandbox(Limits::default()),
            witgate_embedded::ENGINES,
            witgate_embedded::LIBRARY,
        );
        let mut policies = Vec::new();
        for policy in models {
            let code =
                if let Source::Inline(program) = &policy.source { Code::Inline(program.clone()) } else { Code::None };
            policies.push(evaluator.load_policy(policy, code).await.expect("the policy loads"));
        }
        Self { evaluator, set: PolicySet::new(policies, Vec::new(), Arc::default()) }
    }

    fn options(&self, lane: Option<Lane>) -> EvalOptions {
        EvalOptions { lane, ..EvalOptions::new(Point::Admission, self.evaluator.limits()) }
    }

    async fn mutate(&self, operation: &str, object: &Value) -> Mutation {
        self.evaluator.mutate(&self.set, &request(operation, object), self.options(None), &Files::default()).await
    }

    async fn validate(&self, lane: Lane, object: &Value) -> Vec<Finding> {
        self.evaluator
            .validate(&self.set, &request("UPDATE", object), self.options(Some(lane)), &Files::default())
            .await
    }
}

fn request(operation: &str, object: &Value) -> Review {
    let request = json!({"operation": operation, "namespace": "a", "userInfo": {"username": "dev"}, "object": object, "oldObject": object});
    Review::from_request(&request.to_string()).expect("a request")
}

fn pod(spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "annotations": null}, "spec": spec})
}

async fn mutated(mutators: &[Value], spec: Value) -> Result<Value, String> {
    let mutation = Fixture::new(mutators).await.mutate("CREATE", &pod(spec.clone())).await;
    match mutation.findings.first() {
        Some(failed) => Err(failed.messages().collect()),
        None => Ok(mutation.object.unwrap_or_else(|| pod(spec))),
    }
}

#[tokio::test]
async fn each_kind_of_change_reaches_its_locations() {
    let two = || json!({"c": [{"name": "a", "x": 0}, {"name": "b"}]});
    let set = |operation: &str| {
        mutator(
            "ModifySet",
            "m",
            "spec.s.args",
            json!({"operation": operation, "values": {"fromList": ["a", {"b": 1}]}}),
        )
    };
    let image = |parameters| mutator("AssignImage", "m", "spec.image", parameters);
    let cases = [
        (
            assign("m", "spec.c[name: *].x", json!(1)),
            two(),
            json!({"c": [{"name": "a", "x": 1}, {"name": "b", "x": 1}]}),
        ),
        (assign("m", "spec.c[name: *].x", json!(1)), json!({}), json!({})),
        (assign("m", "spec.c[port: 80].y.z", json!(1)), json!({}), json!({"c": [{"port": 80, "y": {"z": 1}}]})),
        (assign("m", "spec.c[name: a]", json!({"name": "a"})), two(), json!({"c": [{"name": "a"}, {"name": "b"}]})),
        (only_if(assign("m", "spec.c[name: z].x", json!(1)), "spec.c[name: z]", "MustExist"), two(), two()),
        (
            only_if(assign("m", "spec.c[name: *].x", json!(1)), "spec.c[name: *].x", "MustNotExist"),
            two(),
            json!({"c": [{"name": "a", "x": 0}, {"name": "b", "x": 1}]}),
        ),
        (
            mutator("Assign", "m", "spec.n", json!({"assign": {"fromMetadata": {"field": "namespace"}}})),
            json!({}),
            json!({"n": "a"}),
        ),
        (set("merge"), json!({"s": {"args": [{"b": 1}, "z"]}}), json!({"s": {"args": [{"b": 1}, "z", "a"]}})),
        (set("merge"), json!({}), json!({"s": {"args": ["a", {"b": 1}]}})),
        (set("prune"), json!({"s": {"args": ["a", "z", "a"]}}), json!({"s": {"args": ["z"]}})),
        (set("prune"), json!({}), json!({})),
        (image(json!({"assignDomain": "r.io"})), json!({"image": "lib/x:1"}), json!({"image": "r.io/lib/x:1"})),
        (image(json!({"assignTag": ":2"})), json!({"image": "h:5/x:1@sha256:0"}), json!({"image": "h:5/x:2"})),
        (image(json!({"assignPath": "y"})), json!({"image": "localhost/x"}), json!({"image": "localhost/y"})),
    ];
    for (mutator, before, after) in cases {
        assert_eq!(mutated(std::slice::from_ref(&mutator), before).await, Ok(pod(after)), "{mutator}");
    }
    let mismatch = mutated(&[assign("m", "spec.c[name: *].x.y", json!(1))], two()).await;
    assert_eq!(mismatch.unwrap_err(), "the policy needs a map at spec.c[name: *].x, and found a number");
}

#[tokio::test]
async fn mutators_run_by_name_and_repeat_until_nothing_changes() {
    let mut labelled = assign("a", "spec.late", json!(true));
    labelled["spec"]["match"] = json!({"labelSelector": {"matchLabels": {"tier": "first"}}});
    let mutators = [
        assign("d", "metadata.labels.tier", json!("second")),
        assign("c", "metadata.labels.tier", json!("first")),
        assign("e", "metadata.annotations.'a.b/c'", json!("x")),
        assign("z", "spec.x", json!("last")),
        assign("y", "spec.x", json!("earlier")),
        labelled,
    ];
    let object = mutated(&mutators, json!({})).await.unwrap();
    assert_eq!(object["metadata"], json!({"name": "web", "labels": {"tier": "first"}, "annotations": {"a.b/c": "x"}}));
    assert_eq!(object["spec"], json!({"x": "last", "late": true}));
    assert!(Fixture::new(&mutators).await.mutate("UPDATE", &object).await.object.is_none());
}

#[tokio::test]
async fn mutators_that_never_settle_change_nothing_and_deny() {
    // Changing an item's key, which no valid mutator may, makes the first add its item again and again.
    let rename = json!(model(&assign("b", "spec.c[name: *].KEY", json!("z")))).to_string().replace("KEY", "name");
    let fixture =
        Fixture::of([model(&assign("a", "spec.c[name: a].x", json!(1))), serde_json::from_str(&rename).unwrap()]);
    let Mutation { object, findings, .. } = fixture.await.mutate("CREATE", &pod(json!({}))).await;
    assert!(object.is_none() && findings[0].leads_to(Action::Deny, Point::Admission));
    assert!(findings[0].messages().any(|message| message.contains("is not converging")));
}

#[tokio::test]
async fn a_mutator_keeps_to_its_versions_and_operations() {
    let mut on_create = assign("m", "spec.x", json!(1));
    on_create["spec"]["applyTo"][0]["operations"] = json!(["CREATE"]);
    let (fixture, mut object) = (Fixture::new(&[on_create]).await, pod(json!({})));
    assert_eq!(
        json!(fixture.mutate("CREATE", &object).await.patch),
        json!([{"op": "add", "path": "/spec/x", "value": 1}])
    );
    assert!(fixture.mutate("UPDATE", &object).await.object.is_none());
    object["apiVersion"] = "v2".into();
    assert!(fixture.mutate("CREATE", &object).await.object.is_none());
    let lane = Lane { tenant: false, fail_closed: true };
    assert_eq!([true, false].map(|mutating| fixture.set.interests(lane, mutating).len()), [1, 0]);
}

#[tokio::test]
async fn all_parties_to_a_conflict_are_left_out() {
    let mutators = [
        assign("by-name", "spec.c[name: a].x", json!(1)),
        assign("by-port", "spec.c[port: 1].x", json!(1)),
        assign("whole", "spec.c", json!([])),
    ];
    let causes: Vec<_> = Fixture::new(&mutators).await.set.conflicts().values().cloned().collect();
    assert_eq!(causes.len(), 2);
    assert_eq!(
        causes[0],
        "it takes spec.c for a list keyed by name, and Assign by-port takes it for a list keyed by port"
    );
    assert_eq!(mutated(&mutators, json!({})).await, Ok(pod(json!({"c": []}))));
}

#[tokio::test]
async fn each_lane_judges_the_mutated_descendants_of_a_workload() {
    let rego = r#"package p
        violation[{"msg": sprintf("%v %v/%v %v %v", [r.operation, r.namespace, r.name, r.userInfo, r.object.spec])}] { r := input.review }"#;
    let policy = json!({"action": "warn", "match": {"kinds": [{"kinds": ["Pod"]}]}, "source": {"rego": rego}});
    let rules = [expansion("CronJob", "spec.job", ["batch", "Job"]), expansion("Job", "spec.pod", ["", "Pod"])];
    let fixture = Fixture::new(&[&rules[..], &[assign("m", "spec.x", json!(1)), policy]].concat()).await;

    let lane = Lane { tenant: true, fail_closed: false };
    let interests = fixture.set.interests(lane, false);
    let kinds: Vec<_> = interests.iter().flat_map(|interest| &interest.kinds).flat_map(|one| &one.kinds).collect();
    assert_eq!(kinds, ["Pod", "CronJob", "Job"]);

    let mut cron = json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "c"}, "spec": {"job": {"spec": {"pod": {}}}}});
    let findings = fixture.validate(lane, &cron).await;
    assert_eq!(findings[0].messages().collect::<String>(), r#"[Implied by job] UPDATE a/c-job-pod {} {"x": 1}"#);
    assert!(findings.len() == 1 && findings[0].leads_to(Action::Warn, Point::Admission));

    cron["spec"]["job"] = json!({});
    assert!(fixture.validate(lane, &cron).await.is_empty());
    let findings = fixture.validate(Lane { tenant: false, fail_closed: true }, &cron).await;
    assert_eq!(findings[0].messages().collect::<String>(), "the policy finds no object to expand at spec.pod");
}
