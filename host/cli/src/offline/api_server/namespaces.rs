//! The Namespace of a request. One that the files do not hold is assumed only while no verdict depends on more than its
//! name, since a policy that is skipped because of a missing label would seem to allow the object.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use witgate_api::model::{Id, Policy, Source};
use witgate_evaluate::{LoadedPolicy, PolicySet, Review, World};
use witgate_manifest::Error;
use witgate_semantics::{NAMESPACE_NAME_LABEL, bare_namespace};

use super::{ApiServer, Request};
use crate::terminal;

/// Stand-ins for the policies that depend on a Namespace. Each fails on whatever its policy might be asked about, so
/// the evaluator's own matching tells which of them a request reaches, through expansions too.
pub(super) struct Dependents {
    /// The policies whose format always requires the Namespace to be among the files.
    strict: Option<PolicySet>,
    lenient: Option<PolicySet>,
    has_warned: AtomicBool,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{dependent} depends on the Namespace {name}, which is not among the files; add it, with the labels that it has or \
    will have in the cluster"
)]
pub(crate) struct NamespaceNeeded {
    pub(crate) dependent: Id,
    pub(crate) name: String,
}

impl ApiServer {
    pub(super) fn with_namespace(&self, review: Review) -> Review {
        let home = self.simulation.home.as_deref();
        let Some(name) = review.namespace().or(home.filter(|_| self.is_namespaced(&review))) else { return review };
        let assumed = if self.simulation.lenient_namespaces { home } else { Some(name) };
        let namespace = self.store.files.stored_namespace(name, assumed);
        review.with_namespace(namespace)
    }

    pub(super) async fn check_namespace(&self, request: &Request<'_>) -> Result<(), Error> {
        let Dependents { strict, lenient, has_warned } = &self.dependents;
        let Request { review, site, .. } = request;
        let has_dependents = strict.is_some() || lenient.is_some();
        let is_missing = |name: &&str| self.store.files.held_namespace(name).is_none() && self.is_namespaced(review);
        let Some(name) = review.namespace().filter(|_| has_dependents).filter(is_missing) else { return Ok(()) };
        let assumed = review.clone().with_namespace(Some(bare_namespace(name).into()));
        let world = self.view(request);
        let is_home = self.simulation.home.as_deref() == Some(name);
        let mut dependent = self.first_reached(strict, &assumed, &world).await;
        if dependent.is_none() && (!self.simulation.lenient_namespaces || is_home && name != "default") {
            dependent = self.first_reached(lenient, &assumed, &world).await;
        } else if is_home
            && !has_warned.load(Ordering::Relaxed)
            && dependent.is_none()
            && self.first_reached(lenient, &assumed, &world).await.is_some()
            && !has_warned.swap(true, Ordering::Relaxed)
        {
            terminal::warn(
                "the Namespace default is not among the files; as in gator, Gatekeeper's kinds see it empty",
            );
        }
        let Some(dependent) = dependent else { return Ok(()) };
        Err(site.error("metadata.namespace", NamespaceNeeded { dependent, name: name.to_owned() }))
    }

    fn is_namespaced(&self, review: &Review) -> bool {
        self.store.files.namespaced(&format!("{}/v1", review.group()), review.kind())
    }

    async fn first_reached(&self, stand_ins: &Option<PolicySet>, review: &Review, world: &dyn World) -> Option<Id> {
        // Boxed, since most runs never come here and this future is large.
        let findings = Box::pin(self.evaluator.validate(stand_ins.as_ref()?, review, self.options(None), world)).await;
        let mut reached = findings.iter().filter(|finding| finding.policy.policy().rule().is_none());
        reached.find(|finding| finding.waiver.is_none()).map(|finding| finding.policy.id().clone())
    }
}

impl Dependents {
    pub(super) fn new(policies: &PolicySet) -> Self {
        let [strict, lenient] = [true, false].map(|strict| {
            let all = || policies.policies();
            let selected = all().filter(|policy| policy.policy().conventions.requires_namespace_file == strict);
            let stand_ins: Vec<_> = selected.filter_map(|policy| stand_in(policy)).collect();
            let expansions = all().filter(|policy| policy.policy().expansion().is_some()).cloned();
            (!stand_ins.is_empty()).then(|| policies.with_only(stand_ins.into_iter().chain(expansions)))
        });
        Self { strict, lenient, has_warned: AtomicBool::new(false) }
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
    (selects_by_labels || loaded.overrides_by_labels() || reads_namespace(loaded)).then(|| {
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
