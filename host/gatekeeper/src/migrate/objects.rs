//! Loads each of Gatekeeper's objects as the controller would.

use std::{collections::HashMap, sync::Arc};

use kube::api::ApiResource;
use serde_json::Value;
use witgate_api::{
    model::{ObjectType, Point, Policy, Rule},
    resources::Operation,
};
use witgate_controller::migration::Level::{AtRisk, Unsupported};
use witgate_evaluate::{PolicySet, SyncedKind};

use super::Check;
use crate::{
    id_of, items,
    kinds::Role,
    presence::{self, MUTATION_WEBHOOK, VALIDATION_WEBHOOK},
    reading::{Meaning, Reader},
    text,
    translate::STATUS_GROUP,
};

impl Check<'_> {
    /// Gives a sentence on how many there are.
    pub(super) async fn objects(&mut self, kinds: &[(Vec<Value>, ApiResource)], webhooks: &[Value]) -> String {
        let evaluator = &self.installation.evaluator;
        let reader = Reader { evaluator, options: self.options, enforcing: true, identity: None };
        let kinds = kinds.iter().filter(|(_, resource)| resource.group != STATUS_GROUP);
        let mut all: Vec<_> =
            kinds.flat_map(|(all, own)| all.iter().map(|object| (Role::of(&own.group), object))).collect();
        all.sort_by_key(|(role, _)| *role);
        let (mut templates, mut policies, mut synced) = (HashMap::new(), Vec::new(), Vec::new());
        for (role, object) in all.iter().copied() {
            let id = id_of(object);
            let Some(role) = role else {
                self.report.note(
                    Unsupported,
                    id,
                    "witgate does not serve this kind; audit writes reports instead of exports",
                );
                continue;
            };
            let template = templates.get(&id.kind.to_lowercase()).map(Arc::as_ref);
            match reader.read(role, object, template).await {
                Err(fault) => self.report.note(Unsupported, id, fault.message),
                Ok(Meaning::Template(template)) => drop(templates.insert(id.name, template)),
                Ok(Meaning::Policy(loaded)) => policies.push(loaded),
                Ok(Meaning::Settings(settings)) => {
                    if role == Role::Config {
                        self.config(object);
                    }
                    synced.extend(settings.synced);
                }
                Ok(Meaning::Provider(_)) => {
                    self.report.note(
                        AtRisk,
                        id,
                        "if it checks its callers, as Ratify does, have it trust the ca.crt of the Secret witgate-tls",
                    );
                }
            }
        }
        let entries: Vec<_> = webhooks.iter().flat_map(presence::entries).collect();
        if !entries.is_empty() {
            policies.iter().for_each(|loaded| self.dormancy(loaded.policy(), &entries));
        }
        let declare =
            |own: &ObjectType| SyncedKind { api_version: own.api_version(), kind: own.kind.clone(), gap: None };
        evaluator.synced_data().declare(synced.iter().map(declare).collect());
        for template in
            templates.values().filter(|own| policies.iter().any(|policy| policy.id().kind == own.model.kind))
        {
            template
                .gap(evaluator.synced_data())
                .into_iter()
                .for_each(|gap| self.report.note(AtRisk, template.code.id(), gap));
        }
        for (id, cause) in PolicySet::new(policies, Vec::new(), Arc::default()).conflicts() {
            self.report.note(AtRisk, id, format!("it is not in force: {cause}"));
        }
        let count = |wanted| all.iter().filter(|(role, _)| *role == Some(wanted)).count();
        let [templates, constraints, mutators] = [Role::Template, Role::Constraint, Role::Mutator].map(count);
        let others = all.len() - templates - constraints - mutators;
        format!(
            "Checked: templates {templates}, Constraints {constraints}, mutators {mutators}, other objects {others}."
        )
    }

    /// Notes a policy that would begin to act on requests that Gatekeeper's webhook `entries` are not sent.
    fn dormancy(&mut self, policy: &Policy, entries: &[&Value]) {
        let webhook = match policy.rule() {
            Some(Rule::Edit(_)) => MUTATION_WEBHOOK,
            None if policy.enforcement.actions(Point::Admission).next().is_some() => VALIDATION_WEBHOOK,
            _ => return,
        };
        let Some(entry) = entries.iter().find(|entry| entry["name"] == webhook) else {
            let risk = format!("Gatekeeper has no webhook {webhook}, so it acts on no request now");
            return self.report.note(AtRisk, &policy.id, format!("{risk}; under witgate it would"));
        };
        for operation in [Operation::Delete, Operation::Connect] {
            if policy.admission_operations.contains(&operation) && !presence::is_sent(entry, operation.name()) {
                let risk = format!("Gatekeeper is sent no {} requests", operation.name());
                self.report.note(AtRisk, &policy.id, format!("{risk}; under witgate it would judge them"));
            }
        }
    }

    fn config(&mut self, config: &Value) {
        let id = id_of(config);
        if let Some(cause) =
            self.options.misplaced_config(text(config, "/metadata/namespace"), &self.installation.namespace)
        {
            self.report.note(Unsupported, &id, cause);
        }
        if items(&config["spec"]["validation"]["traces"]).next().is_some() {
            self.report.note(
                AtRisk,
                &id,
                "spec.validation.traces has no effect; use `witgate decisions` and `witgate replay`",
            );
        }
    }
}
