use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{InvalidSpec, KindSelector, Match, ModuleRevision, OciSource, Operation, Rollout, common};
use crate::{
    compression::{compress, expand},
    model::{Conventions, Enforcement, Id, Language, Policy, Program, Source},
};

/// A policy for the objects of its own namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "WasmPolicy", plural = "wasmpolicies", namespaced)]
#[kube(doc = "Checks, and may patch, the objects of its own namespace.", category = "witgate", status = "PolicyStatus")]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    pub source: PolicySource,
    /// Values that the policy's code gets with every request. Rego reads them as `input.parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "common::free_form")]
    pub parameters: Option<Map<String, Value>>,
    #[serde(default, rename = "match", skip_serializing_if = "Option::is_none")]
    pub matches: Option<Match>,
    #[serde(default)]
    pub action: Action,
    #[serde(flatten)]
    pub rollout: Rollout,
    /// The ServiceAccount whose permissions the policy uses to read cluster objects. A user who changes the policy or
    /// its module must be allowed to impersonate it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
}

/// A policy for the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ClusterWasmPolicy", plural = "clusterwasmpolicies")]
#[kube(doc = "Checks, and may patch, objects anywhere in the cluster.", category = "witgate", status = "PolicyStatus")]
#[serde(transparent)]
pub struct ClusterPolicySpec(pub PolicySpec);

/// The policy's code. Set exactly one of `library`, `module`, `oci`, `rego`, `cel` and `file`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PolicySource {
    /// The name of a module of witgate's built-in library, which `witgate inspect` lists. An upgrade of witgate upgrades
    /// the module.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub library: Option<String>,
    /// The name of a WasmModule in the same namespace. For a cluster policy, the name of a ClusterWasmModule. Append
    /// `@sha256:…` to run one fixed revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    #[serde(flatten)]
    pub registry: OciSource,
    /// Rego in v0 or v1 syntax that defines `violation`, `patch` or both, from `input.review` and `input.parameters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rego: Option<String>,
    /// With `rego`: libraries, each the text of one Rego file whose package is below `lib`. They count towards the
    /// `source-size` limit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub libs: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cel: Option<CelSource>,
    /// The path of a component, a project or a source file, relative to this manifest. It works only in commands that
    /// read files, such as `witgate test`, and not in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

/// What a violation or a failure of the policy causes: `deny` rejects the request, `warn` warns the client, and
/// `dryrun` only records it. A `dryrun` policy's patch is not applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    #[default]
    Deny,
    Dryrun,
    Warn,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Deny => "deny",
            Self::Dryrun => "dryrun",
            Self::Warn => "warn",
        }
    }

    #[must_use]
    pub fn stricter(self, other: Self) -> Self {
        if self == Self::Dryrun || other == Self::Deny { other } else { self }
    }
}

/// The state of the policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    /// `Ready` is true when the current spec is in force.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// What the revision in force does now, with its overrides and its date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    /// With `existingViolations: Allow`, the latest generation for which the workloads' violations were recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline_generation: Option<i64>,
    /// The revision in force. After a broken update, this is the last good revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub active: Option<ActivePolicy>,
    /// The latest failure of the policy on a request, such as a crash, an exceeded limit or a forbidden lookup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<PolicyFailure>,
    /// Whether the policy is in force with an exception or a warning, which the message of `Ready` gives.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_warnings: bool,
    /// What audit has found with the revision in force. It is absent until audit has checked every object, and if audit
    /// is off or skips the policy. `witgate report` lists the objects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<AuditCounts>,
}

/// Counts of audit's results. An object can have several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditCounts {
    /// The violations that no waiver covers, under any action.
    pub violations: u32,
    /// The objects that the policy failed on, and the kinds that audit cannot read.
    pub errors: u32,
    /// The violations and errors that a waiver covers.
    pub waived: u32,
}

/// All that is needed to put a revision back in force after a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ActivePolicy {
    /// The SHA-256 of the component or of the source text.
    pub digest: String,
    /// The policy's generation at that revision.
    pub generation: i64,
    /// The policy's spec at that revision, as JSON. A large spec is compressed and in base64.
    pub spec: String,
    /// The module of the library, if the source is one. `digest` is that of the lease holder's version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub library: Option<String>,
    /// The component, if the source is a module or in a registry. witgate keeps its chunks while it is named here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<ModuleRevision>,
    /// For a component from a registry: a hash of the reference, pull secret and keys that it was pulled with. While
    /// those stay the same, witgate does not pull it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
    /// The kinds that the policy checks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<KindSelector>,
    /// The operations that the policy checks, if its module has chosen them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operations: Vec<Operation>,
    /// Whether the policy may patch objects.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mutates: bool,
    /// Whether the policy patches objects and checks none, so that audit skips it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_mutates: bool,
}

impl ActivePolicy {
    /// The text of the field `spec`.
    pub fn write_spec(spec: &PolicySpec) -> serde_json::Result<String> {
        let stored = String::from_utf8(compress(&serde_json::to_string(spec)?));
        Ok(stored.unwrap_or_else(|compressed| STANDARD.encode(compressed.as_bytes())))
    }

