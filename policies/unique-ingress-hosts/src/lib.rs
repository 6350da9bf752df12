//! No Ingress routes a host that another one already does.

use std::collections::BTreeSet;

use witgate_sdk::{Metadata, prelude::*};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// Let the Ingresses of one namespace share a host, such as to split it by path.
    share_within_namespace: bool,
}

#[derive(Deserialize)]
struct Ingress {
    #[serde(default)]
    metadata: Metadata,
    spec: Option<Spec>,
}

#[derive(Deserialize)]
struct Spec {
    rules: Option<Vec<Rule>>,
}

#[derive(Deserialize)]
struct Rule {
    host: Option<String>,
}

impl Ingress {
    /// The hosts of its rules. The hosts under `tls` route nothing, and often name a shared wildcard certificate.
    fn hosts(&self) -> impl Iterator<Item = String> {
        let rules = self.spec.iter().filter_map(|spec| spec.rules.as_ref()).flatten();
        let hosts = rules.filter_map(|rule| rule.host.as_deref()).filter(|host| !host.is_empty());
        hosts.map(|host| host.trim_end_matches('.').to_ascii_lowercase())
    }
}

const GROUP: &str = "networking.k8s.io";

policy!(review, About::new("No two Ingresses claim one host").kind(GROUP, "Ingress").reads(GROUP, "Ingress"));

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let ingress: Ingress = request.object()?;
    // An Ingress keeps the hosts that it has, so that one of an existing pair can still be edited and deleted.
    let kept: BTreeSet<_> = request.old_object::<Ingress>()?.iter().flat_map(Ingress::hosts).collect();
    let claims = Claims::new(ingress.hosts().filter(|host| !kept.contains(host)));
    if claims.hosts.is_empty() || request.operation() == Operation::Delete {
        return Ok(Verdict::allow());
    }
    let mut faults = BTreeSet::new();
    for other in request.cluster().list::<Ingress>(("networking.k8s.io/v1", "Ingress"))? {
        let is_neighbour = other.metadata.namespace == request.namespace();
        if is_neighbour && (parameters.share_within_namespace || other.metadata.name == ingress.metadata.name) {
            continue;
        }
        for taken in other.hosts() {
            for host in claims.overlapping(&taken) {
                // Whoever reads the message may have no right to know what other namespaces hold.
                faults.insert(if is_neighbour {
                    format!("the host {host} clashes with {taken} of the Ingress {}", other.metadata.name)
                } else {
                    format!("the host {host} clashes with an Ingress in another namespace")
                });
            }
        }
    }
    Ok(faults.into_iter().collect())
}

/// Each host under its parent domain, so that those which one wildcard covers lie together.
struct Claims {
    hosts: BTreeSet<(String, String)>,
}

impl Claims {
    fn new(hosts: impl Iterator<Item = String>) -> Self {
        Self { hosts: hosts.map(|host| (domain(&host).to_owned(), host)).collect() }
    }

    /// A wildcard stands for exactly one label.
    fn overlapping(&self, taken: &str) -> Vec<&str> {
        let domain = domain(taken);
        if taken.starts_with("*.") {
            let siblings =
                self.hosts.range((domain.to_owned(), String::new())..).take_while(|(parent, _)| parent == domain);
            return siblings.map(|(_, host)| host.as_str()).collect();
        }
        let find = |host| self.hosts.get(&(domain.to_owned(), host)).map(|(_, host)| host.as_str());
        [taken.to_owned(), format!("*.{domain}")].into_iter().filter_map(find).collect()
    }
}

fn domain(host: &str) -> &str {
    host.split_once('.').map_or("", |(_, domain)| domain)
}
