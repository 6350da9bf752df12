//! Built components under the real `wasmtime` CLI, beside what witgate makes of the same input.

use std::process::Command;

use serde_json::{Value, json};

use crate::project::{Project, Ran, manifest, namespace, pod, run_in};

const OBJECTS: &str = "
kind: List
items:
- {apiVersion: v1, kind: Pod, metadata: {name: bare, labels: {on: 'yes'}}, spec: {hostPID: no, priority: 010}}
- {apiVersion: v1, kind: Pod, metadata: {generateName: web-, namespace: team-a}}
- {apiVersion: v1, kind: Pod, metadata: {name: far, namespace: unwritten}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: team-a, labels: {tier: web}}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: reader}}
---
{apiVersion: v1, kind: ConfigMapList, items: [{metadata: {name: settings, labels: {tier: web}}}]}
";

const REVIEWS: &str = "
apiVersion: admission.k8s.io/v1
kind: AdmissionReview
request:
  uid: '7'
  operation: UPDATE
  kind: {group: apps, version: v1, kind: Deployment}
  namespace: team-a
  subResource: ''
  dryRun: true
  userInfo: {username: deployer, groups: []}
  object: {metadata: {name: new}}
  oldObject: {metadata: {name: old}}
---
apiVersion: admission.k8s.io/v1
kind: AdmissionReview
request: {operation: DELETE, oldObject: {apiVersion: v1, kind: Pod, metadata: {name: gone}}}
---
apiVersion: admission.k8s.io/v1
kind: AdmissionReview
request:
  operation: CREATE
  kind: {group: '', version: v1, kind: Namespace}
  namespace: fresh
  object: {apiVersion: v1, kind: Namespace, metadata: {name: fresh}}
";

/// With the test guest built as `built.wasm`.
fn built(guest: &str) -> Project {
    let project = Project::new().guest(guest);
    project.run(&format!("build {guest}.wasm -o built.wasm")).exits(0);
    project
}

pub(crate) fn wasmtime(project: &Project, input: impl AsRef<[u8]>, arguments: &[&str]) -> Ran {
    std::fs::write(project.path("stdin"), input).unwrap();
    // Compiling is nearly all of a run's time. The test of docs/authors/components.md gives wasmtime no flag.
    let script = r#"wasmtime run -O opt-level=0,regalloc-algorithm=single-pass built.wasm "$@" < stdin"#;
    run_in(&project.path(""), Command::new("bash").args(["-c", script, "bash"]).args(arguments), "")
}

/// Judges `input` both ways, requires one verdict, and gives its messages.
#[track_caller]
fn agreed(project: &Project, input: &str, parameters: Value, home: &str) -> Vec<String> {
    let spec = json!({"source": {"file": "built.wasm"}, "parameters": parameters, "match": {"operations": ["*"]}});
    std::fs::write(project.path("policy.yaml"), manifest("ClusterWasmPolicy", "name: p", &format!("  {spec}")))
        .unwrap();
    let witgate = project.pipe(input, &format!("test -f policy.yaml -n {home} -o json"));
    let ran = wasmtime(project, input, &["--parameters", &parameters.to_string(), "-n", home, "-o", "json"]);
    let results = ran.json();
    let said = results.as_array().unwrap().iter().flat_map(|result| {
        result["violations"]
            .as_array()
            .unwrap()
            .iter()
            .map(|violation| &violation["message"])
            .chain([&result["failure"]])
    });
    let mut messages: Vec<_> = said.filter_map(Value::as_str).map(str::to_owned).collect();
    messages.sort();
    assert_eq!((ran.code, &messages), (witgate.code, &witgate.messages()));
    messages
}

/// Renders for `input` both ways, and requires the same objects.
#[track_caller]
fn rendered(project: &Project, input: &str, parameters: Value) -> Value {
    let spec = json!({"source": {"file": "built.wasm"}, "parameters": parameters});
    std::fs::write(project.path("template.yaml"), manifest("ClusterWasmTemplate", "name: t", &format!("  {spec}")))
        .unwrap();
    let witgate = project.pipe(input, "render -f template.yaml").exits(0);
    assert_eq!(wasmtime(project, input, &["-p", &parameters.to_string()]).exits(0).out, witgate.out);
    project.pipe(input, "render -f template.yaml -o json").json()
}

