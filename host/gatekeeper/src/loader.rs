//! Translates a stored object and loads its code, for the control loop, the guard, `export` and `migrate check`.

use std::sync::Arc;

use rustls::client::ResolvesClientCert;
use serde_json::{Value, json};
use witgate_api::model::{Enforcement, ObjectType, Point, Policy, Settings, Source};
use witgate_controller::revision::LoadFailure;
use witgate_evaluate::{Code, Evaluator, Gap, LoadError, LoadedPolicy, SyncedData};
use witgate_semantics::objects::text;

use crate::{
    Gatekeeper,
    kinds::Group,
    providers::Provider,
    translate::{self, ConstraintTemplate},
};

pub(crate) enum LoadedObject {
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
    /// All that is needed to load it again, as JSON.
    pub(crate) source: String,
}

#[derive(Clone, Copy)]
pub(crate) struct Loader<'a> {
    pub(crate) evaluator: &'a Evaluator,
    pub(crate) options: &'a Gatekeeper,
    /// If false, policies act only in audit.
    pub(crate) is_enforcing: bool,
    /// For requests to Providers.
    pub(crate) client_certificate: Option<&'a Arc<dyn ResolvesClientCert>>,
}

impl<'a> Loader<'a> {
    /// For objects that are only checked, and never used.
    pub(crate) fn for_checks(evaluator: &'a Evaluator, options: &'a Gatekeeper) -> Self {
        Self { evaluator, options, is_enforcing: true, client_certificate: None }
    }

    /// Only a Constraint needs `template`.
    pub(crate) async fn load(
        &self,
        group: Group,
        object: &Value,
        template: Option<&Template>,
    ) -> Result<LoadedObject, LoadFailure> {
        let policy = match group {
            Group::Templates => return Ok(LoadedObject::Template(Arc::new(self.template(object).await?))),
            Group::Config => return Ok(LoadedObject::Settings(translate::config(object)?)),
            Group::SyncSet => return Ok(LoadedObject::Settings(translate::sync_set(object)?)),
            Group::ExternalData => {
                let provider = Provider::new(&translate::provider(object)?, self.client_certificate)?;
                return Ok(LoadedObject::Provider(Arc::new(provider)));
            }
            Group::Mutations => translate::mutator(object)?,
            Group::Expansion => translate::expansion(object)?,
            Group::Constraints => {
                let template = template.ok_or_else(|| template_not_loaded(object))?;
                template.model.policy(object).map_err(|invalid| invalid.faults)?
            }
        };
        Ok(LoadedObject::Policy(self.load_policy(self.apply_options(policy)).await?))
    }

    pub(crate) async fn template(&self, object: &Value) -> Result<Template, LoadFailure> {
        let model = ConstraintTemplate::read(object, self.options.engines())?;
        let source = json!({
            "apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": {"name": model.name}, "spec": object["spec"],
        });
        Ok(Template {
            source: source.to_string(),
            code: self.load_policy(model.code_only()).await?,
            model,
            needs: translate::required_sync(object),
        })
    }

    /// A policy that fails on every request, in place of a Constraint that has never loaded.
    pub(crate) fn placeholder(
        &self,
        constraint: &Value,
        template: Option<&Template>,
        fault: &LoadFailure,
    ) -> Arc<LoadedPolicy> {
        let outline = translate::outline(constraint, template.map(|template| &template.model));
        LoadedPolicy::broken(self.apply_options(outline), false, &fault.message)
    }

    async fn load_policy(&self, policy: Policy) -> Result<Arc<LoadedPolicy>, LoadError> {
        let code =
            if let Source::Inline(program) = &policy.source { Code::Inline(program.clone()) } else { Code::None };
        self.evaluator.load_policy(policy, code).await
    }

    fn apply_options(&self, mut policy: Policy) -> Policy {
        if policy.admission_operations.is_empty() && policy.rule().is_none() {
            policy.admission_operations = self.options.operations();
        }
        if !self.is_enforcing {
            let in_audit = policy.enforcement.actions(Point::Audit).map(|action| (Point::Audit, action)).collect();
            policy.enforcement = Enforcement::Scoped(in_audit);
        }
        policy
    }
}

impl Template {
    /// What `data.inventory` lacks, of the kinds that the template's code or annotation names.
    pub(crate) fn gap(&self, inventory: &SyncedData) -> Option<Gap> {
        let declared = self.needs.iter().filter(|_| self.code.reads_inventory()).filter_map(|choices| {
            let gaps = choices.iter().map(|choice| inventory.gap_in(&choice.api_version(), &choice.kind));
            gaps.map(|gap| gap.filter(|gap| matches!(gap, Gap::Unsynced(_)))).collect::<Option<Vec<_>>>()?.pop()
        });
        inventory.gap(&self.code).or(declared.max())
    }
}

fn template_not_loaded(constraint: &Value) -> LoadFailure {
    let name = text(constraint, "/kind").to_lowercase();
    let message = format!("the ConstraintTemplate {name} does not load; its status says why");
    LoadFailure { reason: "TemplateNotLoaded", message, is_transient: false }
}
