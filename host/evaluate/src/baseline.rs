//! The violations of what controllers make for a workload, as a ViolationBaseline holds them.
//!
//! The lease holder records them with [`Evaluator::violations_of_workload`] and [`Evaluator::violations_of_made`]. When a
//! controller later creates an object for that workload, the recorded violations are tolerated. Both sides hash a message
//! without the names that Kubernetes draws for each Pod.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use kube::{
    Resource,
    api::ApiResource,
    core::{GroupVersionKind, SelectorExt},
};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use witgate_api::{
    model::{Id, Point},
    resources::{Operation, ViolationBaseline, ViolationBaselineSpec},
};
use witgate_semantics::kubernetes::{self, Plugins, TOKEN_PREFIX, items, owner_of, text, type_of};

use crate::{
    EvalOptions, Evaluator, Failure, Finding, LoadedPolicy, Lookup, PolicySet, Review, World, finding::is_cel_error,
    validate::Evaluation, workloads::Parent, world::find_stored,
};

/// The groups and kinds that the built-in controllers create for workloads.
pub const MADE_KINDS: [(&str, &str); 5] = [
    ("", "Pod"),
    ("", "PersistentVolumeClaim"),
    ("apps", "ControllerRevision"),
    ("apps", "ReplicaSet"),
    ("batch", "Job"),
];

/// Texts, each with how often it occurs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Multiset(BTreeMap<String, usize>);

impl Multiset {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        self.combined(other, usize::min)
    }

    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        self.combined(other, usize::max)
    }

    #[must_use]
    pub fn difference(&self, other: &Self) -> Self {
        self.combined(other, usize::saturating_sub)
    }

    fn combined(&self, other: &Self, combine: fn(usize, usize) -> usize) -> Self {
        let count = |set: &Self, text: &str| set.0.get(text).copied().unwrap_or(0);
        let counts =
            self.0.keys().chain(other.0.keys()).map(|text| (text, combine(count(self, text), count(other, text))));
        Self(counts.filter(|(_, count)| *count > 0).map(|(text, count)| (text.clone(), count)).collect())
    }

    /// Removes one occurrence, and says whether there was one.
    pub fn take(&mut self, text: &str) -> bool {
        match self.0.get_mut(text) {
            Some(count) if *count > 1 => {
                *count -= 1;
                true
            }
            _ => self.0.remove(text).is_some(),
        }
    }

    /// In order, with repetitions.
    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(|(text, count)| std::iter::repeat_n(text, *count))
    }
}

impl FromIterator<String> for Multiset {
    fn from_iter<I: IntoIterator<Item = String>>(texts: I) -> Self {
        let mut counts = BTreeMap::new();
        for text in texts {
            *counts.entry(text).or_default() += 1;
        }
        Self(counts)
    }
}

/// The hashes of each policy's violations, or its failure. A policy without either is left out.
pub type Violations = HashMap<Id, Result<Multiset, Failure>>;

/// Short, and still too long for anyone to find a second value that has it.
pub fn digest(value: &Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..12])
}

pub fn template_digest(workload: &Value) -> String {
    digest(&kubernetes::pod_template(workload))
}

impl LoadedPolicy {
    /// Whether it tolerates the old violations of anything that controllers create.
    pub fn needs_baseline(&self) -> bool {
        self.policy().rollout.allows_existing() && MADE_KINDS.iter().any(|(group, kind)| self.checks_new(group, kind))
    }

    pub fn checks_new(&self, group: &str, kind: &str) -> bool {
        Operation::Create.is_among(&self.policy().matches.operations) && self.matcher.covers(group, kind)
    }

    /// Whether its match takes in the namespace.
    pub fn matches_namespace(&self, name: &str, labels: &BTreeMap<String, String>) -> bool {
        self.id().namespace.as_ref().is_none_or(|own| own == name)
            && self.matcher.lists_namespace(name)
            && self.matcher.namespace_labels.as_ref().is_none_or(|selector| selector.matches(labels))
    }
}

impl Evaluator {
    /// The violations of what the controllers would make of a stored workload, after the mutators of `set`.
    pub async fn violations_of_workload(
        &self,
        set: &PolicySet,
        workload: &Value,
        namespace: &Arc<Value>,
        world: &dyn World,
    ) -> Violations {
        let mut all = Violations::new();
        for (object, creator) in self.made_for(set, &Plugins::new([], ""), workload, namespace, world).await {
            merge(&mut all, self.violations_of(set, &object, &creator, namespace, world).await);
        }
        all
    }

    /// What the controllers would make of a stored workload, after the mutators of `set`. Each comes with its creator.
    pub async fn made_for(
        &self,
        set: &PolicySet,
        plugins: &Plugins,
        workload: &Value,
        namespace: &Arc<Value>,
        world: &dyn World,
    ) -> Vec<(Value, Value)> {
        let mut all = Vec::new();
        let mut waiting = VecDeque::from(kubernetes::children(workload));
        while let Some(child) = waiting.pop_front() {
            let (creator, mut object) = (child.creator(), child.object);
            kubernetes::fill_defaults(&mut object);
            plugins.admit(&mut object);
            if let Some(review) = creation(&object, &creator, namespace) {
                let options = EvalOptions::new(Point::Audit, self.limits());
                object = self.mutate(set, &review, options, world).await.object.unwrap_or(object);
            }
            kubernetes::prepare_for_create(&mut object);
            waiting.extend(kubernetes::children(&object));
            all.push((object, creator));
        }
        all
    }