#[test]
fn a_policy_is_given_the_request_that_witgate_gives() {
    let project = built("misbehave");
    for home in ["default", "team-a"] {
        let requests = agreed(&project, &format!("{OBJECTS}---{REVIEWS}"), json!({"mode": "echo"}), home);
        assert_eq!(requests.len(), 9);
    }
    let arguments = ["-p", "mode: echo", "--old-object", &pod("name: before"), "-n", "a", "-o", "json"];
    let result = wasmtime(&project, pod("name: after"), &arguments).exits(1).json();
    let request: Value = serde_json::from_str(result[0]["violations"][0]["message"].as_str().unwrap()).unwrap();
    assert_eq!((&request["operation"], &request["name"]), (&json!("UPDATE"), &json!("after")));
    assert_eq!(request["oldObject"]["metadata"], json!({"name": "before", "namespace": "a"}));
}

#[test]
fn a_policy_for_pods_judges_the_pods_that_workloads_lead_to() {
    let project =
        Project::new().file("echo.rego", "package p\nviolation contains {\"msg\": json.marshal(input.review)}");
    project.run("build echo.rego --kind Pod -o built.wasm").exits(0);
    let template = json!({"template": {"spec": {"containers": [{"name": "app", "image": "nginx"}]}}});
    let limits = json!({"limits": [{"type": "Container", "default": {"cpu": "7"}}]});
    let input = [
        ("apps/v1", "Deployment", template.clone()),
        ("batch/v1", "CronJob", json!({"jobTemplate": {"spec": template}})),
        ("v1", "LimitRange", limits),
    ];
    let input = input.map(
        |(version, kind, spec)| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "a"}, "spec": spec}),
    );
    let input = json!(input).to_string();
    let messages = agreed(&project, &input, json!({}), "team-a");
    assert!(
        messages.len() == 2
            && messages.iter().all(|message| message.starts_with("[Implied Pod] ") && message.contains(r#""cpu":"7""#))
    );
    wasmtime(&project, &input, &["--no-expand"]).exits(0).warns("no object is of a kind");
}

#[test]
fn lookups_find_and_fail_as_in_witgate() {
    let project = built("misbehave");
    let queries = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "name": "settings"},
        {"apiVersion": "v1", "kind": "Namespace", "labelSelector": "tier in (web)"},
        {"apiVersion": "v1", "kind": "Pod"},
    ]);
    let found = agreed(&project, OBJECTS, json!({"mode": "lookup", "queries": queries}), "team-a").join("\n");
    assert!(
        found.contains(r#""name":"settings""#) && found.contains("ConfigMap settings needs a namespace"),
        "{found}"
    );
    for (mode, limit) in [("endless-lookups", "lookup-rounds limit"), ("many-lookups", "lookups limit")] {
        assert!(agreed(&project, &pod("name: a"), json!({"mode": mode}), "default")[0].contains(limit));
    }

    let fixture = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}";
    let parameters = json!({"mode": "lookup", "queries": [queries[0]]}).to_string();
    let ran = wasmtime(&project, pod("name: a"), &["--fixture", fixture, "--parameters", &parameters]).exits(1);
    let placed = r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"settings","namespace":"default"}}"#;
    assert_eq!(ran.out, format!("v1/Pod a: [{placed}]\n"));
}

