//! What the chart renders, and the rights that it grants.

use serde_json::{Value, json};
use tokio::process::Command;
use witgate_limits::{Limit, Limits};
use witgate_tests::{CONTROLLER_USER, Container, NAMESPACE, Output, TestCluster, documents, repository, run};

async fn render(values: Value) -> Output {
    let mut helm = Command::new("helm");
    helm.args(["template", "witgate", "charts/witgate", "--namespace", NAMESPACE]).current_dir(repository());
    for (key, value) in values.as_object().unwrap() {
        helm.arg(format!("--set-json={key}={value}"));
    }
    run(&mut helm).await
}

fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("no {kind}"))
}

#[tokio::test]
async fn every_limit_is_a_value_and_reaches_the_controller_whole() {
    let defaults = Limits::default();
    let mut limits: Value = Limit::ALL.iter().map(|limit| (limit.name(), defaults.show(*limit))).collect();
    // Helm prints a large number with an exponent unless told otherwise.
    limits["output"] = json!(4 << 20);
    // If this fails for a new limit, add its name to values.schema.json.
    let objects = documents(&render(json!({"limits": limits})).await.success());
    let container = Container::of(of_kind(&objects, "Deployment"), "pod", [127, 0, 0, 1].into());
    let settings = container.arguments.iter().filter_map(|argument| argument.strip_prefix("--limit="));
    let settings: Vec<_> = settings.map(|setting| setting.parse().unwrap()).collect();
    assert_eq!((settings.len(), Limits::with(&settings).unwrap()), (Limit::ALL.len(), defaults));
}

#[tokio::test]
async fn a_mistaken_value_is_refused_by_name() {
    for (values, named) in [
        (json!({"replicaCount": 3}), "replicaCount"),
        (json!({"limits.ram": "1Gi"}), "ram"),
        (json!({"limits.memory": "1GB"}), "memory"),
        (json!({"webhook.failurePolicy": "Open"}), "failurePolicy"),
        (json!({"tenants.kinds": ["apps/Deployment"]}), "kinds"),
        (json!({"recommended.policies.pod-security.level": "baseline"}), "level"),
        (json!({"networkPolicy.enabled": true}), "networkPolicy.from"),
        (json!({"webhook.exemptNamespaces": ["*"]}), "exemptNamespaces"),
        (json!({"webhook.exemptNamespaces": ["open*shift"]}), "exemptNamespaces"),
        (json!({"env.PROXY": {"secretKeyRef": {}}}), "valueFrom"),
    ] {
        let error = render(values).await.failure();
        assert!(error.contains(named), "{error}");
    }
}

#[tokio::test]
async fn with_every_option_on_the_objects_are_valid_and_the_pod_is_restricted() {
    let cluster = TestCluster::shared().await;
    let values = json!({
        "port": cluster.controller().address().port(),
        "service.port": cluster.controller().address().port(),
        "autoscaling.enabled": true,
        "networkPolicy": {"enabled": true, "from": [{"ipBlock": {"cidr": "127.0.0.0/8"}}]},
        "certificates.certManager.enabled": true,
        "monitoring": {"labels": {"release": "prometheus"}, "serviceMonitor": true, "alerts": true, "dashboard": true},
        "image": {"digest": format!("sha256:{}", "0".repeat(64)), "pullSecrets": [{"name": "registry"}]},
        "writer.extraRules": [{"apiGroups": ["policy"], "resources": ["poddisruptionbudgets"], "verbs": ["get"]}],
        "podLabels": {"answer": "no"},
        "env": {"NOTE": "a: b # c", "TMPDIR": "/var/cache/witgate/tmp"},
    });
    let objects = documents(&render(values).await.success());
    let others = ["Issuer", "Certificate", "ServiceMonitor", "PrometheusRule"];
    for kind in others.into_iter().chain(["HorizontalPodAutoscaler", "NetworkPolicy", "PodDisruptionBudget"]) {
        assert_eq!(of_kind(&objects, kind)["metadata"]["namespace"], NAMESPACE);
    }
    for object in objects.iter().filter(|object| others.iter().all(|kind| object["kind"] != *kind)) {
        cluster.admin().dry_run().apply(object).await.unwrap_or_else(|error| panic!("{}: {error}", object["kind"]));
    }

    let namespace = cluster.namespace("restricted").await;
    let enforce = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    cluster.admin().patch("v1", "Namespace", &namespace, enforce).await.unwrap();
    let mut spec = of_kind(&objects, "Deployment")["spec"]["template"]["spec"].clone();
    spec["serviceAccountName"] = json!("default");
    let pod = |spec: &Value| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "witgate"}, "spec": spec});
    let admin = cluster.admin().within(&namespace).dry_run();
    let lax = pod(&json!({"containers": [{"name": "lax", "image": "lax"}]}));
    witgate_tests::wait("the standard to be enforced", async || admin.create(&lax).await.is_err()).await;
    admin.create(pod(&spec)).await.unwrap();
}

