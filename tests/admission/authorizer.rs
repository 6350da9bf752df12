//! CEL's `authorizer`, beside the API server's own, and within a tenant's rights.

use serde_json::{Value, json};
use witgate_tests::{TestCluster, User, items, text, wait};

use crate::support::{config_map, enforce, for_cluster, grant, kinds, mentions, object, probe, refused, with};

const EXPRESSIONS: [&str; 22] = [
    "authorizer.requestResource.check('create').allowed()",
    "authorizer.requestResource.check('delete').allowed()",
    "authorizer.requestResource.check('patch').allowed()",
    "authorizer.requestResource.name('other').check('patch').allowed()",
    "authorizer.requestResource.namespace('').check('create').allowed()",
    "authorizer.requestResource.subresource('status').check('create').allowed()",
    "authorizer.requestResource.check('create').reason().contains('RoleBinding \"tenant/')",
    "authorizer.requestResource.check('').reason() == ''",
    "authorizer.group('apps').resource('deployments').subresource('scale').namespace(request.namespace).check('update').allowed()",
    "authorizer.group('').resource('nodes').check('list').allowed()",
    "authorizer.requestResource.labelSelector('a=b').fieldSelector('metadata.name=a').check('list').allowed()",
    "[authorizer.requestResource.labelSelector('(').fieldSelector('a').check('create')].all(d, d.allowed() && !d.errored() && d.error() == '')",
    "authorizer.path('/healthz').check('get').allowed()",
    "authorizer.path('/metrics').check('get').allowed()",
    "authorizer.serviceAccount(request.namespace, 'default').group('').resource('secrets').namespace(request.namespace).check('get').allowed()",
    "authorizer.serviceAccount(request.namespace, 'default').path('/api').check('get').allowed()",
    "authorizer.serviceAccount('a', 'B').path('/').check('get').allowed()",
    "authorizer.path(' ').check('get').allowed()",
    "authorizer.group('').resource('').check('get').allowed()",
    "['create', 'delete'].filter(verb, authorizer.requestResource.check(verb).allowed()).size() == 1",
    "authorizer.requestResource.check(variables.decision.allowed() ? 'escalate' : 'create').allowed()",
    "[1].all(authorizer, authorizer == 1) && variables.decision.allowed()",
];

fn policy(cel: &Value) -> Value {
    object("WasmPolicy", "rights", json!({"source": {"cel": cel}, "match": kinds("", "ConfigMap")}))
}

/// One validation for each expression, which holds unless the object's labels pick it and this judge.
fn cases(judge: &str) -> Value {
    let validation = |(at, expression): (usize, &str)| {
        let picked = format!("object.metadata.labels.case != '{at}' || ({expression})");
        json!({"expression": picked, "message": "said no", "messageExpression": "'told ' + variables.decision.reason()"})
    };
    json!({
        "matchConditions": [{"name": "judge", "expression": format!("object.metadata.?labels.judge.orValue('') == '{judge}'")}],
        "variables": [{"name": "decision", "expression": "authorizer.requestResource.check('delete')"}],
        "validations": Vec::from_iter(EXPRESSIONS.into_iter().enumerate().map(validation)),
    })
}

async fn outcome(user: &User, judge: &str, case: usize) -> String {
    match probe(user, json!({"judge": judge, "case": case.to_string()})).await {
        Ok(_) => "true".to_owned(),
        Err(refusal) if refusal.message.ends_with("said no") => "false".to_owned(),
        Err(refusal) => refusal.message.rsplit("resulted in ").next().unwrap_or_default().to_owned(),
    }
}

/// Someone who may create ConfigMaps in the tenant's namespace, and patch the one named `probe`.
async fn creator(cluster: &TestCluster, tenant: &User) -> User {
    let user = cluster.user(&cluster.unique("creator"), tenant.namespace()).await;
    let rules = json!([
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create"]},
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["patch"], "resourceNames": ["probe"]},
    ]);
    grant(tenant, "creator", json!({"kind": "User", "name": user.name()}), rules).await;
    user
}

