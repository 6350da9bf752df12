//! A template's status and Events, from what its worker knows.

use std::collections::BTreeSet;

use kube::{Resource, api::DynamicObject};
use witgate_api::{
    model::Id,
    resources::{ActiveTemplate, TemplateProblem, TemplateStatus},
};
use witgate_cluster::{Event, Events, Severity};
use witgate_reconcile::{Leftover, Problem, Pruned, Reason, ready};

use super::{definition::Definition, kinds::owner_of};
use crate::Services;

/// The reason of the Events by which a tenant, who cannot read inventories, learns of leftovers.
pub const LEFT_OVER: &str = "LeftOver";
const LISTED: usize = 10;
const MESSAGE_BYTES: usize = 1500;
const GRANTS: usize = 16;

pub(crate) struct Report<'a> {
    pub(crate) problems: Vec<&'a Problem>,
    /// The ServiceAccount that the problems' grants are for.
    pub(crate) account: Option<&'a str>,
    /// Whether some subjects have not had their first pass under this revision.
    pub(crate) in_progress: bool,
    /// What is likely a mistake, and keeps no object from being in place.
    pub(crate) warning: Option<&'a str>,
}

impl Report<'_> {
    /// Fills in the conditions and problems of `status`. The same facts always give the same status, so that nothing is
    /// written at rest or after a restart.
    pub(crate) fn describe(mut self, definition: &Definition, status: &mut TemplateStatus) {
        self.problems.sort();
        let (reason, message) = match self.problems.first() {
            _ if definition.is_paused() => {
                ("Paused", format!("the annotation {} is set", witgate_api::resources::PAUSED))
            }
            Some(first) => (first.reason.name(), self.summary(first, definition, status.active.as_ref())),
            None if self.in_progress => ("Progressing", "the objects are being written".to_owned()),
            None => ("InPlace", "every generated object is in place".to_owned()),
        };
        let message = self.warning.map_or(message.clone(), |warning| format!("{message}. Warning: {warning}"));
        // One of each reason comes first, so that a thousand of one kind do not hide another.
        let mut reasons = BTreeSet::new();
        let (firsts, rest): (Vec<&Problem>, Vec<_>) =
            self.problems.iter().partition(|problem| reasons.insert(problem.reason));
        let listed = |problem: &Problem| TemplateProblem {
            reason: problem.reason.name().to_owned(),
            message: shortened(problem),
        };
        status.conditions = vec![ready(Some(definition.generation()), reason == "InPlace", reason, &message)];
        status.problems = firsts.into_iter().chain(rest).take(LISTED).map(listed).collect();
    }

    fn summary(&self, first: &Problem, definition: &Definition, active: Option<&ActiveTemplate>) -> String {
        let mut parts = vec![shortened(first)];
        if self.problems.len() > 1 {
            parts.push(format!("There are {} problems in all", self.problems.len()));
        }
        if let Some(earlier) = active.filter(|active| active.generation != definition.generation()) {
            parts.push(format!("Generation {} stays in force", earlier.generation));
        }
        let grants: BTreeSet<_> = self.problems.iter().filter_map(|problem| problem.grant.as_ref()).collect();
        if !grants.is_empty() {
            let rules: Vec<_> = grants.iter().take(GRANTS).map(ToString::to_string).collect();
            let role = if definition.id.namespace.is_some() { "Role" } else { "ClusterRole" };
            let account = self.account.map_or("its ServiceAccount".to_owned(), |name| format!("ServiceAccount {name}"));
            parts.push(format!("Bind {account} to a {role} with these rules: [{}]", rules.join(", ")));
        }
        parts.join(". ")
    }
}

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

/// The first problem of each reason, unless it should pass or the stored status already tells of it.
pub(crate) fn unreported<'a>(definition: &Definition, mut problems: Vec<&'a Problem>) -> Vec<&'a Problem> {
    problems.sort();
    problems.dedup_by_key(|problem| problem.reason);
    let is_new =
        |problem: &Problem| definition.status.problems.iter().all(|listed| listed.message != shortened(problem));
    problems.retain(|problem| !matches!(problem.reason, Reason::Waiting | Reason::Unavailable) && is_new(problem));
    problems
}
