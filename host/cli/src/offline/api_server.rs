//! The one simulation of the API server's admission chain: defaults and plugins, the mutating webhooks, the validating
//! ones, and then the same for what controllers make of a workload. [`Simulation`] says which steps are taken.

mod namespaces;

use std::{borrow::Cow, collections::VecDeque, sync::Arc};

use kube::{api::ApiResource, core::GroupVersionKind};
use namespaces::Dependents;
pub(crate) use namespaces::NamespaceNeeded;
use serde_json::{Value, json};
use witgate_api::{
    model::{ObjectType, Point},
    resources::{Operation, Provenance},
};
use witgate_evaluate::{EvalOptions, Evaluator, Expanded, Finding, Lane, LoadedPolicy, Mutation, PolicySet, Review};
use witgate_manifest::{Error, Manifest, Site};
use witgate_semantics::{
    Packed,
    kubernetes::{self, Plugins, text, type_of},
    request,
};

use super::{is_request, store::FileStore, warn};

const OPERATIONS: [Operation; 4] = [Operation::Create, Operation::Update, Operation::Delete, Operation::Connect];

/// All that differs between gator's way to check files and a cluster's.
#[derive(Clone)]
pub(crate) struct Simulation {
    /// Selects among a Constraint's scoped actions.
    pub(crate) point: Point,
    /// Who creates the objects, which then get the API server's checks, defaults and plugins. With None they are checked
    /// as they are written.
    creator: Option<Value>,
    /// Whether each webhook entry is called on its own, and again after a change. Otherwise one call asks all policies.
    by_lane: bool,
    workloads: Workloads,
    /// The namespace of the objects that name none. With None they are in none, as in gator's suites.
    home: Option<String>,
    /// A policy that depends on a Namespace which the files do not hold is an error. With this, Gatekeeper's kinds get
    /// gator's answers instead: `default` has no labels, and a selector fails on a namespace that an object names itself.
    lenient_namespaces: bool,
}

/// Which policies check the objects that controllers make of a workload.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Workloads {
    Ignored,
    /// Constraints keep gator's results, which know no Pods but those of an ExpansionTemplate.
    ByWitgatesPolicies,
    ByAllPolicies,
}

impl Simulation {
    pub(crate) fn of_gator(home: Option<&str>) -> Self {
        Self {
            point: Point::Test,
            creator: None,
            by_lane: false,
            workloads: Workloads::ByWitgatesPolicies,
            home: home.map(str::to_owned),
            lenient_namespaces: true,
        }
    }

    pub(crate) fn of_cluster(home: &str, user: &str, groups: &[String]) -> Self {
        let groups: Vec<_> = groups.iter().map(String::as_str).chain(["system:authenticated"]).collect();
        Self {
            point: Point::Admission,
            creator: Some(json!({"username": user, "groups": groups})),
            by_lane: true,
            workloads: Workloads::ByAllPolicies,
            home: Some(home.to_owned()),
            lenient_namespaces: false,
        }
    }

    pub(crate) fn without_workloads(self) -> Self {
        Self { workloads: Workloads::Ignored, ..self }
    }
}

pub(crate) struct ApiServer {
    evaluator: Evaluator,
    policies: Arc<PolicySet>,
    store: FileStore<'static>,
    pub(crate) simulation: Simulation,
    dependents: Dependents,
    plugins: Plugins,
    /// The webhook entries to call. None stands for one entry with all policies.
    mutating: Vec<Option<Lane>>,
    validating: Vec<Option<Lane>>,
    /// Admits what controllers create, if that needs another simulation.
    of_controllers: Option<Box<Self>>,
}

/// An object that went through the chain.
pub(crate) struct Submitted {
    /// The object as it was written. For an AdmissionReview, the object in it.
    pub(crate) object: Packed,
    pub(crate) mutation: Mutation,
    /// The findings of validation, and those of the mutators.
    pub(crate) findings: Vec<Finding>,
    /// The object as the API server would store it, if the simulation adds defaults.
    stored: Option<Value>,
}

/// The kind of an object that a controller would create, and what the policies say of it.
type Implied = (String, Vec<Finding>);

/// One object on its way through the chain.
struct Request<'a> {
    review: Review,
    /// The new object with its defaults, unless it is checked as it was written.
    created: Option<&'a Value>,
    /// The workload that the object comes from, and the objects made from that workload so far.
    ancestors: &'a [Value],
    site: &'a Site,
}

