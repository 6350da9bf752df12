//! An object that has a label cannot be deleted until the label is removed.

use std::collections::BTreeMap;

use witgate_sdk::prelude::*;

const KINDS: &[(&str, &str)] = &[
    ("", "ConfigMap"),
    ("", "Namespace"),
    ("", "PersistentVolumeClaim"),
    ("", "Secret"),
    ("", "Service"),
    ("apps", "DaemonSet"),
    ("apps", "Deployment"),
    ("apps", "StatefulSet"),
    ("batch", "CronJob"),
    ("networking.k8s.io", "Ingress"),
];

/// These get their labels from a template, and their controllers replace them all the time.
const REPLACED: &[(&str, &str)] = &[("", "Pod"), ("apps", "ReplicaSet"), ("batch", "Job")];

/// Those who delete an object because its namespace or its owner was deleted.
const CASCADING: &[&str] = &[
    "system:kube-controller-manager",
    "system:serviceaccount:kube-system:generic-garbage-collector",
    "system:serviceaccount:kube-system:namespace-controller",
];

#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// The label that protects an object, with any value but `false`. By default, `witgate.dev/protected`.
    #[schemars(pattern(r"^([a-z0-9.-]+/)?[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$"))]
    label: String,
    /// If this or `allowedGroups` is set, only these users may remove the label.
    allowed_users: Vec<String>,
    /// If this or `allowedUsers` is set, only members of these groups may remove the label.
    allowed_groups: Vec<String>,
    /// Lets a protected object be deleted with its namespace or its owner.
    allow_cascading: bool,
}

impl Default for Parameters {
    fn default() -> Self {
        let label = "witgate.dev/protected".into();
        Self { label, allowed_users: Vec::new(), allowed_groups: Vec::new(), allow_cascading: false }
    }
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    deletion_timestamp: Option<String>,
    owner_references: Option<Vec<Owner>>,
}

#[derive(Deserialize)]
struct Owner {
    controller: Option<bool>,
}

impl Metadata {
    fn has(&self, label: &str) -> bool {
        self.labels.as_ref().and_then(|labels| labels.get(label)).is_some_and(|value| value != "false")
    }

    fn has_controller(&self) -> bool {
        self.owner_references.iter().flatten().any(|owner| owner.controller == Some(true))
    }
}

policy!(review, {
    let about =
        About::new("An object with a label cannot be deleted").operations(&[Operation::Update, Operation::Delete]);
    KINDS.iter().fold(about, |about, (group, kind)| about.kind(group, kind))
});

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let Parameters { label, allowed_users, allowed_groups, allow_cascading } = parameters;
    let is_locked = !allowed_users.is_empty() || !allowed_groups.is_empty();
    let is_deletion = request.operation() == Operation::Delete;
    let stored: Option<Object> = if is_deletion || is_locked { request.old_object()? } else { None };
    let Some(Object { metadata: stored }) = stored else { return Ok(Verdict::allow()) };
    let is_replaced = REPLACED.contains(&(request.group(), request.kind())) && stored.has_controller();
    // A deletion that has begun cannot be undone, only kept from finishing.
    if !stored.has(&label) || stored.deletion_timestamp.is_some() || is_replaced {
        return Ok(Verdict::allow());
    }
    let user = request.user()?;
    // A request that deletes a collection names no object.
    let object = format!("the {} {}", request.kind(), stored.name.unwrap_or_default());
    Ok(if is_deletion {
        if allow_cascading && CASCADING.contains(&user.username.as_str()) {
            return Ok(Verdict::allow());
        }
        Verdict::deny(format!("{object} is protected; to delete it, first remove its label {label}"))
    } else if request.object::<Object>()?.metadata.has(&label) || user.is_among(&allowed_users, &allowed_groups) {
        Verdict::allow()
    } else {
        Verdict::deny(format!("{} may not remove the label {label} from {object}", user.username))
    })
}
