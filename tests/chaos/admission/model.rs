//! What is stored in the cluster, and which requests that forbids.

use serde_json::{Value, json};
use witgate_fuzz::Random;

pub(super) const DENIAL: &str = "that colour is forbidden";
pub(super) const NAMESPACES: [&str; 3] = ["north", "south", "west"];
/// Policies move between these kinds, so that the webhook rules have to follow.
pub(super) const KINDS: [&str; 3] = ["ConfigMap", "Secret", "ServiceAccount"];
const COLOURS: [&str; 2] = ["red", "blue"];
const TIERS: [&str; 2] = ["gold", "silver"];

const API: &str = "witgate.dev/v1alpha1";
const REGO: &str = r#"package colours
violation[{"msg": "that colour is forbidden"}] { input.review.object.metadata.labels.colour == input.parameters.colour }"#;

pub(super) struct Policy {
    api_version: &'static str,
    kind: &'static str,
    name: &'static str,
    /// A tenant's, as a position in [`NAMESPACES`].
    namespace: Option<usize>,
    pub(super) path: &'static str,
}

pub(super) const POLICIES: [Policy; 4] = [
    cluster_policy("rego", "/apis/witgate.dev/v1alpha1/clusterwasmpolicies/rego"),
    cluster_policy("cel", "/apis/witgate.dev/v1alpha1/clusterwasmpolicies/cel"),
    Policy {
        api_version: API,
        kind: "WasmPolicy",
        name: "tenant",
        namespace: Some(0),
        path: "/apis/witgate.dev/v1alpha1/namespaces/north/wasmpolicies/tenant",
    },
    Policy {
        api_version: "constraints.gatekeeper.sh/v1beta1",
        kind: "Colours",
        name: "constraint",
        namespace: None,
        path: "/apis/constraints.gatekeeper.sh/v1beta1/colours/constraint",
    },
];

const fn cluster_policy(name: &'static str, path: &'static str) -> Policy {
    Policy { api_version: API, kind: "ClusterWasmPolicy", name, namespace: None, path }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Spec {
    denies: bool,
    kind: usize,
    colour: usize,
    /// None selects every namespace.
    tier: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Model {
    pub(super) specs: [Option<Spec>; POLICIES.len()],
    /// The namespace that each policy is waived in.
    waivers: [Option<usize>; POLICIES.len()],
    tiers: [usize; NAMESPACES.len()],
}

#[derive(Debug)]
pub(super) enum Write {
    Apply(Value),
    Delete(Value),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) namespace: usize,
    kind: usize,
    colour: usize,
}

impl Request {
    pub(super) fn any(random: &mut Random) -> Self {
        let [namespace, kind, colour] = [NAMESPACES.len(), KINDS.len(), COLOURS.len()].map(|count| random.below(count));
        Self { namespace, kind, colour }
    }

    pub(super) fn object(self) -> Value {
        let metadata = json!({"name": "tried", "labels": {"colour": COLOURS[self.colour]}});
        json!({"apiVersion": "v1", "kind": KINDS[self.kind], "metadata": metadata})
    }
}

impl Model {
    pub(super) fn forbids(&self, policy: usize, request: Request) -> bool {
        self.specs[policy].is_some_and(|spec| {
            spec.denies
                && (spec.kind, spec.colour) == (request.kind, request.colour)
                && spec.tier.is_none_or(|tier| tier == self.tiers[request.namespace])
                && POLICIES[policy].namespace.is_none_or(|namespace| namespace == request.namespace)
                && self.waivers[policy] != Some(request.namespace)
        })
    }

    /// What a cluster needs before the first change.
    pub(super) fn objects(&self) -> Vec<Value> {
        let schema = json!({"type": "object", "properties": {"colour": {"type": "string"}}});
        let template = json!({
            "apiVersion": "templates.gatekeeper.sh/v1", "kind": "ConstraintTemplate", "metadata": {"name": "colours"},
            "spec": {
                "crd": {"spec": {"names": {"kind": "Colours"}, "validation": {"openAPIV3Schema": schema}}},
                "targets": [{"target": "admission.k8s.gatekeeper.sh", "rego": REGO}],
            },
        });
        (0..NAMESPACES.len()).map(|namespace| self.namespace(namespace)).chain([template]).collect()
    }

    /// Makes one change, and gives the write that stores it.
    pub(super) fn change(&mut self, random: &mut Random) -> Write {
        let (policy, namespace) = (random.below(POLICIES.len()), random.below(NAMESPACES.len()));
        let (object, exists) = match random.below(3) {
            0 => {
                self.tiers[namespace] = random.below(TIERS.len());
                (self.namespace(namespace), true)
            }
            1 => {
                self.waivers[policy] = random.one_in(2).then_some(namespace);
                (waiver(&POLICIES[policy], namespace), self.waivers[policy].is_some())
            }
            _ => {
                let spec = Spec {
                    denies: !random.one_in(5),
                    kind: random.below(KINDS.len()),
                    colour: random.below(COLOURS.len()),
                    tier: random.one_in(2).then(|| random.below(TIERS.len())),
                };
                self.specs[policy] = (!random.one_in(5)).then_some(spec);
                (manifest(&POLICIES[policy], spec), self.specs[policy].is_some())
            }
        };
        if exists { Write::Apply(object) } else { Write::Delete(object) }
    }

    fn namespace(&self, position: usize) -> Value {
        let metadata = json!({"name": NAMESPACES[position], "labels": {"tier": TIERS[self.tiers[position]]}});
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    }
}

fn manifest(policy: &Policy, Spec { denies, kind, colour, tier }: Spec) -> Value {
    let mut spec = json!({
        "match": {"kinds": [{"apiGroups": [""], "kinds": [KINDS[kind]]}]},
        "parameters": {"colour": COLOURS[colour]},
    });
    if let Some(tier) = tier {
        spec["match"]["namespaceSelector"] = json!({"matchLabels": {"tier": TIERS[tier]}});
    }
    let action = json!(if denies { "deny" } else { "warn" });
    let expression = "object.metadata.?labels.?colour.orValue('') != params.colour";
    let cel = json!({"cel": {"validations": [{"expression": expression, "message": DENIAL}]}});
    match policy.name {
        "constraint" => spec["enforcementAction"] = action,
        "cel" => (spec["action"], spec["source"]) = (action, cel),
        _ => (spec["action"], spec["source"]) = (action, json!({"rego": REGO})),
    }
    json!({"apiVersion": policy.api_version, "kind": policy.kind, "metadata": policy.identity(), "spec": spec})
}

fn waiver(policy: &Policy, namespace: usize) -> Value {
    let mut waived = policy.identity();
    waived["kind"] = json!(policy.kind);
    let spec = json!({"policies": [waived], "namespaces": [NAMESPACES[namespace]], "expires": "2999-01-01T00:00:00Z"});
    json!({"apiVersion": API, "kind": "PolicyWaiver", "metadata": {"name": policy.name}, "spec": spec})
}

impl Policy {
    fn identity(&self) -> Value {
        match self.namespace {
            Some(namespace) => json!({"name": self.name, "namespace": NAMESPACES[namespace]}),
            None => json!({"name": self.name}),
        }
    }
}
