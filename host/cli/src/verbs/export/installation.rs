//! How witgate is installed, as far as that bears on a verdict.

use anyhow::Context;
use serde_json::Value;
use witgate_api::resources::KindSelector;
use witgate_controller::installation::arguments;
use witgate_semantics::kubernetes::text;

use super::{Exporter, reader::Found};
use crate::{formats::FormatOptions, offline::Installation};

/// What stands for the settings where they cannot be read.
pub(super) const UNREAD: &str = "witgate's settings (the chart's defaults are assumed)";

impl Exporter {
    /// Fills in the index, and gives the settings of the formats.
    pub(super) async fn installation(&mut self) -> anyhow::Result<FormatOptions> {
        let mut installation = Installation::default();
        let webhooks = self.read("admissionregistration.k8s.io", "ValidatingWebhookConfiguration", None).await?;
        match &webhooks {
            Found::Object(own) => text(&own["webhooks"][0]["clientConfig"]["service"]["namespace"])
                .clone_into(&mut installation.namespace),
            Found::Absent => self
                .index
                .left_out
                .push("that enforcement is switched off: the cluster has no webhook configuration witgate".to_owned()),
            Found::Forbidden => {}
        }
        let deployment = match self.read("apps", "Deployment", Some(&installation.namespace)).await? {
            Found::Object(deployment) => deployment,
            unread => {
                let list = if matches!(unread, Found::Absent) { &mut self.index.left_out } else { &mut self.forbidden };
                list.push(UNREAD.to_owned());
                Value::Null
            }
        };
        let flags = || arguments(&deployment);
        let options = FormatOptions::installed(Some(&deployment))?;
        if !deployment.is_null() {
            let values = |flag: &'static str| flags().filter_map(move |own| own.strip_prefix(flag)).map(str::to_owned);
            let kind = |name: String| {
                let (kind, group) = name.split_once('.').unwrap_or((&name, ""));
                KindSelector { api_groups: vec![group.to_owned()], kinds: vec![kind.to_owned()] }
            };
            installation.exempt_namespaces = values("--exempt-namespace=").collect();
            installation.tenant_kinds = values("--tenant-kind=").map(kind).collect();
            installation.limits = values("--limit=").collect();
            installation.constraint_operations = options.gatekeeper.operations();
            installation.gatekeeper_cel = !options.gatekeeper.no_cel;
        }
        self.index.installation = installation;
        Ok(options)
    }

    /// The object of this kind that the chart names `witgate`.
    async fn read(&self, group: &str, kind: &str, namespace: Option<&str>) -> anyhow::Result<Found> {
        let resource = self.reader.kind(group, kind).with_context(|| format!("the cluster serves no {kind}"))?;
        self.reader.get(&resource, namespace, "witgate").await
    }
}
