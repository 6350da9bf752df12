//! Gatekeeper's fixed kinds, and the CRDs that witgate installs for them where there are none.

use serde_json::{Map, Value, json};
use witgate_api::{
    columns,
    format::{Kind, Role},
};
use witgate_semantics::kubernetes::type_of;

use crate::translate::{
    CONFIG_GROUP, CONSTRAINTS_GROUP, EXPANSION_GROUP, EXTERNAL_DATA_GROUP, MUTATIONS_GROUP, STATUS_GROUP,
    SYNC_SET_GROUP, TEMPLATES_GROUP,
};

/// One of Gatekeeper's API groups that witgate reads. Templates come before the Constraints that need them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    Templates,
    Constraints,
    Mutations,
    Expansion,
    Config,
    SyncSet,
    ExternalData,
}

impl Group {
    pub(crate) fn of(object: &Value) -> Option<Self> {
        Self::named(type_of(object).0)
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            TEMPLATES_GROUP => Self::Templates,
            CONSTRAINTS_GROUP => Self::Constraints,
            MUTATIONS_GROUP => Self::Mutations,
            EXPANSION_GROUP => Self::Expansion,
            CONFIG_GROUP => Self::Config,
            SYNC_SET_GROUP => Self::SyncSet,
            EXTERNAL_DATA_GROUP => Self::ExternalData,
            _ => return None,
        })
    }
}

/// The name and the description of a field of the spec.
type Field = (&'static str, &'static str);
type Versions = &'static [&'static str];

pub(crate) struct FixedKind {
    pub(crate) row: Kind,
    summary: &'static str,
    fields: &'static [Field],
}

const MUTATOR_FIELDS: &[Field] = &[
    ("applyTo", "The groups, versions and kinds to change."),
    ("match", "Narrows the objects, as a Constraint's match does."),
    ("location", "The path to change, such as spec.containers[name: *].image."),
    ("parameters", "What to write there, and the pathTests that must hold."),
];

const ALL_VERSIONS: Versions = &["v1", "v1beta1", "v1alpha1"];
const ALPHA: Versions = &["v1alpha1"];

const fn support(group: &'static str, name: &'static str, plural: &'static str, versions: Versions) -> Kind {
    Kind { group, name, plural, versions, recommended: versions[0], role: Role::Support }
}

const fn mutator(name: &'static str, plural: &'static str, versions: Versions, summary: &'static str) -> FixedKind {
    let row = Kind { recommended: "v1", role: Role::Policy, ..support(MUTATIONS_GROUP, name, plural, versions) };
    FixedKind { row, summary, fields: MUTATOR_FIELDS }
}

const fn unread(group: &'static str, recommended: &'static str) -> Kind {
    Kind { group, name: "", plural: "", versions: &[], recommended, role: Role::Unread }
}

/// Each ConstraintTemplate defines one of these kinds.
pub(crate) static CONSTRAINTS: Kind =
    Kind { role: Role::Policy, ..support(CONSTRAINTS_GROUP, "", "", &["v1beta1", "v1alpha1"]) };

static UNREAD: [Kind; 5] = [
    unread(STATUS_GROUP, "v1beta1"),
    unread("connection.gatekeeper.sh", "v1alpha1"),
    unread("gvkmanifest.gatekeeper.sh", "v1alpha1"),
    unread("operator.gatekeeper.sh", "v1alpha1"),
    unread("test.gatekeeper.sh", "v1alpha1"),
];

pub(crate) const TEMPLATE: FixedKind = FixedKind {
    row: support(TEMPLATES_GROUP, "ConstraintTemplate", "constrainttemplates", ALL_VERSIONS),
    summary: "Defines a kind of Constraint: its code, and the schema of its parameters.",
    fields: &[("targets", "One entry, for admission.k8s.gatekeeper.sh, with the Rego or the CEL.")],
};

