//! The commands on the administrators' pages, as they are written there.

use std::{env, fs, os::unix::fs::symlink};

use serde_json::json;
use witgate_tests::{Setup, TestCluster, documents, items, repository, run, steps, text, wait, witgate_binary};

use crate::support::*;

/// These need a registry, or a kubelet to give the Pod an address that the API server will proxy to.
const NEED_MORE: [&str; 5] = ["make image", "crane push", "helm install", "helm test", "kubectl get --raw"];

const TEMPLATE: &str = "
apiVersion: templates.gatekeeper.sh/v1
kind: ConstraintTemplate
metadata: {name: quiet}
spec:
  crd: {spec: {names: {kind: Quiet}}}
  targets: [{target: admission.k8s.gatekeeper.sh, rego: 'package quiet violation[{\"msg\": \"never\"}] { false }'}]
";
const CONSTRAINT: &str = "
apiVersion: constraints.gatekeeper.sh/v1beta1
kind: Quiet
metadata: {name: quiet}
spec: {match: {kinds: [{apiGroups: [''], kinds: [Service]}]}}
";

fn page(name: &str) -> String {
    fs::read_to_string(repository().join(format!("docs/{name}.md"))).unwrap()
}

/// The commands of a page's `sh` blocks, those inside lists too. No Pod runs here, so Helm cannot wait for one.
fn commands(name: &str) -> Vec<String> {
    let flat = page(name).lines().map(str::trim_start).collect::<Vec<_>>().join("\n");
    let all = steps(&flat).into_iter().filter(|step| step.shown.is_empty()).map(|step| step.command);
    let here = all.filter(|command| !NEED_MORE.iter().any(|start| command.starts_with(start)));
    here.map(|command| command.replace(" --wait", "")).collect()
}

#[tokio::test]
async fn the_commands_of_the_operators_pages_work() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, tenant, dir) = (cluster.admin(), cluster.tenant_named("team-a").await, tempfile::tempdir().unwrap());
    let budgets = page("authors/templates").split("```").nth(1).unwrap().trim_start_matches("yaml").to_owned();
    for (path, contents) in
        [("budgets.yaml", &*budgets), ("templates/a.yaml", TEMPLATE), ("constraints/a.yaml", CONSTRAINT)]
    {
        fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
        fs::write(dir.path().join(path), contents).unwrap();
    }
    for folder in ["charts", "docs"] {
        symlink(repository().join(folder), dir.path().join(folder)).unwrap();
    }
    tenant.kubectl(["create", "deployment", "web", "--image=web"]).await.success();
    for namespace in ["argocd", "gatekeeper-system"] {
        admin.kubectl(["create", "namespace", namespace]).await.success();
    }
    admin.kubectl(["create", "configmap", "argocd-cm", "-n", "argocd"]).await.success();
    let config = "{apiVersion: redhatcop.redhat.io/v1alpha1, kind: NamespaceConfig, metadata: {name: empty}, spec: {}}";
    for (api_version, kind) in [
        ("redhatcop.redhat.io/v1alpha1", "NamespaceConfig"),
        ("templates.gatekeeper.sh/v1", "ConstraintTemplate"),
        ("openreports.io/v1alpha1", "Report"),
        ("openreports.io/v1alpha1", "ClusterReport"),
    ] {
        wait(kind, async || admin.api(api_version, kind).await).await;
    }
    admin.apply(documents(config).remove(0)).await.unwrap();
    guard_config_maps(&cluster).await;

    let path = format!("{}:{}", witgate_binary().parent().unwrap().display(), env::var("PATH").unwrap());
    let follow = async |name| {
        let mut printed = String::new();
        for command in commands(name) {
            let mut bash = admin.command("bash");
            printed += &run(bash.args(["-c", &command]).current_dir(dir.path()).env("PATH", &path)).await.success();
        }
        printed
    };
    assert!(follow("authors/templates").await.contains("+ create PodDisruptionBudget team-a/web"));
    assert!(follow("contributors/reconciler").await.contains("wasmtemplate-team-a-budgets"));
    assert!(follow("administrators/migration").await.contains("quiet.constraints.gatekeeper.sh/quiet created"));
    let [ours, ratifys] =
        [(witgate_tests::NAMESPACE, "witgate-tls"), ("gatekeeper-system", "gatekeeper-webhook-server-cert")]
            .map(async |(namespace, name)| admin.within(namespace).get("v1", "Secret", name).await.unwrap());
    assert_eq!(ours.await["data"]["ca.crt"], ratifys.await["data"]["ca.crt"]);
    let deployment = admin.within(witgate_tests::NAMESPACE).get("apps/v1", "Deployment", "witgate").await.unwrap();
    let arguments: Vec<_> = items(&deployment["spec"]["template"]["spec"]["containers"][0]["args"]).collect();
    assert!(arguments.contains(&&json!("--gatekeeper-mode=own")) && arguments.contains(&&json!("--nco-mode=own")));
    assert!(follow("administrators/audit").await.contains("kind: Quiet"));
    assert_enforced(admin).await;
    follow("administrators/operations").await;
    wait("enforcement to be off", async || submit(admin, "bad").await).await;
    follow("administrators/install").await;
    let health = admin.within("argocd").get("v1", "ConfigMap", "argocd-cm").await.unwrap();
    assert!(text(&health, "/data/resource.customizations").contains("witgate.dev"));
    assert!(tenant.get("policy/v1", "PodDisruptionBudget", "web").await.is_some());
}