#[tokio::test]
async fn replicas_go_only_to_the_images_architectures_and_no_registry_has_its_default_name() {
    let pod = async |values| {
        of_kind(&documents(&render(values).await.success()), "Deployment")["spec"]["template"]["spec"].clone()
    };
    let required =
        |terms: Value| json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let among = |key: &str, values: &[&str]| json!({"key": key, "operator": "In", "values": values});
    let default = pod(json!({})).await;
    assert_eq!(default["containers"][0]["image"], format!("witgate.invalid/witgate:{}", env!("CARGO_PKG_VERSION")));
    let amd64 = among("kubernetes.io/arch", &["amd64"]);
    assert_eq!(default["affinity"], json!({"nodeAffinity": required(json!([{"matchExpressions": [amd64]}]))}));

    let (pool, name) = (among("pool", &["system"]), among("metadata.name", &["one"]));
    let affinity = required(json!([{"matchExpressions": [pool]}, {"matchFields": [name]}]));
    let both = pod(json!({"image.architectures": ["amd64", "arm64"], "affinity.nodeAffinity": affinity})).await;
    let either = among("kubernetes.io/arch", &["amd64", "arm64"]);
    let terms = json!([{"matchExpressions": [pool, either]}, {"matchFields": [name], "matchExpressions": [either]}]);
    assert_eq!(both["affinity"]["nodeAffinity"], required(terms));
    assert_eq!(pod(json!({"nodeSelector": {"kubernetes.io/arch": "arm64"}})).await["affinity"], Value::Null);
}

#[tokio::test]
async fn a_replica_can_take_the_hosts_network_and_its_environment_from_secrets() {
    let cluster = TestCluster::shared().await;
    let (from_key, from_all) =
        (json!({"secretKeyRef": {"name": "proxy", "key": "url"}}), json!([{"secretRef": {"name": "more"}}]));
    let values = json!({"hostNetwork": true, "env": {"A": "plain", "B": {"valueFrom": from_key}}, "envFrom": from_all});
    let objects = documents(&render(values).await.success());
    let mut deployment = of_kind(&objects, "Deployment").clone();
    deployment["metadata"]["name"] = json!("on-the-host");
    let stored = cluster.admin().dry_run().create(deployment).await.unwrap();
    let pod = &stored["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!((&pod["hostNetwork"], &pod["dnsPolicy"]), (&json!(true), &json!("ClusterFirstWithHostNet")));
    // The scheduler keeps equal host ports apart, so with a node for each replica an extra one could never start.
    assert_eq!(container["ports"][0]["hostPort"], 8443);
    assert_eq!(stored["spec"]["strategy"]["rollingUpdate"], json!({"maxSurge": 0, "maxUnavailable": 1}));
    for variable in [json!({"name": "A", "value": "plain"}), json!({"name": "B", "valueFrom": from_key})] {
        assert!(container["env"].as_array().unwrap().contains(&variable), "{container}");
    }
    assert_eq!(container["envFrom"], from_all);
}

#[tokio::test]
async fn nobody_has_more_rights_than_their_job_needs() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("rights").await;
    let writer = "system:serviceaccount:witgate-system:witgate-writer";
    for (user, request, allowed) in [
        (tenant.name(), "create witgate.dev wasmpolicies", true),
        (tenant.name(), "create witgate.dev wasmmodulechunks", true),
        (tenant.name(), "patch witgate.dev wasmpolicies/status", false),
        (tenant.name(), "create witgate.dev clusterwasmpolicies", false),
        (tenant.name(), "create witgate.dev policywaivers", false),
        (tenant.name(), "patch witgate.dev objectinventories", false),
        (tenant.name(), "update witgate.dev violationbaselines", false),
        (CONTROLLER_USER, "patch witgate.dev wasmpolicies/status", true),
        (CONTROLLER_USER, "create witgate.dev clusterwasmpolicies", false),
        (CONTROLLER_USER, "get  secrets", false),
        (CONTROLLER_USER, "create  configmaps", false),
        (CONTROLLER_USER, "impersonate  users", false),
        (CONTROLLER_USER, "create admissionregistration.k8s.io validatingwebhookconfigurations", false),
        (writer, "create  resourcequotas", true),
        (writer, "create  pods", false),
        (writer, "create rbac.authorization.k8s.io clusterrolebindings", false),
    ] {
        let [verb, group, resource] = request.split(' ').collect::<Vec<_>>().try_into().unwrap();
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let attributes = json!({
            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            "namespace": tenant.namespace(),
        });
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "metadata": {},
            "spec": {"user": user, "resourceAttributes": attributes},
        });
        assert_eq!(cluster.admin().create(review).await.unwrap()["status"]["allowed"], allowed, "{user}: {request}");
    }
}
