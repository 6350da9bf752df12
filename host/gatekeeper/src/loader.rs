//! Translates a stored object and loads its code, for the control loop, the guard, `export` and `migrate check`.

use std::{collections::HashMap, sync::Arc};

use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::model::{Enforcement, ObjectType, Point, Policy, Settings, Source};
use witgate_controller::{
    format::{Export, Exported, Mode},
    revision::{LoadFailure, Revision},
};
use witgate_evaluate::{Code, Evaluator, Gap, LoadError, LoadedPolicy, SyncedData};
use witgate_semantics::{kubernetes::items, objects::text};

use crate::{
    Gatekeeper,
    kinds::Group,
    providers::{ClientCertificate, Provider},
    translate::{self, ConstraintTemplate},
};

/// One entry in `status.byPod` stands for all replicas, so a rollout writes nothing.
pub(crate) const POD_ID: &str = "witgate";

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
    pub(crate) client_certificate: Option<&'a ClientCertificate>,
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

    async fn load_policy(&self, policy: Policy) -> Result<Arc<LoadedPolicy>, LoadError> {
        let code =
            if let Source::Inline(program) = &policy.source { Code::Inline(program.clone()) } else { Code::None };
        self.evaluator.load_policy(policy, code).await
    }

    pub(crate) fn apply_options(&self, mut policy: Policy) -> Policy {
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

/// The last good revision in a stored object's status, where it outlives a restart.
pub(crate) fn stored_revision(object: &Value) -> Option<Revision<String>> {
    Revision::deserialize(&status_of_witgate(object)?["lastGood"]).ok()
}

pub(crate) fn status_of_witgate(object: &Value) -> Option<&Value> {
    items(&object["status"]["byPod"]).find(|pod| pod["id"] == POD_ID)
}

/// Gatekeeper's objects for `witgate export`, each as the revision in force.
pub(crate) async fn export(options: &Gatekeeper, all: &[Value], evaluator: &Evaluator, namespace: &str) -> Export {
    let loader = Loader::for_checks(evaluator, options);
    let mut export = Export::default();
    let mut templates = HashMap::<String, Arc<Template>>::new();
    for stored in all {
        let group = match Group::of(stored) {
            None | Some(Group::ExternalData) => {
                let cause = "external data needs the cluster, so from files a policy that asks for it fails";
                export.objects.push(Exported::LeftOut(cause.to_owned()));
                continue;
            }
            _ if options.misplaced_config(stored, namespace).is_some() => {
                export.objects.push(Exported::NoEffect);
                continue;
            }
            Some(group) => group,
        };
        let kind = text(stored, "/kind");
        let last_good = stored_revision(stored).and_then(|revision| revision.spec.parse().ok());
        let mut object = json!({
            "apiVersion": stored["apiVersion"], "kind": kind, "spec": last_good.as_ref().unwrap_or(&stored["spec"]),
            "metadata": {"name": stored["metadata"]["name"]},
        });
        for field in ["namespace", "labels", "annotations"] {
            if let Some(value) = stored["metadata"].get(field) {
                object["metadata"][field] = value.clone();
            }
        }
        let template = templates.get(kind).filter(|_| group == Group::Constraints).map(Arc::as_ref);
        if let Some(template) = template {
            template.model.prune(&mut object);
        }
        let loaded = match template {
            None if group == Group::Constraints => Err("its template is left out".to_owned()),
            _ => loader.load(group, &object, template).await.map_err(|failure| failure.message),
        };
        match &loaded {
            Ok(LoadedObject::Template(template)) => {
                export.programs.push(template.model.program.clone());
                templates.insert(template.model.kind.clone(), template.clone());
            }
            Ok(LoadedObject::Settings(settings)) => export.settings.add(settings),
            _ => {}
        }
        let exported = match loaded {
            Ok(_) => Exported::InForce(object["spec"].take()),
            // Gatekeeper ignores such a Constraint. If witgate has written its status, it fails on every request.
            Err(cause) if group == Group::Constraints && status_of_witgate(stored).is_some() => {
                Exported::Failing(cause)
            }
            Err(cause) => Exported::LeftOut(cause),
        };
        if matches!(group, Group::Constraints | Group::Mutations) && !matches!(exported, Exported::LeftOut(_)) {
            export.policies += 1;
        }
        export.objects.push(exported);
    }
    if options.mode == Some(Mode::Off) && export.policies > 0 {
        export.warning =
            Some("witgate does not enforce Gatekeeper's kinds here; they are exported as Gatekeeper would");
    }
    export
}
