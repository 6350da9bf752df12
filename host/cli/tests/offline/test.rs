use serde_json::json;

use crate::project::{Project, TEMPLATE, constraint, manifest, namespace, pod};

fn rego(kind: &str, metadata: &str, body: &str) -> String {
    let source = format!("package p\n      violation contains {{\"msg\": msg}} if {{ {body} }}");
    manifest(kind, metadata, &format!("  match: {{kinds: [{{kinds: [Pod]}}]}}\n  source:\n    rego: |\n      {source}"))
}

/// The names of the Pods that a Constraint with this match objects to.
fn matched(matches: &str, objects: &[&str]) -> Vec<String> {
    let project = Project::of(&[TEMPLATE, &constraint("c", "", matches), &objects.join("---\n")]);
    project.run("test -f . -o json").messages().iter().map(|text| text.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn a_denial_is_printed_in_each_of_gators_forms() {
    let project = Project::of(&[TEMPLATE, &constraint("owned", "", ""), &pod("name: web, namespace: a")]);
    let line = "v1/Pod a/web: [\"owned\"] Message: \"web needs the label \\\"owner\\\"\"\n";
    assert_eq!(project.run("test --filename=all.yaml").exits(1).out, line);

    let mut result = project.run("test -f all.yaml -o json").exits(1).json()[0].take();
    assert_eq!(result["constraint"].take()["kind"], "NeedsLabel");
    assert_eq!(result["violatingObject"].take()["metadata"], json!({"name": "web", "namespace": "a"}));
    let rest = json!({
        "target": "admission.k8s.gatekeeper.sh", "msg": "web needs the label \"owner\"", "enforcementAction": "deny",
        "metadata": {"details": {"label": "owner"}}, "constraint": null, "violatingObject": null, "trace": null,
    });
    assert_eq!(result, rest);
    project.run("test -f all.yaml -o yaml").exits(1).prints("- result:\n").prints("    enforcementaction: deny\n");
    project.run("test -f all.yaml --trace").prints("Trace: NeedsLabel owned\n  input: {");
    let stats = project.run("test -f all.yaml -o json --stats").json();
    assert_eq!((&stats["results"][0]["msg"], &stats["stats"][2]["statsFor"]), (&rest["msg"], &json!("v1/Pod a/web")));
}

#[test]
fn allowed_objects_print_nothing() {
    let project = Project::of(&[TEMPLATE, &constraint("owned", "", ""), &pod("name: web, labels: {owner: a}")]);
    assert_eq!(project.run("test -f .").exits(0).out, "");
    assert_eq!(project.run("test -f . -o json").exits(0).out, "null\n");
}

#[test]
fn only_a_deny_at_this_point_fails_the_run() {
    let scoped = |name, point| {
        let actions = format!("[{{action: deny, enforcementPoints: [{{name: {point}.gatekeeper.sh}}]}}]");
        constraint(name, &format!("enforcementAction: scoped, scopedEnforcementActions: {actions}"), "")
    };
    let (warn, dryrun) =
        (constraint("a", "enforcementAction: warn", ""), constraint("b", "enforcementAction: dryrun", ""));
    let project = Project::of(&[TEMPLATE, &warn, &dryrun, &scoped("c", "audit"), &pod("name: web")]);
    let results = project.run("test -f . -o json").exits(0).json();
    let actions: Vec<_> = results.as_array().unwrap().iter().map(|result| &result["enforcementAction"]).collect();
    assert_eq!(actions, ["dryrun", "warn"]);

    let results = project.pipe(&scoped("d", "gator"), "test -f . -o json --deny-only").exits(1).json();
    assert_eq!((&results[0]["scopedActions"], &results[1]), (&json!(["deny"]), &json!(null)));
}

#[test]
fn constraints_of_different_kinds_may_share_a_name() {
    let other = |text: &str| text.replace("NeedsLabel", "Other").replace("name: needslabel", "name: other");
    let (deny, warn) = (constraint("same", "", ""), other(&constraint("same", "enforcementAction: warn", "")));
    let project = Project::of(&[TEMPLATE, &other(TEMPLATE), &deny, &warn, &pod("name: web")]);
    assert_eq!(project.run("test -f . -o json").exits(1).messages().len(), 2);
    let again = constraint("same", "enforcementAction: dryrun", "");
    project.pipe(&again, "test -f .").exits(0).warns("this replaces the NeedsLabel of the same name at ./all.yaml:45");
}

#[test]
fn objects_are_matched_as_a_cluster_would_place_them() {
    let (one, two, bare) = (pod("name: one, namespace: a"), pod("name: two, namespace: b"), pod("name: bare"));
    let (a, b) = (namespace("name: a, labels: {tier: prod}"), namespace("name: b"));
    let objects = [&*one, &two, &bare, &a, &b];
    assert_eq!(matched("namespaces: [a, default]", &objects), ["bare", "one"]);
    assert_eq!(matched("namespaceSelector: {matchLabels: {tier: prod}}", &objects), ["one"]);
    assert_eq!(matched("namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: b}}", &objects), ["two"]);
    assert_eq!(matched("scope: Cluster", &objects), [""; 0]);
    assert_eq!(matched("name: 't*', excludedNamespaces: [a]", &objects), ["two"]);
    assert_eq!(matched("namespaceSelector: {matchLabels: {tier: prod}}", &[&two]), ["unable"]);
}

#[test]
fn a_tenants_policy_judges_only_its_namespace() {
    let body = r#"msg := sprintf("%v %v/%v", [input.review.operation, input.review.namespace, input.review.name])"#;
    let objects = [pod("name: bare"), pod("name: other, namespace: b")].join("---\n");
    let unplaced = Project::of(&[&rego("WasmPolicy", "name: p", body), &objects]);
    assert_eq!(unplaced.run("test -f . -o json").exits(1).messages(), ["CREATE default/bare"]);

    let placed = Project::of(&[&rego("WasmPolicy", "name: p, namespace: a", body), &objects]);
    placed.run("test -f .").exits(0).warns("WasmPolicy a/p judges nothing");
    assert_eq!(placed.run("test -f . -n a -o json").exits(1).messages(), ["CREATE a/bare"]);
}

#[test]
fn every_object_is_inventory_and_a_review_is_taken_as_a_request() {
    let body = r#"data.inventory.namespace.a.v1.Pod[name]; msg := concat(" ", [input.review.userInfo.username, name])"#;
    let object = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "new"}});
    let request = json!({"operation": "CREATE", "userInfo": {"username": "dev"}, "object": object});
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).to_string();
    let project = Project::of(&[&rego("ClusterWasmPolicy", "name: p", body), &pod("name: old, namespace: a")]);
    assert_eq!(project.pipe(&review, "test -f .").exits(1).out, "v1/Pod new: [\"p\"] Message: \"dev old\" (deny)\n");
    project.pipe(&review.replace("userInfo", "userinfo"), "test -f .").refuses("did you mean \"userInfo\"?");
}

