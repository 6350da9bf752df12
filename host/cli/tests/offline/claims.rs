//! Keys that objects claim, and large lists, among files.

use serde_json::json;

use crate::{
    as_cluster::{export, telling},
    project::{Project, manifest},
};

fn policy() -> String {
    let source = json!({"cel": {"claims": [{"expression": "object.data.host"}]}});
    let spec = json!({"match": {"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap"]}]}, "source": source});
    manifest("ClusterWasmPolicy", "name: p", &format!("  {spec}"))
}

fn map(metadata: &str, host: &str) -> String {
    format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{{metadata}}}, data: {{host: {host}}}}}\n")
}

#[test]
fn an_object_clashes_with_others_and_never_with_itself() {
    let alone = [policy(), map("name: a", "a"), map("name: b, namespace: x", "b"), map("generateName: c-", "c")];
    let project = Project::of(&alone.each_ref().map(String::as_str)).file("twin.yaml", map("name: twin", "a"));
    for flags in ["", " --as-cluster", " -n x", " -n x --as-cluster"] {
        project.run(&format!("test -f all.yaml{flags}")).exits(0);
        let mut messages = project.run(&format!("test -f . -o json{flags}")).exits(1).messages();
        messages.sort();
        assert_eq!(messages, ["a", "twin"].map(|name| format!("the key a clashes with a of the ConfigMap {name}")));
    }
}

#[test]
fn objects_with_one_generate_name_clash_only_if_they_share_a_key() {
    for (hosts, code, count) in [(["a", "b", "c"], 0, 0), (["a", "b", "a"], 1, 2)] {
        let [first, second, third] = hosts.map(|host| map("generateName: p-", host));
        let project = Project::of(&[&policy(), &first, &second, &third]);
        for flags in ["", " --as-cluster"] {
            assert_eq!(project.run(&format!("test -f all.yaml -o json{flags}")).exits(code).messages().len(), count);
        }
    }
}

#[test]
fn an_export_that_lacks_the_holders_of_keys_fails() {
    let (policy, stored) = (policy(), map("name: stored, namespace: default", "a"));
    let test =
        |held: &[&str]| export(&[&policy, &stored], held).file("new.yaml", map("name: new", "a")).run("test -f .");
    test(&["ConfigMap"]).exits(1).prints("clashes with a of the ConfigMap stored");
    test(&[]).exits(1).prints("the export does not hold every ConfigMap that may have them; export with --include");
}

#[test]
fn a_large_list_leaves_out_only_the_object_that_is_created() {
    let list = r#"witgate.list({"apiVersion": "v1", "kind": "ConfigMap"})"#;
    let twins = format!("count([1 | {list}[_].data.host == input.review.object.data.host])");
    let maps = (0..100).map(|number| map(&format!("name: m{number}"), &format!("h{}", number / 2)));
    let project = Project::new().file("maps.yaml", Vec::from_iter(maps).join("---\n"));
    let project = project.file("policy.yaml", telling("ConfigMap", &twins));
    assert_eq!(project.run("test -f . -o json").messages(), ["2"; 100]);
    assert_eq!(project.run("test -f . -o json --as-cluster").messages(), ["1"; 100]);
}
