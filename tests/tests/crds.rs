//! The chart's CRDs and their reference in the manual are generated from the Rust types.

use std::{fmt::Write, fs};

use kube::ResourceExt;
use serde_json::{Value, json};
use witgate_tests::{GENERATE, check_generated, documents, items, repository, text};

/// Deleting a CRD deletes every object of its kind, so no uninstall or prune may.
const KEEP: [(&str, &str); 2] =
    [("helm.sh/resource-policy", "keep"), ("argocd.argoproj.io/sync-options", "Delete=false,Prune=false")];

#[test]
fn the_charts_generated_crds_match_the_rust_types() {
    let (dir, crds) = ("charts/witgate/files/crds", witgate_api::resources::crds());
    for mut crd in crds.iter().cloned() {
        crd.annotations_mut().extend(KEEP.map(|(key, value)| (key.to_owned(), value.to_owned())));
        let mut crd = json!(crd);
        crd.sort_all_objects();
        drop_empty_lists(&mut crd["spec"]["names"]);
        drop_empty_lists(&mut crd["spec"]["versions"][0]);
        let yaml = format!("# Generated from host/api by: {GENERATE}\n{}", serde_saphyr::to_string(&crd).unwrap());
        assert_eq!(documents(&yaml), [crd.clone()]);
        check_generated(&format!("{dir}/{}.yaml", text(&crd, "/spec/names/plural")), &yaml);
    }
    let files = fs::read_dir(repository().join(dir)).unwrap().count();
    assert_eq!(files, crds.len(), "{dir} holds a CRD that host/api does not");
}

#[test]
fn the_generated_reference_matches_the_rust_types() {
    let mut page = format!(
        "# Resource reference\n\nThe fields of `witgate.dev/v1alpha1`, as `kubectl explain` shows them and `{GENERATE}` \
        writes them here.\n"
    );
    let crds: Vec<_> = witgate_api::resources::crds().iter().map(|crd| json!(crd)).collect();
    let schema = |crd: &Value| crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone();
    for crd in &crds {
        let (kind, about) = (text(crd, "/spec/names/kind"), cell(text(&schema(crd), "/description")));
        let scope = if crd["spec"]["scope"] == "Cluster" { "Cluster-scoped" } else { "Namespaced" };
        write!(page, "\n## {kind}\n\n{scope}. {about}").unwrap();

        let mut rows = rows("", &schema(crd));
        let twin = crds.iter().find(|other| kind.strip_prefix("Cluster") == other["spec"]["names"]["kind"].as_str());
        if let Some(twin) = twin {
            let shared = self::rows("", &schema(twin));
            let field = |row: &String| row.split(" | ").next().map(str::to_owned);
            if shared.iter().all(|row| rows.iter().any(|other| field(other) == field(row))) {
                rows.retain(|row| !shared.contains(row));
                let twin = text(twin, "/spec/names/kind");
                write!(page, " Fields that are not listed are as in [{twin}](#{}).", twin.to_lowercase()).unwrap();
            }
        }
        page += if rows.is_empty() { "\n" } else { "\n\n| Field | Type | Meaning |\n|---|---|---|\n" };
        page.extend(rows);
    }
    check_generated("docs/reference/resources.md", &page);
}

/// A line of a table for each field below this schema.
fn rows(path: &str, schema: &Value) -> Vec<String> {
    if let Some(item) = schema.get("items") {
        return rows(&format!("{path}[]"), item);
    }
    let mut all = Vec::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        let required = if items(&schema["required"]).any(|listed| listed == name) { ", required" } else { "" };
        let default = field.get("default").map(|value| format!(", default `{value}`")).unwrap_or_default();
        let about = cell(field["description"].as_str().unwrap_or_default());
        all.push(format!("| `{path}` | {}{required}{default} | {about} |\n", type_of(field)));
        // These are Kubernetes' own types.
        if name != "conditions" && !is_selector(field) {
            all.extend(rows(&path, field));
        }
    }
    all
}

fn type_of(schema: &Value) -> String {
    if let Some(choices) = schema["enum"].as_array() {
        let choices: Vec<_> = choices.iter().filter_map(Value::as_str).map(|choice| format!("`{choice}`")).collect();
        choices.join(" or ")
    } else if is_selector(schema) {
        "label selector".to_owned()
    } else if let Some(item) = schema.get("items") {
        format!("list of {}", type_of(item))
    } else if schema["additionalProperties"].is_object() {
        format!("map of {}", type_of(&schema["additionalProperties"]))
    } else {
        schema["type"].as_str().unwrap_or("any").to_owned()
    }
}

fn is_selector(schema: &Value) -> bool {
    schema["properties"].get("matchExpressions").is_some()
}

fn cell(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|")
}

/// The API server drops them, which a GitOps tool would show as a difference for ever.
fn drop_empty_lists(object: &mut Value) {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.as_array().is_some_and(Vec::is_empty));
    }
}