#[test]
fn a_waiver_lifts_a_denial_until_it_expires() {
    let waiver = |year| {
        let spec = format!(
            "  policies: [{{kind: NeedsLabel, name: c}}]\n  namespaces: [a]\n  expires: {year}-01-01T00:00:00Z"
        );
        manifest("PolicyWaiver", "name: grace", &spec)
    };
    let project = Project::of(&[TEMPLATE, &constraint("c", "", ""), &pod("name: web, namespace: a")]);
    project.pipe(&waiver(2999), "test -f .").exits(0).warns("NeedsLabel c objects, and is waived by grace");
    project.pipe(&waiver(2001), "test -f .").exits(1).prints("needs the label");
}

#[test]
fn a_components_patch_is_applied_before_validation() {
    let mutator = manifest(
        "ClusterWasmPolicy",
        "name: m",
        "  source: {file: default-labels.wasm}\n  parameters: {labels: {owner: a}}",
    );
    let project = Project::of(&[TEMPLATE, &constraint("c", "", ""), &pod("name: web")]).guest("default-labels");
    project.run("test -f .").exits(1);
    project
        .pipe(&mutator, "test -v -f .")
        .exits(0)
        .warns("v1/Pod web: patched:\n    + /metadata/labels: {\"owner\":\"a\"}\n");
    project.pipe(&mutator.replace("labels:", "lables:"), "test -f .").refuses("did you mean \"labels\"?");
}

