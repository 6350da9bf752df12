//! The chart's recommended policies, from the first install to the uninstall.

use std::{env, fs, os::unix::fs::symlink, time::Duration};

use serde_json::{Value, json};
use tokio::process::Command;
use witgate_tests::{NAMESPACE, Setup, TestCluster, documents, repository, run, steps, text, wait, witgate_binary};

use crate::lifecycle::helm;

const API: &str = "witgate.dev/v1alpha1";
const KIND: &str = "ClusterWasmPolicy";

fn values(policies: Value) -> Value {
    json!({"recommended": {"enabled": true, "policies": policies}})
}

fn pod(namespace: &str, is_restricted: bool) -> Value {
    let context = json!({
        "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
    });
    let container = json!({"name": "app", "image": "app", "securityContext": is_restricted.then_some(context)});
    let metadata = json!({"name": "web", "namespace": namespace});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}})
}

fn manual_section() -> String {
    let page = fs::read_to_string(repository().join("docs/authors/library.md")).unwrap();
    page.split("\n## ").find(|section| section.starts_with("The recommended set")).unwrap().to_owned()
}

async fn stored(cluster: &TestCluster, key: &str) -> Option<Value> {
    cluster.admin().get(API, KIND, &format!("recommended-{key}")).await
}

async fn in_force(cluster: &TestCluster, key: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let policy = wait(key, async || stored(cluster, key).await.filter(|policy| is_wanted(&policy["spec"]))).await;
    cluster.ready(&policy).await
}

/// What `helm test` runs.
async fn status_says(cluster: &TestCluster, words: &str) {
    wait(words, async || {
        let status = cluster.admin().witgate(["status", "--controller"]).await;
        if status.code == Some(1) && status.stdout.contains(words) { Ok(()) } else { Err(status.stdout) }
    })
    .await;
}

/// The manual's commands get a machine with only the binary, Helm and the chart, and no cluster.
async fn files_give_the_clusters_verdicts(cluster: &TestCluster, helm: &str) {
    let directory = tempfile::tempdir().unwrap();
    let on_path = |name: &str| {
        env::split_paths(&env::var_os("PATH").unwrap()).map(|dir| dir.join(name)).find(|path| path.exists())
    };
    let chart = repository().join("charts");
    for (name, target) in [("witgate", witgate_binary()), ("helm", on_path(helm).unwrap()), ("charts", chart)] {
        symlink(target, directory.path().join(name)).unwrap();
    }
    let commands: Vec<_> = steps(&manual_section()).into_iter().skip(2).map(|step| step.command).collect();
    let namespace = cluster.namespace("app").await;
    for (namespace, is_restricted, is_admitted) in
        [(&*namespace, false, false), (&namespace, true, true), ("kube-system", false, true), (NAMESPACE, false, true)]
    {
        let pod = pod(namespace, is_restricted);
        fs::write(directory.path().join("pod.yaml"), pod.to_string()).unwrap();
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &commands.join("\n")]).current_dir(&directory).env_clear().env("PATH", directory.path());
        let offline = run(shell.env("HOME", directory.path())).await;
        let admin = cluster.admin().within(namespace);
        wait("the default ServiceAccount", async || admin.get("v1", "ServiceAccount", "default").await).await;
        let refusal = admin.dry_run().create(&pod).await.err().map(|refusal| refusal.message);
        assert_eq!(
            (offline.code, refusal.is_none()),
            (Some((!is_admitted).into()), is_admitted),
            "{offline:?} {refusal:?}"
        );
        let denials: Vec<_> =
            refusal.iter().flat_map(|text| text.split("[recommended-pod-security] ").skip(1)).collect();
        assert_eq!(denials.len(), if is_admitted { 0 } else { 4 }, "{refusal:?}");
        assert_eq!(offline.stdout.matches("(deny)").count(), denials.len(), "{}", offline.stdout);
        for rule in denials.iter().map(|denial| denial.split_once(':').unwrap().0) {
            assert!(offline.stdout.contains(&format!("{rule}: ")), "{rule} is not in {}", offline.stdout);
        }
    }
    assert!(!directory.path().join(".cache/witgate").exists(), "something was compiled");
}