#[test]
fn a_mutator_prints_what_it_leaves_and_a_bad_patch_denies() {
    let project = built("misbehave-mutator");
    let adding = |path: &str| json!({"patch": [{"op": "add", "path": path, "value": "x"}]});
    let ran = wasmtime(&project, pod("name: a"), &["-p", &adding("/spec/hostname").to_string()]).exits(0);
    let patched =
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: a\nspec:\n  containers:\n  - image: nginx\n    name: app\n";
    assert_eq!(ran.out, format!("{patched}  hostname: x\n"));

    let echo = json!({"mode": "echo", "patch": adding("/spec/hostname")["patch"]});
    assert!(agreed(&project, &pod("name: a"), echo, "default")[0].contains(r#""hostname":"x""#));
    assert!(agreed(&project, &pod("name: a"), adding("/kind"), "default")[0].contains("changes kind"));
    let undeclared = agreed(&built("misbehave"), &pod("name: a"), adding("/spec/hostname"), "default");
    assert!(undeclared[0].contains("does not describe itself as mutating"));
}

#[test]
fn a_guest_that_fails_never_exits_with_0_and_cannot_write_results() {
    let project = built("misbehave");
    assert_eq!(
        agreed(&project, &pod("name: a"), json!({"mode": "fail", "message": "no"}), "default"),
        ["the policy failed: no"]
    );
    for (mode, cause) in [("exit", "the guest exited instead of returning"), ("panic", "misbehaving on request")] {
        let ran = wasmtime(&project, pod("name: a"), &["-p", &format!("mode: {mode}")]).warns(cause);
        assert_ne!(ran.code, Some(0));
    }
    let ran = wasmtime(&project, pod("name: a"), &["-p", "{mode: print, message: chatter}"]).exits(0).warns("chatter");
    assert_eq!(ran.out, "");
    let ran = wasmtime(&project, pod("name: a"), &["-p", r#"{mode: deny, message: "a\n\e[2Jb"}"#]).exits(1);
    assert_eq!(ran.out, "v1/Pod a: a\\n\\u{1b}[2Jb\n");
}

#[test]
fn a_file_as_users_save_it_gives_the_clean_files_verdict() {
    let project = built("pinned-images");
    let clean = format!("# A comment\n---\n{}---\n", pod("name: web"));
    let expected =
        wasmtime(&project, &clean, &[]).exits(1).prints("v1/Pod web: container app: image nginx is not pinned");
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for input in [windows.into_bytes(), utf16] {
        assert_eq!(wasmtime(&project, input, &[]).exits(1).out, expected.out);
    }
    let pinned = wasmtime(&project, clean.replace("nginx", "'nginx:1'"), &[]).exits(0);
    assert_eq!((pinned.out.as_str(), pinned.err.as_str()), ("", ""));
    wasmtime(&project, namespace("name: a"), &[]).exits(0).warns("no object is of a kind that the component is for: ");
}

#[test]
fn bad_input_and_arguments_are_refused_with_their_place() {
    let (project, good) = (built("pinned-images"), pod("name: web").replace("nginx", "'nginx:1'"));
    let misspelt = "apiVersion: admission.k8s.io/v1\nkind: AdmissionReview\nrequest:\n  objekt: {}";
    let run_together = format!("{}{good}", pod("name: bad"));
    for (input, arguments, cause) in [
        (&b""[..], &[][..], "found no objects on standard input"),
        (b"a: 1\nb: \xff", &[], "<stdin>:2: this is not valid UTF-8"),
        (b"kind: Pod\nmetadata: {name: a}", &[], "<stdin>:1:1: apiVersion: every Kubernetes object needs one"),
        (misspelt.as_bytes(), &[], "<stdin>:4:3: request.objekt: unknown field; did you mean \"object\"?"),
        (run_together.as_bytes(), &[], "a second object starts here"),
        (good.as_bytes(), &["-p", "registry: [a]"], "parameters.registry: unknown field; did you mean \"registries\"?"),
        (good.as_bytes(), &["--fixture", "map.yaml"], "not a path: write --fixture \"$(cat FILE)\""),
        (good.as_bytes(), &["--fixture", ""], "--fixture is empty"),
        (good.as_bytes(), &["-p", ""], "--parameters is empty"),
        (good.as_bytes(), &["pod.yaml"], "objects come on standard input"),
    ] {
        wasmtime(&project, input, arguments).refuses(cause);
    }
    wasmtime(&project, "", &["--help"]).exits(0).prints("--parameters TEXT").prints("requireDigest:");
}

#[test]
fn a_template_prints_all_its_objects_or_none() {
    let namespaces = [namespace("name: a"), namespace("name: b")].join("---\n");
    let project = built("misbehave-template");
    assert_eq!(rendered(&project, &namespaces, json!({"mode": "echo"}))[1]["metadata"]["namespace"], "b");

    let in_a = "objects: [{apiVersion: v1, kind: ConfigMap, metadata: {name: x, namespace: a}}]";
    wasmtime(&project, &namespaces, &["-p", in_a]).refuses("for v1/Namespace b: rendered object 1 (ConfigMap x) is in");
    let anywhere = wasmtime(&project, namespace("name: b"), &["-p", in_a, "--allow-other-namespaces", "-o", "json"]);
    assert_eq!(anywhere.exits(0).json()[0]["metadata"]["namespace"], "a");
}

#[test]
fn rego_has_its_libraries_lookups_and_inventory() {
    let rego = r#"package main
import data.lib.names
violation contains {"msg": names.shout(other.metadata.name)} if some other in data.inventory.namespace[_].v1.Pod
violation contains {"msg": map.metadata.name} if {
  map := witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": input.parameters.map})
}"#;
    let library = "package lib.names\nshout(name) := upper(name)";
    let project = Project::new().file("policy.rego", rego).file("lib/text/names.rego", library);
    project.run("build -o built.wasm --kind Pod").exits(0);
    let mut messages = agreed(&project, OBJECTS, json!({"map": "settings"}), "team-a");
    messages.dedup();
    assert_eq!(messages, ["BARE", "FAR", "settings"]);
}

#[test]
fn cel_jinja_and_go_templates_run() {
    let cel = "validations:\n- {expression: object.metadata.name == params.name, message: misnamed}";
    let project = Project::new().file("names.yaml", cel);
    project.run("build names.yaml -o built.wasm").exits(0);
    let pods = [pod("name: a"), pod("name: b")].join("---\n");
    assert_eq!(agreed(&project, &pods, json!({"name": "a"}), "default"), ["misnamed"]);

    for (file, name, size) in
        [("map.j2", "subject.metadata.name", "parameters.size"), ("map.gotmpl", ".Name", ".Parameters.size")]
    {
        let template =
            format!("apiVersion: v1\nkind: Size\nmetadata:\n  name: {{{{ {name} }}}}\nsize: {{{{ {size} }}}}\n");
        let project = Project::new().file(file, template);
        project.run(&format!("build {file} -o built.wasm")).exits(0).warns("Built the template");
        let objects = rendered(&project, &namespace("name: a"), json!({"size": 3}));
        assert_eq!(
            (&objects[0]["metadata"], &objects[0]["size"]),
            (&json!({"name": "a", "namespace": "a"}), &json!(3))
        );
    }
}

#[test]
fn the_exports_can_be_invoked_on_the_same_file() {
    let invoke = |project: &Project, call: &str| {
        run_in(&project.path(""), Command::new("wasmtime").args(["run", "--invoke", call, "built.wasm"]), "").exits(0)
    };
    let compiled = built("misbehave");
    invoke(&compiled, "describe()").prints(r#"{summary: "Misbehaves on request", kinds: []"#);
    let source = Project::new().file("never.cel", "object.kind == 'Pod'");
    source.run("build never.cel -o built.wasm").exits(0);
    let request = json!({"operation": "CREATE", "kind": {"kind": "Job"}, "object": {"kind": "Job"}}).to_string();
    let call = format!(r#"review({request:?}, "{{}}", [])"#);
    invoke(&compiled, &call).prints("ok(done({violations: []}))");
    invoke(&source, &call).prints(r#"ok(done({violations: [{message: "failed expression: object.kind"#);
}

#[test]
fn keys_clash_as_in_witgate() {
    let rego = r#"package p
        claimed_keys contains {"key": rule.host, "noun": "host"} if some rule in input.review.object.spec.rules"#;
    let cel = "claims: [{expression: 'object.spec.rules.map(rule, rule.host)', noun: host}]";
    let project = Project::new().guest("unique-ingress-hosts").file("p.rego", rego).file("cel.yaml", cel);
    let ingress = |metadata: Value, host: &str| {
        let spec = json!({"rules": [{"host": host}]});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata, "spec": spec})
    };
    let kept = ingress(json!({"name": "kept", "namespace": "c"}), "x");
    let request = json!({"operation": "UPDATE", "object": kept, "oldObject": kept});
    let input = json!([
        ingress(json!({"name": "web"}), "x"),
        ingress(json!({"name": "shop"}), "x"),
        ingress(json!({"name": "blog"}), "y"),
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request},
    ]);
    for source in ["unique-ingress-hosts.wasm", "p.rego --kind Ingress", "cel.yaml --kind Ingress"] {
        project.run(&format!("build {source} -o built.wasm")).exits(0);
        assert_eq!(project.run("inspect built.wasm -o json").json()["claimsKeys"], true);
        let expected = ["shop", "web"].map(|name| format!("the host x clashes with x of the Ingress {name}"));
        assert_eq!(agreed(&project, &input.to_string(), json!({}), "a"), expected, "{source}");
    }
    let fixture = ["--fixture", &kept.to_string()];
    wasmtime(&project, input[0].to_string(), &fixture).exits(1).prints("an Ingress in another namespace");
}
