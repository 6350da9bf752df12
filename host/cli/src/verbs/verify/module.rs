//! A test's `module`, as the policy or template that would run it.

use std::path::Path;

use serde_json::json;
use witgate_api::{GROUP, model::Owner};
use witgate_manifest::Manifest;
use witgate_sandbox::GuestKind;
use witgate_semantics::names::is_subdomain;

use super::{
    runner::{Entry, Runner},
    suite::Test,
};

impl Runner {
    pub(super) async fn bind(&self, path: &Path, test: &Test, entry: &Entry<'_>) -> anyhow::Result<Manifest> {
        let field = entry.below("module");
        let bytes = entry.site.open_component(&field, path, self.evaluator.limits())?;
        let compiled = self.evaluator.compile(&Owner::Cluster, bytes).await;
        let component = compiled.map_err(|error| entry.site.error(&field, error))?;
        let kind = if component.kind() == GuestKind::Policy { "ClusterWasmPolicy" } else { "ClusterWasmTemplate" };
        self.components.lock().await.push(component);
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let resource = json!({
            "apiVersion": format!("{GROUP}/v1alpha1"),
            "kind": kind,
            "metadata": {"name": if is_subdomain(&stem) { &*stem } else { "module" }},
            "spec": {"source": {"file": path}, "parameters": test.parameters},
        });
        Ok(Manifest { value: resource.into(), site: entry.site.at(&entry.field) })
    }
}