impl ApiServer {
    pub(crate) fn new(
        evaluator: &Evaluator,
        policies: Arc<PolicySet>,
        store: FileStore<'static>,
        simulation: Simulation,
    ) -> Self {
        let entries = |is_asked: fn(&LoadedPolicy) -> bool| {
            let asked = || policies.policies().filter(|policy| is_asked(policy));
            let lanes = Lane::ALL.into_iter().map(Some);
            if simulation.by_lane {
                lanes.filter(|lane| asked().any(|policy| policy.lane(simulation.point) == *lane)).collect()
            } else {
                Vec::from_iter(asked().next().map(|_| None))
            }
        };
        let has_children_checks = simulation.workloads == Workloads::ByWitgatesPolicies
            && policies.policies().any(|policy| checks_children(policy));
        let of_controllers = has_children_checks.then(|| {
            let asked = policies.policies().filter(|policy| checks_children(policy) || policy.mutates());
            let policies = Arc::new(policies.with_only(asked.cloned()));
            // A controller's request is a cluster's, however its workload was checked.
            let Simulation { home, lenient_namespaces, .. } = simulation.clone();
            let simulation = Simulation { home, lenient_namespaces, ..Simulation::of_cluster("", "", &[]) };
            Box::new(Self::new(evaluator, policies, store.clone(), simulation))
        });
        let home = simulation.home.as_deref().unwrap_or_default();
        let plugins = if simulation.creator.is_some() { store.files.plugins(home) } else { Plugins::new([], home) };
        Self {
            evaluator: evaluator.clone(),
            dependents: Dependents::new(&policies),
            mutating: entries(LoadedPolicy::mutates),
            validating: entries(|_| true),
            plugins,
            of_controllers,
            policies,
            store,
            simulation,
        }
    }

    /// Takes an object through the chain. An AdmissionReview is sent as it is written.
    pub(crate) async fn submit(&self, manifest: &Manifest) -> Result<Submitted, Error> {
        let object = object_of(manifest);
        if let Some(creator) = self.simulation.creator.as_ref().filter(|_| !is_request(manifest)) {
            manifest.check_size("check as a cluster would")?;
            let written = object.unpacked().into_owned();
            kubernetes::check_storable(&written).map_err(|fault| manifest.site.invalid([fault]))?;
            let (mutation, findings, stored) = self.create(written, creator, &[], &manifest.site).await?;
            return Ok(Submitted { object, mutation, findings, stored: Some(stored) });
        }
        let mut request = self.as_written(manifest)?;
        let mut mutation = self.mutate(&mut request).await?;
        let findings = self.validate(&request, &mut mutation).await?;
        Ok(Submitted { object, mutation, findings, stored: None })
    }

    /// What the controllers make of an object that was submitted, and of those objects in turn.
    pub(crate) async fn implied(&self, manifest: &Manifest, submitted: &Submitted) -> Result<Vec<Implied>, Error> {
        let server = match (self.simulation.workloads, &self.of_controllers) {
            (Workloads::ByAllPolicies, _) if !is_request(manifest) => self,
            (_, Some(server)) if self.is_left_to_controllers(&manifest.value.unpacked_head()) => &**server,
            _ => return Ok(Vec::new()),
        };
        manifest.check_size("make the objects that its controller would")?;
        let mut workload = submitted.stored().into_owned();
        if submitted.stored.is_none() {
            server.decode(&mut workload);
            kubernetes::prepare_for_create(&mut workload);
        }
        let mut waiting = VecDeque::from(kubernetes::children(&workload));
        let mut ancestors = vec![workload];
        let mut implied = Vec::new();
        while let Some(child) = waiting.pop_front() {
            let creator = child.creator();
            let kind = text(&child.object["kind"]).to_owned();
            let (_, mut findings, stored) = server.create(child.object, &creator, &ancestors, &manifest.site).await?;
            findings.retain(|finding| self.of_controllers.is_none() || checks_children(&finding.policy));
            implied.push((kind, findings));
            waiting.extend(kubernetes::children(&stored));
            ancestors.push(stored);
        }
        Ok(implied)
    }

    /// Mutates an object, and gives what ExpansionTemplates make of it. The findings include those of the mutators.
    pub(crate) async fn expand(&self, manifest: &Manifest) -> Result<Expanded, Error> {
        let mut request = self.as_written(manifest)?;
        let mutation = self.mutate(&mut request).await?;
        self.check_namespace(&request).await?;
        let world = self.view(&request);
        let mut expanded = self.evaluator.expand(&self.policies, &request.review, self.options(None), &world).await;
        expanded.findings.splice(..0, mutation.findings);
        Ok(expanded)
    }

    /// Whether its kind is a workload's, and no ExpansionTemplate says what becomes of it.
    fn is_left_to_controllers(&self, workload: &Value) -> bool {
        let expansions = self.policies.policies().filter_map(|policy| policy.policy().expansion());
        let mut parents = expansions.flat_map(|expansion| &expansion.parents);
        matches!(type_of(workload), ("apps" | "batch", _) | ("", "ReplicationController"))
            && !parents.any(|parent| (&*parent.group, &*parent.kind) == type_of(workload))
    }

