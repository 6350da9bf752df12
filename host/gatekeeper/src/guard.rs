//! Judges writes to Gatekeeper's kinds, and to the label that exempts a Namespace from them.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::StatusCode;
use serde_json::Value;
use witgate_api::{format::Mistakes, resources::InvalidSpec};
use witgate_controller::revision::LoadFailure;
use witgate_evaluate::{Defects, Gap, Glob};
use witgate_reconcile::Endpoint;
use witgate_webhook::{Answer, Response, Route, request_of};

use crate::{
    Controller, IGNORE_LABEL, Mode,
    kinds::{Role, TEMPLATE},
    reading::{Meaning, Reader, Template},
    text,
    translate::CONSTRAINTS_GROUP,
};

#[derive(Clone, Copy)]
enum Subject {
    Kinds,
    IgnoreLabel,
}

struct Guard {
    controller: Arc<Controller>,
    subject: Subject,
}

/// The warnings for a write that may go ahead, or the code and cause of its refusal.
type Verdict = Result<Vec<String>, (StatusCode, String)>;

pub(crate) fn routes(controller: &Arc<Controller>) -> Vec<Arc<dyn Route>> {
    let route = |subject| Arc::new(Guard { controller: controller.clone(), subject }) as Arc<dyn Route>;
    [Subject::Kinds, Subject::IgnoreLabel].map(route).into()
}

impl Route for Guard {
    fn path(&self) -> &'static str {
        match self.subject {
            Subject::Kinds => "/guard/gatekeeper",
            Subject::IgnoreLabel => "/guard/ignore-label",
        }
    }

    fn handle(&self, request: http::Request<Bytes>, _: Instant) -> BoxFuture<'_, Response> {
        Box::pin(async move {
            match request_of(request.body()) {
                Ok((request, version)) => match self.answer(&request).await {
                    Some(answer) => answer.into_response(version),
                    None => witgate_webhook::text(StatusCode::SERVICE_UNAVAILABLE, "the policies are not loaded yet"),
                },
                Err(error) => witgate_webhook::text(StatusCode::BAD_REQUEST, error),
            }
        })
    }
}

/// A Constraint as its author wrote it, where a client-side apply has changed its spec. The API server has dropped any
/// misspelt field from the object itself, unless the client asked for strict validation.
fn applied(request: &Value) -> Option<Value> {
    const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
    // Other clients, such as one that restores a backup, pass on a stale annotation.
    const APPLIERS: [&str; 2] = ["kubectl-client-side-apply", "argocd-controller"];
    let read = |part: &str| request[part]["metadata"]["annotations"][LAST_APPLIED].as_str()?.parse::<Value>().ok();
    let is_applied = APPLIERS.contains(&text(request, "/options/fieldManager"));
    let applied = read("object").filter(|_| is_applied && text(request, "/kind/group") == CONSTRAINTS_GROUP)?;
    read("oldObject").is_none_or(|earlier| earlier["spec"] != applied["spec"]).then_some(applied)
}

impl Guard {
    /// None while the mode is not known.
    async fn answer(&self, request: &Value) -> Option<Answer> {
        let (uid, object, old) = (text(request, "/uid"), &request["object"], &request["oldObject"]);
        let mode = Some(self.controller.view.borrow().mode).filter(|mode| *mode != Mode::Off)?;
        let applied = applied(request);
        let is_same = old.is_object() && old["spec"] == object["spec"] && applied.is_none();
        let verdict = match self.subject {
            Subject::IgnoreLabel => self.label(object, old),
            // What is stored can still be relabelled, and lose its finalizers.
            Subject::Kinds if is_same => return Some(Answer::allow(uid)),
            Subject::Kinds => self.kind(text(request, "/kind/group"), object, applied.as_ref()).await,
        };
        let observing = "witgate only observes Gatekeeper's kinds";
        let warnings = match (verdict, mode) {
            (Err((_, cause)), Mode::Observe) => vec![format!("{observing}, and would refuse this: {cause}")],
            (Err((code, cause)), _) => return Some(Answer::deny(uid, code, cause)),
            (Ok(_), Mode::Observe) if self.controller.options.mode.is_none() => {
                vec![format!("{observing}, since Gatekeeper is installed; see `witgate migrate check`")]
            }
            (Ok(warnings), _) => warnings,
        };
        // The API server drops a warning that holds a control character.
        let first_line = |warning: String| warning.split(char::is_control).next().unwrap_or_default().to_owned();
        Some(Answer::allow(uid).with_warnings(warnings.into_iter().map(first_line).collect()))
    }

