//! Loads each of Gatekeeper's objects as the controller would.

use std::{collections::HashMap, sync::Arc};

use kube::api::ApiResource;
use serde_json::Value;
use witgate_api::{
    model::{ObjectType, Point, Policy, Rule},
    resources::Operation,
};
use witgate_evaluate::{PolicySet, SyncedKind};
use witgate_semantics::kubernetes::items;

use super::Check;
use crate::{
    detection::{self, MUTATION_WEBHOOK, VALIDATION_WEBHOOK},
    id_of,
    kinds::Group,
    loader::{LoadedObject, Loader},
    translate::STATUS_GROUP,
};

impl Check<'_> {
    /// Returns a sentence that counts the objects.
    pub(super) async fn check_objects(&mut self, kinds: &[(Vec<Value>, ApiResource)], webhooks: &[Value]) -> String {
        let evaluator = &self.installation.evaluator;
        let loader = Loader::for_checks(evaluator, self.options);
        let kinds = kinds.iter().filter(|(_, resource)| resource.group != STATUS_GROUP);
        let mut all: Vec<_> = kinds
            .flat_map(|(all, resource)| all.iter().map(|object| (Group::named(&resource.group), object)))
            .collect();
        all.sort_by_key(|(group, _)| *group);
        let mut templates = HashMap::new();
        let mut policies = Vec::new();
        let mut synced = Vec::new();
        for (group, object) in all.iter().copied() {
            let id = id_of(object);
            let Some(group) = group else {
                self.unsupported(id, "witgate does not serve this kind; audit writes reports instead of exports");
                continue;
            };
            let template = templates.get(&id.kind.to_lowercase()).map(Arc::as_ref);
            match loader.load(group, object, template).await {
                Err(fault) => self.unsupported(id, fault.message),
                Ok(LoadedObject::Template(template)) => drop(templates.insert(id.name, template)),
                Ok(LoadedObject::Policy(loaded)) => policies.push(loaded),
                Ok(LoadedObject::Settings(settings)) => {
                    if group == Group::Config {
                        self.check_config(object);
                    }
                    synced.extend(settings.synced);
                }
                Ok(LoadedObject::Provider(_)) => {
                    self.at_risk(
                        id,
                        "if it checks its callers, as Ratify does, have it trust the ca.crt of the Secret witgate-tls",
                    );
                }
            }
        }
        let entries: Vec<_> = webhooks.iter().flat_map(detection::entries).collect();
        if !entries.is_empty() {
            for loaded in &policies {
                self.check_new_requests(loaded.policy(), &entries);
            }
        }
        let declare =
            |kind: &ObjectType| SyncedKind { api_version: kind.api_version(), kind: kind.kind.clone(), gap: None };
        evaluator.synced_data().declare(synced.iter().map(declare).collect());
        for template in templates.values() {
            let is_used = policies.iter().any(|policy| policy.id().kind == template.model.kind);
            if is_used && let Some(gap) = template.gap(evaluator.synced_data()) {
                self.at_risk(template.code.id(), gap);
            }
        }
        for (id, cause) in PolicySet::new(policies, Vec::new(), Arc::default()).conflicts() {
            self.at_risk(id, format!("it is not in force: {cause}"));
        }
        let count = |wanted| all.iter().filter(|(group, _)| *group == Some(wanted)).count();
        let [templates, constraints, mutators] = [Group::Templates, Group::Constraints, Group::Mutations].map(count);
        let others = all.len() - templates - constraints - mutators;
        format!(
            "Checked: templates {templates}, Constraints {constraints}, mutators {mutators}, other objects {others}."
        )
    }

    /// Notes a policy that would begin to act on requests that Gatekeeper's webhook `entries` are not sent.
    fn check_new_requests(&mut self, policy: &Policy, entries: &[&Value]) {
        let webhook = match policy.rule() {
            Some(Rule::Edit(_)) => MUTATION_WEBHOOK,
            None if policy.enforcement.actions(Point::Admission).next().is_some() => VALIDATION_WEBHOOK,
            _ => return,
        };
        let Some(entry) = entries.iter().find(|entry| entry["name"] == webhook) else {
            let risk = format!("Gatekeeper has no webhook {webhook}, so it acts on no request now");
            return self.at_risk(&policy.id, format!("{risk}; under witgate it would"));
        };
        for operation in [Operation::Delete, Operation::Connect] {
            if policy.admission_operations.contains(&operation) && !detection::is_sent(entry, operation.name()) {
                let risk = format!("Gatekeeper is sent no {} requests", operation.name());
                self.at_risk(&policy.id, format!("{risk}; under witgate it would judge them"));
            }
        }
    }

    fn check_config(&mut self, config: &Value) {
        let id = id_of(config);
        if let Some(cause) = self.options.misplaced_config(config, &self.installation.namespace) {
            self.unsupported(&id, cause);
        }
        if items(&config["spec"]["validation"]["traces"]).next().is_some() {
            self.at_risk(&id, "spec.validation.traces has no effect; use `witgate decisions` and `witgate replay`");
        }
    }
}