#[test]
fn a_module_is_found_as_a_file_or_as_its_chunks() {
    let policy = |module: &str| manifest("WasmPolicy", "name: p", &format!("  source: {{module: '{module}'}}"));
    let project = Project::of(&[&policy("pinned-images"), &pod("name: web")]);
    project.run("test -f .").refuses("all.yaml:5:12: the module pinned-images is not among the files");

    let package = witgate_modules::Package::new(&witgate_test_guests::bytes("pinned-images")).unwrap();
    let module =
        manifest("WasmModule", "name: pinned-images", &format!("  revisions: [{}]", json!(package.revision())));
    let chunk = |(name, data): (&str, &[u8])| {
        manifest(
            "WasmModuleChunk",
            &format!("name: {name}"),
            &format!("  data: {}", json!(k8s_openapi::ByteString(data.into()))),
        )
    };
    let stored = package.chunks().map(chunk).chain([module.clone()]).collect::<Vec<_>>().join("---\n");
    project.pipe(&stored, "test -f .").exits(1).prints("is not pinned");
    project.pipe(&module, "test -f .").refuses("is not among the files");

    let project = project.guest("pinned-images");
    project.run("test -f all.yaml").exits(1).prints("is not pinned");
    project.pipe(&policy("pinned-images@sha256:00"), "test -f .").refuses(&package.revision().digest);
}

#[test]
fn a_policy_that_never_ends_fails_alone_under_its_action() {
    let body = r#"r := numbers.range(1, 2000); r[a]; r[b]; r[c]; a + b + c < 0; msg := "never""#;
    let endless = rego("ClusterWasmPolicy", "name: endless", body) + "  action: warn\n";
    let project = Project::of(&[&endless, TEMPLATE, &constraint("c", "", ""), &pod("name: web")]);
    let messages = project.run("test -f . -o json --limit call-time=300ms").exits(1).messages();
    assert_eq!(messages, ["web needs the label \"owner\"", "the policy exceeded the call-time limit of 300ms"]);
}

#[test]
fn a_templates_cel_runs_unless_it_is_switched_off() {
    let cel = |expression: &str| {
        let validation = format!(
            "{{expression: '{expression}', messageExpression: 'params.metadata.name + variables.params.label'}}"
        );
        let code = format!("    code: [{{engine: K8sNativeValidation, source: {{validations: [{validation}]}}}}]\n");
        Project::of(&[&(TEMPLATE.to_owned() + &code), &constraint("c", "", ""), &pod("name: web")])
    };
    assert_eq!(cel("false").run("test -f . -o json").messages(), ["cowner"]);
    cel("true").run("test -f . --enable-k8s-native-validation=false").exits(1).prints("needs the label");
    cel("object.absent").run("test -f .").exits(1).prints("no such key");
    cel("object.absent").run("test -f . --default-k8s-native-validation-failure-policy=Ignore").exits(0);
}

#[test]
fn inline_cel_judges_and_its_faults_are_placed() {
    let policy = |expression: &str| {
        let validation =
            format!("- message: too many\n        expression: |\n          true &&\n          {expression}");
        let spec = format!("  parameters: {{most: 0}}\n  source:\n    cel:\n      validations:\n      {validation}");
        Project::of(&[&manifest("WasmPolicy", "name: p", &spec), &pod("name: web")]).run("test -f all.yaml")
    };
    policy("size(object.spec.containers) <= params.most").exits(1).prints("Message: \"too many\"");
    policy("size(objet) == 0").refuses("all.yaml:12:16: ");
}

#[test]
fn a_piped_line_ends_with_the_action_unless_it_is_a_constraints() {
    let policy = |action: &str| {
        let on_pods = "  match: {kinds: [{kinds: [Pod]}]}";
        let source = r#"  source: {rego: 'package p violation[{"msg": "no"}] { true }'}"#;
        manifest("ClusterWasmPolicy", &format!("name: {action}"), &format!("  action: {action}\n{on_pods}\n{source}"))
    };
    let [deny, warn, dryrun] = ["deny", "warn", "dryrun"].map(policy);
    let owned = constraint("owned", "enforcementAction: warn,", "");
    let project = Project::of(&[&deny, &warn, &dryrun, TEMPLATE, &owned, &pod("name: web")]);
    let lines = r#"v1/Pod web: ["deny"] Message: "no" (deny)
v1/Pod web: ["dryrun"] Message: "no" (dryrun)
v1/Pod web: ["warn"] Message: "no" (warn)
v1/Pod web: ["owned"] Message: "web needs the label \"owner\""
"#;
    assert_eq!(project.run("test -f all.yaml").exits(1).out, lines);
}

#[test]
fn many_objects_keep_their_order() {
    let policy = rego("ClusterWasmPolicy", "name: p", r#"msg := "no""#);
    let pods: Vec<_> = (0..400).map(|index| pod(&format!("name: p{index}"))).collect();
    let expected: String = (0..400).map(|index| format!("v1/Pod p{index}: [\"p\"] Message: \"no\" (deny)\n")).collect();
    assert_eq!(Project::of(&[&policy, &pods.join("---\n")]).run("test -f .").exits(1).out, expected);
}
