//! Keys that only one object may hold.

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Refusal, Replica, Setup, TestCluster, User, items, wait};

use crate::support::*;

const NETWORKING: &str = "networking.k8s.io/v1";
const BY_PORT: &str = r#"package ports
claimed_keys contains {"key": input.review.object.metadata.labels.port, "noun": "port"}
"#;

async fn with_port(user: &User, name: &str, port: &str) -> Result<Value, Refusal> {
    user.apply(config_map(name, json!({"port": port}))).await
}

/// Asks one replica about a creation that the API server never stores.
async fn is_granted(replica: &Replica, namespace: &str, name: &str, host: &str) -> bool {
    let object = with(ingress(name, host), json!({"metadata": {"namespace": namespace, "uid": name}}));
    let review =
        with(admission_review(&object, namespace), json!({"request": {"kind": {"group": "networking.k8s.io"}}}));
    let answer = replica.post("/validate/cluster-deny", review.to_string()).await.expect("an answer");
    let response = &answer.parse::<Value>().expect("JSON")["response"];
    assert!(response["allowed"] == true || response.to_string().contains("clashes with"), "{response}");
    response["allowed"] == true
}

async fn reservations(cluster: &TestCluster) -> usize {
    let all = cluster.admin().within(NAMESPACE).list(API, "KeyReservation").await;
    all.iter().map(|one| items(&one["spec"]["requests"]).count()).sum()
}

#[tokio::test]
async fn of_two_racing_requests_exactly_one_passes_through_two_replicas_and_a_failover() {
    let cluster = TestCluster::start(Setup::new().replicas(2)).await;
    let (first, second) = (cluster.tenant("first").await, cluster.tenant("second").await);
    unique_hosts(&cluster).await;
    let races = async |numbers: std::ops::Range<usize>| {
        let winners = stream::iter(numbers).map(|number| race([&first, &second], number)).buffered(4);
        let winners: Vec<_> = winners.collect().await;
        assert!(winners.iter().all(|count| *count == 1), "{winners:?}");
    };
    races(0..20).await;
    let holder = wait("a lease holder", async || cluster.lease_holder().await).await;
    let fail_over = async {
        wait("some races", async || {
            first.list(NETWORKING, "Ingress").await.len() + second.list(NETWORKING, "Ingress").await.len() > 25
        })
        .await;
        holder.kill();
        holder.start().await;
    };
    tokio::join!(races(20..60), fail_over);
    races(60..70).await;
    wait("the reservations to be removed", async || reservations(&cluster).await == 0).await;

    // The API server calls a tenant's policy beside the cluster's.
    let source = "package hosts\nclaimed_keys contains input.review.object.spec.rules[_].host\n";
    let of_tenant = with(rego("hosts", source), json!({"spec": {"match": kinds("networking.k8s.io", "Ingress")}}));
    enforce(&cluster, &first, of_tenant).await;
    for number in 0..20 {
        let [one, other] =
            ["one", "other"].map(|name| ingress(&format!("{name}-{number}"), &format!("both-{number}.test")));
        let (one, other) = tokio::join!(first.create(one), first.create(other));
        assert!(one.is_ok() != other.is_ok(), "{one:?} {other:?}");
    }

    let replicas: Vec<_> = cluster.replicas().collect();
    for number in 0..20 {
        let (name, host) = (format!("direct-{number}"), format!("direct-{number}.test"));
        let rival = format!("{name}-rival");
        let granted = tokio::join!(
            is_granted(replicas[0], first.namespace(), &name, &host),
            is_granted(replicas[1], second.namespace(), &rival, &host)
        );
        assert!(granted.0 != granted.1, "{host}: {granted:?}");
    }
}

