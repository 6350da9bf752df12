//! The table of Kubernetes' types by which patches are checked and merged.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use witgate_semantics::kubernetes::openapi::{Type, short_name};
use witgate_tests::{Setup, TestCluster, check_generated, items, text};

#[tokio::test]
async fn the_table_of_types_is_the_api_servers() {
    let cluster = TestCluster::start(Setup::bare()).await;
    let get = async |path: &str| cluster.admin().get_text(path).await.unwrap().parse::<Value>().unwrap();
    let mut schemas = json!({});
    for path in get("/openapi/v3").await["paths"].as_object().unwrap().keys() {
        if let ["api", _] | ["apis", _, _] = path.split('/').collect::<Vec<_>>()[..] {
            let document = get(&format!("/openapi/v3/{path}")).await;
            schemas.as_object_mut().unwrap().extend(document["components"]["schemas"].as_object().unwrap().clone());
        }
    }
    let mut table = BTreeMap::new();
    let has_metadata = |schema: &Value| {
        schema["properties"]["metadata"]["allOf"][0]["$ref"].as_str().is_some_and(|name| name.ends_with(".ObjectMeta"))
    };
    for (name, schema) in schemas.as_object().unwrap().iter().filter(|(_, schema)| has_metadata(schema)) {
        for kind in items(&schema["x-kubernetes-group-version-kind"]) {
            let path = ["/group", "/version", "/kind"].map(|part| text(kind, part)).join("/");
            table.insert(path.trim_start_matches('/').to_owned(), json!(short_name(name)));
            add_with_parts(name, &schemas, &mut table);
        }
    }
    let lines: String = table.iter().map(|(name, json)| [name, " ", &json.to_string(), "\n"].concat()).collect();
    check_generated("common/semantics/src/kubernetes/types.txt", &lines);
}

/// Adds a struct, and those that it refers to.
fn add_with_parts(name: &str, schemas: &Value, table: &mut BTreeMap<String, Value>) {
    let schema = &schemas[name];
    if schema["properties"].is_null() || table.contains_key(short_name(name)) {
        return;
    }
    table.insert(short_name(name).to_owned(), json!(Type::of_built_in(schema, schemas)));
    for reference in schema.to_string().split(r##""$ref":"#/components/schemas/"##).skip(1) {
        add_with_parts(reference.split('"').next().unwrap(), schemas, table);
    }
}
