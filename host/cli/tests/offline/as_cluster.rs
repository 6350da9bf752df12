//! What `test` adds to gator's results: workloads' Pods, and with an export or `--as-cluster` the API server's part.

use serde_json::json;

use crate::project::{Project, TEMPLATE, constraint, manifest, namespace, pod};

pub(crate) const DEPLOYMENT: &str = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\n\
    spec: {template: {spec: {containers: [{name: app, image: nginx}]}}}\n";
pub(crate) const CONFIG: &str = "apiVersion: config.gatekeeper.sh/v1alpha1\nkind: Config\nmetadata: {name: config}\n\
    spec: {match: [{excludedNamespaces: [a], processes: [webhook]}], sync: {syncOnly: [{version: v1, kind: Pod}]}}\n";

/// Says the value of a Rego expression of each object of these kinds.
pub(crate) fn telling(kinds: &str, expression: &str) -> String {
    let rego = format!("package p\n      violation contains {{\"msg\": sprintf(\"%v\", [{expression}])}} if true");
    manifest(
        "ClusterWasmPolicy",
        "name: p",
        &format!("  match: {{kinds: [{{kinds: [{kinds}]}}]}}\n  source:\n    rego: |\n      {rego}"),
    )
}

/// An export of these objects, which holds all of the `held` kinds.
pub(crate) fn export(objects: &[&str], held: &[&str]) -> Project {
    let installation = json!({
        "namespace": "witgate-system", "exemptNamespaces": [], "tenantKinds": [], "constraintOperations": ["CREATE"],
        "gatekeeperCel": true, "limits": [],
    });
    let data = Vec::from_iter(held.iter().map(|kind| json!({"group": "", "kind": kind, "namespaces": []})));
    let index = json!({
        "apiVersion": "export.witgate.dev/v1alpha1", "kind": "ClusterExport", "complete": true, "namespaces": [],
        "installation": installation, "data": data, "leftOut": [], "files": ["all.yaml"],
    });
    Project::of(objects).file("export.yaml", index.to_string())
}

#[test]
fn witgates_own_policies_judge_a_workloads_pods_and_constraints_keep_gators_results() {
    let policy = telling("Pod", "input.review.object.spec.containers[0].imagePullPolicy");
    let project = Project::of(&[TEMPLATE, &constraint("c", "", ""), &policy, DEPLOYMENT]);
    assert_eq!(
        project.run("test -f .").exits(1).out,
        "apps/v1/Deployment web: [\"p\"] Message: \"[Implied Pod] Always\" (deny)\n"
    );
    assert_eq!(project.run("test -f . --no-expand").exits(0).out, "");
    let both = ["[Implied Pod] Always", "[Implied Pod] web-xxxxxxxxxx-xxxxx needs the label \"owner\""];
    assert_eq!(project.run("test -f . -o json --as-cluster").exits(1).messages(), both);
    assert_eq!(project.run("test -f . --as-cluster --no-expand").exits(0).out, "");
}

#[test]
fn a_policy_that_objects_to_the_workload_is_not_repeated() {
    let project = Project::of(&[&telling("Deployment, ReplicaSet, Pod", "input.review.kind.kind"), DEPLOYMENT]);
    assert_eq!(project.run("test -f . -o json").messages(), ["Deployment"]);
}

#[test]
fn a_workload_of_the_wrong_shape_is_left_to_the_policies() {
    let containers =
        "{containers: [1, {image: 2, resources: [], ports: [null], volumeMounts: 3}], volumes: a, tolerations: {}}";
    let templates =
        ["1", "{spec: []}", "{metadata: 1, spec: {}}", &format!("{{metadata: {{labels: []}}, spec: {containers}}}")];
    let kinds = [
        "apps/v1, kind: Deployment",
        "apps/v1, kind: StatefulSet",
        "apps/v1, kind: DaemonSet",
        "batch/v1, kind: Job",
        "batch/v1, kind: CronJob",
        "v1, kind: Pod",
        "v1, kind: Service",
    ];
    let specs = templates.map(|template| format!("{{template: {template}, jobTemplate: {{spec: {{template: {template}}}}}, selector: 1, volumeClaimTemplates: [{template}]}}"));
    let specs = Vec::from_iter(specs.iter().map(String::as_str).chain(["1", "[]", "null", containers]));
    let objects = kinds
        .iter()
        .flat_map(|kind| specs.iter().map(move |spec| format!("---\n{{apiVersion: {kind}, spec: {spec}}}\n")));
    let ran = Project::of(&[&telling("", "1")]).pipe(&objects.collect::<String>(), "test -f . -o json --as-cluster");
    assert_eq!(ran.exits(1).messages().len(), kinds.len() * specs.len());
}

