//! Objects that the API server stores differently from how they are written, rewrites at each apply, or refuses.

use std::{env, fs, path::Path, time::Duration};

use serde_json::json;

use crate::site::*;

#[tokio::test]
#[ignore = "needs WITGATE_CASES"]
async fn every_stored_form_converges_or_is_explained_and_then_nothing_is_requested() {
    let folder = Path::new(&env::var_os("WITGATE_CASES").expect("WITGATE_CASES is set")).join("stored-forms");
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|path| path.extension().is_some_and(|extension| extension == "yaml"));
    assert!(!files.is_empty());

    let site = Site::alone("forms").await;
    let account = site.powerful_account().await;
    let stamped = site.cluster.namespace("stamped").await;
    let _stamper = stamper(&site.cluster, &stamped).await;
    let both = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": [site.name, stamped]}]});
    let mut templates = Vec::new();
    for path in &files {
        let (name, jinja) = (path.file_stem().unwrap().to_str().unwrap(), fs::read_to_string(path).unwrap());
        let mut more = json!({"serviceAccountName": account, "allowOtherNamespaces": true});
        if !name.starts_with("clusterrole") {
            more["forEach"] = json!({"labelSelector": both});
        }
        templates.push(site.admin.apply(site.manifest(name, &jinja, more)).await.unwrap());
    }
    for template in &templates {
        if template["metadata"]["name"] == "deployment-duplicate-env" {
            let condition = site.cluster.not_ready(template, "Invalid").await;
            assert_says(text(&condition["message"]), &["duplicate entries", "MODE", "merge the items of that list"]);
        } else {
            site.cluster.ready(template).await;
        }
    }

    let audit = site.cluster.audit().settled(Duration::from_secs(1)).await;
    tokio::time::sleep(Duration::from_secs(30)).await;
    assert_eq!(audit.requests(), []);
    assert_eq!(site.restart().await.writes_after_outage(), []);
    let differences = site.admin.witgate(["diff", "-o", "json"]).await.json();
    let is_the_duplicate =
        |difference: &serde_json::Value| difference["template"] == "ClusterWasmTemplate/deployment-duplicate-env";
    assert!(differences.as_array().unwrap().iter().all(is_the_duplicate), "{differences:#}");
}
