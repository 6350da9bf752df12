//! The Pod Security Standards of Kubernetes 1.34, for Pods and for the workloads that make them.

mod baseline;
mod pod;
mod restricted;

use pod::Pod;
use witgate_sdk::prelude::*;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// `baseline` stops the known ways out of a container. `restricted`, the default, also demands hardening.
    level: Level,
    /// Rules that are not enforced.
    skip: Vec<Rule>,
    /// Exempt Pods with `hostUsers: false` from procMount, runAsNonRoot and runAsUser, as the feature gate
    /// UserNamespacesPodSecurityStandards does. Safe only if every node supports user namespaces.
    relax_for_user_namespaces: bool,
}

#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum Level {
    Baseline,
    #[default]
    Restricted,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum Rule {
    AppArmor,
    Capabilities,
    HostNamespaces,
    HostPathVolumes,
    HostPorts,
    HostProbes,
    HostProcess,
    Privileged,
    ProcMount,
    SeLinux,
    Seccomp,
    Sysctls,
    DropCapabilities,
    PrivilegeEscalation,
    RequireSeccomp,
    RunAsNonRoot,
    RunAsUser,
    VolumeTypes,
}

/// Says what is wrong with a Pod under one rule.
type Check = fn(&Pod) -> Vec<String>;

/// Each restricted rule that covers a baseline one, which then need not speak too.
const COVERS: [(Rule, Rule); 3] = [
    (Rule::DropCapabilities, Rule::Capabilities),
    (Rule::RequireSeccomp, Rule::Seccomp),
    (Rule::VolumeTypes, Rule::HostPathVolumes),
];

/// Their fields cannot be set on a Windows Pod.
const LINUX_ONLY: [Rule; 3] = [Rule::DropCapabilities, Rule::PrivilegeEscalation, Rule::RequireSeccomp];

/// Harmless where the container's root is nobody on the node.
const ABOUT_ROOT: [Rule; 3] = [Rule::ProcMount, Rule::RunAsNonRoot, Rule::RunAsUser];

policy!(review, About::new("Pods meet the baseline or restricted Pod Security Standard").workloads());

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let Some(pod) = to_judge(request)? else { return Ok(Verdict::allow()) };
    let is_windows = pod.spec.os["name"] == "windows";
    let is_relaxed = parameters.relax_for_user_namespaces && pod.spec.host_users == false;
    let is_waived = |rule| {
        parameters.skip.contains(rule)
            || is_windows && LINUX_ONLY.contains(rule)
            || is_relaxed && ABOUT_ROOT.contains(rule)
    };
    let further = if parameters.level == Level::Restricted { restricted::RULES } else { &[] };
    let rules = baseline::RULES.iter().chain(further).filter(|(rule, _)| !is_waived(rule));
    let is_covered = |rule| rules.clone().any(|(other, _)| COVERS.contains(&(*other, rule)));

    let mut verdict = Verdict::allow();
    for (rule, check) in rules.clone().filter(|(rule, _)| !is_covered(*rule)) {
        let faults = check(&pod);
        if !faults.is_empty() {
            let name = json!(rule);
            let message = format!("{}: {}", name.as_str().unwrap_or_default(), faults.join("; "));
            verdict.extend([Violation::new(message).details(json!({"rule": name}))]);
        }
    }
    Ok(verdict)
}

/// Like Kubernetes, it judges an update of a Pod only if that brings in an image.
fn to_judge(request: &Request) -> Result<Option<Pod>> {
    if !request.changes_pods()? || request.subresource() == "status" {
        return Ok(None);
    }
    let pod: Option<Pod> = request.pod_template()?;
    let old: Option<Pod> = if request.kind() == "Pod" { request.old_object()? } else { None };
    Ok(pod.filter(|pod| old.is_none_or(|old| pod.has_other_images_than(&old))))
}
