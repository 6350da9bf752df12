//! ConstraintTemplates, in all three versions.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use witgate_api::{
    model::Program,
    resources::{CelFailurePolicy, CelSource, CelValidation, NamedExpression, Operation},
    schema::{below, decode},
};
use witgate_semantics::names::is_label;

use super::{Faults, TARGET, TEMPLATES_GROUP, crd, read_spec, refuse};

pub(crate) const REGO: &str = "Rego";
pub(crate) const CEL: &str = "K8sNativeValidation";

/// How a template's engines are chosen and run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engines {
    /// Whether CEL is run. It then wins over Rego.
    pub cel: bool,
    /// Whether an error in CEL allows, where the template has no `failurePolicy`.
    pub ignore_cel_errors: bool,
}

impl Default for Engines {
    fn default() -> Self {
        Self { cel: true, ignore_cel_errors: false }
    }
}

/// A kind of Constraint: its code, and the schema of its parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct ConstraintTemplate {
    pub(crate) name: String,
    /// The kind of its Constraints.
    pub(crate) kind: String,
    /// Each file is named as the field that holds it.
    pub(crate) program: Arc<Program>,
    pub(crate) operations: Vec<Operation>,
    pub(crate) short_names: Vec<String>,
    pub(crate) labels: BTreeMap<String, String>,
    /// The schema of a whole Constraint.
    pub(crate) schema: Value,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Spec {
    crd: Crd,
    targets: Vec<Target>,
}

#[derive(Deserialize, JsonSchema)]
struct Crd {
    spec: CrdSpec,
}

#[derive(Deserialize, JsonSchema)]
struct CrdSpec {
    names: Names,
    validation: Option<Validation>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "early templates spelt out the names that follow from the kind")]
struct Names {
    kind: String,
    #[serde(default)]
    short_names: Vec<String>,
    list_kind: Option<String>,
    plural: Option<String>,
    singular: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Validation {
    #[serde(rename = "openAPIV3Schema")]
    schema: Option<Value>,
    legacy_schema: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct Target {
    target: String,
    #[serde(default)]
    rego: String,
    #[serde(default)]
    libs: Vec<String>,
    #[serde(default)]
    code: Vec<Code>,
    #[serde(default)]
    operations: Vec<Operation>,
}

#[derive(Deserialize, JsonSchema)]
struct Code {
    engine: String,
    source: Value,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct RegoSource {
    rego: String,
    #[serde(default)]
    libs: Vec<String>,
    version: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NativeSource {
    validations: Vec<CelValidation>,
    variables: Vec<NamedExpression>,
    match_condition: Vec<NamedExpression>,
    failure_policy: Option<CelFailurePolicy>,
    // Only accepted: witgate runs the expressions itself, and generates no ValidatingAdmissionPolicy.
    #[serde(rename = "generateVAP")]
    generate_vap: Option<bool>,
}

impl ConstraintTemplate {
    /// Reads a template. Its code is not compiled here.
    pub fn read(object: &Value, engines: Engines) -> Result<Self, Faults> {
        let version = super::version(object, TEMPLATES_GROUP)?;
        let Spec { crd: Crd { spec: CrdSpec { names, validation } }, targets } = read_spec(object)?;
        let name = names.kind.to_ascii_lowercase();
        if name.len() > 59 || !is_label(&name) || !name.starts_with(|first: char| first.is_ascii_alphabetic()) {
            return refuse("spec.crd.spec.names.kind", "expected up to 59 letters and digits, starting with a letter");
        }
        if object["metadata"]["name"] != name {
            return refuse("metadata.name", format!("must be {name:?}, the kind in lower case"));
        }
        let Ok([target]) = <[Target; 1]>::try_from(targets) else {
            return refuse("spec.targets", "expected exactly one target");
        };
        if target.target != TARGET {
            return refuse("spec.targets[0].target", format!("expected {TARGET}"));
        }
        if target.operations.len() > 1 && target.operations.contains(&Operation::Any) {
            return refuse("spec.targets[0].operations", "* cannot be combined with other operations");
        }
        let Validation { schema, legacy_schema } = validation.unwrap_or_default();
        let schema = crd::schema(schema, legacy_schema.unwrap_or(version != "v1"))
            .map_err(|faults| below("spec.crd.spec.validation.openAPIV3Schema", faults))?;
        Ok(Self {
            name,
            kind: names.kind,
            program: Arc::new(target.program(engines)?),
            operations: target.operations.into_iter().filter(|operation| *operation != Operation::Any).collect(),
            short_names: names.short_names,
            labels: BTreeMap::deserialize(&object["metadata"]["labels"]).unwrap_or_default(),
            schema,
        })
    }
}

impl Target {
    /// One engine runs, whatever the order of the list.
    fn program(&self, engines: Engines) -> Result<Program, Faults> {
        if engines.cel
            && let Some((field, source)) = self.source::<NativeSource>(CEL)?
        {
            let NativeSource { validations, variables, match_condition, failure_policy, .. } = source;
            let failure_policy = failure_policy.or(engines.ignore_cel_errors.then_some(CelFailurePolicy::Ignore));
            let source = CelSource {
                validations,
                mutations: Vec::new(),
                claims: Vec::new(),
                variables,
                match_conditions: match_condition,
                failure_policy,
            };
            return Ok(Program { dialect: "gatekeeper".to_owned(), ..source.program(&field) });
        }
        if !self.rego.is_empty() {
            let source = RegoSource { rego: self.rego.clone(), libs: self.libs.clone(), version: None };
            return Ok(source.program("spec.targets[0]"));
        }
        let cel = if engines.cel { " or K8sNativeValidation" } else { ", since K8sNativeValidation is switched off" };
        match self.source::<RegoSource>(REGO)? {
            Some((field, source)) => Ok(source.program(&field)),
            None => refuse("spec.targets[0]", format!("expected rego, or code for the engine Rego{cel}")),
        }
    }

    /// The source for an engine, with its field.
    fn source<T: JsonSchema + DeserializeOwned + 'static>(&self, engine: &str) -> Result<Option<(String, T)>, Faults> {
        let Some(index) = self.code.iter().position(|code| code.engine == engine) else { return Ok(None) };
        let field = format!("spec.targets[0].code[{index}].source");
        let source = decode(self.code[index].source.clone()).map_err(|faults| below(&field, faults))?;
        Ok(Some((field, source)))
    }
}

impl RegoSource {
    fn program(self, field: &str) -> Program {
        let dialect = if self.version.as_deref() == Some("v1") { "v1" } else { "v0" };
        Program { dialect: dialect.to_owned(), ..Program::rego(field, &self.rego, &self.libs) }
    }
}