#[tokio::test]
async fn authorizer_answers_as_in_a_validating_admission_policy() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("authorized").await;
    let (creator, admin) = (creator(&cluster, &tenant).await, cluster.admin().within(tenant.namespace()));
    let accounts = format!("system:serviceaccounts:{}", tenant.namespace());
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "accounts"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"kind": "Group", "name": accounts}],
    });
    admin.apply(binding).await.unwrap();

    let native = |kind: &str, spec: Value| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": tenant.namespace()}, "spec": spec});
    let constraints = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": tenant.namespace()}},
        "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}],
    });
    let spec = with(cases("kubernetes"), json!({"matchConstraints": constraints}));
    admin.apply(native("ValidatingAdmissionPolicy", spec)).await.unwrap();
    let spec = json!({"policyName": tenant.namespace(), "validationActions": ["Deny"]});
    admin.apply(native("ValidatingAdmissionPolicyBinding", spec)).await.unwrap();
    enforce(&cluster, cluster.admin(), for_cluster(policy(&cases("witgate")), tenant.namespace())).await;
    wait("the API server's policy", async || outcome(&creator, "kubernetes", 1).await != "true").await;

    let mut seen = Vec::new();
    for user in [&creator, &tenant, &admin] {
        for (case, expression) in EXPRESSIONS.iter().enumerate() {
            let theirs = outcome(user, "kubernetes", case).await;
            assert_eq!(outcome(user, "witgate", case).await, theirs, "{} {expression}", user.name());
            seen.push(theirs);
        }
    }
    for expected in ["true", "false", "error: path must not be empty"] {
        assert!(seen.iter().any(|outcome| outcome == expected), "{expected}: {seen:?}");
    }
}

#[tokio::test]
async fn a_tenant_checks_access_only_in_its_namespace_and_with_its_own_rights() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("checking").await;
    let creator = creator(&cluster, &tenant).await;
    // `Ignore` excuses no review that went unanswered.
    let checking = |check: &str| {
        let validation = json!({"expression": format!("authorizer.{check}.allowed()"), "message": "not for you"});
        let policy = policy(&json!({"failurePolicy": "Ignore", "validations": [validation]}));
        with(policy, json!({"spec": {"serviceAccountName": "checker", "match": {"name": "probe"}}}))
    };
    let may_delete = checking("requestResource.check('delete')");
    let without_account = with(may_delete.clone(), json!({"spec": {"serviceAccountName": null}}));
    cluster.not_ready(&tenant.apply(without_account).await.unwrap(), "ServiceAccount").await;
    wait("the policy", async || probe(&tenant, json!({})).await.is_err()).await;
    refused(probe(&tenant, json!({})).await, &["sets no spec.serviceAccountName"]);

    tenant.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "checker"}})).await.unwrap();
    enforce(&cluster, &tenant, may_delete).await;
    let asked = format!("whether {} may delete configmaps named probe", tenant.name());
    refused(probe(&tenant, json!({})).await, &[&asked, "cannot create resource \"localsubjectaccessreviews\""]);

    let rules = json!([{"apiGroups": ["authorization.k8s.io"], "resources": ["localsubjectaccessreviews"], "verbs": ["create"]}]);
    let account = json!({"kind": "ServiceAccount", "name": "checker", "namespace": tenant.namespace()});
    grant(&tenant, "checker", account, rules).await;
    probe(&tenant, json!({})).await.unwrap();
    refused(creator.create(config_map("probe", json!({}))).await, &["[rights] not for you"]);

    // The replay has the answer of that time.
    let rules = json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["delete"]}]);
    grant(&tenant, "deleter", json!({"kind": "User", "name": creator.name()}), rules).await;
    probe(&creator, json!({})).await.unwrap();
    let decisions = tenant.witgate(["decisions", "-o", "json"]).await.json();
    let denial = items(&decisions).find(|decision| decision.to_string().contains("not for you")).expect("a decision");
    let replayed = tenant.witgate(["replay", text(denial, "/id")]).await.success();
    mentions(&replayed, &["not for you"]);

    for check in ["requestResource.namespace('default')", "group('').resource('nodes')", "path('/healthz')"] {
        enforce(&cluster, &tenant, checking(&format!("{check}.check('get')"))).await;
        refused(probe(&tenant, json!({})).await, &["only rights to resources in its own namespace"]);
    }
}