    /// The violations of a stored object that a controller has made, as of its creation.
    pub async fn violations_of_made(
        &self,
        set: &PolicySet,
        mut object: Value,
        namespace: &Arc<Value>,
        world: &dyn World,
    ) -> Violations {
        let Some((_, controller)) = owner_of(&object) else { return Violations::new() };
        object.get_mut("spec").and_then(Value::as_object_mut).and_then(|spec| spec.remove("ephemeralContainers"));
        self.violations_of(set, &object, &kubernetes::controller_user(controller), namespace, world).await
    }

    async fn violations_of(
        &self,
        set: &PolicySet,
        object: &Value,
        creator: &Value,
        namespace: &Arc<Value>,
        world: &dyn World,
    ) -> Violations {
        let Some(review) = creation(object, creator, namespace) else { return Violations::new() };
        let options = EvalOptions::new(Point::Audit, self.limits());
        let findings =
            Evaluation { evaluator: self, set, review: &review, options: &options, world }.all_findings().await;
        let hasher = MessageHasher::of(object);
        let mut all = Violations::new();
        for finding in &findings {
            let found = all.entry(finding.policy.id().clone()).or_insert_with(|| Ok(Multiset::default()));
            if let Some(failure) = &finding.error {
                *found = Err(failure.clone());
            } else if let Ok(hashes) = found {
                let messages = finding.violations.iter().map(|violation| &violation.message);
                let more =
                    messages.filter(|message| !is_cel_error(message)).map(|message| hasher.hash(finding, message));
                *hashes = hashes.iter().cloned().chain(more).collect();
            }
        }
        all
    }
}

/// Adds another object's violations. Each object may have all that any one of them has.
pub fn merge(all: &mut Violations, more: Violations) {
    for (id, found) in more {
        let known = all.remove(&id).unwrap_or_else(|| Ok(Multiset::default()));
        all.insert(id, known.and_then(|known| Ok(known.union(&found?))));
    }
}

fn creation(object: &Value, creator: &Value, namespace: &Arc<Value>) -> Option<Review> {
    let (group, kind) = type_of(object);
    let plural = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural;
    let request = kubernetes::creation(object, &plural, creator)["request"].to_string();
    Some(Review::from_request(&request).ok()?.with_namespace(Some(namespace.clone())))
}

/// Hashes the messages about one object so that they equal those about the workload's other objects of that kind.
struct MessageHasher {
    kind: String,
    /// The names of the object, of its token's volume and of its owner.
    drawn: [String; 3],
}

impl MessageHasher {
    fn of(object: &Value) -> Self {
        let mut volumes = items(&object["spec"]["volumes"]).map(|volume| text(&volume["name"]));
        let token = volumes.find(|name| name.starts_with(TOKEN_PREFIX)).unwrap_or_default();
        let owner = owner_of(object).map_or("", |(reference, _)| text(&reference["name"]));
        let drawn = [text(&object["metadata"]["name"]), token, owner].map(str::to_owned);
        Self { kind: text(&object["kind"]).to_owned(), drawn }
    }

    fn hash(&self, finding: &Finding, message: &str) -> String {
        let names = self.drawn.iter().zip(["\u{1}", "\u{2}", "\u{3}"]).filter(|(name, _)| !name.is_empty());
        let message = names.fold(message.to_owned(), |message, (name, mark)| message.replace(name, mark));
        digest(&json!([self.kind, finding.implied_by.as_ref().map(|expansion| &expansion.id().name), message]))
    }
}

impl Evaluation<'_> {
    /// Tolerates the violations that the baseline lists for the workload whose controller makes the request. Whatever
    /// cannot be read tolerates nothing.
    pub(crate) async fn tolerate_workloads_violations(self, findings: &mut Vec<Finding>) {
        let deadline = self.options.share(0.9).deadline;
        let (Some(namespace), Ok(object)) = (self.review.namespace(), self.review.object_value()) else { return };
        let Some(workloads) = self.workloads(deadline).await else { return };
        let hasher = MessageHasher::of(&object);
        for of_tenant in [false, true] {
            let is_tolerant =
                |one: &Finding| one.policy.id().namespace.is_some() == of_tenant && self.may_tolerate(one);
            let tolerant: Vec<_> = (0..findings.len()).filter(|position| is_tolerant(&findings[*position])).collect();
            if tolerant.is_empty() {
                continue;
            }
            let reading = tokio::time::timeout_at(deadline.into(), self.read_baseline(namespace, of_tenant));
            let Ok(Some(baseline)) = reading.await else { continue };
            for position in tolerant {
                let finding = findings[position].clone();
                let Some(recorded) = baseline.policies.get(&finding.policy.id().to_string()) else { continue };
                let of_parent = |Parent { uid, other_template }: &Parent| {
                    let parent = recorded.workloads.get(uid)?;
                    other_template.as_ref().is_none_or(|other| parent.templates.contains(other)).then_some(parent)
                };
                let of_owner = workloads.owners.first().and_then(|owner| recorded.workloads.get(&owner.uid));
                let Some(workload) = of_owner.or_else(|| of_parent(workloads.parent.as_ref()?)) else { continue };
                let mut hashes: Multiset = workload.violations().cloned().collect();
                self.tolerate(findings, position, |message| hashes.take(&hasher.hash(&finding, message)));
            }
        }
        findings.retain(Finding::is_worth_keeping);
    }

    async fn read_baseline(self, namespace: &str, of_tenant: bool) -> Option<ViolationBaselineSpec> {
        let name = ViolationBaseline::name_for(namespace, of_tenant);
        let lookup =
            Lookup::new(&ViolationBaseline::api_version(&()), &ViolationBaseline::kind(&()), None, Some(&name));
        ViolationBaselineSpec::deserialize(&find_stored(self.world, &lookup).await.ok()??["spec"]).ok()
    }
}
