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
/// The limit for the name part of an annotation's key.
const LONGEST_REQUIRED_NAME: usize = 63;

/// A template for its own namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "WasmTemplate", namespaced)]
#[kube(doc = "Keeps generated objects in place in its own namespace.", category = "witgate", status = "TemplateStatus")]
#[serde(rename_all = "camelCase")]
pub struct TemplateSpec {
    pub source: TemplateSource,
    /// Values that the template's code gets with every subject. Jinja reads them as `parameters`, and a Go template as
    /// `.Parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "common::free_form")]
    pub parameters: Option<Map<String, Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_each: Option<ForEach>,
    /// The ServiceAccount that reads subjects, makes lookups and writes the objects. A user who changes the template or
    /// its module must be allowed to impersonate it. For a cluster template it is in witgate's namespace, and the
    /// default is witgate-writer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// Lets a cluster template generate objects that are cluster-scoped or outside the subject's namespace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_other_namespaces: bool,
    /// What the template manages. Objects, the default: it creates, repairs and deletes whole objects. Fields: it sets
    /// and removes some fields of existing objects. Once: it creates an object, and then does not change it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ownership: Option<Ownership>,
    /// Lets the template manage objects that already exist. Without it, witgate reports them and does not change them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopt: bool,
    /// Lets witgate delete an adopted object, like one that it created. By default, witgate only stops managing it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub delete_adopted: bool,
    /// What happens to an object that is no longer generated, or whose template is deleted. Delete, the default,
    /// deletes it. Orphan keeps it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletion_policy: Option<DeletionPolicy>,
    /// By default, witgate deletes no Namespace, PersistentVolume, PersistentVolumeClaim or CustomResourceDefinition.
    /// List here the kinds among these that it may delete.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_deletion_of: Vec<String>,
    /// How many objects witgate may delete within a minute. Further deletions wait until you acknowledge them, as the
    /// status then explains. The default is 100. It is 10 when the deletions cover most of the template's objects and
    /// several subjects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prune_limit: Option<u32>,
    /// Fields that are written when the object is created, and are not repaired afterwards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set_once: Vec<FieldSelector>,
    /// Fields that are never written or repaired.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore: Vec<FieldSelector>,
    /// Immutable fields. When one of them must change, witgate deletes the object and creates it again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recreate_for: Vec<FieldSelector>,
    /// Rejects Pods in each new namespace that the template selects, until the template's objects have been in place
    /// there once. Only for a cluster template whose subjects are Namespaces.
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
    /// The path of the field, such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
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
#[serde(transparent)]
pub struct ClusterTemplateSpec(pub TemplateSpec);

/// The template's code. Set exactly one of `library`, `module`, `oci`, `jinja`, `goTemplate` and `file`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSource {
    /// The name of a module of witgate's built-in library, which `witgate inspect` lists. An upgrade of witgate upgrades
    /// the module.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub library: Option<String>,
    /// The name of a WasmModule in the same namespace. For a cluster template, the name of a ClusterWasmModule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    #[serde(flatten)]
    pub registry: OciSource,
    /// Jinja that prints YAML documents, from `subject` and `parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jinja: Option<String>,
    /// A Go template that prints YAML documents. It reads the subject as `.`, such as `.Name` and `.Labels`, and the
    /// parameters as `.Parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub go_template: Option<String>,
    /// The path of a component, a project or a source file, relative to this manifest. It works only in commands that
    /// read files, such as `witgate render`, and not in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

/// Selects the subjects. The template runs once for each subject. A WasmTemplate can select only its own Namespace and
/// the objects in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForEach {
    /// The subjects' API version. The default is v1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    /// The subjects' kind. The default is Namespace.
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

/// The state of the template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateStatus {
    /// `Ready` is true when every object of the current spec is in place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The revision in force. After a broken update, this is the last good revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub active: Option<ActiveTemplate>,
    /// How many subjects are selected.
    #[serde(default)]
    pub subjects: u32,
    /// How many generated objects the inventory lists.
    #[serde(default)]
    pub objects: u32,
    /// The first few problems.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<TemplateProblem>,
    /// Whether a WasmTemplate's objects may hold values from a Secret. If so, `witgate diff` hides their values.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_read_secrets: bool,
    /// Which namespaces wait for the objects of a required template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required: Option<RequiredStatus>,
}

/// The namespaces in which a required template rejects Pods until its objects are in place. Namespaces that existed
/// when `required` or the selectors were set are not included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequiredStatus {
    pub for_each: ForEach,
    /// The creation time of the newest namespace that already existed.
    pub since: Time,
    /// The UIDs of the existing namespaces that were created in the same second as `since`.
    pub existing: Vec<String>,
}

/// One revision of a template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ActiveTemplate {
    /// The SHA-256 of the component or of the source text.
    pub digest: String,
    /// The template's generation at that revision.
    pub generation: i64,
    /// The module of the library, if the source is one. `digest` is that of the lease holder's version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub library: Option<String>,
    /// The component, if the source is a module or in a registry. witgate keeps its chunks while it is named here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<ModuleRevision>,
}

/// One problem.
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
            ownership,
            adopt: self.adopt,
            delete_adopted: self.delete_adopted,
            deletion: self.deletion_policy.unwrap_or_default(),
            deletable: self.allow_deletion_of.clone(),
            prune_limit: self.prune_limit,
            fields,
            ..Upkeep::default()
        })
    }

    fn check_required(&self, id: &Id) -> Result<(), InvalidSpec> {
        let is_namespace = |for_each: &ForEach| (for_each.api_version(), for_each.kind()) == ("v1", "Namespace");
        if !self.required {
            return Ok(());
        }
        let problem = if id.namespace.is_some() || !self.for_each.as_ref().is_none_or(is_namespace) {
            "only a ClusterWasmTemplate over Namespaces can be required".to_owned()
        } else if id.name.len() > LONGEST_REQUIRED_NAME {
            format!("a required template's name has at most {LONGEST_REQUIRED_NAME} characters")
        } else {
            return Ok(());
        };
        Err(InvalidSpec::new("spec.required", problem))
    }

    pub fn to_model(&self, id: Id) -> Result<Template, InvalidSpec> {
        let TemplateSource { library, module, registry, jinja, go_template, file } = &self.source;
        let inline = |language, field, text: &Option<String>| {
            Some(Source::Inline(Arc::new(Program::single(language, field, text.as_ref()?))))
        };
        let source = common::one_source([
            ("library", library.clone().map(Source::Library)),
            ("module", module.clone().map(Source::Module)),
            ("oci", registry.to_model()?),
            ("jinja", inline(Language::Jinja, "spec.source.jinja", jinja)),
            ("goTemplate", inline(Language::GoTemplate, "spec.source.goTemplate", go_template)),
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
            parameters: Value::Object(self.parameters.clone().unwrap_or_default()),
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

/// One page of an inventory. Records are lines of JSON, which the API server stores far faster than nested fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ObjectInventory", plural = "objectinventories", namespaced)]
#[kube(doc = "Lists the generated objects that witgate manages and may delete. Only the controller writes it.")]
pub struct InventorySpec {
    /// The template that generated the objects, such as ClusterWasmTemplate/quota.
    pub owner: String,
    /// Page 0 holds the template's last good revision. The other pages list its objects.
    pub page: u32,
    /// One line of JSON for each subject.
    pub records: String,
}
