//! The reference configs, on files and in a cluster.

use std::{collections::BTreeSet, env, path::Path, time::Duration};

use witgate_tests::documents;

use super::*;

const SUBJECTS: &str = r#"
apiVersion: v1
kind: Namespace
metadata: {name: platform}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: egress, namespace: platform}, data: {proxy: "gate:3128"}}
---
apiVersion: v1
kind: Namespace
metadata:
  name: app-lab
  labels:
    example.com/plan: starter
    example.com/squad: Web
    example.com/shared: "true"
    example.com/billed: "true"
    example.com/proxied: "true"
    example.com/runner: "true"
    example.com/wants-preview: "true"
    auditors: reader
  annotations: {example.com/fenced: "true", ledger: "007", example.com/regions: "eu-west, us-east"}
---
apiVersion: v1
kind: Namespace
metadata:
  name: vault
  labels: {example.com/plan: starter, example.com/squad: data, example.com/stage: live, example.com/shared: "true"}
  annotations: {example.com/exposure: public}
---
apiVersion: v1
kind: Namespace
metadata: {name: shelf, labels: {example.com/catalogued: "true"}}
"#;

/// Every object, with a field that files and the API server agree on.
const EXPECTED: &str = r#"
- [ResourceQuota app-lab/starter, /metadata/name, starter]
- [ResourceQuota vault/starter, /metadata/name, starter]
- [RoleBinding app-lab/web-editors, /subjects/0/name, squad-Web]
- [NetworkPolicy app-lab/closed, /spec/podSelector, {}]
- [NetworkPolicy app-lab/open-metrics, /spec/ingress/0/from, [{namespaceSelector: {}}]]
- [ServiceAccount app-lab/experiments, /metadata/name, experiments]
- [ServiceAccount vault/loader, /metadata/name, loader]
- [ResourceQuota app-lab/exposure, /spec/hard, {services: "12", services.loadbalancers: "0"}]
- [ResourceQuota vault/exposure, /spec/hard, {services: "12"}]
- [RoleBinding app-lab/read-auditors, /subjects/0/name, auditors]
- [ConfigMap app-lab/billing, /data, {ledger: "007", dotted: <no value>, indexed: ""}]
- [ConfigMap app-lab/egress, /data/proxy, "gate:3128"]
- - Secret shelf/catalogue
  - /data/labels.json
  - eyJleGFtcGxlLmNvbS9jYXRhbG9ndWVkIjoidHJ1ZSIsImt1YmVybmV0ZXMuaW8vbWV0YWRhdGEubmFtZSI6InNoZWxmIn0=
- [ServiceAccount app-lab/runner, /metadata/labels/example.com~1purpose, ci]
- [Deployment app-lab/runner, /spec/replicas, 2]
- [Namespace /app-lab-preview, /metadata/labels/example.com~1preview-of, app-lab]
- [LimitRange app-lab-preview/ceiling, /spec/limits/0/type, Container]
- [ConfigMap app-lab/lab-regions, /data/us_east, enabled]
"#;

fn assert_intended(objects: &[Value]) {
    let name = |object: &Value| {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
        format!("{} {namespace}/{}", text(&object["kind"]), text(&object["metadata"]["name"]))
    };
    let expected = documents(EXPECTED).remove(0);
    let names: BTreeSet<_> = items(&expected).map(|row| text(&row[0]).to_owned()).collect();
    assert_eq!(objects.iter().map(name).collect::<BTreeSet<_>>(), names);
    for row in items(&expected) {
        let object = objects.iter().find(|object| row[0] == name(object)).expect("it was just seen");
        assert_eq!(object.pointer(text(&row[1])), Some(&row[2]), "{object:#}");
    }
}

#[tokio::test]
#[ignore = "needs WITGATE_CASES"]
async fn every_config_gives_its_objects_on_files_and_in_a_cluster_and_then_nothing_is_requested() {
    let folder = Path::new(&env::var_os("WITGATE_CASES").expect("WITGATE_CASES is set")).join("namespace-configs");
    let site = Site::alone("configs").await;
    let (cluster, admin, folder) = (&site.cluster, site.cluster.admin(), folder.to_str().unwrap());
    let subjects = cluster.file("subjects.yaml", SUBJECTS);
    let rendered = admin.witgate(["render", "-o", "json", "-f", folder, "-f", subjects.to_str().unwrap()]).await.json();
    assert_intended(rendered.as_array().unwrap());

    admin.apply(SUBJECTS).await.unwrap();
    served(cluster, NCO, CONFIG).await;
    admin.kubectl(["apply", "-f", folder]).await.success();
    let configs = admin.list(NCO, CONFIG).await;
    assert_eq!(configs.len(), 12);
    for config in &configs {
        assert_eq!(holding(&cluster.ready(config).await), SUCCESS);
    }
    let kinds = "namespaces,quota,limits,serviceaccounts,configmaps,secrets,rolebindings,networkpolicies,deployments";
    let live = admin.kubectl(["get", kinds, "-A", "-l", "witgate.dev/managed", "-o", "json"]).await.json();
    assert_intended(live["items"].as_array().unwrap());

    let audit = cluster.audit().settled(SEVERAL_SECONDS).await;
    tokio::time::sleep(Duration::from_secs(30)).await;
    assert_eq!(audit.requests(), []);
    assert_eq!(site.restart().await.writes_after_outage(), []);
    assert_eq!(admin.witgate(["diff", "-o", "json"]).await.json(), json!([]));
}
