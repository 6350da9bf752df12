//! A tour of the main job on a real API server. Every step is checked, so `make test` runs it too.

mod stage;

use std::{env, fs, time::Duration};

use serde_json::{Value, json};
use stage::{Workdir, chapter, say};
use witgate_tests::{Setup, TestCluster, User, wait};

/// Audit follows a change with a pass, and rests for five seconds between passes.
const AUDITS_PAUSE: Duration = Duration::from_secs(7);
const QUIET: Duration = Duration::from_secs(10);

struct Demo {
    cluster: TestCluster,
    workdir: Workdir,
    tenant: User,
    neighbour: User,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    // Cargo passes the filters that are meant for other test binaries.
    let arguments: Vec<_> = env::args().skip(1).collect();
    let is_filtered_out = arguments.iter().any(|word| !word.starts_with('-') && !"demo".contains(word.as_str()));
    if is_filtered_out || arguments.iter().any(|word| word == "--ignored" || word == "--list") {
        return Ok(());
    }

    say("Starting etcd, an API server and a controller manager on loopback, and installing the chart with Helm.");
    let cluster = TestCluster::start(Setup::new()).await;
    let (tenant, neighbour) = (cluster.tenant_named("team-a").await, cluster.tenant_named("team-b").await);
    println!("The users team-a-admin and team-b-admin are each `admin` of one namespace, and nothing else.");

    let demo = Demo { cluster, workdir: Workdir::new()?, tenant, neighbour };
    demo.a_rust_policy().await;
    demo.rego_and_a_patch().await;
    demo.an_endless_loop().await?;
    demo.a_cluster_template().await;
    say("All four parts passed. `make cluster DIR=path` gives you a cluster like this one to try things on.");
    Ok(())
}

impl Demo {
    async fn a_rust_policy(&self) {
        let Self { workdir, tenant, neighbour, .. } = self;
        chapter("1. A tenant ships a policy written in Rust");
        say("Build it into a WebAssembly component, store that in the cluster, and bind it to parameters.");
        self.build_and_push("pinned-images").await;
        workdir.apply(tenant, "pinned-images.yaml").await;

        say("A bad Pod is refused with the policy's message, and a good one is admitted.");
        let bad = "kubectl run bad --image=nginx:latest";
        workdir.refused(tenant, bad, &["pinned-images", "image nginx:latest is not from an allowed registry"]).await;
        assert_eq!(tenant.get("v1", "Pod", "bad").await, None);
        workdir.run(tenant, "kubectl run good --image=registry.example.com/web:1.4").await.success();

        say("The neighbouring namespace is untouched.");
        workdir.run(neighbour, bad).await.success();
    }

    async fn rego_and_a_patch(&self) {
        let Self { workdir, tenant, neighbour, .. } = self;
        chapter("2. Inline Rego, and a policy that patches");
        say("Rego needs no build step. Its engine runs in the same sandbox.");
        workdir.apply(tenant, "owned.yaml").await;
        let unowned = "kubectl run web --image=registry.example.com/web:1.4";
        workdir.refused(tenant, unowned, &["owned", "the label owner is missing"]).await;
        workdir.run(tenant, &format!("{unowned} --labels=owner=shop")).await.success();
        workdir.run(neighbour, unowned).await.success();

        say("A mutating policy's patch reaches the stored object: nobody typed the label team.");
        self.build_and_push("default-labels").await;
        workdir.apply(tenant, "default-labels.yaml").await;
        workdir
            .run(tenant, "kubectl run patched --image=registry.example.com/web:1.4 --labels=owner=shop")
            .await
            .success();
        let labels = workdir.run(tenant, "kubectl get pod patched -o jsonpath={.metadata.labels}").await.json();
        assert_eq!(labels, json!({"owner": "shop", "team": "a"}));
    }

