//! The Events that tell of problems and leftovers, on a template and on its subjects.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, api::DynamicObject};
use serde_json::Value;
use witgate_api::model::Id;
use witgate_cluster::{Event, Events, Severity};
use witgate_reconcile::{Leftover, Problem, Pruned, Reason};
use witgate_semantics::output::home_of;

use super::{
    definition::Definition,
    kinds::owner_of,
    subject::{Pass, PassResult},
};
use crate::Services;

/// The reason of the Events by which a tenant, who cannot read inventories, learns of leftovers.
pub const LEFT_OVER: &str = "LeftOver";
pub(crate) const LISTED: usize = 10;
const MESSAGE_BYTES: usize = 1500;

/// A problem's message, cut to what a status takes.
pub fn shortened(problem: &Problem) -> String {
    let end = problem.message.floor_char_boundary(MESSAGE_BYTES);
    format!("{}{}", &problem.message[..end], if end < problem.message.len() { "…" } else { "" })
}

/// Events for the objects that have stayed. `last` is the template, unless it vanished while no controller ran.
pub(crate) fn announce_kept(services: &Services, id: &Id, last: Option<&Definition>, pruned: &Pruned) {
    let tell = |severity, reason, note: String| {
        let resource = services.template_kinds.of(id).kind().resource();
        let mut regarding = DynamicObject::new(&id.name, &resource).object_ref(&resource);
        regarding.namespace = id.namespace.clone();
        regarding.uid = last.map(|last| last.uid().to_owned());
        services.events.record(Event { regarding, severity, reason, note });
    };
    for (key, setting) in &pruned.protected {
        let note = format!("{key} is no longer generated, and stays because {setting} lacks its kind");
        tell(Severity::Normal, "Kept", note);
    }
    for record in pruned.leftovers.iter().take(LISTED) {
        let Leftover { object, message, command, .. } = Leftover::new(&owner_of(id), record, None);
        let command = command.map(|command| format!(". Finish with: {command}")).unwrap_or_default();
        tell(Severity::Warning, LEFT_OVER, format!("{object} is left over: {message}{command}"));
    }
}

/// A Warning Event for each problem and warning that the stored status does not show.
pub(crate) fn announce(events: &Events, definition: &Definition, problems: Vec<&Problem>, warning: Option<String>) {
    let Definition { kind, object, status, .. } = definition;
    let warn = |reason, note: &str| {
        let (regarding, reason) = (object.object_ref(&kind.kind().resource()), kind.warning_reason().unwrap_or(reason));
        events.record(Event { regarding, severity: Severity::Warning, reason, note: note.to_owned() });
    };
    for problem in unreported(definition, problems) {
        warn(problem.reason.name(), &problem.message);
    }
    if let Some(warning) = warning
        && !status.conditions.first().is_some_and(|ready| ready.message.contains(&warning))
    {
        warn("StatusDropped", &warning);
    }
}

/// The first problem of each reason, unless it should pass or the stored status already tells of it. Every new
/// namespace waits a moment for the objects that Kubernetes gives it.
fn unreported<'a>(definition: &Definition, mut problems: Vec<&'a Problem>) -> Vec<&'a Problem> {
    problems.sort();
    problems.dedup_by_key(|problem| problem.reason);
    let is_new =
        |problem: &Problem| definition.status.problems.iter().all(|listed| listed.message != shortened(problem));
    problems.retain(|problem| !matches!(problem.reason, Reason::Waiting | Reason::Unavailable) && is_new(problem));
    problems
}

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
    ///
    /// That tenant cannot read a cluster template's status, which may quote other namespaces. So a problem's text is
    /// passed on only if it can hold nothing from outside the subject's namespace.
    pub(crate) fn disclose(&self, definition: &Definition, problem: &Problem) -> String {
        let is_at_home = match (problem.object.as_deref(), &self.home) {
            (Some(object), Some(home)) => object.rsplit('/').nth(1) == Some(home),
            (None, Some(_)) => matches!(problem.reason, Reason::RenderFailed | Reason::Feedback),
            (_, None) => false,
        };
        let is_tenants = definition.id.namespace.is_some();
        let cause = if is_tenants || (is_at_home && !self.has_read_elsewhere && problem.reason != Reason::Claimed) {
            shortened(problem)
        } else {
            "the details may concern other namespaces, so they are only in the template's status".to_owned()
        };
        format!("{}: {cause}", problem.reason.name())
    }
}

/// An Event for the first problem of each reason, unless the template's stored status shows that it had one.
pub(crate) async fn announce_to_subject(pass: &Pass, inputs: &Inputs, result: &PassResult) {
    let definition = &pass.definition;
    let Some(uid) = inputs.subject_uid.as_ref().filter(|_| result.phase.is_selected()) else { return };
    for problem in unreported(definition, result.reconciled.problems.iter().collect()) {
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
        let event = Event { regarding, severity: Severity::Warning, reason: "TemplateFailed", note };
        pass.context.services.events.record_one_of_many(event).await;
    }
}
