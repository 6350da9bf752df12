//! A template's status and Events, from what its worker knows.

use std::collections::BTreeSet;

use kube::Resource;
use witgate_api::resources::{ActiveTemplate, TemplateProblem, TemplateStatus};
use witgate_cluster::{Event, Events, Severity};
use witgate_compat::nco::reword;
use witgate_reconcile::{Problem, Reason, ready};

use crate::{
    config,
    definition::{Definition, resource_of},
};

const LISTED: usize = 10;
const MESSAGE_BYTES: usize = 1500;
const GRANTS: usize = 16;

pub(crate) struct Report<'a> {
    pub(crate) problems: Vec<&'a Problem>,
    pub(crate) active: Option<ActiveTemplate>,
    /// The ServiceAccount that the problems' grants are for.
    pub(crate) account: Option<&'a str>,
    pub(crate) subjects: usize,
    pub(crate) objects: usize,
    /// Whether some subjects have not had their first pass under this revision.
    pub(crate) in_progress: bool,
}

impl Report<'_> {
    /// The same facts always give the same status, so that nothing is written at rest or after a restart.
    pub(crate) fn status(mut self, definition: &Definition) -> TemplateStatus {
        self.problems.sort();
        let reworded = |message: &str| reword(&definition.id.kind, message);
        let (reason, message) = match self.problems.first() {
            _ if definition.is_paused() => {
                ("Paused", format!("the annotation {} is set", witgate_api::resources::PAUSED))
            }
            Some(first) => (first.reason.name(), self.summary(first, definition)),
            None if self.in_progress => ("Progressing", "the objects are being written".to_owned()),
            None => ("InPlace", "every generated object is in place".to_owned()),
        };
        // One of each reason comes first, so that a thousand of one kind do not hide another.
        let mut reasons = BTreeSet::new();
        let (firsts, rest): (Vec<&Problem>, Vec<_>) = self.problems.iter().partition(|own| reasons.insert(own.reason));
        let listed = |own: &Problem| TemplateProblem {
            reason: own.reason.name().to_owned(),
            message: reworded(&shortened(own)),
        };
        TemplateStatus {
            conditions: vec![ready(Some(definition.generation()), reason == "InPlace", reason, &reworded(&message))],
            active: self.active,
            subjects: self.subjects.try_into().unwrap_or(u32::MAX),
            objects: self.objects.try_into().unwrap_or(u32::MAX),
            problems: firsts.into_iter().chain(rest).take(LISTED).map(listed).collect(),
        }
    }

    fn summary(&self, first: &Problem, definition: &Definition) -> String {
        let mut parts = vec![shortened(first)];
        parts.extend((self.problems.len() > 1).then(|| format!("There are {} problems in all", self.problems.len())));
        let earlier = self.active.as_ref().filter(|active| active.generation != definition.generation());
        parts.extend(earlier.map(|active| format!("Generation {} stays in force", active.generation)));
        let grants: BTreeSet<_> = self.problems.iter().filter_map(|problem| problem.grant.as_ref()).collect();
        if !grants.is_empty() {
            let rules: Vec<_> = grants.iter().take(GRANTS).map(ToString::to_string).collect();
            let role = if definition.id.namespace.is_some() { "Role" } else { "ClusterRole" };
            let account = self.account.map_or("its ServiceAccount".to_owned(), |own| format!("ServiceAccount {own}"));
            parts.push(format!("Bind {account} to a {role} with these rules: [{}]", rules.join(", ")));
        }
        parts.join(". ")
    }
}

pub(crate) fn shortened(problem: &Problem) -> String {
    let end = problem.message.floor_char_boundary(MESSAGE_BYTES);
    format!("{}{}", &problem.message[..end], if end < problem.message.len() { "…" } else { "" })
}

pub(crate) fn record(events: &Events, definition: &Definition, severity: Severity, reason: &'static str, note: String) {
    let regarding = definition.object.object_ref(&resource_of(&definition.id));
    let reason = if definition.is_config() && severity == Severity::Warning { config::EVENT_REASON } else { reason };
    events.record(Event { regarding, severity, reason, note: reword(&definition.id.kind, &note) });
}

/// An Event for the first problem of each reason, unless the stored status already tells of it.
pub(crate) fn announce(events: &Events, definition: &Definition, mut problems: Vec<&Problem>) {
    problems.sort();
    problems.dedup_by_key(|problem| problem.reason);
    let known = definition.status()["problems"].as_array().into_iter().flatten();
    let is_new = |problem: &&Problem| known.clone().all(|own| own["message"] != shortened(problem));
    for problem in problems.into_iter().filter(|problem| problem.reason != Reason::Unavailable).filter(is_new) {
        record(events, definition, Severity::Warning, problem.reason.name(), problem.message.clone());
    }
}
