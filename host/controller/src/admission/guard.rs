//! Checks writes to witgate's own kinds, and to its marks on Namespaces. The formats' guards use its parts.
//!
//! It refuses what could never run, what would lend a ServiceAccount's rights to someone who lacks them, and what takes
//! a namespace past its limits. It is never asked about a deletion. No refusal rests on a watch, which may lag.

mod quota;
mod request;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use http::StatusCode;
use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReviewSpec},
};
use kube::Resource;
pub use quota::NamespaceUsage;
pub(super) use quota::Quotas;
use quota::{CountedKind, QuotaRequest};
pub(super) use request::finish_by;
pub use request::{Refusal, Request, route};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use witgate_api::{
    format::Mistakes,
    model::{Id, Owner, Point, Policy, Principal, Source, Template},
    resources::{
        Action, ChunkSpec, ClusterWasmTemplate, InvalidSpec, ModuleReference, PolicySpec, PolicyWaiver,
        REQUIRED_PREFIX, TemplateSpec, unknown_fields,
    },
};
use witgate_cluster::{is_allowed, names};
use witgate_evaluate::{ClusterFacts, Code, Defects, LoadedPolicy, Waiver};
use witgate_limits::{Limit, Limits};
use witgate_lookups::WRITER;
use witgate_modules::{ModuleError, Store, oci::OciError};
use witgate_semantics::kubernetes::{items, text};
use witgate_webhook::Answer;

use super::Admission;
use crate::{Services, gate::heartbeat::older_replica};

/// How long a write waits for its module to compile, to check the spec against it. The status reports on the rest.
const COMPILE_TIMEOUT: Duration = Duration::from_secs(2);
/// For a policy that would be refused without its module, which has to come from a registry.
const PULL_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a write waits for this replica's watch to show a module that the API server has.
const WATCH_LAG: Duration = Duration::from_millis(1500);

pub(crate) async fn check_write(admission: Arc<Admission>, request: Request) -> Result<Answer, Refusal> {
    let allow = Answer::allow(&request.uid);
    // The chart sends a deletion only to learn that a controller is there to see it.
    if request.operation == "DELETE" {
        return Ok(allow);
    }
    let (object, old) = (request.object()?, request.old_object()?);
    if !has_new_spec(&object, old.as_ref(), unknown_fields)? {
        return Ok(allow);
    }
    let mistakes = Mistakes::in_witgate_kind(&object);
    Refusal::of_any(mistakes.refusals)?;
    check_resource(&object, admission.services.evaluator.limits())?;
    let kind = request.kind.kind.as_str();
    // The kind decides whose it is, whatever the request says.
    let namespace = (kind.starts_with("Wasm")).then(|| request.namespace.clone().unwrap_or_default());
    let id = Id { kind: kind.to_owned(), namespace, name: text(&object["metadata"]["name"]).to_owned() };
    let warnings = mistakes.warnings.iter().map(ToString::to_string).collect();
    let mut check = WriteCheck { services: &admission.services, request: &request, id, object, old, warnings };
    match kind.strip_prefix("Cluster").unwrap_or(kind) {
        "WasmPolicy" => check.policy().await?,
        "WasmTemplate" => check.template().await?,
        "WasmModule" => check.module().await?,
        "WasmModuleChunk" => {}
        "PolicyWaiver" => check.waiver()?,
        _ => return Err(Refusal::invalid(format!("{kind} is not one of witgate's kinds"))),
    }
    if let Some((counted, namespace)) = CountedKind::of(&check.object).zip(check.id.namespace.as_deref()) {
        let (spec, old_spec) = (&check.object["spec"], check.old.as_ref().map(|old| &old["spec"]));
        let room =
            QuotaRequest { kind: counted, namespace, name: &check.id.name, spec, old_spec, dry_run: request.dry_run };
        let reserved = admission.quotas.reserve(&room, &admission.services).await;
        let reserved = reserved.map_err(Refusal::cannot("count what the namespace has"))?;
        reserved.map_err(|breach| Refusal::past_limit(breach.limit, quota::past_limit(kind, namespace, &breach)))?;
    }
    Ok(allow.with_warnings(check.warnings))
}

