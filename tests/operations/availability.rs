//! Replicas, certificates and the API server come and go while requests keep arriving.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Refusal, Setup, TestCluster, text, wait};

use crate::support::*;

pub(crate) async fn two_replicas(values: Value) -> TestCluster {
    let cluster = TestCluster::start(Setup::new().replicas(2).values(values)).await;
    guard_config_maps(&cluster).await;
    // Ready speaks for the lease holder. The other replica follows by its own watch.
    let review = review_of_bad_config_map("default");
    for replica in cluster.replicas() {
        let verdict = async || replica.post("/validate/cluster-deny", review.to_string()).await.unwrap();
        wait("a replica to have the policy", async || verdict().await.contains(DENIAL)).await;
    }
    cluster
}

#[tokio::test]
async fn a_rolling_restart_fails_no_request_and_a_killed_leader_is_succeeded() {
    let cluster = two_replicas(json!({"shutdownDelaySeconds": 3})).await;
    let quota = generate_quota(&cluster).await;

    cluster.audited().await;
    let audit = cluster.audit().settled(Duration::from_secs(1)).await;
    let failures = under_load(&cluster, async {
        for replica in cluster.replicas() {
            assert!(replica.stop().await.success());
            assert!(cluster.lease_holder().await.is_none_or(|holder| holder.name() != replica.name()));
            replica.spawn().await;
            cluster.serving().await;
        }
    });
    assert_eq!(failures.await, []);
    assert_eq!(audit.writes(), [], "a restart changes nothing");

    let leader = wait("a lease holder", async || cluster.lease_holder().await).await;
    under_load(&cluster, async {
        leader.kill();
        assert_repaired(&cluster, &quota).await;
    })
    .await;
    assert_ne!(cluster.lease_holder().await.unwrap().name(), leader.name());
    assert_enforced(cluster.admin()).await;
}

/// The Secret's certificate, once it is there.
async fn certificate(cluster: &TestCluster) -> Option<String> {
    let secret = cluster.admin().within(NAMESPACE).get("v1", "Secret", "witgate-tls").await?;
    Some(text(&secret, "/data/tls.crt").to_owned())
}

/// The API server keeps its connections open, so only new ones show whether a certificate is trusted.
async fn assert_trusted(cluster: &TestCluster) {
    for replica in cluster.replicas() {
        replica.is_trusted_by(&entry(cluster, "cluster-deny").await).await.unwrap();
    }
}

#[tokio::test]
async fn certificates_rotate_before_they_expire_and_fail_no_request() {
    let cluster = two_replicas(json!({"certificates": {"lifetime": "30s"}})).await;
    let mut seen = BTreeSet::new();
    // By the third, the first has expired.
    let rotations = wait("two rotations", async || {
        assert_trusted(&cluster).await;
        seen.extend(certificate(&cluster).await);
        seen.len() == 3
    });
    assert_eq!(under_load(&cluster, rotations).await, []);
}

#[tokio::test]
async fn a_deleted_or_spoilt_secret_and_a_wiped_authority_repair_themselves() {
    let cluster = two_replicas(json!({})).await;
    let admin = cluster.admin().within(NAMESPACE);
    let replaced = async |old: Value| {
        wait("every replica to serve a new certificate", async || {
            assert_trusted(&cluster).await;
            let secret = admin.refresh(&old).await.filter(|new| new["data"]["ca.crt"] != old["data"]["ca.crt"])?;
            let new_only = json!({"clientConfig": {"caBundle": secret["data"]["ca.crt"]}});
            for replica in cluster.replicas() {
                replica.is_trusted_by(&new_only).await.ok()?;
            }
            Some(())
        })
        .await;
    };
    let first_password = cluster.controller().secret().await;
    let failures = under_load(&cluster, async {
        let old = admin.get("v1", "Secret", "witgate-tls").await.unwrap();
        admin.delete("v1", "Secret", "witgate-tls").await.unwrap();
        replaced(old).await;
        let rubbish = json!({"data": {"tls.key": "cnViYmlzaA=="}});
        replaced(admin.patch("v1", "Secret", "witgate-tls", rubbish).await.unwrap()).await;
    });
    assert_eq!(failures.await, []);

    let is_turned_away = async |path: &str| cluster.controller().post_to(path, "{}").await.unwrap_err().code == 403;
    for path in ["/validate", "/mutate/tenant-deny", "/guard", "/decisions"] {
        assert!(is_turned_away(path).await, "{path}");
    }
    wait("the first password to lapse", async || is_turned_away(&format!("/{first_password}/validate")).await).await;

    let wipe = json!([{"op": "remove", "path": "/webhooks/2/clientConfig/caBundle"}]).to_string();
    admin.kubectl(["patch", VALIDATING, "witgate", "--type=json", "-p", &wipe]).await.success();
    wait("the authority", async || entry(&cluster, "cluster-deny").await["clientConfig"]["caBundle"].is_string()).await;
    assert_trusted(&cluster).await;
}

