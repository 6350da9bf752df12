//! The Namespace of a request. One that the files do not hold is assumed only while no verdict depends on more than its
//! name, since a policy that is skipped because of a missing label would seem to allow the object.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use witgate_api::model::{Id, Point, Policy, Source};
use witgate_evaluate::{EvalOptions, Evaluator, Files, LoadedPolicy, PolicySet, Review, World};
use witgate_semantics::{NAMESPACE_NAME_LABEL, bare_namespace};

use super::simulation::{MissingNamespace, Simulation};
use crate::terminal;

pub(super) struct Namespaces {
    files: Arc<Files>,
    home: Option<String>,
    missing: MissingNamespace,
    /// The policies whose format always requires the Namespace to be among the files.
    strict: Dependents,
    lenient: Dependents,
    has_warned: AtomicBool,
}

/// Stand-ins for the policies that depend on a Namespace. Each fails on whatever its policy might be asked about, so
/// the evaluator's own matching tells which of them a request reaches, through expansions too.
struct Dependents(Option<PolicySet>);

#[derive(Debug, thiserror::Error)]
#[error(
    "{dependent} depends on the Namespace {name}, which is not among the files; add it, with the labels that it has or \
    will have in the cluster"
)]
pub(super) struct NamespaceNeeded {
    pub(super) dependent: Id,
    pub(super) name: String,
}

impl Namespaces {
    pub(super) fn new(policies: &PolicySet, files: Arc<Files>, simulation: &Simulation) -> Self {
        Self {
            files,
            home: simulation.home.clone(),
            missing: simulation.missing_namespace,
            strict: Dependents::new(policies, true),
            lenient: Dependents::new(policies, false),
            has_warned: AtomicBool::new(false),
        }
    }

    pub(super) fn add_to(&self, review: Review) -> Review {
        let Some(name) = review.namespace().or(self.home.as_deref().filter(|_| self.is_namespaced(&review))) else {
            return review;
        };
        let assumed = if self.missing == MissingNamespace::AsInGator { self.home.as_deref() } else { Some(name) };
        let namespace = self.files.stored_namespace(name, assumed);
        review.with_namespace(namespace)
    }

    pub(super) async fn check(
        &self,
        evaluator: &Evaluator,
        review: &Review,
        point: Point,
        world: &dyn World,
    ) -> Result<(), NamespaceNeeded> {
        let has_dependents = self.strict.0.is_some() || self.lenient.0.is_some();
        let is_missing = |name: &&str| self.files.held_namespace(name).is_none() && self.is_namespaced(review);
        let Some(name) = review.namespace().filter(|_| has_dependents).filter(is_missing) else { return Ok(()) };
        let assumed = review.clone().with_namespace(Some(bare_namespace(name).into()));
        let is_home = self.home.as_deref() == Some(name);
        let mut dependent = self.strict.first(evaluator, &assumed, point, world).await;
        if dependent.is_none() && (self.missing == MissingNamespace::Error || is_home && name != "default") {
            dependent = self.lenient.first(evaluator, &assumed, point, world).await;
        } else if is_home
            && !self.has_warned.load(Ordering::Relaxed)
            && dependent.is_none()
            && self.lenient.first(evaluator, &assumed, point, world).await.is_some()
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            terminal::warn(
                "the Namespace default is not among the files; as in gator, Gatekeeper's kinds see it empty",
            );
        }
        dependent.map_or(Ok(()), |dependent| Err(NamespaceNeeded { dependent, name: name.to_owned() }))
    }

    fn is_namespaced(&self, review: &Review) -> bool {
        self.files.namespaced(&format!("{}/v1", review.group()), review.kind())
    }
}

impl Dependents {
    fn new(policies: &PolicySet, requires_file: bool) -> Self {
        let selected =
            policies.policies().filter(|policy| policy.policy().conventions.requires_namespace_file == requires_file);
        let stand_ins: Vec<_> = selected.filter_map(|policy| stand_in(policy)).collect();
        let expansions = policies.policies().filter(|policy| policy.policy().expansion().is_some()).cloned();
        Self((!stand_ins.is_empty()).then(|| policies.with_only(stand_ins.into_iter().chain(expansions))))
    }

    async fn first(&self, evaluator: &Evaluator, review: &Review, point: Point, world: &dyn World) -> Option<Id> {
        let stand_ins = self.0.as_ref()?;
        let options = EvalOptions::new(point, evaluator.limits());
        // Boxed, since most runs never come here and this future is large.
        let findings = Box::pin(evaluator.validate(stand_ins, review, options, world)).await;
        let mut reached = findings.iter().filter(|finding| finding.policy.policy().rule().is_none());
        reached.find(|finding| finding.waiver.is_none()).map(|finding| finding.policy.id().clone())
    }
}

/// None for a policy that needs no more of a Namespace than its name.
fn stand_in(loaded: &LoadedPolicy) -> Option<Arc<LoadedPolicy>> {
    let mut matches = loaded.policy().matches.clone();
    let mut selects_by_labels = false;
    if let Some(selector) = &mut matches.namespace_selector {
        let mut is_known = |key: &str| {
            selects_by_labels |= key != NAMESPACE_NAME_LABEL;
            key == NAMESPACE_NAME_LABEL
        };
        if let Some(labels) = &mut selector.match_labels {
            labels.retain(|key, _| is_known(key));
        }
        if let Some(expressions) = &mut selector.match_expressions {
            expressions.retain(|expression| is_known(&expression.key));
        }
    }
    (selects_by_labels || reads_namespace(loaded)).then(|| {
        let policy = Policy { matches, source: Source::Module(String::new()), ..loaded.policy().clone() };
        LoadedPolicy::broken(policy, false, "it depends on the Namespace")
    })
}

/// Whether its source reads more of a Namespace than the name. A compiled module does not tell.
fn reads_namespace(loaded: &LoadedPolicy) -> bool {
    const FIELD: &str = "namespaceObject";
    let reads_field = match &loaded.policy().source {
        Source::Inline(program) => {
            let mut uses = program.files.iter().flat_map(|file| file.text.split(FIELD).skip(1));
            uses.any(|rest| !rest.starts_with(".metadata.name"))
        }
        _ => loaded.source_mentions(FIELD),
    };
    let of_inventory = [".Namespace[input.review.", "[\"Namespace\"][input.review."];
    reads_field || of_inventory.into_iter().any(|step| loaded.source_mentions(step))
}