pub(crate) static KINDS: [FixedKind; 9] = [
    TEMPLATE,
    mutator("Assign", "assign", ALL_VERSIONS, "Sets a value outside an object's metadata."),
    mutator("AssignImage", "assignimage", ALPHA, "Replaces parts of an image reference."),
    mutator("AssignMetadata", "assignmetadata", ALL_VERSIONS, "Adds a label or an annotation that is missing."),
    mutator("ModifySet", "modifyset", ALL_VERSIONS, "Adds values to a list, or removes them."),
    FixedKind {
        row: Kind {
            recommended: "v1beta1",
            ..support(EXPANSION_GROUP, "ExpansionTemplate", "expansiontemplate", &["v1alpha1", "v1beta1"])
        },
        summary: "Makes policies also check the object that a workload would create, such as its Pod.",
        fields: &[
            ("applyTo", "The groups, versions and kinds of the workloads."),
            ("templateSource", "The path of the generated object in the workload, such as spec.template."),
            ("generatedGVK", "The group, version and kind of the generated object."),
            ("enforcementAction", "Replaces the action for the generated object's violations."),
        ],
    },
    FixedKind {
        row: support(CONFIG_GROUP, "Config", "configs", ALPHA),
        summary: "Excludes namespaces, and lists kinds for data.inventory. It must be named config.",
        fields: &[
            ("match", "The namespaces to exclude, and the processes that exclude them."),
            ("sync", "In syncOnly, the kinds to copy into data.inventory."),
        ],
    },
    FixedKind {
        row: support(SYNC_SET_GROUP, "SyncSet", "syncsets", ALPHA),
        summary: "Lists kinds for data.inventory.",
        fields: &[("gvks", "The group, version and kind of the objects to copy.")],
    },
    FixedKind {
        row: support(EXTERNAL_DATA_GROUP, "Provider", "providers", &["v1beta1", "v1alpha1"]),
        summary: "A server that the cluster's policies may ask for external data.",
        fields: &[
            ("url", "Where to post requests. It must be HTTPS."),
            ("timeout", "How long to wait for an answer, in seconds."),
            ("caBundle", "The CA certificates to trust, as PEM in base64."),
        ],
    },
];

/// All of Gatekeeper's kinds, with templates before Constraints.
pub(crate) fn table() -> impl Iterator<Item = &'static Kind> {
    let [template, others @ ..] = &KINDS;
    [&template.row, &CONSTRAINTS].into_iter().chain(others.iter().map(|kind| &kind.row)).chain(&UNREAD)
}

impl FixedKind {
    /// The schema prunes nothing: the guard checks more than a schema could, and Gatekeeper can work with it as it is.
    pub(crate) fn definition(&self) -> Value {
        let scope = if self.row.group == CONFIG_GROUP { "Namespaced" } else { "Cluster" };
        let columns = [columns::ready(), columns::age(), columns::wide(columns::ready_field("Message", "message"))];
        self.row.crd(scope, &columns, |version| self.schema(version))
    }

    fn schema(&self, version: &str) -> Value {
        let any = |description| json!({"description": description, "x-kubernetes-preserve-unknown-fields": true});
        let open = |description, properties: Value| {
            let mut schema = any(description);
            (schema["type"], schema["properties"]) = (json!("object"), properties);
            schema
        };
        let mut fields: Map<_, _> = self.fields.iter().map(|(name, about)| ((*name).to_owned(), any(*about))).collect();
        if self.row.group == TEMPLATES_GROUP {
            // Only the version that a template was written in knows this default, so it is stored with the template.
            let is_legacy = version != "v1";
            let legacy = json!({"legacySchema": {"type": "boolean", "default": is_legacy}});
            let mut validation = open("The openAPIV3Schema of the parameters.", legacy);
            validation["default"] = json!({"legacySchema": is_legacy});
            let spec = open("The kind's names and validation.", json!({"validation": validation}));
            fields.insert("crd".to_owned(), open("The kind of the template's Constraints.", json!({"spec": spec})));
        }
        let status = open("Whether the object is in force, and if not, why.", json!({}));
        let properties = json!({"spec": open("The desired state.", fields.into()), "status": status});
        json!({"type": "object", "description": self.summary, "properties": properties})
    }
}
