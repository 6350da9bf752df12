//! Gatekeeper's fixed kinds, and the CRDs that witgate installs for them where there are none.

use serde_json::{Map, Value, json};
use witgate_compat::{
    CONFIG_GROUP, CONSTRAINTS_GROUP, EXPANSION_GROUP, EXTERNAL_DATA_GROUP, MUTATIONS_GROUP, SYNC_SET_GROUP,
    TEMPLATES_GROUP,
};

/// What the objects of an API group are. Templates come before the Constraints that need them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Template,
    Constraint,
    Mutator,
    Expansion,
    Config,
    SyncSet,
    Provider,
}

impl Role {
    pub(crate) fn of(group: &str) -> Option<Self> {
        Some(match group {
            TEMPLATES_GROUP => Self::Template,
            CONSTRAINTS_GROUP => Self::Constraint,
            MUTATIONS_GROUP => Self::Mutator,
            EXPANSION_GROUP => Self::Expansion,
            CONFIG_GROUP => Self::Config,
            SYNC_SET_GROUP => Self::SyncSet,
            EXTERNAL_DATA_GROUP => Self::Provider,
            _ => return None,
        })
    }
}

type Field = (&'static str, &'static str);

pub(crate) struct Kind {
    group: &'static str,
    pub(crate) kind: &'static str,
    plural: &'static str,
    summary: &'static str,
    fields: &'static [Field],
}

const MUTATOR_FIELDS: &[Field] = &[
    ("applyTo", "The groups, versions and kinds to change."),
    ("match", "Narrows the objects, as a Constraint's match does."),
    ("location", "The path to change, such as spec.containers[name: *].image."),
    ("parameters", "What to write there, and the pathTests that must hold."),
];

const fn mutator(kind: &'static str, plural: &'static str, summary: &'static str) -> Kind {
    Kind { group: MUTATIONS_GROUP, kind, plural, summary, fields: MUTATOR_FIELDS }
}

pub(crate) const TEMPLATE: Kind = Kind {
    group: TEMPLATES_GROUP,
    kind: "ConstraintTemplate",
    plural: "constrainttemplates",
    summary: "Defines a kind of Constraint: its code, and the schema of its parameters.",
    fields: &[("targets", "One entry, for admission.k8s.gatekeeper.sh, with the Rego or the CEL.")],
};

pub(crate) const KINDS: [Kind; 9] = [
    TEMPLATE,
    mutator("Assign", "assign", "Sets a value outside an object's metadata."),
    mutator("AssignMetadata", "assignmetadata", "Adds a label or an annotation that is missing."),
    mutator("ModifySet", "modifyset", "Adds values to a list, or removes them."),
    mutator("AssignImage", "assignimage", "Replaces parts of an image reference."),
    Kind {
        group: EXPANSION_GROUP,
        kind: "ExpansionTemplate",
        plural: "expansiontemplate",
        summary: "Has the object that a workload would create judged along with the workload.",
        fields: &[
            ("applyTo", "The groups, versions and kinds of the workloads."),
            ("templateSource", "Where the child is in its parent, such as spec.template."),
            ("generatedGVK", "The group, version and kind of the child."),
            ("enforcementAction", "Replaces the action of the child's violations."),
        ],
    },
    Kind {
        group: CONFIG_GROUP,
        kind: "Config",
        plural: "configs",
        summary: "Excludes namespaces, and lists kinds for data.inventory. It must be named config.",
        fields: &[
            ("match", "The namespaces to leave out, each with the processes that do so."),
            ("sync", "In syncOnly, the kinds to copy into data.inventory."),
        ],
    },
    Kind {
        group: SYNC_SET_GROUP,
        kind: "SyncSet",
        plural: "syncsets",
        summary: "Lists kinds for data.inventory.",
        fields: &[("gvks", "The group, version and kind of each.")],
    },
    Kind {
        group: EXTERNAL_DATA_GROUP,
        kind: "Provider",
        plural: "providers",
        summary: "A server that the cluster's policies may ask for external data.",
        fields: &[
            ("url", "Where to post requests. It must be HTTPS."),
            ("timeout", "In seconds."),
            ("caBundle", "The authorities to trust, as PEM in base64."),
        ],
    },
];

impl Kind {
    pub(crate) fn name(&self) -> String {
        format!("{}.{}", self.plural, self.group)
    }

    /// The stored one first.
    fn versions(&self) -> &'static [&'static str] {
        witgate_compat::served_versions(self.group, self.kind)
    }

    pub(crate) fn resource(&self) -> kube::api::ApiResource {
        let kind = kube::core::GroupVersionKind::gvk(self.group, self.versions()[0], self.kind);
        kube::api::ApiResource::from_gvk_with_plural(&kind, self.plural)
    }

    /// The schema prunes nothing: the guard checks more than a schema could, and Gatekeeper can work with it as it is.
    pub(crate) fn definition(&self) -> Value {
        let ready = |name, field, priority| {
            let path = format!(".status.conditions[?(@.type==\"Ready\")].{field}");
            json!({"name": name, "type": "string", "jsonPath": path, "priority": priority})
        };
        let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
        let version = |name: &&str| {
            json!({
                "name": name,
                "served": true,
                "storage": *name == self.versions()[0],
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": self.schema(name)},
                "additionalPrinterColumns": [ready("Ready", "status", None), age, ready("Message", "message", Some(1))],
            })
        };
        json!({"spec": {
            "group": self.group,
            "names": {"kind": self.kind, "plural": self.plural, "singular": self.kind.to_lowercase()},
            "scope": if self.group == CONFIG_GROUP { "Namespaced" } else { "Cluster" },
            "versions": self.versions().iter().map(version).collect::<Value>(),
        }})
    }

    fn schema(&self, version: &str) -> Value {
        let any = |description| json!({"description": description, "x-kubernetes-preserve-unknown-fields": true});
        let open = |description, properties: Value| {
            let mut schema = any(description);
            (schema["type"], schema["properties"]) = (json!("object"), properties);
            schema
        };
        let mut fields: Map<_, _> = self.fields.iter().map(|(name, about)| ((*name).to_owned(), any(*about))).collect();
        if self.group == TEMPLATES_GROUP {
            // Only the version that a template was written in knows this default, so it is stored with the template.
            let is_legacy = version != "v1";
            let legacy = json!({"legacySchema": {"type": "boolean", "default": is_legacy}});
            let mut validation = open("The openAPIV3Schema of the parameters.", legacy);
            validation["default"] = json!({"legacySchema": is_legacy});
            let spec = open("The kind's names and validation.", json!({"validation": validation}));
            fields.insert("crd".to_owned(), open("The kind of the template's Constraints.", json!({"spec": spec})));
        }
        let status = open("Whether it is in force, and why not.", json!({}));
        let properties = json!({"spec": open("What is wanted.", fields.into()), "status": status});
        json!({"type": "object", "description": self.summary, "properties": properties})
    }
}
