//! Gatekeeper's objects for `witgate export`, each as the revision in force.

use std::{collections::HashMap, sync::Arc};

use serde_json::{Value, json};
use witgate_controller::format::{Export, Exported, Mode};
use witgate_evaluate::Evaluator;
use witgate_semantics::kubernetes::type_of;

use crate::{
    Gatekeeper,
    follower::{status_of_witgate, stored_revision},
    kinds::Role,
    reading::{Meaning, Reader, Template},
    text,
};

pub(crate) async fn export(options: &Gatekeeper, all: &[Value], evaluator: &Evaluator, namespace: &str) -> Export {
    let reader = Reader { evaluator, options, enforcing: true, identity: None };
    let (mut export, mut templates) = (Export::default(), HashMap::<String, Arc<Template>>::new());
    for stored in all {
        let (group, kind) = type_of(stored);
        let is_misplaced = || options.misplaced_config(text(stored, "/metadata/namespace"), namespace).is_some();
        let role = match Role::of(group) {
            None | Some(Role::Provider) => {
                let cause = "external data needs the cluster, so from files a policy that asks for it fails";
                export.objects.push(Exported::LeftOut(cause.to_owned()));
                continue;
            }
            Some(Role::Config) if is_misplaced() => {
                export.objects.push(Exported::NoEffect);
                continue;
            }
            Some(role) => role,
        };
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
        let template = templates.get(kind).filter(|_| role == Role::Constraint).cloned();
        let template = template.as_deref();
        if let Some(template) = template {
            template.model.prune(&mut object);
        }
        let meaning = match template {
            None if role == Role::Constraint => Err("its template is left out".to_owned()),
            _ => reader.read(role, &object, template).await.map_err(|failure| failure.message),
        };
        match &meaning {
            Ok(Meaning::Template(template)) => {
                export.programs.push(template.model.program.clone());
                templates.insert(template.model.kind.clone(), template.clone());
            }
            Ok(Meaning::Settings(settings)) => export.settings.add(settings),
            _ => {}
        }
        let exported = match meaning {
            Ok(_) => Exported::InForce(object["spec"].take()),
            // Gatekeeper passes over such a Constraint. Where witgate has taken it up, it fails.
            Err(cause) if role == Role::Constraint && status_of_witgate(stored).is_some() => Exported::Failing(cause),
            Err(cause) => Exported::LeftOut(cause),
        };
        if matches!(role, Role::Constraint | Role::Mutator) && !matches!(exported, Exported::LeftOut(_)) {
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
