use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{InvalidSpec, common};
use crate::model::{Id, Language, Program, Source, Template};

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
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSpec {
    pub source: TemplateSource,
    /// Given to the guest with every subject. Jinja reads them as `parameters`.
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
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(transparent)]
pub struct ClusterTemplateSpec(pub TemplateSpec);

/// The template's code. Set exactly one field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateSource {
    /// The name of a WasmModule in the same namespace, or for a cluster template of a ClusterWasmModule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// Jinja that prints YAML documents, from `subject` and `parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jinja: Option<String>,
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
}

impl TemplateSpec {
    pub fn to_model(&self, id: Id) -> Result<Template, InvalidSpec> {
        let TemplateSource { module, jinja, file } = &self.source;
        let inline = |text| Source::Inline(Arc::new(Program::single(Language::Jinja, "spec.source.jinja", text)));
        let source = common::one_source([
            ("module", module.clone().map(Source::Module)),
            ("jinja", jinja.as_deref().map(inline)),
            ("file", file.as_ref().map(|path| Source::File(path.into()))),
        ])?;
        if self.allow_other_namespaces && id.namespace.is_some() {
            let problem = "only a ClusterWasmTemplate may generate objects outside its namespace";
            return Err(InvalidSpec::new("spec.allowOtherNamespaces", problem));
        }
        Ok(Template {
            id,
            source,
            parameters: common::parameters(&self.parameters),
            for_each: self.for_each.clone().unwrap_or_default(),
            service_account: self.service_account_name.clone(),
            other_namespaces: self.allow_other_namespaces,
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
