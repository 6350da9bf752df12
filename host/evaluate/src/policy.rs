use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use witgate_api::{
    model::{Id, Origin, Policy, Rule},
    resources::{KindSelector, Operation},
};
use witgate_sandbox::{GroupKind, World};

use crate::{Code, Evaluator, LoadError, guest::Guest, matching::Matcher};

/// A policy whose code and match have been checked.
#[derive(Debug)]
pub struct LoadedPolicy {
    policy: Policy,
    pub(crate) matcher: Matcher,
    pub(crate) guest: Arc<Guest>,
    mutates: bool,
    reads_namespace: bool,
    has_rules: AtomicBool,
}

impl Evaluator {
    pub async fn load_policy(&self, mut policy: Policy, code: Code) -> Result<Arc<LoadedPolicy>, LoadError> {
        if let Code::Component(component) = &code
            && policy.matches.kinds.is_empty()
        {
            let selector =
                |own: &GroupKind| KindSelector { api_groups: vec![own.group.clone()], kinds: vec![own.kind.clone()] };
            policy.matches.kinds = component.description().kinds.iter().map(selector).collect();
        }
        default_operations(&mut policy);
        let matcher = Matcher::new(&policy.matches)?;
        let guest = self.load_guest(World::Policy, &policy.id, policy.principal(), code, &policy.parameters).await?;
        let mutates = guest.description().is_some_and(|description| description.mutates);
        Ok(LoadedPolicy::new(policy, matcher, guest, mutates))
    }
}

fn default_operations(policy: &mut Policy) {
    if policy.matches.operations.is_empty() && policy.origin == Origin::Witgate {
        policy.matches.operations = vec![Operation::Create, Operation::Update];
    }
}

impl LoadedPolicy {
    fn new(policy: Policy, matcher: Matcher, guest: Arc<Guest>, mutates: bool) -> Arc<Self> {
        let mut loaded = Self { policy, matcher, guest, mutates, reads_namespace: false, has_rules: false.into() };
        loaded.reads_namespace = loaded.matcher.selects_namespaces() || loaded.source_mentions("namespaceObject");
        Arc::new(loaded)
    }

    /// A policy whose code is not to be had. It fails, under its action, on every request that it matches.
    ///
    /// Where its selectors are what is broken, it keeps its kinds and operations alone.
    pub fn broken(mut policy: Policy, mutates: bool, cause: impl ToString) -> Arc<Self> {
        default_operations(&mut policy);
        let matcher = Matcher::new(&policy.matches).unwrap_or_else(|_| Matcher::of_kinds(&policy.matches));
        let guest = Guest::missing(policy.principal(), cause.to_string());
        Self::new(policy, matcher, guest, mutates)
    }

    /// With its kinds and operations defaulted.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn id(&self) -> &Id {
        &self.policy.id
    }

    /// `sha256:…` of the component or the source. Empty for a broken policy.
    pub fn digest(&self) -> &str {
        self.guest.digest()
    }

    pub fn mutates(&self) -> bool {
        self.mutates || matches!(self.policy.rule(), Some(Rule::Edit(_)))
    }

    /// Whether its source, inline or in a module, holds this text.
    pub fn source_mentions(&self, text: &str) -> bool {
        self.guest.checked().is_some_and(|checked| checked.source.files.iter().any(|file| file.text.contains(text)))
    }

    /// Whether its match or its source reads the request's Namespace. A compiled module does not tell.
    pub(crate) fn reads_namespace(&self) -> bool {
        self.reads_namespace
    }

    /// Whether the API server is known to have webhook rules for it.
    pub(crate) fn has_rules(&self) -> bool {
        self.has_rules.load(Relaxed)
    }

    pub(crate) fn confirm_rules(&self) {
        self.has_rules.store(true, Relaxed);
    }

    pub fn reads_inventory(&self) -> bool {
        self.guest.reads_inventory()
    }
}
