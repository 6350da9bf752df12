//! Turns what the policies say of one object, and of what it leads to, into results.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use witgate_api::model::Enforcement;
use witgate_evaluate::{Evaluator, Finding};
use witgate_manifest::{Error, Manifest};
use witgate_semantics::Packed;

use super::{Args, output::Violation};
use crate::{
    offline::{ApiServer, Implied, Installed, Judged, Offline, describe},
    terminal::printable,
};

pub(super) struct Trial {
    pub(super) args: Args,
    pub(super) offline: Offline,
    pub(super) installed: Option<Installed>,
    pub(super) evaluator: Evaluator,
    pub(super) server: ApiServer,
}

/// What is kept of judging one object.
pub(super) struct Report {
    pub(super) manifest: Manifest,
    pub(super) violations: Vec<Violation>,
    pub(super) notes: Vec<String>,
    pub(super) object: Packed,
    pub(super) took: Duration,
}

impl Trial {
    /// Whether later objects find this one in `data.inventory`, and it must not find itself there.
    pub(super) fn joins_inventory(&self, manifest: &Manifest) -> bool {
        self.installed.as_ref().is_some_and(|installed| installed.export.is_some() && installed.syncs(manifest))
    }

    pub(super) async fn report(self: Arc<Self>, manifest: Manifest) -> Result<Report, Error> {
        let start = Instant::now();
        let inventory = self.joins_inventory(&manifest).then(|| self.evaluator.synced_data());
        if let Some(inventory) = inventory {
            inventory.delete(manifest.value.head());
        }
        let judged = self.server.submit(&manifest).await?;
        if let Some(inventory) = inventory {
            inventory.put(&judged.stored());
        }
        let implied = self.server.implied(&manifest, &judged).await?;
        let took = start.elapsed();

        let mut heard: Vec<_> = judged.findings.iter().map(|finding| (finding, None)).collect();
        for Implied { kind, findings } in &implied {
            // Most policies for workloads would say the same of their Pods.
            let is_repeated = |new: &Finding, old: &Finding| {
                old.objects()
                    && old.policy.id() == new.policy.id()
                    && old.enforcement() == new.enforcement()
                    && old.waiver == new.waiver
            };
            let fresh: Vec<_> =
                findings.iter().filter(|new| !heard.iter().any(|(old, _)| is_repeated(new, old))).collect();
            heard.extend(fresh.into_iter().map(|finding| (finding, Some(kind.as_str()))));
        }
        let trace = self.args.trace.then(|| judged.trace(heard.iter().map(|(finding, _)| *finding)));
        let in_effect = heard.iter().filter(|(finding, _)| finding.waiver.is_none());
        let violations = in_effect.flat_map(|(finding, of)| self.violations(finding, *of, &judged, &trace));
        let violations = violations.filter(|violation| !self.args.deny_only || violation.denies()).collect();
        let notes = notes(&judged, heard.iter().map(|(finding, _)| *finding), self.args.verbose);
        Ok(Report { manifest, violations, notes, object: judged.object, took })
    }

    /// `of` is the kind of the implied object that the finding is about.
    fn violations(
        &self,
        finding: &Finding,
        of: Option<&str>,
        judged: &Judged,
        trace: &Option<String>,
    ) -> Vec<Violation> {
        let (enforcement_action, scoped_actions) = match &*finding.enforcement() {
            Enforcement::Everywhere(action) => (action.name(), Vec::new()),
            scoped => ("scoped", scoped.actions(self.server.point()).collect()),
        };
        let violation = |(index, (message, details)): (usize, (_, Option<&str>))| {
            let details = details.and_then(|details| serde_json::from_str(details).ok()).unwrap_or_else(|| json!({}));
            Violation {
                target: witgate_gatekeeper::translate::TARGET,
                msg: if let Some(kind) = of { format!("[Implied {kind}] {message}") } else { String::from(message) },
                metadata: (index < finding.violations.len()).then(|| json!({"details": details})),
                constraint: self.offline.manifests[finding.policy.id()].value.clone(),
                enforcement_action,
                scoped_actions: scoped_actions.clone(),
                violating_object: judged.object.clone(),
                trace: trace.clone(),
            }
        };
        finding.results().enumerate().map(violation).collect()
    }
}

/// Lines for standard error.
fn notes<'a>(judged: &Judged, findings: impl Iterator<Item = &'a Finding>, verbose: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if verbose && judged.mutation.object.is_some() {
        notes.push(format!("patched: {}", judged.mutation.patch));
    }
    for finding in findings {
        let id = finding.policy.id();
        notes.extend(finding.log.lines().filter(|_| verbose).map(|line| format!("{id} printed: {line}")));
        if let Some(waiver) = finding.waiver.as_ref().filter(|_| finding.objects()) {
            notes.push(printable(&format!("{id} objects, and is waived by {waiver}")));
        }
    }
    notes.iter().map(|note| format!("{}: {note}", describe(judged.object.head()))).collect()
}