#[tokio::test]
async fn a_claim_follows_its_object_and_lapses_without_one() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (owner, rival) = (cluster.tenant("owner").await, cluster.tenant("rival").await);
    owner.create(ingress("older", "older.test")).await.unwrap();
    unique_hosts(&cluster).await;
    assert!(is_granted(cluster.controller(), owner.namespace(), "unstored", "lapsing.test").await);
    let message = refused(rival.create(ingress("web", "lapsing.test")).await, &["not stored yet"]);
    assert!(!message.contains(owner.namespace()) && !message.contains("unstored"), "{message}");
    refused(rival.create(ingress("web", "older.test")).await, &["older.test clashes with an Ingress in another"]);

    let audit = cluster.audit();
    owner.dry_run().create(ingress("tried", "tried.test")).await.unwrap();
    refused(rival.dry_run().create(ingress("tried", "older.test")).await, &["clashes with"]);
    assert!(audit.writes().iter().all(|write| write.resource != "keyreservations"), "a dry run reserves nothing");
    rival.create(ingress("tried", "tried.test")).await.unwrap();

    // No pause anywhere: a key is free as soon as its object has let it go.
    for round in 0..10 {
        let (one, two) = (format!("one-{round}.test"), format!("two-{round}.test"));
        owner.apply(ingress("moving", &one)).await.unwrap();
        owner.apply(ingress("moving", &two)).await.unwrap();
        rival.apply(ingress("following", &one)).await.unwrap();
        refused(rival.apply(ingress("following", &two)).await, &["clashes with"]);
        owner.delete(NETWORKING, "Ingress", "moving").await.unwrap();
        rival.apply(ingress("following", &two)).await.unwrap();
    }

    cluster.admin().kubectl(["delete", "keyreservations", "--all", "-n", NAMESPACE]).await.success();
    assert!(is_granted(cluster.controller(), owner.namespace(), "unstored", "lapsing.test").await);
    cluster.controller().restart().await;
    cluster.restart_api_server().await;
    cluster.serving().await;
    refused(rival.create(ingress("web", "older.test")).await, &["clashes with"]);
    wait("the reservation to lapse", async || rival.create(ingress("web", "lapsing.test")).await).await;
    wait("the reservations to be removed", async || reservations(&cluster).await == 0).await;
}

