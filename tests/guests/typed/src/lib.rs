//! Reads, looks up and edits through the types of k8s-openapi.

#![cfg(target_arch = "wasm32")]

use k8s_openapi::api::core::v1::{ConfigMap, Container, PodSpec};
use witgate_sdk::prelude::*;

policy!(review, About::new("Adds a proxy before the containers").workloads().mutates().reads("", "ConfigMap"));

fn review(request: &Request, _: NoParameters) -> Result<Verdict> {
    if request.pod_spec::<PodSpec>()?.is_some_and(|spec| spec.host_network == Some(true)) {
        return Ok(Verdict::deny("a proxy cannot run on the host's network"));
    }
    let settings: Option<ConfigMap> = request.cluster().get(("v1", "ConfigMap"), "proxy")?;
    let image = settings.and_then(|settings| settings.data?.remove("image"));
    request.edit_pod_spec(|spec: &mut PodSpec| {
        if spec.containers.iter().all(|container| container.name != "proxy") {
            spec.containers.insert(0, Container { name: "proxy".into(), image, ..Container::default() });
        }
        for container in &mut spec.containers {
            container.security_context.get_or_insert_default().allow_privilege_escalation.get_or_insert(false);
        }
    })
}
