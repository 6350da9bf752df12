use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{InvalidSpec, ModuleRevision, OciSource, common};
use crate::model::{FieldRule, Id, Language, PROTECTED_KINDS, Program, Source, Template, Treatment, Upkeep};

/// While a template has this annotation set to `true`, none of its objects is written or deleted.
pub const PAUSED: &str = "witgate.dev/paused";
/// Lets a mass prune go ahead. Its value is the token that the template's status gives.
pub const ACKNOWLEDGE_PRUNE: &str = "witgate.dev/acknowledge-prune";
/// With a required template's name, the type of its condition on a Namespace and the key of its annotation there.
pub const REQUIRED_PREFIX: &str = "required.witgate.dev/";
/// That of the name in an annotation's key.
const LONGEST_REQUIRED_NAME: usize = 63;

/// A template for its own namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "WasmTemplate", namespaced)]
#[kube(doc = "Keeps generated objects in place in its own namespace.", category = "witgate", status = "TemplateStatus")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Subjects","type":"integer","jsonPath":".status.subjects"}"#)]
#[kube(printcolumn = r#"{"name":"Objects","type":"integer","jsonPath":".status.objects"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSpec {
    pub source: TemplateSource,
    /// Given to the guest with every subject. Jinja reads them as `parameters`, and a Go template as `.Parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "common::free_form")]
    pub parameters: Option<Map<String, Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_each: Option<ForEach>,
    /// The ServiceAccount that reads subjects and lookups and writes the objects. Whoever changes the template or its
    /// module must be allowed to impersonate it. A cluster template's is in witgate's namespace, and defaults to
    /// witgate-writer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// Lets a cluster template generate objects that are cluster-scoped or outside the subject's namespace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_other_namespaces: bool,
    /// What the template owns. With Objects, the default, it creates, repairs and deletes whole objects. With Fields it
    /// sets and withdraws some fields of objects that exist. With Once it creates an object and leaves it to others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ownership: Option<Ownership>,
    /// Takes over objects that already exist. Without it they are reported and left alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopt: bool,
    /// Lets an object that was taken over be deleted, like one that witgate created. By default it is released.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub delete_adopted: bool,
    /// What becomes of an object that is no longer generated, or whose template is deleted. By default, Delete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletion_policy: Option<DeletionPolicy>,
    /// Which of Namespace, PersistentVolume, PersistentVolumeClaim and CustomResourceDefinition may be deleted. By
    /// default they stay.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_deletion_of: Vec<String>,
    /// How many objects may be pruned within a minute before the rest wait for an acknowledgement. By default 100, or
    /// 10 when that is most of the template's objects and spans several subjects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prune_limit: Option<u32>,
    /// Fields that are written when the object is created, and then left to others.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set_once: Vec<FieldSelector>,
    /// Fields that are never written or repaired.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore: Vec<FieldSelector>,
    /// Immutable fields for whose change the object is deleted and created again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recreate_for: Vec<FieldSelector>,
    /// A namespace that is created from now on, and that the template selects, takes no Pod until its objects have been
    /// in place once. Only for a cluster template over Namespaces.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub required: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Delete,
    Orphan,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Ownership {
    #[default]
    Objects,
    Fields,
    Once,
}

impl Ownership {
    pub fn is_objects(&self) -> bool {
        *self == Self::Objects
    }
}

/// A field of the generated objects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FieldSelector {
    /// Such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
    /// `metadata.labels["example.com/tier"]`.
    pub path: String,
    /// Only in objects of this kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// Only in objects of this name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// A template for the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ClusterWasmTemplate")]
#[kube(doc = "Keeps generated objects in place across the cluster.", category = "witgate", status = "TemplateStatus")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Subjects","type":"integer","jsonPath":".status.subjects"}"#)]
#[kube(printcolumn = r#"{"name":"Objects","type":"integer","jsonPath":".status.objects"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(transparent)]
pub struct ClusterTemplateSpec(pub TemplateSpec);

/// The template's code. Set exactly one field, apart from those that go with `oci`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSource {
    /// The name of a WasmModule in the same namespace, or for a cluster template of a ClusterWasmModule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    #[serde(flatten)]
    pub registry: OciSource,
    /// Jinja that prints YAML documents, from `subject` and `parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jinja: Option<String>,
    /// A Go template that prints YAML documents. Dot is the subject, as in `.Name` and `.Labels`, plus `.Parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub go_template: Option<String>,
    /// The path of a component, relative to the manifest. It works only offline, as in `witgate render`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

/// The subjects that the template renders for, once each. A WasmTemplate sees only its own Namespace and the objects
/// in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForEach {
    /// By default, v1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    /// By default, Namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// Selects by the subject's labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
    /// Selects by the subject's annotations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotation_selector: Option<LabelSelector>,
}

impl ForEach {
    pub fn api_version(&self) -> &str {
        self.api_version.as_deref().unwrap_or("v1")
    }

    pub fn kind(&self) -> &str {
        self.kind.as_deref().unwrap_or("Namespace")
    }
}

/// What the controller has made of the template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateStatus {
    /// `Ready` is true when every object of the current spec is in place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The revision in force. After a broken update, that is the last good one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub active: Option<ActiveTemplate>,
    /// How many subjects are selected.
    #[serde(default)]
    pub subjects: u32,
    /// How many generated objects the inventory lists.
    #[serde(default)]
    pub objects: u32,
    /// The first few things that are wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<TemplateProblem>,
    /// Whether a WasmTemplate's objects may hold values from a Secret, so that `witgate diff` hides them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_read_secrets: bool,
    /// Which namespaces wait for the objects of a required template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required: Option<RequiredStatus>,
}

