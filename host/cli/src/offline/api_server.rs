//! The one simulation of the API server's admission chain: defaults and plugins, the mutating webhooks, the validating
//! ones, and then the same for what controllers make of a workload. [`Simulation`] says which steps are taken.

use std::{borrow::Cow, collections::VecDeque, sync::Arc};

use kube::{api::ApiResource, core::GroupVersionKind};
use serde_json::{Value, json};
use witgate_api::model::Point;
use witgate_evaluate::{EvalOptions, Evaluator, Expanded, Finding, Lane, LoadedPolicy, Mutation, PolicySet, Review};
use witgate_manifest::{Error, Manifest, Site};
use witgate_semantics::{
    Packed,
    kubernetes::{self, Plugins, text, type_of},
};

use super::{
    namespaces::Namespaces,
    requests::{is_request, object_of, read_request},
    simulation::{Simulation, Workloads},
    store::{FileStore, RequestView},
};

pub(crate) struct ApiServer {
    evaluator: Evaluator,
    policies: Arc<PolicySet>,
    store: FileStore,
    simulation: Simulation,
    namespaces: Namespaces,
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
    /// The findings of validation, and the mutators' failures.
    pub(crate) findings: Vec<Finding>,
    /// The object as the API server would store it, if the simulation adds defaults.
    stored: Option<Value>,
}

/// An object that a controller would create, and what the policies say of it.
pub(crate) struct Implied {
    pub(crate) kind: String,
    pub(crate) findings: Vec<Finding>,
}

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
        store: FileStore,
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
            Box::new(Self::new(evaluator, policies, store.clone(), simulation.for_controllers()))
        });
        let home = simulation.home.as_deref().unwrap_or_default();
        let plugins = if simulation.creator.is_some() { store.files.plugins(home) } else { Plugins::new([], home) };
        Self {
            evaluator: evaluator.clone(),
            namespaces: Namespaces::new(&policies, store.files.clone(), &simulation),
            mutating: entries(LoadedPolicy::mutates),
            validating: entries(|_| true),
            plugins,
            of_controllers,
            policies,
            store,
            simulation,
        }
    }

    pub(crate) fn point(&self) -> Point {
        self.simulation.point
    }

    /// Takes an object through the chain. An AdmissionReview is sent as it is written.
    pub(crate) async fn submit(&self, manifest: &Manifest) -> Result<Submitted, Error> {
        let object = object_of(manifest);
        if let Some(creator) = self.simulation.creator.as_ref().filter(|_| !is_request(manifest)) {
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
            (_, Some(server)) if self.is_left_to_controllers(manifest.value.head()) => &**server,
            _ => return Ok(Vec::new()),
        };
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
            implied.push(Implied { kind, findings });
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
        let review = if is_request(manifest) {
            read_request(value.unpacked().into_owned(), site)?
        } else {
            Review::from_json(value.json()).map_err(|error| site.error("", error))?
        };
        Ok(Request { review: self.namespaces.add_to(review), created: None, ancestors: &[], site })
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
        Ok(self.namespaces.add_to(read_request(kubernetes::creation(object, &plural, creator), site)?))
    }

    /// The findings of validation, and the mutators' failures, which it takes out of `mutation`.
    async fn validate(&self, request: &Request<'_>, mutation: &mut Mutation) -> Result<Vec<Finding>, Error> {
        self.check_namespace(request).await?;
        let world = self.view(request);
        let mut findings = Vec::new();
        for lane in &self.validating {
            findings
                .extend(self.evaluator.validate(&self.policies, &request.review, self.options(*lane), &world).await);
        }
        // A mutating guest is asked in both stages, and may fail in both.
        for early in mutation.findings.drain(..).filter(|finding| finding.error.is_some()) {
            if !findings.iter().any(|late| late.policy.id() == early.policy.id() && late.error == early.error) {
                findings.push(early);
            }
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
            findings.retain(|(earlier, _)| earlier != lane);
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
        Ok(Mutation { findings: findings.into_iter().map(|(_, finding)| finding).collect(), ..total })
    }

    async fn check_namespace(&self, request: &Request<'_>) -> Result<(), Error> {
        let checked = self.namespaces.check(&self.evaluator, &request.review, self.point(), &self.view(request)).await;
        checked.map_err(|missing| request.site.error("metadata.namespace", missing))
    }

    fn view<'a>(&self, request: &Request<'a>) -> RequestView<'a> {
        RequestView {
            store: self.store.clone(),
            created: request.created,
            ancestors: request.ancestors,
            namespace: request.review.namespace().map(str::to_owned),
        }
    }

    fn options(&self, lane: Option<Lane>) -> EvalOptions {
        EvalOptions { lane, ..EvalOptions::new(self.point(), self.evaluator.limits()) }
    }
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
            lines.push(format!("  input: {}", finding.input));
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
