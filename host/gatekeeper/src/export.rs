//! Gatekeeper's objects for `witgate export`, each as the revision in force.

use std::{collections::HashMap, sync::Arc};

use serde_json::{Value, json};
use witgate_controller::format::{Export, Exported, Mode};
use witgate_evaluate::Evaluator;
use witgate_semantics::kubernetes::type_of;

use crate::{
    Gatekeeper,
    control_loop::{status_of_witgate, stored_revision},
    kinds::Group,
    loader::{LoadedObject, Loader, Template},
};

pub(crate) async fn export(options: &Gatekeeper, all: &[Value], evaluator: &Evaluator, namespace: &str) -> Export {
    let loader = Loader::for_checks(evaluator, options);
    let mut export = Export::default();
    let mut templates = HashMap::<String, Arc<Template>>::new();
    for stored in all {
        let (group, kind) = type_of(stored);
        let group = match Group::named(group) {
            None | Some(Group::ExternalData) => {
                let cause = "external data needs the cluster, so from files a policy that asks for it fails";
                export.objects.push(Exported::LeftOut(cause.to_owned()));
                continue;
            }
            Some(Group::Config) if options.misplaced_config(stored, namespace).is_some() => {
                export.objects.push(Exported::NoEffect);
                continue;
            }
            Some(group) => group,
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
