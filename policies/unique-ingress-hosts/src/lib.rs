//! No Ingress routes a host that another one already does.

use witgate_sdk::prelude::*;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// Let the Ingresses of one namespace share a host, such as to split it by path.
    share_within_namespace: bool,
}

/// Only what the claims depend on, so that annotations and paths are skipped.
#[derive(Deserialize)]
struct Ingress {
    metadata: Option<Metadata>,
    spec: Option<Spec>,
}

#[derive(Deserialize)]
struct Metadata {
    namespace: Option<String>,
}

/// The hosts under `tls` route nothing, and often name a shared wildcard certificate.
#[derive(Deserialize)]
struct Spec {
    rules: Option<Vec<Rule>>,
}

#[derive(Deserialize)]
struct Rule {
    host: Option<String>,
}

policy!(claims = claims, About::new("No two Ingresses claim one host").kind("networking.k8s.io", "Ingress"));

fn claims(claimant: &Claimant, parameters: Parameters) -> Result<Vec<Claim>> {
    let Ingress { metadata, spec } = claimant.object()?;
    let namespace = metadata.and_then(|metadata| metadata.namespace);
    let sharer = namespace.filter(|name| parameters.share_within_namespace && !name.is_empty());
    let hosts = spec.and_then(|spec| spec.rules).into_iter().flatten().filter_map(|rule| rule.host);
    let hosts = hosts.map(|host| host.trim_end_matches('.').to_ascii_lowercase()).filter(|host| !host.is_empty());
    let claim = |host: String| {
        let mut claim = Claim::new(host).noun("host");
        claim.parent = wildcard_over(&claim.key);
        claim.shared_by.clone_from(&sharer);
        claim
    };
    Ok(hosts.map(claim).collect())
}

/// A wildcard stands for exactly one label.
fn wildcard_over(host: &str) -> Option<String> {
    host.split_once('.').filter(|(label, _)| *label != "*").map(|(_, domain)| format!("*.{domain}"))
}
