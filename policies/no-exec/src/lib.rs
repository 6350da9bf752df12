//! Nobody but the listed users and groups runs a command in a Pod that is already running.

use witgate_sdk::{PodSpec, prelude::*};

#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// What is denied. `debug` is adding an ephemeral container. By default, `exec`, `attach` and `debug`.
    deny: Vec<Access>,
    /// The users who may still do it. A ServiceAccount is `system:serviceaccount:NAMESPACE:NAME`.
    allowed_users: Vec<String>,
    /// The groups whose members may still do it.
    allowed_groups: Vec<String>,
}

impl Default for Parameters {
    fn default() -> Self {
        let deny = vec![Access::Exec, Access::Attach, Access::Debug];
        Self { deny, allowed_users: Vec::new(), allowed_groups: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Access {
    Exec,
    Attach,
    Debug,
    PortForward,
    Proxy,
}

policy!(
    review,
    About::new("Only listed users may exec into, attach to or debug Pods")
        .kind("", "Pod")
        .operations(&[Operation::Connect, Operation::Update])
);

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let (access, action) = match request.kind() {
        "PodExecOptions" => (Access::Exec, "run a command in"),
        "PodAttachOptions" => (Access::Attach, "attach to"),
        "PodPortForwardOptions" => (Access::PortForward, "forward a port to"),
        "PodProxyOptions" => (Access::Proxy, "proxy to"),
        "Pod" if adds_ephemeral_container(request)? => (Access::Debug, "add an ephemeral container to"),
        _ => return Ok(Verdict::allow()),
    };
    let user = request.user()?;
    if !parameters.deny.contains(&access) || user.is_among(&parameters.allowed_users, &parameters.allowed_groups) {
        return Ok(Verdict::allow());
    }
    Ok(Verdict::deny(format!("{} may not {action} the Pod {}", user.username, request.name())))
}

/// They can be neither changed nor removed.
fn adds_ephemeral_container(request: &Request) -> Result<bool> {
    #[derive(Deserialize)]
    struct Pod {
        #[serde(default)]
        spec: PodSpec,
    }
    let count = |pod: Pod| pod.spec.ephemeral_containers.len();
    Ok(request.subresource() == "ephemeralcontainers"
        && count(request.object()?) > request.old_object()?.map_or(0, count))
}
