//! The reasons why a report may lack results.

use std::{collections::BTreeSet, fmt::Display};

use itertools::Itertools;
use serde::Serialize;
use witgate_controller::audit::{ReportedResult, Status, Unreported};

use super::summary::{Entry, place};

/// A gap names this many policies or namespaces, and counts the rest.
const MOST_NAMES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) enum Reason {
    AuditOff,
    NotFinished,
    Stale,
    NotAudited,
    Forbidden,
    UnreadKind,
    OverLimit,
    PolicyFailed,
    Unknown,
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Gap {
    pub(super) reason: Reason,
    pub(super) message: String,
}

#[derive(Default)]
pub(super) struct Gaps {
    pub(super) all: Vec<Gap>,
    /// What this kind of report never covers. It does not make the report incomplete.
    pub(super) note: Option<&'static str>,
}

impl Gaps {
    pub(super) fn add(&mut self, reason: Reason, message: impl Into<String>) {
        let gap = Gap { reason, message: message.into() };
        if !self.all.contains(&gap) {
            self.all.push(gap);
        }
    }

    /// One gap for all of `names`, unless there are none.
    pub(super) fn add_all(&mut self, reason: Reason, message: &str, names: impl IntoIterator<Item = impl Display>) {
        let names: BTreeSet<_> = names.into_iter().map(|name| name.to_string()).collect();
        let more = names.len().saturating_sub(MOST_NAMES);
        let more = if more == 0 { String::new() } else { format!(" and {more} more") };
        if !names.is_empty() {
            self.add(reason, format!("{message}: {}{more}", names.iter().take(MOST_NAMES).join(", ")));
        }
    }

    pub(super) fn add_cut(&mut self, namespaces: impl IntoIterator<Item = impl Display>) {
        self.add_all(
            Reason::OverLimit,
            "the limit namespace-output has cut the results of these namespaces",
            namespaces,
        );
    }

    /// Adds what the results themselves tell.
    pub(super) fn add_from(&mut self, entries: &[Entry]) {
        let (mut unread, mut cut, mut failed) = (BTreeSet::new(), Vec::new(), Vec::new());
        for result in entries.iter().map(|entry| &entry.result) {
            let ReportedResult { namespace, policy, message, .. } = result;
            match result.unreported() {
                Some(Unreported::UnreadKind) => drop(unread.insert(message)),
                Some(Unreported::OverLimit) => cut.push(place(namespace)),
                None if result.result == Status::Error => failed.push(policy),
                None => {}
            }
        }
        unread.into_iter().for_each(|message| self.add(Reason::UnreadKind, message));
        self.add_cut(cut);
        self.add_all(Reason::PolicyFailed, "these policies failed on objects that may break them", failed);
    }
}
