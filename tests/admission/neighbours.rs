//! A policy's verdict does not depend on another's action or speed, nor on how far a watch is behind.

use futures::future::join_all;
use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_tests::{Setup, TestCluster, User, wait};

use crate::support::*;

const CLIENTS: usize = 60;
const ENDLESS: &str = r#"package endless
violation contains {"msg": "never"} if { r := numbers.range(1, 2000); r[_] + r[_] + r[_] + r[_] < 0 }"#;

fn on_pods(policy: Value, action: &str) -> Value {
    with(policy, json!({"spec": {"match": kinds("", "Pod"), "action": action}}))
}

fn labelling(name: &str, key: &str, action: &str) -> Value {
    let patch = json!([{"op": "add", "path": format!("/metadata/labels/{key}"), "value": name}]);
    with(misbehaving(name, json!({"patch": patch})), json!({"spec": {"action": action}}))
}

/// The refusals that many clients get who all send `object` at once, twice.
async fn refusals(user: &User, object: &Value) -> Vec<String> {
    let user = user.dry_run();
    let client = async |_| [user.create(object).await, user.create(object).await];
    let answers = join_all((0..CLIENTS).map(client)).await;
    answers.into_iter().flatten().filter_map(|answer| Some(answer.err()?.message)).collect()
}

#[tokio::test]
async fn policies_that_only_warn_or_record_and_run_to_their_limits_refuse_nothing() {
    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin();
    store(admin, Owner::Cluster, "misbehave", &witgate_test_guests::bytes("misbehave-mutator")).await;
    for is_tenants in [true, false] {
        let tenant = tenant_with(&cluster, "shed", "misbehave-mutator").await;
        let needs_label = r#"package p
violation contains {"msg": "unlabelled"} if not input.review.object.metadata.labels.mutated"#;
        let mut policies = vec![on_pods(rego("innocent", needs_label), "deny")];
        policies.push(on_pods(labelling("z-needed", "mutated", "deny"), "deny"));
        for action in ["warn", "dryrun"] {
            policies.push(on_pods(rego(&format!("endless-{action}"), ENDLESS), action));
            for mode in ["spin", "grow"] {
                policies.push(on_pods(misbehaving(&format!("{mode}-{action}"), json!({"mode": mode})), action));
            }
        }
        for policy in policies {
            match is_tenants {
                true => enforce(&cluster, &tenant, policy).await,
                false => enforce(&cluster, admin, for_cluster(policy, tenant.namespace())).await,
            };
        }
        let good = with(pod("good", "app:1"), json!({"metadata": {"labels": {"app": "good"}}}));
        assert_eq!(refusals(&tenant, &good).await, [""; 0], "of a tenant: {is_tenants}");
    }
}

#[tokio::test]
async fn a_tenants_slow_mutators_do_not_use_up_the_time_of_a_cluster_policy_on_expanded_pods() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, tenant) = (cluster.admin(), tenant_with(&cluster, "expanded", "misbehave-mutator").await);
    let expansion = json!({
        "apiVersion": "expansion.gatekeeper.sh/v1alpha1", "kind": "ExpansionTemplate", "metadata": {"name": "pods"},
        "spec": {
            "applyTo": [{"groups": ["apps"], "versions": ["v1"], "kinds": ["Deployment"]}],
            "templateSource": "spec.template",
            "generatedGVK": {"group": "", "version": "v1", "kind": "Pod"},
        },
    });
    wait("the kind to be served", async || admin.apply(&expansion).await).await;
    enforce(&cluster, admin, for_cluster(on_pods(rego("labels", NO_BAD_LABEL), "deny"), tenant.namespace())).await;
    let good = workload("Deployment", "shop", 1);
    let bad = with(good.clone(), json!({"spec": {"template": {"metadata": {"labels": {"bad": "label"}}}}}));
    wait("the expansion", async || tenant.dry_run().create(&bad).await.is_err()).await;
    for number in 0..9 {
        let spinning = misbehaving(&format!("slow-{number}"), json!({"mode": "spin"}));
        enforce(&cluster, &tenant, on_pods(spinning, if number % 2 == 0 { "dryrun" } else { "warn" })).await;
    }
    let dry_run = tenant.dry_run();
    let (good, bad) = tokio::join!(dry_run.create(good), dry_run.create(bad));
    good.unwrap();
    refused(bad, &["[Implied by pods] label"]);
}

#[tokio::test]
async fn mutators_run_by_name_whatever_their_action() {
    let cluster = TestCluster::shared().await;
    let (admin, module) = (cluster.admin(), cluster.unique("ordered"));
    store(admin, Owner::Cluster, &module, &witgate_test_guests::bytes("misbehave-mutator")).await;
    for is_tenants in [true, false] {
        let tenant = tenant_with(&cluster, "ordered", "misbehave-mutator").await;
        for actions in [["warn", "deny"], ["deny", "warn"], ["warn", "warn"]] {
            for (name, action) in ["a", "b"].into_iter().zip(actions) {
                let append =
                    json!([{"op": "add", "path": "/metadata/finalizers/-", "value": format!("example.com/{name}")}]);
                // A tenant may not patch finalizers.
                if is_tenants {
                    enforce(&cluster, &tenant, labelling(name, "last", action)).await;
                } else {
                    let spec = json!({"source": {"module": module}, "parameters": {"patch": append}});
                    let policy = with(labelling(name, "last", action), json!({"spec": spec}));
                    enforce(&cluster, admin, for_cluster(policy, tenant.namespace())).await;
                }
            }
            let given = with(
                config_map("probe", json!({"last": "none"})),
                json!({"metadata": {"finalizers": ["example.com/0"]}}),
            );
            let stored = &tenant.dry_run().create(given).await.unwrap()["metadata"];
            if is_tenants {
                assert_eq!(stored["labels"]["last"], "b", "{actions:?}");
            } else {
                assert_eq!(
                    stored["finalizers"],
                    json!(["example.com/0", "example.com/a", "example.com/b"]),
                    "{actions:?}"
                );
            }
        }
    }
}

/// A ValidatingAdmissionPolicy reads Namespaces from a watch, so it can do no better.
#[tokio::test]
async fn a_namespace_is_judged_by_the_labels_that_it_was_just_given() {
    let cluster = TestCluster::shared().await;
    let (admin, key) = (cluster.admin(), cluster.unique("closed"));
    let spec = json!({"spec": {"match": {"namespaceSelector": {"matchLabels": {&key: "true"}}, "namespaces": ["relabelled-*"]}}});
    let policy = with(rego(&key, NO_BAD_LABEL), with(spec, json!({"kind": "ClusterWasmPolicy"})));
    enforce(&cluster, admin, policy).await;
    let client = async |_| {
        let (user, mut wrong) = (admin.within(&cluster.namespace("relabelled").await), 0);
        for is_closed in [true, false].repeat(20) {
            let labels = json!({"metadata": {"labels": {&key: is_closed.to_string()}}});
            admin.patch("v1", "Namespace", user.namespace(), labels).await.unwrap();
            wrong += usize::from(probe(&user, json!({"bad": "label"})).await.is_err() != is_closed);
        }
        wrong
    };
    assert_eq!(join_all((0..8).map(client)).await, [0; 8]);
}