#[test]
fn as_a_cluster_there_is_a_request_and_the_config_counts() {
    let who =
        Project::of(&[&telling("Pod", "[input.review.userInfo, input.review.resource.resource]"), &pod("name: web")]);
    let expected = r#"[{"groups": ["ops", "system:authenticated"], "username": "deployer"}, "pods"]"#;
    assert_eq!(who.run("test -f . -o json --as deployer --as-group ops").messages(), [expected]);

    let project = Project::of(&[TEMPLATE, &constraint("c", "", ""), CONFIG, &pod("name: web")]);
    project.run("test -f . -n a").exits(1);
    project.run("test -f . -n a --as-cluster").exits(0);
    project.run("test -f . -n b --as-cluster").exits(1);
    project
        .pipe(&namespace("name: b, labels: {admission.gatekeeper.sh/ignore: x}"), "test -f . -n b --as-cluster")
        .exits(0);
}

#[test]
fn an_object_sees_what_is_synced_and_what_came_before_it_but_not_itself() {
    let policy = telling("Pod", "[input.review.name, {name | data.inventory.namespace[_][_][_][name]}]");
    let unsynced = "{apiVersion: v1, kind: ConfigMap, metadata: {name: unsynced, namespace: default}}";
    let objects = [&*policy, CONFIG, &pod("name: old, namespace: default"), unsynced];
    let piped = [pod("name: new"), pod("name: old")].join("---\n");
    let seen = export(&objects, &["Pod"]).pipe(&piped, "test -f . -o json").messages();
    assert_eq!(seen, [r#"["new", {"old"}]"#, r#"["old", {"new"}]"#]);
    export(&objects, &[]).pipe(&piped, "test -f .").exits(1).prints("the export does not hold every Pod");
}

#[test]
fn a_lookup_of_what_was_not_exported_fails_and_is_not_taken_for_none() {
    let policy = telling("Pod", r#"count(witgate.list({"apiVersion": "v1", "kind": "Pod"}))"#);
    let run =
        |held| export(&[&policy, &pod("name: old, namespace: a")], held).pipe(&pod("name: new"), "test -f . -o json");
    assert_eq!(run(&["Pod"]).messages(), ["1"]);
    run(&[]).exits(1).prints("export with --include Pod,");
}

#[test]
fn a_policy_beside_an_export_replaces_its_namesake_and_half_an_export_is_refused() {
    let project = export(&[&telling("Pod", "1")], &[]).file("a.yaml", telling("Pod", "2"));
    assert_eq!(project.pipe(&pod("name: web"), "test -f . -o json").warns("this replaces").messages(), ["2"]);
    let index = std::fs::read_to_string(project.path("export.yaml")).unwrap();
    let project = project.file("export.yaml", index.replace("\"complete\":true", "\"complete\":false"));
    project.run("test -f .").refuses("this export was interrupted");
    project
        .file("export.yaml", index.replace("all.yaml", "gone.yaml"))
        .run("test -f .")
        .refuses("cannot find \"gone.yaml\"");
}

#[test]
fn a_run_that_could_not_judge_does_not_pass() {
    let (policy, web) = (telling("Secret", "1"), pod("name: web"));
    let exported = export(&[&policy, &pod("name: old, namespace: a")], &[]);
    exported.pipe(&web, "test -f .").exits(0);
    for piped in ["", "---\n# Source: web/templates/empty.yaml\n", &policy] {
        exported.pipe(piped, "test -f .").refuses("found nothing to judge");
    }
    exported.pipe(&web, "test -f . --namespace=").refuses("\"\" cannot name a namespace");
    exported.pipe(&format!("{policy}---\n{web}"), "test -f export.yaml").refuses("give the export's whole directory");
    exported.pipe(&web, "test -f . --chart absent").refuses("--chart absent: there is no such directory");
    export(&[&policy], &["Namespace"]).pipe(&web, "test -f . -n typo").exits(0).warns("has no namespace typo");
    let policies = Project::of(&[&policy]);
    policies.run("test -f . --as-cluster").refuses("found nothing to judge");
    policies.run("test -f .").exits(0).warns("warning: found nothing to judge");

    let index = std::fs::read_to_string(exported.path("export.yaml")).unwrap();
    let of_one = exported.file("export.yaml", index.replace("\"namespaces\":[]", "\"namespaces\":[\"a\"]"));
    let role = "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: r, namespace: b}}";
    of_one.pipe(&format!("{web}---\n{role}"), "test -f .").exits(0);
    of_one.pipe(&web, "test -f . -n b").refuses("this is in b, but the export holds the policies of a alone");
}

#[test]
fn a_namespace_among_the_files_keeps_the_labels_that_it_has_in_the_cluster() {
    let selective = constraint("c", "", "namespaceSelector: {matchLabels: {tier: prod}}");
    let project = export(&[TEMPLATE, &selective, &namespace("name: a, labels: {tier: prod}")], &["Namespace"]);
    for (metadata, code) in [("", 1), (", labels: {team: a}", 1), (", labels: {tier: test}", 0)] {
        let piped = [namespace(&format!("name: a{metadata}")), pod("name: web")].join("---\n");
        project.pipe(&piped, "test -f . -n a").exits(code);
    }
}

#[test]
fn validators_see_what_the_api_server_adds_after_the_mutators() {
    let policy = telling("Pod", "input.review.object.spec.containers[0].securityContext.appArmorProfile.type");
    let annotate = "{apiVersion: mutations.gatekeeper.sh/v1, kind: AssignMetadata, metadata: {name: armor}, spec: \
        {location: 'metadata.annotations.\"container.apparmor.security.beta.kubernetes.io/app\"', \
        parameters: {assign: {value: unconfined}}}}\n";
    let annotated =
        pod("name: web, annotations: {container.apparmor.security.beta.kubernetes.io/app: runtime/default}");
    assert_eq!(
        Project::of(&[&policy, &annotated]).run("test -f . -o json --as-cluster").messages(),
        ["RuntimeDefault"]
    );
    for flags in ["", " --as-cluster"] {
        let ran = Project::of(&[&policy, annotate, DEPLOYMENT]).run(&format!("test -f . -o json{flags}"));
        assert_eq!(ran.messages(), ["[Implied Pod] Unconfined"]);
    }
}

#[test]
fn mutators_run_by_name_whatever_their_action() {
    let mutator = |name: &str, action: &str| {
        let spec = format!("  source: {{module: default-labels}}\n  parameters: {{labels: {{first: {name}}}}}");
        manifest("ClusterWasmPolicy", &format!("name: {name}"), &format!("{spec}\n  action: {action}"))
    };
    let teller = telling("Pod", "input.review.object.metadata.labels.first");
    for [first, second] in [["warn", "deny"], ["deny", "warn"]] {
        let project = Project::of(&[&mutator("a", first), &mutator("b", second), &teller, &pod("name: web")]);
        let project = project.guest("default-labels");
        for flags in ["", " --as-cluster"] {
            assert_eq!(project.run(&format!("test -f . -o json{flags}")).messages(), ["a"], "{first}{flags}");
        }
    }
}

#[test]
fn a_waiver_on_a_workload_covers_what_is_made_of_it() {
    let cron_job = "apiVersion: batch/v1\nkind: CronJob\nmetadata: {name: web}\n\
        spec: {jobTemplate: {spec: {template: {spec: {containers: [{name: app, image: nginx}]}}}}}\n";
    let policy = telling("ReplicaSet, Job, Pod", "input.review.kind.kind");
    for (kind, workload) in [("Deployment", DEPLOYMENT), ("CronJob", cron_job)] {
        let waiver = |name: &str| {
            let workloads = format!("[{{namespace: default, kind: {kind}, name: {name}}}]");
            let spec = format!("  policies: [{{name: p}}]\n  workloads: {workloads}\n  expires: 2999-01-01T00:00:00Z");
            manifest("PolicyWaiver", "name: grace", &spec)
        };
        let project = Project::of(&[&policy, workload]);
        for command in ["test -f .", "test -f . --as-cluster"] {
            assert_eq!(project.pipe(&waiver("web"), command).exits(0).warns("is waived by grace").out, "");
            project.pipe(&waiver("other"), command).exits(1).prints("[Implied ");
        }
    }
}
