//! The one simulation of the API server's admission chain: defaults and plugins, the mutating webhooks, the validating
//! ones, and then the same for what controllers make of a workload. [`Simulation`] says which steps are taken.

use std::{borrow::Cow, collections::VecDeque, sync::Arc};

use kube::{api::ApiResource, core::GroupVersionKind};
use serde_json::{Value, json};
use witgate_api::model::{Point, Rule};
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
    view::{Store, View},
};

pub(crate) struct ApiServer {
    evaluator: Evaluator,
    policies: Arc<PolicySet>,
    store: Store,
    conventions: Simulation,
    namespaces: Namespaces,
    plugins: Plugins,
    /// The webhook entries to call. None stands for one entry with all policies.
    mutating: Vec<Option<Lane>>,
    validating: Vec<Option<Lane>>,
    /// Where other conventions hold for what controllers create.
    of_controllers: Option<Box<Self>>,
}

pub(crate) struct Judged {
    /// As it was written. Of an AdmissionReview, the object in it.
    pub(crate) object: Packed,
    pub(crate) mutation: Mutation,
    /// Those of validation, and the mutators' failures.
    pub(crate) findings: Vec<Finding>,
    /// As the API server would store it, where that is more than the mutators' work.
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
    /// The new object with its defaults, unless it is judged as it was written.
    created: Option<&'a Value>,
    /// The workload that it comes from, and what was made of that before it.
    ancestors: &'a [Value],
    site: &'a Site,
}

impl ApiServer {
    pub(crate) fn new(evaluator: &Evaluator, policies: Arc<PolicySet>, store: Store, conventions: Simulation) -> Self {
        let entries = |is_asked: fn(&LoadedPolicy) -> bool| {
            let asked = || policies.policies().filter(|policy| is_asked(policy));
            let lanes = Lane::ALL.into_iter().map(Some);
            match conventions.by_lane {
                true => lanes.filter(|lane| asked().any(|policy| policy.lane(conventions.point) == *lane)).collect(),
                false => Vec::from_iter(asked().next().map(|_| None)),
            }
        };
        let judges_children = conventions.workloads == Workloads::ByWitgatesPolicies
            && policies.policies().any(|policy| is_witgates(policy));
        let of_controllers = judges_children.then(|| {
            let asked = policies.policies().filter(|policy| is_witgates(policy) || policy.mutates());
            let policies = Arc::new(policies.with_only(asked.cloned()));
            Box::new(Self::new(evaluator, policies, store.clone(), conventions.for_controllers()))
        });
        let home = conventions.home.as_deref().unwrap_or_default();
        let plugins = if conventions.creator.is_some() { store.files.plugins(home) } else { Plugins::new([], home) };
        Self {
            evaluator: evaluator.clone(),
            namespaces: Namespaces::new(&policies, store.files.clone(), &conventions),
            mutating: entries(LoadedPolicy::mutates),
            validating: entries(|_| true),
            plugins,
            of_controllers,
            policies,
            store,
            conventions,
        }
    }

    pub(crate) fn point(&self) -> Point {
        self.conventions.point
    }

    /// Takes an object through the chain. An AdmissionReview is sent as it is written.
    pub(crate) async fn submit(&self, manifest: &Manifest) -> Result<Judged, Error> {
        let (object, site) = (object_of(manifest), &manifest.site);
        let (mutation, findings, stored) = match self.conventions.creator.as_ref().filter(|_| !is_request(manifest)) {
            Some(creator) => {
                let written = object.unpacked().into_owned();
                kubernetes::check_storable(&written).map_err(|fault| site.invalid([fault]))?;
                let (mutation, findings, stored) = self.create(written, creator, &[], site).await?;
                (mutation, findings, Some(stored))
            }
            None => {
                let mut request = self.as_written(manifest)?;
                let mut mutation = self.mutate(&mut request).await?;
                let findings = self.validate(&request, &mut mutation).await?;
                (mutation, findings, None)
            }
        };
        Ok(Judged { object, mutation, findings, stored })
    }