/// The namespaces that a required template holds. Those that existed when it or its selectors were set are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequiredStatus {
    pub for_each: ForEach,
    /// When the newest of the namespaces that existed was created.
    pub since: Time,
    /// The UIDs of those among them that were created in that very second.
    pub existing: Vec<String>,
}

/// One revision of a template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ActiveTemplate {
    /// The SHA-256 of the component or of the source text.
    pub digest: String,
    /// The template's generation at that revision.
    pub generation: i64,
    /// The component, if the source is a module or in a registry. Its chunks are kept for as long as it is named here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<ModuleRevision>,
}

/// One thing that is wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateProblem {
    /// One word, such as Forbidden.
    pub reason: String,
    /// The cause and the fix.
    pub message: String,
}

impl TemplateSpec {
    fn upkeep(&self) -> Result<Upkeep, InvalidSpec> {
        let protected = PROTECTED_KINDS.map(|(_, kind)| kind);
        if let Some(kind) = self.allow_deletion_of.iter().find(|kind| !protected.contains(&kind.as_str())) {
            let problem = format!("{kind:?} is not one of {}", protected.join(", "));
            return Err(InvalidSpec::new("spec.allowDeletionOf", problem));
        }
        let ownership = self.ownership.unwrap_or_default();
        let for_whole_objects = [
            ("adopt", self.adopt),
            ("deleteAdopted", self.delete_adopted),
            ("allowDeletionOf", !self.allow_deletion_of.is_empty()),
            ("setOnce", !self.set_once.is_empty()),
            ("ignore", !self.ignore.is_empty()),
            ("recreateFor", !self.recreate_for.is_empty()),
        ];
        if let Some((field, _)) = for_whole_objects.iter().find(|(_, is_set)| *is_set && !ownership.is_objects()) {
            let problem = format!("it has no effect with ownership: {ownership:?}; remove it");
            return Err(InvalidSpec::new(format!("spec.{field}"), problem));
        }
        let mut fields = Vec::new();
        for (list, selectors, treatment) in [
            ("setOnce", &self.set_once, Treatment::SetOnce),
            ("ignore", &self.ignore, Treatment::Ignore),
            ("recreateFor", &self.recreate_for, Treatment::Recreate),
        ] {
            for (index, FieldSelector { path, kind, name }) in selectors.iter().enumerate() {
                let invalid = |error| InvalidSpec::new(format!("spec.{list}[{index}].path"), format!("{error}"));
                let path = path.parse().map_err(invalid)?;
                fields.push(FieldRule { kind: kind.clone(), name: name.clone(), file: None, path, treatment });
            }
        }
        Ok(Upkeep {
            names: Default::default(),
            ownership,
            adopt: self.adopt,
            delete_adopted: self.delete_adopted,
            predecessor: None,
            deletion: self.deletion_policy.unwrap_or_default(),
            deletable: self.allow_deletion_of.clone(),
            prune_limit: self.prune_limit,
            fields,
        })
    }

    fn check_required(&self, id: &Id) -> Result<(), InvalidSpec> {
        let is_namespace = |for_each: &ForEach| (for_each.api_version(), for_each.kind()) == ("v1", "Namespace");
        let problem = match self.required {
            true if id.namespace.is_some() || !self.for_each.as_ref().is_none_or(is_namespace) => {
                "only a ClusterWasmTemplate over Namespaces can be required".to_owned()
            }
            true if id.name.len() > LONGEST_REQUIRED_NAME => {
                format!("a required template's name has at most {LONGEST_REQUIRED_NAME} characters")
            }
            _ => return Ok(()),
        };
        Err(InvalidSpec::new("spec.required", problem))
    }

    pub fn to_model(&self, id: Id) -> Result<Template, InvalidSpec> {
        let TemplateSource { module, registry, jinja, go_template, file } = &self.source;
        let inline = |language, field, text| Source::Inline(Arc::new(Program::single(language, field, text)));
        let source = common::one_source([
            ("module", module.clone().map(Source::Module)),
            ("oci", registry.to_model()?),
            ("jinja", jinja.as_deref().map(|text| inline(Language::Jinja, "spec.source.jinja", text))),
            (
                "goTemplate",
                go_template.as_deref().map(|text| inline(Language::GoTemplate, "spec.source.goTemplate", text)),
            ),
            ("file", file.as_ref().map(|path| Source::File(path.into()))),
        ])?;
        if self.allow_other_namespaces && id.namespace.is_some() {
            let problem = "only a ClusterWasmTemplate may generate objects outside its namespace";
            return Err(InvalidSpec::new("spec.allowOtherNamespaces", problem));
        }
        self.check_required(&id)?;
        Ok(Template {
            id,
            source,
            parameters: common::parameters(&self.parameters),
            for_each: self.for_each.clone().unwrap_or_default(),
            skipped: Vec::new(),
            companion: None,
            service_account: self.service_account_name.clone(),
            other_namespaces: self.allow_other_namespaces,
            upkeep: self.upkeep()?,
        })
    }
}

impl WasmTemplate {
    pub fn to_model(&self) -> Result<Template, InvalidSpec> {
        self.spec.to_model(common::tenant_id(self))
    }
}

impl ClusterWasmTemplate {
    pub fn to_model(&self) -> Result<Template, InvalidSpec> {
        self.spec.0.to_model(common::cluster_id(self))
    }
}
