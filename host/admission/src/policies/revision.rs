//! One revision of a policy, from its description to its loaded form.

use std::sync::Arc;

use witgate_api::{
    model::{Id, Source},
    resources::{ActivePolicy, InvalidSpec, ModuleRevision, PolicySpec},
};
use witgate_evaluate::{Code, Evaluator, LoadError, LoadedPolicy};
use witgate_modules::{ModuleError, Modules, Pull};

use super::slot::Stored;

/// All that decides what a policy does.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub(crate) generation: i64,
    pub(crate) spec: PolicySpec,
    pub(crate) module: Option<ModuleRevision>,
    /// If the module was pulled.
    pub(crate) receipt: Option<String>,
}

/// A target that has loaded.
pub(crate) struct Revision {
    pub(crate) target: Target,
    pub(crate) loaded: Arc<LoadedPolicy>,
}

/// Why a target does not load.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Problem {
    pub(crate) reason: &'static str,
    pub(crate) message: String,
    pub(crate) transient: bool,
}

impl Target {
    /// `pull` is left holding the pull that the spec needs, if any.
    pub(super) fn wanted(
        id: &Id,
        stored: &Stored,
        modules: &Modules,
        pull: &mut Option<Arc<Pull>>,
    ) -> Result<Self, Problem> {
        // Held to the end, so that a pull that is still wanted goes on.
        let _earlier = pull.take();
        let spec = stored.spec.clone().map_err(|cause| InvalidSpec::new("spec", cause))?;
        let policy = spec.to_model(id.clone())?;
        let module = match &policy.source {
            Source::Module(reference) => Some(modules.revision(&id.owner(), reference)?),
            Source::Oci(artifact) => {
                let active = stored.status.active.as_ref();
                let earlier = active.and_then(|active| active.receipt.as_deref().zip(active.module.as_ref()));
                Some(pull.insert(modules.pull(&policy.principal(), artifact, earlier)?).revision()?)
            }
            Source::File(_) | Source::Inline(_) | Source::Rule(_) => None,
        };
        let receipt = pull.as_ref().map(|pull| pull.receipt().to_owned());
        Ok(Self { generation: stored.metadata.generation.unwrap_or_default(), spec, module, receipt })
    }

    pub(super) fn of(active: &ActivePolicy) -> Option<Self> {
        let spec = active.read_spec().ok()?;
        Some(Self {
            generation: active.generation,
            spec,
            module: active.module.clone(),
            receipt: active.receipt.clone(),
        })
    }

    pub(super) async fn load(self, id: Id, evaluator: &Evaluator, modules: &Modules) -> Result<Revision, Problem> {
        let owner = id.owner();
        let policy = self.spec.to_model(id)?;
        let code = match &self.module {
            Some(revision) => Code::Component(modules.load(&owner, revision).await?),
            None => modules.code(&owner, &policy.source).await?.0,
        };
        Ok(Revision { loaded: evaluator.load_policy(policy, code).await?, target: self })
    }
}

impl Revision {
    pub(super) fn active(&self) -> serde_json::Result<ActivePolicy> {
        Ok(ActivePolicy {
            digest: self.loaded.digest().to_owned(),
            generation: self.target.generation,
            spec: ActivePolicy::write_spec(&self.target.spec)?,
            module: self.target.module.clone(),
            receipt: self.target.receipt.clone(),
            kinds: self.loaded.policy().matches.kinds.clone(),
            mutates: self.loaded.mutates(),
        })
    }
}

impl From<InvalidSpec> for Problem {
    fn from(invalid: InvalidSpec) -> Self {
        Self { reason: "InvalidSpec", message: invalid.to_string(), transient: false }
    }
}

impl From<ModuleError> for Problem {
    fn from(error: ModuleError) -> Self {
        Self { reason: error.reason(), message: error.to_string(), transient: error.is_transient() }
    }
}

impl From<LoadError> for Problem {
    fn from(error: LoadError) -> Self {
        let transient = error.is_transient();
        Self { reason: if transient { "Unavailable" } else { "LoadFailed" }, message: error.to_string(), transient }
    }
}
