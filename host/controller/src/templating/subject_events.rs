//! Tells a subject's tenant why its objects are not in place.
//!
//! That tenant cannot read a cluster template's status, which may quote other namespaces. So a problem's text is passed
//! on only if it can hold nothing from outside the subject's namespace.

use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::Value;
use witgate_cluster::{Event, Severity};
use witgate_reconcile::{Problem, Reason};
use witgate_semantics::output::home_of;

use super::{
    definition::Definition,
    report,
    subject::{Pass, PassResult},
};

const EVENT_REASON: &str = "TemplateFailed";

/// What a subject's renders were made from.
#[derive(Default)]
pub(crate) struct Inputs {
    pub(crate) subject_uid: Option<String>,
    /// The namespace that the subject is, or is in.
    home: Option<String>,
    /// It stays set, since the objects of an earlier render may still be in use.
    has_read_elsewhere: bool,
}

impl Inputs {
    pub(crate) fn note(&mut self, subject: &Value, has_read_elsewhere: bool) {
        self.subject_uid = subject["metadata"]["uid"].as_str().map(str::to_owned);
        self.home = home_of(subject).map(str::to_owned);
        self.has_read_elsewhere |= has_read_elsewhere;
    }

    /// The problem's reason, and as much of its cause as the subject's tenant may know.
    pub(crate) fn disclose(&self, definition: &Definition, problem: &Problem) -> String {
        let is_at_home = match (problem.object.as_deref(), &self.home) {
            (Some(object), Some(home)) => object.rsplit('/').nth(1) == Some(home),
            (None, Some(_)) => matches!(problem.reason, Reason::RenderFailed | Reason::Feedback),
            (_, None) => false,
        };
        let is_tenants = definition.id.namespace.is_some();
        let cause = if is_tenants || (is_at_home && !self.has_read_elsewhere && problem.reason != Reason::Claimed) {
            report::shortened(problem)
        } else {
            "the details may concern other namespaces, so they are only in the template's status".to_owned()
        };
        format!("{}: {cause}", problem.reason.name())
    }
}

/// An Event for the first problem of each reason, unless the template's stored status shows that it had one.
pub(crate) async fn record(pass: &Pass, inputs: &Inputs, result: &PassResult) {
    let definition = &pass.definition;
    let Some(uid) = inputs.subject_uid.as_ref().filter(|_| result.phase.is_selected()) else { return };
    // Every new namespace waits a moment for the objects that Kubernetes gives it.
    let failures = result.reconciled.problems.iter().filter(|problem| problem.reason != Reason::Waiting);
    for problem in report::unreported(definition, failures.collect()) {
        let regarding = ObjectReference {
            api_version: Some(pass.active.kind.resource.api_version.clone()),
            kind: Some(pass.holder.subject.kind.clone()),
            // For a Namespace too, since an Event is stored in the namespace of what it regards.
            namespace: inputs.home.clone(),
            name: Some(pass.holder.subject.name.clone()),
            uid: Some(uid.clone()),
            ..ObjectReference::default()
        };
        let note = format!("{}: {}", definition.id, inputs.disclose(definition, problem));
        let event = Event { regarding, severity: Severity::Warning, reason: EVENT_REASON, note };
        pass.context.services.events.record_one_of_many(event).await;
    }
}