    fn as_written<'a>(&self, manifest: &'a Manifest) -> Result<Request<'a>, Error> {
        let Manifest { value, site } = manifest;
        if value.is_large()
            && let Some(policy) = self.policies.policies().find(|policy| may_parse(policy, manifest))
        {
            manifest.check_size(format_args!("apply {} to", policy.id()))?;
        }
        let review = if is_request(manifest) {
            read_request(value.unpacked().into_owned(), site)?
        } else {
            Review::from_json(value.json()).map_err(|error| site.error("", error))?
        };
        Ok(Request { review: self.with_namespace(review), created: None, ancestors: &[], site })
    }

    /// Also gives the object that would be stored.
    async fn create(
        &self,
        mut object: Value,
        creator: &Value,
        ancestors: &[Value],
        site: &Site,
    ) -> Result<(Mutation, Vec<Finding>, Value), Error> {
        self.decode(&mut object);
        self.plugins.admit(&mut object);
        let mut mutation = Mutation::default();
        if !self.mutating.is_empty() {
            let review = self.creation(&object, creator, site)?;
            mutation = self.mutate(&mut Request { review, created: Some(&object), ancestors, site }).await?;
        }
        let mut stored = mutation.object.clone().unwrap_or(object);
        kubernetes::prepare_for_create(&mut stored);
        let request =
            Request { review: self.creation(&stored, creator, site)?, created: Some(&stored), ancestors, site };
        let findings = self.validate(&request, &mut mutation).await?;
        Ok((mutation, findings, stored))
    }

    /// Gives an object its namespace and its defaults.
    fn decode(&self, object: &mut Value) {
        let is_namespaced = self.store.files.namespaced(text(&object["apiVersion"]), text(&object["kind"]));
        let stated = Some(text(&object["metadata"]["namespace"])).filter(|name| !name.is_empty());
        // A null is dropped with the defaults, as a cluster-scoped object's namespace is by the API server.
        object["metadata"]["namespace"] = json!(stated.or(self.simulation.home.as_deref()).filter(|_| is_namespaced));
        kubernetes::fill_defaults(object);
    }

    fn creation(&self, object: &Value, creator: &Value, site: &Site) -> Result<Review, Error> {
        let (group, kind) = type_of(object);
        let plural = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural;
        Ok(self.with_namespace(read_request(kubernetes::creation(object, &plural, creator), site)?))
    }

    /// The findings of validation, and those of the mutators, which it takes out of `mutation`.
    async fn validate(&self, request: &Request<'_>, mutation: &mut Mutation) -> Result<Vec<Finding>, Error> {
        self.check_namespace(request).await?;
        let world = self.view(request);
        let mut findings = Vec::new();
        for lane in &self.validating {
            let found = self.evaluator.validate(&self.policies, &request.review, self.options(*lane), &world).await;
            findings.extend(found);
        }
        for mut early in mutation.findings.drain(..) {
            // A compiled mutator is asked in both stages, and may fail and print in both.
            for late in findings.iter().filter(|late| late.policy.id() == early.policy.id()) {
                early.error.take_if(|error| late.error.as_ref() == Some(error));
                if late.log == early.log {
                    early.log.clear();
                }
            }
            findings.extend(early.is_worth_keeping().then_some(early));
        }
        Ok(findings)
    }

    /// Runs the mutators, and replaces the request's object with their result.
    async fn mutate(&self, request: &mut Request<'_>) -> Result<Mutation, Error> {
        if self.mutating.is_empty() {
            return Ok(Mutation::default());
        }
        self.check_namespace(request).await?;
        let original = request.review.clone();
        let mut total = Mutation::default();
        let mut findings = Vec::<(Option<Lane>, Finding)>::new();
        let mut outdated = self.mutating.clone();
        // If anything changed after one of the cluster's entries was called, that entry is called once more.
        let again = self.mutating.iter().filter(|lane| lane.is_some_and(|lane| !lane.tenant));
        for lane in self.mutating.iter().chain(again) {
            if outdated.extract_if(.., |waiting| waiting == lane).count() == 0 {
                continue;
            }
            let world = self.view(request);
            let mutation = self.evaluator.mutate(&self.policies, &request.review, self.options(*lane), &world).await;
            // What the first call has patched stays in the object.
            let is_applied = |finding: &Finding| finding.patched.as_ref().is_some_and(|patched| patched.is_applied);
            findings.retain(|(earlier, finding)| earlier != lane || is_applied(finding));
            findings.extend(mutation.findings.into_iter().map(|finding| (*lane, finding)));
            let Some(mut object) = mutation.object else { continue };
            outdated.extend(self.mutating.iter().filter(|other| *other != lane));
            if request.created.is_some() {
                kubernetes::fill_defaults(&mut object);
                let defaulted = object.clone();
                self.plugins.admit(&mut object);
                if object != defaulted {
                    outdated.push(*lane);
                }
            }
            request.review = request.review.with_object(&object).map_err(|error| request.site.error("", error))?;
            total.object = Some(object);
            total.patch = mutation.patch;
        }
        // One entry's patch is the whole change only where nothing else touches the object.
        if let Some(object) = total.object.as_ref().filter(|_| self.simulation.by_lane)
            && let Some(Ok(before)) = original.object_json().map(serde_json::from_str::<Value>)
        {
            total.patch = json_patch::diff(&before, object);
        }
        let review = total.object.is_some().then_some(original);
        Ok(Mutation { review, findings: findings.into_iter().map(|(_, finding)| finding).collect(), ..total })
    }

    fn view<'a>(&self, request: &Request<'a>) -> FileStore<'a> {
        let namespace = request.review.namespace().map(str::to_owned);
        FileStore { created: request.created, ancestors: request.ancestors, namespace, ..self.store.clone() }
    }

    fn options(&self, lane: Option<Lane>) -> EvalOptions {
        EvalOptions { lane, ..EvalOptions::new(self.simulation.point, self.evaluator.limits()) }
    }
}

