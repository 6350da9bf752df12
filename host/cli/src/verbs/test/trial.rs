//! Judges one object, as it is written or as a cluster would, along with what it leads to.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use witgate_api::model::{Enforcement, Origin, Point, Rule};
use witgate_evaluate::{Finding, LoadedPolicy};
use witgate_manifest::{Error, Manifest};
use witgate_semantics::{Packed, kubernetes::type_of};

use super::{Args, output::Violation};
use crate::{
    offline::{ApiServer, Implied, Installed, Judged, Offline, Scene, describe},
    terminal::printable,
};

pub(super) struct Trial {
    pub(super) args: Args,
    pub(super) offline: Offline,
    pub(super) installed: Option<Installed>,
    scene: Scene,
    /// As a cluster, it judges everything. Otherwise it judges what workloads lead to, if any policy is witgate's own.
    server: Option<ApiServer>,
    user: Value,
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
    pub(super) fn new(args: Args, offline: Offline, installed: Option<Installed>, scene: Scene) -> Self {
        let server = match &installed {
            Some(Installed { export, .. }) => {
                Some(ApiServer::new(scene.clone(), &offline.objects, export.as_ref().map(|own| own.index.clone())))
            }
            // Constraints keep gator's results, which know no Pods but those of an ExpansionTemplate.
            None if !args.no_expand && scene.policies.policies().any(|policy| is_own(policy)) => {
                let is_asked = |policy: &&Arc<LoadedPolicy>| is_own(policy) || policy.mutates();
                let policies = Arc::new(scene.policies.with_only(scene.policies.policies().filter(is_asked).cloned()));
                Some(ApiServer::new(Scene { policies, ..scene.clone() }, &offline.objects, None))
            }
            None => None,
        };
        let groups: Vec<_> = args.groups.iter().map(String::as_str).chain(["system:authenticated"]).collect();
        let user = json!({"username": args.user.as_deref().unwrap_or("witgate:test"), "groups": groups});
        Self { args, offline, installed, scene, server, user }
    }

    /// Whether later objects find this one in `data.inventory`, and it must not find itself there.
    pub(super) fn joins_inventory(&self, manifest: &Manifest) -> bool {
        self.installed.as_ref().is_some_and(|own| own.export.is_some() && own.syncs(manifest))
    }

    pub(super) async fn report(self: Arc<Self>, manifest: Manifest) -> Result<Report, Error> {
        let start = Instant::now();
        let (judged, implied, point) = match (&self.server, &self.installed) {
            (Some(server), Some(_)) => {
                let (judged, implied) = self.as_cluster(server, &manifest).await?;
                (judged, implied, Point::Admission)
            }
            (server, _) => {
                let judged = self.scene.judge(&manifest).await?;
                let implied = match server.as_ref().filter(|_| self.is_left_to_controllers(manifest.value.head())) {
                    Some(server) => {
                        let written = manifest.value.unpacked();
                        server.implied(judged.mutation.object.as_ref().unwrap_or(&written), &manifest.site).await?
                    }
                    None => Vec::new(),
                };
                (judged, implied, Point::Test)
            }
        };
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
            let asked = findings.iter().filter(|finding| self.installed.is_some() || is_own(&finding.policy));
            let fresh: Vec<_> = asked.filter(|new| !heard.iter().any(|(old, _)| is_repeated(new, old))).collect();
            heard.extend(fresh.into_iter().map(|finding| (finding, Some(kind.as_str()))));
        }
        let trace = self.args.trace.then(|| {
            let findings = heard.iter().map(|(finding, _)| Finding::clone(finding)).collect();
            Judged { object: judged.object.clone(), mutation: judged.mutation.clone(), findings }.trace()
        });
        let in_effect = heard.iter().filter(|(finding, _)| finding.waiver.is_none());
        let violations = in_effect.flat_map(|(finding, of)| self.violations(finding, *of, point, &judged, &trace));
        let violations = violations.filter(|violation| !self.args.deny_only || violation.denies()).collect();
        let notes = notes(&judged, heard.iter().map(|(finding, _)| *finding), self.args.verbose);
        Ok(Report { manifest, violations, notes, object: judged.object, took })
    }

    async fn as_cluster(&self, server: &ApiServer, manifest: &Manifest) -> Result<(Judged, Vec<Implied>), Error> {
        let inventory = self.joins_inventory(manifest).then(|| self.scene.evaluator.inventory());
        inventory.iter().for_each(|inventory| inventory.delete(manifest.value.head()));
        let (judged, stored) = server.submit(manifest, &self.user).await?;
        inventory.iter().for_each(|inventory| inventory.put(&stored));
        let expands = is_plain(manifest) && !self.args.no_expand;
        Ok((judged, if expands { server.implied(&stored, &manifest.site).await? } else { Vec::new() }))
    }

    /// Whether its kind is a workload's, and no ExpansionTemplate says what becomes of it.
    fn is_left_to_controllers(&self, workload: &Value) -> bool {
        matches!(type_of(workload), ("apps" | "batch", _) | ("", "ReplicationController"))
            && !self.scene.policies.policies().any(|policy| match policy.policy().rule() {
                Some(Rule::Expansion(own)) => {
                    own.parents.iter().any(|own| (&*own.group, &*own.kind) == type_of(workload))
                }
                _ => false,
            })
    }

    /// `of` is the kind of the implied object that the finding is about.
    fn violations(
        &self,
        finding: &Finding,
        of: Option<&str>,
        point: Point,
        judged: &Judged,
        trace: &Option<String>,
    ) -> Vec<Violation> {
        let (enforcement_action, scoped_actions) = match &*finding.enforcement() {
            Enforcement::Everywhere(action) => (action.name(), Vec::new()),
            scoped => ("scoped", scoped.actions(point).collect()),
        };
        let violation = |(index, (message, details)): (usize, (_, Option<&str>))| {
            let details = details.and_then(|details| serde_json::from_str(details).ok()).unwrap_or_else(|| json!({}));
            Violation {
                target: witgate_compat::TARGET,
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

fn is_own(policy: &LoadedPolicy) -> bool {
    policy.policy().origin == Origin::Witgate
}

/// An AdmissionReview stands for one request, and no more.
fn is_plain(manifest: &Manifest) -> bool {
    manifest.kind() != "AdmissionReview"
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