/// Refuses unknown fields, and says whether the spec is new. An object whose spec stays as it is may keep the unknown
/// fields that it has, so that it can still be relabelled and lose its finalizers.
pub fn has_new_spec(
    object: &Value,
    old: Option<&Value>,
    unknown_fields: impl Fn(&Value) -> Vec<InvalidSpec>,
) -> Result<bool, Refusal> {
    let mut unknown = unknown_fields(object);
    let with_same_spec = old.filter(|old| old["spec"] == object["spec"]);
    if let Some(old) = with_same_spec {
        let stored: HashSet<_> = unknown_fields(old).into_iter().map(|fault| fault.field).collect();
        unknown.retain(|fault| !stored.contains(&fault.field));
    }
    Refusal::of_any(unknown)?;
    Ok(with_same_spec.is_none())
}

/// Checks the sizes in one of witgate's resources, and a chunk's name. It needs no cluster.
pub fn check_resource(object: &Value, limits: &Limits) -> Result<(), InvalidSpec> {
    let spec = &object["spec"];
    match CountedKind::of(object) {
        // The status holds a second copy of the spec, and both must fit in one object.
        Some(CountedKind::Policies | CountedKind::Templates)
            if spec["parameters"].to_string().len() > limits.source_size.0 =>
        {
            Err(InvalidSpec::new("spec.parameters", limits.breach(Limit::SourceSize).to_string()))
        }
        Some(CountedKind::Modules) if spec["revisions"][0]["size"].as_u64() > Some(limits.module_size.0 as u64) => {
            Err(InvalidSpec::new("spec.revisions", ModuleError::TooLarge(limits.breach(Limit::ModuleSize)).to_string()))
        }
        Some(CountedKind::Chunks) => {
            let chunk = ChunkSpec::deserialize(spec).map_err(|error| InvalidSpec::new("spec", error.to_string()))?;
            let name = witgate_modules::chunk_name(&chunk.data.0);
            if object["metadata"]["name"] == name {
                return Ok(());
            }
            Err(InvalidSpec::new("metadata.name", format!("a chunk with this data must be named {name}")))
        }
        _ => Ok(()),
    }
}

/// Asks the API server whether `user` may act as the ServiceAccount of each of `runners`, which are policies or
/// templates with their `spec.serviceAccountName`.
pub async fn check_impersonation(
    services: &Services,
    user: &UserInfo,
    runners: Vec<(Id, Option<String>)>,
) -> Result<(), Refusal> {
    let account = |(id, named): (Id, Option<String>)| {
        let default = (id.kind == ClusterWasmTemplate::kind(&())).then(|| WRITER.to_owned());
        Some((named.or(default)?, id))
    };
    let accounts: BTreeMap<String, Id> = runners.into_iter().filter_map(account).collect();
    for (name, id) in accounts {
        if !names::is_subdomain(&name) {
            let cause = format!("{name:?} cannot name a ServiceAccount");
            return Err(InvalidSpec::new("spec.serviceAccountName", cause).into());
        }
        let namespace = id.namespace.as_deref().unwrap_or(&services.namespace);
        let attributes = ResourceAttributes {
            verb: Some("impersonate".to_owned()),
            resource: Some("serviceaccounts".to_owned()),
            namespace: Some(namespace.to_owned()),
            name: Some(name.clone()),
            ..ResourceAttributes::default()
        };
        let asked = SubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        if !is_allowed(services.cluster.client(), user, asked).await.map_err(Refusal::cannot("check your rights"))? {
            return Err(Refusal::forbidden(format!(
                "{id} runs as the ServiceAccount {namespace}/{name}, so whoever changes it or its module must be allowed \
                 to impersonate that account, and {} is not",
                user.username.as_deref().unwrap_or_default()
            )));
        }
    }
    Ok(())
}

/// Checks a write to a Namespace. The chart sends only those of users who may not write templates' status.
pub(crate) fn check_namespace(admission: &Admission, request: &Request) -> Result<Answer, Refusal> {
    let (new, old) = (request.object()?, request.old_object()?.unwrap_or_default());
    if marks(&new) != marks(&old) {
        let message = format!("only witgate writes the conditions and annotations that begin with {REQUIRED_PREFIX}");
        return Err(Refusal::forbidden(message));
    }
    let requirements = admission.requirements.read();
    match requirements.values().find(|requirement| requirement.holds(&old) && !requirement.selects(&new)) {
        Some(requirement) => Err(Refusal::forbidden(format!(
            "the namespace waits for the objects of the required ClusterWasmTemplate {}, so only the cluster's \
             administrator may take it out of that template's selection",
            requirement.template
        ))),
        None => Ok(Answer::allow(&request.uid)),
    }
}