    pub fn read_spec<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        let expanded = STANDARD.decode(&self.spec).ok().and_then(|bytes| expand(&bytes));
        serde_json::from_str(expanded.as_ref().unwrap_or(&self.spec))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyFailure {
    /// When it failed. A failure that repeats is not written again.
    pub time: Time,
    /// The digest of the revision that failed.
    pub digest: String,
    /// The policy's generation at that revision.
    pub generation: i64,
    /// The cause. `witgate decisions` lists the requests.
    pub message: String,
}

impl PolicySpec {
    pub fn to_model(&self, id: Id) -> Result<Policy, InvalidSpec> {
        let PolicySource { library, module, registry, rego, libs, cel, file } = &self.source;
        if rego.is_none() && !libs.is_empty() {
            return Err(InvalidSpec::new("spec.source.libs", "it has no effect without spec.source.rego"));
        }
        let inline = |text| Source::Inline(Arc::new(Program::rego("spec.source", text, libs)));
        let source = common::one_source([
            ("library", library.clone().map(Source::Library)),
            ("module", module.clone().map(Source::Module)),
            ("oci", registry.to_model()?),
            ("rego", rego.as_deref().map(inline)),
            ("cel", cel.as_ref().map(|cel| Source::Inline(Arc::new(cel.program("spec.source.cel"))))),
            ("file", file.as_ref().map(|path| Source::File(path.into()))),
        ])?;
        Ok(Policy {
            id,
            conventions: Conventions::WITGATE,
            source,
            parameters: Value::Object(self.parameters.clone().unwrap_or_default()),
            matches: self.matches.clone().unwrap_or_default(),
            admission_operations: Vec::new(),
            enforcement: Enforcement::Everywhere(self.action),
            rollout: self.rollout.clone(),
            service_account: self.service_account_name.clone(),
        })
    }
}

impl WasmPolicy {
    pub fn to_model(&self) -> Result<Policy, InvalidSpec> {
        self.spec.to_model(common::tenant_id(self))
    }
}

impl ClusterWasmPolicy {
    pub fn to_model(&self) -> Result<Policy, InvalidSpec> {
        self.spec.0.to_model(common::cluster_id(self))
    }
}

/// CEL, as in a ValidatingAdmissionPolicy or a MutatingAdmissionPolicy. Expressions read `object`, `oldObject`,
/// `request`, `namespaceObject`, `params` and `variables`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelSource {
    /// The checks. Each expression that is false is one violation. Only a policy with `mutations` or `claims` may have
    /// none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub validations: Vec<CelValidation>,
    /// Changes to the object, in order. Each sees the object that the one before has left.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mutations: Vec<CelMutation>,
    /// The keys that an object holds, such as host names. An object whose key clashes with another's is a violation.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<CelClaim>,
    /// Named expressions, which other expressions read as `variables.NAME`. Each may read the earlier ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<NamedExpression>,
    /// If any of these expressions is false, the validations and the mutations are skipped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_conditions: Vec<NamedExpression>,
    /// Whether an expression that cannot be evaluated is a violation (Fail, the default) or is ignored (Ignore).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<CelFailurePolicy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelValidation {
    /// An expression that is true for an allowed object.
    pub expression: String,
    /// The violation's text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// An expression that gives the violation's text. It replaces `message`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_expression: Option<String>,
    /// Has no effect: the reason of a denial is always Forbidden. It lets you paste a ValidatingAdmissionPolicy's
    /// validations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelMutation {
    /// Which of the other two fields is set.
    pub patch_type: CelPatchType,
    /// Gives an `Object{…}`, which is merged into the object as by server-side apply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub apply_configuration: Option<CelExpression>,
    /// Gives a list of `JSONPatch{op, path, from, value}`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub json_patch: Option<CelExpression>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CelPatchType {
    ApplyConfiguration,
    JSONPatch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CelExpression {
    /// The expression, in CEL.
    pub expression: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CelClaim {
    /// An expression that gives a key, a map with `key` and optionally `parent`, `sharedBy` and `noun`, or a list of
    /// those. It reads only `object`, `params` and `variables`.
    pub expression: String,
    /// What messages call these keys, such as `host`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub noun: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NamedExpression {
    /// A name that is unique in its list.
    pub name: String,
    /// The expression, in CEL.
    pub expression: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CelFailurePolicy {
    Fail,
    Ignore,
}

impl CelSource {
    /// The engine takes it as one file of JSON, which is named as the `field` that holds it.
    pub fn program(&self, field: &str) -> Program {
        Program::single(Language::Cel, field, &serde_json::json!(self).to_string())
    }
}

/// A question about a namespace's recent decisions, as `witgate decisions` asks it.
///
/// Creating the object proves the right to ask. The answer is given to a dry-run update, so it is never stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "DecisionQuery", plural = "decisionqueries", namespaced)]
#[kube(doc = "A user who may create a DecisionQuery in a namespace may read that namespace's recent decisions, \
    and which cluster policies and waivers apply there.")]
pub struct DecisionQuerySpec {
    /// Set only in the dry run: the random text whose SHA-256, in hexadecimal, is this object's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The ID of one decision. The answer then has only that decision, with all that is needed to replay it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Set only in the dry run: which decisions are wanted, as JSON. The default is the newest of this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selection: Option<String>,
    /// The answer, as JSON. The controller fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
}
