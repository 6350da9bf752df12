//! CEL's `authorizer` where there is no API server to ask.

use serde_json::json;

use crate::{
    as_cluster::export,
    project::{Project, manifest},
    wasmtime::wasmtime,
};

const CEL: &str = r#"{"failurePolicy": "Ignore", "validations": [{"message": "not for you", "expression": "authorizer.requestResource.check('approve').allowed() || !has(object.data)"}]}"#;
const MAP: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a, namespace: default}, data: {a: b}}\n";

fn policy(source: &str) -> String {
    let matches = json!({"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap"]}]});
    manifest("ClusterWasmPolicy", "name: p", &format!("  {{match: {matches}, source: {source}}}"))
}

fn reviews() -> String {
    let attributes = json!({"verb": "approve", "resource": "configmaps", "namespace": "default", "name": "a"});
    let review = |(user, allowed)| {
        let spec = json!({"user": user, "resourceAttributes": attributes});
        json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec, "status": {"allowed": allowed}}).to_string()
    };
    [("alice", true), ("bob", false)].map(review).join("\n---\n") + "\n"
}

fn request(user: &str) -> String {
    let resource = "resource: {version: v1, resource: configmaps}, name: a, namespace: default";
    let request = format!("{{operation: CREATE, {resource}, userInfo: {{username: {user}}}, object: {MAP}}}");
    format!("{{apiVersion: admission.k8s.io/v1, kind: AdmissionReview, request: {request}}}")
}

#[test]
fn access_reviews_among_the_files_answer_and_nothing_else_does() {
    let documents = [&*policy(&format!("{{cel: {CEL}}}")), &*reviews()];
    for project in [Project::of(&documents), export(&documents, &[])] {
        let project = project.file("map.yaml", MAP);
        project.run("test -f . --as alice").exits(0);
        project.run("test -f . --as bob").exits(1).prints("not for you");
        let unanswered = project.run("test -f . --as carol").exits(1);
        unanswered.prints("whether carol may approve configmaps named a in namespace default: no SubjectAccessReview");
    }
    let project = Project::of(&documents);
    project.pipe(MAP, "test -f all.yaml -f -").exits(1).prints("the policy failed").prints("there is no user");
    project.pipe(&MAP.replace(", data: {a: b}", ""), "test -f all.yaml -f -").exits(0);
}

#[test]
fn a_built_policy_checks_access_in_a_suite_and_under_wasmtime() {
    let case = |user, violations| json!({"name": user, "object": format!("{user}.yaml"), "inventory": ["reviews.yaml"], "assertions": [violations]});
    let cases =
        [case("alice", json!({"violations": "no"})), case("bob", json!({"violations": 1, "message": "not for you"}))];
    let tests = json!([{"name": "rights", "constraint": "policy.yaml", "cases": cases}]);
    let project = Project::new()
        .file("rights.yaml", CEL)
        .file("policy.yaml", policy("{file: built.wasm}"))
        .file("reviews.yaml", reviews())
        .file("alice.yaml", request("alice"))
        .file("bob.yaml", request("bob"))
        .file(
            "suite.yaml",
            json!({"apiVersion": "test.gatekeeper.sh/v1alpha1", "kind": "Suite", "tests": tests}).to_string(),
        );
    project.run("build rights.yaml --kind ConfigMap -o built.wasm").exits(0);
    project.run("verify suite.yaml").exits(0);

    let input = [request("alice"), request("bob"), request("carol"), MAP.to_owned()].join("\n---\n");
    let judged = wasmtime(&project, input, &["--fixture", &reviews(), "-o", "json"]).exits(1).json();
    assert_eq!(judged[0]["allowed"], true, "{judged}");
    assert_eq!(judged[1]["violations"][0]["message"], "not for you");
    for (at, cause) in [(2, "no SubjectAccessReview among the files"), (3, "there is no user")] {
        assert!(judged[at]["failure"].as_str().is_some_and(|failure| failure.contains(cause)), "{judged}");
    }
}