/// What the required templates have written on a Namespace.
fn marks(namespace: &Value) -> (Vec<&Value>, Vec<(&String, &Value)>) {
    let conditions = items(&namespace["status"]["conditions"]);
    let is_mark = |condition: &&Value| text(&condition["type"]).starts_with(REQUIRED_PREFIX);
    let annotations = namespace["metadata"]["annotations"].as_object().into_iter().flatten();
    (conditions.filter(is_mark).collect(), annotations.filter(|(key, _)| key.starts_with(REQUIRED_PREFIX)).collect())
}

struct WriteCheck<'a> {
    services: &'a Services,
    request: &'a Request,
    id: Id,
    object: Value,
    old: Option<Value>,
    warnings: Vec<String>,
}

impl WriteCheck<'_> {
    async fn policy(&mut self) -> Result<(), Refusal> {
        let policy: Policy = self.spec::<PolicySpec>()?.to_model(self.id.clone())?;
        self.check_account(policy.principal()).await?;
        let is_dangerous = self.would_refuse_everything(&policy);
        let is_pulled = matches!(policy.source, Source::Oci(_));
        let timeout = if is_dangerous && is_pulled { PULL_TIMEOUT } else { COMPILE_TIMEOUT };
        let loaded = match self.code(&policy.source, &policy.principal(), timeout).await? {
            Ok(code) => self.services.evaluator.load_policy(policy, code).await?,
            Err(cause) if is_dangerous && !cause.is_transient() => {
                let danger =
                    "without its module or spec.match.kinds, this policy would refuse every kind in the cluster";
                return Err(Refusal::invalid(format!("{}: {cause} ({danger})", self.source_field())));
            }
            Err(cause) => {
                self.warn_of(&cause);
                LoadedPolicy::broken(policy, false, cause)
            }
        };
        // A ServiceAccount that is missing has had its warning.
        self.warn_of_defects(|facts| Defects::of_policy(&loaded, facts, true));
        Ok(())
    }

    fn would_refuse_everything(&self, policy: &Policy) -> bool {
        let has_last_good = self.old.as_ref().is_some_and(|old| old["status"]["active"].is_object());
        let denies = policy.strictest_action(Point::Admission) == Some(Action::Deny);
        self.id.owner() == Owner::Cluster && denies && policy.matches.kinds.is_empty() && !has_last_good
    }

    async fn template(&mut self) -> Result<(), Refusal> {
        let template: Template = self.spec::<TemplateSpec>()?.to_model(self.id.clone())?;
        self.check_account(template.principal()).await?;
        self.warn_of_defects(|facts| Defects::of_template(&template, facts));
        match self.code(&template.source, &template.principal(), COMPILE_TIMEOUT).await? {
            Ok(code) => drop(self.services.evaluator.load_template(template, code).await?),
            Err(cause) => self.warn_of(&cause),
        }
        Ok(())
    }

    /// Whoever supplies a module's code acts as every account that runs it, also if the module comes second.
    async fn module(&self) -> Result<(), Refusal> {
        let consumers = Store::new(self.services.cluster.client(), self.id.owner()).consumers().await;
        let consumers = consumers.map_err(Refusal::cannot("tell who uses it"))?;
        // A pinned revision cannot be replaced by other code.
        let follows =
            |module: &str| ModuleReference::parse(module) == ModuleReference { name: &self.id.name, digest: None };
        let users = consumers.into_iter().filter(|consumer| consumer.module.as_deref().is_some_and(follows));
        let runners = users.map(|user| (user.id, user.service_account)).collect();
        check_impersonation(self.services, &self.request.user_info, runners).await
    }

    fn waiver(&mut self) -> Result<(), Refusal> {
        let waiver = PolicyWaiver::new(&self.id.name, self.spec()?);
        Waiver::new(&waiver)?;
        self.warn_of_defects(|facts| Defects::of_waiver(&waiver.spec, facts));
        if waiver.spec.expires.0 <= jiff::Timestamp::now() {
            self.warnings.push("spec.expires is in the past, so the waiver has no effect".to_owned());
        }
        Ok(())
    }

    fn spec<T: DeserializeOwned>(&self) -> Result<T, InvalidSpec> {
        T::deserialize(&self.object["spec"]).map_err(|error| InvalidSpec::new("spec", error.to_string()))
    }

    /// The account that is given up counts too, since the change decides what becomes of that account's objects.
    async fn check_account(&mut self, principal: Principal) -> Result<(), Refusal> {
        let before = self.old.as_ref().map(|old| old["spec"]["serviceAccountName"].as_str().map(str::to_owned));
        let accounts = [principal.service_account.clone()].into_iter().chain(before);
        let runners = accounts.map(|account| (self.id.clone(), account)).collect();
        check_impersonation(self.services, &self.request.user_info, runners).await?;
        if principal.service_account.is_some()
            && let Err(error) = self.services.world.account_for(&principal).await
        {
            self.warnings.push(error.to_string());
        }
        Ok(())
    }

    /// A module may come later than what uses it, so the inner error is no reason to refuse.
    async fn code(
        &self,
        source: &Source,
        principal: &Principal,
        timeout: Duration,
    ) -> Result<Result<Code, ModuleError>, Refusal> {
        let modules = &self.services.modules;
        let owner = self.id.owner();
        // A policy whose registry is no longer allowed, or whose module has left the library, can still be set to `warn`.
        let is_new = self.changes("source");
        if source.library().is_some() && (is_new || self.changes("parameters")) {
            self.check_replicas().await?;
        }
        if let Source::Oci(artifact) = source {
            return match modules.preview(principal, artifact, timeout).await {
                Err(error @ ModuleError::Pull { cause: OciError::NotAllowed | OciError::Key { .. }, .. }) if is_new => {
                    Err(Refusal::invalid(format!("spec.source.oci: {error}")))
                }
                previewed => Ok(previewed),
            };
        }
        let load = async {
            let Source::Module(reference) = source else { return Ok(modules.code(&owner, source).await?.0) };
            let revision = Store::new(self.services.cluster.client(), owner.clone()).revision(reference).await?;
            // What is stored before its module is known here would fail on requests until it is.
            let known = tokio::time::timeout(WATCH_LAG, modules.knows(&owner, reference));
            Ok(Code::Component(tokio::join!(modules.load(&owner, &revision), known).0?))
        };
        match tokio::time::timeout(timeout, load).await {
            Ok(Err(error @ ModuleError::File)) => Err(Refusal::invalid(error.to_string())),
            Ok(Err(error @ ModuleError::NotInLibrary(_))) if is_new => {
                Err(Refusal::invalid(format!("spec.source.library: {error}")))
            }
            Ok(loaded) => Ok(loaded),
            Err(_) => Ok(Err(ModuleError::Unavailable("it is still being compiled".to_owned()))),
        }
    }

    fn changes(&self, field: &str) -> bool {
        self.old.as_ref().is_none_or(|old| old["spec"][field] != self.object["spec"][field])
    }

    /// A replica that lacks the module or one of its parameters would fail every request that the policy matches.
    async fn check_replicas(&self) -> Result<(), Refusal> {
        let Some(name) = older_replica(self.services).await.map_err(Refusal::cannot("list the replicas"))? else {
            return Ok(());
        };
        let cause = format!("the replica {name} runs an older witgate, whose library may lack this");
        let advice = "try again when the upgrade has finished";
        Err(Refusal::new(StatusCode::CONFLICT, format!("spec.source.library: {cause}; {advice}")))
    }

    fn warn_of_defects(&mut self, find: impl FnOnce(&ClusterFacts) -> Defects) {
        if let Some(facts) = self.services.newest_facts() {
            self.warnings.extend(find(&facts).lines());
        }
    }

    fn warn_of(&mut self, cause: &ModuleError) {
        if !cause.is_transient() {
            self.warnings.push(format!("{}: {cause}", self.source_field()));
        }
    }

    fn source_field(&self) -> &'static str {
        match &self.object["spec"]["source"] {
            source if source["oci"].is_string() => "spec.source.oci",
            source if source["library"].is_string() => "spec.source.library",
            _ => "spec.source.module",
        }
    }
}
