//! An upgrade under load from an earlier release, whose `target/dist` is named by `make test-node FROM=path`.

use std::{env, fs, path::PathBuf};

use serde_json::{Value, json};
use tokio::process::Command;
use witgate_tests::{Node, Refusal, User, documents, run, text, wait};

use crate::{
    install::{PINNED_IMAGES, submit_pod},
    support::*,
};

const IMAGE: &str = "witgate.invalid/released";

fn inputs() -> Vec<PathBuf> {
    let dist = env::var_os("WITGATE_RELEASE").filter(|path| !path.is_empty()).expect("FROM names a release");
    let files = fs::read_dir(dist).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    files.chain([witgate_test_guests::path("pinned-images")]).collect()
}

/// Installs the release, and gives the policies, templates and other objects with a `Ready` condition that it stores.
async fn install_and_fill(node: &Node, tenant: &User) -> Vec<Value> {
    let (cluster, archive) = (node.cluster(), node.input("witgate-image.tar"));
    run(Command::new("ctr").args(["-n", "k8s.io", "images", "import", "--base-name", IMAGE]).arg(archive))
        .await
        .success();
    let names = fs::read_dir(node.input("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let chart = names.into_iter().find(|name| name.ends_with(".tgz")).expect("the release has a packaged chart");
    node.install_chart(&chart, &[&format!("image.repository={IMAGE}")]).await.success();
    node.settled(2).await;

    // Audit reports this one.
    tenant
        .create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "old", "labels": {"bad": "yes"}}}))
        .await
        .unwrap();
    wait("the tenant's rights on modules", async || {
        run(tenant.command(node.input("witgate")).arg("push").arg(node.input("pinned-images.wasm"))).await.code
            == Some(0)
    })
    .await;
    let mut stored = vec![guard_config_maps(cluster).await, tenant.apply(PINNED_IMAGES).await.unwrap()];
    for object in documents(include_str!("release.yaml")) {
        let applied = wait("a kind to be served", async || cluster.admin().apply(&object).await).await;
        if text(&applied, "/apiVersion").starts_with("witgate.dev/") {
            stored.push(applied);
        }
    }
    for object in &stored {
        cluster.ready(object).await;
    }
    stored
}

async fn reported(tenant: &User) -> Option<Value> {
    tenant
        .list("openreports.io/v1alpha1", "Report")
        .await
        .into_iter()
        .find(|report| report.to_string().contains(DENIAL))
}

/// Asks each policy once about a good object and once about a bad one, and gives the first wrong answer.
async fn check_verdicts(tenant: &User, waived: &User) -> Result<(), String> {
    let secret = async |label| tenant.dry_run().create(object("v1", "Secret", label)).await;
    let answers: [(Result<Value, Refusal>, Option<&str>); 7] = [
        (submit(tenant, "good").await, None),
        (submit(tenant, "bad").await, Some(DENIAL)),
        (submit(waived, "bad").await, None),
        (submit_pod(tenant, "registry.example.com/web:1.4").await, None),
        (submit_pod(tenant, "web:latest").await, Some("is not from an allowed registry")),
        (secret("good").await, None),
        (secret("bad").await, Some("the Constraint refuses it")),
    ];
    for (answer, denial) in answers {
        match (&answer, denial) {
            (Ok(_), None) => {}
            (Err(refusal), Some(denial)) if refusal.message.contains(denial) => {}
            _ => return Err(format!("expected {denial:?}, got {answer:?}")),
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a build of an earlier release"]
fn an_upgrade_under_load_answers_rightly_and_keeps_every_object() {
    Node::test(inputs, async |node| {
        let (cluster, admin) = (node.cluster(), node.cluster().admin());
        let (tenant, waived) = (cluster.tenant_named("team-a").await, cluster.tenant_named("legacy").await);
        let stored = install_and_fill(&node, &tenant).await;
        let mut generated = vec![generate_quota(cluster).await];
        for (kind, name) in [("ServiceAccount", "builder"), ("ConfigMap", "settings")] {
            generated.push(wait("a generated object", async || tenant.get("v1", kind, name).await).await);
        }
        generated.push(wait("a Report", async || reported(&tenant).await).await);
        wait("all policies to be in force", async || check_verdicts(&tenant, &waived).await).await;

        let upgrade = async {
            node.install(&[]).await.success();
            let pods = node.settled(2).await;
            assert!(pods.iter().all(|pod| !text(pod, "/spec/containers/0/image").starts_with(IMAGE)));
            // A repair shows that a new replica has taken over.
            admin.patch("v1", "ResourceQuota", "kept", json!({"spec": {"hard": {"pods": "1"}}})).await.unwrap();
            wait("a repair", async || admin.refresh(&generated[0]).await.unwrap()["spec"]["hard"]["pods"] == "9").await;
        };
        let rounds = repeat_during(upgrade, async || check_verdicts(&tenant, &waived).await.unwrap()).await;
        eprintln!("{} answers during the upgrade, all right", rounds * 7);

        for object in &stored {
            cluster.ready(object).await;
        }
        wait("all to be ready", async || {
            let status = admin.witgate(["status", "-A"]).await;
            if status.code == Some(0) { Ok(()) } else { Err(status) }
        })
        .await;
        for object in &generated {
            assert_eq!(admin.refresh(object).await.unwrap()["metadata"]["uid"], object["metadata"]["uid"]);
        }
        assert!(reported(&tenant).await.is_some());
    });
}