    async fn an_endless_loop(&self) -> std::io::Result<()> {
        let Self { cluster, workdir, tenant, neighbour } = self;
        chapter("3. A policy that loops for ever");
        say("The neighbour uploads a test guest that never returns. It is stopped, and named.");
        fs::copy(witgate_test_guests::path("misbehave"), workdir.dir().join("misbehave.wasm"))?;
        workdir.run(neighbour, "witgate push misbehave.wasm").await.success();
        workdir.apply(neighbour, "endless.yaml").await;
        workdir.refused(neighbour, "kubectl create configmap settings", &["endless", "call-time limit"]).await;

        say("The same controller process keeps serving.");
        cluster.controller().assert_running();
        workdir.refused(tenant, "kubectl run late --image=nginx:latest", &["is not pinned"]).await;
        workdir.run(tenant, "kubectl create configmap settings").await.success();
        Ok(())
    }

    async fn a_cluster_template(&self) {
        let Self { cluster, workdir, tenant, neighbour } = self;
        let admin = cluster.admin();
        chapter("4. A cluster template keeps objects in place");
        say("The cluster's administrator gives each labelled namespace a quota and a RoleBinding.");
        workdir.run(admin, "kubectl label namespace team-a team-b tenant=true").await.success();
        workdir.apply(admin, "starter.yaml").await;
        for user in [tenant, neighbour] {
            assert_eq!(cpu_quota(user).await, Some(json!("500m")));
            assert_eq!(
                viewers(user).await.expect("the binding")["subjects"][0]["name"],
                format!("{}-viewers", user.namespace())
            );
        }
        assert_eq!(cpu_quota(admin).await, None, "the namespace default is not labelled");

        say("The API server stores both differently from how they were written: 500m for 0.5, and an added apiGroup.");
        let show_quota = "kubectl get quota starter -o jsonpath={.spec.hard}";
        workdir.run(tenant, show_quota).await.success();
        let subjects = workdir.run(tenant, "kubectl get rolebinding viewers -o jsonpath={.subjects}").await.json();
        assert_eq!(subjects[0]["apiGroup"], "rbac.authorization.k8s.io");

        say("An edit is reverted, and a deleted object returns.");
        workdir
            .run(admin, r#"kubectl patch quota starter -n team-a -p {"spec":{"hard":{"cpu":"64"}}}"#)
            .await
            .success();
        wait("the edit to be reverted", async || cpu_quota(tenant).await == Some(json!("500m"))).await;
        workdir.run(tenant, show_quota).await.success();
        workdir.run(tenant, "kubectl delete rolebinding viewers --wait=false").await.success();
        wait("the binding to return", async || viewers(tenant).await).await;
        workdir.run(tenant, "kubectl get rolebinding viewers").await.success();

        say("Audit has meanwhile found the Pod that is older than the policy owned.");
        let reported = async || json!(tenant.list("openreports.io/v1alpha1", "Report").await).to_string();
        wait("audit's Report", async || reported().await.contains("the label owner is missing")).await;

        say("Then the controller is silent. Reading the API server's audit log for 10 seconds...");
        let audit = cluster.audit().settled(AUDITS_PAUSE).await;
        tokio::time::sleep(QUIET).await;
        let (writes, renewals) = (audit.writes(), audit.entries().iter().filter(|entry| entry.is_write()).count());
        assert_eq!(writes, []);
        assert!(renewals > 0, "the audit log does not record the controller");
        println!("    {} writes, apart from {renewals} lease renewals", writes.len());
    }

    async fn build_and_push(&self, name: &str) {
        self.workdir.run(&self.tenant, &format!("witgate build policies/{name} -o {name}.wasm")).await.success();
        self.workdir.run(&self.tenant, &format!("witgate push {name}.wasm")).await.success();
    }
}

async fn cpu_quota(user: &User) -> Option<Value> {
    Some(user.get("v1", "ResourceQuota", "starter").await?["spec"]["hard"]["cpu"].take())
}

async fn viewers(user: &User) -> Option<Value> {
    user.get("rbac.authorization.k8s.io/v1", "RoleBinding", "viewers").await
}
