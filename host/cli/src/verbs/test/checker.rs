//! Turns what the policies say of one object, and of the objects that it leads to, into results.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use witgate_api::model::Enforcement;
use witgate_evaluate::{Evaluator, Finding};
use witgate_manifest::{Error, Manifest};
use witgate_semantics::Packed;

use super::{
    Args,
    results::{TARGET, Violation},
};
use crate::{
    offline::{ApiServer, Implied, Offline, Submitted, describe},
    terminal::printable,
};

pub(super) struct Checker {
    pub(super) args: Args,
    pub(super) offline: Offline,
    pub(super) evaluator: Evaluator,
    pub(super) server: ApiServer,
}

/// The results for one object.
pub(super) struct Report {
    pub(super) manifest: Manifest,
    pub(super) violations: Vec<Violation>,
    pub(super) notes: Vec<String>,
    pub(super) object: Packed,
    pub(super) took: Duration,
}

impl Checker {
    /// Whether later objects find this one in `data.inventory`, and it must not find itself there.
    pub(super) fn joins_inventory(&self, manifest: &Manifest) -> bool {
        self.offline.settings.export.is_some() && self.offline.settings.syncs(manifest)
    }

    pub(super) async fn check(self: Arc<Self>, manifest: Manifest) -> Result<Report, Error> {
        let start = Instant::now();
        let inventory = self.joins_inventory(&manifest).then(|| self.evaluator.synced_data());
        if let Some(inventory) = inventory {
            inventory.delete(manifest.value.head());
        }
        let submitted = self.server.submit(&manifest).await?;
        if let Some(inventory) = inventory {
            inventory.put(&submitted.stored());
        }
        let implied = self.server.implied(&manifest, &submitted).await?;
        let took = start.elapsed();

        let mut all_findings: Vec<_> = submitted.findings.iter().map(|finding| (finding, None)).collect();
        for Implied { kind, findings } in &implied {
            // Most policies for workloads would say the same of their Pods.
            let is_repeated = |new: &Finding, old: &Finding| {
                old.objects()
                    && old.policy.id() == new.policy.id()
                    && old.enforcement() == new.enforcement()
                    && old.waiver == new.waiver
            };
            let fresh: Vec<_> =
                findings.iter().filter(|new| !all_findings.iter().any(|(old, _)| is_repeated(new, old))).collect();
            all_findings.extend(fresh.into_iter().map(|finding| (finding, Some(kind.as_str()))));
        }
        let trace = self.args.trace.then(|| submitted.trace(all_findings.iter().map(|(finding, _)| *finding)));
        let in_effect = all_findings.iter().filter(|(finding, _)| finding.waiver.is_none());
        let violations =
            in_effect.flat_map(|(finding, implied_kind)| self.violations(finding, *implied_kind, &submitted, &trace));
        let violations = violations.filter(|violation| !self.args.deny_only || violation.denies()).collect();
        let notes = notes(&submitted, all_findings.iter().map(|(finding, _)| *finding), self.args.verbose);
        Ok(Report { manifest, violations, notes, object: submitted.object, took })
    }

    /// `implied_kind` is the kind of the implied object that the finding is about.
    fn violations(
        &self,
        finding: &Finding,
        implied_kind: Option<&str>,
        submitted: &Submitted,
        trace: &Option<String>,
    ) -> Vec<Violation> {
        let (enforcement_action, scoped_actions) = match &*finding.enforcement() {
            Enforcement::Everywhere(action) => (action.name(), Vec::new()),
            scoped => ("scoped", scoped.actions(self.server.point()).collect()),
        };
        let violation = |(index, (message, details)): (usize, (_, Option<&str>))| {
            let details = details.and_then(|details| serde_json::from_str(details).ok()).unwrap_or_else(|| json!({}));
            Violation {
                target: TARGET,
                msg: if let Some(kind) = implied_kind {
                    format!("[Implied {kind}] {message}")
                } else {
                    String::from(message)
                },
                metadata: (index < finding.violations.len()).then(|| json!({"details": details})),
                constraint: self.offline.manifests[finding.policy.id()].value.clone(),
                enforcement_action,
                scoped_actions: scoped_actions.clone(),
                violating_object: submitted.object.clone(),
                trace: trace.clone(),
            }
        };
        finding.results().enumerate().map(violation).collect()
    }
}

/// Lines for standard error.
fn notes<'a>(submitted: &Submitted, findings: impl Iterator<Item = &'a Finding>, verbose: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if verbose && submitted.mutation.object.is_some() {
        notes.push(format!("patched: {}", submitted.mutation.patch));
    }
    for finding in findings {
        let id = finding.policy.id();
        notes.extend(finding.log.lines().filter(|_| verbose).map(|line| format!("{id} printed: {line}")));
        if let Some(waiver) = finding.waiver.as_ref().filter(|_| finding.objects()) {
            notes.push(printable(&format!("{id} objects, and is waived by {waiver}")));
        }
    }
    notes.iter().map(|note| format!("{}: {note}", describe(submitted.object.head()))).collect()
}