#[tokio::test]
async fn a_tenant_with_huge_ingresses_or_too_many_hosts_hurts_no_other() {
    let values = json!({"limits": {"lookup-size": "1Mi", "namespace-claims": 10}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let (greedy, modest) = (cluster.tenant("greedy").await, cluster.tenant("modest").await);
    unique_hosts(&cluster).await;
    let huge = |number| {
        let metadata = json!({"annotations": {"padding": "x".repeat(250_000)}});
        with(ingress(&format!("huge-{number}"), &format!("huge-{number}.test")), json!({"metadata": metadata}))
    };
    for number in 0..10 {
        greedy.create(huge(number)).await.unwrap();
    }
    refused(greedy.create(huge(10)).await, &["namespace-claims limit of 10"]);
    modest.create(ingress("web", "web.test")).await.unwrap();
    let path = format!("/apis/{API}/namespaces/{NAMESPACE}/keyreservations");
    assert_eq!(greedy.get_text(&path).await.unwrap_err().code, 403);
}

#[tokio::test]
async fn a_tenants_policy_claims_keys_in_its_own_namespace_in_rego_and_in_cel() {
    let cluster = TestCluster::shared().await;
    let port =
        json!({"expression": "has(object.metadata.labels) ? [object.metadata.labels.port] : []", "noun": "port"});
    let in_cel = with(rego("ports", ""), json!({"spec": {"source": {"rego": null, "cel": {"claims": [port]}}}}));
    for policy in [rego("ports", BY_PORT), in_cel] {
        let (tenant, neighbour) = (cluster.tenant("claiming").await, cluster.tenant("beside").await);
        for (user, name) in [(&tenant, "older"), (&tenant, "twin"), (&neighbour, "theirs")] {
            with_port(user, name, if name == "theirs" { "81" } else { "80" }).await.unwrap();
        }
        enforce(&cluster, &tenant, policy.clone()).await;
        enforce(&cluster, &neighbour, policy).await;
        refused(with_port(&tenant, "new", "80").await, &["[ports] the port 80 clashes with 80 of the ConfigMap older"]);
        with_port(&tenant, "new", "81").await.unwrap();
        with_port(&neighbour, "new", "80").await.unwrap();
        tenant.patch("v1", "ConfigMap", "twin", json!({"data": {"still": "editable"}})).await.unwrap();
        wait("audit to report the pair", async || {
            let reports = json!(tenant.list("openreports.io/v1alpha1", "Report").await).to_string();
            ["of the ConfigMap older", "of the ConfigMap twin"].iter().all(|holder| reports.contains(holder))
        })
        .await;
    }
}

#[tokio::test]
async fn a_request_that_is_denied_or_only_warned_reserves_nothing_and_a_clash_replays() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("unreserved").await;
    enforce(&cluster, &tenant, rego("ports", BY_PORT)).await;
    enforce(&cluster, &tenant, rego("labels", NO_BAD_LABEL)).await;
    refused(tenant.create(config_map("bad", json!({"port": "80", "bad": "no"}))).await, &["[labels] no"]);
    with_port(&tenant, "good", "80").await.unwrap();
    refused(with_port(&tenant, "late", "80").await, &["of the ConfigMap good"]);

    let decisions: Value = tenant.witgate(["decisions", "-o", "json"]).await.success().parse().unwrap();
    let clash = items(&decisions).find(|decision| decision.to_string().contains("clashes with")).expect("a decision");
    let replayed = tenant.witgate(["replay", clash["id"].as_str().unwrap()]).await;
    mentions(&replayed.stdout, &["of the ConfigMap good"]);

    enforce(&cluster, &tenant, with(rego("ports", BY_PORT), json!({"spec": {"action": "warn"}}))).await;
    with_port(&tenant, "late", "80").await.unwrap();
    let any_kind = with(rego("any", BY_PORT), json!({"spec": {"match": null}}));
    refused(tenant.apply(any_kind).await, &["spec.match.kinds", "must name its kinds"]);
}

#[tokio::test]
async fn a_write_to_a_services_status_takes_no_held_key() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("by-status").await;
    let matches = with(kinds("", "Service"), json!({"namespaces": [tenant.namespace()]}));
    let spec = json!({"source": {"rego": BY_PORT}, "match": matches});
    enforce(&cluster, cluster.admin(), object("ClusterWasmPolicy", tenant.namespace(), spec)).await;
    for (name, port) in [("holder", "80"), ("rival", "81")] {
        let (metadata, spec) = (json!({"name": name, "labels": {"port": port}}), json!({"clusterIP": "None"}));
        tenant
            .create(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))
            .await
            .unwrap();
    }
    let patch = r#"--patch={"metadata": {"labels": {"port": "80"}}}"#;
    let arguments =
        ["patch", "service", "rival", "--subresource=status", "--type=merge", patch, "-n", tenant.namespace()];
    mentions(&cluster.admin().kubectl(arguments).await.stderr, &["clashes with 80 of the Service holder"]);
}

#[tokio::test]
async fn a_policy_that_cannot_read_the_stored_objects_fails_and_is_not_ready() {
    let readable = json!({"readRules": [{"apiGroups": [""], "resources": ["configmaps"]}]});
    let cluster = TestCluster::start(Setup::new().values(readable)).await;
    let tenant = cluster.tenant("blind").await;
    let source = "package hosts\nclaimed_keys contains input.review.object.spec.rules[_].host\n";
    let on_ingresses = with(rego("hosts", source), json!({"spec": {"match": kinds("networking.k8s.io", "Ingress")}}));
    let policy = tenant.apply(on_ingresses).await.unwrap();
    cluster.not_ready(&policy, "readRules").await;
    wait("the policy to fail", async || {
        let answer = tenant.dry_run().create(ingress("web", "web.test")).await;
        answer.is_err_and(|refusal| refusal.message.contains("keys are not known"))
    })
    .await;

    let readable = json!({"readRules": [{"apiGroups": ["*"], "resources": ["*"]}]});
    cluster.upgrade(readable).await.success();
    cluster.ready(&policy).await;
    tenant.create(ingress("web", "web.test")).await.unwrap();
    refused(tenant.create(ingress("twin", "web.test")).await, &["of the Ingress web"]);
}