#[tokio::test]
async fn a_certificate_from_another_issuer_is_taken_up_and_never_written() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let (admin, controller) = (cluster.admin().within(NAMESPACE), cluster.controller());
    // The chart needs cert-manager's kinds. This test does its work, as its self-signed issuer would.
    for (kind, plural) in [("Issuer", "issuers"), ("Certificate", "certificates")] {
        admin.apply(definition("cert-manager.io", kind, plural)).await.unwrap();
        wait("the kind", async || admin.api("cert-manager.io/v1", kind).await).await;
    }
    cluster.upgrade(json!({"certificates": {"certManager": {"enabled": true}}})).await.success();
    let wanted = admin.get("cert-manager.io/v1", "Certificate", "witgate").await.unwrap()["spec"].take();
    let issue = async || {
        let issued = rcgen::generate_simple_self_signed([text(&wanted, "/dnsNames/0").to_owned()]).unwrap();
        let (certificate, key) = (issued.cert.pem(), issued.signing_key.serialize_pem());
        let data = json!({"tls.crt": certificate, "ca.crt": certificate, "tls.key": key});
        let metadata = json!({"name": wanted["secretName"]});
        admin
            .apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}))
            .await
            .unwrap()
    };

    let audit = cluster.audit();
    controller.spawn().await;
    wait("the lease", async || cluster.lease_holder().await).await;
    issue().await;
    cluster.serving().await;
    guard_config_maps(&cluster).await;
    let renewal = async {
        let new_only = json!({"clientConfig": {"caBundle": issue().await["data"]["ca.crt"]}});
        wait("the new certificate to be served", async || controller.is_trusted_by(&new_only).await).await;
        assert_trusted(&cluster).await;
    };
    let first = controller.secret().await;
    assert_eq!(under_load(&cluster, renewal).await, []);
    wait("the next password", async || controller.secret().await != first).await;
    let before_outage = controller.secret().await;
    controller.restart().await;
    wait("the password to be replaced", async || controller.secret().await != before_outage).await;
    assert!(audit.writes().iter().all(|write| write.name != "witgate-tls"));
}

#[tokio::test]
async fn with_every_replica_down_the_cluster_works_and_one_command_switches_enforcement_off_for_good() {
    let cluster = two_replicas(json!({})).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("down").await);
    let mut held = policy("WasmPolicy", "held", "", &["ConfigMap"]);
    held["metadata"]["finalizers"] = json!(["example.com/hold"]);
    let held = cluster.ready(&tenant.apply(held).await.unwrap()).await;
    cluster.replicas().for_each(|replica| replica.kill());

    assert!(submit(admin, "good").await.unwrap_err().message.contains("failed calling webhook"));
    for namespace in ["kube-system", "kube-node-lease", NAMESPACE] {
        submit(&admin.within(namespace), "bad").await.unwrap();
    }
    admin.create(object("coordination.k8s.io/v1", "Lease", "bad")).await.unwrap();
    admin.create(object("v1", "Secret", "bad")).await.unwrap();
    tenant.delete("witgate.dev/v1alpha1", "WasmPolicy", "held").await.unwrap();
    let patch = async |patch| tenant.patch("witgate.dev/v1alpha1", "WasmPolicy", "held", patch).await;
    let unguarded = patch(json!({"spec": {"serviceAccountName": "other"}})).await.unwrap_err();
    assert!(unguarded.message.contains("guard.witgate.dev"), "{unguarded}");
    patch(json!({"metadata": {"finalizers": null}})).await.unwrap();
    assert_eq!(admin.refresh(&held).await, None);

    admin.kubectl(["delete", "validatingwebhookconfiguration,mutatingwebhookconfiguration", "witgate"]).await.success();
    wait("enforcement to be off", async || submit(admin, "bad").await).await;

    for replica in cluster.replicas() {
        replica.start().await;
    }
    let policy = admin.get("witgate.dev/v1alpha1", "ClusterWasmPolicy", "config-maps").await.unwrap();
    cluster.not_ready(&policy, "helm upgrade").await;
    submit(admin, "bad").await.unwrap();
    assert_eq!(admin.get(WEBHOOKS, MUTATING, "witgate").await, None);

    cluster.upgrade(json!({})).await.success();
    cluster.ready(&policy).await;
    assert_enforced(admin).await;
}

#[tokio::test]
async fn readiness_says_what_it_waits_for_and_watches_outlive_the_api_server() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let (admin, controller) = (cluster.admin().within(NAMESPACE), cluster.controller());
    let mut frozen = object("v1", "Secret", "frozen");
    (frozen["metadata"]["name"], frozen["immutable"]) = (json!("witgate-tls"), json!(true));
    admin.create(frozen).await.unwrap();
    controller.spawn().await;
    wait("readiness to name the Secret and the cause", async || match controller.get("/readyz").await {
        Err(Refusal { code: 503, message }) if message.contains("witgate-tls") && message.contains("immutable") => {
            Ok(())
        }
        other => Err(other),
    })
    .await;
    controller.get("/healthz").await.unwrap();
    admin.delete("v1", "Secret", "witgate-tls").await.unwrap();
    cluster.serving().await;

    let quota = generate_quota(&cluster).await;
    cluster.kill_api_server();
    wait("the holder to step down", async || controller.log().contains("lost the lease")).await;
    controller.get("/readyz").await.unwrap();
    cluster.start_api_server().await;
    guard_config_maps(&cluster).await;
    assert_enforced(cluster.admin()).await;
    assert_repaired(&cluster, &quota).await;
}