    /// What the controllers make of an object that was submitted, and of those objects in turn.
    pub(crate) async fn implied(&self, manifest: &Manifest, judged: &Judged) -> Result<Vec<Implied>, Error> {
        let server = match (self.conventions.workloads, &self.of_controllers) {
            (Workloads::ByAllPolicies, _) if !is_request(manifest) => self,
            (_, Some(server)) if self.is_left_to_controllers(manifest.value.head()) => &**server,
            _ => return Ok(Vec::new()),
        };
        let mut workload = judged.stored().into_owned();
        if judged.stored.is_none() {
            server.decode(&mut workload);
            kubernetes::prepare_for_create(&mut workload);
        }
        let mut waiting = VecDeque::from(kubernetes::children(&workload));
        let (mut implied, mut ancestors) = (Vec::new(), vec![workload]);
        while let Some(child) = waiting.pop_front() {
            let (creator, kind) = (child.creator(), text(&child.object["kind"]).to_owned());
            let (_, mut findings, stored) = server.create(child.object, &creator, &ancestors, &manifest.site).await?;
            findings.retain(|finding| self.of_controllers.is_none() || is_witgates(&finding.policy));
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
        let mut expanded = self.evaluator.expand(&self.policies, &request.review, self.pass(None), &world).await;
        expanded.findings.splice(..0, mutation.findings);
        Ok(expanded)
    }

    /// Whether its kind is a workload's, and no ExpansionTemplate says what becomes of it.
    fn is_left_to_controllers(&self, workload: &Value) -> bool {
        let expands_it = |policy: &Arc<LoadedPolicy>| match policy.policy().rule() {
            Some(Rule::Expansion(expansion)) => {
                expansion.parents.iter().any(|parent| (&*parent.group, &*parent.kind) == type_of(workload))
            }
            _ => false,
        };
        matches!(type_of(workload), ("apps" | "batch", _) | ("", "ReplicationController"))
            && !self.policies.policies().any(expands_it)
    }

    fn as_written<'a>(&self, manifest: &'a Manifest) -> Result<Request<'a>, Error> {
        let Manifest { value, site } = manifest;
        let review = match is_request(manifest) {
            true => read_request(value.unpacked().into_owned(), site)?,
            false => Review::from_json(value.json()).map_err(|error| site.error("", error))?,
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
        object["metadata"]["namespace"] = json!(stated.or(self.conventions.home.as_deref()).filter(|_| is_namespaced));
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
        let (mut findings, world) = (Vec::new(), self.view(request));
        for lane in &self.validating {
            findings.extend(self.evaluator.validate(&self.policies, &request.review, self.pass(*lane), &world).await);
        }
        // A mutating guest is asked in both stages, and may fail in both.
        for early in mutation.findings.drain(..).filter(|finding| finding.error.is_some()) {
            if !findings.iter().any(|late| late.policy.id() == early.policy.id() && late.error == early.error) {
                findings.push(early);
            }
        }
        Ok(findings)
    }

    /// Leaves the request with the object as the mutators do.
    async fn mutate(&self, request: &mut Request<'_>) -> Result<Mutation, Error> {
        if self.mutating.is_empty() {
            return Ok(Mutation::default());
        }
        self.check_namespace(request).await?;
        let (submitted, mut total) = (request.review.clone(), Mutation::default());
        let (mut findings, mut outdated) = (Vec::<(Option<Lane>, Finding)>::new(), self.mutating.clone());
        // If anything changed after one of the cluster's entries was called, that entry is called once more.
        let again = self.mutating.iter().filter(|lane| lane.is_some_and(|lane| !lane.tenant));
        for lane in self.mutating.iter().chain(again) {
            if outdated.extract_if(.., |waiting| waiting == lane).count() == 0 {
                continue;
            }
            let world = self.view(request);
            let mutation = self.evaluator.mutate(&self.policies, &request.review, self.pass(*lane), &world).await;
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
            (total.object, total.patch) = (Some(object), mutation.patch);
        }
        // One entry's patch is the whole change only where nothing else touches the object.
        if let Some(object) = total.object.as_ref().filter(|_| self.conventions.by_lane)
            && let Some(Ok(before)) = submitted.object_json().map(serde_json::from_str::<Value>)
        {
            total.patch = json_patch::diff(&before, object);
        }
        Ok(Mutation { findings: findings.into_iter().map(|(_, finding)| finding).collect(), ..total })
    }

    async fn check_namespace(&self, request: &Request<'_>) -> Result<(), Error> {
        let checked = self.namespaces.check(&self.evaluator, &request.review, self.point(), &self.view(request)).await;
        checked.map_err(|missing| request.site.error("metadata.namespace", missing))
    }

    fn view<'a>(&self, request: &Request<'a>) -> View<'a> {
        View {
            store: self.store.clone(),
            created: request.created,
            ancestors: request.ancestors,
            namespace: request.review.namespace().map(str::to_owned),
        }
    }

    fn pass(&self, lane: Option<Lane>) -> EvalOptions {
        EvalOptions { lane, ..EvalOptions::new(self.point(), self.evaluator.limits()) }
    }
}

fn is_witgates(policy: &LoadedPolicy) -> bool {
    policy.policy().conventions.judges_workload_children
}

impl Judged {
    /// As it would be stored.
    pub(crate) fn stored(&self) -> Cow<'_, Value> {
        self.stored.as_ref().or(self.mutation.object.as_ref()).map_or_else(|| self.object.unpacked(), Cow::Borrowed)
    }

    /// The patch, and what the policy of each of `findings` was given, looked up and printed.
    pub(crate) fn trace<'a>(&self, findings: impl IntoIterator<Item = &'a Finding>) -> String {
        let mut lines =
            Vec::from_iter(self.mutation.object.as_ref().map(|_| format!("patch: {}", self.mutation.patch)));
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
