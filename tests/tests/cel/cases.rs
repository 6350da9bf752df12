//! Public ValidatingAdmissionPolicies, on objects to which the API server has given their defaults.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use witgate_tests::{items, text};

use crate::{engine::Engine, requests::Request, server::Server};

#[tokio::test]
#[ignore = "needs WITGATE_CASES"]
async fn public_admission_policies_give_their_stated_verdicts() {
    let cases = PathBuf::from(std::env::var_os("WITGATE_CASES").expect("WITGATE_CASES is set"));
    let lines = fs::read_to_string(cases.join("admission-policies/cases.jsonl")).unwrap();
    let (server, mut engine) = (Server::start().await, Engine::new());
    let (mut count, mut wrong) = (0, Vec::new());
    for line in lines.lines().map(|line| line.parse::<Value>().unwrap()) {
        let (spec, params) = (&line["resources"][0]["spec"], &line["resources"][2]);
        let program = engine.load(spec, params).unwrap_or_else(|refusal| panic!("{}: {refusal:?}", line["control"]));
        for case in items(&line["cases"]) {
            let object = &case["object"];
            let admin = server.admin().within(object["metadata"]["namespace"].as_str().unwrap_or("default"));
            let account = object["spec"]["serviceAccountName"].as_str().map(|name| ("ServiceAccount", name));
            for (kind, name) in [("Namespace", admin.namespace())].into_iter().chain(account) {
                // The object needs it, and it may exist already.
                _ = admin.create(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}})).await;
            }
            let namespace = admin.get("v1", "Namespace", admin.namespace()).await.unwrap();
            let api = admin.api(text(object, "/apiVersion"), text(object, "/kind")).await.unwrap();
            let request = Request { method: "POST", path: api.resource_url().to_owned(), body: Some(object.clone()) };
            let admission = match server.admission_request(&request).await {
                Ok(admission) => admission,
                Err(cause) => {
                    wrong.push(format!("{} {}: {cause}", line["control"], case["name"]));
                    continue;
                }
            };
            engine.set_request(&admission, &namespace);
            let mut resources =
                items(&spec["matchConstraints"]["resourceRules"]).flat_map(|rule| items(&rule["resources"]));
            let is_matched =
                resources.any(|resource| resource == "*" || *resource == admission["resource"]["resource"]);
            let violations = if is_matched { engine.violations(program) } else { Vec::new() };
            if violations.is_empty() != (case["expected"] == "pass") {
                wrong.push(format!("{} {}: {violations:?}", line["control"], case["name"]));
            }
            count += 1;
        }
    }
    assert!(wrong.is_empty() && count > 500, "{} of {count}:\n{}", wrong.len(), wrong.join("\n"));
}
