//! The flags of `witgate controller`.

use std::{net::IpAddr, time::Duration};

use k8s_openapi::jiff::SignedDuration;
use witgate_api::resources::KindSelector;
use witgate_evaluate::TenantRules;

/// A renewal must leave the replicas time to change over.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The namespace that the chart is installed in
    #[arg(long, value_name = "NAME", default_value = "witgate-system")]
    pub namespace: String,
    /// This replica's name, which no other running replica may have
    #[arg(long, value_name = "NAME")]
    pub pod_name: String,
    /// Where to listen. The API server and the other replicas must be able to reach it
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    pub address: IpAddr,
    /// The port for webhooks, probes and metrics, all over TLS
    #[arg(long, default_value_t = 8443)]
    pub port: u16,
    /// A namespace that the chart's webhook entries leave out, which may start or end with *; may be repeated
    #[arg(long = "exempt-namespace", value_name = "NAME")]
    pub exempt_namespaces: Vec<String>,
    /// A kind that tenants' policies may see, as Kind or Kind.group; may be repeated
    #[arg(long = "tenant-kind", value_name = "KIND", value_parser = kind)]
    pub tenant_kinds: Vec<KindSelector>,
    /// A registry that source.oci may name, as HOST[/PATH] or as an item of the chart's `registries` in JSON; may be
    /// repeated
    #[arg(long = "registry", value_name = "PREFIX")]
    pub registries: Vec<witgate_modules::oci::Registry>,
    /// A registry whose images policies and templates may look up, besides those of --registry, in the same form; may
    /// be repeated
    #[arg(long = "image-registry", value_name = "PREFIX")]
    pub image_registries: Vec<witgate_modules::oci::Registry>,
    /// Sigstore's trusted_root.json for keyless signatures, as a path or as the JSON itself; may be repeated
    #[arg(long = "trusted-root", value_name = "FILE")]
    pub trusted_roots: Vec<String>,
    /// How long a certificate is valid. It is replaced after two thirds of that
    #[arg(long, value_name = "TIME", default_value = "2160h", value_parser = lifetime)]
    pub certificate_lifetime: Duration,
    /// Only read the Secret witgate-tls, because something else, such as cert-manager, writes it
    #[arg(long, conflicts_with = "certificate_lifetime")]
    pub external_certificate: bool,
    /// How long to keep answering after SIGTERM, while the Service stops sending requests here
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    pub shutdown_delay: Duration,
    /// How long a module's chunk must have gone unused before it is deleted. An upload must finish within it
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    pub chunk_grace: Duration,
    /// How often audit checks lookups, data.inventory and waivers' dates, and stamps Constraints; 0s switches it off
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = interval)]
    pub audit_interval: Duration,
    /// Neither write Reports nor install their CRDs
    #[arg(long)]
    pub no_reports: bool,
}

impl Options {
    /// The name that the API server expects in the certificate.
    pub(crate) fn server_name(&self) -> String {
        format!("witgate.{}.svc", self.namespace)
    }

    pub(crate) fn tenant_rules(&self) -> TenantRules {
        TenantRules { kinds: self.tenant_kinds.clone(), ..TenantRules::installed_in(&self.namespace) }
    }

    /// An audit worker's rest after each pass, which bounds how often its results are written.
    pub(crate) fn audit_rest(&self) -> Duration {
        (self.audit_interval / 12).min(Duration::from_secs(5))
    }

    /// How long audit gathers changes before it acts on them.
    pub fn audit_gathering(&self) -> Duration {
        self.audit_rest().min(Duration::from_millis(300))
    }
}

fn kind(text: &str) -> Result<KindSelector, &'static str> {
    let (kind, group) = text.split_once('.').unwrap_or((text, ""));
    let is_kind = kind.starts_with(char::is_uppercase) && kind.chars().all(char::is_alphanumeric);
    let selector = KindSelector { api_groups: vec![group.to_owned()], kinds: vec![kind.to_owned()] };
    (is_kind || kind == "*").then_some(selector).ok_or("write a kind such as Pod, Deployment.apps or *.example.com")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse::<SignedDuration>().ok().and_then(|time| Duration::try_from(time).ok());
    parsed.filter(|time| *time <= LONGEST).ok_or("write a time such as 30s, 5m or 24h, of at most 100 years")
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|time| time.is_zero() || time.as_secs() > 0).ok_or("the shortest interval is 1s")
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|time| *time >= SHORTEST_LIFETIME).ok_or("the shortest lifetime is 30s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_kind_is_a_kind_and_then_its_group() {
        assert!(kind("Pod").unwrap().covers("", "Pod") && !kind("Pod").unwrap().covers("example.com", "Pod"));
        assert!(kind("Ingress.networking.k8s.io").unwrap().covers("networking.k8s.io", "Ingress"));
        assert!(kind("*.example.com").unwrap().covers("example.com", "Mouse"));
        for text in ["", "pods", "apps/Deployment", "Pod,Service"] {
            assert!(kind(text).unwrap_err().contains("Deployment.apps"), "{text}");
        }
    }

    #[test]
    fn times_are_bounded() {
        assert_eq!((duration("0s"), lifetime("2h")), (Ok(Duration::ZERO), Ok(Duration::from_secs(7200))));
        assert!(lifetime("29s").unwrap_err().contains("shortest"));
        for text in ["5", "-1s", "99999999h"] {
            assert!(duration(text).unwrap_err().contains("such as 30s"), "{text}");
        }
    }
}
