//! Checks writes to Gatekeeper's kinds, and to the label that exempts a Namespace from them.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::StatusCode;
use serde_json::Value;
use witgate_api::{format::Mistakes, resources::InvalidSpec};
use witgate_controller::{format::Mode, revision::LoadFailure};
use witgate_evaluate::{Defects, Gap, Glob};
use witgate_reconcile::Endpoint;
use witgate_semantics::objects::text;
use witgate_webhook::{Answer, Response, Route, request_of};

use crate::{
    Controller,
    kinds::{Group, TEMPLATE},
    loader::{LoadedObject, Loader, Template},
    translate::{CONSTRAINTS_GROUP, IGNORE_LABEL},
};

const IGNORE_LABEL_PATH: &str = "/guard/ignore-label";
pub(crate) const PATHS: [&str; 2] = ["/guard/gatekeeper", IGNORE_LABEL_PATH];

pub(crate) struct Guard {
    pub(crate) controller: Arc<Controller>,
    pub(crate) path: &'static str,
}

/// The warnings for a write that may go ahead, or the code and cause of its refusal.
type CheckResult = Result<Vec<String>, (StatusCode, String)>;

impl Route for Guard {
    fn path(&self) -> &'static str {
        self.path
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
        let result = match self.path {
            IGNORE_LABEL_PATH => self.check_label(object, old),
            // A stored object can always be relabelled, and lose its finalizers.
            _ if is_same => return Some(Answer::allow(uid)),
            _ => self.check_spec(text(request, "/kind/group"), object, applied.as_ref()).await,
        };
        let observing = "witgate only observes Gatekeeper's kinds";
        let warnings = match (result, mode) {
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

    fn check_label(&self, namespace: &Value, old: &Value) -> CheckResult {
        let Controller { services, options, .. } = &*self.controller;
        let name = text(namespace, "/metadata/name");
        let has_label = |namespace: &Value| namespace["metadata"]["labels"].get(IGNORE_LABEL).is_some();
        let is_listed = Glob::any_matches(&options.ignorable_namespaces, name) || services.is_exempt(name);
        if !has_label(namespace) || has_label(old) || is_listed || name == options.namespace {
            return Ok(Vec::new());
        }
        let fix = "the cluster's administrator lists them in the chart's gatekeeper.ignorableNamespaces";
        Err((StatusCode::FORBIDDEN, format!("Only exempt namespace can have the {IGNORE_LABEL} label; {fix}")))
    }

    async fn check_spec(&self, group: &str, object: &Value, applied: Option<&Value>) -> CheckResult {
        let Controller { services, options, .. } = &*self.controller;
        let Some(group) = Group::named(group) else { return Ok(Vec::new()) };
        let loader = Loader::for_checks(&services.evaluator, options);
        let template = match group {
            Group::Constraints => match self.template_of(object, loader).await {
                Ok(template) => Some(template),
                Err(cause) => return Ok(vec![format!("witgate could not check this Constraint: {cause}")]),
            },
            _ => None,
        };
        let refusal = |LoadFailure { message, is_transient, .. }| {
            if is_transient {
                (StatusCode::INTERNAL_SERVER_ERROR, format!("{message}; try again"))
            } else {
                (StatusCode::UNPROCESSABLE_ENTITY, message)
            }
        };
        let Mistakes { mut refusals, warnings } = services.formats.mistakes(object);
        if let Some((template, applied)) = template.as_ref().zip(applied) {
            let faults = template.model.policy(applied).err().into_iter().flat_map(|invalid| invalid.faults);
            refusals.extend(faults.filter(InvalidSpec::is_unknown_field));
        }
        if !refusals.is_empty() {
            return Err(refusal(refusals.into()));
        }
        let loaded = loader.load(group, object, template.as_ref()).await.map_err(refusal)?;
        let defects = match (&loaded, services.newest_facts()) {
            (LoadedObject::Policy(policy), Some(facts)) => Defects::of_policy(policy, &facts, true),
            _ => Defects::default(),
        };
        let gap = template.and_then(|template| template.gap(services.evaluator.synced_data()));
        let gap = gap.filter(|gap| *gap != Gap::Listing).map(|gap| gap.to_string());
        let warning = gap.or_else(|| options.misplaced_config(object, &services.namespace));
        Ok(warnings.iter().map(ToString::to_string).chain(defects.lines()).chain(warning).collect())
    }

    /// Reads the template from the API server, since a template and its Constraints are often applied together.
    async fn template_of(&self, constraint: &Value, loader: Loader<'_>) -> Result<Template, String> {
        let name = text(constraint, "/kind").to_lowercase();
        let endpoint = Endpoint::new(self.controller.services.cluster.client(), &TEMPLATE.row.resource(), None, &name);
        let stored = endpoint.get().await.map_err(|error| witgate_cluster::explain(&error))?;
        let stored = stored.ok_or_else(|| format!("there is no ConstraintTemplate {name}"))?;
        loader.template(&stored).await.map_err(|fault| format!("its template does not load: {}", fault.message))
    }
}
