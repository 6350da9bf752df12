//! From one object to what it means, with its code loaded. The follower, the guard and `migrate check` all ask here.

use std::sync::Arc;

use rustls::client::ResolvesClientCert;
use serde_json::Value;
use witgate_api::model::{Enforcement, ObjectType, Point, Policy, Settings, Source};
use witgate_controller::revision::LoadFailure;
use witgate_evaluate::{Code, Evaluator, Gap, LoadError, LoadedPolicy, SyncedData};

use crate::{
    Gatekeeper,
    kinds::Role,
    providers::Provider,
    translate::{self, ConstraintTemplate},
};

pub(crate) enum Meaning {
    Template(Arc<Template>),
    Policy(Arc<LoadedPolicy>),
    Settings(Settings),
    Provider(Arc<Provider>),
}

pub(crate) struct Template {
    pub(crate) model: ConstraintTemplate,
    /// Keeps the compiled code for its Constraints.
    pub(crate) code: Arc<LoadedPolicy>,
    /// One type of each list should be synced.
    needs: Vec<Vec<ObjectType>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) evaluator: &'a Evaluator,
    pub(crate) options: &'a Gatekeeper,
    /// Without it, policies act in audit alone.
    pub(crate) enforcing: bool,
    /// Absent where a Provider is only checked.
    pub(crate) identity: Option<&'a Arc<dyn ResolvesClientCert>>,
}

impl Reader<'_> {
    /// Only a Constraint needs `template`.
    pub(crate) async fn read(
        &self,
        role: Role,
        object: &Value,
        template: Option<&Template>,
    ) -> Result<Meaning, LoadFailure> {
        let policy = match role {
            Role::Template => return Ok(Meaning::Template(Arc::new(self.template(object).await?))),
            Role::Config => return Ok(Meaning::Settings(translate::config(object)?)),
            Role::SyncSet => return Ok(Meaning::Settings(translate::sync_set(object)?)),
            Role::Provider => {
                return Ok(Meaning::Provider(Arc::new(Provider::new(translate::provider(object)?, self.identity)?)));
            }
            Role::Mutator => translate::mutator(object)?,
            Role::Expansion => translate::expansion(object)?,
            Role::Constraint => {
                let template = template.ok_or_else(|| template_not_loaded(object))?;
                template.model.policy(object).map_err(|invalid| invalid.faults)?
            }
        };
        Ok(Meaning::Policy(self.load(self.placed(policy)).await?))
    }

    pub(crate) async fn template(&self, object: &Value) -> Result<Template, LoadFailure> {
        let model = ConstraintTemplate::read(object, self.options.engines())?;
        Ok(Template { code: self.load(model.unbound()).await?, model, needs: translate::required_sync(object) })
    }

    /// What fails in the name of a Constraint that has never loaded.
    pub(crate) fn stand_in(
        &self,
        constraint: &Value,
        template: Option<&Template>,
        fault: &LoadFailure,
    ) -> Arc<LoadedPolicy> {
        let outline = translate::outline(constraint, template.map(|template| &template.model));
        LoadedPolicy::broken(self.placed(outline), false, &fault.message)
    }

    async fn load(&self, policy: Policy) -> Result<Arc<LoadedPolicy>, LoadError> {
        let code =
            if let Source::Inline(program) = &policy.source { Code::Inline(program.clone()) } else { Code::None };
        self.evaluator.load_policy(policy, code).await
    }

    fn placed(&self, mut policy: Policy) -> Policy {
        if policy.admission_operations.is_empty() && policy.rule().is_none() {
            policy.admission_operations = self.options.operations();
        }
        if !self.enforcing {
            let in_audit = policy.enforcement.actions(Point::Audit).map(|action| (Point::Audit, action)).collect();
            policy.enforcement = Enforcement::Scoped(in_audit);
        }
        policy
    }
}

impl Template {
    /// By what its code refers to, and by what it says that it needs.
    pub(crate) fn gap(&self, inventory: &SyncedData) -> Option<Gap> {
        let declared = self.needs.iter().filter(|_| self.code.reads_inventory()).filter_map(|choices| {
            let gaps = choices.iter().map(|own| inventory.gap_in(&own.api_version(), &own.kind));
            gaps.map(|gap| gap.filter(|gap| matches!(gap, Gap::Unsynced(_)))).collect::<Option<Vec<_>>>()?.pop()
        });
        inventory.gap(&self.code).or(declared.max())
    }
}

fn template_not_loaded(constraint: &Value) -> LoadFailure {
    let name = crate::text(constraint, "/kind").to_lowercase();
    let message = format!("the ConstraintTemplate {name} does not load; its status says why");
    LoadFailure { reason: "TemplateNotLoaded", message, is_transient: false }
}