async fn the_set_follows_the_release(major: u8) {
    let helm = helm(major).await;
    let cluster = TestCluster::start(Setup::new().helm(&helm).values(json!({"recommended": {"enabled": true}}))).await;
    let admin = cluster.admin();
    for key in ["pod-security", "deletion-protection", "pinned-images", "resource-bounds"] {
        assert_eq!(in_force(&cluster, key, |_| true).await["status"]["active"]["library"], key);
    }
    admin.witgate(["status", "--controller", "--wait=60"]).await.success();
    files_give_the_clusters_verdicts(&cluster, &helm).await;

    // The manual's values change two policies, remove one, and name one that a user has already.
    let spec = json!({"source": {"library": "no-exec"}, "action": "dryrun"});
    let own = json!({"apiVersion": API, "kind": KIND, "metadata": {"name": "recommended-no-exec"}, "spec": spec});
    let own = admin.create(own).await.unwrap();
    let changed = documents(manual_section().split("```yaml").nth(1).unwrap().split("```").next().unwrap()).remove(0);
    cluster.upgrade(changed).await.success();
    in_force(&cluster, "pod-security", |spec| spec["parameters"]["level"] == "baseline").await;
    let pins = in_force(&cluster, "pinned-images", |spec| spec["action"] == "deny").await;
    assert_eq!(
        pins["spec"]["match"]["excludedNamespaces"],
        json!(["sandbox", "kube-system", "kube-node-lease", NAMESPACE])
    );
    wait("a policy that is turned off to go", async || stored(&cluster, "resource-bounds").await.is_none()).await;
    status_says(&cluster, "recommended-no-exec: a policy that is not the chart's has this name").await;

    admin.delete(API, KIND, "recommended-pod-security").await.unwrap();
    admin.patch(API, KIND, "recommended-pinned-images", json!({"spec": {"action": "dryrun"}})).await.unwrap();
    let before = in_force(&cluster, "pod-security", |spec| spec["existingViolations"] == "Allow").await;
    in_force(&cluster, "pinned-images", |spec| spec["action"] == "deny").await;

    cluster.upgrade(values(json!({"pod-security": {"parameters": {"level": "strict"}}}))).await.success();
    status_says(&cluster, "spec.parameters.level").await;
    assert_eq!(admin.refresh(&before).await.unwrap()["spec"], before["spec"]);
    cluster.upgrade(values(json!({}))).await.success();
    in_force(&cluster, "pod-security", |spec| spec["existingViolations"].is_null()).await;
    in_force(&cluster, "resource-bounds", |_| true).await;

    cluster.helm(&["uninstall", "witgate"]).await.success();
    assert!(cluster.controller().stop().await.success());
    wait("the chart's policies to go", async || admin.list(API, KIND).await.len() == 1).await;
    let left = admin.refresh(&own).await.unwrap();
    for field in ["/metadata/uid", "/metadata/generation", "/metadata/ownerReferences"] {
        assert_eq!(left.pointer(field), own.pointer(field), "{field}");
    }
}

#[tokio::test]
async fn with_helm_3_one_install_enforces_pod_security_and_files_agree() {
    the_set_follows_the_release(3).await;
}

#[tokio::test]
async fn with_helm_4_one_install_enforces_pod_security_and_files_agree() {
    the_set_follows_the_release(4).await;
}

#[tokio::test]
async fn a_gitops_tool_applies_and_prunes_a_policy_and_a_restart_rewrites_nothing() {
    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin();
    assert_eq!(admin.list(API, KIND).await, [] as [Value; 0]);
    let chart = repository().join("charts/witgate").display().to_string();
    let only = "--show-only=templates/recommended.yaml";
    let rendered = cluster.helm(&["template", "witgate", &chart, only, "--set=recommended.enabled=true"]).await;
    let manifest = cluster.file("recommended.yaml", rendered.success());
    admin.kubectl(["apply", "-f", &manifest.display().to_string()]).await.success();
    admin.witgate(["status", "--controller", "--wait=60"]).await.success();
    let status = stored(&cluster, "pod-security").await.expect("`helm test` waits for it")["status"].take();
    assert!(
        status["conditions"].as_array().unwrap().iter().any(|one| one["type"] == "Ready" && one["status"] == "True")
    );

    let audit = cluster.audit();
    cluster.controller().restart().await;
    cluster.serving().await;
    // Argo CD deletes in the foreground, which ends only when the policy has gone.
    admin.kubectl(["delete", "clusterrole/witgate-recommended-pod-security", "--cascade=foreground"]).await.success();
    wait("the policy to go", async || stored(&cluster, "pod-security").await.is_none()).await;
    wait("a lax Pod to be admitted", async || admin.dry_run().create(pod("default", false)).await).await;
    cluster.audit().settled(Duration::from_secs(1)).await;
    let mut writes = audit.writes().into_iter();
    assert_eq!(writes.find(|write| write.resource == "clusterwasmpolicies" && write.subresource.is_empty()), None);
    assert_eq!(text(&stored(&cluster, "pinned-images").await.unwrap(), "/spec/action"), "warn");
}
