//! Checks against the public cases in `$WITGATE_CASES`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use witgate_rego::{Dialect, Engine, Error, Moment, Step};

use crate::files;

fn cases() -> PathBuf {
    std::env::var_os("WITGATE_CASES").expect("WITGATE_CASES names the folder of cases").into()
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn json_lines(name: &str) -> Vec<Value> {
    read(&cases().join(name)).lines().map(|line| serde_json::from_str(line).expect("a line of JSON")).collect()
}

fn documents(path: &Path) -> Vec<Value> {
    let parsed = witgate_yaml::parse(&read(path)).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    parsed.into_iter().map(|document| document.value).filter(Value::is_object).collect()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Numbers compare by value, and with `unordered` arrays compare as sets.
fn normal(value: &Value, unordered: bool) -> Value {
    match value {
        Value::Number(number)
            if number.is_f64() && number.as_f64().is_some_and(|n| n.fract() == 0.0 && n.abs() < 1e15) =>
        {
            json!(number.as_f64().map(|n| n as i64))
        }
        Value::Array(items) => {
            let mut items: Vec<_> = items.iter().map(|item| normal(item, unordered)).collect();
            items.sort_by_key(|item| unordered.then(|| item.to_string()));
            items.into()
        }
        Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), normal(value, unordered))).collect(),
        _ => value.clone(),
    }
}

#[test]
#[ignore = "needs WITGATE_CASES"]
fn conformance_cases_agree_with_opa_or_are_refused_as_unsupported() {
    let all = json_lines("opa-conformance.jsonl");
    let mut refused = 0;
    let mut wrong = Vec::new();
    for case in &all {
        let modules = files(items(&case["modules"]).iter().map(text));
        let path: Vec<_> = text(&case["entry"]).split('.').skip(1).collect();
        let input = case.get("input").map(Value::to_string);
        let data = case.get("data").unwrap_or(&json!({})).to_string();
        let got = match witgate_rego::evaluate(&modules, Dialect::V1, &path, input.as_deref(), &data) {
            Ok(Some(value)) => json!({"value": serde_json::from_str::<Value>(&value).unwrap_or(value.into())}),
            Ok(None) => json!({"undefined": true}),
            Err(Error::Refused(why)) if why.message.contains("is not supported") => {
                refused += 1;
                continue;
            }
            Err(Error::Refused(why)) => json!({"refused": why.to_string()}),
            Err(_) => json!({"error": true}),
        };
        let unordered = case["unordered"] == true;
        if normal(&got, unordered) != normal(&case["want"], unordered) {
            wrong.push(format!("{}: want {}, got {got}", case["note"], case["want"]));
        }
    }
    println!("{refused} of {} refused", all.len());
    assert!(wrong.is_empty(), "{} wrong:\n{}", wrong.len(), wrong.join("\n"));
    assert!(refused <= 1, "{refused} of {} refused", all.len());
}

fn review_of(object: &Value) -> Value {
    if object["kind"] == "AdmissionReview" {
        return object["request"].clone();
    }
    let (group, version) = text(&object["apiVersion"]).split_once('/').unwrap_or(("", text(&object["apiVersion"])));
    let mut review = json!({
        "kind": {"group": group, "version": version, "kind": object["kind"]}, "name": object["metadata"]["name"],
        "object": object, "oldObject": null, "operation": "", "uid": "", "userInfo": {},
    });
    if let Some(namespace) = object["metadata"].get("namespace") {
        review["namespace"] = namespace.clone();
    }
    review
}

fn messages(template: &Value, constraint: &Value, objects: &[Value], inventory: &[Value]) -> Vec<String> {
    let target = &template["spec"]["targets"][0];
    let source =
        items(&target["code"]).iter().find(|code| code["engine"] == "Rego").map_or(target, |code| &code["source"]);
    let modules = files([&source["rego"]].into_iter().chain(items(&source["libs"])).map(text));
    let dialect = if source["version"] == "v1" { Dialect::V1 } else { Dialect::V0 };
    let mut engine = Engine::default();
    let program = match engine.load(modules, dialect, &constraint["spec"]["parameters"].to_string()) {
        Ok(program) => program,
        Err(why) => return vec![why.to_string()],
    };
    for object in inventory.iter().filter(|_| program.reads_inventory) {
        let scope = object["metadata"]["namespace"].as_str().map_or(vec!["cluster"], |name| vec!["namespace", name]);
        let place = [&object["apiVersion"], &object["kind"], &object["metadata"]["name"]].map(text);
        engine.update_inventory(&[&scope[..], &place].concat(), Some(&object.to_string())).expect("an object");
    }
    let kinds: Vec<_> =
        items(&constraint["spec"]["match"]["kinds"]).iter().flat_map(|entry| items(&entry["kinds"])).collect();
    let mut messages = Vec::new();
    for review in objects.iter().map(review_of) {
        if objects.len() > 1 && !kinds.is_empty() && !kinds.contains(&&review["kind"]["kind"]) {
            continue;
        }
        engine.set_input(&review.to_string(), Moment::default()).expect("a review");
        match engine.review(program.id, Vec::new()).0 {
            Ok(Step::Done(found)) => messages.extend(found.into_iter().map(|violation| violation.message)),
            other => messages.push(format!("{other:?}")),
        }
    }
    messages.sort();
    messages
}

#[test]
#[ignore = "needs WITGATE_CASES"]
fn library_cases_give_the_messages_of_opa() {
    let all = json_lines("library-messages.jsonl");
    let mut wrong = Vec::new();
    for expected in &all {
        let folder = cases().join("gatekeeper-library").join(text(&expected["suite"]));
        let load = |name: &Value| documents(&folder.join(text(name)));
        let suite = documents(&folder.join("suite.yaml")).remove(0);
        let tests = items(&suite["tests"]).iter().filter(|test| test["name"] == expected["test"]);
        let named = tests.flat_map(|test| items(&test["cases"]).iter().map(move |case| (test, case)));
        // A suite may use one name for several cases.
        let got: Vec<_> = named
            .filter(|(_, case)| case["name"] == expected["case"])
            .map(|(test, case)| {
                let inventory: Vec<_> = items(&case["inventory"]).iter().flat_map(load).collect();
                json!(messages(
                    &load(&test["template"])[0],
                    &load(&test["constraint"])[0],
                    &load(&case["object"]),
                    &inventory
                ))
            })
            .collect();
        if !got.contains(&expected["rego"]) {
            wrong.push(format!("{expected}\n  got {got:?}"));
        }
    }
    assert!(wrong.is_empty() && !all.is_empty(), "{} wrong:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
#[ignore = "needs WITGATE_CASES"]
fn idioms_give_the_messages_of_gator() {
    let paths =
        fs::read_dir(cases().join("rego-idioms")).expect("the idioms").map(|entry| entry.expect("a file").path());
    let paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|extension| extension == "yaml")).collect();
    let mut wrong = Vec::new();
    for path in &paths {
        let all = documents(path);
        let want: Vec<String> = serde_json::from_str(&read(&path.with_extension("expected.json"))).expect("messages");
        let got = messages(&all[0], &all[1], &all, &all);
        if got != want {
            wrong.push(format!("{}\n  want {want:?}\n  got  {got:?}", path.display()));
        }
    }
    assert!(wrong.is_empty() && !paths.is_empty(), "{} wrong:\n{}", wrong.len(), wrong.join("\n"));
}
