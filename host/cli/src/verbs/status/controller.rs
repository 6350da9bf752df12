//! Whether the controller works: a replica holds the lease, and the API server can call the webhooks.

use anyhow::bail;
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration, apps::v1::Deployment, coordination::v1::Lease,
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, PostParams},
};
use serde_json::json;
use witgate_api::{LEASE_ANSWERING, LEASE_NARROWED, LEASE_PROBLEM, LEASE_UNWRITTEN, resources::WasmPolicy};
use witgate_cluster::explain;
use witgate_controller::{CALLER_REFUSED, installation::arguments, is_held, is_renewed, recommended};

use super::{Item, Trouble};

/// How the API server begins to say that the guard gave no verdict.
const FAILED_CALL: &str = "failed calling webhook \"guard.witgate.dev\": ";

/// Anyone can have a Lease of witgate's name, so the chart's webhook says which namespace counts.
pub(crate) async fn namespace(client: &Client) -> kube::Result<Option<String>> {
    let guard = Api::<ValidatingWebhookConfiguration>::all(client.clone()).get_opt("witgate-guard").await?;
    Ok(guard.and_then(|guard| Some(guard.webhooks?.pop()?.client_config.service?.namespace)))
}

/// Checks that the controller works, since statuses go stale without it. Also returns witgate's namespace.
pub(super) async fn check_lease(client: &Client) -> kube::Result<(Option<String>, Vec<Item>)> {
    let namespace = namespace(client).await?;
    let lease = match &namespace {
        Some(namespace) => Api::<Lease>::namespaced(client.clone(), namespace).get_opt("witgate").await?,
        None => None,
    };
    let lease = lease.unwrap_or_default();
    let item = |trouble, reason, message: &str| Item::of_controller(trouble, namespace.as_deref(), reason, message);
    let problem = if is_held(&lease) {
        lease.annotations().get(LEASE_PROBLEM).map(|problem| item(Trouble::Failing, "Degraded", problem))
    } else {
        let message = "no replica holds the lease, so nothing is repaired and every status may be stale";
        Some(item(Trouble::Failing, "NoLeader", message))
    };
    let lines = |key| lease.annotations().get(key).into_iter().flat_map(|text| text.lines());
    let unwritten = lines(LEASE_UNWRITTEN).map(|line| item(Trouble::Failing, "PolicyNotWritten", line));
    let narrowed = lines(LEASE_NARROWED).map(|line| item(Trouble::Narrowed, "WebhookNarrowed", line));
    let items = problem.into_iter().chain(unwritten).chain(narrowed).collect();
    Ok((namespace, items))
}

/// A user who may not list the chart's roles learns only what the Lease says.
pub(super) async fn check_recommended(client: &Client, namespace: &str) -> kube::Result<Vec<Item>> {
    let item = |name| {
        let message = format!("the ClusterWasmPolicy {name} is not in force; `witgate status -A` shows any cause");
        Item::of_controller(Trouble::Failing, Some(namespace), "PolicyNotReady", message)
    };
    match recommended::not_in_force(client).await {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(Vec::new()),
        names => Ok(names?.into_iter().map(item).collect()),
    }
}

/// Only the API server can tell whether it can call the webhooks, so it is asked to admit something, as a dry run.
pub(super) async fn check_webhook(client: &Client, namespace: &str) -> anyhow::Result<Option<Item>> {
    let Some(cause) = probe(client, namespace).await? else { return Ok(None) };
    let is_answering = |lease: &Lease| lease.annotations().get(LEASE_ANSWERING).is_some_and(|value| value == "true");
    let leases = Api::<Lease>::namespaced(client.clone(), namespace).list(&ListParams::default()).await;
    let (reason, message) = if leases.iter().flatten().any(|lease| is_answering(lease) && is_renewed(lease)) {
        let fix = if cause.contains("x509") {
            "something else answers in its place, or the certificate in the Secret witgate-tls has just changed".into()
        } else if cause.contains(CALLER_REFUSED) {
            // The replica's refusal already names the fix.
            "the network is not at fault".to_owned()
        } else {
            network_advice(client, namespace).await
        };
        ("Unreachable", format!("a replica is ready, but the API server cannot call it ({cause}): {fix}"))
    } else {
        let fix = format!("see `kubectl get pods -n {namespace}` and their logs");
        ("NoReadyReplica", format!("no replica is ready, so the API server's calls fail ({cause}); {fix}"))
    };
    Ok(Some(Item::of_controller(Trouble::Failing, Some(namespace), reason, message)))
}

/// Why the call failed, if it did. The guard refuses this policy, which is an answer too.
async fn probe(client: &Client, namespace: &str) -> anyhow::Result<Option<String>> {
    let kind = ApiResource::erase::<WasmPolicy>(&());
    let policy = DynamicObject::new("witgate-status-probe", &kind).data(json!({"spec": {"source": {}}}));
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let policies = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &kind);
    let Err(error) = policies.create(&dry_run, &policy).await else { return Ok(None) };
    if let kube::Error::Api(status) = &error {
        if let Some((_, cause)) = status.message.split_once(FAILED_CALL) {
            return Ok(Some(without_url(cause).to_owned()));
        }
        if status.message.contains("witgate.dev\" denied the request") {
            return Ok(None);
        }
    }
    bail!("cannot check that the API server reaches the webhook: {}", explain(&error))
}

/// The URL holds the webhooks' password.
pub(super) fn without_url(cause: &str) -> &str {
    let cause = cause.trim_start_matches("failed to call webhook: ");
    cause.strip_prefix("Post \"").map_or(cause, |rest| rest.split_once("\": ").map_or("", |(_, cause)| cause))
}

/// If an object cannot be read, the advice is only less exact.
async fn network_advice(client: &Client, namespace: &str) -> String {
    let deployment = json!(Api::<Deployment>::namespaced(client.clone(), namespace).get("witgate").await.ok());
    let port = arguments(&deployment).find_map(|flag| flag.strip_prefix("--port=")).unwrap_or("8443");
    let mut advice = vec![format!(
        "Open port {port} of the nodes to the control plane, or set the chart's `port` to one that is open"
    )];
    if deployment["spec"]["template"]["spec"]["hostNetwork"] != true {
        advice.push(
            "If the control plane has no route to Pods, as on EKS with an overlay network, set `hostNetwork=true`"
                .into(),
        );
    }
    let policies = Api::<NetworkPolicy>::namespaced(client.clone(), namespace).list(&ListParams::default()).await;
    for policy in policies.iter().flatten() {
        advice.push(match policy.name_any().as_str() {
            "witgate" => "Add the API servers' addresses to `networkPolicy.from`".to_owned(),
            name => format!("The NetworkPolicy {name} may keep the API servers out; `networkPolicy.enabled` and `networkPolicy.from` let them in"),
        });
    }
    format!("check the network between them. {}", advice.join(". "))
}