/// Whether it mutates or expands the objects of this one's kind, for which the host parses them.
fn may_parse(loaded: &LoadedPolicy, object: &Manifest) -> bool {
    let policy = loaded.policy();
    let is_its_type = |of: &ObjectType| of.kind == object.kind() && of.api_version() == object.api_version();
    if let Some(expansion) = policy.expansion() {
        return expansion.parents.iter().any(is_its_type);
    }
    let (kinds, targets) = (&policy.matches.kinds, policy.edit().and_then(|edit| edit.targets.as_ref()));
    loaded.mutates()
        && policy.matches.source != Some(Provenance::Generated)
        && (kinds.is_empty() || kinds.iter().any(|kinds| kinds.covers(object.group(), object.kind())))
        && targets.is_none_or(|targets| targets.iter().any(|(of, _)| is_its_type(of)))
}

fn checks_children(policy: &LoadedPolicy) -> bool {
    policy.policy().conventions.judges_workload_children
}

impl Submitted {
    /// The object as it would be stored.
    pub(crate) fn stored(&self) -> Cow<'_, Value> {
        self.stored.as_ref().or(self.mutation.object.as_ref()).map_or_else(|| self.object.unpacked(), Cow::Borrowed)
    }

    /// The patch, and what the policy of each of `findings` was given, looked up and printed.
    pub(crate) fn trace<'a>(&self, findings: impl IntoIterator<Item = &'a Finding>) -> String {
        let mut lines = Vec::new();
        if self.mutation.object.is_some() {
            lines.push(format!("patch: {}", self.mutation.patch));
        }
        for finding in findings {
            lines.push(finding.policy.id().to_string());
            lines.push(format!("  input: {}", finding.earlier_changes.applied_to(&finding.input)));
            lines.push(format!("  parameters: {}", finding.policy.policy().parameters));
            for answer in &finding.answers {
                lines.push(format!("  looked up {}: {} found", json!(answer.query), answer.objects.len()));
            }
            lines.extend(finding.log.lines().map(|line| format!("  printed: {line}")));
            lines.extend(finding.messages().map(|message| format!("  said: {}", json!(message))));
        }
        lines.join("\n")
    }
}

/// gator shows policies whatever operation a sample names, and suites rely on that.
fn read_request(mut review: Value, site: &Site) -> Result<Review, Error> {
    request::check_review(&review).map_err(|fault| site.invalid([fault]))?;
    let is_unknown = |name: &&str| !name.is_empty() && OPERATIONS.iter().all(|operation| operation.name() != *name);
    let unknown = review["request"]["operation"].as_str().filter(is_unknown).map(str::to_owned);
    if let Some(written) = &unknown {
        let meant = OPERATIONS.map(Operation::name).into_iter().find(|name| name.eq_ignore_ascii_case(written));
        let sent = meant.unwrap_or("CREATE, UPDATE, DELETE or CONNECT");
        warn(&site.error("request.operation", format!("policies are shown {written:?}, where a cluster sends {sent}")));
        review["request"]["operation"] = meant.into();
    }
    let json = serde_json::to_string(&review["request"]).map_err(|error| site.error("request", error))?;
    let read = Review::from_request(&json).map_err(|error| site.error("request", error))?;
    Ok(match unknown {
        Some(written) => read.with_operation_as_written(written),
        None => read,
    })
}

/// The object itself, or the object in an AdmissionReview.
fn object_of(manifest: &Manifest) -> Packed {
    if !is_request(manifest) {
        return manifest.value.clone();
    }
    let request = &manifest.value.unpacked()["request"];
    (&request[if request["object"].is_null() { "oldObject" } else { "object" }]).into()
}