    fn label(&self, namespace: &Value, old: &Value) -> Verdict {
        let (controller, name) = (&self.controller, text(namespace, "/metadata/name"));
        let has_label = |namespace: &Value| namespace["metadata"]["labels"].get(IGNORE_LABEL).is_some();
        let is_listed =
            Glob::any_matches(&controller.options.ignorable_namespaces, name) || controller.services.is_exempt(name);
        if !has_label(namespace) || has_label(old) || is_listed || name == controller.options.namespace {
            return Ok(Vec::new());
        }
        let fix = "the cluster's administrator lists them in the chart's gatekeeper.ignorableNamespaces";
        Err((StatusCode::FORBIDDEN, format!("Only exempt namespace can have the {IGNORE_LABEL} label; {fix}")))
    }

    async fn kind(&self, group: &str, object: &Value, applied: Option<&Value>) -> Verdict {
        let controller = &self.controller;
        let Some(role) = Role::of(group) else { return Ok(Vec::new()) };
        let reader = Reader {
            evaluator: &controller.services.evaluator,
            options: &controller.options,
            enforcing: true,
            identity: None,
        };
        let template = match role {
            Role::Constraint => match self.template_of(object, reader).await {
                Ok(template) => Some(template),
                Err(cause) => return Ok(vec![format!("witgate could not check this Constraint: {cause}")]),
            },
            _ => None,
        };
        let refusal = |LoadFailure { message, is_transient, .. }| match is_transient {
            true => (StatusCode::INTERNAL_SERVER_ERROR, format!("{message}; try again")),
            false => (StatusCode::UNPROCESSABLE_ENTITY, message),
        };
        let Mistakes { mut refusals, warnings } = controller.services.formats.mistakes(object);
        if let Some((template, applied)) = template.as_ref().zip(applied) {
            let faults = template.model.policy(applied).err().into_iter().flat_map(|invalid| invalid.faults);
            refusals.extend(faults.filter(InvalidSpec::is_unknown_field));
        }
        if !refusals.is_empty() {
            return Err(refusal(refusals.into()));
        }
        let meaning = reader.read(role, object, template.as_ref()).await.map_err(refusal)?;
        let defects = match (&meaning, controller.services.newest_facts()) {
            (Meaning::Policy(policy), Some(facts)) => Defects::of_policy(policy, &facts, true),
            _ => Defects::default(),
        };
        let warning = match meaning {
            Meaning::Settings(_) if role == Role::Config => {
                controller.options.misplaced_config(text(object, "/metadata/namespace"), &controller.services.namespace)
            }
            _ => {
                let gap = template.and_then(|template| template.gap(controller.services.evaluator.synced_data()));
                gap.filter(|gap| *gap != Gap::Listing).map(|gap| gap.to_string())
            }
        };
        Ok(warnings.iter().map(ToString::to_string).chain(defects.lines()).chain(warning).collect())
    }

    /// From the API server, since a template and its Constraints are often applied together.
    async fn template_of(&self, constraint: &Value, reader: Reader<'_>) -> Result<Template, String> {
        let name = text(constraint, "/kind").to_lowercase();
        let stored =
            Endpoint::new(self.controller.services.cluster.client(), &TEMPLATE.row.resource(), None, &name).get().await;
        let stored = stored.map_err(|error| witgate_cluster::explain(&error))?;
        let stored = stored.ok_or_else(|| format!("there is no ConstraintTemplate {name}"))?;
        reader.template(&stored).await.map_err(|fault| format!("its template does not load: {}", fault.message))
    }
}
